"""Close entries of the attention mask that a model hands to a block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.hooks.placed import PlacedKnockOut


def closed_mask(
    mask: Any, shape: tuple[int, int], key_positions: Tensor, knock_outs: Sequence[PlacedKnockOut]
) -> Tensor:
    """[batch, 1, tokens, keys]. `key_positions`, [batch, cached + tokens], is -1 at padding."""
    (batch, tokens), seen, device = shape, key_positions.shape[1], key_positions.device
    if mask is None:  # left to sdpa's own causal masking
        mask = torch.ones(1, 1, tokens, seen, dtype=torch.bool, device=device).tril(seen - tokens)
    if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == tokens):
        raise HookscopeError(
            "knock_out needs a mask with an entry for each pair of tokens, and this call has none. "
            "Load the model with attn_implementation='sdpa' or 'eager'."
        )
    keys = mask.shape[3]
    if keys <= seen:  # the cache of a sliding window has dropped the oldest
        key_positions = key_positions[:, seen - keys :]
    else:  # a static cache has room for more
        key_positions = torch.nn.functional.pad(key_positions, (0, keys - seen), value=-1)

    indices = torch.arange(batch * tokens, device=device).view(batch, tokens)
    hidden = torch.stack([knock_out.hides(indices, key_positions) for knock_out in knock_outs]).any(0)
    hidden = hidden[:, None].to(mask.device)
    if mask.dtype == torch.bool:
        return mask & ~hidden
    return torch.where(hidden, torch.finfo(mask.dtype).min, mask)
