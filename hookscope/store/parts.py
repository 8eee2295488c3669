"""A `Part` is some rows of activations. They lie in memory, or in a shard that is checked as it is read."""

import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.core.records import Record
from hookscope.store.files import RUN_AGAIN, DamagedFile, reading
from hookscope.store.manifest import Manifest, ShardEntry
from hookscope.store.shards import (
    NOTES,
    SHARD_BYTES,
    SHARD_ROWS,
    Header,
    Notes,
    Shard,
    next_sum,
    tensor_name,
    tensor_sum,
    vector_bytes,
    widths,
)

PerVector = TypeVar("PerVector", Tensor, np.ndarray)
Moves = list[list[int]]  # each has its first vector, its length and its place in a buffer of bytes, [vectors, bytes]


@dataclass
class InMemory:
    tensors: dict[Key, Tensor]
    records: list[Record]
    offsets: np.ndarray  # [rows + 1]
    ids: np.ndarray | None  # [vectors]
    ids_sha256: str = ""
    notes: Notes = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def vectors(self) -> int:
        return int(self.offsets[-1])

    def read(self, key: Key) -> Tensor:
        return self.tensors[key]

    def rows(self) -> list[Record]:
        return self.records

    def token_ids(self) -> np.ndarray | None:
        return self.ids

    def check_whole(self) -> None:
        pass

    def check(self, key: Key) -> None:
        pass

    def copy_to(self, buffer: np.ndarray, key: Key, pieces: Moves) -> None:
        held = self.tensors[key].contiguous().view(torch.uint8).numpy()
        for first, count, place in pieces:
            buffer[place : place + count] = held[first : first + count]


@dataclass
class InShard:
    shard: Shard
    entry: ShardEntry
    manifest: Manifest
    _whole: bool = False
    _checked: set[Key] = field(default_factory=set)

    def __len__(self) -> int:
        return self.entry["rows"]

    @property
    def vectors(self) -> int:
        return self.entry["vectors"]

    @property
    def ids_sha256(self) -> str:
        return self.entry["ids_sha256"]

    @property
    def notes(self) -> Notes:
        return self._header.notes

    def check_header(self, first_row: int) -> None:
        """All that can be known without reading the tensors."""
        with reading(self.shard.path) as path:
            size = path.stat().st_size
        if vector_bytes(self.manifest) * self.vectors > size or len(self) > self.vectors or size < self._header.size:
            raise DamagedFile(f"{self.shard.path} is cut short. {RUN_AGAIN}")
        found = self._header.first_row, self._header.rows, self._header.vectors, self._header.sha256
        if found != (first_row, len(self), self.vectors, self.entry["sha256"]):
            raise DamagedFile(f"{self.shard.path} is not the shard that belongs in this place of the run. {RUN_AGAIN}")

    def check_whole(self) -> None:
        """Before all is read. A shard with a sum for each tensor is checked in the reading."""
        if not self._whole and not self._header.tensor_sums:
            self.shard.header(verify=True)
        self._whole = True

    def check(self, key: Key) -> None:
        """Before a tensor is read in pieces, which have no sums of their own."""
        name, width = tensor_name(key), self.manifest["sites"][key[0]]["width"]
        if key in self._checked:
            return
        self.check_whole()
        with self._opened() as file:
            start, stop = self._header.extents[name]
            if stop - start != self.vectors * width * getattr(torch, self.manifest["dtype"]).itemsize:
                raise ValueError(f"{name} has another size than the manifest says")
            file.seek(start)
            if name in self._header.tensor_sums and next_sum(file, stop - start) != self._header.tensor_sums[name]:
                raise ValueError(f"{name} does not match its checksum")
        self._checked.add(key)

    def copy_to(self, buffer: np.ndarray, key: Key, pieces: Moves) -> None:
        start, size, target = self._header.extents[tensor_name(key)][0], buffer.shape[1], buffer.data.cast("B")
        with self._opened() as file:
            for first, count, place in pieces:
                file.seek(start + first * size)
                if file.readinto(target[place * size : (place + count) * size]) != count * size:
                    raise ValueError("it is cut short")

    def read(self, key: Key) -> Tensor:
        return self._read(tensor_name(key), self.vectors, self.manifest["sites"][key[0]]["width"])

    def rows(self) -> list[Record]:
        rows = self.shard.rows()
        if len(rows) != len(self):
            raise DamagedFile(f"{self.shard.rows_path} has {len(rows)} rows, not {len(self)}. {RUN_AGAIN}")
        if self.shard.rows_checksum() != self.entry["rows_sha256"]:
            raise DamagedFile(f"{self.shard.rows_path} was altered or replaced. {RUN_AGAIN}")
        return rows

    @cached_property
    def offsets(self) -> np.ndarray:
        return self._read("offsets", len(self) + 1).numpy() if self.manifest["ragged"] else np.arange(len(self) + 1)

    def token_ids(self) -> np.ndarray | None:
        """Shards from before 0.3.0 may have none."""
        return self._read("token_ids", self.vectors).numpy() if "token_ids" in self._header.extents else None

    @cached_property
    def _header(self) -> Header:
        return self.shard.header()

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        """Open the shard, which must still be the one whose header was read."""
        with reading(self.shard.path) as path, path.open("rb", buffering=0) as file:
            if self._header.sha256.encode() not in file.read(min(start for start, _ in self._header.extents.values())):
                raise DamagedFile(f"{path} has been replaced since this run was opened. Open it again with load.")
            yield file

    def _read(self, name: str, *shape: int) -> Tensor:
        with self._opened():
            tensor = self.shard.read(name)
        if tensor.shape != shape:
            raise DamagedFile(f"{self.shard.path} is not this run's: {name} is {list(tensor.shape)}. {RUN_AGAIN}")
        if name in self._header.tensor_sums and tensor_sum(tensor) != self._header.tensor_sums[name]:
            raise DamagedFile(f"{self.shard.path} is damaged: {name} does not match its checksum. {RUN_AGAIN}")
        return tensor


