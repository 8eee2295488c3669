"""Attribution's quality and cost, against exact deletion, BM25 and ContextCite (pip install context-cite).

python benchmarks/attribution.py quality cited evidence misplaced rules passes time
    [--tasks reading.jsonl] [--claims claims.jsonl] [--baselines FILE]
"""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np
import timing
import torch
from attribution_peers import Plain, bm25
from attribution_sets import claims, long_reply, rule_prompts, sized
from reading import Question, questions

import hookscope
from hookscope import Attribution
from hookscope.analysis.stats import estimate
from hookscope.apps.explain.sentences import split

PEERS = ("deletion", "context_cite")
Case = tuple[str, Any, str]  # a question, its context and the answer


def interval(values: Any, form: str = ".2f", over: Any = None) -> str:
    found = estimate(np.array(values, float)[:, None], np.arange(len(values)), over=over)
    if np.isnan(found.low[0]):
        return f"{found.mean[0]:{form}}"
    return f"{found.mean[0]:{form}} ({found.low[0]:{form}} to {found.high[0]:{form}})"


def attribute(model: Any, tokenizer: Any, prompt: str, context: Any, answer: str, method: str = "auto") -> Attribution:
    return hookscope.attribute(model, prompt, context, answer, method, tokenizer=tokenizer)


def baseline(plain: Plain, path: Path | None, peers: list[str]) -> dict[str, Any]:
    """From the file if it has this question; else computed, and added to it."""
    kept = map(json.loads, path.read_text().splitlines()) if path and path.exists() else []
    if found := next((row for row in kept if row["task"] == plain.question.name), None):
        return found
    row: dict[str, Any] = {"task": plain.question.name}
    for peer in peers:
        scores = getattr(plain, peer)()
        row[peer] = {"scores": scores.tolist(), "drops": plain.drops(np.argsort(-scores, kind="stable").tolist())}
    if path:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
    return row


def quality(model: Any, tokenizer: Any, args: Namespace) -> Any:
    rows = []
    for question in questions(args.tasks, args.count, 3, args.half):
        plain = Plain(model, tokenizer, question)
        found = attribute(model, tokenizer, question.prompt, question.context, question.answer)
        theirs, ranking = baseline(plain, args.baselines, args.peers), found.ranking.tolist()
        ways = {peer: (int(np.argmax(theirs[peer]["scores"])), theirs[peer]["drops"]) for peer in args.peers}
        ours = [found.scores[ranking[0]], found.logprob - plain.logprob(plain.ids(ranking[:3]), use_cache=False)[0]]
        row: dict[str, Any] = {"task": question.name}
        for way, (best, drops) in (ways | {"auto": (ranking[0], ours)}).items():
            row[way] = {"holds": question.answer in found.sources[best], "top1": drops[0], "top3": drops[1]}
        rows.append(row)
    for name, form in ("holds", ".0%"), ("top1", ".2f"), ("top3", ".2f"):
        values = {way: np.array([row[way][name] for row in rows], float) for way in (*args.peers, "auto")}
        print(name, *(f"\n  {way}: {interval(own, form)}" for way, own in values.items()))
        print(
            *(f"  auto as a share of {peer}: {interval(values['auto'], '.1%', values[peer])}\n" for peer in args.peers)
        )
    return rows


def _count(title: str, rows: list[dict[str, Any]], *names: str) -> list[dict[str, Any]]:
    print(title, *(f"\n  {name}: {sum(row[name] for row in rows)} of {len(rows)}" for name in names), flush=True)
    return rows


def _in_passes(model: Any, tokenizer: Any, title: str, cases: list[Case], method: str, repeats: int) -> Any:
    """The times, beside plain forward passes over prompt and answer without the head; and the attributions.

    With one thread they are CPU times, which other processes disturb less.
    """
    hookscope.attribute(model, "Why?", "So it is. It is so.", "So", tokenizer=tokenizer)
    totals, found, tokens = {"a pass": np.zeros(repeats), method: np.zeros(repeats)}, [], []
    for prompt, context, answer in cases:
        text = context if isinstance(context, str) else "\n\n".join(context)
        tokens.append(Plain(model, tokenizer, Question("", prompt, answer, text, [], 0)).ids())
        runs = {
            "a pass": partial(model.base_model, torch.tensor([tokens[-1]]), use_cache=False),
            method: partial(attribute, model, tokenizer, prompt, context, answer, method),
        }
        times, results = timing.race(
            runs, repeats, clock=process_time if torch.get_num_threads() == 1 else perf_counter
        )  # type: ignore[arg-type]
        totals = {way: totals[way] + times[way] for way in totals}
        found.append(results[method])
    sizes = np.mean([(len(one.sources), len(ids), one.measured.sum()) for one, ids in zip(found, tokens)], 0)
    about = "{} of {:.0f} sources and {:.0f} tokens, with {:.1f} measured".format(len(cases), *sizes)
    timing.show(f"{title}: {about}", times := {way: own.round(3).tolist() for way, own in totals.items()}, "a pass")
    return {"about": about, "seconds": times}, found


