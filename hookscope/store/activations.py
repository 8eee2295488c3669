"""Activations, in memory or read lazily from a run folder."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hookscope.errors import HookscopeError, listing
from hookscope.layers import Key, format_layers, resolve_layer
from hookscope.store.files import atomic, make_folder, plain_file, reading
from hookscope.store.manifest import Manifest, read_manifest
from hookscope.store.shards import Record, Shard, TensorFile, encode_rows, tensor_name, vector_bytes, widths
from hookscope.store.writer import RunWriter


@dataclass
class Held:
    """Some rows in memory: what a shard is on disk."""

    tensors: dict[Key, Tensor]
    records: list[Record]
    starts: np.ndarray  # [rows + 1]
    ids_sha256: str = ""

    def __len__(self) -> int:
        return len(self.records)

    @property
    def vectors(self) -> int:
        return int(self.starts[-1])

    def read(self, key: Key) -> Tensor:
        return self.tensors[key]

    def rows(self) -> list[Record]:
        return self.records

    def offsets(self) -> np.ndarray:
        return self.starts


@dataclass
class Stored:
    """A shard, checked against the manifest as it is read."""

    shard: Shard
    entry: dict
    manifest: Manifest

    def __len__(self) -> int:
        return int(self.entry["rows"])

    @property
    def vectors(self) -> int:
        return int(self.entry["vectors"])

    @property
    def ids_sha256(self) -> str:
        return str(self.entry.get("ids_sha256", ""))

    def read(self, key: Key) -> Tensor:
        return self._read(tensor_name(key), self.vectors, self.manifest["sites"][key[0]]["width"])

    def rows(self) -> list[Record]:
        rows = self.shard.rows()
        if len(rows) != len(self):
            raise HookscopeError(f"{self.shard.rows_path} has {len(rows)} rows, not {len(self)}. Restore it.")
        return rows

    def offsets(self) -> np.ndarray:
        return self._read("offsets", len(self) + 1).numpy() if self.manifest["ragged"] else np.arange(len(self) + 1)

    def _read(self, name: str, *shape: int) -> Tensor:
        tensor = self.shard.read(name)
        if tensor.shape != shape:
            raise HookscopeError(f"{self.shard.path} is not this run's: {name} is {list(tensor.shape)}. Restore it.")
        return tensor


Part = Held | Stored


class Activations:
    """Vectors for each row, site and layer, in input order.

        acts = hookscope.load("run")
        acts.tensor()    # [rows, layers, hidden]
        acts.layer(12)   # [rows, hidden], and only that is read

    With several tokens a row, the first axis counts tokens, and row i has `offsets[i]:offsets[i + 1]`.
    """

    def __init__(self, manifest: Manifest, parts: Sequence[Part]) -> None:
        self.manifest = manifest
        self._parts = parts

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __repr__(self) -> str:
        sites = "; ".join(f"{site} {format_layers(layers)}" for site, layers in self.sites.items())
        return f"<Activations: {len(self)} rows, {sites}, {self.manifest['dtype']}, {self.manifest['model']['name']}>"

    @property
    def sites(self) -> dict[str, list[int]]:
        """Each site held, with its layers."""
        return {site: list(held["layers"]) for site, held in self.manifest["sites"].items()}

    @property
    def layers(self) -> list[int]:
        """The layers held of `resid`, or of the first site where there is no `resid`."""
        return self.sites.get("resid") or next(iter(self.sites.values()))

    @cached_property
    def rows(self) -> list[Record]:
        """A dict for each row: the input's columns, and hookscope's, which start with "hookscope_"."""
        return [row for part in self._parts for row in part.rows()]

    @property
    def offsets(self) -> Tensor:
        """Where each row's vectors start, [rows + 1]."""
        return torch.from_numpy(join_offsets(self._parts))

    def tensor(self, site: str = "resid") -> Tensor:
        """[rows, layers, width], in the stored dtype."""
        return self._gather(site, self._layers(site), getattr(torch, self.manifest["dtype"]))

    def numpy(self, site: str = "resid") -> np.ndarray:
        """[rows, layers, width], as float32."""
        return self._gather(site, self._layers(site), torch.float32).numpy()

    def layer(self, layer: int, site: str = "resid") -> Tensor:
        """[rows, width], as float32. A negative layer counts from the model's end."""
        number = resolve_layer(layer, self.manifest["model"]["depth"])
        if number not in self._layers(site):
            raise HookscopeError(
                f"Layer {number} of {site!r} was not captured. This run has {format_layers(self._layers(site))}."
            )
        return self._gather(site, [number], torch.float32)[:, 0]

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a run folder that `hookscope.load` opens."""
        with RunWriter(folder, overwrite=overwrite) as writer:
            sources = {part.shard.folder for part in self._parts if isinstance(part, Stored)}
            if writer.folder.resolve() in sources or not self._parts:
                raise HookscopeError(f"Cannot save to {folder}: these activations are read from it, or have no rows.")
            kept = {name: value for name, value in self.manifest.items() if name not in ("shards", "rows")}
            writer.start(kept, self._size())
            first_row = 0
            for number, part in enumerate(self._parts):
                write_part(writer, number, first_row, part)
                first_row += len(part)
            writer.finish(len(self._parts))

    def _size(self) -> int:
        return vector_bytes(self.manifest) * sum(part.vectors for part in self._parts)

    def _layers(self, site: str) -> list[int]:
        if site not in self.sites:
            raise HookscopeError(f"The site {site!r} was not captured. Pass site= one of {listing(self.sites)}.")
        return self.sites[site]

    def _gather(self, site: str, layers: list[int], dtype: torch.dtype) -> Tensor:
        shape = sum(part.vectors for part in self._parts), len(layers), self.manifest["sites"][site]["width"]
        result, start = torch.empty(shape, dtype=dtype), 0
        for part in self._parts:
            for n, layer in enumerate(layers):
                result[start : start + part.vectors, n] = part.read((site, layer))
            start += part.vectors
        return result


def load(folder: str | Path, *, partial: bool = False) -> Activations:
    """Open a saved run. Nothing but its manifest is read until it is asked for.

    An unfinished run is refused, unless `partial` asks for its finished rows, up to the first gap.
    """
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    folder = folder.resolve()
    if manifest["complete"]:
        entries = manifest["shards"]
    elif partial:
        shards = (Shard(folder, number) for number in itertools.count())
        entries = [shard.describe() for shard in itertools.takewhile(lambda shard: shard.path.exists(), shards)]
    else:
        raise HookscopeError(
            f"The run in {folder} is unfinished. Run its command again to go on, or open the finished part "
            "with load(..., partial=True)."
        )
    parts = [Stored(Shard(folder, number), entry, manifest) for number, entry in enumerate(entries)]
    acts = Activations(manifest, parts)
    with reading(folder / "manifest.json"):
        sizes = [plain_file(part.shard.path).stat().st_size for part in parts]
    for part, size in zip(parts, sizes):
        if Activations(manifest, [part])._size() > size or len(part) > part.vectors:
            raise HookscopeError(f"{part.shard.path} is cut short. Restore it, or run the run's command again.")
    return acts


def read_vectors(acts: Activations, key: Key, chosen: np.ndarray | None = None) -> np.ndarray:
    """One layer, or only its `chosen` vectors, as float32. A shard at a time is held, and all must be finite."""
    chosen = np.arange(sum(part.vectors for part in acts._parts)) if chosen is None else chosen
    result, start = torch.empty(len(chosen), acts.manifest["sites"][key[0]]["width"]), 0
    for part in acts._parts:
        if len(here := np.flatnonzero((chosen >= start) & (chosen < start + part.vectors))):
            result[here] = part.read(key)[chosen[here] - start].float()
        start += part.vectors
    if not result.isfinite().all():
        raise HookscopeError(str(first_non_finite(key, result, chosen, join_offsets(acts._parts), 0)))
    return result.numpy()


def verify(folder: Path) -> list[str]:
    """What is wrong with a run's shards: missing, cut or altered."""
    manifest = read_manifest(folder)
    numbers = [int(path.stem[6:]) for path in folder.glob("shard-*.safetensors") if path.stem[6:].isdecimal()]
    expected = dict(enumerate(manifest["shards"])) if manifest["complete"] else dict.fromkeys(sorted(numbers))
    faults = [f"{Shard(folder, n).path} is not part of this run." for n in numbers if n not in expected]
    for number, entry in expected.items():
        shard = Shard(folder, number)
        try:
            found = shard.describe(verify=True)
        except HookscopeError as error:
            faults.append(str(error))
            continue
        if entry is not None and found != entry:
            path = shard.rows_path if found["rows_sha256"] != entry.get("rows_sha256") else shard.path
            faults.append(f"{path} was altered or replaced: it does not match the manifest.")
    return faults


