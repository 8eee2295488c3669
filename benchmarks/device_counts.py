"""Count launches and waits on the simulated device, for tiny models in bfloat16. No time is measured.

PYTHONPATH=tests/simulated python benchmarks/device_counts.py

A figure for each block is the difference between a deeper model and a shallower one, so it leaves out what a call does
once. The checks of real work go by the clock, and are left out.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import simulated_device
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hookscope
from hookscope.engine import engine
from hookscope.engine.spot_checks import SpotChecks

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8}
HYBRID = {f"linear_{name}_head_dim": 8 for name in ("key", "value")} | {"linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4}
VOCABULARY = 260  # so small that unrelated rows often start alike, as texts do
UNCHECKED = mock.patch.object(SpotChecks, "run", lambda _self, _model, job, run: run(job))

Work = Callable[[Any], object]


def model_of(family: str = "llama", depth: int = 2, **sizes: Any) -> Any:
    config = AutoConfig.for_model(family, **{"vocab_size": VOCABULARY, "num_hidden_layers": depth} | SIZES | sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(simulated_device.NAME).eval()


def rows(count: int, length: int, seed: int = 0) -> list[list[int]]:
    return np.random.default_rng(seed).integers(4, VOCABULARY, (count, length)).tolist()


def counted(model: Any, work: Work) -> Any:
    """The counts of the work's second run, since the first also proves the model."""
    with UNCHECKED, torch.no_grad():
        work(model)
        with simulated_device.counting() as counts:
            work(model)
    return counts


def launches_for_each_block(work: Work) -> float:
    shallow, deep = (counted(model_of(depth=depth), work) for depth in (2, 3))
    return deep.launches - shallow.launches


def unrelated_rows(plan: str = "auto") -> float:
    return launches_for_each_block(lambda model: hookscope.extract(model, rows(512, 100), plan=plan))


def shared_start(plan: str = "auto") -> float:
    lengths, (start,) = np.random.default_rng(1).integers(10, 171, 512), rows(1, 40, 2)
    prompts = [start + own[:length] for own, length in zip(rows(512, 170), lengths)]
    return launches_for_each_block(lambda model: hookscope.extract(model, prompts, plan=plan))


def hybrid(plan: str = "auto") -> float:
    model, prompts = model_of("qwen3_5_text", 4, **HYBRID), rows(64, 200)
    one_pass = counted(model, lambda model: model.model(torch.tensor(prompts, device=model.device), use_cache=False))
    return counted(model, lambda model: hookscope.extract(model, prompts, plan=plan)).launches / one_pass.launches


def attention_waits(edited: bool, count: int = 128) -> float:
    """The waits for each block, while the blocks run."""

    def waits(depth: int) -> int:
        def run_blocks(*args: Any, real: Any = engine.run_together) -> None:
            with simulated_device.counting() as counts:
                real(*args)
            within.append(counts.waits.total())

        model, within = model_of(depth=depth, num_key_value_heads=8), list[int]()
        how: dict[str, Any] = {} if edited else {"sites": "attention", "spans": (2, 9)}
        edit = hookscope.edit_attention(model, lambda scores: 2 * scores, spans=(2, 9))
        with edit if edited else nullcontext(), UNCHECKED, mock.patch.object(engine, "run_together", run_blocks):
            hookscope.extract(model, rows(count, 100), **how)
        return sum(within)

    return waits(3) - waits(2)


def score_waits() -> float:
    model = model_of(vocab_size=128256)
    return counted(model, lambda model: hookscope.score(model, rows(32, 20), rows(32, 32, 1))).waits.total()


def figures() -> Iterator[tuple[str, float]]:
    for plan in "auto", "padded":
        yield f"extract, 512 unrelated rows of 100 tokens, plan {plan}: launches for each block", unrelated_rows(plan)
        yield f"extract, 512 rows of 50 to 210 tokens with one start, plan {plan}: the same", shared_start(plan)
        yield f"extract, Qwen3.5, 64 rows of 200 tokens, plan {plan}: launches in forward passes", hybrid(plan)
    yield "edit_attention, 128 rows, 8 key heads: waits for each block, while they run", attention_waits(edited=True)
    yield "the site attention, on the same rows: the same", attention_waits(edited=False)
    yield "score, 1,024 answer tokens, a vocabulary of 128,256: waits", score_waits()


if __name__ == "__main__":
    for name, figure in figures():
        print(f"{figure:8,.1f}  {name}")
