"""`steer` and `patch`: context managers that edit the residual stream."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.errors import HookscopeError
from hookscope.hooks.blocks import Blocks, Stack, find_stack
from hookscope.hooks.edits import Edit
from hookscope.hooks.stream import Stream
from hookscope.layers import resolve_layer


def steer(
    model: nn.Module, *, layer: int, vector: Any, scale: float = 1.0, tokens: str = "all", blocks: Blocks = None
) -> AbstractContextManager[None]:
    """Add `scale * vector` to the residual stream at `layer`.

        with hookscope.steer(model, layer=12, vector=direction, scale=2):
            model.generate(**batch)

    `vector` is [hidden], or [rows, hidden]. `tokens` is "all" (every real token, generated ones too) or
    "last" (the prompt's last token).
    """
    if tokens not in ("all", "last"):
        raise HookscopeError(f"steer acts on tokens='all' or tokens='last', not {tokens!r}.")
    stack = find_stack(model, blocks)
    values = _vectors(vector)
    return editing(stack, Edit(resolve_layer(layer, stack.depth), values, False, tokens == "all", float(scale)))


def patch(model: nn.Module, *, layer: int, state: Any, blocks: Blocks = None) -> AbstractContextManager[None]:
    """Replace the state of the prompt's last real token at `layer`.

        with hookscope.patch(model, layer=12, state=donor.layer(12)):
            logits = model(**batch).logits

    `state` is [hidden], or [rows, hidden].
    """
    stack = find_stack(model, blocks)
    return editing(stack, Edit(resolve_layer(layer, stack.depth), _vectors(state), True, False))


@contextmanager
def editing(stack: Stack, *edits: Edit) -> Iterator[None]:
    if hidden := getattr(stack.config, "hidden_size", None):
        for edit in edits:
            edit.check_width(hidden)
    with Stream.of(stack) as stream:
        stream.edits += edits
        try:
            yield
        finally:
            stream.edits = [edit for edit in stream.edits if edit not in edits]


def _vectors(values: Any) -> Tensor:
    values = torch.as_tensor(values)
    if values.ndim not in (1, 2) or not values.numel():
        raise HookscopeError(f"An edit takes [hidden] or [rows, hidden], not the shape {list(values.shape)}.")
    if not values.isfinite().all():
        raise HookscopeError("The edit's vector holds NaN or infinity. Check how it was computed.")
    return values[0] if values.ndim == 2 and len(values) == 1 else values
