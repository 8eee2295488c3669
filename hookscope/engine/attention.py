"""Attention over a prefix tree, one chunk after another, for one block at a time."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from hookscope.engine.tree import Tree
from hookscope.hooks.blocks import Stack
from hookscope.hooks.stream import replaced

_NAME = "hookscope"
_HARMLESS = {"position_ids", "cache_position", "use_cache", "sliding_window", "output_router_logits", "return_dict"}
_HARMLESS |= {"is_causal"}  # the mask says it too
_KEYS_AT_ONCE = 1024  # where scores have to be held in memory
_handler: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


class Unsupported(Exception):
    """The model does something that the block-wise plan cannot. The message is the reason."""


@dataclass(frozen=True)
class Rule:
    """Stands in for a mask: causal, within `window` tokens if that is set."""

    window: int | None


def _rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Rule | None:
    """None for any other kind of mask, which matters only if a block uses it."""
    samples = torch.tensor(sorted({0, 1, 2, *(n * (local_size or 5000) + d for n in (1, 2) for d in (-1, 0, 1))}))
    queries, keys, zero = samples[:, None], samples[None, :], torch.tensor(0)
    expected = (keys <= queries) & (queries - keys < (local_size or 1 << 62))
    try:
        return Rule(local_size) if torch.equal(mask_function(zero, zero, queries, keys), expected) else None
    except IndexError:  # it looks tokens up in a table of this call
        return None


def _dispatch(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any) -> Any:
    return _handler.get()(query, key, value, attention_mask, **more), None


AttentionInterface.register(_NAME, _dispatch)
AttentionMaskInterface.register(_NAME, _rule)


@contextmanager
def tree_attention(stack: Stack) -> Iterator[None]:
    """Route the blocks' attention to the function given to `handled_by`."""
    modules = (*stack.ancestors, *(module for block in stack.blocks for module in block.modules()))
    configs = {id(config): config for module in modules if hasattr(config := vars(module).get("config"), "to_dict")}
    with ExitStack() as undo:
        for config in configs.values():
            undo.enter_context(replaced(config, "_attn_implementation_internal", _NAME))
        yield


