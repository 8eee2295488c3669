"""Settle on a GPU what has only been simulated. The models have random weights, and it writes one file of results.

    pip install -e '.[test]'
    python benchmarks/gpu.py --out gpu.json                 # every step
    python benchmarks/gpu.py --out gpu.json throughput-8b   # or some, which are added to the file

Each step is a process of its own, and is stopped after nine minutes. Only the hub's kernels are downloaded. The 8B
model takes a card with 24 GiB. With --tiny, every model is tiny, which tries the script itself:

    PYTHONPATH=tests/simulated python benchmarks/gpu.py --tiny --out tried.json
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import timing
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hookscope
from hookscope.apps.bench.cases import SHAPES
from hookscope.apps.check.outcomes import described, outcomes
from hookscope.apps.check.trials import Subject
from hookscope.core.options import Options
from hookscope.model.compat import foreign_code
from hookscope.model.loading import ModelSource

SECONDS_A_STEP = 540
TARGETS = {"chats": 1.2, "unrelated rows": 1.0}  # of extract's throughput over that of plain hooks
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, **dict(zip(SIZES, (32, 4096, 14336, 32, 8)))}
TINY = {"vocab_size": 512, **dict(zip(SIZES[1:], (32, 48, 4, 2)))}

Results = dict[str, Any]


def config_of(shape: dict[str, Any], args: argparse.Namespace) -> Any:
    tiny = TINY | {"num_hidden_layers": min(4, shape["num_hidden_layers"])} if args.tiny else {}
    return AutoConfig.for_model(**shape | tiny | {"max_position_embeddings": 256 if args.tiny else 32768})


def model_of(shape: dict[str, Any], args: argparse.Namespace, dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config_of(shape, args), dtype=dtype).eval()


def command(*words: object) -> Results:
    """Run a module of Python in the project's folder."""
    folder = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True, cwd=folder)
    return {"passed": done.returncode == 0, "output": (done.stdout + done.stderr).splitlines()[-60:]}


def exactness(args: argparse.Namespace) -> Results:
    """The tests that run on a device."""
    return command("pytest", "-q", "--tb=short", "tests/on_device", *["-k", "replies_and_scores"] * args.tiny)


def check(args: argparse.Namespace, shape: dict[str, Any]) -> Results:
    """`hookscope check`, in bfloat16."""
    subject = Subject(ModelSource(model_of(shape, args), None, Options()), {"plan": "auto", "chunk_tokens": None})
    found = list(outcomes(subject))
    passed = not any(one.is_fault for one in found)
    return {"passed": passed, "set-up": dict(described(subject)), "trials": list(map(asdict, found))}


def bench(args: argparse.Namespace) -> Results:
    """`hookscope bench`: the memory and time of one long prompt."""
    with tempfile.TemporaryDirectory() as folder:
        config_of(SHAPES["qwen2.5-1.5b"], args).save_pretrained(folder)
        size = ["--lengths", "64" if args.tiny else "8192,32768", "--repeats", 1 if args.tiny else 3]
        ways = "hooks,extract" if args.tiny else "headless,hooks,extract"
        found = command(
            "hookscope", "bench", "--shape", folder, "--device", args.device, "--ways", ways, *size, "--out", folder
        )
        return found | ({"figures": json.loads(Path(folder, "bench.json").read_text())} if found["passed"] else {})


def workloads(vocabulary: int, count: int) -> dict[str, baselines.Prompts]:
    """Rows with log-normal lengths around 100 tokens; and chats, each a system prompt of 100 tokens and such a row."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(100), 0.5, count).clip(2, 150 if count < 100 else 1000).astype(int)
    system, *rows = (rng.integers(0, vocabulary, length).tolist() for length in (100, *lengths))
    return {"chats": [system + row for row in rows], "unrelated rows": rows}


def throughput(args: argparse.Namespace, shape: dict[str, Any], rows: int) -> Results:
    """`extract` beside plain hooks in sorted batches of the best size. Both bring every layer's state to the host."""
    model, results = model_of(shape, args), Results()

    def by_hooks(prompts: baselines.Prompts, size: int) -> torch.Tensor:
        with torch.inference_mode():
            return baselines.states_in_batches(model, prompts, size).cpu()

    for name, prompts in workloads(model.config.vocab_size, 16 if args.tiny else rows).items():
        ways: dict[str, Callable[[], Any]] = {
            f"plain hooks, batches of {size}": partial(by_hooks, prompts, size) for size in (16, 64)
        }
        ways["extract"] = lambda prompts=prompts: hookscope.extract(model, prompts).tensor()  # type: ignore[misc]
        timing.race(ways, 1)  # for the proof, and for kernels that plan each shape
        times, found = timing.race(ways, 3)
        best = min((way for way in ways if way != "extract"), key=lambda way: statistics.median(times[way]))
        ratio = statistics.median(np.divide(times[best], times["extract"]).tolist())
        ours, theirs = found["extract"].float(), found[best].float()
        results[name] = {
            "tokens": sum(map(len, prompts)),
            "seconds": times,
            "times as fast as plain hooks": round(ratio, 2),
            "target": TARGETS[name],
            "mean relative difference": float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).mean()),
        }
    agree = all(one["mean relative difference"] < 0.05 for one in results.values())
    fast = all(one["times as fast as plain hooks"] >= one["target"] for one in results.values())
    return results | {"passed": agree and (fast or args.tiny)}  # a tiny model's times say nothing


