"""Convolutions and recurrent states over a prefix tree.

A chunk cuts across branches, and a state must not leak from one into the next. So the module that holds the state
runs on one unbranched segment after another, each time with a cache that has just that branch's past. The state is
copied where the tree forks. Short segments whose state nobody needs afterwards run together, as a padded batch. The
rest of the block sees the whole chunk.

On an accelerator a call costs more than a few tokens do. So there a short stem gets no call of its own: each of the
branches that go on from it takes its tokens along into their batch.

Attention that picks its keys by an index runs the same way, with its keys and its index as the state.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.errors import Unsupported
from hookscope.core.overrides import replaced
from hookscope.core.positions import Indices, Range
from hookscope.engine.job import HookedModel
from hookscope.engine.mixers.routing import handled_by
from hookscope.engine.tree import Tree
from hookscope.hooks.attention_call import AttentionCall
from hookscope.model.blocks import first_output, stream_in, with_stream_out
from hookscope.model.calls import Argument
from hookscope.model.compat import transformers_api
from hookscope.model.compat.transformers_api import RecurrentState
from hookscope.model.spec import holds_recurrence

_NO_CACHE = "its blocks mix tokens through a state or a convolution that transformers' cache does not carry"
# Segments of up to so many tokens run as a batch of up to so many rows, each padded by up to this share of the longest.
_ON_CPU, _ON_ACCELERATOR = (128, 32, 0.25), (2048, 256, 0.75)
_STEM_TOKENS = 32  # the most that a branch takes along


class RecurrentModule:
    """The innermost module around a convolution or a recurrence that takes a cache."""

    takes_batches = True

    def __init__(self, module: nn.Module, layer: int) -> None:
        self.module, self.layer = module, getattr(module, "layer_idx", layer)
        self._cache = Argument(module.forward, transformers_api.CACHE_NAMES)

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], state: RecurrentState) -> Any:
        args, kwargs = self._cache.put(args, kwargs, state.cache)
        with transformers_api.scan_fitted(self.module, stream_in(args, kwargs)) as more:
            return forward(*args, **kwargs | more)


class IndexedAttention(RecurrentModule):
    """It runs on the model's own attention kernel, with a mask that fits its own cache."""

    takes_batches = False

    def __init__(self, module: nn.Module, layer: int, implementation: str | None) -> None:
        super().__init__(module, layer)
        self._implementation, self._mask = implementation, Argument(module.forward, ["attention_mask"])

    def call(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], state: RecurrentState) -> Any:
        config = self.module.config
        mask = transformers_api.index_mask(config, stream_in(args, kwargs), state.cache, self.layer)
        with transformers_api.attention_replaced(config, self._implementation):
            args, kwargs = self._cache.put(*self._mask.put(args, kwargs, mask), state.cache)
            return forward(*args, **kwargs)


def recurrent_modules(model: HookedModel) -> list[list[RecurrentModule]]:
    """For each block."""
    found = _around_recurrences(model)
    for n in model.spec.indexed_blocks:
        children = model.stack.blocks[n].children()
        attention = [child for child in children if Argument(child.forward, transformers_api.CACHE_NAMES).exists]
        indexers = [getattr(module, "indexer", None) for module in attention]
        if not indexers or None in indexers or not RecurrentState.supported():
            raise Unsupported("its indexed attention takes the index from another block")
        found[n] = [IndexedAttention(module, n, model.spec.attention) for module in attention]
    return found


def _around_recurrences(model: HookedModel) -> list[list[RecurrentModule]]:
    def within(module: nn.Module) -> list[nn.Module] | None:
        """None where some recurrence has no module around it that takes a cache."""
        inner = [within(child) for child in module.children() if holds_recurrence(child)]
        if inner and None not in inner:
            return [found for part in inner for found in part or []]
        return [module] if Argument(module.forward, transformers_api.CACHE_NAMES).exists else None

    if not model.spec.recurrent:
        return [[] for _ in model.stack.blocks]
    found = [within(block) if holds_recurrence(block) else [] for block in model.stack.blocks]
    whole_blocks = any(modules == [block] for modules, block in zip(found, model.stack.blocks))
    if None in found or whole_blocks or not any(found) or not RecurrentState.supported():
        raise Unsupported(_NO_CACHE)
    return [[RecurrentModule(module, n) for module in modules or []] for n, modules in enumerate(found)]


