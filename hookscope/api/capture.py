"""`capture`: record the passes that the caller runs."""

import functools
import hashlib
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.api.spool import ids_digest
from hookscope.core import edit_scope
from hookscope.core.errors import HookscopeError, HookscopeWarning
from hookscope.core.keywords import public
from hookscope.core.layers import Key, Layers
from hookscope.core.positions import Pick, Range, Tokens, checked_span, slot_offsets
from hookscope.core.records import PREFIX, Record
from hookscope.core.rows import Row
from hookscope.core.sites import SiteNames
from hookscope.hooks import input_checks
from hookscope.hooks.harness import Harness
from hookscope.hooks.passes import Generation, Pass
from hookscope.hooks.prepare import prepare_reads
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers, Read
from hookscope.model import fingerprints
from hookscope.model.blocks import Blocks, Stack, find_stack
from hookscope.model.calls import input_device
from hookscope.model.spec import named_special_ids, refuse_learnt_tokens
from hookscope.model.split import launched_rank, team_of
from hookscope.store.activations import Activations
from hookscope.store.collector import Collector
from hookscope.store.distributed import errors_shared
from hookscope.store.finite import first_non_finite
from hookscope.store.generation_buffer import GenerationBuffer, Vectors
from hookscope.store.manifest import new_manifest
from hookscope.store.parts import InMemory
from hookscope.store.shards import dtype_name
from hookscope.store.writer import RunWriter


@public
@contextmanager
def capture(
    model: nn.Module,
    *,
    layers: Layers = None,
    blocks: Blocks = None,
    rows: int | None = None,
    out: str | Path | None = None,
    sites: SiteNames = ("resid",),
    tokens: str | int = "last",
    spans: Sequence[tuple[int, int]] | None = None,
    overwrite: bool = False,
) -> Iterator["Capture"]:
    """Watch the model's passes and keep a row for each prompt. Outputs and gradients stay as they are.

        with torch.inference_mode(), hookscope.capture(model) as cap:
            model(**batch, use_cache=False, logits_to_keep=1)
        cap.activations.tensor()  # [rows, layers, hidden]

    `blocks` names the blocks where they cannot be found. `rows` sizes the buffer once. `out` streams to a run
    folder. `spans` has a (start, stop) of real tokens for each row, over all calls. With `tokens="generated"`,
    it records the state that gave each new token, in the model's own `generate` or in hookscope's.
    """
    choice = Tokens.parse(tokens)
    if choice.name == "image" or choice.roles:
        raise HookscopeError(f"tokens={tokens!r} is for extract. Here, use tokens='all', and choose by token_ids.")
    choice.check_spans(spans is not None)
    if rows is not None and (not isinstance(rows, int) or rows < 1):
        raise HookscopeError(f"rows= is the number of rows to make room for, at least 1, not {rows!r}.")
    stack = find_stack(model, blocks)
    if spans is not None:
        refuse_learnt_tokens(stack, in_cache_too=True)
    chosen = Sites(stack, sites, layers)
    if chosen.attention_layers:
        raise HookscopeError("The site 'attention' needs hookscope to run the attention. Use hookscope.extract.")
    with ExitStack() as held:
        # The processes of a split model write one run, unless each names its own.
        team, place = team_of(stack), out and str(Path(out).expanduser().resolve())
        shared = out is not None and set(team.gathered(place)) == {place}
        out = None if shared and team.agreed(rank := launched_rank()[0]) != rank else out
        writer = None if out is None else held.enter_context(RunWriter(out, overwrite=overwrite))
        together = functools.partial(errors_shared, team.gathered if shared else lambda value: [value])
        with together():
            if writer:
                writer.check({})
        collector = Collector(rows, writer)
        recorder = Recorder(stack, chosen, choice, spans, collector)
        harness = held.enter_context(Harness.on(stack))
        prepare_reads(harness, stack, chosen.targets)
        held.callback(collector.close)  # after an exception too: finished rows reach the disk
        held.callback(recorder.drop_unfinished)
        with edit_scope.entered(stack.key, [recorder]):
            yield Capture(collector, recorder)
        with harness.lock.held():  # a worker's pass may be under way
            if shared:
                team.require_same(lambda: collector.digest, "rows for one folder")
            with together():
                if writer:
                    _finish(recorder, collector)


def _finish(recorder: "Recorder", collector: Collector) -> None:
    recorder.drop_unfinished()
    recorder.so_far()  # a run without rows is an error
    collector.finish()


class Capture:
    """What `with hookscope.capture(model) as cap` gives."""

    def __init__(self, collector: Collector, recorder: "Recorder") -> None:
        self._collector, self._recorder = collector, recorder

    @property
    def activations(self) -> Activations:
        """The rows so far, with those of a generation that is under way."""
        return self._recorder.so_far()

    def annotate(self, records: Iterable[Record]) -> None:
        """Give columns to the rows of the latest calls: a dict for each row."""
        self._collector.annotate(list(records))