def gradients(args: argparse.Namespace) -> Results:
    """Each way's distance from plain autograd in float32 without the hub's kernels, at 64 and 192 keys."""

    def by_autograd(model: Any, ids: list[int]) -> torch.Tensor:
        embedded = model.get_input_embeddings()(torch.tensor([ids], device=model.device))
        logprob = model(inputs_embeds=embedded).logits[0, -1].float().log_softmax(-1)[7]
        return torch.autograd.grad(logprob, embedded)[0][0].float().cpu()

    def distance(found: torch.Tensor) -> float:
        return float((found - expected).norm() / expected.norm())

    prompts, results = [np.random.default_rng(n).integers(0, 512, n).tolist() for n in (64, 192)], Results()
    reference = model_of(SHAPES["qwen2.5-1.5b"] | {"num_hidden_layers": 4}, args).float()
    expected = torch.cat([by_autograd(reference, ids) for ids in prompts])
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        for dtype, allowed in ("float32", 1e-3), ("bfloat16", 0.1):
            for kernels in False, True:
                model = AutoModelForCausalLM.from_pretrained(
                    folder, dtype=dtype, device_map=args.device, use_kernels=kernels
                )
                ours = hookscope.gradients(model, prompts, [[7]] * 2, layers=0, tokens="all").layer(0)
                try:
                    plain: float | str = distance(torch.cat([by_autograd(model, ids) for ids in prompts]))
                except RuntimeError as error:
                    plain = str(error)
                results[f"{dtype}, use_kernels={kernels}"] = {
                    "modules with a kernel from the hub": len(foreign_code.hub_kernels(model)),
                    "hookscope": distance(ours),
                    "plain autograd": plain,
                    "allowed": allowed,
                }
    right = all(one["hookscope"] < one["allowed"] for one in results.values())
    had_kernels = args.tiny or any(one["modules with a kernel from the hub"] for one in results.values())
    return results | {"passed": right and had_kernels}


STEPS: dict[str, Callable[[argparse.Namespace], Results]] = {
    "exactness": exactness,
    "check": partial(check, shape=SHAPES["qwen2.5-1.5b"]),
    "check-hybrid": partial(check, shape=SHAPES["qwen3.5-blocks"]),
    "bench": bench,
    "throughput-1.5b": partial(throughput, shape=SHAPES["qwen2.5-1.5b"], rows=2048),
    "throughput-8b": partial(throughput, shape=LLAMA_8B, rows=512),
    "gradients": gradients,
}


def in_own_process(step: str, args: argparse.Namespace) -> Results:
    start, words = time.perf_counter(), [sys.executable, __file__, step, "--alone", *["--tiny"] * args.tiny]
    with tempfile.TemporaryDirectory() as folder:
        words += ["--device", args.device, "--out", str(path := Path(folder, "step.json"))]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                errors = process.communicate(timeout=SECONDS_A_STEP)[1]
            except subprocess.TimeoutExpired:
                errors = "It ran out of time."
            finally:
                with suppress(ProcessLookupError):  # with its children, which would keep the device
                    os.killpg(process.pid, signal.SIGKILL)
        found = json.loads(path.read_text()) if path.exists() else {"passed": False, "error": errors.splitlines()[-30:]}
    return found | {"step seconds": round(time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file of results")
    parser.add_argument("--device", default=f"{torch.accelerator.current_accelerator() or 'cuda'}:0")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.accelerator.is_available() or set(args.steps) - STEPS.keys():
        parser.error(f"It needs an accelerator, and its steps are {', '.join(STEPS)}.")
    if args.alone:
        args.out.write_text(json.dumps(STEPS[args.steps[0]](args)))
        return
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    name = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    about = {"device": name, "tiny": args.tiny} | {
        one: metadata.version(one) for one in ("hookscope", "torch", "transformers")
    }
    for step in args.steps or STEPS:
        results[step] = in_own_process(step, args) | {"machine": about}
        args.out.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{step:<16} {'passed' if results[step]['passed'] else 'FAILED'}  {results[step]['step seconds']} s")
    sys.exit(not all(results[step]["passed"] for step in args.steps or STEPS))


if __name__ == "__main__":
    main()
