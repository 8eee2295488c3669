"""Attention with plain kernels, which autograd can follow. The forward plan's merging of parts has a wrong gradient.

On the way up, each block's keys and values are stored. On the way down, chunks come last first, so by the time a chunk
has its turn, the gradient at its keys holds all that later tokens have sent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from hookscope.core.positions import Indices
from hookscope.engine.mixers import kernels
from hookscope.engine.mixers.attention import descends
from hookscope.engine.spill import Spill
from hookscope.engine.tree import Tree
from hookscope.hooks.attention_call import AttentionCall, probabilities, query_slices, scores, widened
from hookscope.hooks.placed import LayerEdits, PlacedAttention
from hookscope.hooks.sight import Sight, with_edited_heads


def plain_attention(call: AttentionCall, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[queries, heads, width], from keys and values, [key heads, keys, width], and a mask to add, [queries, keys]."""
    query, keys, values = call.query.unflatten(0, (len(keys), -1)), keys[:, None], values[:, None]

    def explicit(query: Tensor, mask: Tensor) -> Tensor:
        return probabilities(scores(call, query, keys) + mask, call.sinks).to(values.dtype) @ values

    if call.cap or call.sinks is not None or keys.shape[-1] != values.shape[-1]:
        parts = [
            (query[:, :, rows], mask[rows])
            for rows in query_slices(query.shape[2], len(call.query) * keys.shape[2], query)
        ]
        output = torch.cat([checkpoint(explicit, *part, use_reentrant=False) for part in parts], 2)
    elif kernels.on_cpu(query):
        keys, values = (tensor.expand(-1, query.shape[1], -1, -1) for tensor in (keys, values))
        output = scaled_dot_product_attention(query, keys, values, mask, scale=call.scale)
    else:
        output = kernels.accelerator_flash(call, query, keys, values, mask.__getitem__, causal=False)
    return output.flatten(0, 1).transpose(0, 1)


class ChunkedAttention:
    """Over a tree whose chunks run in order without gradients, and then in reverse with them."""

    def __init__(self, tree: Tree, attention_edits: Sequence[PlacedAttention], spill: Spill) -> None:
        self._tree, self._attention_edits, self._spill = tree, attention_edits, spill
        self._positions, self._end = Indices(tree.positions), Indices(tree.end)
        self._of_block: dict[tuple[int, int], Tensor] = {}  # by call, and 0 for keys or 1 for values
        self._gradients: dict[tuple[int, int], Tensor] = {}

    def __call__(self, block: int, number: int, start: int, call: AttentionCall) -> Tensor:
        stop = start + call.query.shape[1]
        edits = LayerEdits.of(self._attention_edits, block + 1, start, stop)
        (first, mask), keys, values = self._mask(start, stop, call, edits), call.key, call.value
        if stop - start < len(self._tree):
            keys, values = (
                self._with_earlier(block, (number, n), own, first, start) for n, own in enumerate([keys, values])
            )
        output, tokens = plain_attention(call, keys, values, mask), np.arange(start, stop)
        given = call.query, [keys], [values]
        return with_edited_heads(output, call, edits, tokens, given, lambda own: self._sight(start + own, first, stop))

    def _with_earlier(self, block: int, name: tuple[int, int], own: Tensor, first: int, start: int) -> Tensor:
        """The keys or values from token `first` up to the chunk's end."""
        size, stop = len(self._tree), start + own.shape[1]
        if (block, name) in self._spill:  # on the way down
            if stop == size:
                self._of_block[name] = self._spill.get((block, name))
                self._gradients[name] = widened(torch.zeros_like(self._of_block[name]))
            return _Joined.apply(own, self._of_block[name][:, first:stop], self._gradients[name][:, first:stop])
        if start == 0:
            self._of_block[name] = own.new_empty(len(own), size, own.shape[2])
        self._of_block[name][:, start:stop] = own
        if stop == size:
            self._spill.put((block, name), self._of_block[name])
        return self._of_block[name][:, first:stop]

    def _mask(self, start: int, stop: int, call: AttentionCall, edits: LayerEdits) -> tuple[int, Tensor]:
        """The first key that any token of the chunk sees, and the mask from there on."""
        positions, end, device = self._tree.positions, self._tree.end[:stop], call.query.device
        earliest = call.rule.first_visible(positions[start:stop])
        first = int(np.argmax((end > start) & (positions[:stop] >= earliest.min())))
        seen_by_all = (end[first:start] >= stop) & (positions[first:start] >= earliest.max()) & (not edits.masks)
        near = first + int(np.argmin([*seen_by_all, False]))

        allowed = self._sight(torch.arange(start, stop, device=device), near, stop).allowed(call.rule, edits)
        mask = call.query.new_zeros(stop - start, stop - first)
        mask[:, near - first :].masked_fill_(~allowed, -torch.inf)
        return first, mask

    def _sight(self, tokens: Tensor, first: int, stop: int) -> Sight:
        keys = torch.arange(first, stop, device=tokens.device)
        return Sight(tokens, self._positions.at(tokens), self._positions.at(keys), descends(tokens, keys, self._end))


class _Joined(torch.autograd.Function):
    """Gives `whole`, which ends with the values of `own`. The gradient at all of it is added up in `total`."""

    @staticmethod
    def forward(context: Any, own: Tensor, whole: Tensor, total: Tensor) -> Tensor:
        context.total, context.count = total, own.shape[1]
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.total.add_(gradient)[:, -context.count :].to(gradient.dtype, copy=True), None, None
