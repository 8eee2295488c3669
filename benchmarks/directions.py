"""What `project_out` and `sweep` cost, beside plain hooks that have the matrix kernel which hookscope picks.

python benchmarks/directions.py [--parts entering,generating,sweeping] [--repeats 3]
"""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import Times, arguments, load, race, run_parts
from torch import Tensor

import hookscope
from hookscope.engine.linear import fastest_linear

EXAMPLES = Path(__file__).parents[1] / "examples"
LAYERS, SCALES, NEW_TOKENS, BATCH = (8, 14, 20, 26), (0.5, 1, 2, 4), 32, 32


def opened(args: Any) -> tuple[Any, Any, hookscope.Direction]:
    model, tokenizer = load(args)
    return model, tokenizer, hookscope.direction(hookscope.extract(model, EXAMPLES / "reviews.csv"), "mood", "bad")


def compared(times: Times, ours: str) -> dict[str, Any]:
    """Give each way's times, and the median ratio of ours to it."""
    ratios = {name: statistics.median(np.divide(times[ours], own)) for name, own in times.items()}
    return {name: {"seconds": own, "ours to this": round(float(ratios[name]), 2)} for name, own in times.items()}


def entering(args: Any, _scratch: Path) -> dict[str, Any]:
    model, _, direction = opened(args)

    def enter() -> None:
        with hookscope.project_out(model, direction[15]):
            pass

    enter()
    return race({"seconds": enter}, args.repeats)[0]


def generating(args: Any, _scratch: Path) -> dict[str, Any]:
    (model, tokenizer, direction), results = opened(args), dict[str, Any]()
    model.generation_config.eos_token_id = tokenizer.eos_token = None  # so that every reply has its full length
    unit, edit = direction[15] / direction[15].norm(), hookscope.project_out(model, direction[15])

    def without(_module: Any, _args: Any, output: Any) -> Any:
        states = output[0] if isinstance(output, tuple) else output
        states = states - (states @ unit)[..., None] * unit
        return (states, *output[1:]) if isinstance(output, tuple) else states

    @contextmanager
    def plain_hooks() -> Iterator[None]:
        branches = [branch for block in model.model.layers for branch in (block.self_attn, block.mlp)]
        with ExitStack() as hooks:
            for module in model.model.embed_tokens, *branches:
                hooks.enter_context(module.register_forward_hook(without))
            yield

    def own_generate(ids: Tensor, block: Any, kernel: Any = ExitStack) -> list[list[int]]:
        with block(), kernel():
            return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)[:, 16:].tolist()

    def ours(ids: Tensor) -> list[list[int]]:
        with edit:
            return [reply.ids for reply in hookscope.generate(model, ids.tolist(), NEW_TOKENS, tokenizer=tokenizer)]

    for rows in 1, 8:
        ids, kernel = (
            torch.tensor(np.random.default_rng(0).integers(100, 9000, (rows, 16))),
            partial(fastest_linear, model.device),
        )
        ways = {
            "hookscope.generate": partial(ours, ids),
            "model.generate under the edit": partial(own_generate, ids, lambda: edit),
            "plain hooks": partial(own_generate, ids, plain_hooks),
            "plain hooks, our kernel": partial(own_generate, ids, plain_hooks, kernel),
        }
        race(ways, 1)
        times, replies = race(ways, args.repeats)
        assert replies["hookscope.generate"] == replies["model.generate under the edit"] == replies["plain hooks"]
        results |= {f"{rows} rows, {name}": found for name, found in compared(times, "hookscope.generate").items()}
    return results


def sweeping(args: Any, _scratch: Path) -> dict[str, Any]:
    model, tokenizer, direction = opened(args)
    remarks, logs = (
        pd.read_csv(EXAMPLES / "remarks.csv").prompt,
        pd.read_json(EXAMPLES / "usual-logs.jsonl", lines=True),
    )
    prompts = [tokenizer.encode(f"{text}. All in all, it was") for text in remarks]
    neutral = [tokenizer.encode(messages[-1]["content"]) for messages in logs.messages]
    (answer,), (rival,) = tokenizer.encode(" bad"), tokenizer.encode(" good")

    def batches(rows: list[list[int]]) -> list[tuple[Tensor, Tensor]]:
        rows = sorted(rows, key=len)
        padded = [
            tokenizer.pad({"input_ids": rows[n : n + BATCH]}, padding_side="right", return_tensors="pt")
            for n in range(0, len(rows), BATCH)
        ]
        return [(batch["input_ids"], batch["attention_mask"].bool()) for batch in padded]

    def plain_hooks() -> list[float]:
        asked, texts = batches(prompts), batches(neutral)

        def measure() -> tuple[Tensor, list[Tensor]]:
            """Padding is on the right, so no mask is needed. The head runs only where it has to."""
            states = [model.model(ids, use_cache=False)[0][range(len(ids)), real.sum(1) - 1] for ids, real in asked]
            margin = torch.cat(states) @ (model.lm_head.weight[answer] - model.lm_head.weight[rival])
            return margin, [
                model.lm_head(model.model(ids, use_cache=False)[0][real]).log_softmax(1) for ids, real in texts
            ]

        with fastest_linear(model.device):
            (before, plain), found = measure(), []
            shares = [logprobs.exp() for logprobs in plain]
            for is_control, layer, scale in itertools.product((False, True), LAYERS, SCALES):
                drawn = torch.randn(len(direction[layer]))
                vector = scale * (drawn / drawn.norm() * direction[layer].norm() if is_control else direction[layer])
                with model.model.layers[layer - 1].register_forward_hook(lambda _m, _a, states, v=vector: states + v):
                    after, steered = measure()
                kl = torch.cat([(p * (first - second)).sum(1) for p, first, second in zip(shares, plain, steered)])
                found += [] if is_control else [float((after - before).mean()), float(kl.mean())]
        return found

    def ours() -> list[float]:
        how: dict[str, Any] = {
            "against": [[rival]] * len(prompts),
            "neutral": neutral,
            "layers": LAYERS,
            "scales": SCALES,
        }
        found = hookscope.sweep(model, direction, prompts, [[answer]] * len(prompts), **how)
        return found.frame()[["effect", "kl"]].to_numpy().ravel().tolist()

    hookscope.sweep(model, direction.at(8), prompts[:1], [[answer]])  # the proofs
    times, results = race({"sweep": ours, "plain hooks": plain_hooks}, args.repeats)
    assert np.allclose(results["sweep"], results["plain hooks"], atol=1e-3)
    return compared(times, "sweep") | {"tokens": [sum(map(len, rows)) for rows in (prompts, neutral)]}


if __name__ == "__main__":
    run_parts(arguments(__doc__), entering, generating, sweeping)
