"""Leave a model's large weights on disk, to be read when their turn comes."""

import mmap
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError
from hookscope.core.memory import format_bytes, release_freed
from hookscope.model.blocks import Stack
from hookscope.model.compat import accelerate_api

TOKENS_AT_ONCE = 1 << 18


def tokens_at_once(stack: Stack) -> int:
    """How many go through one block before the next is read. 0 for a model whose weights are at hand."""
    return TOKENS_AT_ONCE if any(weight.is_meta for block in stack.blocks for weight in block.parameters()) else 0


def each_held(blocks: Sequence[nn.Module]) -> Generator[None, None, None]:
    """Holds the weights of one block after another, and reads the next one's meanwhile."""
    with ThreadPoolExecutor(1) as reader:

        def read(n: int) -> Future | None:
            on_disk = n < len(blocks) and any(weight.is_meta for weight in blocks[n].parameters())
            return reader.submit(_reader_of(blocks[n])) if on_disk else None

        coming = read(0)
        for n, block in enumerate(blocks):
            streamed = coming is not None
            with accelerate_api.weights_held(block, read=coming.result() if coming else None):
                coming = read(n + 1)
                yield
                # The block's work may still be queued, so the next one's weights must not get this one's memory.
                wait([coming] if coming else [])
            if streamed:
                release_freed()


def _reader_of(block: nn.Module) -> Callable[[], dict[nn.Module, dict[str, Tensor]]]:
    """A function that brings the block's offloaded weights to its device, for another thread to run.

    Where the device has streams, the copies run on one of their own, beside the work of the block before. They start
    once the work that is queued by now is done, since they may take the memory of the weights that it used.
    """
    weights = accelerate_api.offloaded_weights(block)
    devices = {device for *_, device in weights if device.type != "cpu" and hasattr(_backend(device), "Stream")}
    queued = [_backend(device).current_stream(device).record_event() for device in devices]

    def read() -> dict[nn.Module, dict[str, Tensor]]:
        found: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
        with ExitStack() as streams:
            for device in devices:
                streams.enter_context(_backend(device).stream(stream := _copying_stream(device)))
                streams.callback(stream.synchronize)
            on_host = [_in_memory(stored[name], device) for _, name, stored, device in weights]
            for event in queued:
                event.synchronize()
            for (module, name, _, device), weight in zip(weights, on_host):
                found[module][name] = weight.to(device, non_blocking=device in devices)
        return found

    return read


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type)


@cache
def _copying_stream(device: torch.device) -> Any:
    """Always the same, since torch keeps freed memory for the stream that asked for it."""
    return _backend(device).Stream(device)


def _in_memory(weight: Tensor, device: torch.device) -> Tensor:
    """Read a weight that may only be mapped from its file. For an accelerator it is pinned, to be copied ahead."""
    if device.type not in ("cpu", "mps") and weight.is_cpu:
        return weight.pin_memory()
    if weight.is_cpu and weight.is_contiguous():
        weight.view(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()
    return weight


def device_map(outline: Stack, device: str) -> dict[str, str]:
    """Blocks, embeddings and the head stay on disk; the small rest is loaded."""
    model: Any = outline.model
    if device == "auto":
        device = str(torch.accelerator.current_accelerator())
    large = [*outline.blocks, model.get_input_embeddings(), model.get_output_embeddings()]
    places: dict[str, str] = {}

    def place(module: nn.Module, name: str) -> None:
        if module in large or not any(inner in large for inner in module.modules()):
            places[name] = "disk" if module in large else device
            return
        for part, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            places[f"{name}.{part}".lstrip(".")] = device
        for part, child in module.named_children():
            place(child, f"{name}.{part}".lstrip("."))

    place(model, "")
    return places


def release_after_blocks(stack: Stack) -> None:
    """Weights that come and go leave holes in the heap, which would add up over a pass to several blocks' worth."""

    def release(block: nn.Module, *_: Any) -> None:
        if next(block.parameters()).is_meta:  # and not held for further chunks
            release_freed()

    for block in stack.blocks:
        block.register_forward_hook(release)


def check_room(outline: Stack, dtype: str) -> None:
    """transformers stacks a mixture's experts into one tensor as it loads, and writes that to a temporary folder."""
    weights = [item for block in outline.blocks for item in block.named_parameters()]
    experts = [weight for name, weight in weights if weight.ndim == 3 and "expert" in name]
    needed = sum(weight.numel() * getattr(torch, dtype, weight.dtype).itemsize for weight in experts)
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if needed > free:
        raise HookscopeError(
            f"Streaming this model copies its experts, {format_bytes(needed)}, to {tempfile.gettempdir()}, which has "
            f"{format_bytes(free)} free. Set TMPDIR to a larger disk, or halve the copy with --dtype bfloat16."
        )