def export(acts: Activations, path: Path, overwrite: bool) -> Path:
    """Join the shards into one file, a tensor at a time. Returns the file of rows written beside it."""
    if path.suffix != ".safetensors" or (path.name.startswith("shard-") and (path.parent / "manifest.json").exists()):
        raise HookscopeError(f"Cannot export to {path}. Give a name that ends in .safetensors and is no shard's.")
    rows_path = path.with_suffix(".rows.jsonl")
    for taken in (taken for taken in (path, rows_path) if taken.exists() and not overwrite):
        raise HookscopeError(f"{taken} exists. Choose another name, or replace it with --overwrite.")
    make_folder(path.parent)
    about = {name: value for name, value in acts.manifest.items() if name != "shards"}
    with atomic(path) as file, atomic(rows_path) as rows:
        tensors = TensorFile(file, acts.manifest, join_offsets(acts._parts), {"manifest": json.dumps(about)})
        _copy(acts._parts, tensors, acts.manifest)
        tensors.seal()
        for part in acts._parts:
            rows.write(encode_rows(part.rows()))
    return rows_path


def write_part(writer: RunWriter, number: int, first_row: int, part: Part) -> None:
    with writer.shard(number, first_row, part.rows(), part.offsets(), part.ids_sha256) as file:
        _copy([part], file, writer.manifest)


def join_offsets(parts: Sequence[Part]) -> np.ndarray:
    return np.concatenate([[0], *(np.diff(part.offsets()) for part in parts)]).astype(np.int64).cumsum()


def first_non_finite(key: Key, values: Tensor, slots: np.ndarray, offsets: np.ndarray, first_row: int) -> str | None:
    """A message about the first NaN or infinity in `values`, whose rows are the output's `slots`."""
    if not values.numel() or torch.stack(values.aminmax()).isfinite().all():
        return None
    slot = slots[int((~values.isfinite().all(1)).nonzero()[0])]
    row = first_row + int(np.searchsorted(offsets, slot, side="right")) - 1
    remedy = "float16 overflows on large activations: use bfloat16 or float32."
    return f"Row {row} is not finite (NaN or infinity) at layer {key[1]} of {key[0]!r}. " + (
        remedy if values.dtype == torch.float16 else "Check the model's weights, its dtype and any edit."
    )


def _copy(parts: Sequence[Part], file: TensorFile, manifest: Manifest) -> None:
    start = 0
    for part in parts:
        for key in widths(manifest):
            file.write(key, start, part.read(key))
        start += part.vectors
