"""Copy the wanted tokens of the wanted sites into buffers, as the model computes them."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hookscope.errors import HookscopeError
from hookscope.hooks.blocks import Stack, match_modules, stream_in
from hookscope.hooks.tokens import Pick
from hookscope.layers import Key, Layers, resolve_layers

Sites = str | Iterable[str]
BRANCHES = ("attn", "mlp")


class Sink(Protocol):
    def put(self, key: Key, pick: Pick, flat: Tensor) -> None: ...


class Buffers:
    """A [slots, width] tensor for each site and layer, on the device that computes it."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.tensors: dict[Key, Tensor] = {}
        self.dtypes: dict[Key, torch.dtype] = {}

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        slots, values = pick.gather(flat)
        if key not in self.tensors:
            self.tensors[key], self.dtypes[key] = values.new_zeros(self.slots, values.shape[1]), flat.dtype
        if pick.weights is None:
            self.tensors[key].index_copy_(0, slots, values)
        else:
            self.tensors[key].index_add_(0, slots, values)

    def drain(self) -> dict[Key, Tensor]:
        """The values on the CPU, in the dtype that they were computed in."""
        return {key: self.tensors.pop(key).to("cpu", self.dtypes[key]) for key in list(self.tensors)}


@dataclass
class Take:
    """One call of the model or of a block, as the recorder sees it."""

    shape: tuple[int, int]  # batch, tokens
    pick: Pick
    sink: Sink
    filled: set[Key] = field(default_factory=set)
    past_blocks: bool = False
    when_full: Callable[[], None] = lambda: None