Storage = InMemory | InShard


@dataclass
class Part:
    """The `chosen` rows of a storage, or all. It is read only when they are."""

    storage: Storage
    chosen: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.storage if self.chosen is None else self.chosen)

    @property
    def vectors(self) -> int:
        return self.storage.vectors if self.chosen is None else len(self.vector_numbers)

    @property
    def ids_sha256(self) -> str:
        return self.storage.ids_sha256 if self.chosen is None else ""

    @cached_property
    def vector_numbers(self) -> np.ndarray:
        """Where its vectors are in the storage."""
        if self.chosen is None:
            return np.arange(self.storage.vectors)
        starts, offsets = self.storage.offsets[self.chosen], self.offsets()
        return np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])

    def own(self, values: PerVector) -> PerVector:
        """Its share of something that the storage has for each vector."""
        return values if self.chosen is None else values[self.vector_numbers]

    def rows(self) -> list[Record]:
        rows = self.storage.rows()
        return rows if self.chosen is None else [rows[n] for n in self.chosen]

    def offsets(self) -> np.ndarray:
        offsets = self.storage.offsets
        return (
            offsets if self.chosen is None else np.append(0, (offsets[self.chosen + 1] - offsets[self.chosen]).cumsum())
        )

    def token_ids(self) -> np.ndarray | None:
        ids = self.storage.token_ids()
        return None if ids is None else self.own(ids)

    def notes(self) -> Notes:
        if self.chosen is None:
            return self.storage.notes
        return {name: [words[n] for n in self.chosen] for name, words in self.storage.notes.items()}


def select_rows(parts: Sequence[Part], rows: np.ndarray) -> list[Part]:
    """The rows in the order given: a part for each stretch of them that lies in one of `parts`."""
    starts = np.cumsum([0, *map(len, parts)])
    homes, selected = np.searchsorted(starts, rows, side="right") - 1, []
    for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(homes)) + 1):
        part, places = parts[homes[own[0]]], rows[own] - starts[homes[own[0]]]
        selected.append(Part(part.storage, places if part.chosen is None else part.chosen[places]))
    return selected


def by_storage(parts: Sequence[Part]) -> list[tuple[Storage, list[int]]]:
    """Each storage once, with the numbers of its parts."""
    found: dict[int, tuple[Storage, list[int]]] = {}
    for n, part in enumerate(parts):
        found.setdefault(id(part.storage), (part.storage, []))[1].append(n)
    return list(found.values())


