"""Three ways to get the next token's logits for a batch of growing rows, from the fastest to the surest."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hookscope.core.overrides import replaced
from hookscope.core.positions import Indices, Placement
from hookscope.core.rows import Row
from hookscope.engine.blockwise import Prefill
from hookscope.engine.engine import Engine
from hookscope.engine.job import Unsupported
from hookscope.engine.linear import fastest_linear
from hookscope.engine.mixers import kernels
from hookscope.engine.mixers.recurrent import RecurrentModule, map_token_tensors
from hookscope.engine.mixers.routing import AttentionCall, attention_routed, handled_by, positions_as_cache
from hookscope.engine.watched import Watched
from hookscope.hooks.interventions import Intervention, place_all
from hookscope.hooks.placed import PlacedKnockOut
from hookscope.hooks.step import Step, first_output
from hookscope.model import compat
from hookscope.model.blocks import with_stream_out
from hookscope.model.calls import Argument, input_device, logits_in, run_model
from hookscope.model.compat import RecurrentState
from hookscope.model.head import no_head

_HIDDEN = -1e30  # in a mask. It is finite, since a window may hide all of the shared keys


class Decoder(Protocol):
    def start(self) -> Tensor:
        """The logits after each prompt, [rows, vocabulary]."""

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        """The same after one more token for each of the `kept` rows, which become the batch.

        A row keeps its place, or comes from beyond the new batch's end.
        """


class _Cache(NamedTuple):
    """Of one call of attention."""

    layer: int
    shared_keys: Tensor
    keys: Tensor
    shared_values: Tensor
    values: Tensor


class TreeDecoder:
    """Goes on from a block-wise prefill, with our own attention.

    The keys that all rows share are held once. Each row's others are aligned on the right, with room after them:

        shared | . . own own | new new ...
               | own own own | new new ...
    """

    def __init__(
        self,
        engine: Engine,
        rows: list[Row],
        interventions: Sequence[Intervention],
        watched: Watched,
        prefill: Prefill,
        places: list[int],
        states: Tensor,
        room: int,
    ) -> None:
        """`places` are the rows' numbers in the prefill, and `states` their last layer's."""
        self._engine, self._rows, self._interventions, self._states = engine, rows, interventions, states
        self._watched = watched
        self._lengths = np.array([len(row.ids) for row in rows])
        self._shared = shared = shared_length(prefill, places)
        self._width = int(self._lengths.max()) - shared  # of the columns in use
        own = np.arange(self._width + room) + (self._lengths - self._width)[:, None]
        self._key_positions = np.hstack([np.tile(np.arange(shared), (len(rows), 1)), np.where(own < shared, -1, own)])
        self._caches: list[_Cache] = []
        for (block, _), kept in sorted(prefill.keys_values.items()):
            paths = [prefill.paths[block][place] for place in places]
            index = np.stack([np.pad(path[shared:], (self._width + shared - len(path), 0)) for path in paths])
            parts = [part for tensor in kept for part in _laid_out(tensor, paths[0][:shared], index, room)]
            self._caches.append(_Cache(block + 1, *parts))
        self._recurrent = {
            module: RecurrentState.joined([after_rows[place] for place in places])
            for module, after_rows in prefill.states.items()
        }

    def start(self) -> Tensor:
        return self._engine.head.logits(self._states)

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        """The rows run as the tokens of one sequence, as a chunk of a tree does."""
        self._keep(kept)
        model, self._width = self._engine.model, self._width + 1
        placements = [Placement(row, np.array([n]), int(self._lengths[n])) for n, row in enumerate(self._rows)]
        edits, knock_outs = place_all(self._interventions, placements, len(tokens))
        positions = Indices(self._key_positions[:, : self._shared + self._width])
        with ExitStack() as undo:
            for module, state in self._recurrent.items():
                as_batch = partial(_as_batch, module, module.module.forward, state, len(tokens))
                undo.enter_context(replaced(module.module, "forward", as_batch))
            undo.enter_context(attention_routed(model))
            undo.enter_context(handled_by(model, partial(self._attend, iter(self._caches), positions, knock_outs, {})))
            undo.enter_context(positions_as_cache(model, model.stack.blocks, self._lengths))
            undo.enter_context(model.taps.during(step := Step((1, len(tokens)), edits=edits)))
            undo.enter_context(self._watched.reading(step, np.arange(len(tokens))))
            undo.enter_context(fastest_linear(input_device(model.stack)))
            output = run_model(model.stack, tokens[None], positions=self._lengths[None])
        self._lengths = self._lengths + 1
        return _logits(self._engine, output)[0]

    def _keep(self, kept: list[int]) -> None:
        if len(kept) == len(self._rows):
            return
        for new, old in enumerate(kept):
            if new != old:
                for cache in self._caches:
                    cache.keys[new, :, : self._width] = cache.keys[old, :, : self._width]
                    cache.values[new, :, : self._width] = cache.values[old, :, : self._width]
        for state in self._recurrent.values():
            state.keep_rows(kept)
        self._rows = [self._rows[n] for n in kept]
        self._lengths, self._key_positions = self._lengths[kept], self._key_positions[kept]

    def _attend(
        self,
        caches: Iterator[_Cache],
        positions: Indices,
        knock_outs: Sequence[PlacedKnockOut],
        masks: dict[Any, Tensor],
        call: AttentionCall,
    ) -> Tensor:
        """`masks` keeps this step's masks, which most blocks have in common."""
        layer, shared_keys, keys, shared_values, values = next(caches)
        rows, device = call.query.shape[1], call.query.device
        keys, values = keys[:rows, :, : self._width], values[:rows, :, : self._width]
        keys[:, :, -1], values[:, :, -1] = call.key.transpose(0, 1), call.value.transpose(0, 1)

        active = [n for n, knock_out in enumerate(knock_outs) if layer in knock_out.layers]
        kind = call.rule, device, keys.dtype, *active
        if kind not in masks:
            seen = positions.on(device)
            hidden = (seen < 0) | (seen < call.rule.first_visible(seen[:, -1:]))
            for n in active:
                hidden |= knock_outs[n].hides(torch.arange(rows, device=device)[:, None], seen)[:, 0]
            masks[kind] = kernels.widened(keys.new_zeros(hidden.shape)).masked_fill_(hidden, _HIDDEN)
        mask = masks[kind]

        query = call.query.unflatten(0, (keys.shape[1], -1))  # [key heads, group, rows, width]
        own = kernels.attended(call, query.permute(2, 0, 1, 3), keys, values, mask[:, None, None, self._shared :])
        found = kernels.Partial(own.output.permute(1, 2, 0, 3), own.weight.permute(1, 2, 0))
        if self._shared:
            found = found.merged(
                kernels.attended(call, query, shared_keys[:, None], shared_values[:, None], mask[:, : self._shared])
            )
        return found.finished(call).flatten(0, 1).transpose(0, 1)


