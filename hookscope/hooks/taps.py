"""The hooks on a model's modules. They do what the step under way says, and nothing outside one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.sites import BRANCHES
from hookscope.hooks.branches import BranchSearch
from hookscope.hooks.masks import closed_mask
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Step, first_output, flatten
from hookscope.model.blocks import Stack, stream_in, stream_out, with_stream_in, with_stream_out
from hookscope.model.calls import Argument

Arguments = tuple[tuple, dict[str, Any]]


class Taps:
    """Hooks on the blocks at once, and on other modules when a site asks for them. `undo` removes all.

    with taps.during(step):
        model(...)
    """

    def __init__(self, stack: Stack, undo: ExitStack) -> None:
        self._stack, self._undo = stack, undo
        self._step: Step | None = None
        self._tapped: set[object] = set()
        self._search: BranchSearch | None = None  # in the block that is running
        self.branches: dict[int, tuple[str, str]] = {}  # for a layer, the children that are `attn` and `mlp`
        self.final_norm: nn.Module | None = None  # known once the site `final` was read

        self._before(stack.blocks[0], self._on_stream_start)
        for layer, block in enumerate(stack.blocks, 1):
            self._after(block, partial(self._on_block_output, layer))

    @property
    def idle(self) -> bool:
        return self._step is None

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        before, self._step = self._step, step
        try:
            yield
        finally:
            self._step, self._search = before, None

    def prepare_sites(self, sites: Sites) -> None:
        for key, name in sites.modules.items():
            if self._first_time(key):
                self._after(self._stack.model.get_submodule(name), partial(self._on_module_output, key))
        self.prepare_branches(layer for site, layer in sites.keys if site in BRANCHES)
        if ("final", self._stack.depth) in sites.keys and self._first_time("final"):
            for outer in self._stack.ancestors:
                for child in outer.children():
                    if "norm" in type(child).__name__.lower():
                        self._after(child, self._on_norm_output)

    def prepare_branches(self, layers: Iterable[int]) -> None:
        for layer in layers:
            if self._first_time(("branches", layer)):
                block = self._stack.blocks[layer - 1]
                self._before(block, partial(self._on_branching_block, layer))
                for name, child in block.named_children():
                    self._after(child, partial(self._on_child_output, layer, name))

    def prepare_masks(self) -> None:
        if self._first_time("masks"):
            for layer, block in enumerate(self._stack.blocks, 1):
                self._before(block, partial(self._on_mask, layer, Argument(block.forward, ["attention_mask"])))

    def _first_time(self, what: object) -> bool:
        new = what not in self._tapped
        self._tapped.add(what)
        return new

    def _before(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        self._undo.enter_context(module.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True))

    def _after(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        self._undo.enter_context(module.register_forward_hook(torch.compiler.disable(hook)))

    def _on_stream_start(self, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments | None:
        if self._step is None:
            return None
        return with_stream_in(args, kwargs, self._step.visit(("resid", 0), stream_in(args, kwargs)))

    def _on_block_output(self, layer: int, block: nn.Module, _args: tuple, output: Any) -> Any:
        step = self._step
        if step is None:
            return None
        state = stream_out(output)
        step.past_blocks = layer == self._stack.depth
        search, self._search = self._search, None
        if search is not None:
            sample = [int(token) for read in step.reads for token in read.pick.index[-8:]] or [0]
            self.branches[layer] = search.finish(layer, block, state.detach().flatten(0, 1), sample)
            for site, name in zip(BRANCHES, self.branches[layer]):
                step.record((site, layer), search.outputs[name])
        edited = step.visit(("resid", layer), state)
        return None if edited is state else with_stream_out(output, edited)

    def _on_branching_block(self, layer: int, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """Dropout in training may come between a branch and the stream, so then each pass is searched."""
        if self._step is None or (layer in self.branches and not block.training):
            return
        if any(self._step.wants((site, layer)) for site in BRANCHES):
            self._search = BranchSearch(stream_in(args, kwargs).detach().flatten(0, 1).clone())

    def _on_child_output(self, layer: int, name: str, _child: nn.Module, _args: tuple, output: Any) -> Any:
        step = self._step
        if step is None:
            return None
        known = self.branches.get(layer, ())
        if name in known:
            key = BRANCHES[known.index(name)], layer
            output = with_stream_out(output, step.edited(key, first_output(output)))
            if self._search is None:
                step.record(key, output)
        if self._search is not None:
            flat = flatten(output, step.shape)
            if flat is not None and flat.shape == self._search.block_input.shape:
                self._search.outputs[name] = flat.clone()
        return output

    def _on_module_output(self, key: Key, _module: nn.Module, _args: tuple, output: Any) -> None:
        if self._step is not None:
            self._step.record(key, output)

    def _on_norm_output(self, norm: nn.Module, _args: tuple, output: Any) -> None:
        """The final norm is the first to run after the last block."""
        key, step = ("final", self._stack.depth), self._step
        if step is not None and step.past_blocks and not any(key in read.filled for read in step.reads):
            self.final_norm = norm
            step.record(key, output)

    def _on_mask(
        self, layer: int, mask: Argument, _block: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> Arguments | None:
        step = self._step
        active = [knock_out for knock_out in step.knock_outs if layer in knock_out.layers] if step else []
        if step is None or step.key_positions is None or not active:
            return None
        given = mask.get(args, kwargs)
        if given is None and any(getattr(value, "is_compileable", False) for value in (*args, *kwargs.values())):
            raise HookscopeError("knock_out cannot tell which keys a static cache holds here. Use the default cache.")
        positions = step.key_positions.on(stream_in(args, kwargs).device)
        return mask.put(args, kwargs, closed_mask(given, step.shape, positions, active))
