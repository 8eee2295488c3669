"""`run_study`: freeze a design, measure it on each model, then write tables and report."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from hookscope.api.opened import OpenModel
from hookscope.apps.study import DEFAULT_MODEL
from hookscope.apps.study.design import Design
from hookscope.apps.study.findings import Finding, all_findings, quick_findings
from hookscope.apps.study.marks import Grader, GraderSource, find_grader, grade_replies, rules_can_mark
from hookscope.apps.study.measure import Measurement, Settings
from hookscope.apps.study.models import ModelFolders, name_and_revision
from hookscope.apps.study.stored import StudyFolder
from hookscope.apps.study.studies import Comparison, Study, load_study, model_folders
from hookscope.apps.study.tasks.columns import Columns
from hookscope.apps.study.tasks.tasks import TaskSource, read_tasks, sample
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import MAX_NEW_TOKENS, Options, Studying, check_count
from hookscope.core.sites import ATTENTION, SiteNames, site_names
from hookscope.model.blocks import find_stack
from hookscope.model.loading import Model
from hookscope.model.split import team_of
from hookscope.store.distributed import Processes, launched_processes


class Observer:
    """Hears of a study's progress. The command line prints it."""

    command: str | None = None
    processes = Processes()

    def columns_found(self, columns: Columns) -> None:
        pass

    def model_begun(self, name: str) -> None:
        pass

    def found(self, findings: Sequence[Finding]) -> None:
        pass


@public
def run_study(
    model: Model | Sequence[Model] = DEFAULT_MODEL,
    tasks: TaskSource = None,
    *,
    out: str | Path,
    tokenizer: Any = None,
    conditions: Mapping[str, Any] | None = None,
    system: str | None = None,
    distractors: int = 0,
    max_new_tokens: int = MAX_NEW_TOKENS,
    grader: GraderSource | None = None,
    limit: int | None = None,
    causal: bool = False,
    sites: SiteNames = ("resid", "final"),
    tokens: str = "last",
    seed: int = 0,
    format: str | None = None,
    prompt_column: str | None = None,
    context_column: str | None = None,
    answer_column: str | None = None,
    report: bool = True,
    progress: bool = False,
    observer: Observer | None = None,
    **options: Studying,
) -> Any:
    """Measure how context changes a model's states, and write a run with tables and report.html.

        study = hookscope.run_study("HuggingFaceTB/SmolLM2-135M-Instruct", out="runs/study")
        study.findings

    It gives a `Study`; for a list of models, each perhaps as NAME@REVISION, a `Comparison`. `tasks` is a file, a
    table or dicts; None is the built-in suite. `conditions` maps names to templates: a text or a list of messages,
    with {prompt}, {context} or any {column}. `grader(task, reply)` gets a dict and a text, and returns True, False, or
    None for unclear; it takes the place of the rules. `options` are layers, template_args, dtype, device, revision,
    trust_remote_code, stream_weights, plan, chunk_tokens, shard_rows and overwrite, as for `extract`. The same call
    resumes an unfinished study.
    """
    observer = observer or Observer()
    chosen = Options(sites=sites, tokens=tokens, progress=progress, small_effects=True, **options)
    if tokens not in ("last", "mean", "after-first-mean") or ATTENTION in site_names(chosen.sites):
        raise HookscopeError(
            f"A study compares one state a prompt: tokens is 'last', 'mean' or 'after-first-mean', not {tokens!r}, "
            "and no site is 'attention'."
        )
    for name, count in {"max_new_tokens": max_new_tokens, "seed": seed, "distractors": distractors}.items():
        check_count(name, count, 0)
    check_count("limit", 1 if limit is None else limit)
    if system is not None and not isinstance(system, str):
        raise HookscopeError(f"system is the text of a system message, not {system!r:.60}.")
    if grader is not None and not max_new_tokens:
        raise HookscopeError("A grader needs replies. Leave it out, or raise --max-new-tokens (max_new_tokens=).")
    own_grader = None if grader is None else find_grader(grader)

    columns = Columns(prompt_column, context_column, answer_column)
    pool = read_tasks(tasks, format, columns, chosen.encoding, chosen.quoting)
    if tasks is not None:
        observer.columns_found(pool[0].found_in)
    templates: Any = {} if conditions is None else conditions
    design = Design(sample(pool, limit, seed), pool, templates, system, distractors, seed, _origin(tasks))
    design.check()
    if causal and len({task.cluster for task in design.tasks}) < 2:
        raise HookscopeError("--causal takes its mean shifts from other passages' tasks. Give at least two.")

    models = list(model) if isinstance(model, list | tuple) else [model]

    def run(processes: Processes) -> Any:
        settings = Settings(chosen, max_new_tokens, causal, observer.command, processes, own_grader)
        with ModelFolders(out, overwrite=chosen.overwrite, resume=True) as folders:
            if isinstance(model, list | tuple) or processes.led(lambda: folders.exist):
                return _compare(models, tokenizer, design, settings, folders, report, observer)
        return _study(model, tokenizer, design, settings, folders.folder, report, observer.found)  # type: ignore[arg-type]

    loaded = (find_stack(one) for one in models if isinstance(one, nn.Module))
    if observer.processes.size > 1 or not (chosen.tensor_parallel or any(team_of(one).groups for one in loaded)):
        return run(observer.processes)
    with launched_processes(
        chosen.device, None, ends_group=False
    ) as processes:  # all have to make this call, so they can meet
        found = run(processes)
        processes.gathered(None)
    return load_study(out) if found is None else found


