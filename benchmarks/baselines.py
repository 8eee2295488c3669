"""What a careful person would write with transformers alone."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

Prompts = list[list[int]]


def sorted_batches(prompts: Prompts, size: int) -> Iterator[list[int]]:
    """The rows' numbers."""
    order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
    for start in range(0, len(order), size):
        yield order[start : start + size]


def pad(prompts: Prompts, side: str = "right") -> dict[str, Tensor]:
    rows = [torch.tensor(ids) for ids in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


@contextmanager
def last_tokens(model: Any, prompts: Prompts) -> Iterator[list[Tensor]]:
    """Plain hooks that keep each row's last real token of a batch that is padded on the right."""
    states, last = list[Tensor](), (range(len(prompts)), [len(ids) - 1 for ids in prompts])
    with ExitStack() as hooks:
        for module in (model.model.embed_tokens, *model.model.layers):
            hooks.enter_context(module.register_forward_hook(lambda _m, _a, output: states.append(output[last])))
        yield states


def states_in_batches(model: Any, prompts: Prompts, size: int, cache: Any = None) -> Tensor:
    """Without head, and without a mask: padding on the right needs none. `cache` holds what comes before each row."""
    found: dict[int, Tensor] = {}
    for numbers in sorted_batches(prompts, size):
        batch, own = [prompts[n] for n in numbers], copy.deepcopy(cache)
        if own is not None:
            own.batch_repeat_interleave(len(batch))
        with last_tokens(model, batch) as states:
            model.model(pad(batch)["input_ids"], past_key_values=own, use_cache=own is not None)
        found.update(zip(numbers, torch.stack(states, 1)))
    return torch.stack([found[n] for n in range(len(prompts))])


def states_with_reused_cache(model: Any, pairs: Sequence[tuple[list[int], list[int]]], size: int) -> Tensor:
    """Of each context and question. A cache is filled once for each context."""
    by_context: dict[tuple[int, ...], list[int]] = {}
    for n, (context, _) in enumerate(pairs):
        by_context.setdefault(tuple(context), []).append(n)
    found: dict[int, Tensor] = {}
    for shared, numbers in by_context.items():
        cache = model.model(torch.tensor([shared]), use_cache=True).past_key_values if shared else None
        found.update(zip(numbers, states_in_batches(model, [pairs[n][1] for n in numbers], size, cache)))
    return torch.stack([found[n] for n in range(len(pairs))])


def scores_in_batches(model: Any, prompts: Prompts, answers: Prompts, size: int) -> np.ndarray:
    """With logits at the answers only."""
    rows, found = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers)], np.zeros(len(prompts))
    for numbers in sorted_batches(rows, size):
        states = model.model(pad([rows[n] for n in numbers])["input_ids"], use_cache=False).last_hidden_state
        wanted = [own[len(prompts[n]) - 1 : len(rows[n])] for own, n in zip(states, numbers)]
        logprobs = model.lm_head(torch.cat(wanted)).log_softmax(-1).split(list(map(len, wanted)))
        for n, own in zip(numbers, logprobs):
            found[n] = own[range(len(own)), answers[n]].sum()
    return found


def replies_in_batches(model: Any, prompts: Prompts, new_tokens: int, size: int) -> Prompts:
    found, end = {}, model.generation_config.eos_token_id
    for numbers in sorted_batches(prompts, size):
        batch = pad([prompts[n] for n in numbers], "left")
        output = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
        for n, ids in zip(numbers, output[:, batch["input_ids"].shape[1] :].tolist()):
            found[n] = ids[: ids.index(end)] if end in ids else ids
    return [found[n] for n in range(len(prompts))]
