"""Try an intervention in every way of running a model."""

import numpy as np
import pytest
import torch
from support import (
    EXACT,
    alone,
    greedy_by_hand,
    logprobs_of,
    padded,
    random_ids,
    worst,
)

import hookscope

STEM = random_ids(12)
PROMPTS = [STEM + random_ids(5), STEM + random_ids(5), STEM[:9], random_ids(14)]
SPANS = [(2, 5), (3, 9), (2, 5), (1, 2)]
ANSWER = [20, 30, 40]


def assert_all_ways_agree(model, intervention, by_hand):
    """`by_hand(n)` is a context manager that does to row n what the intervention should."""
    states, logprobs, replies = [], [], []
    for n, prompt in enumerate(PROMPTS):
        with by_hand(n):
            states.append(alone(model, [prompt])[0, -1])
            logprobs.append(logprobs_of(model, prompt, ANSWER))
            replies.append(greedy_by_hand(model, prompt, 4, ends=()))
    model.generation_config.eos_token_id = None
    with intervention, torch.no_grad():
        for plan in ("auto", "padded"):
            options = {"plan": plan, "chunk_tokens": 7 if plan == "auto" else None}
            assert worst(hookscope.extract(model, PROMPTS, **options).layer(-1), torch.stack(states)) < EXACT
            scores = hookscope.score(model, PROMPTS, [ANSWER] * 4, **options)
            assert np.stack(scores.per_token) == pytest.approx(np.stack(logprobs), abs=EXACT)
            assert [reply.ids for reply in hookscope.generate(model, PROMPTS, 4, **options)] == replies
        for side in ("left", "right"):
            with hookscope.capture(model) as cap:
                model(**padded(PROMPTS, side))
            assert worst(cap.activations.layer(-1), torch.stack(states)) < EXACT
        for cache in (True, False):
            found = model.generate(**padded(PROMPTS, "left"), max_new_tokens=4, use_cache=cache)
            assert found[:, -4:].tolist() == replies
