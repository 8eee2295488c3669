"""Greedy answers, in batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hookscope.engine.job import input_device
from hookscope.engine.kernels import fastest_linear
from hookscope.engine.prompts import context_length
from hookscope.hooks.blocks import Stack
from hookscope.hooks.passes import has_recurrence, rope_threshold

_BATCH_ROWS, _BATCH_TOKENS = 32, 8192
# A checkpoint's own settings may sample or penalise repeats, and neither is greedy.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
_GREEDY |= dict.fromkeys(("temperature", "top_p", "top_k", "max_length"))  # type: ignore[arg-type]


def batches(stack: Stack, prompts: Sequence[list[int]], new_tokens: int) -> Iterator[list[int]]:
    """Prompts of about one length; of exactly one where padding would change the model's states."""
    limit = min(filter(None, (rope_threshold(stack.config), context_length(stack.config), 1 << 62)))
    recurrent, batch = has_recurrence(stack), list[int]()
    for n in sorted(range(len(prompts)), key=lambda n: len(prompts[n])):
        length, shortest = len(prompts[n]), len(prompts[batch[0] if batch else n])
        padded = length > (shortest if recurrent or length + new_tokens > limit else 1.3 * shortest + 16)
        if batch and (padded or len(batch) == _BATCH_ROWS or (len(batch) + 1) * length > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(n)
    yield batch


def generate(stack: Stack, tokenizer: Any, prompts: Sequence[list[int]], new_tokens: int) -> list[tuple[str, bool]]:
    """Each prompt's reply, and whether it was cut off."""
    model: Any = stack.model
    named = model.generation_config.eos_token_id
    ends = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    ends, width = sorted({int(id) for id in ends if id is not None}), max(map(len, prompts))
    pad, device = ends[0] if ends else 0, input_device(stack)
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    room = max(1, min(new_tokens, (context_length(stack.config) or 1 << 62) - width))
    stops = {"max_new_tokens": room, "eos_token_id": ends or None, "pad_token_id": pad}
    with fastest_linear(device):
        output = model.generate(input_ids=ids, attention_mask=mask, **stops, **_GREEDY)
    replies = []
    for new in getattr(output, "sequences", output)[:, width:].tolist():
        end = next((n for n, id in enumerate(new) if id in ends), None)
        replies.append((tokenizer.decode(new[:end], skip_special_tokens=True).strip(), end is None))
    return replies
