"""Leave a model's large weights on disk, to be read when their turn comes."""

import shutil
import tempfile
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from hookscope.core.errors import HookscopeError
from hookscope.core.memory import format_bytes, release_freed
from hookscope.model import compat
from hookscope.model.blocks import Stack

TOKENS_AT_ONCE = 1 << 18


def tokens_at_once(stack: Stack) -> int:
    """How many go through one block before the next is read. 0 for a model whose weights are at hand."""
    return TOKENS_AT_ONCE if any(weight.is_meta for block in stack.blocks for weight in block.parameters()) else 0


def each_held(blocks: Sequence[nn.Module]) -> Generator[None, None, None]:
    """Holds the weights of one block after another, and reads the next one's meanwhile."""
    with ThreadPoolExecutor(1) as reader:

        def read(n: int) -> Future | None:
            on_disk = n < len(blocks) and any(weight.is_meta for weight in blocks[n].parameters())
            return reader.submit(compat.reader_of_weights(blocks[n])) if on_disk else None

        coming = read(0)
        for n, block in enumerate(blocks):
            streamed = coming is not None
            with compat.weights_held(block, read=coming.result() if coming else None):
                coming = read(n + 1)
                yield
            if streamed:
                release_freed()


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
