"""`manifest.json`: what a run holds and how it was made."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

import msgspec

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.sites import HEADS
from hookscope.core.version import __version__
from hookscope.store.files import DamagedFile, names_in, reading
from hookscope.store.setups import Changes, changes, digest

FORMAT_VERSION = 1
NAME = "manifest.json"
_MAX_BYTES = 256 << 20
_version = cache(metadata.version)  # a lookup takes milliseconds
# What a run to go on with must have in common with the command.
_IDENTITY = ("model", "dtype", "autocast", "sites", "tokens", "input", "options")

Count = Annotated[int, msgspec.Meta(ge=0)]


class ModelEntry(TypedDict):
    name: str
    depth: Count
    revision: NotRequired[str | None]
    type: NotRequired[str | None]
    adapter: NotRequired[str]


class SiteEntry(TypedDict):
    layers: Annotated[list[Count], msgspec.Meta(min_length=1)]
    width: Count
    head_size: NotRequired[Annotated[int, msgspec.Meta(ge=1)]]  # of the site `heads`, which is stored flat


class ShardEntry(TypedDict):
    first_row: Count
    rows: Count
    vectors: Count
    sha256: str
    ids_sha256: str
    rows_sha256: str


class Signature(TypedDict):
    """Numbers that a loaded model gave for a fixed input, and the relative change that rounding explains."""

    values: list[float]
    tolerance: float


class Growth(TypedDict):
    """The run as it was before its input grew."""

    rows: Count
    run_sha256: str


class Manifest(TypedDict):
    """A plain dict, as `Activations.manifest` is. It may have further keys."""

    format_version: int
    model: ModelEntry
    dtype: Literal["float64", "float32", "float16", "bfloat16"]
    sites: Annotated[dict[str, SiteEntry], msgspec.Meta(min_length=1)]
    tokens: str
    ragged: bool
    plan: dict[str, str]
    autocast: NotRequired[str | None]
    signature: NotRequired[Signature]
    architecture: NotRequired[dict[str, int]]
    settings: NotRequired[dict[str, Any]]
    weight_samples: NotRequired[dict[str, list[float | None]]]
    special_ids: NotRequired[list[int]]
    edits: NotRequired[list[str]]
    joined: NotRequired[list[dict[str, Any]]]
    input: NotRequired[dict[str, Any]]
    grown: NotRequired[list[Growth]]
    options: NotRequired[dict[str, Any]]
    versions: NotRequired[dict[str, str]]
    remarks: NotRequired[dict[str, int]]
    files_beside: NotRequired[list[str]]
    complete: NotRequired[bool]
    rows: NotRequired[Count]
    shards: NotRequired[list[ShardEntry]]


def new_manifest(
    model: dict[str, Any],
    dtype: str,
    widths: dict[Key, int],
    tokens: str,
    ragged: bool,
    head_size: int | None = None,
    **more: Any,
) -> Manifest:
    sites: dict[str, SiteEntry] = {}
    for (site, layer), width in widths.items():
        entry = sites.setdefault(site, {"layers": [], "width": width})
        if entry["width"] != width:
            raise HookscopeError(f"The site {site!r} changes width at layer {layer}. Choose layers of one width.")
        entry["layers"].append(layer)
    if head_size:
        sites[HEADS]["head_size"] = head_size
    versions = {name: _version(name) for name in ("torch", "transformers", "accelerate", "safetensors")}
    start = {"format_version": FORMAT_VERSION, "model": model, "dtype": dtype, "sites": sites}
    end = {"versions": {"hookscope": __version__, **versions}}
    return cast(Manifest, start | {"tokens": tokens, "ragged": ragged} | more | end)


def read_manifest(folder: Path) -> Manifest:
    names = names_in(folder)
    if NAME not in names:
        if any(name.startswith("shard-") for name in names):
            raise DamagedFile(f"{folder} is not a run: it has lost its {NAME}. Run the command that made it again.")
        cause = f"it has no {NAME}" if folder.exists() else "there is no such folder"
        others = " Results without states have a call of their own, such as load_scan." * bool(names)
        raise HookscopeError(f"{folder} is not a run: {cause}. Give the folder that --out named.{others}")
    with reading(folder / NAME) as path:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("it is larger than any manifest")
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or "format_version" not in manifest:
            raise DamagedFile(f"{folder} is not a run: its {NAME} is another program's. Choose another folder.")
        if manifest["format_version"] != FORMAT_VERSION:
            raise HookscopeError(
                f"{folder} has format version {manifest['format_version']!r:.20}, and hookscope "
                f"{__version__} reads version {FORMAT_VERSION}. Upgrade hookscope."
            )
        msgspec.convert(manifest, Manifest)
        if manifest["complete"] and not manifest["shards"]:
            raise ValueError("it lists no shard")
    return cast(Manifest, manifest)


def joined_settings(manifests: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Describe several runs as one. `joined` says what each had, and an option in which they differ is a list."""
    options = [manifest.get("options", {}) for manifest in manifests]
    by_run = {name: [one.get(name) for one in options] for name in dict.fromkeys(itertools.chain(*options))}
    kept = ("rows", "edits", "options", "plan", "autocast", "versions", "joined")
    return {
        "joined": [{name: manifest[name] for name in kept if name in manifest} for manifest in manifests],
        "edits": list(dict.fromkeys(edit for manifest in manifests for edit in manifest.get("edits", ()))),
        "options": {name: each[0] if each.count(each[0]) == len(each) else each for name, each in by_run.items()},
    }


def without_input(manifest: Mapping[str, Any]) -> Any:
    """Copy a manifest without what holds only for all of its own rows, for a selection or a join."""
    return {name: value for name, value in manifest.items() if name not in ("input", "grown", "shards", "remarks")}


def remarks_in_words(remarks: Mapping[str, int], kind: str = "") -> list[str]:
    """Write a sentence for each remark on a run's rows, with its count."""
    return [f"{count:,} {kind}{'row' if count == 1 else 'rows'} {remark}." for remark, count in remarks.items()]


def identity_digest(manifest: Mapping[str, Any]) -> str:
    """Each shard carries this, so that a run can be told from another even without its manifest."""
    return digest(_identity(manifest))


def growth(stored: Mapping[str, Any], rows: int, start_sha256: str | None) -> list[Growth]:
    """The stored run's, with one more step if an input of `rows` starts with all of its own."""
    earlier, then = stored.get("grown", []), stored["input"]
    grows = rows > then["rows"] and start_sha256 == then["sha256"]
    return [*earlier, {"rows": then["rows"], "run_sha256": identity_digest(stored)}] if grows else earlier


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Changes:
    """Each setting in `wanted` that the stored run has otherwise."""
    grows = len(wanted.get("grown", ())) > len(stored.get("grown", ()))
    found = changes(stored, {name: own for name, own in _identity(wanted).items() if name != "input" or not grows})
    if not found and "signature" in stored and "signature" in wanted:
        then, now = stored["signature"]["values"], wanted["signature"]["values"]
        if len(then) != len(now) or math.dist(then, now) > stored["signature"]["tolerance"] * math.hypot(*then):
            return {"the model": "gives other numbers, through a hook, a patch or a setting"}
    return found


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({name: manifest[name] for name in _IDENTITY if name in manifest}, default=str))
