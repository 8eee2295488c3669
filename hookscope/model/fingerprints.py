"""Take the hashes and samples by which `core/identity.py` tells models apart, and a resumed run knows its own."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import constants
from safetensors import safe_open
from torch import Tensor, nn

from hookscope.core.identity import ADAPTERS
from hookscope.model.blocks import Stack
from hookscope.model.compat import accelerate_api, dtensors, foreign_code, torch_api, transformers_api
from hookscope.model.quantisers import is_quantised

# Entries of a config that change no state.
_INERT: tuple[str, ...] = (
    "transformers_version",
    "architectures",
    "use_cache",
    "dtype",
    "torch_dtype",
    "output_",
    "return_dict",
    "_",
)
_INERT += ("distributed_config",)
# What a PEFT layer does with its adapters' weights.
_ADAPTER_STATE = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
_ADAPTER_OR_LATER_EXPERT = re.compile(r"lora_|ia3_|experts\.[1-9]")
_SAMPLED = 256  # numbers of a weight
_SIZES = ("hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def describe(stack: Stack) -> dict[str, Any]:
    """The model, as a manifest names it."""
    config = getattr(stack.model, "config", None)
    name = transformers_api.name_or_path(config)
    return {
        "name": name or type(stack.model).__name__,
        "revision": transformers_api.commit_hash(config) or _cached_commit(name, stack),
        "type": getattr(config, "model_type", None),
        "depth": stack.depth,
    }


def autocast_dtype(device: torch.device) -> str | None:
    if not (torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)):
        return None
    return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")


def settings_digest(stack: Stack) -> str:
    """Of all that changes a loaded model's numbers, its weights aside: config, adapters, hooks and patches."""
    config = stack.config.to_dict() if stack.config is not None else {}
    adapted = [module for module in stack.model.modules() if "merged_adapters" in vars(module)]
    added_code = map(
        foreign_code.unwrapped, foreign_code.foreign_hooks(stack.model) + foreign_code.patched_forwards(stack.model)
    )
    settings = {
        "config": {name: value for name, value in config.items() if not name.startswith(_INERT)},
        "adapters": [[getattr(layer, name, None) for name in _ADAPTER_STATE] for layer in adapted],
        "code": [getattr(function, "__qualname__", type(function).__name__) for function in added_code],
    }
    return hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()


