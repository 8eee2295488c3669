"""Change attention in the model's own forward: by the mask that a block gets, or around its attention function."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Indices
from hookscope.hooks.attention_call import AttentionCall, MaskRule, configs_of
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.sight import Sight, with_edited_heads
from hookscope.model.compat import transformers_api
from hookscope.model.split import Team

_NAME = "hookscope_edited"


def closed_mask(mask: Any, shape: tuple[int, int], key_positions: Tensor, edits: LayerEdits) -> Tensor:
    """[batch, 1, tokens, keys]. `key_positions`, [batch, cached + tokens], is -1 at padding."""
    (batch, tokens), seen, device = shape, key_positions.shape[1], key_positions.device
    if mask is None:  # left to sdpa's own causal masking
        mask = torch.ones(1, 1, tokens, seen, dtype=torch.bool, device=device).tril(seen - tokens)
    if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == tokens):
        raise needs_masks()
    indices, keys = (
        torch.arange(batch * tokens, device=device).view(batch, tokens),
        _of_keys(key_positions, mask.shape[3]),
    )
    allowed = Sight(indices, indices, keys[:, None], related=True).allowed(MaskRule(), edits)[:, None].to(mask.device)
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, torch.finfo(mask.dtype).min)


def needs_masks() -> HookscopeError:
    return HookscopeError(
        "This edit needs a mask with an entry for each pair of tokens, and this call has none. "
        "Load the model with attn_implementation='sdpa' or 'eager'."
    )


def _of_keys(positions: Tensor, keys: int) -> Tensor:
    """The cache of a sliding window has dropped the oldest, and a static one has room for more."""
    seen = positions.shape[1]
    return (
        positions[:, seen - keys :] if keys <= seen else torch.nn.functional.pad(positions, (0, keys - seen), value=-1)
    )


@dataclass
class EditedAttention:
    """Stands in for one block's attention function. It runs that, and then computes the edited heads again."""

    block: nn.Module
    edits: LayerEdits
    key_positions: Indices  # [batch, cached + tokens]
    team: Team
    heads: int = 0  # that the call had, in the whole model
    calls: int = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            self._own = {
                id(config): transformers_api.attention_implementation(config)
                for config in configs_of(self.block.modules())
            }
            for config in configs_of(self.block.modules()):
                undo.enter_context(transformers_api.attention_replaced(config, _NAME))
            undo.callback(_installed.reset, _installed.set(self))
            yield

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> Any:
        name, self.calls = self._own[id(module.config)], self.calls + 1
        with transformers_api.attention_replaced(module.config, name):
            output, weights = _function_of(module, name)(module, query, key, value, mask, **more)
        batch, own_heads, tokens, _ = query.shape
        first_head = self.team.first_head(own_heads, stated := getattr(module.config, "num_attention_heads", own_heads))
        self.heads = stated if self.team.tensor_group else own_heads
        has_pairs = isinstance(mask, Tensor) and mask.ndim == 4
        if not has_pairs and name != "sdpa" and getattr(module.config, "attention_chunk_size", None):
            raise needs_masks()
        rule = MaskRule(None if has_pairs or name == "sdpa" else more.get("sliding_window"))
        scale, cap = more.get("scaling") or query.shape[-1] ** -0.5, None if name == "sdpa" else more.get("softcap")
        call = AttentionCall((query, key, value), rule, scale, cap, more.get("s_aux"), first_head)
        positions, rows = self.key_positions.on(query.device), []
        weights = weights.clone() if isinstance(weights, Tensor) and weights.ndim == 4 else None

        def sight(row: int, asking: Tensor) -> Sight:
            bias = mask.expand(batch, -1, tokens, -1)[row, :, :, : key.shape[2]][:, asking] if has_pairs else None
            bias = bias.float().log() if bias is not None and bias.dtype == torch.bool else bias
            own, keys = positions[row, positions.shape[1] - tokens + asking], _of_keys(positions, key.shape[2])[row]
            return Sight(row * tokens + asking, own, keys, True if has_pairs else None, bias)

        def show(row: int, asking: Tensor, heads: list[int], edited: Tensor) -> None:
            if weights is not None:
                weights[row, uploaded(heads, asking.device)[:, None], asking] = edited.to(weights.dtype)

        for n in range(batch):
            given, own = (query[n], [key[n]], [value[n]]), n * tokens + np.arange(tokens)
            how = partial(sight, n), partial(show, n)
            rows.append(with_edited_heads(output[n], call, self.edits, own, given, *how))
        return torch.stack(rows), weights


def _function_of(module: nn.Module, name: str | None) -> Any:
    """Each model's file has its own eager attention."""
    if name in (None, "eager"):
        homes = (sys.modules[kind.__module__] for kind in type(module).__mro__)
        return next(home.eager_attention_forward for home in homes if hasattr(home, "eager_attention_forward"))
    return transformers_api.attention_function(name)


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any) -> Any:
    return _installed.get()(module, query, key, value, attention_mask, **more)


_installed: ContextVar[EditedAttention] = ContextVar("edited attention")
AttentionInterface.register(_NAME, _attend)