class Recorder:
    """Makes rows of the passes that the follower reports, and of the steps of `hookscope.generate`."""

    def __init__(
        self, stack: Stack, sites: Sites, tokens: Tokens, spans: Sequence[Range] | None, collector: Collector
    ) -> None:
        self._stack, self._sites, self._keys = stack, sites, dict.fromkeys(sites.keys)
        self._autocast: str | None = None
        self._tokens, self._spans, self._collector = tokens, spans, collector
        self._buffers, self._offsets = Buffers(0), np.zeros(1, np.int64)
        self._lengths: list[int] = []
        self._digest = b""
        self._ids: np.ndarray | None = None  # of the tokens that are being read
        self._inputs: list[str] | None = None  # each row's hash, unless a part of its input is in a cache
        self._edits: list[str] = []  # all that some pass ran under
        self._growing, self._generation = GenerationBuffer(), cast(Generation | None, None)
        self._lock = threading.Lock()  # a streamer's reader is often another thread
        self._driven = False  # by hookscope.generate
        self._warned: set[str] = set()
        self._why_none = (
            "Call the model itself inside the with block, since extract and score are not recorded. If it was "
            "compiled earlier, call torch.compiler.reset() first."
        )

    def generation_began(self) -> None:
        self._why_none = "generate has made no token yet: a streamer's first call brings the prompt. Skip that one."

    def pass_began(self, found: Pass) -> Read | None:
        generated = self._tokens.name == "generated"
        if self._driven or (found.step and not generated):  # when driven, a pass is one that `on_token` runs
            return None
        self._refuse_ambiguous(found, generated)
        placements = found.placements[:: 1 if generated else found.repeats]
        if found.step:
            paths = [placement.path[:] for placement in placements]
        else:
            paths = [placement.between(0, placement.row.prompt_length)[1] for placement in placements]
            self._note_prompts(found, paths)
        ranges = [self._range(len(path), len(self._collector) + n) for n, path in enumerate(paths)]
        self._offsets = slot_offsets(ranges, self._tokens.pooled)
        self._buffers = Buffers(int(self._offsets[-1]))
        wanted = [path[start:stop] for path, (start, stop) in zip(paths, ranges)]
        self._ids = found.ids.ravel()[np.concatenate(wanted)] if self._tokens.ragged and found.ids is not None else None
        self._generation = found.generation
        if not found.step:
            self._inputs = (
                None
                if found.inputs is None
                else [
                    Row(number=0, prompt_length=len(path), ids=found.inputs.ravel()[path], wanted=read).input_hash()
                    for path, read in zip(paths, ranges)
                ]
            )
        return Read(self._keys, Pick.of(wanted, self._offsets[:-1], self._tokens.pooled), self._buffers)

    def _note_edits(self) -> None:
        active = dict.fromkeys(one.description for one in edit_scope.own(self._stack.key, is_edit=True))
        self._edits += [edit for edit in active if edit not in self._edits]

    def _note_prompts(self, found: Pass, paths: list[np.ndarray]) -> None:
        self._note_edits()
        with self._lock:
            self._lengths, self._growing = [len(path) for path in paths], GenerationBuffer()
        self._autocast = fingerprints.autocast_dtype(input_device(self._stack))
        ids = b"" if found.ids is None else found.ids.ravel()[np.concatenate(paths)].astype("<i8").tobytes()
        self._digest = hashlib.sha256(ids).digest()
        if "padding" not in self._warned and (effect := input_checks.padding_effect(self._stack, found)):
            remedy = "Pad on the right, or use hookscope.extract."
            self._warn("padding", f"These states differ from those of each prompt alone: {effect}. {remedy}")
        training = self._stack.blocks[0].training and not found.gradients
        if training and "dropout" not in self._warned and input_checks.drops_out(self._stack):
            self._warn("dropout", "The model is in training mode, so dropout makes these states random. Call eval().")

    def pass_ended(self) -> None:
        vectors = Vectors(self._buffers.drain(), self._offsets, self._ids)
        with self._lock:
            if self._tokens.name == "generated":
                self._growing.add(np.arange(len(self._lengths)), vectors)
            else:
                self._add(vectors)

    def generation_ended(self, generation: Generation, output: Any) -> None:
        if self._driven:
            return
        with self._lock:
            growing, self._growing = self._growing, GenerationBuffer()
            if growing.steps:
                self._add(growing.joined(np.array(generation.new_tokens(output)))[1])

    @contextmanager
    def generating(self, rows: list[Row]) -> Iterator[Sites | None]:
        """Around `hookscope.generate`. Gives the sites that `stepped` is to get, if any."""
        if self._tokens.name != "generated" or self._driven or not rows:
            self._why_none = "hookscope.generate is recorded with tokens='generated'. For its prompts, use extract."
            yield None
            return
        self.drop_unfinished()
        self._note_edits()
        self._inputs = [row.input_hash() for row in rows]
        self._lengths, self._generation, self._driven = [len(row.ids) for row in rows], None, True
        self._autocast, self._digest = fingerprints.autocast_dtype(input_device(self._stack)), ids_digest(rows).encode()
        self._why_none = "generate has made no token yet."
        try:
            yield self._sites
            with self._lock:
                growing, self._growing = self._growing, GenerationBuffer()
                self._add(growing.joined()[1])
        finally:
            self._driven = False
            self.drop_unfinished()

    def stepped(self, rows: np.ndarray, tokens: np.ndarray, states: dict[Key, Tensor]) -> None:
        with self._lock:
            self._growing.add(rows, Vectors({key: states[key] for key in self._keys}, np.arange(len(rows) + 1), tokens))

    def drop_unfinished(self) -> None:
        with self._lock:
            self._growing = GenerationBuffer()

    def so_far(self) -> Activations:
        with self._lock:
            if self._growing.steps:
                rows, vectors = self._growing.joined(self._made_so_far())
                self._describe(vectors.tensors)
                part = InMemory(vectors.tensors, self._records(rows), vectors.offsets, vectors.ids)
                return self._collector.activations(part)
            if not len(self._collector):
                raise HookscopeError(f"No pass was captured. {self._why_none}")
            return self._collector.activations()

    def _made_so_far(self) -> np.ndarray | None:
        """transformers goes on with a batch's finished rows. Each step's input is what the step before it made."""
        inputs = [step.ids for step in self._growing.steps[1:] if step.ids is not None]
        if self._generation is None or not inputs or len(self._lengths) == 1:
            return None
        return np.array(self._generation.counted(np.column_stack([*inputs, inputs[-1]])))

    def _refuse_ambiguous(self, found: Pass, generated: bool) -> None:
        generation = found.generation
        if generated and generation is None:
            raise HookscopeError("tokens='generated' records model.generate(...), and this is a plain forward call.")
        if generated and generation:
            searches = (generation.option("num_beams") or 1) > 1 or generation.option("penalty_alpha")
            if searches or generation.drafts or generation.option("guidance_scale") not in (None, 1):
                raise HookscopeError(
                    "Beams, drafts and guidance run tokens that are never generated, so tokens='generated' "
                    "cannot follow them. Generate greedily or by sampling."
                )
        elif found.continued and generation is None:
            raise HookscopeError(
                "This call continues the cache of an earlier one, so it may be the rest of a prompt or a "
                "generated token. Use model.generate, or enter capture around the one call that you want."
            )
        elif found.cached and self._tokens.name != "last":
            raise HookscopeError("Part of this prompt is in the cache already. Use tokens='last', or no cache.")

    def _range(self, length: int, row: int) -> Range:
        if self._tokens.skips_first and length < 2:
            name = self._tokens.name
            raise HookscopeError(f"Row {row} has only one token, and tokens={name!r} needs more. Leave it out.")
        if self._spans is None:
            return self._tokens.range_in_prompt(length)
        if row >= len(self._spans):
            raise HookscopeError(f"Row {row} has no span: spans= holds {len(self._spans)}. Give one for each row.")
        return self._tokens.range_in_prompt(length, checked_span(self._spans[row], length, f"Row {row}"))

    def _add(self, vectors: Vectors) -> None:
        first = len(self._collector)
        self._describe(vectors.tensors)
        self._collector.add(vectors, self._records(range(len(self._lengths))), self._digest, self._inputs)
        for key, values in vectors.tensors.items():
            if message := first_non_finite(key, values, np.arange(len(values)), vectors.offsets, first):
                self._warn("finite", message)

    def _records(self, rows: Iterable[int]) -> list[Record]:
        return [{f"{PREFIX}row": len(self._collector) + int(n), f"{PREFIX}tokens": self._lengths[n]} for n in rows]

    def _describe(self, tensors: dict[Key, Tensor]) -> None:
        if not hasattr(self._collector, "manifest"):
            dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()))
            self._collector.manifest = new_manifest(
                fingerprints.describe(self._stack),
                dtype_name(dtype),
                {key: tensors[key].shape[1] for key in self._keys},
                self._tokens.name,
                self._tokens.ragged,
                self._sites.head_size,
                plan={"name": "capture", "reason": "the caller ran the model"},
                autocast=self._autocast,
                **fingerprints.identifying(self._stack),
                special_ids=named_special_ids(self._stack.config),
                edits=self._edits,
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, HookscopeWarning, stacklevel=2)
