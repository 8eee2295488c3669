"""Whether two things come from one model: runs, probes, or a model at hand.

An identity is a plain dict: a manifest's `model`, with its `architecture`, `settings`, `weight_samples` and `dtype`.
`model/fingerprints.py` takes those. The samples know a model again in another dtype, under a wrapper, or from another
folder. Runs and probes from before 0.3.0 may have few samples or none, so there the hashes and the name have to do.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

Identity = Mapping[str, Any]
ADAPTERS = "adapters"  # a key of the samples, which is there if they cover every block
_SMALLEST = 2.0**-24  # that float16 holds


def identity_of(manifest: Mapping[str, Any]) -> dict[str, Any]:
    more = {
        name: manifest[name] for name in ("architecture", "settings", "weight_samples", "dtype") if name in manifest
    }
    return dict(manifest["model"]) | more


def architecture_difference(one: Identity, other: Identity) -> str | None:
    """What keeps them from being checkpoints of one architecture."""
    first, second = (
        {"type": of.get("type"), "depth": of["depth"], **of.get("architecture", {})} for of in (one, other)
    )
    return _first_change(one, other, first, second)


def _first_change(one: Identity, other: Identity, first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    for name, value in first.items():
        if None not in (value, second.get(name)) and value != second[name]:
            return f"{one['name']} and {other['name']} differ in their {name} ({value} and {second[name]})"
    return None


def difference(one: Identity, other: Identity) -> str | None:
    """What keeps them from being one model."""
    settings = (of.get("settings", {}) for of in (one, other))
    if change := architecture_difference(one, other) or _first_change(one, other, *settings):
        return change
    first, second = (of.get("weight_samples", {}) for of in (one, other))
    common = first.keys() & second.keys()
    if not all(_alike(first[name], second[name], rounded=name[0] != "*") for name in common):
        return f"{one['name']} and {other['name']} differ in their weights"
    if ADAPTERS in common and len(common) > 1:  # stored runs also have a hash of every byte, which sees the least edit
        exact = [(of.get("weights_xxh3"), "settings_sha256" in of, of.get("dtype")) for of in (one, other)]
        differ = exact[0][0] and exact[1][0] and exact[0][1:] == exact[1][1:] and exact[0] != exact[1]
        return f"{one['name']} and {other['name']} differ in their weights" if differ else None
    return _difference_by_hashes(one, other, samples_agree=bool(common - {ADAPTERS}))


def _alike(first: Sequence[float | None], second: Sequence[float | None], rounded: bool) -> bool:
    """Equal if both were held in one precision, else up to the rounding of the coarser."""
    if len(first) != len(second):
        return False
    both = torch.tensor([pair for pair in zip(first, second) if None not in pair], device="cpu").view(-1, 2).T.float()
    if rounded:  # to four digits, as are all but the samples of every block
        return bool((both[0] - both[1]).norm() <= 0.005 * both[0].norm())
    steps = {_precision(values[::2]) for values in both}  # every second is a mean
    return both[0].allclose(both[1], max(steps) if len(steps) > 1 else 0, _SMALLEST)


def _precision(values: torch.Tensor) -> float:
    """The relative step of the coarsest dtype that holds them."""
    dtypes = torch.bfloat16, torch.float16, torch.float32
    return next(torch.finfo(dtype).eps for dtype in dtypes if values.to(dtype).float().equal(values))


def _difference_by_hashes(one: Identity, other: Identity, samples_agree: bool) -> str | None:
    """A loaded model and a named one are hashed in different ways, and a loaded one's hash changes with its dtype."""
    if one.get("adapter_sha256") != other.get("adapter_sha256"):
        return f"{one['name']} and {other['name']} differ in their adapter"
    keys = ["revision"]
    if ("settings_sha256" in one) == ("settings_sha256" in other):
        converted = samples_agree and one.get("dtype") != other.get("dtype")
        keys += [] if converted else ["weights_sha256", "weights_xxh3", "settings_sha256"]
    known = [key for key in keys if one.get(key) and other.get(key)]
    if changed := [key for key in known if one[key] != other[key]]:
        return f"{one['name']} and {other['name']} differ in their {changed[0].split('_')[0]}"
    if samples_agree or {"weights_sha256", "revision"} & {*known} or Path(one["name"]) == Path(other["name"]):
        return None
    return f"nothing shows that {one['name']} is {other['name']}"
