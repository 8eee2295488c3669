"""The gradient of each row's metric at its own states: block by block where that is proven, else by plain autograd."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError, HookscopeWarning
from hookscope.core.layers import Key
from hookscope.core.positions import Placement
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row
from hookscope.core.sites import FINAL, RESID
from hookscope.engine.backward import Backward, Zeros, differentiating, obstacle, passes_gradients
from hookscope.engine.engine import Engine
from hookscope.engine.job import Job, Readout, Work
from hookscope.engine.metrics import AnswerMetric
from hookscope.engine.mixers.differentiable import ChunkedAttention
from hookscope.engine.proof import BLOCK_WISE, attempt, sample_rows
from hookscope.engine.spill import Spill
from hookscope.engine.stages import LEAST_CHUNK, even_ranges
from hookscope.engine.tree import Tree
from hookscope.hooks.attention_edits import AttentionEdit
from hookscope.hooks.interventions import Fork, Intervention, IsRandom, place_all
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers, Read, Step
from hookscope.model.blocks import Stack
from hookscope.model.calls import Argument, logits_in, run_model
from hookscope.model.comparison import gradient_distance
from hookscope.model.compat import accelerate_api
from hookscope.model.head import no_head
from hookscope.model.room import free_memory, halved_to_fit

AUTOGRAD = "autograd"
_COST = "Plain autograd holds a whole row's graph, so its memory grows with both the length and the depth."
_WORTH_A_WARNING = 1024  # tokens in a row


class Gradients:
    """As `Engine.run`, with gradients in the states' place. `plan` and `reason` say how they are computed."""

    def __init__(self, engine: Engine, sites: Sites, chunk_tokens: int | None = None) -> None:
        stack = engine.model.stack
        if sites.attention_layers:
            raise HookscopeError("The site 'attention' has no gradient. For the heads' outputs, use the site 'heads'.")
        if any(weight.is_inference() for weight in stack.model.parameters()):
            raise HookscopeError("This model was loaded under torch.inference_mode(). Load it outside that.")
        self._engine, self._chunk = engine, chunk_tokens or _default_chunk(stack)
        proof = engine.proof(sites)
        engine.require_effect(sites)
        if not passes_gradients(engine):
            raise HookscopeError(
                "Some of this model's layers pass no gradient, or a wrong one: quantised ones, or a kernel without a "
                "backward pass. Load it without those, or with only its weights quantised by torchao. For trace, "
                "method='patch' needs no gradient."
            )
        with differentiating(engine):
            reason = proof.reason if proof.plan != BLOCK_WISE else obstacle(engine)
            reason = reason or engine.remembered("backward", lambda: attempt(self._against_autograd))
        self.plan = AUTOGRAD if reason else BLOCK_WISE
        self.reason = f"{reason}. {_COST}" if reason else "it matched plain autograd on a test input"

    def run_all(self, work: Sequence[Work], interventions: Sequence[Intervention], advance: Advance) -> None:
        for rows, readout in work:
            self.run(rows, readout, interventions, advance)

    def run(
        self,
        rows: list[Row],
        readout: Readout,
        interventions: Sequence[Intervention] = (),
        advance: Advance = no_progress,
    ) -> None:
        self._engine.model.require_same_rows(rows, self._chunk)
        self._engine.prepare(interventions)
        own = [one.for_gradients(_lies_after(one, readout.sites, self._engine)) for one in interventions]
        while True:
            with suppress(IsRandom):
                return self._run(Job.of(rows, readout, own, advance))
            # The way down runs each block again, and would draw other numbers than the way up.
            self.plan, self.reason = AUTOGRAD, f"an edit draws at random. {_COST}"
            readout.sink.clear()

    def _run(self, job: Job) -> None:
        rows, spec = job.rows, self._engine.model.spec
        lengths = [max(len(side.ids) for side, _ in row.sides) for row in rows]
        plain = [self.plan == AUTOGRAD or spec.past_rope_threshold(length) for length in lengths]
        if any(length > _WORTH_A_WARNING for length, slow in zip(lengths, plain) if slow):
            reason = self.reason if self.plan == AUTOGRAD else f"its rotary tables change with the length. {_COST}"
            warnings.warn(f"This model takes plain autograd, since {reason}", HookscopeWarning, stacklevel=2)
        stack, in_chunks = self._engine.model.stack, np.flatnonzero(np.logical_not(plain)).tolist()

        def with_chunk(tokens: int) -> None:
            if tokens < self._chunk:
                job.readout.sink.clear()
            self._chunk = tokens
            with differentiating(self._engine):
                for n in np.flatnonzero(plain).tolist():
                    self._by_autograd(job.only([n]))
                self._engine.reset_rope()
                for pack in _packs(rows, in_chunks, tokens):
                    self._block_wise(job.only(pack), tokens)

        halved_to_fit(stack, self._chunk, with_chunk, LEAST_CHUNK if in_chunks else self._chunk)

    def _block_wise(self, job: Job, chunk: int) -> None:
        """Each row needs a gradient of its own, so rows share nothing but with their rivals."""
        sides = [side for row in job.rows for side in row.sides]
        apart = [[Fork(0, 0, n)] for n, row in enumerate(job.rows) for _ in row.sides]
        tree = Tree.of([row for row, _ in sides], apart)
        placements = [Placement(row, path) for (row, _), path in zip(sides, tree.paths)]
        edits, attention_edits = place_all(job.interventions, placements, len(tree))
        pick = job.pick([path for (_, sign), path in zip(sides, tree.paths) if sign > 0])
        read, metric = Read(job.readout.sites.keys, pick, job.readout.sink), AnswerMetric(sides, tree.paths)
        tokens, chunks = sum(len(row.ids) for row in job.rows), even_ranges(len(tree), chunk)

        def advance(share: float) -> None:
            job.advance(share * tokens)

        with Spill() as spill:
            attend = ChunkedAttention(tree, attention_edits, spill)
            backward = Backward(self._engine, tree.ids, tree.positions, chunks, attend, spill, edits, advance)
            backward.down(backward.from_head(metric.tokens, metric, read), read)

    def _by_autograd(self, job: Job) -> None:
        """One row, through the model's own forward."""
        model, (row,), keys = self._engine.model, job.rows, job.readout.sites.keys
        pick, totals = job.pick([np.arange(len(row.ids))]), dict[Key, Tensor]()
        outside = self._engine.edits_after_blocks or self._engine.after_blocks(job.readout.sites.targets)
        trim = Argument(model.stack.model.forward, ["logits_to_keep"]).exists and not outside
        for sides in [row.sides] if row.rival_rides_along else [[side] for side in row.sides]:
            own, zeros = sides[0][0], Zeros(keys, pick)
            path, count = np.arange(len(own.ids)), len(own.answer)
            step = Step.over_batch(np.ones((1, len(path)), bool), 0, [Placement(own, path)], job.interventions)
            step.edits = [*step.edits, *zeros.edits]
            more: dict[str, Any] = {"logits_to_keep": count} if trim else {}
            self._engine.reset_rope()
            with model.taps.during(step), torch.no_grad():  # until the first zeros
                logits = logits_in(run_model(model.stack, own.ids[None], **more))
                if logits is None:
                    raise no_head(model.stack)
                step.require_filled(whole_pass=True)
                terms = AnswerMetric(sides, [path] * len(sides))(logits[0, -count:], np.arange(count))
                found = torch.autograd.grad(terms.sum(), list(zeros.zeros.values()), materialize_grads=True)
            totals = {key: totals.get(key, 0) + gradient for key, gradient in zip(zeros.zeros, found)}
        for key, gradient in totals.items():
            job.readout.sink.put(key, pick.within(zeros.tokens), gradient)
        job.advance(len(row.ids))

    def _against_autograd(self) -> str | None:
        """On a row of two chunks with a rival. Autograd would hold streamed weights, so there two blocks must do."""
        model = self._engine.model
        ids = sample_rows(model)[0].ids
        row = replace(Row.of(0, ids[:-2], ids[-2:]), wanted=(0, len(ids) - 2), rival=Row.of(0, ids[:-2], ids[:2]))
        streamed = accelerate_api.is_offloaded(model.stack.model)
        sites = Sites(model.stack, RESID, max(0, model.stack.depth - 2) if streamed else 0)
        found, expected = Buffers(len(ids)), Buffers(len(ids))
        self._block_wise(Job.of([row], Readout(sites, found)), 7)
        self._by_autograd(Job.of([row], Readout(sites, expected)))
        ours, theirs = (buffers.drain()[sites.keys[0]] for buffers in (found, expected))
        return gradient_distance(model.stack, ours, theirs).objection