def map_token_tensors(value: Any, tokens: int, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to each tensor among some arguments that is [1, tokens, ...]."""
    if isinstance(value, Tensor):
        return change(value) if value.shape[:2] == (1, tokens) else value
    if type(value) is tuple:
        return tuple(map_token_tensors(inner, tokens, change) for inner in value)
    if type(value) is dict:
        return {name: map_token_tensors(inner, tokens, change) for name, inner in value.items()}
    return value


@dataclass
class Segment:
    low: int
    high: int
    position: int  # of its first token
    starts_branch: bool
    forks_after: bool  # a later branch starts from its last token too
    last: bool  # nothing goes on from its state
    taken_along: bool = False  # it is a short stem, which the branches after it run
    stem: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the tokens that it takes along

    @property
    def tokens(self) -> np.ndarray:
        """Those that its call runs."""
        return np.append(self.stem, np.arange(self.low, self.high))

    def __len__(self) -> int:
        return self.high - self.low


@dataclass
class Batch:
    """Segments that run together, padded on the right with their last token."""

    segments: list[Segment]
    tokens: Indices  # [segments, longest], in the chunk


def _take_stems_along(segments: list[Segment], tree: Tree, keep: Collection[int]) -> None:
    """Mark the parts of the tree that lie whole in this chunk, and have only a few tokens before each last segment."""
    lows, first = [one.low for one in segments], 0
    while first < len(segments):
        root, end = segments[first], tree.end[segments[first].low]
        part = segments[first : bisect.bisect_left(lows, end)]
        fits = end <= segments[-1].high and all(
            len(one) <= _ON_ACCELERATOR[0] - _STEM_TOKENS
            if one.last
            else one.position + len(one) - root.position <= _STEM_TOKENS and one.high - 1 not in keep
            for one in part
        )
        path = np.empty(0, np.int64)
        for one in part if fits else ():
            one.stem, one.taken_along = path[: one.position - root.position], not one.last
            path = one.tokens
        first += len(part) if fits else 1


def _batches(segments: list[Segment], limits: tuple[int, int, float], doubting: bool) -> Iterator[Batch]:
    """Batch a chunk's short last segments by their length. A test input has few, so there any will do."""
    most_tokens, most_rows, padding = limits
    for fresh in (True, False):
        todo = [one for one in segments if one.last and len(one) <= most_tokens]
        todo = sorted(
            (one for one in todo if (one.position == len(one.stem)) == fresh), key=lambda one: -len(one.tokens)
        )
        while todo:
            longest = len(todo[0].tokens)
            chosen = [one for one in todo[:most_rows] if doubting or len(one.tokens) >= (1 - padding) * longest - 4]
            todo = todo[len(chosen) :]
            if len(chosen) > 1 or len(chosen[0].stem):
                tokens = np.stack([one.tokens.take(np.arange(longest), mode="clip") for one in chosen])
                yield Batch(chosen, Indices(tokens - segments[0].low))


def _output_places(segments: list[Segment], batches: list[Batch]) -> Indices:
    """For each token of a chunk, a place of its result: among those of the single calls, and then the batches'."""
    start, batched = segments[0].low, {one.low for batch in batches for one in batch.segments}
    ran = [one.tokens - start for one in segments if not (one.taken_along or one.low in batched)]
    tokens = np.concatenate([*ran, *(batch.tokens.values.ravel() for batch in batches)])
    return Indices(np.unique(tokens, return_index=True)[1])  # a token's first place, since padding repeats it


class TreeRecurrence:
    """`keep` names tokens whose state is wanted afterwards. `doubting` checks that a module uses the state it gets."""

    def __init__(
        self, model: HookedModel, tree: Tree, chunks: Sequence[Range], keep: Collection[int], doubting: bool
    ) -> None:
        self._model, self._keep, self._doubting = model, keep, doubting
        self.kept: dict[RecurrentModule, dict[int, RecurrentState]] = {}
        self._current: dict[RecurrentModule, RecurrentState] = {}
        self._at_forks: dict[RecurrentModule, dict[int, RecurrentState]] = {}  # by the position that follows

        branch_starts = {0, *tree.branch_starts.tolist()}
        has_siblings = (np.diff(tree.positions) == 1) & (np.diff(tree.end) < 0)
        forks = set((np.flatnonzero(has_siblings) + 1).tolist())
        cuts = sorted(branch_starts | forks | {token + 1 for token in keep})
        ends = {*branch_starts, len(tree)} - {token + 1 for token in keep}
        self._segments = {
            start: [
                Segment(low, high, int(tree.positions[low]), low in branch_starts, high in forks, high in ends)
                for low, high in itertools.pairwise([start, *(cut for cut in cuts if start < cut < stop), stop])
            ]
            for start, stop in chunks
        }
        limits, self._batches = _ON_ACCELERATOR if model.on_accelerator else _ON_CPU, dict[int, list[Batch]]()
        for start, segments in self._segments.items():
            if model.on_accelerator and not model.spec.indexed_blocks:
                _take_stems_along(segments, tree, keep)
            self._batches[start] = list(_batches(segments, limits, doubting))
        self._places: dict[int, Indices] = {}

    @contextmanager
    def serving(self, modules: Sequence[RecurrentModule], start: int) -> Iterator[None]:
        """While a block runs on the chunk at `start`. Chunks must come in order."""
        if start == 0:
            self._current, self._at_forks = {}, {module: {} for module in modules}
        with ExitStack() as undo:
            for module in modules:
                by_segment = partial(self._run, module, module.module.forward, start)
                undo.enter_context(replaced(module.module, "forward", by_segment))
            yield

    def _run(self, module: RecurrentModule, forward: Callable[..., Any], start: int, *args: Any, **kwargs: Any) -> Any:
        segments, batches = self._segments[start], self._batches[start] if module.takes_batches else []
        batched = {segment.low for batch in batches for segment in batch.segments}
        waiting: dict[int, RecurrentState] = {}
        outputs: list[Tensor] = []

        def run(own: list[Segment], take: Callable[[Tensor], Tensor], state: RecurrentState) -> Any:
            own_args, own_kwargs = map_token_tensors((args, kwargs), segments[-1].high - start, take)
            call = partial(module.call, forward, own_args, own_kwargs)
            goes_on = own[0].position > len(own[0].stem)
            with handled_by(self._model, _refuse_attention):
                output = _call_doubting(call, state) if self._doubting and goes_on else call(state)
            if first_output(output).shape[:2] != (len(own), len(own[0].tokens)):
                raise Unsupported(_NO_CACHE)
            outputs.append(first_output(output).flatten(0, 1))
            return output

        for segment in segments:
            state = self._state_before(module, segment)
            if segment.low in batched:
                waiting[segment.low] = state
                continue
            if segment.taken_along:  # so those after it start from the state before it
                self._current[module] = self._at_forks[module][segment.position + len(segment)] = state
                continue
            state = self._current[module] = state.copy() if segment.starts_branch else state
            output = run([segment], partial(_columns, segment.low - start, segment.high - start), state)
            if segment.forks_after:
                self._at_forks[module][segment.position + len(segment)] = state.copy()
            if segment.high - 1 in self._keep:
                self.kept.setdefault(module, {})[segment.high - 1] = state.copy()
        for batch in batches:
            state = RecurrentState.joined([waiting.pop(segment.low) for segment in batch.segments])
            output = run(batch.segments, partial(_as_rows, batch.tokens), state)
        joined = torch.cat(outputs)
        if batches:
            if start not in self._places:
                self._places[start] = _output_places(segments, batches)
            joined = joined.index_select(0, self._places[start].on(joined.device))
        return with_stream_out(output, joined[None])

    def _state_before(self, module: RecurrentModule, segment: Segment) -> RecurrentState:
        """At the start of a branch, its siblings have the same one."""
        if not segment.starts_branch:
            return self._current[module]
        saved = {at: state for at, state in self._at_forks[module].items() if at <= segment.position}
        self._at_forks[module] = saved
        if 0 not in saved:
            saved[0] = RecurrentState.empty(self._model.stack.config, module.layer)
            if not saved[0].has_room:
                raise Unsupported(_NO_CACHE)
        return saved[segment.position]


def _columns(start: int, stop: int, tensor: Tensor) -> Tensor:
    return tensor[:, start:stop]


def _as_rows(tokens: Indices, tensor: Tensor) -> Tensor:
    return tensor[0, tokens.on(tensor.device)]


def _call_doubting(call: Callable[[RecurrentState], Any], state: RecurrentState) -> Any:
    """Some modules start from nothing whenever they get several tokens. In half precision, rounding would hide that."""
    spoiled = state.copy()
    for tensor in spoiled.recurrent_tensors():
        tensor.fill_(torch.nan)
    if spoiled.recurrent_tensors() and first_output(call(spoiled)).isfinite().all():
        raise Unsupported("its recurrent blocks ignore the state in their cache when they get several tokens")
    return call(state)


def _refuse_attention(_call: AttentionCall) -> Tensor:
    raise Unsupported("its attention has a convolution inside")
