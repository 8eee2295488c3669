"""Attention over a prefix tree, for one block at a time.

Tokens come in the tree's order, a tile at a time. A buffer holds, by position, the keys and values of the tile's
ancestors, and the tile's own go after them:

    0               common        past             past + tokens
    | seen by all   | seen by some | the tile's own |
      no mask         masked         masked, or plainly causal

Afterwards only the ancestors of later tokens stay. So the buffer is as long as the longest row, not the tree.

On an accelerator, where each call costs more than a short row does, many short branches make one tile of `WholeRows`.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hookscope.core.positions import Indices, Pick, Range
from hookscope.engine.mixers import kernels
from hookscope.engine.mixers.reads import AttentionReads
from hookscope.engine.mixers.whole_rows import WholeRows, batchable
from hookscope.engine.tree import Tree
from hookscope.hooks.attention_call import AttentionCall, MaskRule
from hookscope.hooks.placed import LayerEdits, PlacedAttention
from hookscope.hooks.sight import Sight, with_edited_heads

_KEYS_AT_ONCE = 1024  # for the explicit kernel
_KEPT_MASK_KEYS = 256  # a mask over more keys is built again for each block, since it would cost memory
_KEPT_MASK_BYTES = 256 << 20  # for such masks among branches on an accelerator, where building one costs many calls


@dataclass
class Tile:
    """Consecutive tokens of the tree. All that a block needs to know of them is worked out once, on the host."""

    low: int
    high: int
    past: int  # the position of its first token
    common: int  # its lowest position: every token sees all before that
    deepest: int  # its highest position
    branches: bool
    survivors: Pick | None  # the buffer's places that move afterwards, each with its new place
    wanted: Indices  # among its own tokens
    whole_rows: WholeRows | None
    masks: dict[tuple, Tensor] = field(default_factory=dict)  # that later blocks can use again

    @property
    def tokens(self) -> int:
        return self.high - self.low


class TreeAttention:
    def __init__(
        self, tree: Tree, chunks: Sequence[Range], tile_tokens: int, wanted: np.ndarray, in_rows: bool = False
    ) -> None:
        """With `in_rows`, short branches run as batches of whole rows."""
        self._tree, self._tile_tokens, self._wanted, self._in_rows = tree, tile_tokens, wanted, in_rows
        self._kept_mask_bytes = 0
        self._branch_starts = tree.branch_starts
        self._tiles = {start: list(self._cut(start, stop)) for start, stop in chunks}
        tiles = [tile for chunk in self._tiles.values() for tile in chunk]
        self._room = max(tile.past + tile.tokens for tile in tiles)
        self._positions, self._end = Indices(tree.positions), Indices(tree.end)
        # A token sees those of the buffer's earlier keys that lie before the lowest position in its tile so far.
        self._reach = Indices(np.concatenate([np.minimum.accumulate(tree.positions[t.low : t.high]) for t in tiles]))
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(
        self,
        call: AttentionCall,
        start: int,
        *,
        number: int = 0,
        layer: int,
        attention_edits: Sequence[PlacedAttention] = (),
        only_wanted: bool = False,
        reads: AttentionReads | None = None,
    ) -> Tensor:
        """For the chunk at `start`: the output, [tokens, heads, width].

        Chunks must come in order. `number` counts the calls of a block that attends more than once.
        """
        keys, values = self.buffers(number, call)
        outputs = [call.value.new_empty(0, len(call.query), call.value.shape[2])]
        for tile in self._tiles[start]:
            own, stop = slice(tile.low - start, tile.high - start), tile.past + tile.tokens
            keys[:, 0, tile.past : stop], values[:, 0, tile.past : stop] = call.key[:, own], call.value[:, own]
            query, seen = call.query[:, own], (keys[:, :, :stop], values[:, :, :stop])
            edits = LayerEdits.of(attention_edits, layer, tile.low, tile.high)
            if not only_wanted or len(tile.wanted.values):
                outputs.append(self._output(call, tile, query, *seen, tile.wanted if only_wanted else None, edits))
            if reads is not None:
                reads.read(layer, call, edits, query, seen[0][:, 0], tile.low, partial(self._sight, tile, 0))
            if tile.survivors is not None:
                old, new = tile.survivors.on(keys.device)
                for buffer in (keys, values):
                    buffer.index_copy_(2, new, buffer.index_select(2, old))
        return torch.cat(outputs)

    def forget(self) -> None:
        """Free what is kept only to spare later blocks some work."""
        self._buffers.clear()
        for tile in itertools.chain(*self._tiles.values()):
            tile.masks.clear()
            if tile.whole_rows:
                tile.whole_rows.forget()
        self._kept_mask_bytes = 0

    def _cut(self, start: int, stop: int) -> Iterator[Tile]:
        tree, low = self._tree, start
        while low < stop:
            later = self._branch_starts[slice(*np.searchsorted(self._branch_starts, [low + 1, stop]))]
            ends = np.append(later, stop)
            high = self._tile_end(low, ends.tolist())
            count = batchable(tree.positions[ends - 1] + 1, ends - low) if self._in_rows else 0
            in_rows = count > 1 and ends[count - 1] >= high
            high = int(ends[count - 1]) if in_rows else high
            positions, branches = tree.positions[low:high], bool((later < high).any())
            kept = np.flatnonzero(tree.end[low:high] > high)
            survivors = Pick(positions[0] + kept, positions[kept]) if branches and len(kept) else None
            wanted = Indices(self._wanted[slice(*np.searchsorted(self._wanted, [low, high]))] - low)
            past, common, deepest = int(positions[0]), int(positions.min()), int(positions.max())
            whole_rows = WholeRows(positions, low) if in_rows else None
            yield Tile(low, high, past, common, deepest, branches, survivors, wanted, whole_rows)
            low = high

    def _tile_end(self, low: int, branch_ends: list[int]) -> int:
        """As many whole branches as fit, or else one of any length, which needs no mask. Few keys then outlive it."""
        return max((end for end in branch_ends if end - low <= self._tile_tokens), default=branch_ends[0])

    def buffers(self, number: int, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """Keys and values, each [key heads, 1, room, width]. Blocks of one shape use the same."""

        def reused(old: Tensor | None, new: Tensor) -> Tensor:
            shape = len(new), 1, self._room, new.shape[2]
            fits = old is not None and (old.shape, old.device, old.dtype) == (shape, new.device, new.dtype)
            return old if old is not None and fits else new.new_empty(shape)

        keys, values = self._buffers.pop(number, (None, None))
        self._buffers[number] = reused(keys, call.key), reused(values, call.value)
        return self._buffers[number]

    def _output(
        self,
        call: AttentionCall,
        tile: Tile,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        wanted: Indices | None,
        edits: LayerEdits,
    ) -> Tensor:
        """[queries, heads, width], for all of the tile's tokens or the wanted ones."""
        asking = wanted.on(query.device) if wanted else None
        if tile.whole_rows:
            output = tile.whole_rows.attend(call, query, keys, values, edits)
            return output if asking is None else output[asking]
        query = query if asking is None else query[:, asking]
        output = self._by_kernels(call, tile, query.unflatten(0, (len(keys), -1)), keys, values, asking, edits)
        output = output.flatten(0, 1).transpose(0, 1)
        if not edits.by_head:
            return output
        tokens = tile.low + (wanted.values if wanted else np.arange(tile.tokens))

        def sight(places: Tensor) -> Sight:
            return self._sight(tile, 0, places if asking is None else asking[places])

        return with_edited_heads(output, call, edits, tokens, (query, [keys[:, 0]], [values[:, 0]]), sight)

    def _by_kernels(
        self,
        call: AttentionCall,
        tile: Tile,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        asking: Tensor | None,
        edits: LayerEdits,
    ) -> Tensor:
        """[key heads, group, queries, width], with those edits that a mask can make."""
        hiding = edits.masks
        first = max(0, call.rule.first_visible(tile.common))
        windowed = call.rule.first_visible(tile.deepest) > 0
        restricted = bool(hiding) or windowed
        causal = not restricted and asking is None and not tile.branches

        def mask(from_position: int, rows: slice = slice(None)) -> Tensor:
            rule, chosen = call.rule if windowed else MaskRule(), range(query.shape[2])[rows]
            kind = asking is None, chosen, from_position, rule, query.dtype, query.device, *map(id, hiding)
            if kind in tile.masks:
                return tile.masks[kind]
            own = torch.arange(tile.tokens, device=query.device) if asking is None else asking
            built = self._sight(tile, from_position, own[rows]).mask(rule, edits, query)
            has_room = tile.branches and not built.is_cpu and self._kept_mask_bytes < _KEPT_MASK_BYTES
            if built.shape[1] <= _KEPT_MASK_KEYS or has_room:
                tile.masks[kind], self._kept_mask_bytes = built, self._kept_mask_bytes + built.nbytes
            return built

        if not kernels.on_cpu(query) and not call.cap and call.sinks is None:
            visible = keys[:, :, first:], values[:, :, first:]
            return kernels.accelerator_flash(call, query, *visible, partial(mask, first), causal)

        # The keys that the whole tile sees go apart, without a mask, where there are enough of them to gain.
        # One of them stays with the rest under a knock-out, which may hide all of those from a token, itself too.
        seen_by_all = min([tile.common, *(one.first_hidden(tile.low, tile.high) - 1 for one in hiding)])
        apart = not windowed and (causal or seen_by_all >= self._tile_tokens)
        split = seen_by_all if apart else first
        near = keys[:, :, split:], values[:, :, split:]
        flash = kernels.has_flash(call)
        if flash:
            found = kernels.cpu_flash(call, query, *near, None if causal else mask(split), causal)
        else:
            found = kernels.explicit(call, query, *near, partial(mask, split))
        if split > first:
            folded = query.flatten(1, 2)[:, None]  # the heads of a group become more queries of one head
            kernel, step = (kernels.cpu_flash, split) if flash else (kernels.explicit, _KEYS_AT_ONCE)
            for low, high in itertools.pairwise([*range(first, split, step), split]):
                found = found.merged(kernel(call, folded, keys[:, :, low:high], values[:, :, low:high], None))
        return found.finished(call)

    def _sight(self, tile: Tile, first: int, asking: Tensor) -> Sight:
        """Of some of the tile's tokens over the buffer from position `first` on. It is built on the device."""
        device, own = asking.device, slice(tile.low, tile.high)
        tokens, earlier = asking + tile.low, torch.arange(first, tile.past, device=device)
        in_tile = descends(tokens, torch.arange(tile.low, tile.high, device=device), self._end)
        related = torch.cat([earlier < self._reach.at(tokens)[:, None], in_tile], 1)
        return Sight(tokens, self._positions.at(tokens), torch.cat([earlier, self._positions.on(device)[own]]), related)


def descends(tokens: Tensor, keys: Tensor, end: Indices) -> Tensor:
    """[tokens, keys]: whether a key of the tree is that token or comes before it in its row."""
    return (keys <= tokens[:, None]) & (tokens[:, None] < end.at(keys))
