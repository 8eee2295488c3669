"""What the benchmarks share: the model, taking turns, and writing the raw results."""

import argparse
import json
import multiprocessing
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Times = dict[str, list[float]]
Runs = Mapping[str, Callable[[], Any]]

_HERE = Path(__file__).resolve().parent
_PATHS: list[str | Path] = [_HERE, _HERE.parent, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in _PATHS)  # for other processes


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tasks", help="columns: task, topic, prompt, context, answer (default: made-up passages)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-onednn", action="store_true", help="keep hookscope on torch's default matrix kernel")
    parser.add_argument("--out", type=Path, help="a JSON file for the raw results")
    return parser


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    torch.set_grad_enabled(False)
    torch.backends.mkldnn.enabled = not args.no_onednn  # type: ignore[assignment]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(args.model)


def race(runs: Runs, repeats: int, clock: Callable[[], float] = time.perf_counter) -> tuple[Times, dict[str, Any]]:
    """Each way's times and result. They take turns, in alternating order."""
    times: Times = {name: [] for name in runs}
    results = {}
    for repeat in range(repeats):
        for name in reversed(list(runs)) if repeat % 2 else runs:
            start = clock()
            results[name] = runs[name]()
            times[name].append(round(clock() - start, 4))
    return times, results


def in_turns(repeats: int, cases: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Each case is a function with its arguments. Gives its worst peak, and its times."""
    found: dict[str, list[tuple[int, float]]] = {name: [] for name in cases}
    for repeat in range(repeats):
        for name in list(cases)[:: -1 if repeat % 2 else 1]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[name].append(process.submit(*cases[name]).result())
    return {
        name: {
            "MiB": round(max(peak for peak, _ in runs) / 2**20, 1),
            "median seconds": round(statistics.median(seconds for _, seconds in runs), 2),
            "seconds": [round(seconds, 2) for _, seconds in runs],
        }
        for name, runs in found.items()
    }


def run_parts(parser: argparse.ArgumentParser, *parts: Callable[[Any, Path], dict[str, Any]]) -> None:
    """Each part gets the arguments and a scratch folder, and gives its figures by name."""
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("--parts", default=",".join(by_name))
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts.split(","):
            results[name] = by_name[name](args, Path(scratch))
            print(name, *(f"  {what}: {value}" for what, value in results[name].items()), sep="\n", flush=True)
    save(args, results)


def show(title: str, times: Times, ours: str) -> None:
    """Each way's median time, and its ratio to ours: the median over the turns, with the least and the most."""
    print(title)
    for name, seconds in times.items():
        ratios = [theirs / own for theirs, own in zip(seconds, times[ours])]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:<40}{statistics.median(seconds):8.2f} s  {'' if name == ours else ratio}", flush=True)


def save(args: argparse.Namespace, results: Any) -> None:
    if args.out:
        info = Path("/proc/cpuinfo")
        processor = re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else "") or [
            platform.machine()
        ]
        about = {"processor": processor[0], "cores": os.cpu_count()}
        about |= {name: metadata.version(name) for name in ("hookscope", "torch", "transformers")}
        settings = {
            name: value
            for name, value in vars(args).items()
            if name not in ("out", "tasks", "python", "baselines", "folder", "file")
        }
        settings["tasks"] = args.tasks and Path(args.tasks).name
        args.out.write_text(json.dumps({"machine": about, "settings": settings, "results": results}) + "\n")
