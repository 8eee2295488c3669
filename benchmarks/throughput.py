"""Speed on many prompts against the usual way and the floor, and what `capture` adds to a forward pass.

python benchmarks/throughput.py [--tasks reading.jsonl] [--repeats 3]
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hookscope.bench import ways
from hookscope.bench.cases import worst_error
from hookscope.inputs.readers import read_records


def mixed_lengths(rng: np.random.Generator, vocabulary: int) -> ways.Prompts:
    """96 prompts that share nothing, with log-normal lengths around 27."""
    return [rng.integers(0, vocabulary, max(2, int(length))).tolist() for length in rng.lognormal(np.log(27), 1, 96)]


def shared_contexts(rng: np.random.Generator, vocabulary: int) -> ways.Prompts:
    """16 questions of 15 tokens, each bare and after two contexts of 200."""
    contexts: ways.Prompts = [[], *rng.integers(0, vocabulary, (2, 200)).tolist()]
    return [context + question for question in rng.integers(0, vocabulary, (16, 15)).tolist() for context in contexts]


def from_tasks(path: str, model: str, count: int) -> ways.Prompts:
    """The first tasks of a file, bare and with context, as the study words them."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tasks = [task for _, task in itertools.islice(read_records(path, ["prompt"]), count)]
    texts = [text for task in tasks for text in (task["prompt"], f"{task['context']}\n\n{task['prompt']}")]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def race(runs: dict[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Each way's times and result. They take turns, in alternating order."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    for repeat in range(repeats):
        for name in list(runs)[:: -1 if repeat % 2 else 1]:
            start = time.perf_counter()
            results[name] = runs[name]()
            times[name].append(time.perf_counter() - start)
    return times, results


def ratios(over: list[float], under: list[float]) -> str:
    values = [a / b for a, b in zip(over, under)]
    return f"{statistics.median(values):.3f} ({min(values):.3f}-{max(values):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", help="a file with the columns prompt and context")
    parser.add_argument("--limit", type=int, default=64, help="tasks to take from it")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rng, vocabulary = np.random.default_rng(0), model.config.vocab_size
    loads = {"mixed lengths": mixed_lengths(rng, vocabulary), "shared contexts": shared_contexts(rng, vocabulary)}
    if args.tasks:
        loads[args.tasks] = from_tasks(args.tasks, args.model, args.limit)

    ways.usual(model, [[1, 2, 3]])
    times, _ = race({"extract": partial(ways.extract, model, [[1, 2, 3]])}, 2)
    print(f"the probe, once a model: {times['extract'][0] - times['extract'][1]:.2f} s")
    for name, prompts in loads.items():
        distinct = len({tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))})
        runs: dict[str, Any] = {way: partial(getattr(ways, way), model, prompts) for way in ("usual", "extract")}
        runs["floor"] = partial(ways.floor, model, distinct)
        runs["default floor"] = partial(ways.linear_layers, model, distinct)
        times, results = race(runs, args.repeats)
        print(f"{name}: {len(prompts)} prompts, {sum(map(len, prompts)):,} tokens, {distinct:,} distinct")
        print("  seconds:", ", ".join(f"{way} {statistics.median(values):.2f}" for way, values in times.items()))
        print("  speed against usual:", ratios(times["usual"], times["extract"]))
        print("  share of the floor:", ratios(times["floor"], times["extract"]))
        print("  the same, on torch's default kernel:", ratios(times["default floor"], times["extract"]))
        print(f"  worst error: {worst_error(results['extract'].numpy(), results['usual'].numpy()):.1e}")

    for length in (32, 512):
        prompts = rng.integers(0, vocabulary, (1, length)).tolist()
        runs = {way: partial(getattr(ways, way), model, prompts) for way in ("forward", "capture")}
        times, _ = race(runs, 10 * args.repeats)
        print(f"capture against a bare forward, {length} tokens:", ratios(times["capture"], times["forward"]))


if __name__ == "__main__":
    with torch.no_grad():
        main()
