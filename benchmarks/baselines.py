"""What a careful person would write with transformers alone."""

import copy
import os
from collections.abc import Hashable, Iterator, Sequence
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
    states = list[Tensor]()
    last = tuple(torch.tensor([range(len(prompts)), [len(ids) - 1 for ids in prompts]], device=model.device))
    with ExitStack() as hooks:
        for module in (model.model.embed_tokens, *model.model.layers):
            hooks.enter_context(module.register_forward_hook(lambda _m, _a, output: states.append(output[last])))
        yield states


def for_batch(cache: Any, rows: int) -> dict[str, Any]:
    """The arguments that put a copy of `cache` before each row."""
    if cache is None:
        return {"use_cache": False}
    own = copy.deepcopy(cache)
    own.batch_repeat_interleave(rows)
    return {"past_key_values": own, "use_cache": True}


def by_passage(model: Any, prompts: Prompts, passages: Sequence[Hashable]) -> Iterator[tuple[list[int], int, Any]]:
    """For each passage: its rows' numbers, how many tokens those have in common, and a cache of these tokens."""
    for passage in dict.fromkeys(passages):
        numbers = [n for n, own in enumerate(passages) if own == passage]
        shared = os.path.commonprefix([prompts[n][:-1] for n in numbers])
        cache = model.model(torch.tensor([shared]), use_cache=True).past_key_values if shared else None
        yield numbers, len(shared), cache


def states_in_batches(model: Any, prompts: Prompts, size: int, cache: Any = None) -> Tensor:
    """Without head, and without a mask: padding on the right needs none. `cache` holds what comes before each row."""
    found: dict[int, Tensor] = {}
    for numbers in sorted_batches(prompts, size):
        batch = [prompts[n] for n in numbers]
        with last_tokens(model, batch) as states:
            model.model(pad(batch)["input_ids"].to(model.device), **for_batch(cache, len(batch)))
        found.update(zip(numbers, torch.stack(states, 1)))
    return torch.stack([found[n] for n in range(len(prompts))])


def states_with_reused_cache(model: Any, prompts: Prompts, passages: Sequence[Hashable], size: int) -> Tensor:
    found: dict[int, Tensor] = {}
    for numbers, shared, cache in by_passage(model, prompts, passages):
        found.update(zip(numbers, states_in_batches(model, [prompts[n][shared:] for n in numbers], size, cache)))
    return torch.stack([found[n] for n in range(len(prompts))])


def scores_in_batches(model: Any, prompts: Prompts, answers: Prompts, size: int, cache: Any = None) -> np.ndarray:
    """With logits at the answers only."""
    rows, found = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers)], np.zeros(len(prompts))
    for numbers in sorted_batches(rows, size):
        states = model.model(pad([rows[n] for n in numbers])["input_ids"], **for_batch(cache, len(numbers)))[0]
        wanted = [own[len(prompts[n]) - 1 : len(rows[n])] for own, n in zip(states, numbers)]
        logprobs = model.lm_head(torch.cat(wanted)).log_softmax(-1).split(list(map(len, wanted)))
        for n, own in zip(numbers, logprobs):
            found[n] = own[range(len(own)), answers[n]].sum()
    return found


def scores_with_reused_cache(
    model: Any, prompts: Prompts, answers: Prompts, passages: Sequence[Hashable], size: int
) -> np.ndarray:
    found = np.zeros(len(prompts))
    for numbers, shared, cache in by_passage(model, prompts, passages):
        rests = [prompts[n][shared:] for n in numbers]
        found[numbers] = scores_in_batches(model, rests, [answers[n] for n in numbers], size, cache)
    return found


def replies_in_batches(model: Any, prompts: Prompts, new_tokens: int, size: int) -> Prompts:
    found: dict[int, list[int]] = {}
    for numbers in sorted_batches(prompts, size):
        found.update(zip(numbers, _replies(model, pad([prompts[n] for n in numbers], "left"), new_tokens)))
    return [found[n] for n in range(len(prompts))]


def replies_with_reused_cache(model: Any, prompts: Prompts, passages: Sequence[Hashable], new_tokens: int) -> Prompts:
    """A passage's questions are one batch, with the padding between passage and question."""
    found: dict[int, list[int]] = {}
    for numbers, shared, cache in by_passage(model, prompts, passages):
        starts, rests = pad([prompts[n][:shared] for n in numbers]), pad([prompts[n][shared:] for n in numbers], "left")
        batch = {name: torch.cat([starts[name], rests[name]], 1) for name in rests}
        cached = for_batch(cache, len(numbers)) if shared else {}
        found.update(zip(numbers, _replies(model, batch | cached, new_tokens)))
    return [found[n] for n in range(len(prompts))]


def _replies(model: Any, batch: dict[str, Any], new_tokens: int) -> Prompts:
    output, end = (
        model.generate(**batch, max_new_tokens=new_tokens, do_sample=False),
        model.generation_config.eos_token_id,
    )
    return [ids[: ids.index(end)] if end in ids else ids for ids in output[:, batch["input_ids"].shape[1] :].tolist()]
