"""The commands that put a file of questions to a model: `study` and `attribute`."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hookscope
from hookscope.apps.study import DEFAULT_MODEL
from hookscope.apps.study.tasks.columns import Columns
from hookscope.cli.parser import chosen_options
from hookscope.cli.printing import part_done, printable, show, show_findings
from hookscope.core.errors import HookscopeError
from hookscope.core.options import Attributing, Options, options_of
from hookscope.data.readers import parse_json, read_text

_STUDY_FLAGS = ("max_new_tokens", "limit", "causal", "seed", "format", "system", "distractors", "grader", "report")
_COLUMN_FLAGS = ("prompt_column", "context_column", "answer_column")


def study(args: Namespace) -> None:
    conditions, options = _conditions(args.condition), chosen_options(args)
    options |= {name: getattr(args, name) for name in (*_STUDY_FLAGS, *_COLUMN_FLAGS)}
    models = args.model or [DEFAULT_MODEL]
    from hookscope.apps.study.run_study import Observer
    from hookscope.model.compat.other_apis import kernels_compiled_on_use
    from hookscope.store.distributed import launched_processes

    class Printer(Observer):
        def columns_found(self, columns: Columns) -> None:
            if self.processes.leads:
                show([("Columns", _columns_line(columns))])
                print()

        def model_begun(self, name: str) -> None:
            if self.processes.leads:
                show([("Model", name)])

        def found(self, findings: Sequence[Any]) -> None:
            show_findings(findings)

    printer = Printer()
    with launched_processes(args.device, args.tasks) as processes, kernels_compiled_on_use():
        printer.command, printer.processes, options["device"] = args.typed, processes, processes.device
        model = models if len(models) > 1 else models[0]
        result = hookscope.run_study(
            model, args.tasks, conditions=conditions, progress=True, observer=printer, **options
        )
    if processes.leads:
        show([("Report", result.report)] if args.report else [("Tables", result.folder)])


def attribute(args: Namespace) -> None:
    for_file = [args.tasks, args.out]
    for_one = [args.question, args.context]
    if None not in for_one and for_file == [None, None] and args.part is None:
        _attribute_one(args)
    elif None not in for_file and for_one == [None, None] and args.answer is None:
        _attribute_file(args)
    else:
        raise HookscopeError("Give either TASKS and --out, or --question and --context FILE, perhaps with --answer.")


def _attribute_one(args: Namespace) -> None:
    if args.explain == "answer" and args.answer is None:
        raise HookscopeError("--explain answer needs --answer for one question.")
    context, options = read_text(args.context, args.encoding).strip(), chosen_options(args)
    options = {option.name: options[option.name] for option in options_of(Attributing) if option.name in options}
    options |= {name: getattr(args, name) for name in ("system", "max_new_tokens", "sources", "language")}
    print(
        printable(
            hookscope.attribute(args.model, args.question, context, args.answer, args.method, args.by_layer, **options)
        )
    )


def _attribute_file(args: Namespace) -> None:
    from hookscope.apps.study.tasks.logs import read_tasks_or_logs
    from hookscope.apps.study.tasks.tasks import sample

    columns = Columns(*(getattr(args, name) for name in _COLUMN_FLAGS))
    tasks = read_tasks_or_logs(args.tasks, args.format, columns, args.encoding, args.quoting)
    from hookscope.api.opened import OpenModel
    from hookscope.apps.explain.batch import attribute_tasks
    from hookscope.apps.explain.report import write_attributions
    from hookscope.apps.explain.stored import AttributionFolder, AttributionSettings
    from hookscope.store.distributed import launched_processes

    options = Options(**chosen_options(args), progress=True)
    settings = AttributionSettings(**{name: getattr(args, name) for name in AttributionSettings.__struct_fields__})
    with launched_processes(options.device, args.tasks, args.part) as launched:
        if launched.leads:
            show([("Columns", tasks[0].found_in)])
        options.device = launched.device
        opened, chosen = OpenModel(args.model, None, options, needs_head=True), sample(tasks, args.limit, args.seed)
        with opened.open_run(AttributionFolder, args.out, launched) as run:
            is_complete = attribute_tasks(opened, chosen, settings, run, args.typed)
            if run.processes.leads:
                show_attributions(run.folder, write_attributions(run.folder)) if is_complete else show(part_done(args))


def show_attributions(folder: Path, summary: Sequence[str]) -> None:
    paths = (folder / f"{name}.csv" for name in ("citations", "attribution", "blocks"))
    tables = "\n".join(str(path) for path in paths if path.exists())
    show([("Found", "\n".join(summary)), ("Tables", tables), ("Report", folder / "report.html")])


def _columns_line(columns: Columns) -> str:
    if columns.context is not None:
        return str(columns)
    return f"{columns}\nWithout a context column (--context-column), each task's context is a general instruction."


def _conditions(flags: Sequence[str]) -> dict[str, Any]:
    """NAME=TEMPLATE, where the template is a text or a JSON list of messages."""
    conditions: dict[str, Any] = {}
    for name, _, text in (flag.partition("=") for flag in flags):
        if not text or name.strip() in conditions:
            raise HookscopeError(
                "Give each --condition its own name and a template: 'steps={prompt} Think step by step.'"
            )
        conditions[name.strip()] = _template(text, f"The condition {name!r}")
    return conditions


def chosen_templates(flags: Sequence[str] | None) -> Any:
    """One is a template. Several are variants, each as NAME=TEMPLATE."""
    if not flags:
        return None
    if len(flags) == 1:
        if re.match(r"\w+=", flags[0]):
            raise HookscopeError(
                "Only several --prompt-template have names. Leave the name out or, if it belongs to the prompt, put "
                "one more = before it."
            )
        return _template(re.sub(r"^=(?=\w+=)", "", flags[0]), "The template")
    named = {name.strip(): text for name, _, text in (flag.partition("=") for flag in flags)}
    if len(named) < len(flags) or not all(re.fullmatch(r"\w[\w .-]*", name) and text for name, text in named.items()):
        raise HookscopeError("Give each of several --prompt-template its own name, as in 'yes={question} Yes'.")
    return {name: _template(text, f"The template {name!r}") for name, text in named.items()}


def _template(text: str, what: str) -> Any:
    is_chat = re.match(r"""\s*\[\s*\{\s*["']?(role|content)["']?\s*:""", text)
    return parse_json(text, what) if is_chat else text.replace("\\n", "\n")
