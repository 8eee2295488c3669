"""The fastest decoder. A device waits for each operation that a step issues, so a block's attention takes four."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hookscope.core.devices import uploaded
from hookscope.core.overrides import replaced
from hookscope.core.positions import Indices, Placement
from hookscope.core.rows import Row
from hookscope.engine.blockwise import Prefill
from hookscope.engine.decoders import logits_of
from hookscope.engine.engine import Engine
from hookscope.engine.linear import fastest_linear
from hookscope.engine.mixers import kernels
from hookscope.engine.mixers.recurrent import RecurrentModule, map_token_tensors
from hookscope.engine.mixers.routing import attention_routed, handled_by, positions_as_cache
from hookscope.engine.watched import Watched
from hookscope.hooks.attention_call import AttentionCall
from hookscope.hooks.interventions import Intervention, place_all
from hookscope.hooks.placed import LayerEdits, PlacedAttention
from hookscope.hooks.sight import Sight, with_edited_heads
from hookscope.hooks.step import Step
from hookscope.model.blocks import first_output, with_stream_out
from hookscope.model.calls import input_device, run_model
from hookscope.model.compat import torch_api
from hookscope.model.compat.transformers_api import RecurrentState

_HIDDEN = -1e30  # in a mask. It is finite, since a window may hide all of the shared keys
_STEPS_AT_ONCE = 32  # for which a cache's views are made
# Shared keys take a second kernel and a merge in every block. They are held once only to save this many tokens' copies.
SHARED_ON_CPU, SHARED_ON_ACCELERATOR = 1024, 16384


class _Cache:
    """Of one call of attention. `own` has the keys and the values, each [rows, heads, columns, width]."""

    def __init__(self, layer: int, in_tree: Sequence[Tensor], shared: Indices, own: Indices, room: int) -> None:
        self.layer, self.shared, self.own = layer, list[Tensor](), list[Tensor]()
        for tensor in in_tree:  # [heads, tree, width]
            rows, columns = own.values.shape
            by_row = tensor.new_zeros(rows, len(tensor), columns + room, tensor.shape[2])
            by_row[:, :, :columns] = tensor[:, own.on(tensor.device)].transpose(0, 1)
            self.shared.append(tensor[:, None, shared.on(tensor.device)])
            self.own.append(by_row)

    def show(self, rows: int, start: int, stop: int) -> None:
        """Make the views for the steps that fill these columns. In `seen`, each head of each row is a row."""
        self.seen = [tensor[:rows, :, :stop].view(-1, 1, stop, tensor.shape[3]) for tensor in self.own]
        self.columns = list(zip(*(tensor[None, :rows, :, start:stop].transpose(1, 2).unbind(3) for tensor in self.own)))


class TreeDecoder:
    """Goes on from a block-wise prefill, with our own attention.

    The keys that all rows share may be held once. Each row's others are aligned on the right, with room after them:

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
        shared: int,
    ) -> None:
        """`places` are the rows' numbers in the prefill, and `states` their last layer's."""
        self._engine, self._rows, self._interventions, self._states = engine, rows, interventions, states
        self._watched = watched
        self._lengths = np.array([len(row.ids) for row in rows])
        self._shared, self._shown = shared, range(0)  # the columns that the caches have views of
        self._width = int(self._lengths.max()) - shared  # of the columns in use
        own = np.arange(self._width + room) + (self._lengths - self._width)[:, None]
        self._key_positions = np.hstack([np.tile(np.arange(shared), (len(rows), 1)), np.where(own < shared, -1, own)])
        self._caches: list[_Cache] = []
        for (block, _), kept in sorted(prefill.keys_values.items()):
            paths = [prefill.paths[block][place] for place in places]
            index = np.stack([np.pad(path[shared:], (self._width + shared - len(path), 0)) for path in paths])
            self._caches.append(_Cache(block + 1, kept, Indices(paths[0][:shared]), Indices(index), room))
        self._recurrent = {
            module: RecurrentState.joined([after_rows[place] for place in places])
            for module, after_rows in prefill.states.items()
        }

    def start(self) -> Tensor:
        return self._engine.head.logits(self._states)

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        """The rows run as the tokens of one sequence, as a chunk of a tree does."""
        self._keep(kept)
        if self._width not in self._shown:
            self._shown = range(
                self._width, min(self._width + _STEPS_AT_ONCE, self._key_positions.shape[1] - self._shared)
            )
            for cache in self._caches:
                cache.show(len(tokens), self._shown.start, self._shown.stop)
        model, self._width = self._engine.model, self._width + 1
        placements = [Placement(row, np.array([n]), int(self._lengths[n])) for n, row in enumerate(self._rows)]
        edits, attention_edits = place_all(self._interventions, placements, len(tokens))
        with ExitStack() as undo:
            for module, state in self._recurrent.items():
                as_batch = partial(_as_batch, module, module.module.forward, state, len(tokens))
                undo.enter_context(replaced(module.module, "forward", as_batch))
            undo.enter_context(attention_routed(model))
            undo.enter_context(handled_by(model, partial(self._attend, iter(self._caches), attention_edits, {})))
            undo.enter_context(positions_as_cache(model, model.stack.blocks, self._lengths))
            undo.enter_context(model.taps.during(step := Step((1, len(tokens)), edits=edits)))
            undo.enter_context(self._watched.reading(step, np.arange(len(tokens))))
            undo.enter_context(fastest_linear(input_device(model.stack)))
            output = run_model(model.stack, tokens[None], positions=self._lengths[None])
        self._lengths = self._lengths + 1
        return logits_of(self._engine, output)[0]

    def _keep(self, kept: list[int]) -> None:
        if len(kept) == len(self._rows):
            return
        moves = Indices(np.array([(new, old) for new, old in enumerate(kept) if new != old]).T)
        for tensor in (tensor for cache in self._caches for tensor in cache.own) if moves.values.size else ():
            new, old = moves.on(tensor.device)
            tensor[new, :, : self._width] = tensor[old, :, : self._width]
        for state in self._recurrent.values():
            state.keep_rows(kept)
        self._rows, self._shown = [self._rows[n] for n in kept], range(0)
        self._lengths, self._key_positions = self._lengths[kept], self._key_positions[kept]

    def _attend(
        self,
        caches: Iterator[_Cache],
        attention_edits: Sequence[PlacedAttention],
        masks: dict[Any, Tensor],
        call: AttentionCall,
    ) -> Tensor:
        """`masks` keeps this step's masks, which most blocks have in common."""
        cache, edits = next(caches), LayerEdits()
        torch_api.copy_all(cache.columns[self._width - 1 - self._shown.start], call.given[1:])
        if attention_edits:
            edits = LayerEdits.of(attention_edits, cache.layer)
        output = self._by_kernels(cache, edits, masks, call)
        if not edits.by_head:
            return output
        rows, stop, device = len(self._rows), self._shown.stop, output.device
        keys, values = (
            [shared[:, 0], own[:rows, :, :stop].transpose(0, 1)] for shared, own in zip(cache.shared, cache.own)
        )
        whole = [Indices(one).on(device) for one in astuple(self._sight())[:3]]
        given, output = (call.query, keys, values), output.reshape(output.shape[-3:])
        return with_edited_heads(
            output, call, edits, np.arange(rows), given, lambda own: Sight(*(one[own] for one in whole))
        )

    def _by_kernels(self, cache: _Cache, edits: LayerEdits, masks: dict[Any, Tensor], call: AttentionCall) -> Tensor:
        query, *new = call.given
        (_, heads, rows, _), key_heads = query.shape, new[0].shape[1]
        in_one_kernel = not (self._shared or call.cap) and call.sinks is None
        kind = call.rule, query.device, query.dtype, key_heads, in_one_kernel, *map(id, edits.masks)
        if kind not in masks:
            by_row = ~self._sight().allowed(call.rule, edits) * np.float32(_HIDDEN)
            mask = torch.from_numpy(by_row.repeat(key_heads, 0)[:, None, None] if in_one_kernel else by_row)
            dtype = query.dtype if in_one_kernel else torch.promote_types(query.dtype, torch.float32)
            masks[kind] = uploaded(mask.to(dtype), query.device)
        (keys, values), mask = cache.seen, masks[kind]
        if in_one_kernel:
            output = scaled_dot_product_attention(_by_key_head(query, key_heads), keys, values, mask, scale=call.scale)
            return output.reshape(1, rows, heads, -1)

        query = query.view(key_heads, -1, *query.shape[2:])  # [key heads, group, rows, width]
        keys, values = (tensor.view(rows, key_heads, *tensor.shape[2:]) for tensor in (keys, values))
        own = kernels.attended(call, query.permute(2, 0, 1, 3), keys, values, mask[:, None, None, self._shared :])
        found = kernels.Partial(own.output.permute(1, 2, 0, 3), own.weight.permute(1, 2, 0))
        if self._shared:
            keys, values = cache.shared
            found = found.merged(kernels.attended(call, query, keys, values, mask[:, : self._shared]))
        return found.finished(call).flatten(0, 1).transpose(0, 1)

    def _sight(self) -> Sight:
        """Over the shared keys and each row's own. It is on the host, which has all that it takes."""
        return Sight(
            np.arange(len(self._rows)), self._lengths, self._key_positions[:, : self._shared + self._shown.stop]
        )


