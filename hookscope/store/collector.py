"""Gather rows that arrive a few at a time into buffers, and full buffers into shards."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.records import Record, check_columns
from hookscope.store.activations import Activations
from hookscope.store.copying import join_ids, write_part
from hookscope.store.files import write_bytes
from hookscope.store.generation_buffer import Vectors
from hookscope.store.manifest import Manifest
from hookscope.store.parts import InMemory, InShard, Part, Storage, join_notes
from hookscope.store.shards import INPUTS, SHARD_BYTES, SHARD_ROWS, Notes, Shard, encode_rows, vector_bytes
from hookscope.store.writer import RunWriter


class Collector:
    def __init__(self, expected_rows: int | None, writer: RunWriter | None) -> None:
        self.manifest: Manifest  # set before the first rows are added
        self._expected_rows, self._writer = expected_rows, writer
        self._parts: list[Storage] = []
        self._buffer: dict[Key, Tensor] = {}
        self._records: list[Record] = []
        self._starts = [0]
        self._token_ids: list[np.ndarray | None] = []
        self._notes: list[Notes] = []
        self._ids = hashlib.sha256()
        self._bounds = [0]  # of the calls that have no columns yet
        self._closed = False
        self.digest = b""  # of the tokens of all rows so far

    def __len__(self) -> int:
        return self._bounds[-1]

    def add(self, vectors: Vectors, records: list[Record], digest: bytes, inputs: list[str] | None) -> None:
        tensors, offsets, needed = vectors.tensors, vectors.offsets, int(vectors.offsets[-1])
        if not self._buffer or self._starts[-1] + needed > len(next(iter(self._buffer.values()))):
            self._flush()
            room = min(SHARD_ROWS * needed // len(records), SHARD_BYTES // vector_bytes(self.manifest))
            if self._expected_rows and self._expected_rows > len(self) and not self._writer:
                room = (self._expected_rows - len(self)) * needed // len(records)
            dtype = getattr(torch, self.manifest["dtype"])
            with torch.inference_mode(False):  # later calls may come from outside inference mode
                self._buffer = {
                    key: torch.empty(max(room, needed), values.shape[1], dtype=dtype, device="cpu")
                    for key, values in tensors.items()
                }
        used = self._starts[-1]
        for key, values in tensors.items():
            self._buffer[key][used : used + needed] = values
        self._starts += (used + offsets[1:]).tolist()
        self._records += records
        self._token_ids.append(vectors.ids)
        self._notes.append({INPUTS: inputs} if inputs else {})
        self._ids.update(digest)
        self.digest = hashlib.sha256(self.digest + digest).digest()
        self._bounds.append(len(self) + len(records))

    def annotate(self, records: list[Record]) -> None:
        first = len(self) - len(records)
        if self._closed and self._writer:
            raise HookscopeError("The run is written already. Call annotate inside the with block.")
        if first not in self._bounds:
            calls = np.diff(self._bounds[-6:]).tolist()
            raise HookscopeError(
                f"annotate got {len(records)} records, but the latest calls without columns made {calls} rows. "
                "Give one dict for each row, after the call."
            )
        for n, record in enumerate(records):
            check_columns(record, f"Row {first + n}")
        end = len(self)
        for part in reversed([*self._parts, self._open()]):
            if end <= first:
                break
            rows, end = part.rows(), end - len(part)
            for n in range(max(0, first - end), len(rows)):
                rows[n] = {**records[end + n - first], **rows[n]}
            if isinstance(part, InShard):
                write_bytes(part.shard.rows_path, encode_rows(rows))
                part.entry = part.shard.describe()
        self._bounds = [len(self)]

    def activations(self, *under_way: InMemory) -> Activations:
        latest = self._open()
        latest.records = list(latest.records)  # later calls must not change what was handed out
        return Activations(self.manifest, [Part(part) for part in (*self._parts, latest, *under_way) if len(part)])

    def finish(self) -> None:
        """Mark the run on disk as whole."""
        if self._writer:
            self._flush()
            self._writer.finish(len(self._parts))
            self.manifest = self._writer.manifest

    def close(self) -> None:
        self._flush()
        self._closed = True

    def _open(self) -> InMemory:
        tensors = {key: values[: self._starts[-1]] for key, values in self._buffer.items()}
        ids, notes = join_ids(self._token_ids), join_notes(self._notes)
        return InMemory(tensors, self._records, np.array(self._starts), ids, self._ids.hexdigest(), notes)

    def _flush(self) -> None:
        part = self._open()
        if len(part) and self._writer:
            if not self._parts:
                self._writer.start(self.manifest)
            shard = Shard(self._writer.folder.resolve(), len(self._parts))
            write_part(self._writer, shard.number, len(self) - len(part), Part(part))
            self._parts.append(InShard(shard, shard.describe(), self.manifest))
        elif len(part):
            self._parts.append(part)
        self._buffer, self._records, self._starts, self._ids = {}, [], [0], hashlib.sha256()
        self._token_ids, self._notes = [], []
