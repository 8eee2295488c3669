"""Attribution's quality and time, against exact deletion and ContextCite (pip install context-cite).

python benchmarks/attribution.py quality used time trace [--tasks reading.jsonl] [--baselines FILE]
"""

import json
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch
from attribution_peers import Plain, patch_in_batches
from reading import questions

import hookscope
from hookscope.analysis.stats import estimate

PEERS = ("deletion", "context_cite")


def interval(values: Any, form: str = ".2f", over: Any = None) -> str:
    found = estimate(np.array(values, float)[:, None], np.arange(len(values)), over=over)
    if np.isnan(found.low[0]):
        return f"{found.mean[0]:{form}}"
    return f"{found.mean[0]:{form}} ({found.low[0]:{form}} to {found.high[0]:{form}})"


def attribute(model: Any, tokenizer: Any, prompt: str, context: str, answer: str) -> hookscope.Attribution:
    return hookscope.attribute(model, prompt, context, answer, tokenizer=tokenizer)


attribute_once = cache(attribute)  # `quality` and `used` ask the same questions


def baseline(plain: Plain, path: Path | None) -> dict[str, Any]:
    """From the file if it has this question; else computed, and added to it."""
    kept = map(json.loads, path.read_text().splitlines()) if path and path.exists() else []
    if found := next((row for row in kept if row["task"] == plain.question.name), None):
        return found
    row: dict[str, Any] = {"task": plain.question.name}
    for peer in PEERS:
        scores = getattr(plain, peer)()
        row[peer] = {"scores": scores.tolist(), "drops": plain.drops(np.argsort(-scores, kind="stable").tolist())}
    if path:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
    return row


def quality(model: Any, tokenizer: Any, args: Namespace) -> Any:
    rows = []
    for question in questions(args.tasks, 40, 3, args.half):
        plain = Plain(model, tokenizer, question)
        found = attribute_once(model, tokenizer, question.prompt, question.context, question.answer)
        theirs, ranking = baseline(plain, args.baselines), found.ranking.tolist()
        ways = {peer: (int(np.argmax(theirs[peer]["scores"])), theirs[peer]["drops"]) for peer in PEERS}
        row: dict[str, Any] = {"task": question.name}
        for way, (best, drops) in (ways | {"auto": (ranking[0], plain.drops(ranking))}).items():
            row[way] = {"holds": question.answer in found.sources[best], "top1": drops[0], "top3": drops[1]}
        rows.append(row)
    for name, form in ("holds", ".0%"), ("top1", ".2f"), ("top3", ".2f"):
        values = {way: np.array([row[way][name] for row in rows], float) for way in (*PEERS, "auto")}
        print(name, *(f"\n  {way}: {interval(own, form)}" for way, own in values.items()))
        print(*(f"  auto as a share of {peer}: {interval(values['auto'], '.1%', values[peer])}\n" for peer in PEERS))
    return rows


def used(model: Any, tokenizer: Any, args: Namespace) -> Any:
    rows = []
    for question in questions(args.tasks, 40, 3, args.half):
        row: dict[str, Any] = {"task": question.name}
        for name, context in ("with", question.context), ("without", "\n\n".join(question.others)):
            found = attribute_once(model, tokenizer, question.prompt, context, question.answer)
            row[name] = {"used": found.used, "most_from_a_token": float(found.per_token[found.scores.argmax()].max())}
        rows.append(row)
    for name in ("with", "without"):
        print(f"used, {name} the gold passage:", interval([row[name]["used"] for row in rows], ".0%"))
    return rows


def time(model: Any, tokenizer: Any, args: Namespace) -> Any:
    asked = questions(args.tasks, 6, 7, args.half)
    plains = [Plain(model, tokenizer, question) for question in asked]
    hookscope.attribute(model, "Why?", "So it is. It is so.", "So", tokenizer=tokenizer)
    runs = {peer: partial(lambda peer: [getattr(plain, peer)() for plain in plains], peer) for peer in args.peers}
    ours = {"auto": lambda: [attribute(model, tokenizer, one.prompt, one.context, one.answer) for one in asked]}
    times, _ = timing.race(ours | runs, args.repeats)
    sizes = np.mean([(len(plain.sources), len(plain.ids())) for plain in plains], 0)
    timing.show(f"6 questions, of {sizes[0]:.0f} sentences and {sizes[1]:.0f} tokens on average", times, "auto")
    return times


def trace(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """The prompts differ in every token, so that no patch can be skipped."""
    source, target, answer = (
        torch.randint(1000, 9000, (n,), generator=torch.manual_seed(seed)).tolist()
        for seed, n in enumerate((32, 32, 2))
    )
    hookscope.trace(model, [5], [6], [7])
    runs = {"trace": lambda: hookscope.trace(model, source, target, answer).logprob}
    times, results = timing.race(
        runs | {"hooks": partial(patch_in_batches, model, source, target, answer)}, args.repeats
    )
    timing.show(
        f"32 tokens, all layers; worst difference {np.abs(results['trace'] - results['hooks']).max():.0e}",
        times,
        "trace",
    )
    return times


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, used, time, trace)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--half", choices=("report", "tune"), default="report", help="of the topics")
    parser.add_argument("--baselines", type=Path, help="JSON Lines that keep the slow baselines' results")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="to be timed")
    args = parser.parse_args()
    model, tokenizer = timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
