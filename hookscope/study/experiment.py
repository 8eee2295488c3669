"""`run_study`: states, answers and edits for every task under every condition, then the report."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from hookscope.engine.extraction import run_extraction
from hookscope.engine.loading import Source
from hookscope.engine.options import Options, check_count
from hookscope.engine.prompts import Prompt, context_length, render_chat
from hookscope.errors import HookscopeError, first_line
from hookscope.hooks.recorder import Sites
from hookscope.hooks.stream import replaced
from hookscope.progress import bar
from hookscope.store.activations import Activations
from hookscope.store.files import read_json, write_json
from hookscope.store.shards import Record
from hookscope.store.writer import RunWriter
from hookscope.study import DEFAULT_MODEL, MAX_NEW_TOKENS, STUDY_OPTIONS, answers
from hookscope.study.causal import EDITS, causal_effects
from hookscope.study.conditions import check_templates, choose_controls, texts
from hookscope.study.graders import GRADERS
from hookscope.study.scoring import Query, Scorer
from hookscope.study.tasks import DEFAULT_CONTEXT, Task, read_tasks, sample


@dataclass
class Study:
    activations: Activations
    findings: dict[str, str]  # each question with its answer
    report: Path


@dataclass
class _Row:
    task: Task
    condition: str
    text: str
    query: Query


def run_study(
    model: nn.Module | str | Path = DEFAULT_MODEL,
    tasks: str | Path | Iterable[Record] | None = None,
    *,
    out: str | Path,
    tokenizer: Any = None,
    conditions: dict[str, str] | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    limit: int | None = None,
    causal: bool = False,
    sites: Sites = ("resid", "final"),
    tokens: str = "last",
    seed: int = 0,
    format: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Study:
    """Measure how context changes the model's states, and write a run with tables and report.html.

        study = hookscope.run_study("HuggingFaceTB/SmolLM2-135M-Instruct", out="runs/study")
        study.findings

    `tasks` is a file or a list of dicts; None is the built-in suite. `conditions` maps names to templates with
    {prompt} and {context}. `options` are layers, dtype, device, revision, trust_remote_code, plan, chunk_tokens,
    shard_rows and overwrite, as for `extract`. The same call resumes an unfinished study.
    """
    for name in options.keys() - STUDY_OPTIONS:
        raise TypeError(f"run_study() got an unexpected keyword argument {name!r}")
    if tokens not in ("last", "mean"):
        raise HookscopeError(f"A study compares one vector a prompt: tokens is 'last' or 'mean', not {tokens!r}.")
    check_count("max_new_tokens", max_new_tokens, 0)
    check_count("seed", seed, 0)
    check_count("limit", 1 if limit is None else limit)
    check_templates(templates := conditions or {})
    settings = Options(sites=sites, tokens=tokens, progress=progress, **options)
    pool = read_tasks(tasks, format)
    chosen = sample(pool, limit, seed)
    if causal and len({task.cluster for task in chosen}) < 2:
        raise HookscopeError("--causal takes its mean shifts from other passages' tasks. Give at least two.")
    source = Source(model, tokenizer, settings)
    if not getattr(source.outline.model, "can_generate", bool)():
        raise HookscopeError(
            f"{type(source.outline.model).__name__} does not generate text. A study needs a causal LM."
        )
    rows, about = _prepare(source, chosen, pool, templates, seed)

    with RunWriter(out, overwrite=settings.overwrite, resume=True) as writer, ExitStack() as held:
        acts = run_extraction(source, (_prompt(row, about["chat"]) for row in rows), settings, writer=writer)
        stored = read_json(writer.folder / "answers.json") if (writer.folder / "answers.json").exists() else {}
        if stored.get("max_new_tokens") not in (None, 0, max_new_tokens):
            raise HookscopeError(
                f"{writer.folder} holds a different run: max_new_tokens was {stored['max_new_tokens']}, now "
                f"{max_new_tokens}. Choose another folder, or start anew with --overwrite (overwrite=True)."
            )
        write_json(writer.folder / "study.json", about)
        for module in source.stack.model.modules():
            held.enter_context(replaced(module, "training", False))
        scorer = Scorer(source.stack, settings)
        try:
            asked = [row for row in rows if row.condition != "control2"]
            _answer(source, scorer, asked, stored.get("rows"), max_new_tokens, writer.folder, progress)
            if causal:
                _edit(scorer, rows, acts.sites.get("resid", acts.layers), seed, writer.folder, progress)
            from hookscope.report.build import write_report

            findings = write_report(writer.folder, progress=progress)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise HookscopeError(
                f"The study stopped ({first_line(error)}). Its states are safe in {writer.folder}; the same "
                "command goes on from there, and `hookscope report` uses what is finished."
            ) from error
    return Study(acts, findings, writer.folder / "report.html")


def _prepare(
    source: Source, tasks: list[Task], pool: list[Task], templates: dict[str, str], seed: int
) -> tuple[list[_Row], dict[str, Any]]:
    """Every row, in an order that keeps shared text in one window, and the content of study.json."""
    tokenizer, longest = source.tokenizer, context_length(source.outline.config)
    chat = bool(getattr(tokenizer, "chat_template", None))

    def encode(text: str, special: bool = False) -> list[int]:
        return tokenizer(text.encode(errors="replace").decode(), add_special_tokens=special, verbose=False)["input_ids"]

    controls, rows = choose_controls(tasks, pool, lambda text: len(encode(text)) or 1, seed), []
    for task in tasks:
        gold = encode(" " * (not chat) + task.answer) if task.answer and task.grader != "regex" else []
        for condition, text in texts(task, controls[task.context], templates).items():
            message = [{"role": "user", "content": text}]
            ids = encode(render_chat(tokenizer, message, True, task.place) if chat else text, not chat)
            if longest and len(ids) + len(gold) > longest:
                raise HookscopeError(
                    f"{task.place}: under the condition {condition!r}, prompt and answer have "
                    f"{len(ids) + len(gold):,} tokens, and the model's limit is {longest:,}. Shorten the task."
                )
            rows.append(_Row(task, condition, text, Query(ids, gold)))
    about = {
        "tasks": [task.name for task in tasks],
        "conditions": list(dict.fromkeys(row.condition for row in rows)),
        "templates": templates,
        "chat": chat,
        "seed": seed,
        "default_context": DEFAULT_CONTEXT if DEFAULT_CONTEXT in controls else None,
        "shipped_controls": sum(controls[task.context].shipped for task in tasks),
    }
    return sorted(rows, key=lambda row: (row.condition != "bare", row.text)), about


def _prompt(row: _Row, chat: bool) -> Prompt:
    task = row.task
    ours = {"task": task.name, "condition": row.condition, "prompt": task.prompt, "text": row.text}
    ours |= {"expected": task.answer, "grader": task.grader, "topic": task.topic, "cluster": task.cluster}  # type: ignore[dict-item]
    theirs = {f"task_{column}" if column in ours else column: value for column, value in task.columns.items()}
    return Prompt(row.query.prompt, task.place, ours | theirs)


def _answer(
    source: Source, scorer: Scorer, rows: list[_Row], found: Any, new_tokens: int, folder: Path, progress: bool
) -> None:
    """Fill answers.json, saving it after each batch."""

    def save() -> None:
        write_json(folder / "answers.json", {"max_new_tokens": new_tokens, "rows": found})

    if found is None:
        logprobs = scorer.score([row.query for row in rows], progress=progress).tolist()
        found = [
            {"task": row.task.name, "condition": row.condition, "expected": row.task.answer}
            | {"logprob": logprob if math.isfinite(logprob) else None}
            | dict.fromkeys(("answer", "correct", "cut_off"))
            for row, logprob in zip(rows, logprobs)
        ]
        save()
    if not new_tokens:
        return
    prompts, done = [row.query.prompt for row in rows], sum(entry["answer"] is not None for entry in found)
    with bar(progress, "Answering", len(rows), "answers", done) as advance:
        for batch in answers.batches(source.stack, prompts, new_tokens):
            if found[batch[0]]["answer"] is None:
                replies = answers.generate(source.stack, source.tokenizer, [prompts[n] for n in batch], new_tokens)
                for n, (reply, cut_off) in zip(batch, replies):
                    task = rows[n].task
                    correct = GRADERS[task.grader](reply, task.answer) if task.grader and task.answer else None
                    found[n] |= {"answer": reply, "correct": correct, "cut_off": cut_off}
                save()
                advance(len(batch))


def _edit(scorer: Scorer, rows: list[_Row], layers: list[int], seed: int, folder: Path, progress: bool) -> None:
    """Fill causal.json, saving it after each task."""
    path, rows = folder / "causal.json", sorted(rows, key=lambda row: row.task.name)
    tasks = [row.task for row in rows if row.condition == "bare"]
    found: dict[str, Any] = read_json(path) if path.exists() else {"layers": layers, "edits": EDITS, "tasks": {}}
    todo = [n for n, task in enumerate(tasks) if task.name not in found["tasks"]]
    if not todo:
        return
    queries = {name: [row.query for row in rows if row.condition == name] for name in ("bare", "context", "control")}
    with bar(progress, "Editing", len(tasks), "tasks", len(tasks) - len(todo)) as advance:
        for n, effects in causal_effects(scorer, queries, [task.cluster for task in tasks], layers, todo, seed):
            found["tasks"][tasks[n].name] = effects
            write_json(path, found)
            advance(1)
