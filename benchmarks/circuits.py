"""`trace` and `gradients` against plain hooks, gradient checkpointing and the peers.

python benchmarks/circuits.py found heads --model openai-community/gpt2     # with TransformerLens, if it is installed
python benchmarks/circuits.py tokens gradients [--python .venv-peers/bin/python]
"""

import importlib.util
import random
import sys
from argparse import Namespace
from functools import partial
from typing import Any

import circuit_ways
import numpy as np
import timing
import torch

import hookscope
from hookscope.apps.bench.cases import Case, measure, worst_error

# The heads of the circuit in Wang et al., arXiv 2211.00593.
PAPER = "9.9 9.6 10.0 10.7 11.10 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"
PAPER += " 7.3 7.9 8.6 8.10 5.5 5.8 5.9 6.9 0.1 0.10 3.0 2.2 4.11"
NAMES = "Alice Bob Clara David Emma Frank Grace Henry Jane Kevin Laura Martin Nancy Oscar Rose Simon"
SCENES = [("market", "basket"), ("station", "ticket"), ("garden", "flower"), ("office", "letter"), ("beach", "towel")]


def pairs(tokenizer: Any, count: int) -> list[list[list[int]]]:
    """Sources, targets, answers and rivals. The giver is the one who is named first as often as the other."""
    rng, rows = random.Random(0), []
    for n in range(count):
        (taker, giver), (place, thing) = rng.sample(NAMES.split(), 2), rng.choice(SCENES)
        both = f"{taker} and {giver}" if n % 2 else f"{giver} and {taker}"
        texts = [f"After {both} went to the {place}, {one} handed a {thing} to" for one in (giver, taker)]
        rows.append([tokenizer.encode(text) for text in (*texts, f" {taker}", f" {giver}")])
    return [list(column) for column in zip(*rows)]


def by_head(model: Any, columns: list[list[list[int]]], method: str) -> Any:
    sources, targets, answers, rivals = columns
    return hookscope.trace(model, sources, targets, answers, against=rivals, site="heads", method=method)


def found(model: Any, tokenizer: Any, _args: Namespace) -> Any:
    """Which heads come out on 50 pairs."""
    exact, auto = (by_head(model, pairs(tokenizer, 50), method).top(10) for method in ("patch", "auto"))
    counts = {
        "in the paper": int(exact.unit.isin(PAPER.split()).sum()),
        "also by auto": int(exact.unit.isin(auto.unit).sum()),
    }
    print(exact.round(2).to_string(index=False), counts, sep="\n")
    return counts | {"effects": dict(zip(exact.unit, exact.effect.round(3)))}


def heads(model: Any, tokenizer: Any, args: Namespace) -> Any:
    columns = pairs(tokenizer, args.pairs)
    by_head(model, pairs(tokenizer, 1), "gradient")
    runs = {method: lambda method=method: by_head(model, columns, method).effect for method in ("patch", "auto")}
    slow = {"batched plain hooks": partial(circuit_ways.heads_by_hooks, model, *columns)}
    if importlib.util.find_spec("transformer_lens"):
        slow["TransformerLens"] = partial(circuit_ways.heads_by_transformer_lens(args.model), *columns)
    times, results = timing.race(runs | slow, args.repeats)  # type: ignore[arg-type]
    worst = max(np.abs(results[name] - results["patch"]).max() for name in slow)
    for ours in runs:
        timing.show(f"All heads of {args.pairs} pairs; patch differs by at most {worst:.0e}", times, ours)
    return times


def tokens(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """The prompts differ in every token, so that no patch can be skipped."""
    source, target, answer = np.split(np.random.default_rng(0).integers(1000, 9000, 66), [32, 64])
    hookscope.trace(model, [5], [6], [7])
    runs: timing.Runs = {
        "trace": lambda: hookscope.trace(model, source, target, answer).logprob,
        "batched plain hooks": partial(
            circuit_ways.tokens_by_hooks, model, *map(torch.tensor, (source, target, answer))
        ),
    }
    times, results = timing.race(runs, args.repeats)
    worst = np.abs(results["trace"] - results["batched plain hooks"]).max()
    timing.show(f"32 tokens, all layers; worst difference {worst:.0e}", times, "trace")
    return times


def gradients(_model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """Each way in a process of its own. Memory is the peak above the loaded model."""
    results, first = [], None
    for way in args.ways * args.repeats:
        python = sys.executable if way in ("ours", "checkpointing") else args.python
        result, vectors = measure(Case(f"circuit_ways:{way}", args.tokens, args.model), python=python)
        first = vectors if first is None else first
        if vectors is None or first is None or result.peak_bytes is None:
            print(f"  {way:<20}out of memory")
        else:
            result.error = worst_error(vectors, first)
            print(
                f"  {way:<20}{result.peak_bytes / 2**20:8,.0f} MiB {result.seconds:8.1f} s {result.error:8.0e}",
                flush=True,
            )
        results.append(vars(result) | {"way": way})
    return results


if __name__ == "__main__":
    parts = {part.__name__: part for part in (found, heads, tokens, gradients)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--pairs", type=int, default=50, help="that are timed")
    parser.add_argument("--tokens", type=int, default=8191, help="before the answer, for gradients")
    parser.add_argument("--ways", nargs="+", default=["checkpointing", "ours", "nnsight", "transformer_lens"])
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has the peers")
    args = parser.parse_args()
    model, tokenizer = (None, None) if args.parts == ["gradients"] else timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