@contextmanager
def handled_by(handler: Callable[..., Tensor]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class TreeAttention:
    """Holds the keys and values of the current token's ancestors, by position, and of nothing else."""

    def __init__(self, tree: Tree, chunk: int, tile: int, caps: bool) -> None:
        """`caps` says whether the model's own attention obeys `softcap`."""
        self._tree, self._tile, self._caps = tree, tile, caps
        self._room = int(tree.positions.max()) + 1 + min(tile, chunk, len(tree))
        self._held: list[Tensor] = []
        self._branches = np.flatnonzero(np.diff(tree.positions) != 1) + 1

    def attend(
        self, start: int, wanted: np.ndarray | None, query: Tensor, key: Tensor, value: Tensor, rule: Any, **more: Any
    ) -> Tensor:
        """[1, tokens, heads, width] for the chunk at `start`; only for its `wanted` tokens if given.

        Query, key and value are [1, heads, tokens, width]. Chunks must come in order.
        """
        settings = self._settings(rule, query, **more)
        if [(held.shape[::2], held.device) for held in self._held] != [(x.shape[1::2], x.device) for x in (key, value)]:
            self._held = [x.new_empty(x.shape[1], self._room, x.shape[3]) for x in (key, value)]
        positions, outputs = self._tree.positions, []
        for low, high in self._tiles(start, start + query.shape[2]):
            past, count = int(positions[low]), high - low
            for held, new in zip(self._held, (key, value)):
                held[:, past : past + count] = new[0, :, low - start : high - start]
            asking = np.arange(count) if wanted is None else wanted[(wanted >= low) & (wanted < high)] - low
            if len(asking):
                asks = query[0, :, low - start : high - start]
                asks = asks if len(asking) == count else asks[:, asking]
                outputs.append(self._attend_tile(low, high, asking, asks, rule.window, **settings).transpose(0, 1))
            if positions[high - 1] != past + count - 1:  # keep the last token's ancestors, at their positions
                kept = np.flatnonzero(self._tree.end[low:high] >= high)
                for held in self._held:
                    held[:, positions[low + kept]] = held[:, past + kept]
        return torch.cat(outputs or [value.new_empty(0, query.shape[1], value.shape[3])])[None].to(query.dtype)

    def _settings(self, rule: Any, query: Tensor, scaling: float | None = None, **more: Any) -> dict[str, Any]:
        if not isinstance(rule, Rule) or len(query) != 1:
            raise Unsupported("its attention is not plainly causal or a sliding window")
        cap, sinks = more.pop("softcap", None), more.pop("s_aux", None)
        for name, given in more.items():
            unset = given is None or (isinstance(given, bool | float | int) and not given)
            if name not in _HARMLESS and not unset:
                raise Unsupported(f"its attention takes {name!r}")
        return {"scale": scaling or query.shape[-1] ** -0.5, "cap": cap if self._caps else None, "sinks": sinks}

    def _tiles(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """A long stretch without a branch is one tile, and needs no mask. Elsewhere small tiles waste less."""
        while start < stop:
            at = np.searchsorted(self._branches, start, side="right")
            branch = int(self._branches[at]) if at < len(self._branches) else stop
            end = min(stop, max(branch, start + self._tile))
            yield start, end
            start = end

    def _mask(self, low: int, high: int, asking: np.ndarray, first: int, window: int | None, like: Tensor) -> Tensor:
        """What the asking tokens of a tile may see: the held keys from `first` on, then the tile's own."""
        positions, own = self._tree.positions[low:high], np.arange(high - low)
        earlier, asks = np.arange(first, positions[0]), asking[:, None]
        ancestors = earlier < np.minimum.accumulate(positions)[asks]
        allowed = np.concatenate([ancestors, (own <= asks) & (low + asks < self._tree.end[low:high])], 1)
        if window:
            allowed &= positions[asks] - np.concatenate([earlier, positions]) < window
        return like.new_zeros(allowed.shape).masked_fill_(torch.from_numpy(~allowed).to(like.device), -torch.inf)

    def _attend_tile(
        self,
        low: int,
        high: int,
        asking: np.ndarray,
        query: Tensor,
        window: int | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        positions = self._tree.positions[low:high]
        common, stop = int(positions.min()), int(positions[0]) + high - low
        window = window if window and positions.max() >= window else None
        first = max(0, common - window + 1) if window else 0
        plain = not window and len(asking) == high - low and positions[-1] == stop - 1
        keys, values = (held[:, None, :stop] for held in self._held)
        query = query.unflatten(0, (len(keys), -1))  # [key heads, group, tokens, width]

        if not _has_flash(query) and not cap and sinks is None:  # one fused call, on an accelerator
            from torch.nn.attention.bias import causal_lower_right

            rows = len(asking)
            bias = causal_lower_right(rows, stop) if plain else self._mask(low, high, asking, first, window, query)
            keys, values = (x[:, :, first:].expand(-1, query.shape[1], -1, -1) for x in (keys, values))
            return scaled_dot_product_attention(query, keys, values, bias, scale=scale).flatten(0, 1)

        # What all of the tile sees needs no mask. The parts merge exactly by their log-sum-exp.
        flash = _has_flash(query) and not cap and keys.shape[-1] == values.shape[-1]
        split = common if not window and (plain or common >= 2 * self._tile) else first
        mask = None if plain and flash else self._mask(low, high, asking, split, window, query)
        output, weight = _attend(query, keys[:, :, split:], values[:, :, split:], mask, mask is None, scale, cap, flash)
        folded = query.flatten(1, 2)[:, None] if split > first else query  # the heads of a group share their keys
        for a, b in itertools.pairwise([*range(first, split, (split or 1) if flash else _KEYS_AT_ONCE), split]):
            more, its = _attend(folded, keys[:, :, a:b], values[:, :, a:b], None, False, scale, cap, flash)
            its = its.reshape(weight.shape)
            share = torch.sigmoid(its - weight)[..., None]
            output = torch.lerp(output.to(share.dtype), more.reshape(output.shape).to(share.dtype), share)
            weight = torch.logaddexp(weight, its)
        if sinks is not None:
            output = output * torch.sigmoid(weight - sinks.view(len(keys), -1, 1))[..., None]
        return output.flatten(0, 1)


def _has_flash(query: Tensor) -> bool:
    """Whether torch has a fused kernel here that also gives the log-sum-exp."""
    return query.device.type == "cpu"


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float, cap: Any, flash: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores."""
    if flash:
        keys, values = (x.expand(-1, query.shape[1], -1, -1) for x in (keys, values))
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, keys, values, 0.0, causal, attn_mask=mask, scale=scale)
    scores = (query @ keys.mT).to(torch.promote_types(query.dtype, torch.float32)).mul_(scale)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    if mask is not None:
        scores += mask
    weight = scores.logsumexp(-1)
    return scores.sub_(weight[..., None]).exp_().to(values.dtype) @ values, weight
