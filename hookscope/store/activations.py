"""Activations, in memory or read lazily from a run folder."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.identity import Identity, difference, identity_of
from hookscope.core.keywords import public
from hookscope.core.layers import Key, format_layers, resolve_layer
from hookscope.core.records import Record
from hookscope.core.sites import ATTENTION, BRANCHES, OF_UNITS, find_unit
from hookscope.store.batches import epoch
from hookscope.store.columns import as_text, column_name
from hookscope.store.dataset import to_dataset
from hookscope.store.files import RUN_AGAIN, DamagedFile
from hookscope.store.folder import changes, require_trusted
from hookscope.store.manifest import NAME, Manifest, joined_settings, read_manifest
from hookscope.store.parts import (
    InShard,
    Part,
    in_shards,
    join_inputs,
    join_offsets,
    own_vectors,
    read_parts,
    rows_of,
    select_rows,
    source_folders,
    token_ids_of,
)
from hookscope.store.shards import SHARD_BYTES, Shard, TensorFile, vector_bytes, widths
from hookscope.store.writer import RunWriter

if TYPE_CHECKING:
    import pandas as pd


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
        sites = f"gradients at {sites}" if holds_gradients(self) else sites
        return f"<Activations: {len(self)} rows, {sites}, {precision(self.manifest)}, {self.manifest['model']['name']}>"

    @property
    def sites(self) -> dict[str, list[int]]:
        """Each site held, with its layers."""
        return {site: list(held["layers"]) for site, held in self.manifest["sites"].items()}

    @property
    def layers(self) -> list[int]:
        """The layers held of the main site."""
        return self.sites[self.main_site]

    @property
    def main_site(self) -> str:
        """`resid`, or the first site where there is no `resid`."""
        return "resid" if "resid" in self.sites else next(iter(self.sites))

    @cached_property
    def rows(self) -> list[Record]:
        """A dict for each row: the input's columns, and hookscope's, which start with "hookscope_"."""
        return rows_of(self._parts)

    @property
    def offsets(self) -> Tensor:
        """Where each row's vectors start, [rows + 1]."""
        return torch.from_numpy(join_offsets(self._parts))

    @cached_property
    def token_ids(self) -> Tensor | None:
        """The token at which each vector stands, [vectors], where rows may have several. None where it is not known."""
        ids = token_ids_of(self._parts) if self.manifest["ragged"] else None
        return None if ids is None else torch.from_numpy(ids)

    def tensor(self, site: str = "resid") -> Tensor:
        """[rows, layers, width], in the stored dtype."""
        check_whole(self)
        return self._gather(site, self.layers_of(site), getattr(torch, self.manifest["dtype"]))

    def numpy(self, site: str = "resid") -> np.ndarray:
        """[rows, layers, width], as float32."""
        check_whole(self)
        return self._gather(site, self.layers_of(site), torch.float32).numpy()

    def layer(self, layer: int, site: str = "resid") -> Tensor:
        """[rows, width], as float32. A negative layer counts from the model's end. Heads are [rows, heads, size]."""
        return self._gather(site, [held_layer(self, layer, site)], torch.float32)[:, 0]

    def unit(self, name: str, site: str = "heads") -> Tensor:
        """One head, [rows, head size], or one neuron, [rows]. "9.6" is number 6 of block 9, and so is at layer 10."""
        layer, index = find_unit(name, self.manifest["model"]["depth"])
        if layer not in self.layers_of(site):
            raise HookscopeError(
                f"The unit {name!r} is in block {layer - 1}, so it is at layer {layer}: layers count one higher than "
                f"blocks. This run has {site!r} at {format_layers(self.layers_of(site))}."
            )
        values = self.layer(layer, site)
        if index >= values.shape[1]:
            raise HookscopeError(f"There is no unit {name!r}: those of a block count from 0 to {values.shape[1] - 1}.")
        return values[:, index].clone()

    def batches(
        self,
        layer: int,
        site: str = "resid",
        size: int = 4096,
        shuffle: bool = True,
        skip_first: int | None = None,
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """One epoch of float32 batches, [size, width], from a run of any size. The last may be smaller.

        Of a run with `tokens="all"`, each row's first token is left out, and so are a plain text's special tokens:
        their states are far larger than all others. `skip_first` leaves out just that many of each row instead, so 0
        keeps all. The same `seed` gives the same order, so give each epoch its own.
        """
        for name, value, least in ("size", size, 1), ("skip_first", skip_first or 0, 0), ("seed", seed, 0):
            if not isinstance(value, int | np.integer) or value < least:
                raise HookscopeError(f"{name} is a whole number from {least} on, not {value!r}.")
        key, rng = (site, held_layer(self, layer, site)), np.random.default_rng(seed) if shuffle else None
        return epoch(self._parts, self.manifest, key, int(size), skip_first, rng)

    def frame(self) -> "pd.DataFrame":
        """The rows, as a pandas DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def select(self, rows: Any = None, /, **columns: Any) -> "Activations":
        """Some rows, still unread: by indices, a mask or a slice, and by columns.

            acts.select(condition="context"), acts.select(mood=["good", "bad"]), acts.select([3, 1])

        A table's cells are text, so 3 also selects "3". Indices give the rows in their order.
        """
        chosen = np.arange(len(self))
        if rows is not None:
            try:
                chosen = np.atleast_1d(chosen[rows if isinstance(rows, slice) else np.asarray(rows)])
            except IndexError as error:
                raise HookscopeError(f"Cannot select {rows!r:.60} of {len(self)} rows: {error}.") from None
        records = self.rows if columns else []
        for given, wanted in columns.items():
            name = column_name(records, given)
            values = list(wanted) if isinstance(wanted, list | tuple | set | np.ndarray) else [wanted]
            texts = {as_text(value.item() if isinstance(value, np.generic) else value) for value in values}
            chosen = chosen[np.array([as_text(records[n].get(name)) in texts for n in chosen], bool)]
            if not len(chosen):
                present = dict.fromkeys(
                    record.get(name) for record in records if not isinstance(record.get(name), list | dict)
                )
                raise HookscopeError(f"No row left has {name}={wanted!r:.60}. The column has {listing(present, 8)}.")
        if chosen.ndim != 1 or not len(chosen):
            raise HookscopeError("That selects no row. Give a flat list of indices, or a mask with a true value.")
        manifest: Any = {
            name: value for name, value in self.manifest.items() if name not in ("input", "grown", "shards")
        }
        selected = Activations(manifest | {"rows": len(chosen)}, select_rows(self._parts, chosen))
        if "rows" in vars(self):
            selected.rows = [self.rows[n] for n in chosen]
        return selected

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a run folder that `hookscope.load` opens."""
        with RunWriter(folder, overwrite=overwrite) as writer:
            if writer.folder.resolve() in source_folders(self._parts) or not self._parts:
                raise HookscopeError(f"Cannot save to {folder}: these activations are read from it, or have no rows.")
            kept: Any = {name: value for name, value in self.manifest.items() if name not in ("shards", "rows")}
            writer.start(kept, self._size())
            first_row = shards = 0
            for part in in_shards(self._parts, self.manifest):
                write_part(writer, shards, first_row, part)
                first_row, shards = first_row + len(part), shards + 1
            writer.finish(shards)

    def to_dataset(self) -> Any:
        """A `datasets.Dataset` with the rows' columns, and a column such as "resid.12" for each site and layer.

        Those are float32, [width] or, with several vectors a row, [vectors, width]. It is held in a temporary file.
        """
        return to_dataset(self._parts, self.manifest, self.rows)

    def _size(self) -> int:
        return vector_bytes(self.manifest) * sum(part.vectors for part in self._parts)

    def layers_of(self, site: str) -> list[int]:
        """The layers held of a site."""
        if site not in self.sites:
            raise HookscopeError(f"The site {site!r} was not captured. Pass site= one of {listing(self.sites)}.")
        return self.sites[site]

    def _gather(self, site: str, layers: list[int], dtype: torch.dtype) -> Tensor:
        shape = sum(part.vectors for part in self._parts), len(layers), self.manifest["sites"][site]["width"]
        result = torch.empty(shape, dtype=dtype, device="cpu")
        for n, layer in enumerate(layers):
            for start, values in read_parts(self._parts, (site, layer)):
                result[start : start + len(values), n] = values
        size = self.manifest["sites"][site].get("head_size")
        return result.unflatten(2, (-1, size)) if size else result


@public
def load(folder: str | Path, *, partial: bool = False) -> Activations:
    """Open a saved run. Only its manifest and its shards' headers are read until more is asked for.

    An unfinished run is refused, unless `partial` asks for its finished rows, up to the first gap.
    """
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    require_trusted(folder)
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
    parts = [InShard(Shard(folder, number), entry, manifest) for number, entry in enumerate(entries)]
    rows = 0
    for part in parts:
        part.check_header(rows)
        rows += len(part)
    stated = {manifest.get("rows"), manifest.get("input", {}).get("rows", rows)}
    if manifest["complete"] and stated != {rows}:
        raise DamagedFile(f"{folder / NAME} is damaged: its shards have {rows:,} rows, which is not all. {RUN_AGAIN}")
    return Activations(manifest, list(map(Part, parts)))


@public
def concat(runs: Iterable[Activations]) -> Activations:
    """The rows of several runs as one, still unread. They have one model, and the same sites, layers and tokens."""
    runs = list(runs) if isinstance(runs, Iterable) else []
    if not runs or not all(isinstance(run, Activations) for run in runs):
        raise HookscopeError("concat takes a list of what extract or load gave, as in concat([first, second]).")
    first = runs[0].manifest
    for n, run in enumerate(runs):
        change = difference(identity_of(first), identity_of(run.manifest))
        change = change or "; ".join(
            f"{name} {how}" for name, how in changes(_contents(runs[0]), _contents(run)).items()
        )
        if change:
            raise HookscopeError(f"Run {n} does not fit run 0: {change}. Extract both in the same way.")
    manifest: Any = {name: value for name, value in first.items() if name not in ("input", "grown", "shards")}
    manifest["special_ids"] = sorted({token for run in runs for token in run.manifest.get("special_ids", ())})
    manifest |= joined_settings([run.manifest | {"rows": len(run)} for run in runs])
    return Activations(manifest | {"rows": sum(map(len, runs))}, [part for run in runs for part in run._parts])


def _contents(acts: Activations) -> dict[str, Any]:
    """What the vectors of a run are."""
    shape = {name: acts.manifest.get(name) for name in ("sites", "tokens", "dtype")}
    return shape | {"gradient_of": acts.manifest.get("options", {}).get("gradient_of")}


def holds_gradients(acts: Activations) -> bool:
    return "gradient_of" in acts.manifest.get("options", {})


def require_run(acts: Any, what: str) -> None:
    if not isinstance(acts, Activations):
        several = isinstance(acts, list | tuple) and all(isinstance(one, Activations) for one in acts)
        remedy = "Join them with hookscope.concat(runs)." if several else "Give what extract or load gave."
        raise HookscopeError(f"{what} takes one run, not a {type(acts).__name__}. {remedy}")


def require_states(acts: Activations, model: Identity, what: str) -> None:
    """Refuse gradients, and the states of any other model."""
    if holds_gradients(acts):
        raise HookscopeError(f"{what} takes states, and this run holds gradients. Give what extract gave.")
    if change := difference(identity_of(acts.manifest), model):
        raise HookscopeError(f"These states are from another model: {change}. Extract them from this one.")


def precision(manifest: Manifest) -> str:
    autocast = manifest.get("autocast")
    return f"{manifest['dtype']} under {autocast} autocast" if autocast else manifest["dtype"]


def held_layer(acts: Activations, layer: int, site: str) -> int:
    number = resolve_layer(layer, acts.manifest["model"]["depth"])
    if number not in acts.layers_of(site):
        held = acts.layers_of(site)
        off_by_one = number + 1 in held and site in (*BRANCHES, *OF_UNITS, ATTENTION)
        hint = f" Layers count one higher than blocks: block {number} is at layer {number + 1}." if off_by_one else ""
        raise HookscopeError(f"Layer {number} of {site!r} was not captured. This run has {format_layers(held)}.{hint}")
    return number


def one_vector_a_row(acts: Activations, what: str) -> None:
    require_run(acts, what)
    if acts.manifest["ragged"]:
        raise HookscopeError(
            f"{what} needs one vector a row, and this run has several. Capture with tokens last or mean."
        )


def check_whole(acts: Activations) -> None:
    """For whoever is about to read most of a run."""
    for part in acts._parts:
        part.storage.check_whole()


def read_vectors(acts: Activations, key: Key, rows: np.ndarray | None = None) -> np.ndarray:
    """A copy of one layer, or of some rows' vectors in it, as float32. All must be finite."""
    parts = acts._parts if rows is None else select_rows(acts._parts, rows)
    result = own_vectors(parts, acts.manifest, [key])[key].float()
    if first_non_finite(key, result, np.arange(len(result)), join_offsets(parts), 0):
        numbers = np.repeat(np.arange(len(acts)) if rows is None else rows, np.diff(join_offsets(parts)))
        raise HookscopeError(str(first_non_finite(key, result, numbers, np.arange(len(acts) + 1), 0)))
    return result.numpy()


def input_hashes(acts: Activations) -> list[str] | None:
    """A hash of each row's input and of the tokens that were read, or None where the run does not know all."""
    return join_inputs([part.inputs() for part in acts._parts])


def last_vectors(acts: Activations, key: Key, rows: np.ndarray | None = None) -> np.ndarray:
    """As `read_vectors`, with only each row's last. About a shard is held at a time."""
    rows = np.arange(len(acts)) if rows is None else rows
    sizes = np.diff(join_offsets(acts._parts))[rows]
    shards = sizes.cumsum() * 4 * acts.manifest["sites"][key[0]]["width"] // SHARD_BYTES
    parts = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(shards)) + 1)
    return np.concatenate([read_vectors(acts, key, rows[own])[sizes[own].cumsum() - 1] for own in parts])