def sampled_weights_digest(model: nn.Module) -> str:
    """Cheap enough for every call, but blind to a small edit, and to split weights."""
    digest = hashlib.sha256()
    split = any(map(dtensors.is_fsdp, model.modules())) or any(map(dtensors.is_split, model.parameters()))
    weights = [] if split else [part for whole in model.parameters() for part in torch_api.plain_parts(whole)]
    samples = [one.detach().flatten()[:: one.numel() // 16 + 1] for one in weights if not one.is_meta]
    for _, alike in itertools.groupby(samples, lambda one: (one.device, one.dtype)):  # each copy waits for its device
        digest.update(torch.cat(list(alike)).cpu().float().numpy().tobytes())
    return digest.hexdigest()


def weights_digest(model: nn.Module) -> str:
    """Of every byte of every weight, offloaded ones too. Some quantisers keep theirs as buffers."""
    digest = xxhash.xxh3_128()
    sharded = any(map(dtensors.is_fsdp, model.modules()))  # FSDP could not free a tensor that NumPy has seen
    for module in model.modules():
        with accelerate_api.weights_held(module, recurse=False):
            held = [*module.parameters(recurse=False), *(module.buffers(False) if is_quantised(module) else ())]
            for weight in (part for one in held for part in torch_api.plain_parts(dtensors.whole(one))):
                if not weight.is_meta:
                    digest.update(weight.detach().to("cpu", copy=sharded).reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def identifying(stack: Stack) -> dict[str, Any]:
    """What a manifest holds of a loaded model, beside its name."""
    samples = _two_matrices(stack) | _every_block(stack)
    return {"architecture": architecture(stack), "settings": _settings(stack.config), "weight_samples": samples}


def _settings(config: Any) -> dict[str, Any]:
    """Those that users change under the same weights, in a form that all versions of transformers give."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    found = {name: getattr(config, name, None) for name in ("hidden_act", "sliding_window", "rope_theta")}
    found |= {"rope_theta": rope.get("rope_theta", found["rope_theta"]), "rope_factor": rope.get("factor") or 1}
    return {name: value for name, value in found.items() if isinstance(value, str | int | float)}


def architecture(stack: Stack) -> dict[str, Any]:
    sizes = {name: getattr(stack.config, name, None) for name in _SIZES}
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def _every_block(stack: Stack) -> dict[str, list[float | None]]:
    """For each weight in each block, one number, which also shows its precision, and the mean size of a sample.

    They are None where a block lacks the weight, or it would have to be read from disk or from other processes.
    """
    drawn: dict[tuple[str, int, torch.device], dict[int, Tensor]] = {}  # those that can be stacked, by block
    adapters: list[float | None] = []
    quantised = any(map(is_quantised, stack.blocks[-1].modules()))  # a quantiser may also scale the norms

    def draw(name: str, place: int, weight: Any) -> None:
        plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.ndim and weight.numel()
        if plain and not (quantised or weight.is_meta or _ADAPTER_OR_LATER_EXPERT.search(name)):
            sample = weight.data.reshape(-1)[:: _stride(weight.numel(), weight.shape[-1])].clone()
            drawn.setdefault((name.replace(".base_layer", ""), len(sample), sample.device), {})[place] = sample

    for n, block in enumerate(stack.blocks):
        fetched = n in (0, stack.depth // 2, stack.depth - 1)
        with accelerate_api.weights_held(block if fetched else None):
            weights = dict(block.named_parameters())
            for name, weight in weights.items():
                draw(name, n, dtensors.whole(weight) if fetched else weight)
        adapters += _adapter_sums(block) if any(".base_layer" in name for name in weights) else []
    with suppress(AttributeError, NotImplementedError):
        table = stack.model.get_input_embeddings()  # type: ignore[operator]
        with accelerate_api.weights_held(table):
            draw("embeddings", 0, dtensors.whole(table.weight))
    samples: dict[str, list[Any]] = {}
    for (name, *_), own in drawn.items():
        values = torch.stack(list(own.values())).cpu().double().nan_to_num()
        for n, pair in zip(own, torch.stack([values[:, -1], values.abs().mean(1)], 1).tolist()):
            samples.setdefault(f"*.{name}", [None] * 2 * (1 if name == "embeddings" else stack.depth))[
                2 * n : 2 * n + 2
            ] = pair
    return samples | {ADAPTERS: adapters}


@cache
def _stride(size: int, columns: int) -> int:
    """With which a sample reaches all rows and columns alike."""
    return next(n for n in itertools.count(size // _SAMPLED + 1) if math.gcd(n, columns) == 1)


def _adapter_sums(block: nn.Module) -> list[float]:
    """The size of the weights of the PEFT adapters that act in this block, if any do."""
    total = 0.0
    layers: list[Any] = [module for module in block.modules() if "merged_adapters" in vars(module)]
    for layer in layers:
        acting = [] if layer.disable_adapters or layer.merged_adapters else layer.active_adapters
        for name, weight in layer.named_parameters():
            for adapter in set(acting) & set(name.split(".")) if not weight.is_meta else ():
                total += float(dtensors.whole(weight).detach().float().norm()) * getattr(layer, "scaling", {}).get(
                    adapter, 1
                )
    return [float(f"{total:.4g}")] if total else []


def _two_matrices(stack: Stack) -> dict[str, list[float]]:
    """A few numbers of the embeddings and the last block, which is all that some runs of 0.2.0 hold."""
    candidates = {name.replace(".base_layer", ""): inner for name, inner in stack.blocks[-1].named_modules()}
    with suppress(AttributeError, NotImplementedError):
        candidates["embeddings"] = stack.model.get_input_embeddings()  # type: ignore[operator]
    matrices = [
        name
        for name, module in candidates.items()
        if (type(weight := getattr(module, "weight", None)) is nn.Parameter or dtensors.is_split(weight))
        and module.weight.ndim == 2
        and not is_quantised(module)
        and "lora_" not in name
    ]
    samples = {}
    for name in matrices[-2:]:
        with accelerate_api.weights_held(candidates[name]):
            weight = dtensors.whole(candidates[name].weight)
            if not weight.is_meta:
                values = weight.detach()[len(weight) // 2, :16].float().nan_to_num().tolist()
                samples[name] = [float(f"{value:.4g}") for value in values]
    return samples


def sampled_folder_digest(folder: Path) -> str:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in _configs(folder)))
    for path in _weight_files(folder):
        with path.open("rb") as file:
            for start in range(0, path.stat().st_size, path.stat().st_size // 256 + 1):
                file.seek(start)
                digest.update(file.read(4096))
    return digest.hexdigest()


def folder_digest(*folders: Path) -> str:
    """Of every byte of the weights and configs."""
    digest = xxhash.xxh3_128()
    for path in (path for folder in folders for path in _configs(folder) + _weight_files(folder)):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value]
    return digest.hexdigest()


def _configs(folder: Path) -> list[Path]:
    return [path for path in (folder / "config.json", folder / "adapter_config.json") if path.exists()]


def _weight_files(folder: Path) -> list[Path]:
    """A GGUF file stands for a folder."""
    if folder.is_file():
        return [folder]
    return sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))


def _cached_commit(name: str, stack: Stack) -> str | None:
    """transformers forgets the commit that it loaded. It is the one in the hub's cache that has these weights."""
    snapshots = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
    if not name or Path(name).exists() or not snapshots.is_dir():
        return None
    weights = [item for n in (0, stack.depth // 2, -1) for item in stack.blocks[n].named_parameters(stack.names[n])]
    matrices = [(name, one) for name, one in weights if one.ndim == 2 and not (one.is_meta or dtensors.is_split(one))]
    sample = dict(matrices[:: len(matrices) // 8 + 1])
    return next((commit.name for commit in sorted(snapshots.iterdir()) if _has_weights(commit, sample)), None)


def _has_weights(snapshot: Path, matrices: Mapping[str, Tensor]) -> bool:
    """By their first rows."""
    stored = [item for path in snapshot.glob("*.safetensors") for item in _first_rows(path, tuple(matrices)).items()]
    own = {name: matrices[name][:1].cpu() for name, _ in stored}
    return bool(stored) and all(torch.equal(row.to(own[name].dtype), own[name]) for name, row in stored)


@lru_cache(64)
def _first_rows(path: Path, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Of those matrices that a commit's file has. Wrappers and heads put a prefix before a checkpoint's names."""
    rows = {}
    with safe_open(path, "pt") as file, torch.device("cpu"):
        stored = set(file.keys())
        for name in names:
            parts = name.replace(".base_layer", "").split(".")
            for ending in stored.intersection(".".join(parts[n:]) for n in range(len(parts))):
                rows[name] = file.get_slice(ending)[:1].clone()
    return rows
