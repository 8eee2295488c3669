"""Compute the states of one window after another, and keep them in memory or write them to shards."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch import Tensor

from hookscope.api.opened import OpenModel
from hookscope.api.spool import Spool, ids_digest
from hookscope.api.windows import Window, tokens_in, windows_of_grown
from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.grouping import in_groups
from hookscope.core.layers import Key
from hookscope.core.positions import Pick, Tokens
from hookscope.core.progress import Advance, bar
from hookscope.core.records import Record
from hookscope.core.rows import Row, vector_offsets
from hookscope.engine.engine import Engine
from hookscope.engine.gradients import AUTOGRAD, Gradients
from hookscope.engine.job import Readout
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers
from hookscope.store.activations import Activations
from hookscope.store.finite import first_non_finite
from hookscope.store.manifest import Manifest
from hookscope.store.parts import InMemory, Part
from hookscope.store.pieces import Piece, compute_missing
from hookscope.store.places import counted_from_end, noted_places
from hookscope.store.shards import INPUTS, PLACES, SHARD_BYTES, Notes, TensorFile, vector_bytes
from hookscope.store.writer import RunWriter


class WindowStates:
    """Computes all rows of a spool. `runner` is the engine, or what gives gradients in the place of states."""

    def __init__(
        self, opened: OpenModel, runner: Engine | Gradients, sites: Sites, manifest: Manifest, rows: Spool
    ) -> None:
        self._runner, self._sites, self._edits = runner, sites, opened.edits
        self._manifest, self._rows, self._options = manifest, rows, opened.options
        self._tokens = Tokens.parse(opened.options.tokens)
        self._at_once = 0 if isinstance(runner, Gradients) else opened.tokens_at_once

    def in_memory(self) -> Activations:
        stored, parts = [], (part for window in self._windows() for part in window)
        with bar(self._options.progress, "Capturing", self._rows.tokens, "tokens") as advance:
            for group in in_groups(parts, lambda part: tokens_in([part]), self._at_once):
                for part, tensors in zip(group, self._buffered(group, advance)):
                    stored.append(InMemory(tensors, *self._about(part)))
        return Activations(self._with_plan_taken(self._manifest), list(map(Part, stored)))

    def on_disk(self, writer: RunWriter) -> bool:
        """Write the shards that the run lacks, and tell whether it is now complete."""

        def pieces() -> Iterator[Piece]:
            for number, window in enumerate(self._windows()):
                rows = [row for part in window for row in part]
                is_done = partial(writer.has, number, rows[0].number, [row.record for row in rows])
                yield Piece(tokens_in(window), is_done, (number, window))

        def finish(shards: int) -> None:
            writer.manifest = self._with_plan_taken(writer.manifest)
            writer.finish(shards)

        writer.start(self._manifest, vector_bytes(self._manifest) * self._rows.vectors)
        write, progress = partial(self._write, writer), self._options.progress
        shards = compute_missing(
            writer, pieces, self._rows.tokens, progress, "Capturing", "tokens", write, self._at_once
        )
        if shards is not None:
            writer.processes.led(partial(finish, shards))
        return shards is not None

    def _with_plan_taken(self, manifest: Manifest) -> Manifest:
        """Correct the manifest where gradients have changed to plain autograd on the way."""
        if not isinstance(self._runner, Gradients) or self._runner.plan != AUTOGRAD:
            return manifest
        return {**manifest, "plan": manifest["plan"] | {"name": AUTOGRAD, "reason": self._runner.reason}}

    def _windows(self) -> Iterator[Window]:
        grown, size = self._manifest.get("grown", ()), vector_bytes(self._manifest)
        return windows_of_grown(self._rows, grown, self._options.shard_rows, size, self._tokens.pooled)

    def _offsets(self, rows: list[Row]) -> np.ndarray:
        return vector_offsets(rows, self._tokens.pooled)

    def _about(self, rows: list[Row]) -> tuple[list[Record], np.ndarray, np.ndarray | None, str, Notes]:
        """All that is kept of these rows beside their vectors, in the order of `InMemory`'s fields."""
        ids = np.concatenate([row.ids[row.wanted_tokens] for row in rows]) if self._tokens.token_by_token else None
        notes = {INPUTS: [row.input_hash() + row.whole for row in rows]}
        if not counted_from_end(self._tokens):
            notes[PLACES] = [noted_places(row, self._tokens) for row in rows]
        return [row.record for row in rows], self._offsets(rows), ids, ids_digest(rows), notes

    def _write(self, writer: RunWriter, windows: list[tuple[int, Window]], advance: Advance) -> None:
        with ExitStack() as shards:
            parts: list[tuple[list[Row], TensorFile, int]] = []  # each with its place in its file
            for number, window in windows:
                rows = [row for part in window for row in part]
                file = shards.enter_context(writer.shard(number, rows[0].number, *self._about(rows)))
                firsts = np.cumsum([0, *(self._offsets(part)[-1] for part in window)]).tolist()
                parts += [(part, file, first) for part, first in zip(window, firsts)]
            # Single vectors are buffered, since they are quicker to write in one piece; and means must be.
            if not self._tokens.pooled and (self._tokens.ragged or self._at_once):
                sinks = [_FileSink(file, first, self._offsets(part), part[0].number) for part, file, first in parts]
                work = [(part, Readout(self._sites, sink)) for (part, *_), sink in zip(parts, sinks)]
                return self._runner.run_all(work, self._edits, advance)
            most = SHARD_BYTES // vector_bytes(self._manifest) if self._at_once else 0
            for group in in_groups(parts, lambda placed: len(placed[0]), most):
                for (_, file, first), tensors in zip(group, self._buffered([part for part, *_ in group], advance)):
                    for key, values in tensors.items():
                        file.write(key, first, values)

    def _buffered(self, parts: list[list[Row]], advance: Advance) -> Iterator[dict[Key, Tensor]]:
        sinks = [Buffers(int(self._offsets(rows)[-1])) for rows in parts]
        work = [(rows, Readout(self._sites, sink, self._tokens.pooled)) for rows, sink in zip(parts, sinks)]
        self._runner.run_all(work, self._edits, advance)
        for rows, sink in zip(parts, sinks):
            tensors, offsets = sink.drain(), self._offsets(rows)
            for key, values in tensors.items():
                if message := first_non_finite(key, values, np.arange(offsets[-1]), offsets, rows[0].number):
                    raise HookscopeError(message)
            yield tensors


class _FileSink:
    """Writes vectors straight to their place in a shard, so that even one row may be larger than memory."""

    def __init__(self, file: TensorFile, first: int, offsets: np.ndarray, first_row: int) -> None:
        self._file, self._first, self._offsets, self._first_row = file, first, offsets, first_row

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        order, index = np.argsort(pick.slots), pick.index
        if not flat.is_cpu:  # only the wanted tokens leave the device, and each of them once
            tokens, index = np.unique(index, return_inverse=True)
            flat = flat[uploaded(tokens, flat.device)].cpu()
        for run in np.split(order, np.flatnonzero(np.diff(pick.slots[order]) != 1) + 1):
            values, slots = flat[index[run]], pick.slots[run]
            if message := first_non_finite(key, values, slots, self._offsets, self._first_row):
                raise HookscopeError(message)
            self._file.write(key, self._first + int(slots[0]), values)

    def clear(self) -> None:
        """What was written will be written over."""
