"""Activations, in memory or read lazily from a run folder."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.layers import format_layers, resolve_layer
from hookscope.core.records import Record
from hookscope.core.sites import ATTENTION, BRANCHES, OF_UNITS, find_unit
from hookscope.store.batches import epoch
from hookscope.store.columns import as_text, column_name
from hookscope.store.copying import write_part
from hookscope.store.dataset import to_dataset
from hookscope.store.manifest import Manifest, without_input
from hookscope.store.parts import (
    Part,
    in_shards,
    join_offsets,
    read_parts,
    rows_of,
    select_rows,
    source_folders,
    token_ids_of,
)
from hookscope.store.places import vector_places
from hookscope.store.shards import vector_bytes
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

    def vectors(self) -> "pd.DataFrame":
        """A line for each vector: its `row`, and as far as the run knows them its `position`, `message` and `token_id`.

        All count from 0. A mean has no position, and a token of the chat template's frame has no message.
        """
        import pandas as pd

        lines = pd.DataFrame(vector_places(self._parts, self.manifest))
        if "message" in lines:
            lines["message"] = lines["message"].astype("Int64").mask(lines["message"] < 0)
        return lines if self.token_ids is None else lines.assign(token_id=self.token_ids.numpy())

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
        manifest = without_input(self.manifest)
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


def holds_gradients(acts: Activations) -> bool:
    return "gradient_of" in acts.manifest.get("options", {})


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


def check_whole(acts: Activations) -> None:
    """Verify every shard of a run, for a caller that is about to read most of it."""
    for part in acts._parts:
        part.storage.check_whole()
