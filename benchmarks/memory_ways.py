"""More ways for hookscope's bench to measure. Each wraps the model, and gives a function of [ids] of one length."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from reading import made_up
from transformers import AutoTokenizer

import hookscope

Way = Callable[[list[list[int]]], torch.Tensor]


def score(model: Any) -> Way:
    """The last 32 tokens are the answer."""

    def way(prompts: list[list[int]]) -> torch.Tensor:
        split = max(1, len(prompts[0]) - 32)
        return torch.tensor(hookscope.score(model, [prompts[0][:split]], [prompts[0][split:]]).logprob)

    return way


def attribute(model: Any) -> Way:
    """Made-up passages, as many as fit the length. The question is on one in the middle."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    rows = made_up()[::5]
    ends = list(itertools.accumulate(len(tokenizer.encode(row["context"])) + 2 for row in rows))

    def way(prompts: list[list[int]]) -> torch.Tensor:
        chosen = rows[: max(1, sum(end < len(prompts[0]) - 64 for end in ends))]
        asked, context = chosen[len(chosen) // 2], "\n\n".join(row["context"] for row in chosen)
        return torch.tensor(
            hookscope.attribute(model, asked["prompt"], context, asked["answer"], tokenizer=tokenizer).scores
        )

    return way