def shared_length(prefill: Prefill, places: Sequence[int]) -> int:
    """How many tokens these rows have in common, in every block."""
    if not prefill.paths:
        return 0
    paths = prefill.paths[max(prefill.paths)]  # the tree only grows
    shortest = min(len(paths[place]) for place in places)
    first, same = paths[places[0]][:shortest], np.ones(shortest, bool)
    for place in places:
        same &= paths[place][:shortest] == first
    return int(same.sum())


def _laid_out(in_tree: Tensor, shared: np.ndarray, own: np.ndarray, room: int) -> tuple[Tensor, Tensor]:
    """From [heads, tree, width]: [heads, shared, width] and [rows, heads, own + room, width]."""
    by_row = in_tree.new_empty(len(own), len(in_tree), own.shape[1] + room, in_tree.shape[2])
    by_row[:, :, : own.shape[1]] = in_tree[:, Indices(own).on(in_tree.device)].transpose(0, 1)
    return in_tree[:, Indices(shared).on(in_tree.device)], by_row


def _as_batch(
    module: RecurrentModule, forward: Any, state: RecurrentState, rows: int, *args: Any, **kwargs: Any
) -> Any:
    """A recurrent module takes the rows as a batch of single tokens."""
    args, kwargs = map_token_tensors((args, kwargs), rows, lambda tensor: tensor.transpose(0, 1))
    output = module.call(forward, args, kwargs, state)
    return with_stream_out(output, first_output(output).transpose(0, 1))


