"""What an autoencoder's features and top examples cost. Its weights are random, with 64 of 65,536 features active.

python benchmarks/features.py [--parts reading,examples,rows] [--repeats 3]
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from timing import arguments, in_turns, load, run_parts
from tiny_models import VOCABULARY, build

import hookscope
from hookscope.apps.bench.worker import watch
from hookscope.engine.linear import fastest_linear

LAYER, FEATURES, TOKENS = 15, 65_536, 8192


def saved(model: Any, layer: int, folder: Path, length: int) -> Path:
    """Write a JumpReLU autoencoder that explains a little of the variance of such rows, and so is not refused."""
    ids = np.random.default_rng(1).integers(3, model.config.vocab_size, (max(1, 2048 // length), length)).tolist()
    states = hookscope.extract(model, ids, layers=[layer], tokens="after-first").layer(layer)
    decoder = torch.nn.functional.normalize(
        torch.randn(FEATURES, states.shape[1], generator=torch.Generator().manual_seed(0))
    )
    threshold = (
        ((states[:: len(states) // 256] - states.mean(0)) @ decoder.T).topk(64).values[:, -1].median().repeat(FEATURES)
    )
    weights = {
        "W_enc": decoder.T.contiguous(),
        "W_dec": decoder / 64,
        "b_enc": torch.zeros(FEATURES),
        "threshold": threshold,
    }
    save_file(weights | {"b_dec": states.mean(0)}, folder / "sae_weights.safetensors")
    metadata = {"hook_name": f"blocks.{layer}.hook_resid_pre"}
    (folder / "cfg.json").write_text(json.dumps({"architecture": "jumprelu", "metadata": metadata}))
    return folder


def one_way(args: Any, way: str, folder: Path, length: int, tokens: int) -> tuple[int, float]:
    (model, _), sae = load(args), hookscope.load_autoencoder(folder)
    encoder = load_file(folder / "sae_weights.safetensors")["W_enc"].T.contiguous()

    def extract_and_multiply(rows: list[list[int]]) -> None:
        states = hookscope.extract(model, rows, layers=[LAYER], tokens="all").layer(LAYER)
        with fastest_linear(model.device):
            for some in states.split(256):
                torch.nn.functional.linear(some, encoder)

    ways: dict[str, Callable[[list[list[int]]], Any]] = {
        "read": lambda rows: hookscope.read(model, rows, sae),
        "top_examples": lambda rows: hookscope.top_examples(model, rows, sae),
        "top_examples of ten": lambda rows: hookscope.top_examples(model, rows, sae, units=range(10)),
        "extract and the product": extract_and_multiply,
    }
    for weight in model.parameters():
        weight.max()  # weights mapped from a file count as loaded only once they are read
    rows = np.random.default_rng(0).integers(3, model.config.vocab_size, (tokens // length, length)).tolist()
    ways[way]([rows[0][:16]])
    return watch(lambda: ways[way](rows), model.device)[1:]


def many_rows(count: int, folder: Path) -> tuple[int, float]:
    """On a tiny model, so that only the work around the model counts."""
    model, rng = build("llama"), np.random.default_rng(0)
    sae = hookscope.load_autoencoder(saved(model, 1, folder, 32))

    def rows(count: int) -> Iterator[list[int]]:
        return (rng.integers(3, VOCABULARY, 32).tolist() for _ in range(count))

    hookscope.top_examples(model, rows(2), sae)
    return watch(lambda: hookscope.top_examples(model, rows(count), sae), model.device)[1:]


def reading(args: Any, scratch: Path) -> dict[str, Any]:
    folder = saved(load(args)[0], LAYER, scratch, TOKENS)
    return in_turns(args.repeats, {"read": (one_way, args, "read", folder, TOKENS, TOKENS)})


def examples(args: Any, scratch: Path) -> dict[str, Any]:
    folder = saved(load(args)[0], LAYER, scratch, 128)
    ways = "top_examples", "extract and the product", "top_examples of ten"
    return in_turns(args.repeats, {way: (one_way, args, way, folder, 128, 2 * TOKENS) for way in ways})


def rows(args: Any, scratch: Path) -> dict[str, Any]:
    return in_turns(args.repeats, {f"{count} rows": (many_rows, count, scratch) for count in (500, 5000)})


if __name__ == "__main__":
    run_parts(arguments(__doc__), reading, examples, rows)
