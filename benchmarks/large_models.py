"""`extract` and `scan` on a large model, loaded and streamed, beside plain hooks.

python benchmarks/large_models.py --device cuda --dtype bfloat16
python benchmarks/large_models.py --model NAME --parts mixed --ways extract,streamed --tokens 8000 [--layer K]

Without --model it is a Llama of 8B's shape with random weights, which takes 16 GB in TMPDIR. The part `mixed` has rows
of 20 to 400 tokens, and `long` is one row. On a CPU the peak is the whole process's; on CUDA it is above the weights.
"""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import arguments, in_turns, run_parts
from transformers import AutoModelForCausalLM, LlamaConfig

import hookscope
from hookscope.apps.bench.ways import floor_bytes
from hookscope.apps.bench.worker import watch
from hookscope.core.memory import peak_resident
from hookscope.core.options import Options
from hookscope.model.calls import Stop
from hookscope.model.loading import ModelSource

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
BATCH_TOKENS = 8192


def plain_hooks(model: Any, rows: list[list[int]], layer: int) -> None:
    """Sorted batches, padded on the right, that stop at the layer."""

    def keep(_block: Any, _args: Any, states: torch.Tensor) -> None:
        states[range(len(batch)), [len(ids) - 1 for ids in batch]].cpu()
        raise Stop

    rows = sorted(rows, key=len, reverse=True)
    with model.base_model.layers[layer - 1].register_forward_hook(keep):
        while rows:
            count = max(1, BATCH_TOKENS // len(rows[0]))
            batch, rows = rows[:count], rows[count:]
            padded = torch.tensor([ids + [0] * (len(batch[0]) - len(ids)) for ids in batch], device=model.device)
            with suppress(Stop):  # causal attention needs no mask for padding on the right
                model.base_model(padded, use_cache=False)


def measure(args: Any, name: str, way: str, rows: list[list[int]]) -> tuple[int, float]:
    torch.set_grad_enabled(False)
    source = ModelSource(name, None, Options(dtype=args.dtype, device=args.device, stream_weights="streamed" in way))
    model, layer = source.stack.model, args.layer or source.stack.depth
    run: Any = partial(plain_hooks, model, layer=layer)
    if way.endswith("scan"):
        width = source.stack.config.hidden_size
        weights = np.ones((1, width)), np.zeros(1), np.zeros((2, width))
        probe = hookscope.Probe(
            "label", "resid", layer, pd.DataFrame(), [0, 1], source.identity, *weights, "all", stretch=12
        )
        run = partial(hookscope.scan, model, probe=probe)
    elif way != "plain hooks":
        run = partial(hookscope.extract, model, layers=[layer])
    run([rows[0][:16]])
    if args.device != "cpu":
        return watch(lambda: run(rows), torch.device(args.device))[1:]
    start = time.perf_counter()
    run(rows)
    return peak_resident(), time.perf_counter() - start


def compared(args: Any, scratch: Path, lengths: list[int]) -> dict[str, Any]:
    name, rng = args.model or str(scratch / "llama"), np.random.default_rng(0)
    if not args.model and not Path(name).exists():
        config = LlamaConfig(num_hidden_layers=args.depth, max_position_embeddings=131072, vocab_size=128256, **SHAPE)
        with torch.device(args.device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
        if args.device != "cpu":
            torch.cuda.empty_cache()
    rows = [rng.integers(100, 30_000, length).tolist() for length in lengths]
    found = in_turns(args.repeats, {way: (measure, args, name, way, rows) for way in args.ways.split(",")})
    outline: Any = ModelSource(name, None, Options()).outline.model
    floor = floor_bytes(outline.to(getattr(torch, args.dtype)), max(lengths)) / 2**20
    return found | {"tokens": sum(lengths), "floor of the longest row, MiB": round(floor)}


def mixed(args: Any, scratch: Path) -> dict[str, Any]:
    lengths = np.random.default_rng(0).integers(20, 400, args.tokens)
    return compared(args, scratch, lengths[: np.searchsorted(lengths.cumsum(), args.tokens) + 1].tolist())


def long(args: Any, scratch: Path) -> dict[str, Any]:
    return compared(args, scratch, [args.long_tokens])


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.set_defaults(model=None)
    add = parser.add_argument
    add("--device", default="cpu")
    add("--dtype", default="float32")
    add("--depth", type=int, default=32, help="of the random Llama")
    add("--layer", type=int, help="that is read (default: the last)")
    add("--tokens", type=int, default=200_000, help="of the mixed rows")
    add("--long-tokens", type=int, default=131_072)
    add("--ways", default="plain hooks,extract,streamed,scan,streamed scan")
    run_parts(parser, mixed, long)
