"""Attention of some queries over some keys, by the kernels that each device has.

Heads that share their keys form a group. A query is [key heads, group, queries, width], keys and values are
[key heads, 1, keys, width], and a mask is [queries, keys], added to the scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hookscope.hooks.attention_call import (
    AttentionCall,
    grouped_product,
    probabilities,
    query_slices,
    scores,
    scores_at_once,
    widened,
)
from hookscope.model.compat import torch_api


@dataclass
class Partial:
    """Attention over a part of the keys. Parts merge exactly, by the log-sum-exp of their scores."""

    output: Tensor  # [key heads, group, queries, width]
    weight: Tensor  # [key heads, group, queries]

    def merged(self, other: "Partial") -> "Partial":
        weight = other.weight.reshape(self.weight.shape)
        share = torch.sigmoid(weight - self.weight)[..., None]
        output = torch.lerp(self.output.to(share.dtype), other.output.reshape(self.output.shape).to(share.dtype), share)
        return Partial(output, torch.logaddexp(self.weight, weight))

    def finished(self, call: AttentionCall) -> Tensor:
        if call.sinks is None:
            return self.output
        return self.output * torch.sigmoid(self.weight - call.sinks.view(len(self.output), -1, 1))[..., None]


def on_cpu(tensor: Tensor) -> bool:
    """Only there does torch have a fused kernel that also gives the log-sum-exp."""
    return tensor.device.type == "cpu"


def is_fused(query: Tensor) -> bool:
    """Whether CUDA has a kernel that holds no scores. It has none for float64, nor for bfloat16 on a T4 or V100."""
    if not query.is_cuda or query.dtype == torch.float64 or query.shape[-1] % 8:
        return False
    return query.dtype != torch.bfloat16 or torch.cuda.get_device_capability(query.device)[0] >= 8


def has_flash(call: AttentionCall) -> bool:
    return on_cpu(call.query) and not call.cap and call.key.shape[-1] == call.value.shape[-1]


def attended(call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Partial:
    """For few queries, by the best kernel that gives a part. The mask may have further axes, and a row for all."""
    if has_flash(call):
        return cpu_flash(call, query, keys, values, mask)
    return explicit(call, query, keys, values, lambda rows: mask[..., rows, :] if mask.shape[-2] > 1 else mask)


def cpu_flash(
    call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
) -> Partial:
    keys, values = _for_each_head(query, keys), _for_each_head(query, values)
    return Partial(*torch_api.cpu_flash_attention(query, keys, values, mask, causal, call.scale))


def accelerator_flash(
    call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Callable[[slice], Tensor], causal: bool
) -> Tensor:
    """`mask` gives some rows of the mask. If it is `causal`, the queries are those of the last keys.

    The kernels get tensors as transformers hands them over: a batch of one, keys copied for each head, and a mask
    with four axes. Keys that are only broadcast make CUDA's memory-efficient kernel read the wrong row of a mask.
    """
    heads_at_once = max(1, scores_at_once(query) // (query.shape[1] * keys[0].numel()))
    outputs = []
    for group in zip(*(tensor.split(heads_at_once) for tensor in (query, keys, values))):
        q, k, v = (_for_each_head(group[0], tensor).contiguous().flatten(0, 1)[None] for tensor in group)
        outputs.append(_in_bounded_calls(q, k, v, mask, causal, call.scale)[0].unflatten(0, group[0].shape[:2]))
    return joined(outputs)


def _in_bounded_calls(
    query: Tensor, keys: Tensor, values: Tensor, mask: Callable[[slice], Tensor], causal: bool, scale: float
) -> Tensor:
    """A fused call holds its mask. Any other may hold the scores of all heads, and a Mac aborts beyond 4 GiB."""
    queries, length = query.shape[2], keys.shape[2]
    if causal and is_fused(query):
        return scaled_dot_product_attention(
            query, keys, values, torch_api.causal_to_the_end(queries, length), scale=scale
        )
    step, outputs = max(1, scores_at_once(query) // (length * (1 if is_fused(query) else query.shape[1]))), []
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        asking = query[:, :, rows].contiguous()  # a Mac's kernels misread strides
        outputs.append(scaled_dot_product_attention(asking, keys, values, mask(rows)[None, None], scale=scale))
    return joined(outputs, 2)


def in_rows(call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Attention within each row of a batch. All are [rows, heads, length, width]. Without a mask it is causal."""
    by_kernel, (rows, heads, length, _) = not call.cap and call.sinks is None, query.shape
    if by_kernel and is_fused(query):
        return scaled_dot_product_attention(query, keys, values, mask, is_causal=mask is None, scale=call.scale)
    mask = query.new_full((1, 1, length, length), -torch.inf).triu_(1) if mask is None else mask
    outputs = []
    for own in query_slices(rows, heads * length * length, query):
        q, k, v = (tensor[own].contiguous() for tensor in (query, keys, values))  # a Mac's kernels misread strides
        own_mask = mask[own] if len(mask) > 1 else mask
        if by_kernel:
            outputs.append(scaled_dot_product_attention(q, k, v, own_mask, scale=call.scale))
        else:
            sinks = None if call.sinks is None else call.sinks.repeat(len(q))
            outputs.append(probabilities(scores(call, q, k).add_(own_mask), sinks).to(v.dtype) @ v)
    return joined(outputs)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, without the copy where there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def explicit(
    call: AttentionCall, query: Tensor, keys: Tensor, values: Tensor, mask: Callable[[slice], Tensor] | None
) -> Partial:
    """With the scores in memory, for some queries at a time: for caps, sinks, and values narrower than their keys."""
    outputs, weights, keys = [], [], widened(keys)
    for rows in query_slices(query.shape[2], query.shape[0] * query.shape[1] * keys.shape[2], query):
        found = scores(call, query[:, :, rows], keys)
        if mask is not None:
            found += mask(rows)
        weights.append(found.logsumexp(-1))
        outputs.append(grouped_product(found.sub_(weights[-1][..., None]).exp_().to(values.dtype), values))
    return Partial(torch.cat(outputs, 2), torch.cat(weights, 2))


def _for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    return shared.expand(-1, query.shape[1], -1, -1)