def passes(model: Any, tokenizer: Any, args: Namespace) -> Any:
    asked = [(one.prompt, one.context, one.answer) for one in questions(args.tasks, args.count, 7, args.half)]
    works: dict[str, tuple[list[Case], str]] = {
        "short": (list(asked), "auto"),
        "long": ([long_reply(args.tasks, args.half)], "auto"),
        "40": ([sized(*asked[0], 40)], "estimate"),
        "400": ([sized(*asked[0], 400)], "estimate"),
    }
    return {
        title: _in_passes(model, tokenizer, title, *work, args.repeats)[0]
        for title, work in works.items()
        if title in args.works
    }


def evidence(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """For supported claims: whether the best source is labelled evidence, whether any is cited, and the time."""
    own, rows = claims(args.claims, args.half)[: args.count], []
    cases: list[Case] = [(claim.prompt, claim.page, claim.answer) for claim in own]
    cost, attributions = _in_passes(model, tokenizer, "claims", cases, "auto", args.repeats)
    for claim, found in zip(own, attributions):
        best = {"BM25": bm25(claim.page, claim.answer).argmax(), "auto": found.ranking[0]}
        hits = {way: source in claim.evidence for way, source in best.items()}
        rows.append({"task": claim.name, "with a citation": found.used} | hits)
    return cost | {"rows": _count("The best source is labelled evidence", rows, "BM25", "auto", "with a citation")}


def misplaced(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """Whether a claim has a citation on the page of another claim."""
    own = claims(args.claims, args.half)[: args.count]
    found = (attribute(model, tokenizer, claim.prompt, own[n - 1].page, claim.answer) for n, claim in enumerate(own))
    rows = [
        {"task": claim.name, "with a citation": one.used, "best": one.scores.max()} for claim, one in zip(own, found)
    ]
    return _count("Claims on another page", rows, "with a citation")


def cited(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """Whether the model's own first sentence has a citation: with its passage, and with only the others."""
    rows = []
    for question in questions(args.tasks, args.count, 2, args.half):
        prompt = f"{question.prompt} Answer in one full sentence."
        asked = [f"{question.context}\n\n{prompt}"]
        text = hookscope.generate(model, asked, 48, stop="\n", tokenizer=tokenizer, chat=True)[0].text
        if not text.strip() or not (reply := text[slice(*split(text)[0])]).endswith("."):
            continue
        row: dict[str, Any] = {"task": question.name}
        for name, context in ("there", question.context), ("taken out", "\n\n".join(question.others)):
            found = attribute(model, tokenizer, prompt, context, reply)
            row |= {name: found.used, f"best, {name}": round(found.scores.max(), 2)}
        rows.append(row)
    return _count("Sentences with a citation, by their passage", rows, "there", "taken out")


def rules(model: Any, tokenizer: Any, _args: Namespace) -> Any:
    """A tie, as where no word matches, counts as a miss."""
    rows = []
    for listed, obeyed, messages in rule_prompts():
        found = hookscope.attribute(model, messages, sources=listed, tokenizer=tokenizer)
        matches = bm25(listed, found.answer)
        hits = {"BM25": matches[obeyed] > np.delete(matches, obeyed).max(), "auto": found.ranking[0] == obeyed}
        hits["cited"] = any(obeyed in cited for cited in found.citations)
        rows.append({"rule": listed[obeyed]} | {way: bool(hit) for way, hit in hits.items()})
    return _count("The best source is the rule that was obeyed", rows, "BM25", "auto", "cited")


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, cited, evidence, misplaced, rules, passes, time)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--half", choices=("report", "tune"), default="report", help="of the topics")
    parser.add_argument("--baselines", type=Path, help="JSON Lines that keep the slow baselines' results")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="to compare with")
    parser.add_argument("--claims", help="columns: task, prompt, context (a list), answer, label, evidence")
    works = "short", "long", "40", "400"
    parser.add_argument("--works", nargs="+", choices=works, default=works, help="for passes: answers, or sources")
    parser.add_argument("--count", type=int, default=40, help="of questions, and the most claims")
    args = parser.parse_args()
    model, tokenizer = timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