def write_part(writer: RunWriter, number: int, first_row: int, part: Part) -> None:
    about = part.rows(), part.offsets(), part.token_ids(), part.ids_sha256, part.inputs()
    with writer.shard(number, first_row, *about) as file:
        copy_tensors([part], file, writer.manifest)


def join_ids(pieces: Sequence[Any]) -> np.ndarray | None:
    """None unless all are known."""
    return None if any(ids is None for ids in pieces) else np.concatenate([np.empty(0, np.int64), *pieces])


def first_non_finite(key: Key, values: Tensor, slots: np.ndarray, offsets: np.ndarray, first_row: int) -> str | None:
    """A message about the first NaN or infinity in `values`, whose rows are the output's `slots`."""
    if not values.numel() or all(math.isfinite(end) for end in values.aminmax()):
        return None
    slot = slots[int((~values.isfinite().all(1)).nonzero()[0])]
    row = first_row + int(np.searchsorted(offsets, slot, side="right")) - 1
    remedy = "float16 overflows on large activations: use bfloat16 or float32."
    return f"Row {row} is not finite (NaN or infinity) at layer {key[1]} of {key[0]!r}. " + (
        remedy if values.dtype == torch.float16 else "Check the model's weights, its dtype and any edit."
    )


def copy_tensors(parts: Sequence[Part], file: TensorFile, manifest: Manifest) -> None:
    start = 0
    for part in parts:
        part.storage.check_whole()
        for key in widths(manifest):
            file.write(key, start, part.own(part.storage.read(key)))
        start += part.vectors
