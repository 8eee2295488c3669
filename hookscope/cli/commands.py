"""One function a command. Those that take a file of questions are in `questions`."""

import itertools
import json
import math
import re
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import hookscope
from hookscope.cli.parser import chosen_options
from hookscope.cli.printing import part_done, printable, show, show_findings
from hookscope.cli.questions import chosen_templates, show_attributions
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.layers import format_layers
from hookscope.core.memory import format_bytes, peak_resident
from hookscope.core.options import Options
from hookscope.core.progress import bar
from hookscope.data.locations import is_url
from hookscope.data.reading import read_prompts


def capture(args: Namespace) -> None:
    start, options = time.perf_counter(), Options(**chosen_options(args), progress=True)
    options.prompt_template = chosen_templates(args.prompt_template)
    found = read_prompts(_data(args.input), options, stores=True)
    first = next(found)  # a missing file or column shows before torch is imported

    from hookscope.api.extraction import check_token_choice, run_extraction
    from hookscope.api.opened import OpenModel
    from hookscope.store.distributed import launched_processes
    from hookscope.store.writer import RunWriter

    check_token_choice(options, args.span_column is not None)
    with launched_processes(options.device, args.input, args.part) as processes:
        options.device = processes.device
        opened = OpenModel(args.model, args.tokenizer, options)
        with opened.open_run(RunWriter, options.out, processes) as writer:
            acts = run_extraction(opened, itertools.chain([first], found), writer)
    if processes.leads:
        cost = [("Time", f"{time.perf_counter() - start:,.1f} s"), ("Peak memory", _peak_memory())]
        show([*(part_done(args) if acts is None else _summary(args.out, acts.manifest)), *cost])


def scan(args: Namespace) -> None:
    start, options = time.perf_counter(), Options(**chosen_options(args), progress=True)
    options.prompt_template = chosen_templates(args.prompt_template)

    from hookscope.apps.monitor.scan import run_scan
    from hookscope.store.distributed import launched_processes

    with launched_processes(options.device, "-" if args.harmless == "-" else args.input, args.part) as processes:
        options.device = processes.device
        found = run_scan(
            args.model,
            _data(args.input),
            args.probe,
            args.harmless and _data(args.harmless),
            options,
            processes,
            **{
                name: getattr(args, name)
                for name in ("tokenizer", "false_alarms", "watch", "tokens", "chat", "description")
            },
        )
    if processes.leads:
        show(part_done(args)) if found is None else _show_scan(args.out, found)
        show([("Time", f"{time.perf_counter() - start:,.1f} s"), ("Peak memory", _peak_memory())])


def examples(args: Namespace) -> None:
    start, options = time.perf_counter(), Options(**chosen_options(args), progress=True)
    options.prompt_template = chosen_templates(args.prompt_template)

    from hookscope.api.opened import OpenModel
    from hookscope.api.readers import reader_of
    from hookscope.api.top_examples import Search
    from hookscope.apps.examples.report import PAGE, TABLE, reader_in, require_free, write_examples

    require_free(args.out, args.overwrite)
    placing = {"site": args.of_site, "layer": args.layer, "centre": args.centre, "scale": args.scale}
    if args.neurons and any(value is not None for value in placing.values()):
        raise HookscopeError(
            "--site, --layer, --centre and --scale are for an autoencoder. A neuron's name says its place."
        )
    thing = reader_in(args.of, **placing) if args.neurons is None else args.neurons.split(",")
    opened = OpenModel(args.model, args.tokenizer, options)
    search = Search(opened, reader_of(opened, thing), args.k, None if args.units is None else _units(args.units))
    top = write_examples(opened, search, _data(args.input), args.out, Path(args.of).name if args.of else "some neurons")
    show(
        [
            ("Read", f"{top.tokens_read:,} tokens of {top.rows_read:,} rows"),
            ("Units", f"{(top.rows[:, 0] >= 0).sum():,} of {len(top.units):,} have examples"),
            ("Table", args.out / TABLE),
            ("Page", args.out / PAGE),
            ("Time", f"{time.perf_counter() - start:,.1f} s"),
            ("Peak memory", _peak_memory()),
        ]
    )


