"""Attention over many short branches at once, as transformers runs it: a batch of whole rows, causal and unmasked.

Each branch is laid out as the row that it ends, from position 0, and padded on the right:

    keys      a b c d .        the branches "a b c d" and "e f g", which starts after "a b"
              a b e f g
    queries   a b c d .
              . . e f g        a dot is a copy of some query, whose result is dropped

So the keys that rows share are copied for each, and only for this call. All else in a block sees them once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hookscope.core.positions import Indices
from hookscope.engine.mixers import kernels
from hookscope.hooks.attention_call import AttentionCall, MaskRule
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.sight import Sight

_LONGEST_ROW = 1024  # a longer one keeps a device busy by itself
_MOST_COPIES = 3  # the rows' tokens, as a multiple of their branches'. Beyond it, a mask over shared keys costs less
_BATCH_TOKENS = 16384


def batchable(lengths: np.ndarray, tokens: np.ndarray) -> int:
    """How many of some branches, from the first on, are worth a batch.

    `lengths` are those of their rows, and `tokens` counts the branches' own tokens up to each one's end.
    """
    fits = (np.maximum.accumulate(lengths) <= _LONGEST_ROW) & (lengths.cumsum() <= _MOST_COPIES * tokens)
    return int(np.flatnonzero(fits)[-1]) + 1 if fits.any() else 0


@dataclass
class _Batch:
    """Rows of like length. Both arrays are [rows, length]."""

    keys: Indices  # places in the buffer
    queries: Indices  # places among the branches' tokens
    masks: dict[tuple, Tensor] = field(default_factory=dict)  # that later blocks use again


class WholeRows:
    """Some consecutive tokens of a tree, from its token `first` on, which have these `positions`.

    The buffer of keys has their ancestors by position, and then these tokens.
    """

    def __init__(self, positions: np.ndarray, first: int) -> None:
        self._first, past = first, int(positions[0])
        rows, row = [], np.arange(past)
        for own in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(positions) != 1) + 1):
            rows.append((row := np.concatenate([row[: positions[own[0]]], past + own]), own))
        self._batches: list[_Batch] = []
        places, done = np.empty(len(positions), np.int64), 0  # of each token's result among all batches'
        for chosen in _by_length(rows):
            length = len(chosen[0][0])
            keys = np.stack([row.take(np.arange(length), mode="clip") for row, _ in chosen])
            firsts = np.array([own[0] for _, own in chosen])
            self._batches.append(_Batch(Indices(keys), Indices(np.maximum(keys - past, firsts[:, None]))))
            for _, own in chosen:
                places[own], done = done + positions[own], done + length
        self._places = Indices(places)

    def attend(self, call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, edits: LayerEdits) -> Tensor:
        """[tokens, heads, width], from the query, [heads, tokens, width], and buffers, [key heads, 1, keys, width]."""
        group, device, outputs = len(query) // len(keys), query.device, []
        by_token = [tensor.expand(-1, group, -1, -1).permute(2, 0, 1, 3) for tensor in (keys, values)]
        for batch in self._batches:
            given = [query.transpose(0, 1)[batch.queries.on(device)]]
            given += [tensor[batch.keys.on(device)].flatten(2, 3) for tensor in by_token]
            q, k, v = (tensor.transpose(1, 2) for tensor in given)
            output = kernels.in_rows(call, q, k, v, self._mask(batch, call.rule, edits, query))
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return kernels.joined(outputs).index_select(0, self._places.on(device))

    def forget(self) -> None:
        for batch in self._batches:
            batch.masks.clear()

    def _mask(self, batch: _Batch, rule: MaskRule, edits: LayerEdits, like: Tensor) -> Tensor | None:
        """[rows or 1, 1, length, length], or None where the rows are plainly causal."""
        length = batch.keys.values.shape[1]
        if not edits.masks and rule.first_visible(length - 1) <= 0:
            return None
        kind = rule, like.dtype, like.device, *map(id, edits.masks)
        if kind not in batch.masks:
            positions, tokens = torch.arange(length, device=like.device), self._first + batch.queries.on(like.device)
            batch.masks[kind] = Sight(tokens, positions, positions).mask(rule, edits, like).view(-1, 1, length, length)
        return batch.masks[kind]


def _by_length(rows: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Batches in which no row is padded to more than twice its length."""
    rows = sorted(rows, key=lambda row: -len(row[0]))
    while rows:
        longest = len(rows[0][0])
        yield (chosen := [row for row in rows[: _BATCH_TOKENS // longest] if 2 * len(row[0]) >= longest])
        rows = rows[len(chosen) :]
