"""The hooks on a model's modules. They do what the step under way says, and nothing outside one."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.sites import ATTN, BRANCHES, FINAL, RESID, Side, Site
from hookscope.hooks.branches import BranchSearch
from hookscope.hooks.changes import ModelChanges
from hookscope.hooks.own_attention import EditedAttention, closed_mask, needs_masks
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.step import Step, flatten
from hookscope.hooks.units import hides_split, split_site
from hookscope.model.blocks import (
    Stack,
    first_argument,
    first_output,
    stream_in,
    stream_out,
    with_stream_in,
    with_stream_out,
)
from hookscope.model.calls import Argument
from hookscope.model.compat import dtensors, transformers_api
from hookscope.model.split import team_of

Arguments = tuple[tuple, dict[str, Any]]
# For each block that has been searched: its children then, and the two of them that are its branches.
_branches: weakref.WeakKeyDictionary[nn.Module, tuple[tuple, tuple]] = weakref.WeakKeyDictionary()


class Taps:
    """Hooks on the blocks at once, and on other modules when a site asks for them. `changes` removes all.

    with taps.during(step):
        model(...)
    """

    def __init__(self, stack: Stack, changes: ModelChanges) -> None:
        self._stack, self._changes = stack, changes
        self._step: Step | None = None
        self._tapped: set[object] = set()
        self._keys: defaultdict[tuple[nn.Module, Side], list[Key]] = defaultdict(list)  # of the tensor that is there
        self._search: BranchSearch | None = None  # in the block that is running
        self._in_block, self._makes_masks = ExitStack(), True
        self._edited: EditedAttention | None = None  # in the block that is running
        self.heads: dict[int, int] = {}  # of each layer whose attention has been edited
        self.final_norm: nn.Module | None = None  # known once the site `final` was read

        self._changes.before(stack.blocks[0], self._on_stream_start)
        for layer, block in enumerate(stack.blocks, 1):
            self._tapped.add((block, "output"))
            self._changes.after(block, partial(self._on_block_output, layer))

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        stack, before, self._step = self._stack, self._step, step
        try:
            masks = any(one.is_mask(layer) for one in step.attention_edits for layer in one.heads)
            self._makes_masks = transformers_api.attention_implementation(stack.config) in (None, "sdpa", "eager")
            with (
                transformers_api.attention_with_masks(stack.config, stack.ancestors) if masks else nullcontext(),
                self._in_block,
            ):
                yield
        finally:
            self._step, self._search, self._edited = before, None, None

    def knows(self, key: Key) -> bool:
        """Whether the module of a site within the blocks has been found."""
        return key in self._tapped

    def tap(self, key: Key, module: nn.Module, side: Side) -> None:
        if key not in self._tapped and hides_split(self._stack, module):
            raise split_site(key[0])
        if self._first_time(key):
            self._keys[module, side].append(key)
            self._hook(module, side)

    def prepare(self, targets: Mapping[Key, str | None]) -> None:
        for (site, layer), name in targets.items():
            if name is not None:
                self.tap((site, layer), self._stack.model.get_submodule(name), Site(site).side)
            elif site in BRANCHES and self._first_time(("branches", layer)):
                block = self._stack.blocks[layer - 1]
                self._changes.before(block, partial(self._on_branching_block, layer))
                children, branches = _branches.get(block, ((), ()))
                for branch, child in zip(BRANCHES, branches) if children == tuple(block.children()) else ():
                    self.tap((branch, layer), child, "output")
            elif site == FINAL and self._first_time(FINAL):
                for child in (child for outer in self._stack.ancestors for child in outer.children()):
                    if "norm" in type(child).__name__.lower():
                        self._changes.after(child, self._on_norm_output)

    def prepare_masks(self) -> None:
        if self._first_time("masks"):
            for layer, block in enumerate(self._stack.blocks, 1):
                self._changes.before(block, partial(self._on_mask, layer, Argument(block.forward, ["attention_mask"])))

    def _first_time(self, what: object) -> bool:
        new = what not in self._tapped
        self._tapped.add(what)
        return new

    def _hook(self, module: nn.Module, side: Side) -> None:
        if self._first_time((module, side)):
            if side == "input":
                self._changes.before(module, self._on_input)
            else:
                self._changes.after(module, self._on_output)

    def _on_input(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments | None:
        if self._step is None:
            return None
        value = first_argument(args, kwargs)
        edited = self._visit_whole(self._step, module, "input", value)
        return None if edited is value else with_stream_in(args, kwargs, edited)

    def _on_output(self, module: nn.Module, _args: tuple, output: Any) -> Any:
        if self._step is None or (self._search is None and not self._keys[module, "output"]):
            return output
        value = first_output(output)
        edited = self._visit_whole(self._step, module, "output", value)
        if self._search is not None:
            self._search.note(module, flatten(edited, self._step.shape))
        return output if edited is value else with_stream_out(output, edited)

    def _visit_whole(self, step: Step, module: nn.Module, side: Side, value: Any) -> Any:
        """Under tensor parallelism a process may hold only its share of each vector. Edits and reads get all of it."""
        keys, weight = self._keys[module, side], getattr(module, "weight", None)
        if not (dtensors.is_split(weight) and any(map(step.wants, keys))):
            return step.visit(keys, value)
        if dtensors.is_split(value):  # as torch's own tensor parallelism hands it over
            edited = step.visit(keys, whole := value.full_tensor())
            return value if edited is whole else dtensors.split_like(edited, value)
        width = getattr(module, "in_features" if side == "input" else "out_features", value.shape[-1])
        shards = dtensors.Shards(weight, width)
        if value.shape[-1] != width and not shards.in_order:
            raise split_site(keys[0][0])
        if value.shape[-1] == width:
            return step.visit(keys, value)
        edited = step.visit(keys, whole := shards.joined(value))
        return value if edited is whole else shards.own(edited)

    def _on_stream_start(self, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments | None:
        if self._step is None:
            return None
        return with_stream_in(args, kwargs, self._step.visit([(RESID, 0)], stream_in(args, kwargs)))

    def _on_block_output(self, layer: int, block: nn.Module, args: tuple, output: Any) -> Any:
        """A glob on the block itself has its turn before the stream does."""
        step = self._step
        if step is None:
            return None
        self._leave_attention(layer)
        step.past_blocks = layer == self._stack.depth
        search, self._search = self._search, None
        if search is not None:
            sample = [int(token) for read in step.reads for token in read.pick.index[-8:]] or [0]
            branches = search.finish(layer, stream_out(output).detach().flatten(0, 1), sample)
            _branches[block] = tuple(block.children()), branches
            new = {(site, layer): child for site, child in zip(BRANCHES, branches) if not self.knows((site, layer))}
            for key, child in new.items():
                self.tap(key, child, "output")
            for key, child in new.items():  # only now, since a read may end the pass
                step.record(key, search.outputs[child])
        output = self._on_output(block, args, output)
        state = stream_out(output)
        edited = step.visit([(RESID, layer)], state)
        return output if edited is state else with_stream_out(output, edited)

    def _on_branching_block(self, layer: int, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """Dropout in training may come between a branch and the stream, so then each pass is searched."""
        if self._step is None or (self.knows((ATTN, layer)) and not block.training):
            return
        if any(self._step.wants((site, layer)) for site in BRANCHES):
            for child in block.children():
                self._hook(child, "output")
            self._search = BranchSearch(block, stream_in(args, kwargs).detach().flatten(0, 1).clone())

    def _on_norm_output(self, norm: nn.Module, _args: tuple, output: Any) -> Any:
        """The final norm is the first to run after the last block."""
        key, step = (FINAL, self._stack.depth), self._step
        if step is None or not step.past_blocks or key in step.visited:
            return None
        self.final_norm, value = norm, first_output(output)
        edited = step.visit([key], value)
        return None if edited is value else with_stream_out(output, edited)

    def _on_mask(
        self, layer: int, mask: Argument, block: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> Arguments | None:
        step, config = self._step, self._stack.config
        if step is None or step.key_positions is None:
            return None
        edits = LayerEdits.of(step.attention_edits, layer)
        if edits.by_head:
            self._edited = EditedAttention(block, edits, step.key_positions, team_of(self._stack))
            self._in_block.enter_context(self._edited.installed())
        if not edits.masks:
            return None
        given, positions = mask.get(args, kwargs), step.key_positions.on(stream_in(args, kwargs).device)
        if given is None and any(getattr(value, "is_compileable", False) for value in (*args, *kwargs.values())):
            raise HookscopeError("knock_out cannot tell which keys a static cache holds here. Use the default cache.")
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layer
        window = getattr(config, "sliding_window", None) if kinds[layer - 1] == "sliding_attention" else None
        if given is None and not self._makes_masks and window and positions.shape[1] > window:
            raise needs_masks()  # flash attention would have applied the window itself
        return mask.put(args, kwargs, closed_mask(given, step.shape, positions, edits))

    def _leave_attention(self, layer: int) -> None:
        edited, self._edited = self._edited, None
        if edited is not None:
            self._in_block.close()
            if edited.calls != 1:
                how = "bypasses transformers' attention interface" if not edited.calls else "attends more than once"
                raise HookscopeError(f"Block {layer - 1} {how}, so hookscope cannot reach single heads' attention.")
            self.heads[layer] = edited.heads
