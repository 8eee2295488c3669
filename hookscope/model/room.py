"""How much room a model's accelerators have, and what is done where they run out of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hookscope.core.devices import free_bytes
from hookscope.core.errors import DeviceFull, OutOfStep
from hookscope.model.blocks import Stack
from hookscope.model.calls import input_device
from hookscope.model.compat import torch_api
from hookscope.model.split import team_of

T = TypeVar("T")
MORE_ROOM = "Use --stream-weights (stream_weights=True), a smaller dtype or shorter prompts, or free the device."


def free_memory(stack: Stack) -> int | None:
    """The bytes that the fullest of the model's accelerators has free, in any process. None for a model on a CPU.

    It is rounded down to a power of two, so that batches, and with them the rounding, seldom differ between two runs.
    """
    if (first := input_device(stack)).type == "cpu":
        return None
    others = {weight.device for weight in stack.model.parameters() if weight.device.type == first.type}
    free = min(team_of(stack).gathered(min(map(free_bytes, {first, *others}))))
    return 1 << max(0, free.bit_length() - 1)


def halved_to_fit(stack: Stack, size: int, run: Callable[[int], T], least: int = 1) -> T:
    """Call `run` with a batch's size, and again with half of that for as long as the device runs out of memory."""
    while True:
        try:
            return run(size)
        except (RuntimeError, DeviceFull) as error:
            require_retry(stack, error, can_shrink=size > least)
        size //= 2  # and only now are the failed try's tensors free


def require_retry(stack: Stack, error: Exception, can_shrink: bool) -> None:
    """Raise, unless the error is a lack of memory that a smaller batch may mend."""
    if not (torch_api.is_out_of_memory(error) or isinstance(error, DeviceFull)):
        raise error
    if team_of(stack).groups:  # the others are waiting in the middle of a block, and cannot be told
        raise OutOfStep(
            "One device of a split model ran out of memory. Give all processes a smaller --chunk-tokens "
            "(chunk_tokens=), or batch_size= for generate, or split the model over more of them."
        ) from error
    if not can_shrink:
        raise DeviceFull(f"The device ran out of memory, even with the smallest batches. {MORE_ROOM}") from error


@contextmanager
def advice_where_full(stack: Stack) -> Iterator[None]:
    """For work that cannot be made smaller."""
    try:
        yield
    except RuntimeError as error:
        require_retry(stack, error, can_shrink=False)
