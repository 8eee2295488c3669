"""Speed on many prompts, against what a careful person would write and against the matrix products' floor.

python benchmarks/throughput.py extract|score|generate|hybrid|peers|overhead [--no-onednn] [--tasks reading.jsonl]
"""

import copy
import random
from argparse import Namespace
from collections.abc import Callable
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
from hookscope.bench import ways
from hookscope.bench.cases import SHAPES, worst_error

Pairs = list[tuple[list[int], list[int]]]


def mixed_lengths(vocabulary: int) -> Prompts:
    """96 prompts that share nothing, with log-normal lengths around 27."""
    rng = np.random.default_rng(0)
    return [rng.integers(0, vocabulary, max(2, int(length))).tolist() for length in rng.lognormal(np.log(27), 1, 96)]


def shared_contexts(vocabulary: int) -> Pairs:
    """16 questions of 15 tokens, each bare and after two contexts of 200."""
    rng = np.random.default_rng(1)
    contexts: Prompts = [[], *rng.integers(0, vocabulary, (2, 200)).tolist()]
    return [(context, question) for question in rng.integers(0, vocabulary, (16, 15)).tolist() for context in contexts]


def at_best_size(name: str, way: Callable[[int], Any], sizes: tuple[int, ...]) -> dict[str, Callable[[], Any]]:
    """Each batch size gets two tries, and its quicker one counts."""
    times, _ = timing.race({str(size): partial(way, size) for size in sizes}, 2)
    best = int(min(times, key=lambda size: min(times[size])))
    return {f"{name} of {best}": partial(way, best)}


def race_for_states(model: Any, name: str, prompts: Prompts, rivals: dict[str, Any], repeats: int) -> timing.Times:
    distinct = len({tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))})
    runs = {"extract": partial(ways.extract, model, prompts), **rivals, "floor": partial(ways.floor, model, distinct)}
    times, results = timing.race(runs, repeats)
    error = max(worst_error(results["extract"].numpy(), results[rival].numpy()) for rival in rivals)
    sizes = f"{len(prompts)} prompts, {sum(map(len, prompts)):,} tokens, {distinct:,} distinct"
    timing.show(f"{name}: {sizes}; worst error {error:.0e}", times, "extract")
    return times


def extract(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    ways.extract(model, [[1, 2, 3]])
    mixed, pairs = mixed_lengths(model.config.vocab_size), shared_contexts(model.config.vocab_size)
    shared = [context + question for context, question in pairs]
    on_mixed = at_best_size("sorted batches", partial(baselines.states_in_batches, model, mixed), (2, 4, 8, 16))
    on_shared = at_best_size("sorted batches", partial(baselines.states_in_batches, model, shared), (4, 16))
    on_shared |= at_best_size(
        "reused cache, batches", partial(baselines.states_with_reused_cache, model, pairs), (8, 16)
    )
    return {
        "mixed": race_for_states(model, "mixed lengths", mixed, on_mixed, args.repeats),
        "shared": race_for_states(model, "shared contexts", shared, on_shared, args.repeats),
    }


def peers(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """nnsight and TransformerLens in sorted batches. Each changes its model, and so gets a copy."""
    import peer_ways

    def in_batches(way: peer_ways.Way, size: int) -> torch.Tensor:
        batches = list(baselines.sorted_batches(mixed, size))
        states = torch.cat([way([mixed[n] for n in numbers]) for numbers in batches])
        return states[np.argsort(np.concatenate(batches))]

    ways.extract(model, [[1, 2, 3]])
    mixed = mixed_lengths(model.config.vocab_size)
    rivals: dict[str, Any] = {}
    for peer in (peer_ways.nnsight, peer_ways.transformer_lens):
        rivals |= at_best_size(f"{peer.__name__}, batches", partial(in_batches, peer(copy.deepcopy(model))), (4, 8))
    return race_for_states(model, "mixed lengths", mixed, rivals, args.repeats)


def hybrid(_model: Any, _tokenizer: Any, args: Namespace) -> Any:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["qwen3.5-blocks"])).eval()
    ways.extract(model, [[1, 2, 3]])
    shared = [context + question for context, question in shared_contexts(model.config.vocab_size)]
    rivals = at_best_size("sorted batches", partial(baselines.states_in_batches, model, shared), (2, 4, 16))
    return race_for_states(model, "Qwen3.5's blocks, shared contexts", shared, rivals, args.repeats)


