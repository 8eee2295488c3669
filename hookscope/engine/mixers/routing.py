"""Take over a model's attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hookscope.core.devices import uploaded
from hookscope.core.errors import Unsupported
from hookscope.core.overrides import hooked
from hookscope.engine.job import HookedModel
from hookscope.engine.linear import without_linear_layers
from hookscope.hooks.attention_call import AttentionCall, MaskRule, configs_of
from hookscope.model.calls import Argument
from hookscope.model.compat import transformers_api

_NAME = "hookscope"
# Arguments that change nothing in attention, or that say what the mask says too.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict"}
_HARMLESS |= {"is_causal", "sliding_window"}


Handler = Callable[[AttentionCall], Tensor]  # gives [tokens, heads, width], or a batch of one such
_handler: ContextVar[tuple[Handler, HookedModel]] = ContextVar("attention")


@contextmanager
def attention_routed(model: HookedModel) -> Iterator[None]:
    """Masks become rules, and the blocks' attention goes to the function that `handled_by` names."""
    stack = model.stack
    with ExitStack() as undo:
        for config in configs_of([*stack.ancestors, *(module for block in stack.blocks for module in block.modules())]):
            undo.enter_context(transformers_api.attention_replaced(config, _NAME))
        yield


@contextmanager
def handled_by(model: HookedModel, handler: Handler) -> Iterator[None]:
    token = _handler.set((handler, model))
    try:
        yield
    finally:
        _handler.reset(token)


@contextmanager
def positions_as_cache(model: HookedModel, blocks: list[nn.Module], positions: np.ndarray) -> Iterator[None]:
    """Where attention counts a token's position as the cache's length plus its place in the call, make that right."""
    with ExitStack() as hooks:
        for block in blocks if model.spec.counts_cached_tokens else []:
            cache = _PositionCache(
                positions - np.arange(len(positions)), Argument(block.forward, transformers_api.CACHE_NAMES)
            )
            hooks.enter_context(hooked(block.register_forward_pre_hook(cache.pass_to_block, with_kwargs=True)))
        yield


class _PositionCache:
    """Holds nothing, and has a length for each token."""

    def __init__(self, lengths: np.ndarray, argument: Argument) -> None:
        self._lengths, self._argument = torch.from_numpy(lengths), argument

    def pass_to_block(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._lengths = uploaded(self._lengths, args[0].device)
        return self._argument.put(args, kwargs, self)

    def get_seq_length(self, _layer: int = 0) -> Tensor:
        return self._lengths

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _make_rule(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, device: Any = None, **_: Any
) -> MaskRule | None:
    """The rule that gives this mask at the positions where rules differ. None matters only if a block uses it."""
    zero, queries, keys, masks = _samples(local_size)
    try:
        allowed = mask_function(zero, zero, queries, keys)
    except IndexError:  # it looks tokens up in a table of this call
        return None
    except RuntimeError:  # it holds a tensor that is on the model's device
        allowed = mask_function(zero, zero, queries.to(device), keys.to(device)).cpu()
    return next((rule for rule, mask in masks.items() if torch.equal(allowed, mask)), None)


@cache
def _samples(local_size: int | None) -> tuple[Tensor, Tensor, Tensor, dict[MaskRule, Tensor]]:
    """A zero, the positions as queries and as keys, and each rule's mask there."""
    edges = [n * (local_size or 5000) + step for n in (1, 2) for step in (-1, 0, 1)]
    samples = torch.tensor(sorted({0, 1, 2, *edges}), device="cpu")
    queries, keys, rules = samples[:, None], samples[None, :], (MaskRule(window=local_size), MaskRule(chunk=local_size))
    return (
        samples[0],
        queries,
        keys,
        {rule: (keys <= queries) & (keys >= rule.first_visible(queries)) for rule in rules},
    )


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, MaskRule) or len(query) != 1 or query.shape[2] != key.shape[2]:
        raise Unsupported("its attention is not plainly causal, a sliding window or chunked")
    for name, given in more.items():
        unset = given is None or (isinstance(given, bool | float | int) and not given)
        if name not in _HARMLESS and not unset:
            raise Unsupported(f"its attention takes {name!r}")
    handler, model = _handler.get()
    scale = scaling or query.shape[-1] ** -0.5
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotation leaves them in float32
    cap, first_head = softcap if model.spec.caps_scores else None, model.team.first_head(query.shape[1], model.heads)
    call = AttentionCall((query, key, value), attention_mask, scale, cap, s_aux, first_head)
    with without_linear_layers():
        output = handler(call)
        return (output if output.ndim == 4 else output[None]).to(query.dtype), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_rule)
