"""Work through an input a window at a time, and keep the states in memory or write them to a run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from hookscope.api.spool import Spool, ids_digest
from hookscope.api.windows import Window, tokens_in, windows_of_grown
from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError, redone_if_disproved
from hookscope.core.grouping import in_groups
from hookscope.core.hashing import value_hash
from hookscope.core.layers import Key
from hookscope.core.options import Options
from hookscope.core.positions import Pick, Tokens, slot_offsets
from hookscope.core.progress import Advance, bar
from hookscope.core.records import Record
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION, site_names
from hookscope.data.prompts import Prompt
from hookscope.engine.engine import Engine
from hookscope.engine.gradients import AUTOGRAD, Gradients
from hookscope.engine.job import Readout
from hookscope.engine.proof import BLOCK_WISE, PADDED, Proof
from hookscope.hooks.harness import active_interventions
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers
from hookscope.model import fingerprints
from hookscope.model.calls import input_device
from hookscope.model.comparison import tolerance
from hookscope.model.loading import ModelSource
from hookscope.model.streaming import tokens_at_once
from hookscope.store.activations import Activations
from hookscope.store.distributed import Processes
from hookscope.store.finite import first_non_finite
from hookscope.store.manifest import Manifest, Signature, growth, new_manifest
from hookscope.store.opening import load
from hookscope.store.parts import InMemory, Part
from hookscope.store.pieces import Piece, compute_missing
from hookscope.store.shards import SHARD_BYTES, TensorFile, dtype_name, vector_bytes
from hookscope.store.writer import RunWriter
from hookscope.text.encoding import Encoder


def check_token_choice(options: Options, has_spans: bool) -> None:
    tokens = Tokens.parse(options.tokens)
    if tokens.name == "generated":
        raise HookscopeError("extract does not generate. Use tokens='generated' under hookscope.capture.")
    if ATTENTION not in site_names(options.sites):
        tokens.check_spans(has_spans)
    elif tokens.name != "last" or not has_spans:
        raise HookscopeError(
            "The site 'attention' is the share of the last token's attention that goes to a span. Give spans= "
            "(--span-column), and leave tokens at 'last'."
        )


def run_extraction(
    source: ModelSource,
    prompts: Iterable[Prompt],
    options: Options,
    processes: Processes | None = None,
    writer: RunWriter | None = None,
    today: datetime | None = None,
    **own_options: Any,
) -> Activations | None:
    """Check all that can be checked, load the weights, then work through the windows.

    A caller with more to write into the run passes its own `writer`, and so keeps the folder locked. Its
    `own_options` go into the manifest. `today` is the date for chat templates. None while other parts have work.
    """
    Sites(source.outline, options.sites, options.layers)
    source.team.require_same(lambda: options.out is None, "values of out=")
    with ExitStack() as held:
        if writer is None and options.out is not None:
            processes = (processes or Processes()).with_team(source.team)
            writer = RunWriter(options.out, overwrite=options.overwrite, resume=True, processes=processes)
            held.enter_context(writer)
        with ModelLock.of(source.outline).held():  # while another thread runs the model, it is not as it came
            about = source.exact_about if writer else source.about
        if writer:
            today = today or writer.date({"model": about})
        interventions = active_interventions(source.outline)
        edits = None
        if interventions:  # only a stored run is resumed, and a user's function may hold gigabytes
            edits = value_hash([one.settings for one in interventions]) if writer else "not hashed"
        encoder = Encoder(source, options, interventions, today, takes_images=not options.gradients)
        stored = writer and writer.checked({})
        earlier_rows = stored["input"]["rows"] if stored else 0
        rows = Spool(prompts, encoder, options.progress, source.spec.rope_threshold, earlier_rows)
        held.callback(rows.close)
        described = described_input(options, encoder, rows, own_options)
        if stored and (grown := growth(stored, rows.count, rows.start_sha256)):
            described["grown"] = grown
        source.team.require_same(lambda: rows.sha256, "rows")
        if writer:
            writer.checked(described | {"tokens": encoder.tokens.name})

        def extract() -> Activations | None:
            plan = writer.failed_checks.plan_to_take(options.plan) if writer else options.plan
            with Engine.on(source.stack, plan, options.chunk_tokens) as engine:
                sites = Sites(source.stack, options.sites, options.layers)
                proof = engine.proof(sites)
                runner: Engine | Gradients = (
                    Gradients(engine, sites, options.chunk_tokens) if options.gradients else engine
                )
                described["options"] |= {"blocks": source.stack.names[0], "edits_sha256": edits}
                if writer and source.came_loaded:
                    deepest = source.stack.depth if options.gradients else sites.deepest
                    described["signature"] = signature(engine, deepest, interventions)
                manifest = new_manifest(
                    about,
                    dtype_name(proof.dtype),
                    proof.widths,
                    encoder.tokens.name,
                    encoder.tokens.ragged,
                    sites.head_size,
                    **described,
                    autocast=fingerprints.autocast_dtype(input_device(source.stack)),
                    **fingerprints.identifying(source.stack),
                    special_ids=source.known_special_ids,
                    edits=[one.description for one in interventions],
                    plan=described_plan(runner if isinstance(runner, Gradients) else proof, rows, options),
                )
                at_once = 0 if options.gradients else tokens_at_once(source.stack)
                extraction = _Extraction(runner, sites, interventions, manifest, rows, options, at_once)
                if writer is None:
                    return extraction.in_memory()
                return load(writer.folder) if extraction.on_disk(writer) else None

        return redone_if_disproved(extract)


def signature(engine: Engine, layer: int, interventions: Sequence[Intervention]) -> Signature:
    return {"values": engine.signature(layer, interventions), "tolerance": 10 * tolerance(engine.model.stack)}


def described_input(options: Options, encoder: Encoder, rows: Spool, own_options: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: getattr(options, name) for name in ("chat", "generation_prompt", "max_length", "truncate", "shard_rows")
    }
    settings["continue_message"] = options.continue_message or None
    settings["control_tokens"] = options.control_tokens or None
    settings["template_args"] = options.template_args or None
    settings["date"] = encoder.date_used
    return {
        "options": settings | own_options,
        "input": {
            "rows": rows.count,
            "tokens": rows.tokens,
            "sha256": rows.sha256,
            "as_text": list(rows.as_text) or None,
        },
    }


def described_plan(proof: Proof | Gradients, rows: Spool, options: Options) -> dict[str, str]:
    name, reason = proof.plan, proof.reason
    if name == BLOCK_WISE and rows.with_images:
        name = PADDED if rows.with_images == rows.count else f"{BLOCK_WISE} and {PADDED}"
        reason = f"{rows.with_images:,} of {rows.count:,} rows have images, and ran alone"
    elif name == BLOCK_WISE and rows.long:
        other = AUTOGRAD if options.gradients else PADDED
        name = other if rows.long == rows.count else f"{BLOCK_WISE} and {other}"
        reason = f"{rows.long:,} of {rows.count:,} rows pass the length at which rotary tables change, and ran alone"
    return {"name": name, "reason": reason, "chunk_tokens": str(options.chunk_tokens or "default")}


class _Extraction:
    def __init__(
        self,
        engine: Engine | Gradients,
        sites: Sites,
        interventions: Sequence[Intervention],
        manifest: Manifest,
        rows: Spool,
        options: Options,
        at_once: int,
    ) -> None:
        """Windows of up to `at_once` tokens go to the engine together."""
        self._at_once = at_once
        self._engine, self._sites, self._interventions = engine, sites, interventions
        self._manifest, self._rows, self._options = manifest, rows, options
        self._tokens = Tokens.parse(options.tokens)

    def in_memory(self) -> Activations:
        stored, parts = [], (part for window in self._windows() for part in window)
        with bar(self._options.progress, "Capturing", self._rows.tokens, "tokens") as advance:
            for group in in_groups(parts, lambda part: tokens_in([part]), self._at_once):
                for part, tensors in zip(group, self._buffered(group, advance)):
                    stored.append(InMemory(tensors, *self._about(part)))
        return Activations(self._with_plan_taken(self._manifest), list(map(Part, stored)))

    def on_disk(self, writer: RunWriter) -> bool:
        """Whether the run is complete."""

        def pieces() -> Iterator[Piece]:
            for number, window in enumerate(self._windows()):
                rows = [row for part in window for row in part]
                is_done = partial(writer.has, number, rows[0].number, [row.record for row in rows])
                yield Piece(tokens_in(window), is_done, (number, window))

        def finish(shards: int) -> None:
            writer.manifest = self._with_plan_taken(writer.manifest)
            writer.finish(shards)

        writer.start(self._manifest, vector_bytes(self._manifest) * self._rows.vectors)
        shown = self._options.progress, "Capturing", "tokens"
        shards = compute_missing(writer, pieces, self._rows.tokens, *shown, partial(self._write, writer), self._at_once)
        if shards is not None:
            writer.processes.led(partial(finish, shards))
        return shards is not None

    def _with_plan_taken(self, manifest: Manifest) -> Manifest:
        """Gradients may have changed theirs on the way."""
        if not isinstance(self._engine, Gradients) or self._engine.plan != AUTOGRAD:
            return manifest
        return {**manifest, "plan": manifest["plan"] | {"name": AUTOGRAD, "reason": self._engine.reason}}

    def _windows(self) -> Iterator[Window]:
        grown, size = self._manifest.get("grown", ()), vector_bytes(self._manifest)
        return windows_of_grown(self._rows, grown, self._options.shard_rows, size, self._tokens.pooled)

    def _offsets(self, rows: list[Row]) -> np.ndarray:
        return slot_offsets([row.wanted for row in rows], self._tokens.pooled)

    def _about(self, rows: list[Row]) -> tuple[list[Record], np.ndarray, np.ndarray | None, str, list[str]]:
        """All that is kept of these rows beside their vectors, in the order of `InMemory`'s fields."""
        ids = np.concatenate([row.ids[row.wanted_tokens] for row in rows]) if self._tokens.ragged else None
        inputs = [row.input_hash() for row in rows]
        return [row.record for row in rows], self._offsets(rows), ids, ids_digest(rows), inputs

    def _write(self, writer: RunWriter, windows: list[tuple[int, Window]], advance: Advance) -> None:
        with ExitStack() as shards:
            parts: list[tuple[list[Row], TensorFile, int]] = []  # each with its place in its file
            for number, window in windows:
                rows = [row for part in window for row in part]
                file = shards.enter_context(writer.shard(number, rows[0].number, *self._about(rows)))
                firsts = np.cumsum([0, *(self._offsets(part)[-1] for part in window)]).tolist()
                parts += [(part, file, first) for part, first in zip(window, firsts)]
            # Single vectors are buffered, since they are quicker to write in one piece; and means must be.
            if self._tokens.ragged or (self._at_once and not self._tokens.pooled):
                sinks = [_FileSink(file, first, self._offsets(part), part[0].number) for part, file, first in parts]
                work = [(part, Readout(self._sites, sink)) for (part, *_), sink in zip(parts, sinks)]
                return self._engine.run_all(work, self._interventions, advance)
            most = SHARD_BYTES // vector_bytes(self._manifest) if self._at_once else 0
            for group in in_groups(parts, lambda one: len(one[0]), most):
                for (_, file, first), tensors in zip(group, self._buffered([one[0] for one in group], advance)):
                    for key, values in tensors.items():
                        file.write(key, first, values)

    def _buffered(self, parts: list[list[Row]], advance: Advance) -> Iterator[dict[Key, Tensor]]:
        sinks = [Buffers(int(self._offsets(rows)[-1])) for rows in parts]
        work = [(rows, Readout(self._sites, sink, self._tokens.pooled)) for rows, sink in zip(parts, sinks)]
        self._engine.run_all(work, self._interventions, advance)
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