def on_ten_passages(tokenizer: Any, path: str | None) -> tuple[Prompts, Prompts]:
    """Each question after its passage, and its answer."""
    rows = reading.read(path)
    passages = random.Random(0).sample(list(dict.fromkeys(row["context"] for row in rows)), 10)
    rows = [row for row in rows if row["context"] in passages]
    chats = [[{"role": "user", "content": f"{row['context']}\n\n{row['prompt']}"}] for row in rows]
    answers = [tokenizer.encode(row["answer"], add_special_tokens=False) for row in rows]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False), answers


def score(model: Any, tokenizer: Any, args: Namespace) -> Any:
    """Each question has its own answer and those of the next three."""
    asked, golds = on_ten_passages(tokenizer, args.tasks)
    prompts = [prompt for prompt in asked for _ in range(4)]
    answers = [golds[(n + step) % len(golds)] for n in range(len(golds)) for step in range(4)]
    hookscope.score(model, [[1]], [[2]])
    on_some = partial(baselines.scores_in_batches, model, prompts[:32], answers[:32])
    (name,) = at_best_size("sorted batches", on_some, (2, 4, 8, 16))
    runs = {"score": lambda: hookscope.score(model, prompts, answers).logprob}
    runs[name] = partial(baselines.scores_in_batches, model, prompts, answers, int(name.split()[-1]))
    times, results = timing.race(runs, args.repeats)
    timing.show(
        f"{len(prompts)} answers; worst difference {np.abs(results['score'] - results[name]).max():.0e}", times, "score"
    )
    return times


def generate(model: Any, tokenizer: Any, args: Namespace) -> Any:
    prompts, _ = on_ten_passages(tokenizer, args.tasks)
    hookscope.generate(model, [[1]], 2)
    runs = {"generate": lambda: [reply.ids for reply in hookscope.generate(model, prompts, 32, tokenizer=tokenizer)]}
    runs["sorted batches of 16"] = partial(baselines.replies_in_batches, model, prompts, 32, 16)
    times, results = timing.race(runs, args.repeats)
    same = sum(ours == theirs for ours, theirs in zip(*results.values()))
    timing.show(f"{len(prompts)} replies, {same} of them the same", times, "generate")
    return times


def overhead(model: Any, _tokenizer: Any, args: Namespace) -> Any:
    """The proof, as a model's first call less its second; and what `capture` adds to a forward pass."""
    hookscope.extract(model, [[1]])  # for the imports
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ways.usual(model, [[1, 2, 3]])
    first, second = timing.race({"extract": partial(ways.extract, model, [[1, 2, 3]])}, 2)[0]["extract"]
    print(f"the proof: {first - second:.2f} s")
    found: dict[str, Any] = {"proof": first - second}
    for length in (32, 512):
        prompts = torch.randint(model.config.vocab_size, (1, length)).tolist()
        runs: dict[str, Any] = {way: partial(getattr(ways, way), model, prompts) for way in ("forward", "capture")}
        found[str(length)], _ = timing.race(runs, 5 * args.repeats)
        timing.show(f"{length} tokens", found[str(length)], "forward")
    return found


if __name__ == "__main__":
    parts = {part.__name__: part for part in (extract, score, generate, hybrid, peers, overhead)}
    parser = timing.arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    args = parser.parse_args()
    model, tokenizer = timing.load(args)
    timing.save(args, {name: parts[name](model, tokenizer, args) for name in args.parts})
