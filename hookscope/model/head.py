"""From the last layer's states to logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError
from hookscope.core.overrides import hooked, replaced
from hookscope.model import compat
from hookscope.model.blocks import Stack, stream_in, stream_out, with_stream_out
from hookscope.model.calls import logits_in, run_model

_LOGITS_AT_ONCE = 1 << 22  # numbers


class Head:
    """Whatever the model does after its blocks: norm, projection, scale and cap.

    Families do those in their own `forward`, each in its own way. So that code runs, with the blocks taken out and
    the states put where the last block's output would be.
    """

    def __init__(
        self, stack: Stack, vocabulary: int | None, block_returns: Sequence[Any] = (), entry: nn.Module | None = None
    ) -> None:
        """Blocks are taken out where `block_returns` has their output's shape: blanks, or None for a bare tensor.

        With `entry`, the states are that module's output, and not the last block's.
        """
        self._stack, self._block_returns = stack, block_returns
        self.entry = stack.blocks[-1] if entry is None else entry
        self._rows_at_once = max(32, _LOGITS_AT_ONCE // (vocabulary or _LOGITS_AT_ONCE))

    def slices(self, states: Tensor) -> Iterator[Tensor]:
        """The logits of `states`, [n, hidden], some rows at a time: never all of n × vocabulary."""
        for part in states.split(self._rows_at_once):
            yield self.logits(part)

    def logits(self, states: Tensor) -> Tensor:
        """[n, vocabulary] from [n, hidden]."""

        def skip(block_return: Any, *args: Any, **kwargs: Any) -> Any:
            return with_stream_out(block_return, stream_in(args, kwargs))

        def insert_states(_block: nn.Module, _args: tuple, output: Any) -> Any:
            return with_stream_out(output, states[:, None].to(stream_out(output).device))

        with ExitStack() as undo:
            for block, block_return in zip(self._stack.blocks, self._block_returns):
                undo.enter_context(replaced(block, "forward", partial(skip, block_return)))
            undo.enter_context(hooked(self.entry.register_forward_hook(insert_states)))
            logits = logits_in(run_model(self._stack, np.zeros((len(states), 1), np.int64)))
        if logits is None or logits.shape[:2] != (len(states), 1):
            raise no_head(self._stack)
        return logits[:, 0]


def require_head(stack: Stack) -> None:
    """Refuse a transformers model that predicts no tokens. Of any other model, only a run will tell."""
    model: Any = stack.model
    if stack.config is not None and hasattr(model, "can_generate") and not model.can_generate():
        raise no_head(stack)


def no_head(stack: Stack) -> HookscopeError:
    return HookscopeError(
        f"{type(stack.model).__name__} has no head that predicts tokens, so it does not generate text and no row "
        "can be scored, from row 0 on. Use a causal LM, as AutoModelForCausalLM loads it."
    )


def head_weights_held(stack: Stack) -> ExitStack:
    """Keep offloaded embeddings in memory over many calls of the head."""
    held = ExitStack()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        if hasattr(stack.model, getter):
            held.enter_context(compat.weights_held(getattr(stack.model, getter)()))
    return held
