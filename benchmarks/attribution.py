"""Attribution's quality and cost, against exact deletion, BM25 and ContextCite (pip install context-cite).

python benchmarks/attribution.py quality cited evidence rules passes time
    [--tasks reading.jsonl] [--claims claims.jsonl] [--baselines FILE]
"""

import json
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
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
from hookscope.text.sentences import split

PEERS = ("deletion", "context_cite")


def interval(values: Any, form: str = ".2f", over: Any = None) -> str:
    found = estimate(np.array(values, float)[:, None], np.arange(len(values)), over=over)
    if np.isnan(found.low[0]):
        return f"{found.mean[0]:{form}}"
    return f"{found.mean[0]:{form}} ({found.low[0]:{form}} to {found.high[0]:{form}})"


def attribute(model: Any, tokenizer: Any, prompt: str, context: Any, answer: str, method: str = "auto") -> Attribution:
    return hookscope.attribute(model, prompt, context, answer, method, tokenizer=tokenizer)


attribute_once = cache(attribute)  # `evidence` and `cited` ask about the same claims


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
        found = attribute_once(model, tokenizer, question.prompt, question.context, question.answer)
        theirs, ranking = baseline(plain, args.baselines, args.peers), found.ranking.tolist()
        ways = {peer: (int(np.argmax(theirs[peer]["scores"])), theirs[peer]["drops"]) for peer in args.peers}
        row: dict[str, Any] = {"task": question.name}
        for way, (best, drops) in (ways | {"auto": (ranking[0], plain.drops(ranking))}).items():
            row[way] = {"holds": question.answer in found.sources[best], "top1": drops[0], "top3": drops[1]}
        rows.append(row)
    for name, form in ("holds", ".0%"), ("top1", ".2f"), ("top3", ".2f"):
        values = {way: np.array([row[way][name] for row in rows], float) for way in (*args.peers, "auto")}
        print(name, *(f"\n  {way}: {interval(own, form)}" for way, own in values.items()))
        print(
            *(f"  auto as a share of {peer}: {interval(values['auto'], '.1%', values[peer])}\n" for peer in args.peers)
        )
    return rows


def cited(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """How often a whole sentence has a citation: with the passage that it came from, and with only others."""
    cases: dict[str, list[tuple[str, str, str, Any, Any]]] = {"own replies": []}
    for question in questions(args.tasks, args.count, 3, args.half):
        prompt = f"{question.prompt} Answer in one full sentence."
        asked = [f"{question.context}\n\n{prompt}"]
        text = hookscope.generate(model, asked, 48, tokenizer=tokenizer, chat=True)[0].text
        if (reply := text[slice(*split(text)[0])]).endswith("."):
            cases["own replies"].append((question.name, prompt, reply, question.context, "\n\n".join(question.others)))
    if args.claims:
        own = claims(args.claims, args.half)[: args.count]
        cases["claims"] = [(one.name, one.prompt, one.answer, one.page, own[n - 1].page) for n, one in enumerate(own)]
    rows = []
    for kind, asked_about in cases.items():
        for name, prompt, reply, *contexts in asked_about:
            for passage, context in zip(("there", "taken out"), contexts):
                found = attribute_once(model, tokenizer, prompt, context, reply)
                best = found.per_token[found.scores.argmax()]
                row = {
                    "task": name,
                    "kind": kind,
                    "passage": passage,
                    "cited": found.used,
                    "deleted": int(found.measured.sum()),
                }
                rows.append(
                    row
                    | {
                        "best": round(best.sum(), 2),
                        "token": round(best.max(), 2),
                        "joint": [round(g.per_token.sum(), 2) for g in found.groups],
                    }
                )
        for passage in ("there", "taken out"):
            flags = [row["cited"] for row in rows if (row["kind"], row["passage"]) == (kind, passage)]
            print(f"{kind} with a citation, the passage {passage}: {sum(flags)} of {len(flags)}", flush=True)
    return rows


def _hits(title: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    print(
        title, *(f"\n  {way}: {sum(row[way] for row in rows)} of {len(rows)}" for way in ("BM25", "auto")), flush=True
    )
    return rows


def evidence(model: Any, tokenizer: Any, args: Namespace) -> Any:
    rows = []
    for claim in claims(args.claims, args.half)[: args.count]:
        found = attribute_once(model, tokenizer, claim.prompt, claim.page, claim.answer)
        best = {"BM25": bm25(list(claim.page), claim.answer).argmax(), "auto": found.ranking[0]}
        rows.append({"task": claim.name} | {way: source in claim.evidence for way, source in best.items()})
    return _hits("The best source is labelled evidence", rows)


def rules(model: Any, tokenizer: Any, _args: Namespace) -> Any:
    """A tie, as where no word matches, counts as a miss."""
    rows = []
    for listed, obeyed, messages in rule_prompts():
        found = hookscope.attribute(model, messages, sources=listed, tokenizer=tokenizer)
        matches = bm25(listed, found.answer)
        hits = {"BM25": matches[obeyed] > np.delete(matches, obeyed).max(), "auto": found.ranking[0] == obeyed}
        rows.append({"rule": listed[obeyed]} | {way: bool(hit) for way, hit in hits.items()})
    return _hits("The best source is the rule that was obeyed", rows)


def passes(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """Time, in plain forward passes over prompt and answer without the head."""
    asked = [(one.prompt, one.context, one.answer) for one in questions(args.tasks, 4, 7, args.half)]
    works = {
        "40 sentences and a short answer": (asked, "auto"),
        "4 sentences on 100 sources": ([long_reply(args.tasks, args.half)], "auto"),
        "estimate, 40 sources": ([sized(*asked[0], 40)], "estimate"),
        "estimate, 400 sources": ([sized(*asked[0], 400)], "estimate"),
    }
    if args.claims:
        works["claims"] = [(one.prompt, one.page, one.answer) for one in claims(args.claims, args.half)[:6]], "auto"
    hookscope.attribute(model, "Why?", "So it is. It is so.", "So", tokenizer=tokenizer)
    results = {}
    for title, (cases, method) in works.items():
        texts = [
            (prompt, text if isinstance(text, str) else "\n\n".join(text), answer) for prompt, text, answer in cases
        ]
        rows = [
            torch.tensor([Plain(model, tokenizer, Question("", prompt, answer, text, [], 0)).ids()])
            for prompt, text, answer in texts
        ]
        runs = {
            "a pass": lambda rows=rows: [model.base_model(ids, use_cache=False) and None for ids in rows],
            method: lambda cases=cases, method=method: [attribute(model, tokenizer, *case, method) for case in cases],
        }
        results[title], found = timing.race(runs, args.repeats)  # type: ignore[arg-type]
        sizes = np.mean(
            [(len(one.sources), ids.shape[1], one.measured.sum()) for one, ids in zip(found[method], rows)], 0
        )
        timing.show(
            "{}: {} of {:.0f} sources, {:.0f} tokens and {:.1f} deletions".format(title, len(rows), *sizes),
            results[title],
            "a pass",
        )
    return results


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
    parts = {part.__name__: part for part in (quality, cited, evidence, rules, passes, time)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--half", choices=("report", "tune"), default="report", help="of the topics")
    parser.add_argument("--baselines", type=Path, help="JSON Lines that keep the slow baselines' results")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="to compare with")
    parser.add_argument("--claims", help="columns: task, prompt, context (a list), answer, label, evidence")
    parser.add_argument("--count", type=int, default=40, help="of questions, and the most claims")
    args = parser.parse_args()
    model, tokenizer = timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