def _units(text: str) -> list[int | str]:
    """Read names with commas between them. Two numbers with a dash stand for all from one to the other."""
    units = list[int | str]()
    for name in map(str.strip, text.split(",")):
        ends = re.fullmatch(r"(\d{1,7})-(\d{1,7})", name)
        units += range(int(ends[1]), int(ends[2]) + 1) if ends and int(ends[1]) <= int(ends[2]) else [name]
    return units


def _data(name: str) -> str | Path:
    return name if is_url(name) else Path(name)


def _show_scan(folder: Path, found: "hookscope.Scan") -> None:
    from hookscope.apps.monitor.report import summary

    probe = found.setup["options"]["probe"]
    Console().print(Text(printable(" ".join(summary(found)))), "", sep="\n")
    looks_for = f"{probe['label']} = {probe['watched']}, at layer {probe['layer']}, tokens: {found.setup['tokens']}"
    show([("Looks for", looks_for), ("Table", folder / "scan.csv"), ("Page", folder / "report.html")])


def inspect(args: Namespace) -> None:
    from hookscope.apps.monitor.stored import SCAN_SETUP
    from hookscope.store.manifest import read_manifest
    from hookscope.store.verify import verify

    if (args.run / SCAN_SETUP).exists():
        found = hookscope.load_scan(args.run)  # which checks every piece
        return print(json.dumps(found.setup, indent=1)) if args.json else _show_scan(args.run, found)
    manifest, faults = read_manifest(args.run), verify(args.run) if args.verify else []
    if args.json:
        print(json.dumps(manifest | ({"faults": faults} if args.verify else {}), indent=1))
    elif not faults:
        show(_summary(args.run, manifest))
        if args.verify:
            show([("Verified", "every shard matches its checksum")])
    if args.verify and not manifest["complete"]:
        faults.append(f"The run in {args.run} is unfinished. Run its command again to go on.")
    if faults:
        raise HookscopeError("\n".join(faults))


def export(args: Namespace) -> None:
    from hookscope.apps.monitor.stored import SCAN_SETUP
    from hookscope.store.export import export as export_run

    if (args.run / SCAN_SETUP).exists() != (args.verdicts is not None):
        raise HookscopeError(
            "--verdicts goes together with a scan, whose reviewed rows it names. Give both or neither."
        )
    if args.verdicts:
        from hookscope.apps.monitor.verdicts import write_lines

        reviewed = hookscope.load_scan(args.run).reviewed(args.verdicts)
        write_lines(args.out, reviewed, args.overwrite)
        return show([("Rows", f"{len(reviewed):,}, in {args.out}")])
    rows = export_run(hookscope.load(args.run), args.out, args.overwrite)
    show([("Tensors", f"{args.out} ({format_bytes(args.out.stat().st_size)})"), ("Rows", rows)])


def report(args: Namespace) -> None:
    from hookscope.apps.monitor.stored import SCAN_SETUP
    from hookscope.model.compat.other_apis import kernels_compiled_on_use
    from hookscope.store.files import names_in

    if args.grader is not None and not {"study.json", "models.json"} & set(names_in(args.run)):
        raise HookscopeError(f"--grader is for a study, and {args.run} holds none.")
    if (args.run / SCAN_SETUP).exists():
        from hookscope.apps.monitor.scan import report_scan

        if args.color:
            raise HookscopeError("--color is for projections, and a scan has none. Leave it out.")
        return _show_scan(args.run, report_scan(args.run, args.false_alarms))
    if args.false_alarms is not None:
        raise HookscopeError(f"--false-alarms is for a scan, and {args.run} holds none.")
    with kernels_compiled_on_use():
        _write_report(args)