def _default_chunk(stack: Stack) -> int:
    """On an accelerator, a block's graph may take half of the free memory. It has about 48 float32 vectors a token.

    Beyond 4,096 tokens nothing is gained, since the rows of a chunk attend under one mask.
    """
    if (free := free_memory(stack)) is None:
        return 512
    return int(np.clip(free // 2 // (48 * 4 * getattr(stack.config, "hidden_size", 4096)), 4 * LEAST_CHUNK, 4096))


def _lies_after(intervention: Intervention, sites: Sites, engine: Engine) -> bool:
    """Whether the gradient of some site may pass through it. A site is read after its own edits."""
    if isinstance(intervention, AttentionEdit):
        return any(layer + (site == RESID) <= max(intervention.heads) for site, layer in sites.keys if site != FINAL)

    def place(key: Key) -> tuple[int, int]:
        return (engine.model.stack.depth, 2) if engine.after_blocks({key: names[key]}) else (key[1], key[0] == RESID)

    names = sites.targets | intervention.targets
    return any(
        place(read) <= place(edited) and read != edited for read in sites.keys for edited in intervention.targets
    )


def _packs(rows: list[Row], chosen: list[int], tokens: int) -> Iterator[list[int]]:
    """As many rows as fit one chunk, or a single one."""
    pack, size = list[int](), 0
    for n in chosen:
        own = len(rows[n].ids) + sum(len(side.answer) - 1 for side, _ in rows[n].sides[1:])
        if pack and size + own > tokens:
            yield pack
            pack, size = [], 0
        pack.append(n)
        size += own
    if pack:
        yield pack
