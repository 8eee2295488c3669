"""Attention of a row's last tokens, with a gate added to their scores for each span, and the gradient at the gates.

Keys and values before a chunk are constants from a `KVCache`. A chunk holds its tokens once for each variant of the
gates. Scores exist for some queries at a time, and the way down computes them again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.positions import Indices
from hookscope.engine.kv_cache import KVCache
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call
from hookscope.hooks.attention_call import AttentionCall, probabilities, scores_at_once, widened
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.sight import Sight
from hookscope.model.compat import torch_api

# Gets a variant's number, some of its tokens, and two tensors of [heads, tokens, spans]: the gradient at the gate, and
# the share of the attention that goes to the span.
Record = Callable[[int, slice, Tensor, Tensor], None]


class GatedAttention:
    """For `Backward`. `gates` is [variants, tokens, spans], for the tokens from the position `first` on."""

    def __init__(self, past: KVCache, spans: np.ndarray, gates: np.ndarray, first: int, record: Record) -> None:
        self._past, self._first, self.record = past, first, record
        self.variants, self.bounds = len(gates), Indices(spans.T)
        owners = np.full(first + gates.shape[1], len(spans))  # the last gate is that of all other keys, and stays open
        for number, (start, stop) in enumerate(spans):
            owners[start:stop] = number
        self.owners, self.gates = Indices(owners), torch.from_numpy(np.pad(gates, ((0, 0), (0, 0), (0, 1)))).float()

    def __call__(self, block: int, number: int, start: int, call: AttentionCall) -> Tensor:
        before = start // self.variants
        keys, values = self._past.get(block, number, self._first + before)
        chunk = _ScanChunk(self, call, before, widened(keys[:, 0]), widened(values[:, 0]))
        return _Attend.apply(call.query, call.key, call.value, chunk).transpose(0, 1)


@dataclass
class _ScanChunk:
    """Tensors have the key heads first. The heads of a group count as more queries of one head."""

    owner: GatedAttention
    call: AttentionCall
    before: int  # the gated tokens before it
    keys: Tensor
    values: Tensor

    def parts(self, query: Tensor) -> Iterator[tuple[int, slice, slice]]:
        """A variant, the place of all its tokens in the chunk, and that of some of them."""
        count = query.shape[1] // self.owner.variants
        step = max(1, scores_at_once(query) // 4 // (len(query) * (self.keys.shape[1] + count)))
        for variant in range(self.owner.variants):
            own = slice(variant * count, (variant + 1) * count)
            for low in range(own.start, own.stop, step):
                yield variant, own, slice(low, min(low + step, own.stop))

    def gated(self, own: slice, rows: slice) -> slice:
        return slice(self.before + rows.start - own.start, self.before + rows.stop - own.start)

    def folded(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(len(self.keys), -1, tensor.shape[-1])

    def shares(self, query: Tensor, key: Tensor, variant: int, own: slice, rows: slice) -> tuple[Tensor, Tensor | None]:
        """The softmax, [heads, queries, keys]; and where scores are capped, the cap's slope."""
        call, device, asking = self.call, query.device, self.folded(query[:, rows])
        scores = torch.cat([attention_call.scores(call, asking, keys) for keys in (self.keys, key[:, own])], -1)
        scores = scores.view(len(self.keys), len(query) // len(self.keys), -1, scores.shape[-1])
        slope = 1 - (scores.flatten(0, 1) / call.cap) ** 2 if call.cap else None
        keys = torch.arange(scores.shape[-1], device=device)
        queries = keys[self.keys.shape[1] :][rows.start - own.start : rows.stop - own.start]
        gates = uploaded(self.owner.gates[variant, self.gated(own, rows)], device)
        gates = gates[:, self.owner.owners.on(device)[: len(keys)]]
        scores += gates.masked_fill_(~Sight(queries, queries, keys).allowed(call.rule, LayerEdits()), -torch.inf)
        return probabilities(scores, call.sinks).flatten(0, 1), slope

    def mixed(self, weights: Tensor, earlier: Tensor, own: Tensor) -> Tensor:
        """[heads, queries, width]."""
        folded, length = self.folded(weights), earlier.shape[1]
        return (folded[..., :length] @ earlier + folded[..., length:] @ own).view(*weights.shape[:2], -1)

    def by_span(self, weights: Tensor) -> Tensor:
        starts, stops = self.owner.bounds.on(weights.device)
        sums = torch.nn.functional.pad(weights.cumsum(-1), (1, 0))
        return sums[..., stops] - sums[..., starts]


class _Attend(torch.autograd.Function):
    """All tensors are [heads, tokens, width]."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, chunk: _ScanChunk) -> Tensor:
        context.chunk = chunk
        context.save_for_backward(query, key, value)
        with torch_api.autocast_off(query.device):
            outputs = [
                chunk.mixed(chunk.shares(query, key, *part)[0], chunk.values, widened(value[:, part[1]]))
                for part in chunk.parts(query)
            ]
        return torch.cat(outputs, 1).to(value.dtype)

    @staticmethod
    def backward(context: Any, above: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        chunk: _ScanChunk = context.chunk
        query, key, value = map(kernels.widened, context.saved_tensors)
        to_query, to_key, to_value = map(torch.zeros_like, (query, key, value))
        length = chunk.keys.shape[1]
        with torch_api.autocast_off(query.device):
            for variant, own, rows in chunk.parts(query):
                shares, slope = chunk.shares(query, key, variant, own, rows)
                wanted = chunk.folded(widened(above[:, rows]))
                to_scores = torch.cat([wanted @ chunk.values.mT, wanted @ value[:, own].mT], -1).view_as(shares)
                to_scores.mul_(shares).addcmul_(shares, to_scores.sum(-1, keepdim=True), value=-1)
                chunk.owner.record(variant, chunk.gated(own, rows), chunk.by_span(to_scores), chunk.by_span(shares))
                to_scores *= chunk.call.scale if slope is None else slope * chunk.call.scale
                to_query[:, rows] = chunk.mixed(to_scores, chunk.keys, key[:, own])
                to_key[:, own] += chunk.folded(to_scores)[..., length:].mT @ chunk.folded(query[:, rows])
                to_value[:, own] += chunk.folded(shares)[..., length:].mT @ wanted
        return *(gradient.to(context.saved_tensors[0].dtype) for gradient in (to_query, to_key, to_value)), None