def _by_key_head(query: Tensor, key_heads: int) -> Tensor:
    """From [1, heads, rows, width] to [rows * key heads, 1, group, width]: a group's heads are one head's queries."""
    _, heads, rows, width = query.shape
    shape, (_, of_head, of_row, of_number) = (rows * key_heads, 1, heads // key_heads, width), query.stride()
    if (of_head, of_number) == (width, 1) and (rows == 1 or of_row == heads * width):  # as a projection leaves them
        return query.as_strided(shape, (shape[2] * width, shape[2] * width, width, 1))
    return query.transpose(1, 2).reshape(shape)


def shared_length(prefill: Prefill, places: Sequence[int], least_saved: int | None = None) -> int:
    """How many tokens these rows have in common in every block, if holding those once saves enough."""
    if not prefill.paths:
        return 0
    if least_saved is None:
        on_cpu = kernels.on_cpu(next(iter(prefill.keys_values.values()))[0])
        least_saved = SHARED_ON_CPU if on_cpu else SHARED_ON_ACCELERATOR
    paths = prefill.paths[max(prefill.paths)]  # the tree only grows
    shortest = min(len(paths[place]) for place in places)
    first, same = paths[places[0]][:shortest], np.ones(shortest, bool)
    for place in places:
        same &= paths[place][:shortest] == first
    return int(same.sum()) if same.sum() * (len(places) - 1) >= least_saved else 0


def _as_batch(
    module: RecurrentModule, forward: Any, state: RecurrentState, rows: int, *args: Any, **kwargs: Any
) -> Any:
    """A recurrent module takes the rows as a batch of single tokens."""
    args, kwargs = map_token_tensors((args, kwargs), rows, lambda tensor: tensor.transpose(0, 1))
    output = module.call(forward, args, kwargs, state)
    return with_stream_out(output, first_output(output).transpose(0, 1))
