"""`extract`: run the model over prompts as cheaply as it can be done, a window at a time."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookscope.engine.job import Job
from hookscope.engine.loading import Source
from hookscope.engine.options import Options
from hookscope.engine.prompts import Prompt, Row, Rows, ids_digest
from hookscope.engine.runner import Runner
from hookscope.engine.team import Team
from hookscope.engine.tree import windows
from hookscope.errors import HookscopeError
from hookscope.hooks.edits import Edit
from hookscope.hooks.recorder import Buffers, Recorder, Sites
from hookscope.hooks.stream import Stream
from hookscope.hooks.tokens import Pick, Tokens, slot_offsets
from hookscope.layers import Key, Layers
from hookscope.progress import Advance, bar
from hookscope.store.activations import Activations, Held, first_non_finite, load
from hookscope.store.manifest import Manifest, new_manifest
from hookscope.store.shards import Record, TensorFile, dtype_name, vector_bytes
from hookscope.store.writer import RunWriter


def extract(
    model: nn.Module | str | Path,
    prompts: Iterable[Any],
    *,
    tokenizer: Any = None,
    layers: Layers = None,
    chat: bool = False,
    out: str | Path | None = None,
    sites: Sites = ("resid",),
    tokens: str | int = "last",
    spans: Iterable[str | tuple[int, int]] | None = None,
    records: Iterable[Record] | None = None,
    **options: Any,
) -> Activations:
    """Each prompt's hidden states, equal to those of that prompt run alone.

        acts = hookscope.extract("HuggingFaceTB/SmolLM2-135M-Instruct", ["Paris is in", "Rome is in"])
        acts.tensor()  # [rows, layers, hidden]

    `model` is a loaded model, a hub name or a folder. A prompt is text, a list of chat messages or a list of
    token ids. `spans` and `records` have an entry for each prompt. With `out`, the run is written as it goes,
    and the same call resumes it.

    `options` are the other flags of `hookscope capture`: generation_prompt, max_length, truncate, blocks, dtype,
    device, revision, trust_remote_code, stream_weights, plan, chunk_tokens, shard_rows, overwrite; and progress.
    """
    settings = Options(layers=layers, chat=chat, out=out, sites=sites, tokens=tokens, **options)
    Tokens.parse(tokens).check_spans(spans is not None)
    return run_extraction(Source(model, tokenizer, settings), _zipped(prompts, spans, records), settings)


def _zipped(prompts: Iterable[Any], spans: Iterable[Any] | None, records: Iterable[Record] | None) -> Iterator[Prompt]:
    given = {"prompts": [prompts] if isinstance(prompts, str) else prompts, "spans": spans, "records": records}
    columns, missing = {name: values for name, values in given.items() if values is not None}, object()
    for number, entries in enumerate(itertools.zip_longest(*columns.values(), fillvalue=missing)):
        row = dict(zip(columns, entries))
        for name in (name for name in row if row[name] is missing):
            raise HookscopeError(f"{name} ends after {number} rows. Give one entry for each prompt.")
        value = row["prompts"]
        default: Record = {"prompt": value} if isinstance(value, str) else {}
        if isinstance(value, list) and value and isinstance(value[0], dict):
            default = {"messages": value}
        yield Prompt(value, f"Row {number}", row.get("records", default), row.get("spans"))


def run_extraction(
    source: Source,
    prompts: Iterable[Prompt],
    options: Options,
    team: Team | None = None,
    writer: RunWriter | None = None,
) -> Activations:
    """Check all that can be checked, load the weights, then work through the windows.

    A caller with more to write into the run passes its own `writer`, and so keeps the folder locked.
    """
    team, tokens = team or Team(), Tokens.parse(options.tokens)
    if tokens.name == "generated":
        raise HookscopeError("extract does not generate. Use tokens='generated' under hookscope.capture.")
    Recorder(source.outline, options.sites, options.layers)
    with ExitStack() as held:
        if writer is None and options.out is not None:
            writer = held.enter_context(RunWriter(options.out, overwrite=options.overwrite, resume=True))
        if writer and not team.rank:
            writer.check({"model": source.about})
        rows = held.enter_context(closing(Rows(prompts, source, options)))
        names = ("chat", "generation_prompt", "max_length", "truncate", "shard_rows")
        identity = {
            "options": {name: getattr(options, name) for name in names},
            "tokens": tokens.name,
            "input": {"rows": rows.count, "tokens": rows.tokens, "sha256": rows.sha256},
        }
        if writer and not team.rank:
            writer.check(identity)

        stream = held.enter_context(Stream.of(source.stack))
        runner = held.enter_context(Runner.on(source.stack, options))
        edits, proof = list(stream.edits), runner.proof
        for edit in edits:
            edit.check_rows(rows.count)
        manifest = new_manifest(
            source.about,
            dtype_name(proof.dtype),
            proof.widths,
            tokens.name,
            tokens.ragged,
            input=identity["input"],
            options={**identity["options"], "blocks": source.stack.names[0], "edits_sha256": _digest(edits)},  # type: ignore[dict-item]
            plan={"name": proof.name, "reason": proof.reason, "chunk_tokens": str(options.chunk_tokens or "default")},
        )
        work = _Work(runner, manifest, rows, tokens, edits, options)
        if writer is None:
            return work.in_memory()
        work.on_disk(writer, team)
        return load(writer.folder)


class _Work:
    def __init__(
        self, runner: Runner, manifest: Manifest, rows: Rows, tokens: Tokens, edits: list[Edit], options: Options
    ) -> None:
        self._runner, self._manifest, self._rows, self._tokens = runner, manifest, rows, tokens
        self._edits, self._options = edits, options

    def in_memory(self) -> Activations:
        parts = []
        with bar(self._options.progress, "Capturing", self._rows.tokens, "tokens") as advance:
            for part in (part for window in self._windows() for part in window):
                records = [row.record for row in part]
                parts.append(Held(self._buffered(part, advance), records, self._offsets(part), ids_digest(part)))
        return Activations(self._manifest, parts)

    def on_disk(self, writer: RunWriter, team: Team) -> None:
        if not team.rank:
            writer.start(self._manifest, vector_bytes(self._manifest) * self._rows.vectors)
        team.wait()
        if team.rank:
            writer.join(self._manifest, team.rank)
        todo: dict[int, int] = {}  # this process's unfinished windows, with their tokens
        for number, window in enumerate(self._windows()):
            rows = [row for part in window for row in part]
            if number % team.size == team.rank and not writer.has(number, rows[0].number, [row.record for row in rows]):
                todo[number] = sum(len(row.ids) for row in rows)
        shown, total = self._options.progress and not team.rank, self._rows.tokens
        with bar(shown, "Capturing", total, "tokens", max(0, total - team.size * sum(todo.values()))) as advance:
            for number, window in enumerate(self._windows()):
                if number in todo:
                    self._write(writer, number, window, lambda tokens: advance(tokens * team.size))
        team.wait()
        if not team.rank:
            writer.finish(number + 1)
        team.wait()

    def _windows(self) -> Iterator[list[list[Row]]]:
        return windows(self._rows, self._options.shard_rows, vector_bytes(self._manifest), self._tokens.pooled)

    def _offsets(self, rows: list[Row]) -> np.ndarray:
        return slot_offsets([row.wanted for row in rows], self._tokens.pooled)

    def _write(self, writer: RunWriter, number: int, window: list[list[Row]], advance: Advance) -> None:
        rows, first = [row for part in window for row in part], 0
        records = [row.record for row in rows]
        with writer.shard(number, rows[0].number, records, self._offsets(rows), ids_digest(rows)) as file:
            for part in window:
                offsets = self._offsets(part)
                if self._tokens.ragged:
                    sink = _FileSink(file, first, offsets, part[0].number)
                    self._runner.run(lambda: Job(part, offsets[:-1], False, sink, self._edits, advance))  # noqa: B023
                else:
                    for key, values in self._buffered(part, advance).items():
                        file.write(key, first, values)
                first += int(offsets[-1])

    def _buffered(self, rows: list[Row], advance: Advance) -> dict[Key, Tensor]:
        offsets, pooled = self._offsets(rows), self._tokens.pooled
        job = self._runner.run(lambda: Job(rows, offsets[:-1], pooled, Buffers(int(offsets[-1])), self._edits, advance))
        assert isinstance(job.sink, Buffers)
        tensors = job.sink.drain()
        for key in self._runner.proof.widths:
            if message := first_non_finite(key, tensors[key], np.arange(offsets[-1]), offsets, rows[0].number):
                raise HookscopeError(message)
        return tensors


class _FileSink:
    """Writes vectors straight to their place in a shard, so that even one row may be larger than memory."""

    def __init__(self, file: TensorFile, first: int, offsets: np.ndarray, first_row: int) -> None:
        self._file, self._first, self._offsets, self._first_row = file, first, offsets, first_row

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        order, flat = np.argsort(pick.slots), flat.cpu()
        for run in np.split(order, np.flatnonzero(np.diff(pick.slots[order]) != 1) + 1):
            values, slots = flat[pick.index[run]], pick.slots[run]
            if message := first_non_finite(key, values, slots, self._offsets, self._first_row):
                raise HookscopeError(message)
            self._file.write(key, self._first + int(slots[0]), values)


def _digest(edits: list[Edit]) -> str | None:
    digest = hashlib.sha256()
    for edit in edits:
        digest.update(repr((edit.layer, edit.replace, edit.everywhere, edit.scale)).encode())
        digest.update(edit.values.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest() if edits else None
