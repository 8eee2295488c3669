"""What `predict`, the lens and `read` cost on one long prompt, beside plain code.

python benchmarks/tokens.py [--parts predict,lens,read] [--repeats 3]

The plain code runs its head in slices, keeps the same numbers, and has the matrix kernel that hookscope picks. Each
way runs in a fresh process, and they take turns.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import arguments, in_turns, load, run_parts
from torch import Tensor

import hookscope
from hookscope.apps.bench.worker import watch
from hookscope.engine.linear import fastest_linear

LAYER, SLICE = 15, 256


def ranked(model: Any, normed: Tensor, followed: Tensor | None, entropy: bool = False) -> list[Tensor]:
    """Give each state's top five tokens, and a token's log-probability and rank, by default the top one's."""
    found = []
    for start in range(0, len(normed), SLICE):
        logprobs = model.lm_head(normed[start : start + SLICE]).log_softmax(1)
        best = logprobs.topk(5)
        own = logprobs.gather(1, best.indices[:, :1] if followed is None else followed[start : start + SLICE])
        more = [-(logprobs.exp() * logprobs).sum(1)] if entropy else []
        found.append([best.indices, best.values, own, (logprobs > own).sum(1, dtype=torch.int32), *more])
    return [torch.cat(kind) for kind in zip(*found)]


def one_way(args: Any, way: str) -> tuple[int, float]:
    (model, _), rng = load(args), np.random.default_rng(0)
    edit = hookscope.steer(model, layer=LAYER, vector=torch.ones(model.config.hidden_size))
    few = hookscope.extract(model, rng.integers(100, 40_000, (8, 4)).tolist(), layers=[LAYER])
    probe = hookscope.probe(few, [0, 1] * 4)

    def plain_predict(ids: list[int]) -> None:
        with fastest_linear(model.device):
            normed = model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
            ranked(model, normed, torch.tensor(ids).roll(-1)[:, None], entropy=True)

    def plain_lens(ids: list[int]) -> None:
        with fastest_linear(model.device):
            *states, normed = model.model(torch.tensor([ids]), use_cache=False, output_hidden_states=True).hidden_states
            answers = ranked(model, normed[0], None)[0][:, :1]
            for of_layer in states:
                ranked(model, model.model.norm(of_layer[0]), answers)

    ways: dict[str, Callable[[list[int]], Any]] = {
        "predict": lambda ids: hookscope.predict(model, [ids]),
        "predict, versus an edit": lambda ids: hookscope.predict(model, [ids], versus=edit),
        "plain forward": plain_predict,
        "logit_lens": lambda ids: hookscope.logit_lens(model, [ids]),
        "plain lens": plain_lens,
        "read": lambda ids: hookscope.read(model, [ids], probe),
        "extract": lambda ids: hookscope.extract(model, [ids], layers=[LAYER], tokens="all"),
        "extract, the last token": lambda ids: hookscope.extract(model, [ids], layers=[LAYER]),  # less work in a block
    }
    for weight in model.parameters():
        weight.max()  # weights mapped from a file count as loaded only once they are read
    ids = rng.integers(100, 40_000, args.tokens).tolist()
    ways[way](ids[:16])
    return watch(lambda: ways[way](ids), model.device)[1:]


def measured(args: Any, *ways: str) -> dict[str, Any]:
    return in_turns(args.repeats, {way: (one_way, args, way) for way in ways})


def predict(args: Any, _scratch: Path) -> dict[str, Any]:
    return measured(args, "predict", "plain forward", "predict, versus an edit")


def lens(args: Any, _scratch: Path) -> dict[str, Any]:
    return measured(args, "logit_lens", "plain lens")


def read(args: Any, _scratch: Path) -> dict[str, Any]:
    return measured(args, "read", "extract", "extract, the last token")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    run_parts(parser, predict, lens, read)
