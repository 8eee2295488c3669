"""One function a command."""

import itertools
import json
import re
import time
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import hookscope
from hookscope.cli.parser import chosen_options
from hookscope.engine.options import Options
from hookscope.engine.team import launched_team
from hookscope.errors import HookscopeError, listing
from hookscope.layers import format_layers
from hookscope.memory import format_bytes, peak_resident
from hookscope.readers import read_prompts


def capture(args: Namespace) -> None:
    start, options = time.perf_counter(), Options(**chosen_options(args), progress=True)
    found = itertools.islice(read_prompts(args.input, args.text_column, args.span_column, args.format), args.limit)
    first = next(found)  # a missing file or column shows before torch is imported

    import torch

    from hookscope.engine.extraction import run_extraction
    from hookscope.engine.loading import Source
    from hookscope.engine.prompts import Prompt
    from hookscope.hooks.tokens import Tokens

    Tokens.parse(options.tokens).check_spans(args.span_column is not None)
    with launched_team(options.device) as team:
        if team.size > 1 and args.input == "-":
            raise HookscopeError("Several processes cannot share standard input. Save it to a file first.")
        options.device = team.device
        prompts = itertools.starmap(Prompt, itertools.chain([first], found))
        acts = run_extraction(Source(args.model, args.tokenizer, options), prompts, options, team)
    if not team.rank:
        memory = f"{format_bytes(peak_resident())} for the whole process"
        if torch.cuda.is_initialized():
            memory += (
                f", {format_bytes(sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))))} on CUDA"
            )
        cost = [("Time", f"{time.perf_counter() - start:,.1f} s"), ("Peak memory", memory)]
        _show([*_summary(args.out, acts.manifest), *cost])


def inspect(args: Namespace) -> None:
    from hookscope.store.activations import verify
    from hookscope.store.manifest import read_manifest

    manifest, faults = read_manifest(args.run), verify(args.run) if args.verify else []
    if args.json:
        print(json.dumps(manifest | ({"faults": faults} if args.verify else {}), indent=1))
    elif not faults:
        _show(_summary(args.run, manifest) + [("Verified", "every shard matches its checksum")] * args.verify)
    if args.verify and not manifest["complete"]:
        faults.append(f"The run in {args.run} is unfinished. Run its command again to go on.")
    if faults:
        raise HookscopeError("\n".join(faults))


def export(args: Namespace) -> None:
    from hookscope.store import activations

    rows = activations.export(hookscope.load(args.run), args.out, args.overwrite)
    _show([("Tensors", f"{args.out} ({format_bytes(args.out.stat().st_size)})"), ("Rows", rows)])


def study(args: Namespace) -> None:
    conditions = {
        name.strip(): text.replace("\\n", "\n") for name, _, text in (c.partition("=") for c in args.condition)
    }
    if len(conditions) < len(args.condition) or not all(conditions.values()):
        raise HookscopeError("Give each --condition its own name and a template: 'steps={prompt} Think step by step.'")
    own = {name: getattr(args, name) for name in ("max_new_tokens", "limit", "causal", "seed", "format")}
    result = hookscope.run_study(
        args.model, args.tasks, conditions=conditions, progress=True, **own, **chosen_options(args)
    )
    _show_findings(result.findings, result.report)


def report(args: Namespace) -> None:
    from hookscope.report.build import write_report

    _show_findings(write_report(args.run, args.color), args.run / "report.html")


def probe(args: Namespace) -> None:
    from hookscope.report.probing import write_probe

    rows = write_probe(args.run, args.label, args.group, args.seed)
    table = Table(
        "Site", "Best layer", "Balanced accuracy", "Shuffled labels", "Rows", title=Text(printable(args.label))
    )
    for site, group in itertools.groupby(rows, lambda row: row["site"]):
        best = max(group, key=lambda row: row["score"])
        table.add_row(
            Text(printable(site)), *(f"{best[name]:.3g}" for name in ("layer", "score", "shuffled")), str(best["n"])
        )
    Console().print(table)
    _show([("Every layer", args.run / "probe.csv"), ("Plot", args.run / "probe.png")])


def bench(args: Namespace) -> None:
    import torch

    from hookscope.bench import cases, sweep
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
    _show(
        [*((way, cases.WAYS[way]) for way in ways), ("Written", f"{args.out / 'bench.json'}, {args.out / 'bench.png'}")]
    )
    if wrong := [run.way for run in results if not (run.error or 0) <= sweep.TOLERANCES[case.dtype]]:
        raise HookscopeError(f"The ways did not give the same vectors: see the errors of {listing(set(wrong))}.")


def printable(value: object) -> str:
    """Text from a file must not drive the terminal, nor fail in its encoding."""
    encoding = Console().encoding
    text = str(value).encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _summary(folder: Path, manifest: dict[str, Any]) -> list[tuple[str, Any]]:
    acts, model, plan = hookscope.load(folder, partial=True), manifest["model"], manifest["plan"]
    sizes = [path.lstat().st_size for path in folder.glob("shard-*.safetensors")]
    vectors = f"{int(acts.offsets[-1]) if manifest['ragged'] else len(acts)}"
    shapes = [
        f"{site}: [{vectors}, {len(held['layers'])}, {held['width']}], layers {format_layers(held['layers'])}"
        for site, held in manifest["sites"].items()
    ]
    return [
        ("Run", f"{folder}" + " (unfinished: run its command again to go on)" * (not manifest["complete"])),
        ("Model", model["name"] + (f" at {model['revision']!s:.10}" if model.get("revision") else "")),
        ("Rows", f"{len(acts):,}"),
        ("Shape", "\n".join(shapes)),
        ("Vectors", f"{manifest['dtype']}, tokens: {manifest['tokens']}"),
        ("Size", f"{format_bytes(sum(sizes))} in {len(sizes):,} shard{'s' * (len(sizes) != 1)}"),
        ("Plan", f"{plan.get('name')}: {plan.get('reason')}"),
    ]


def _show(lines: Iterable[tuple[str, Any]]) -> None:
    console = Console(soft_wrap=True)
    for name, value in lines:
        console.print(Text.assemble((f"{name:<12} ", "bold"), printable(value).replace("\n", "\n" + " " * 13)))


def _show_findings(findings: dict[str, str], page: Path) -> None:
    console = Console()
    for question, answer in findings.items():
        console.print(Text(question, "bold"), Text(printable(answer)), "", sep="\n")
    _show([("Report", page)])