def read_parts(parts: Sequence[Part], key: Key) -> Iterator[tuple[int, Tensor]]:
    """Each part's tensor, with the place of its first vector. A shard that many parts select from is read once."""
    starts = np.cumsum([0] + [part.vectors for part in parts]).tolist()
    for storage, numbers in by_storage(parts):
        tensor = storage.read(key)
        yield from ((starts[n], parts[n].own(tensor)) for n in numbers)


def source_folders(parts: Sequence[Part]) -> set[Path]:
    return {part.storage.shard.folder for part in parts if isinstance(part.storage, InShard)}


def rows_of(parts: Sequence[Part]) -> list[Record]:
    """A shard that many parts select from is read once."""
    found: list[list[Record]] = [[] for _ in parts]
    for storage, numbers in by_storage(parts):
        rows = storage.rows()
        for n in numbers:
            found[n] = rows if (chosen := parts[n].chosen) is None else [rows[place] for place in chosen]
    return [row for own in found for row in own]


def in_shards(parts: Sequence[Part], manifest: Manifest) -> Iterator[Part]:
    """Whole parts as they are. Selected rows are gathered, as many at a time as a shard usually has."""
    selections = [part for part in parts if part.chosen is not None]
    records, group, size = iter(rows_of(selections)), list[Part](), np.zeros(2)
    for part in parts:
        own = np.array([len(part) / SHARD_ROWS, part.vectors * vector_bytes(manifest) / SHARD_BYTES])
        if group and (part.chosen is None or (size + own).max() > 1):
            yield _gathered(group, records, manifest)
            group, size = [], np.zeros(2)
        if part.chosen is None:
            yield part
        else:
            group, size = [*group, part], size + own
    if group:
        yield _gathered(group, records, manifest)


def _gathered(parts: list[Part], records: Iterator[Record], manifest: Manifest) -> Part:
    ids = token_ids_of(parts) if manifest["ragged"] else None
    tensors = own_vectors(parts, manifest, list(widths(manifest)))
    rows = list(itertools.islice(records, sum(map(len, parts))))
    return Part(InMemory(tensors, rows, join_offsets(parts), ids, notes=join_notes([one.notes() for one in parts])))


def own_vectors(parts: Sequence[Part], manifest: Manifest, keys: Sequence[Key]) -> dict[Key, Tensor]:
    """The parts' vectors one after another, in the stored dtype. No others are read."""
    starts, dtype = np.cumsum([0] + [part.vectors for part in parts]), getattr(torch, manifest["dtype"])
    buffers = {key: np.empty((starts[-1], widths(manifest)[key] * dtype.itemsize), np.uint8) for key in keys}
    for storage, numbers in by_storage(parts):
        vectors = np.concatenate([parts[n].vector_numbers for n in numbers])
        places = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in numbers])
        firsts = np.flatnonzero(np.append(True, (np.diff(vectors) != 1) | (np.diff(places) != 1)))
        pieces = np.column_stack([vectors[firsts], np.diff(firsts, append=len(vectors)), places[firsts]]).tolist()
        for key, buffer in buffers.items():
            storage.check(key)
            storage.copy_to(buffer, key, pieces)
    return {key: torch.from_numpy(buffer).view(dtype) for key, buffer in buffers.items()}


def token_ids_of(parts: Sequence[Part]) -> np.ndarray | None:
    """Of each vector; None unless all are known. A shard that many parts select from is read once."""
    found: list[np.ndarray] = [np.empty(0, np.int64)] * (len(parts) + 1)
    for storage, numbers in by_storage(parts):
        if (ids := storage.token_ids()) is None:
            return None
        for n in numbers:
            found[n] = parts[n].own(ids)
    return np.concatenate(found)


def join_offsets(parts: Sequence[Part]) -> np.ndarray:
    return np.concatenate([[0], *(np.diff(part.offsets()) for part in parts)]).astype(np.int64).cumsum()


def join_notes(pieces: Sequence[Notes]) -> Notes:
    """Join the notes of several lists of rows. Only those stay that all of them have."""
    names = [name for name in NOTES if all(name in notes for notes in pieces)]
    return {name: [word for notes in pieces for word in notes[name]] for name in names}