class CacheDecoder:
    """The model's own forward with its own cache, padded on the left."""

    def __init__(
        self, engine: Engine, rows: list[Row], interventions: Sequence[Intervention], watched: Watched
    ) -> None:
        self._engine, self._rows, self._interventions, self._watched = engine, rows, interventions, watched
        width = max(len(row.ids) for row in rows)
        self._ids = np.stack([np.pad(row.ids, (width - len(row.ids), 0), "edge") for row in rows])
        self._real = np.stack([np.arange(width) >= width - len(row.ids) for row in rows])
        self._cache: dict[str, Any] = {}
        self._shift = 0  # of the positions after a row's images

    def start(self) -> Tensor:
        self._engine.reset_rope()
        self._cache = {}
        return self._run(cached=0)

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        if not self._cache:
            raise Unsupported("it returns no cache")
        if len(kept) < len(self._rows):
            for cache in self._cache.values():
                cache.reorder_cache(torch.tensor(kept, device="cpu"))
        self._rows, cached = [self._rows[n] for n in kept], self._ids.shape[1]
        self._ids = np.column_stack([self._ids[kept], tokens])
        self._real = np.column_stack([self._real[kept], np.ones(len(kept), bool)])
        spec = self._engine.model.spec
        return self.start() if spec.rope_switches and cached == spec.rope_threshold else self._run(cached)

    def _run(self, cached: int) -> Tensor:
        model, real = self._engine.model, self._real[:, cached:]
        placements = [
            Placement(row, n * real.shape[1] + np.flatnonzero(real[n]), int(self._real[n, :cached].sum()))
            for n, row in enumerate(self._rows)
        ]
        positions = None if self._real.all() else (self._real.cumsum(1) - 1).clip(0)[:, cached:]
        images = None if cached else self._rows[0].images  # such a row is alone
        if cached and self._rows[0].images:
            positions = np.array([[cached + self._shift]])
        can_trim = Argument(model.stack.model.forward, ["logits_to_keep"]).exists and not self._watched.outside_blocks
        more = {"logits_to_keep": 1} if can_trim and not self._engine.edits_after_blocks else {}
        step = Step.over_batch(self._real, cached, placements, self._interventions)
        with model.taps.during(step), self._watched.reading(step, np.arange(1, len(real) + 1) * real.shape[1] - 1):
            ids = self._ids[:, cached:]
            with compat.position_shift(model.stack.ancestors) as shift:
                output = run_model(
                    model.stack, ids, self._real, positions, images, use_cache=True, **self._cache, **more
                )
                self._shift = self._shift if cached else shift()
        returned = output if isinstance(output, dict) else {}
        self._cache = dict([(name, returned[name]) for name in compat.CACHE_NAMES if name in returned][:1])
        return _logits(self._engine, output)[:, -1]


class RerunDecoder:
    """Runs the whole of each row again for every token."""

    def __init__(
        self, engine: Engine, rows: list[Row], interventions: Sequence[Intervention], watched: Watched
    ) -> None:
        self._engine, self._rows, self._interventions, self._watched = engine, rows, interventions, watched

    def start(self) -> Tensor:
        engine, watched = self._engine, self._watched
        watched.states = engine.states(self._rows, engine.with_last_layer(watched.sites), self._interventions)
        return engine.head.logits(watched.states[engine.last_layer.keys[0]])

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        rows = [self._rows[n] for n in kept]
        self._rows = [
            replace(row, ids=np.append(row.ids, token), wanted=(len(row.ids), len(row.ids) + 1))
            for row, token in zip(rows, tokens)
        ]
        return self.start()


def _logits(engine: Engine, output: Any) -> Tensor:
    logits = logits_in(output)
    if logits is None:
        raise no_head(engine.model.stack)
    return logits
