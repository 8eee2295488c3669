"""Speed on many prompts, against what a careful person would write and against the matrix products' floor.

python benchmarks/throughput.py mixed shared hybrid score generate overhead profile [--tasks reading.jsonl]
"""

import copy
import random
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import baselines
import numpy as np
import reading
import timing
import torch
from baselines import Prompts
from transformers import AutoConfig, AutoModelForCausalLM

import hookscope
from hookscope.apps.bench import ways
from hookscope.apps.bench.cases import SHAPES, worst_error
from hookscope.engine.linear import fastest_linear


def mixed_lengths(vocabulary: int) -> Prompts:
    """96 prompts that share nothing, with log-normal lengths around 27."""
    rng = np.random.default_rng(0)
    return [rng.integers(0, vocabulary, max(2, int(length))).tolist() for length in rng.lognormal(np.log(27), 1, 96)]


def shared_contexts(vocabulary: int) -> tuple[Prompts, list[int]]:
    """16 questions of 15 tokens, each bare and after two contexts of 200; and the number of each row's context."""
    rng = np.random.default_rng(1)
    contexts: Prompts = [[], *rng.integers(0, vocabulary, (2, 200)).tolist()]
    questions = rng.integers(0, vocabulary, (16, 15)).tolist()
    return [context + question for question in questions for context in contexts], [0, 1, 2] * len(questions)


def at_best_size(name: str, way: Callable[[int], Any], sizes: tuple[int, ...]) -> dict[str, Callable[[], Any]]:
    times, _ = timing.race({str(size): partial(way, size) for size in sizes}, 1)
    best = int(min(times, key=lambda size: min(times[size])))
    return {f"{name} of {best}": partial(way, best)}


def race_for_states(model: Any, name: str, prompts: Prompts, rivals: dict[str, Any], repeats: int) -> timing.Times:
    distinct = len({tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))})
    runs = {"extract": partial(ways.extract, model, prompts), "floor": partial(ways.floor, model, distinct), **rivals}
    times, results = timing.race(runs, repeats)
    error = max(worst_error(results["extract"].numpy(), results[rival].numpy()) for rival in rivals)
    sizes = f"{len(prompts)} prompts, {sum(map(len, prompts)):,} tokens, {distinct:,} distinct"
    timing.show(f"{name}: {sizes}; worst error {error:.0e}", times, "extract")
    return times