def _write_report(args: Namespace) -> None:
    from hookscope.apps.explain.report import write_attributions
    from hookscope.apps.explain.stored import AttributionFolder
    from hookscope.apps.study import report as build
    from hookscope.apps.study.findings import all_findings
    from hookscope.apps.study.marks import find_grader
    from hookscope.apps.study.run_study import report_study
    from hookscope.apps.study.stored import holds_study
    from hookscope.apps.study.studies import MODELS, Comparison, model_folders
    from hookscope.store.files import names_in

    names = names_in(args.run)
    if AttributionFolder.SETUP in names:
        show_attributions(args.run, write_attributions(args.run))
        return
    grader = None if args.grader is None else find_grader(args.grader)
    if MODELS in names:
        studies = {name: report_study(own, grader, args.color) for name, own in model_folders(args.run).items()}
        comparison = Comparison(args.run, studies)
        show_findings(comparison.summary())
        build.write_comparison(comparison)
    elif holds_study(args.run):
        show_findings(all_findings(report_study(args.run, grader, args.color).result).values())
    else:
        build.write_capture_report(hookscope.load(args.run), args.run, args.color)
    show([("Report", args.run / "report.html")])


def probe(args: Namespace) -> None:
    from hookscope.api.probe_tables import write_probes
    from hookscope.apps.study.result import with_answers

    tests = list(dict.fromkeys(args.test))
    files = [("Every layer", args.run / "probe.csv"), ("Plot", args.run / "probe.png")]
    files += [("Test", args.run / "probe-test.csv")] if tests else []
    for label in dict.fromkeys(args.label):
        how = {name: getattr(args, name) for name in ("method", "watch", "numeric", "seed", "harmless")}
        saved = write_probes(
            args.run, label, args.group, args.layers, tests, added=args.add, rows_of=with_answers, **how
        )
        measure = "R²" if saved[0].probe.classes is None else "Balanced accuracy"
        table = Table("Site", "Best layer", measure, "Shuffled labels", "Rows", title=Text(printable(label)))
        for found in (one.probe for one in saved):
            best = found.scores.set_index("layer").loc[found.layer]
            interval = "" if math.isnan(best.low) else f" ({best.low:.2f} to {best.high:.2f})"
            cells = str(found.layer), f"{best.score:.3g}{interval}", f"{best.shuffled:.3g}", f"{best.n:.0f}"
            table.add_row(Text(printable(found.site)), *cells)
        Console().print(table, *(_tested(one.probe, one.tests[test], test, measure) for test in tests for one in saved))
        if (found := saved[0].probe).stretch and found.classes:
            files += [("Looks for", f"{found.label} = {found.classes[1]}, in stretches of {found.stretch} tokens")]
        files += [("Probe", one.path) for one in saved]
        files += [("Earlier probe", one.earlier) for one in saved if one.earlier]
    show(files)


def _tested(found: "hookscope.Probe", tested: Any, test: Path, measure: str) -> Table:
    scores = tested.set_index("layer")
    shown = scores.filter(["score", "test_balanced_accuracy", "test_r2", "test_auroc"])
    title = f"{measure} of {found.site}, tested on {scores.test_n.max():.0f} rows of {test}"
    headers = ["This run", "Test run", "Test AUROC"][: shown.shape[1]]
    table = Table("Layer", *headers, title=Text(printable(title)), caption="* the layer that was saved")
    for layer, *values in shown.itertuples():
        table.add_row(f"{layer}{' *' * (layer == found.layer)}", *(f"{value:.2f}" for value in values))
    return table


def check(args: Namespace) -> None:
    from hookscope.apps.check.outcomes import described, outcomes
    from hookscope.apps.check.trials import TRIALS, Subject
    from hookscope.model.loading import ModelSource
    from hookscope.store.distributed import launched_processes

    options, found = Options(**chosen_options(args)), []
    with launched_processes(options.device, None) as processes:
        options.device, say = processes.device, show if processes.leads else list
        how = {"plan": args.plan, "chunk_tokens": args.chunk_tokens, "blocks": args.blocks}
        subject = Subject(ModelSource(args.model, None, options), how)
        say(described(subject))
        with bar(processes.leads, "Checking", len(TRIALS), "trials") as advance:
            for one in outcomes(subject):
                found.append(one)
                advance(1)
    table = Table("Call", "Case", "Result", "Relative error, or why")
    for one in found:
        result = Text(one.result, "bold red" if one.is_fault else "")
        table.add_row(one.call, one.case, result, Text(printable(one.detail)))
    Console(quiet=not processes.leads).print(table)
    say(("Warning", message) for message in dict.fromkeys(message for one in found for message in one.warnings))
    if faults := dict.fromkeys(one.call for one in found if one.is_fault):
        raise HookscopeError(
            f"Do not trust these calls in this set-up: {', '.join(faults)}. Try --plan padded, and please report this."
        )


