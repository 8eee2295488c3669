"""Attention with plain kernels, which autograd can follow. The forward plan's merging of parts has a wrong gradient.

On the way up, each block's keys and values are shelved. On the way down, chunks come last first, so by the time a chunk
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
from hookscope.engine.mixers.routing import AttentionCall
from hookscope.engine.spill import Spill
from hookscope.engine.tree import Tree
from hookscope.hooks.placed import PlacedKnockOut


def plain_attention(call: AttentionCall, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """[queries, heads, width], from keys and values, [key heads, keys, width], and a mask to add, [queries, keys]."""
    query, keys, values = call.query.unflatten(0, (len(keys), -1)), keys[:, None], values[:, None]

    def explicit(query: Tensor, mask: Tensor) -> Tensor:
        scores = kernels.widened(query) @ kernels.widened(keys).mT * call.scale
        scores = (torch.tanh(scores / call.cap) * call.cap if call.cap else scores) + mask
        total = scores.logsumexp(-1)
        if call.sinks is not None:
            total = torch.logaddexp(total, call.sinks.view(len(keys), -1, 1))
        return (scores - total[..., None]).exp().to(values.dtype) @ values

    if call.cap or call.sinks is not None or keys.shape[-1] != values.shape[-1]:
        parts = [(query[:, :, rows], mask[rows]) for rows in kernels.query_slices(query, keys)]
        output = torch.cat([checkpoint(explicit, *part, use_reentrant=False) for part in parts], 2)
    elif kernels.on_cpu(query):
        keys, values = (tensor.expand(-1, query.shape[1], -1, -1) for tensor in (keys, values))
        output = scaled_dot_product_attention(query, keys, values, mask, scale=call.scale)
    else:
        output = kernels.accelerator_flash(call, query, keys, values, mask.__getitem__, causal=False)
    return output.flatten(0, 1).transpose(0, 1)


class ChunkedAttention:
    """Over a tree whose chunks run in order without gradients, and then in reverse with them."""

    def __init__(self, tree: Tree, knock_outs: Sequence[PlacedKnockOut], spill: Spill) -> None:
        self._tree, self._knock_outs, self._spill = tree, knock_outs, spill
        self._positions, self._end = Indices(tree.positions), Indices(tree.end)
        self._of_block: dict[tuple[int, int], Tensor] = {}  # by call, and 0 for keys or 1 for values
        self._gradients: dict[tuple[int, int], Tensor] = {}

    def __call__(self, block: int, number: int, start: int, call: AttentionCall) -> Tensor:
        stop = start + call.query.shape[1]
        first, mask = self._mask(block, start, stop, call)
        if stop - start == len(self._tree):
            return plain_attention(call, call.key, call.value, mask)
        keys, values = (
            self._with_earlier(block, (number, kind), own, first, start)
            for kind, own in enumerate([call.key, call.value])
        )
        return plain_attention(call, keys, values, mask)

    def _with_earlier(self, block: int, name: tuple[int, int], own: Tensor, first: int, start: int) -> Tensor:
        """The keys or values from token `first` up to the chunk's end."""
        size, stop = len(self._tree), start + own.shape[1]
        if (block, name) in self._spill:  # on the way down
            if stop == size:
                self._of_block[name] = self._spill.get((block, name))
                self._gradients[name] = kernels.widened(torch.zeros_like(self._of_block[name]))
            return _Joined.apply(own, self._of_block[name][:, first:stop], self._gradients[name][:, first:stop])
        if start == 0:
            self._of_block[name] = own.new_empty(len(own), size, own.shape[2])
        self._of_block[name][:, start:stop] = own
        if stop == size:
            self._spill.put((block, name), self._of_block[name])
        return self._of_block[name][:, first:stop]

    def _mask(self, block: int, start: int, stop: int, call: AttentionCall) -> tuple[int, Tensor]:
        """The first key that any token of the chunk sees, and the mask from there on."""
        positions, end, device = self._tree.positions, self._tree.end[:stop], call.query.device
        hiding = [one for one in self._knock_outs if block + 1 in one.layers]
        earliest = call.rule.first_visible(positions[start:stop])
        first = int(np.argmax((end > start) & (positions[:stop] >= earliest.min())))
        seen_by_all = (end[first:start] >= stop) & (positions[first:start] >= earliest.max()) & (not hiding)
        near = first + int(np.argmin([*seen_by_all, False]))

        queries, keys = torch.arange(start, stop, device=device), torch.arange(near, stop, device=device)
        own, theirs = self._positions.on(device)[start:stop, None], self._positions.on(device)[near:stop]
        allowed = (keys <= queries[:, None]) & (queries[:, None] < self._end.on(device)[near:stop])
        allowed &= theirs >= call.rule.first_visible(own)
        for knock_out in hiding:
            allowed &= ~knock_out.hides(queries, theirs)
        mask = call.query.new_zeros(stop - start, stop - first)
        mask[:, near - first :].masked_fill_(~allowed, -torch.inf)
        return first, mask


class _Joined(torch.autograd.Function):
    """Gives `whole`, which ends with the values of `own`. The gradient at all of it is added up in `total`."""

    @staticmethod
    def forward(context: Any, own: Tensor, whole: Tensor, total: Tensor) -> Tensor:
        context.total, context.count = total, own.shape[1]
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.total.add_(gradient)[:, -context.count :].to(gradient.dtype, copy=True), None, None