class Recorder:
    """Reads sites while `take` is set. `Stream` calls it for the blocks; it hooks other modules itself."""

    def __init__(self, stack: Stack, sites: Sites, layers: Layers) -> None:
        self.stack = stack
        self.take: Take | None = None
        self.final_norm: nn.Module | None = None
        self.modules: dict[Key, str] = {}
        self._branches: dict[int, tuple[str, str]] = {}
        self._block_input: Tensor | None = None
        self._child_outputs: dict[str, Tensor] = {}

        chosen = resolve_layers(layers, stack.depth)
        keys: list[Key] = []
        for site in dict.fromkeys(site.strip() for site in (sites.split(",") if isinstance(sites, str) else sites)):
            if site == "final":
                found = [(site, stack.depth)]
            elif site in ("resid", *BRANCHES):
                found = [(site, layer) for layer in chosen if layer or site == "resid"]
            else:
                found = self._match(site, chosen)
            if not found:
                raise HookscopeError(f"The site {site!r} has no value at the chosen layers. Block k makes layer k.")
            keys += found
        if not keys:
            raise HookscopeError("The list of sites is empty. Choose from resid, attn, mlp, final or a module glob.")
        self.keys = dict.fromkeys(keys)
        self.deepest = max(layer for _, layer in keys)

    def _match(self, glob: str, chosen: list[int]) -> list[Key]:
        """A glob is one site if it matches one module a layer, else one site for each kind of module."""
        order = {name: n for n, (name, _) in enumerate(self.stack.model.named_modules())}
        found = []
        for name in match_modules(self.stack.model, glob):
            layer = self.layer_of(name)
            if layer is None:
                found.append((name, name, 0 if order[name] < order[self.stack.names[0]] else self.stack.depth))
            elif layer in chosen:
                block = self.stack.names[layer - 1]
                found.append((name, re.sub(r"\d+$", "*", block) + name[len(block) :], layer))
        single = len({layer for _, _, layer in found}) == len(found)
        modules = {(glob if single else kind, layer): name for name, kind, layer in found}
        self.modules |= modules
        return list(modules)

    def layer_of(self, module: str) -> int | None:
        """The layer that a module helps to make, or None outside the blocks."""
        return next((n for n, name in enumerate(self.stack.names, 1) if f"{module}.".startswith(f"{name}.")), None)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:

            def watch(module: nn.Module, hook: Callable[..., None], *bound: Any) -> None:
                hooks.enter_context(module.register_forward_hook(torch.compiler.disable(partial(hook, *bound))))

            for key, name in self.modules.items():
                watch(self.stack.model.get_submodule(name), self._on_module, key)
            for layer in {layer for site, layer in self.keys if site in BRANCHES}:
                block = self.stack.blocks[layer - 1]
                hooks.enter_context(block.register_forward_pre_hook(self._on_block_input, with_kwargs=True))
                for name, child in block.named_children():
                    watch(child, self._on_child, layer, name)
            if ("final", self.stack.depth) in self.keys:
                for child in (child for outer in self.stack.ancestors for child in outer.children()):
                    if "norm" in type(child).__name__.lower():
                        watch(child, self._on_norm)
            yield

    def record(self, key: Key, value: Any) -> None:
        take = self.take
        if take is None or key not in self.keys:
            return
        if key in take.filled:
            raise HookscopeError(f"The module for {key[0]}.{key[1]} runs more than once a pass, so it is ambiguous.")
        flat = _flatten(value, take.shape)
        if flat is None:
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise HookscopeError(
                f"The site {key[0]}.{key[1]} gives {found}, not one vector for each of the {list(take.shape)} "
                "tokens. Choose a module whose output is [batch, tokens, width]."
            )
        take.filled.add(key)
        if len(take.pick):
            take.sink.put(key, take.pick, flat)
        if len(take.filled) == len(self.keys):
            take.when_full()

    def require_filled(self, filled: set[Key]) -> None:
        for site, layer in (key for key in self.keys if key not in filled):
            if site == "final" and self.take and self.take.past_blocks:
                raise HookscopeError("No norm follows this model's last block, so it has no site 'final'. Use resid.")
            raise HookscopeError(
                f"The hook for {site}.{layer} never fired: the model skipped that module, or runs a version "
                "compiled earlier. Choose other layers or sites, or call torch.compiler.reset() first."
            )

    def block_done(self, layer: int, output: Tensor) -> None:
        """Called with a block's own output, before any edit."""
        if self.take is None:
            return
        self.take.past_blocks = layer == self.stack.depth
        before, self._block_input = self._block_input, None
        outputs, self._child_outputs = self._child_outputs, {}
        if before is not None:
            self._branches[layer] = self._find_branches(layer, before, outputs, output.detach().flatten(0, 1))
            for site, name in zip(BRANCHES, self._branches[layer]):
                self.record((site, layer), outputs[name])

    def _find_branches(self, layer: int, before: Tensor, outputs: dict[str, Tensor], after: Tensor) -> tuple[str, str]:
        """The two children of a block whose outputs, added to its input, give its output.

        Going by the numbers finds the norm where a family norms a branch, and nothing where it scales one.
        """
        assert self.take is not None
        sample = self.take.pick.index[-8:].tolist() or [0]
        start, end = before[sample].to(after.device), after[sample]
        parts = {name: value[sample].to(after.device) for name, value in outputs.items()}
        errors = {
            (a, b): float(((start + parts[a] + parts[b]) - end).float().norm())
            for a, b in itertools.combinations(parts, 2)
        }
        best = min(errors, key=errors.__getitem__, default=None)
        rounding = 2 * torch.finfo(after.dtype).eps * float(end.float().norm())
        if best is None or errors[best] > rounding:
            raise HookscopeError(
                f"Block {layer} ({type(self.stack.blocks[layer - 1]).__name__}) does not add two of its modules' "
                "outputs to the stream as they are, so it has no sites 'attn' and 'mlp'. Name a module by glob instead."
            )
        first, second = best
        return (second, first) if "mlp" in first and re.search("attn|attention", second) else best

    def _known(self, layer: int) -> bool:
        """Dropout in training may come between a branch and the stream, so then each pass is checked."""
        return layer in self._branches and not self.stack.blocks[layer - 1].training

    @torch.compiler.disable
    def _on_block_input(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.take is not None:
            unknown = not self._known(self.stack.blocks.index(block) + 1)
            self._block_input = stream_in(args, kwargs).detach().flatten(0, 1).clone() if unknown else None
            self._child_outputs = {}

    def _on_child(self, layer: int, name: str, _module: nn.Module, _args: tuple, output: Any) -> None:
        if self.take is None:
            return
        if self._block_input is not None:
            flat = _flatten(output, self.take.shape)
            if flat is not None and flat.shape == self._block_input.shape:
                self._child_outputs[name] = flat.clone()
        elif name in self._branches[layer]:
            self.record((BRANCHES[self._branches[layer].index(name)], layer), output)

    def _on_module(self, key: Key, _module: nn.Module, _args: tuple, output: Any) -> None:
        self.record(key, output)

    def _on_norm(self, module: nn.Module, _args: tuple, output: Any) -> None:
        key = ("final", self.stack.depth)
        if self.take is not None and self.take.past_blocks and key not in self.take.filled:
            self.final_norm = module
            self.record(key, output)


def _flatten(value: Any, shape: tuple[int, int]) -> Tensor | None:
    """A module's output as [batch * tokens, width], if it has a vector for each token."""
    value = value[0] if isinstance(value, tuple | list) and value else value
    if isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-1] in (shape, (shape[0] * shape[1],)):
        return value.detach().flatten(0, -2)
    return None
