"""`manifest.json`: what a run holds and how it was made."""

import json
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import hookscope
from hookscope.errors import HookscopeError
from hookscope.layers import Key
from hookscope.store.files import reading
from hookscope.store.shards import DTYPES

FORMAT_VERSION = 1
NAME = "manifest.json"
_MAX_BYTES = 256 << 20
_version = cache(metadata.version)  # a lookup takes milliseconds

Manifest = dict[str, Any]


def new_manifest(
    model: dict[str, Any], dtype: str, widths: dict[Key, int], tokens: str, ragged: bool, **more: Any
) -> Manifest:
    sites: dict[str, dict[str, Any]] = {}
    for (site, layer), width in widths.items():
        held = sites.setdefault(site, {"layers": [], "width": width})
        if held["width"] != width:
            raise HookscopeError(f"The site {site!r} changes width at layer {layer}. Choose layers of one width.")
        held["layers"].append(layer)
    versions = {name: _version(name) for name in ("torch", "transformers", "accelerate", "safetensors")}
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "dtype": dtype,
        "sites": sites,
        "tokens": tokens,
        "ragged": ragged,
        **more,
        "versions": {"hookscope": hookscope.__version__, **versions},
    }


def read_manifest(folder: Path) -> Manifest:
    if not (folder / NAME).exists():
        cause = f"it has no {NAME}" if folder.exists() else "there is no such folder"
        raise HookscopeError(f"{folder} is not a run: {cause}. Give the folder that --out named.")
    with reading(folder / NAME) as path:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than any manifest")
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or "format_version" not in manifest:
            raise HookscopeError(f"{folder} is not a run: its {NAME} is another program's. Choose another folder.")
        if manifest["format_version"] != FORMAT_VERSION:
            raise HookscopeError(
                f"{folder} has format version {manifest['format_version']!r:.20}, and hookscope "
                f"{hookscope.__version__} reads version {FORMAT_VERSION}. Upgrade hookscope."
            )
        numbers = [manifest["model"]["depth"]]
        numbers += [
            n for site in manifest["sites"].values() for n in (site["width"], site["layers"][0], *site["layers"])
        ]
        numbers += [shard[name] for shard in manifest.get("shards", []) for name in ("rows", "vectors")]
        if not all(isinstance(number, int) and number >= 0 for number in numbers) or not manifest["sites"]:
            raise ValueError("a size or a layer is not a whole number")
        if manifest["dtype"] not in DTYPES or not isinstance(manifest["ragged"], bool):
            raise ValueError("it names no known dtype or token layout")
        if not all(
            isinstance(text, str)
            for text in (manifest["model"]["name"], manifest["tokens"], *manifest["plan"].values())
        ):
            raise ValueError("the model, tokens or plan is not text")
        if manifest["complete"] and not manifest["shards"]:
            raise ValueError("it lists no shard")
    return manifest


def differences(stored: Any, wanted: Any, path: str = "") -> Iterator[str]:
    """Each setting in `wanted` that the stored run has otherwise."""
    if isinstance(stored, dict) and isinstance(wanted, dict) and path != "sites":
        for name, value in wanted.items():
            yield from differences(stored.get(name), value, f"{path} {name}".strip())
    elif stored != wanted:
        if path.endswith("sha256"):
            yield f"{path.removesuffix('sha256').strip(' _')} changed"
        else:
            yield f"{path.removeprefix('options ')} was {stored!r:.200}, now {wanted!r:.200}"
