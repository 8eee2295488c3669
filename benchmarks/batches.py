"""An epoch of `acts.batches` over a run of 2 GiB: its time against reading the shards in order, and its memory.

The run is made once in --run, from a model of one block with random weights. Delete it afterwards.
"""

import multiprocessing
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import load_file
from timing import arguments, race, save, show
from transformers import AutoModel, LlamaConfig

import hookscope
from hookscope.core.memory import peak_resident

WIDTH, LAYER = 576, 0  # SmolLM2-135M's width


def make_run(folder: Path, size: int) -> None:
    torch.manual_seed(0)
    model = AutoModel.from_config(
        LlamaConfig(hidden_size=WIDTH, intermediate_size=8, num_hidden_layers=1, num_attention_heads=9, vocab_size=1000)
    )
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1000, size=length).tolist() for length in rng.integers(32, 225, size // (128 * 4 * WIDTH))]
    hookscope.extract(model, prompts, layers=[LAYER], tokens="all", out=folder)


def shuffled(acts: hookscope.Activations) -> float:
    return sum(float(batch.sum()) for batch in acts.batches(LAYER))


def in_order(folder: Path, whole: bool) -> float:
    """Each shard is read into memory whole, or else mapped and copied a batch at a time, which is the quickest way."""
    total = 0.0
    for path in sorted(folder.glob("shard-*.safetensors")):
        mapped = load_file(path)[f"resid.{LAYER}"]
        batches = mapped.clone().split(4096) if whole else (batch.clone() for batch in mapped.split(4096))
        total += sum(float(batch.sum()) for batch in batches)
    return total


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--gib", type=float, default=2)
    args = parser.parse_args()
    if not args.run.exists():
        make_run(args.run, int(args.gib * 2**30))
    opened = hookscope.load(args.run)
    shuffled(opened)
    ways = {
        "batches, first epoch": lambda: shuffled(hookscope.load(args.run)),
        "batches, later epochs": lambda: shuffled(opened),
        "in order, a shard at a time": lambda: in_order(args.run, whole=True),
        "in order, from mapped files": lambda: in_order(args.run, whole=False),
    }
    times, _ = race(ways, args.repeats)
    show(f"{int(opened.offsets[-1]):,} vectors in {len(opened.manifest['shards'])} shards", times, next(iter(ways)))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.apply(added_memory, [args.run]) for _ in range(3)]
    print(f"An epoch adds at most {max(peaks)} MiB to a fresh process")
    del args.run  # a path of this machine
    save(args, {"seconds": times, "added_mib": peaks})


def added_memory(folder: Path) -> int:
    before = psutil.Process().memory_info().rss
    shuffled(hookscope.load(folder))
    return (peak_resident() - before) >> 20


if __name__ == "__main__":
    main()
