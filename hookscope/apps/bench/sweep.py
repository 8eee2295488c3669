"""Every way at every length, as a table, JSON and a plot."""

import io
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
from rich.table import Table
from rich.text import Text

from hookscope.apps.bench.cases import Case, Cost, measure, worst_error
from hookscope.core.progress import bar
from hookscope.store.files import write_bytes, write_json

TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}
_COLORS = {"usual": "#D55E00", "headless": "#E69F00", "hooks": "#CC79A7", "capture": "#56B4E9", "extract": "#0072B2"}

Measure = Callable[[Case], tuple[Cost, np.ndarray | None]]


def sweep(case: Case, ways: Sequence[str], lengths: Sequence[int], repeats: int, one: Measure = measure) -> list[Cost]:
    """Ways take turns, so that a slow spell of the machine hits them alike."""
    results = []
    with bar(True, "Measuring", len(ways) * sum(lengths) * repeats, "tokens") as advance:
        for tokens in lengths:
            reference = None
            for way in list(ways) * repeats:
                result, vectors = one(replace(case, way=way, tokens=tokens))
                if vectors is not None:
                    reference = vectors if reference is None else reference
                    result.error = worst_error(vectors, reference)
                results.append(result)
                advance(tokens)
    return results


def title(case: Case) -> str:
    shape = f"{case.shape}'s shape{f' with {case.depth} blocks' if case.depth else ''}, random weights"
    return f"{case.model or shape}, {case.dtype}, {case.device}"


def table(case: Case, results: list[Cost]) -> Table:
    shown = Table("Way", title=Text(title(case)), caption="Peak memory above the loaded model. Median (least-most).")
    for column in ("Tokens", "Peak MiB", "Seconds", "Worst error"):
        shown.add_column(column, justify="right")
    for tokens in dict.fromkeys(result.tokens for result in results):
        for way in dict.fromkeys(result.way for result in results):
            runs = _finished(results, way, tokens)
            errors = [run.error for run in runs if run.error is not None]
            memory, seconds = [(run.peak_bytes or 0) / 2**20 for run in runs], [run.seconds or 0 for run in runs]
            cells = [_spread(memory, ",.0f"), _spread(seconds, ".2f")] if runs else ["out of memory", ""]
            style = "bold" if way == "extract" else None
            shown.add_row(way, f"{tokens:,}", *cells, f"{np.max(errors):.0e}" if errors else "", style=style)
        shown.add_section()
    return shown


def save(case: Case, results: list[Cost], folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    machine = {"system": platform.platform(), "cores": os.cpu_count(), "memory": psutil.virtual_memory().total}
    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    about = {name: value for name, value in asdict(case).items() if name not in ("way", "tokens")}
    write_json(folder / "bench.json", {**about, **machine, **versions, "results": list(map(asdict, results))})

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    lengths = sorted({result.tokens for result in results})
    panels = ("peak_bytes", 2**20, "Peak memory above the model (MiB)"), ("seconds", 1, "Time (s)")
    for axes, (field, unit, label) in zip(figure.subplots(1, 2), panels):
        axes.set_prop_cycle(color=["#009E73", "0.15"])  # for ways without a colour of their own
        for way in dict.fromkeys(result.way for result in results):
            runs = [[getattr(run, field) / unit for run in _finished(results, way, n)] or [np.nan] for n in lengths]
            style = (
                {"color": "0.5", "ls": ":"} if way == "floor" else {"color": _COLORS.get(way), "marker": "o", "ms": 4}
            )
            axes.loglog(lengths, [np.median(values) or np.nan for values in runs], label=way, **style)
        axes.set(xlabel="Tokens in the prompt", ylabel=label)
        axes.set_xticks(lengths, [f"{n:,}" for n in lengths])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title(case), fontsize=10, parse_math=False)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    write_bytes(folder / "bench.png", picture.getvalue())


def _finished(results: list[Cost], way: str, tokens: int) -> list[Cost]:
    return [run for run in results if (run.way, run.tokens) == (way, tokens) and run.peak_bytes is not None]


def _spread(values: list[float], format: str) -> str:
    median = f"{np.median(values):{format}}"
    return f"{median} ({min(values):{format}}-{max(values):{format}})" if len(values) > 1 else median
