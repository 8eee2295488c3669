"""From the last layer's states to logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.overrides import hooked, replaced
from hookscope.core.sites import Side
from hookscope.model.blocks import Stack, first_argument, first_output, stream_in, with_stream_in, with_stream_out
from hookscope.model.calls import logits_in, run_model
from hookscope.model.compat import accelerate_api
from hookscope.model.room import free_memory, halved_to_fit

T = TypeVar("T")
_LOGITS_ON_CPU, _MOST_LOGITS = 1 << 22, 1 << 27  # numbers
_BYTES_A_LOGIT = 32  # with the copies that are made of it, and as much again to spare


class Head:
    """Whatever the model does after its blocks: norm, projection, scale and cap.

    Families do those in their own `forward`, each in its own way. So that code runs, with the blocks taken out and
    the states put where the last block's output would be.
    """

    def __init__(
        self,
        stack: Stack,
        vocabulary: int | None,
        block_returns: Sequence[Any] = (),
        entry: nn.Module | None = None,
        side: Side = "output",
    ) -> None:
        """Blocks are taken out where `block_returns` has their output's shape: blanks, or None for a bare tensor.

        With `entry`, the states are those at this `side` of that module, and not the last block's output.
        """
        self._stack, self._vocabulary, self._block_returns = stack, vocabulary, block_returns
        self.entry, self.side = stack.blocks[-1] if entry is None else entry, side

    @cached_property
    def rows_at_once(self) -> int:
        free = free_memory(self._stack)
        logits = _LOGITS_ON_CPU if free is None else min(_MOST_LOGITS, free // _BYTES_A_LOGIT)
        return max(32, logits // (self._vocabulary or logits) // 16 * 16)  # which no kernel has to pad

    def in_slices(self, states: Tensor, read: Callable[[Tensor, slice], T]) -> Iterator[T]:
        """Give what `read` makes of the logits of some of `states`, [n, hidden], at a time, and of their place.

        So all of n × vocabulary is never held. Where the device runs out of memory, the slices are halved.
        """

        def read_next(count: int) -> tuple[int, T]:
            self.rows_at_once = self.rows_at_once if count == wanted else count
            return count, read(self.logits(states[done : done + count]), slice(done, done + count))

        done = 0
        while wanted := min(self.rows_at_once, len(states) - done):
            count, result = halved_to_fit(self._stack, wanted, read_next)
            done += count
            yield result

    def logits(self, states: Tensor) -> Tensor:
        """[n, vocabulary] from [n, hidden]."""

        def skip(block_return: Any, *args: Any, **kwargs: Any) -> Any:
            return with_stream_out(block_return, stream_in(args, kwargs))

        with ExitStack() as undo:
            for block, block_return in zip(self._stack.blocks, self._block_returns):
                undo.enter_context(replaced(block, "forward", partial(skip, block_return)))
            undo.enter_context(self.at_entry(lambda own: uploaded(states[:, None], own.device)))
            logits = logits_in(run_model(self._stack, np.zeros((len(states), 1), np.int64)))
        if logits is None or logits.shape[:2] != (len(states), 1):
            raise no_head(self._stack)
        return logits[:, 0]

    def at_entry(self, change: Callable[[Tensor], Tensor]) -> AbstractContextManager:
        """Within this, the states at the entry are replaced by what `change` makes of them."""

        def on_input(_module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            return with_stream_in(args, kwargs, change(first_argument(args, kwargs)))

        def on_output(_module: nn.Module, _args: tuple, output: Any) -> Any:
            return with_stream_out(output, change(first_output(output)))

        if self.side == "input":
            return hooked(self.entry.register_forward_pre_hook(on_input, with_kwargs=True))
        return hooked(self.entry.register_forward_hook(on_output))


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
            held.enter_context(accelerate_api.weights_held(getattr(stack.model, getter)()))
    return held