def bench(args: Namespace) -> None:
    import torch

    from hookscope.apps.bench import cases, sweep
    from hookscope.store.files import make_folder

    ways = list(dict.fromkeys(way.strip() for way in args.ways.split(",")))
    if unknown := [way for way in ways if way not in cases.WAYS]:
        raise HookscopeError(f"Unknown ways: {listing(unknown)}. Choose from {listing(cases.WAYS)}.")
    if args.model and args.depth:
        raise HookscopeError("--depth changes a shape, not a model. Give the model's name to --shape.")
    device = args.device or str(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
    case = cases.Case(
        "", 0, args.model, args.shape, args.depth, args.dtype or ("float32" if device == "cpu" else "bfloat16"), device
    )
    make_folder(args.out)
    limit = args.memory_limit and int(args.memory_limit * 2**30)
    results = sweep.sweep(case, ways, args.lengths, args.repeats, partial(cases.measure, limit=limit))
    Console().print(sweep.table(case, results))
    sweep.save(case, results, args.out)
    show(
        [*((way, cases.WAYS[way]) for way in ways), ("Written", f"{args.out / 'bench.json'}, {args.out / 'bench.png'}")]
    )
    if wrong := [run.way for run in results if not (run.error or 0) <= sweep.TOLERANCES[case.dtype]]:
        raise HookscopeError(f"The ways did not give the same vectors: see the errors of {listing(set(wrong))}.")


def _summary(folder: Path, manifest: Any) -> list[tuple[str, Any]]:
    from hookscope.store.activations import precision
    from hookscope.store.manifest import remarks_in_words

    acts, model, plan = hookscope.load(folder, partial=True), manifest["model"], manifest["plan"]
    sizes = [path.lstat().st_size for path in folder.glob("shard-*.safetensors")]
    vectors = f"{int(acts.offsets[-1]) if manifest['ragged'] else len(acts)}"
    shapes = [
        f"{site}: [{vectors}, {len(held['layers'])}, {held['width']}], layers {format_layers(held['layers'])}"
        for site, held in manifest["sites"].items()
    ]
    as_text = ", ".join(manifest.get("input", {}).get("as_text") or ())
    return [
        ("Run", folder if manifest["complete"] else f"{folder} (unfinished: run its command again to go on)"),
        ("Model", model["name"] + (f" at {model['revision']!s:.10}" if model.get("revision") else "")),
        ("Rows", f"{len(acts):,}"),
        ("Shape", "\n".join(shapes)),
        ("Vectors", f"{precision(manifest)}, tokens: {manifest['tokens']}"),
        ("Size", f"{format_bytes(sum(sizes))} in {len(sizes):,} {'shard' if len(sizes) == 1 else 'shards'}"),
        ("Plan", f"{plan.get('name')}: {plan.get('reason')}"),
        *([("In doubt", f"it went on although {plan['failed_check']}")] if "failed_check" in plan else []),
        *(("Note", remark) for remark in remarks_in_words(manifest.get("remarks", {}))),
        *([("As text", f"{as_text} (the chat template has no place for that)")] if as_text else []),
    ]


def _peak_memory() -> str:
    import torch

    memory = f"{format_bytes(peak_resident())} for the whole process"
    if torch.cuda.is_initialized():
        on_cuda = sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
        return f"{memory}, {format_bytes(on_cuda)} on CUDA"
    if torch.backends.mps.is_available():  # which keeps no peak, but holds on to what it has had
        return f"{memory}, and {format_bytes(torch.mps.driver_allocated_memory())} held on the GPU"
    return memory