def on_our_kernel(rivals: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """Where hookscope has a faster matrix kernel than torch's default, each rival runs on both."""

    def run(rival: Callable[[], Any]) -> Any:
        with fastest_linear(torch.device("cpu")):
            return rival()

    if isinstance(fastest_linear(torch.device("cpu")), nullcontext):
        return rivals
    return rivals | {f"{name}, oneDNN": partial(run, rival) for name, rival in rivals.items()}


def mixed(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    ways.extract(model, [[1, 2, 3]])
    prompts = mixed_lengths(model.config.vocab_size)
    rivals = at_best_size("sorted batches", partial(baselines.states_in_batches, model, prompts), (4, 8))
    return race_for_states(model, "mixed lengths", prompts, on_our_kernel(rivals), args.repeats)


def shared(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    ways.extract(model, [[1, 2, 3]])
    prompts, contexts = shared_contexts(model.config.vocab_size)
    cached = partial(baselines.states_with_reused_cache, model, prompts, contexts)
    rivals = on_our_kernel(at_best_size("reused cache, batches", cached, (8, 16)))
    naive = {"sorted batches of 4": partial(baselines.states_in_batches, model, prompts, 4)}
    return race_for_states(model, "shared contexts", prompts, rivals | naive, args.repeats)


def peers(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """The peers and plain hooks, in sorted batches. A peer may change its model, and so gets a copy."""
    import peer_ways

    def in_batches(way: peer_ways.Way, size: int) -> torch.Tensor:
        batches = list(baselines.sorted_batches(prompts, size))
        states = torch.cat([way([prompts[n] for n in numbers]) for numbers in batches])
        return states[np.argsort(np.concatenate(batches))]

    ways.extract(model, [[1, 2, 3]])
    prompts = mixed_lengths(model.config.vocab_size)
    hooks = partial(baselines.states_in_batches, model, prompts)
    rivals = on_our_kernel(at_best_size("plain hooks, batches", hooks, (4, 8)))
    for peer in (peer_ways.nnsight, peer_ways.transformer_lens, peer_ways.openvino):
        rivals |= at_best_size(f"{peer.__name__}, batches", partial(in_batches, peer(copy.deepcopy(model))), (4, 8))
    return race_for_states(model, "mixed lengths", prompts, rivals, args.repeats)


def hybrid(_model: Any, _tokenizer: Any, args: Namespace) -> Any:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["qwen3.5-blocks"])).eval()
    ways.extract(model, [[1, 2, 3]])
    prompts, _ = shared_contexts(model.config.vocab_size)
    naive = {"sorted batches of 2": partial(baselines.states_in_batches, model, prompts, 2)}
    return race_for_states(model, "Qwen3.5's blocks, shared contexts", prompts, naive, args.repeats)


def profile(model: Any, _tokenizer: Any, _args: Namespace) -> Any:
    """The shares of `extract`'s time, by torch's profiler. What is in no operation is Python's."""
    found, vocabulary = {}, model.config.vocab_size
    for name, prompts in (("mixed", mixed_lengths(vocabulary)), ("shared", shared_contexts(vocabulary)[0])):
        ways.extract(model, prompts[:8])
        with torch.profiler.profile() as profiler, torch.profiler.record_function("Python"):
            ways.extract(model, prompts)
        seconds: Counter[str] = Counter()
        for event in profiler.key_averages():
            kind = next((kind for kind in ("linear", "attention", "Python") if kind in event.key), "other operations")
            seconds[kind] += event.self_cpu_time_total / 1e6
        found[name] = dict(seconds)
        print(name, {kind: f"{own / seconds.total():.0%}" for kind, own in seconds.most_common()})
    return found


def on_passages(tokenizer: Any, args: Namespace) -> tuple[Prompts, Prompts, list[str]]:
    """Each question after its passage; its answer; and its passage."""
    rows = reading.read(args.tasks)
    passages = random.Random(0).sample(list(dict.fromkeys(row["context"] for row in rows)), args.passages)
    rows = [row for row in rows if row["context"] in passages]
    chats = [[{"role": "user", "content": f"{row['context']}\n\n{row['prompt']}"}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = [tokenizer.encode(row["answer"], add_special_tokens=False) for row in rows]
    return prompts, answers, [row["context"] for row in rows]


def score(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """Each question has its own answer and those of the next three."""
    asked, golds, texts = on_passages(tokenizer, args)
    prompts, passages = [prompt for prompt in asked for _ in range(4)], [text for text in texts for _ in range(4)]
    answers = [golds[(n + step) % len(golds)] for n in range(len(golds)) for step in range(4)]
    hookscope.score(model, [[1]], [[2]])
    cached = partial(baselines.scores_with_reused_cache, model, prompts, answers, passages)
    runs = {"score": lambda: hookscope.score(model, prompts, answers).logprob}
    runs |= on_our_kernel(at_best_size("reused cache, batches", cached, (8, 32)))
    naive = {"sorted batches of 4": partial(baselines.scores_in_batches, model, prompts, answers, 4)}
    times, results = timing.race(runs | naive, args.repeats)
    difference = max(np.abs(found - results["score"]).max() for found in results.values())
    timing.show(
        f"{len(prompts)} answers, {sum(map(len, prompts)):,} tokens; worst difference {difference:.0e}", times, "score"
    )
    return times


def generate(model: Any, tokenizer: Any, args: Namespace) -> Any:
    prompts, _, passages = on_passages(tokenizer, args)
    hookscope.generate(model, [[1]], 2, tokenizer=tokenizer)
    runs = {"generate": lambda: [reply.ids for reply in hookscope.generate(model, prompts, 32, tokenizer=tokenizer)]}
    runs |= on_our_kernel({"reused cache": partial(baselines.replies_with_reused_cache, model, prompts, passages, 32)})
    runs |= on_our_kernel({"sorted batches of 16": partial(baselines.replies_in_batches, model, prompts, 32, 16)})
    times, results = timing.race(runs, args.repeats)
    same = sum(all(reply == replies[0] for reply in replies) for replies in zip(*results.values()))
    timing.show(f"{len(prompts)} replies, {same} of them the same in every way", times, "generate")
    return times


def overhead(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """The proof, as a model's first call less its second; and what `capture` adds to a forward pass."""
    hookscope.extract(model, [[1]])  # for the imports
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ways.usual(model, [[1, 2, 3]])
    first, second = timing.race({"extract": partial(ways.extract, model, [[1, 2, 3]])}, 2)[0]["extract"]
    print(f"the proof: {first - second:.2f} s")
    found: dict[str, Any] = {"proof": first - second}
    forward, captured = partial(ways.forward, model, [[1]]), partial(ways.capture, model, [[1]])
    found["capture"] = times = timing.race({"plain": forward, "whole": captured}, 20 * args.repeats)[0]
    times["within"], times["after"] = [], []
    for _ in times["plain"]:
        with hookscope.capture(model):
            forward()
            times["within"] += timing.race({"": forward}, 1)[0][""]
        times["after"] += timing.race({"": forward}, 1)[0][""]
    for name, way, plain in (("a whole capture", "whole", "plain"), ("each further pass in it", "within", "after")):
        low, added, high = np.quantile(np.subtract(times[way], times[plain]), [0.25, 0.5, 0.75]) * 1000
        print(f"{name} adds {added:.1f} ms (quartiles {low:.1f} and {high:.1f})")
    return found


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mixed, shared, hybrid, score, generate, overhead, profile, peers)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--passages", type=int, default=3, help="for score and generate")
    args = parser.parse_args()
    model, tokenizer = timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