def _origin(tasks: TaskSource) -> str | None:
    if tasks is None:
        return "the built-in suite"
    return Path(tasks).name if isinstance(tasks, str | Path) and tasks != "-" else None


def _study(
    model: Model,
    tokenizer: Any,
    design: Design,
    settings: Settings,
    folder: Path,
    report: bool,
    announce: Callable[[Sequence[Finding]], None],
) -> Study | None:
    """None in all processes but the leading one."""
    from hookscope.apps.study.report import write_study_report, write_tables

    model, revision = name_and_revision(model)
    options = replace(settings.options, revision=revision or settings.options.revision)
    opened = OpenModel(model, tokenizer, options, needs_head=True)
    with opened.open_run(StudyFolder, folder, settings.processes) as writer:
        Measurement(opened, design, settings, writer).run()
        opened.release()
        gc.collect()  # the weights go before the report, or the next model, takes their room
        if not settings.processes.leads:
            return None
        study = Study(writer.folder, probed=report)
        write_tables(study)
        announce(list(quick_findings(study.result).values()))
        if report:
            announce([all_findings(study.result)["probe"]])
            write_study_report(study, progress=settings.options.progress)
    return study


def _compare(
    models: list[Any],
    tokenizer: Any,
    design: Design,
    settings: Settings,
    folders: ModelFolders,
    report: bool,
    observer: Observer,
) -> Comparison | None:
    from hookscope.apps.study.report import write_comparison

    processes = settings.processes
    tokenizers = tokenizer if isinstance(tokenizer, list | tuple) else [tokenizer] * len(models)
    if not models or len(tokenizers) != len(models):
        raise HookscopeError("Give at least one model, and one tokenizer for all or one for each.")
    planned = processes.led(lambda: folders.plan(models, design, settings))
    studies = {}
    for model, own_tokenizer, (name, folder) in zip(models, tokenizers, planned.items()):
        observer.model_begun(name)
        if study := _study(model, own_tokenizer, design, settings, folder, report, lambda _findings: None):
            studies[name] = study
            folders.add(name, folder)
    if not processes.leads:
        return None
    for name, folder in model_folders(folders.folder).items():
        # All models get the same grader, and the same version's rules.
        if name not in studies and (settings.grader or rules_can_mark(folder)):
            studies[name] = report_study(folder, settings.grader or Grader(), page=report)
    comparison = Comparison(folders.folder, studies, report)
    observer.found(comparison.summary())
    write_comparison(comparison, page=report)
    return comparison


def report_study(folder: Path, grader: Grader | None = None, color: str | None = None, page: bool = True) -> Study:
    """Write a stored study's tables and page again; with a `grader`, after it has marked the replies anew."""
    from hookscope.apps.study.report import write_study_report, write_tables

    with StudyFolder(folder) as run:
        if grader:
            run.lock()
            grade_replies(folder, grader, progress=True)
        study = Study(folder, page)
        write_tables(study)
        if page:
            write_study_report(study, color)
    return study
