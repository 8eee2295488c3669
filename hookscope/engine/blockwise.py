"""The block-wise plan: one block at a time over all chunks of a prefix tree, updating the residual stream in place."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.devices import uploaded
from hookscope.core.errors import Unsupported
from hookscope.core.memory import Heap
from hookscope.core.sites import ATTENTION, FINAL, RESID
from hookscope.engine.bypass import Bypass
from hookscope.engine.job import HookedModel, Job
from hookscope.engine.linear import fastest_linear
from hookscope.engine.mixers.attention import TreeAttention
from hookscope.engine.mixers.reads import AttentionReads
from hookscope.engine.mixers.recurrent import RecurrentModule, TreeRecurrence, recurrent_modules
from hookscope.engine.mixers.routing import Handler, attention_routed, handled_by, positions_as_cache
from hookscope.engine.spill import Spill
from hookscope.engine.stages import Chunk, Sizes, Stage, even_ranges, growing_trees
from hookscope.engine.tree import Tree, TreePath
from hookscope.hooks.attention_call import AttentionCall
from hookscope.hooks.step import Read, Step
from hookscope.model.blocks import stream_out, with_stream_in
from hookscope.model.calls import Stop
from hookscope.model.compat import accelerate_api
from hookscope.model.compat.transformers_api import RecurrentState
from hookscope.model.streaming import each_held

# How far the heap may grow before freed pages are released, in multiples of a chunk's part of the stream.
_SLACK_NARROW, _SLACK_WIDE = 8, 16


class NotOnce(Unsupported):
    def __init__(self) -> None:
        super().__init__("its last block does not call transformers' attention interface exactly once")


@dataclass(frozen=True)
class Traits:
    """What the proof saw of the blocks."""

    block_returns: Sequence[Any]  # each block's output with blanks for its values, or None for a bare tensor
    final_norm: nn.Module | None
    hand_on: bool  # blocks pass more than the stream to later ones, so a chunk must keep its tokens throughout
    attend_once: bool  # so the last block can be split at its attention


@dataclass
class Prefill:
    """What decoding goes on from."""

    keys_values: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)  # by block and call
    paths: dict[int, list[TreePath]] = field(default_factory=dict)  # by block: where each row's keys are
    states: dict[RecurrentModule, list[RecurrentState]] = field(default_factory=dict)  # after each row


class Blockwise:
    """One job's run. With `prefill`, every block's keys, values and states are kept there."""

    def __init__(
        self,
        model: HookedModel,
        traits: Traits,
        job: Job,
        sizes: Sizes,
        prefill: Prefill | None = None,
        doubting: bool = False,
    ) -> None:
        self._model, self._traits, self._job, self._sizes = model, traits, job, sizes
        self._prefill, self._doubting = prefill, doubting
        self._sites = job.readout.sites
        self._recurrent = recurrent_modules(model)
        self._stream = torch.empty(0)  # [tokens, hidden]
        self._tokens = sum(len(row.ids) for row in job.rows)
        self._heap = Heap()

    def run(self) -> None:
        run_together(self._model, [self])

    @property
    def depth(self) -> int:
        return self._sites.deepest

    def steps(self, spill: Spill | None) -> Generator[None, None, None]:
        """Pauses before each block, whose weights the caller then holds. Meanwhile the stream is in `spill`."""
        before: Tree | None = None
        for tree, layers in growing_trees(self._job, self._traits.hand_on):
            if before is not None:
                self._stream = self._stream[uploaded(tree.origins(before), self._stream.device)]
            yield from self._run_stage(Stage(self._job, tree, layers, self._sizes), spill)
            before = tree
        self._stream = torch.empty(0)
        if not self._sites.deepest:
            self._job.advance(self._tokens)
        if (past := self._job.past) and past.is_filled_by(self._job.rows):
            past.length = min([len(past.row.ids), *(fork.token for fork in self._job.forks()[0])])

    def _run_stage(self, stage: Stage, spill: Spill | None) -> Iterator[None]:
        chunks, wanted_chunks = self._make_chunks(stage)
        # Edited heads are computed again over all of a tile's keys, so there tiles stay small.
        by_masks = all(edit.is_mask(layer) for edit in stage.attention_edits for layer in edit.heads)
        in_rows = self._model.on_accelerator and by_masks
        attention = TreeAttention(stage.tree, stage.ranges, self._sizes.tile, stage.wanted, in_rows)
        self._reads = AttentionReads(self._model, self._job, stage.pick) if self._sites.attention_layers else None
        row_ends = [] if self._prefill is None else [int(path[-1:][0]) for path in stage.tree.paths]
        recurrence = None
        if any(self._recurrent):
            recurrence = TreeRecurrence(self._model, stage.tree, stage.ranges, set(row_ends), self._doubting)
        for layer in stage.layers:
            self._arrive(layer, chunks)
            if layer == self._sites.deepest:
                break
            if spill:
                spill.put(self, self._stream)
                self._stream = torch.empty(0)
                attention.forget()
            yield
            if spill:
                self._stream = spill.pop(self)
            if wanted_chunks and layer == self._sites.deepest - 1:
                self._run_last_block(layer, stage, chunks, wanted_chunks, attention)
            else:
                self._run_block(layer, stage, chunks, attention, recurrence)
        if self._prefill is not None and recurrence is not None:
            self._prefill.states |= {
                module: [kept[end] for end in row_ends] for module, kept in recurrence.kept.items()
            }

    def _make_chunks(self, stage: Stage) -> tuple[list[Chunk], list[Chunk]]:
        """Chunks of all tokens, and of the wanted ones alone if the last block can do with those."""
        tree, deepest, traits = stage.tree, self._sites.deepest, self._traits
        can_split = deepest - 1 in stage.layers and traits.attend_once and not traits.hand_on
        split_last = can_split and not self._recurrent[deepest - 1] and 2 * len(stage.wanted) <= len(tree)
        chunks, wanted_chunks = [], []
        bypass = Bypass(self._model.stack, traits.block_returns, max(1, min(stage.layers.stop, deepest)))
        with bypass.installed():
            for start, stop in stage.ranges:
                embedded, arguments = bypass.run(tree.ids[start:stop], tree.positions[start:stop])
                chunks.append(stage.chunk(np.arange(start, stop), arguments))
                if stage.layers.start == 0:
                    if start == 0:
                        self._stream = embedded.new_empty(len(tree), embedded.shape[1])
                    self._stream[start:stop] = embedded
            for start, stop in even_ranges(len(stage.wanted), stage.chunk_tokens) if split_last else []:
                tokens = stage.wanted[start:stop]
                wanted_chunks.append(stage.chunk(tokens, bypass.run(tree.ids[tokens], tree.positions[tokens])[1]))
        return chunks, wanted_chunks

    def _arrive(self, layer: int, chunks: list[Chunk]) -> None:
        """The stream has reached `layer`: edit it and read it."""
        key, final = (RESID, layer), (FINAL, layer)
        for chunk in chunks:
            if len(chunk.pick) or chunk.edits:
                step = Step((1, len(chunk)), [Read(self._sites.keys, chunk.pick, self._job.readout.sink)], chunk.edits)
                state = self._stream[None, chunk.start : chunk.start + len(chunk)]
                if (edited := step.visit([key], state)) is not state:
                    state.copy_(edited)
                if final in self._sites.keys and self._traits.final_norm is not None and len(chunk.pick):
                    step.record(final, self._traits.final_norm(state.clone()))

    def _run_block(
        self, n: int, stage: Stage, chunks: list[Chunk], attention: TreeAttention, recurrence: TreeRecurrence | None
    ) -> None:
        for chunk in chunks:
            calls = 0

            def attend(call: AttentionCall, chunk: Chunk = chunk) -> Tensor:
                nonlocal calls
                calls += 1
                return self._attend(n, calls - 1, stage, chunk, attention, call, only_wanted=False)

            with ExitStack() as mixers:
                if recurrence is not None:
                    mixers.enter_context(recurrence.serving(self._recurrent[n], chunk.start))
                self._write(chunk, self._call(n, stage, chunk, attend))
            if not calls and not any(self._recurrent):
                raise Unsupported(f"block {n} does not call transformers' attention interface")
            self._advance(stage, chunk)

    def _run_last_block(
        self, n: int, stage: Stage, chunks: list[Chunk], wanted_chunks: list[Chunk], attention: TreeAttention
    ) -> None:
        """All tokens give their keys and values; the rest of the block runs on the wanted tokens alone."""
        attended: list[Tensor] = []
        for chunk in chunks:

            def attend_and_stop(call: AttentionCall, chunk: Chunk = chunk) -> Tensor:
                attended.append(self._attend(n, 0, stage, chunk, attention, call, only_wanted=True))
                raise Stop

            with suppress(Stop):
                self._call(n, stage, chunk, attend_and_stop, reading=False)
                raise NotOnce
            self._advance(stage, chunk)
        for chunk, output in zip(wanted_chunks, torch.cat(attended).split(list(map(len, wanted_chunks)))):
            self._write(chunk, self._call(n, stage, chunk, _Replay(output)))

    def _call(self, n: int, stage: Stage, chunk: Chunk, attend: Handler, reading: bool = True) -> Tensor:
        """Block n on one chunk. The stream itself is edited and read in `_arrive`; the hooks serve the other sites."""
        model, block = self._model, self._model.stack.blocks[n]
        keys = [key for key in self._sites.hooked if key[1] == n + 1 and key[0] not in (RESID, FINAL)]
        reads = [Read(keys, chunk.pick, self._job.readout.sink)] if keys and reading else []
        step = Step((1, len(chunk)), reads, [placed for placed in chunk.edits if placed.key[0] != RESID])
        state = self._stream.index_select(0, chunk.tokens.on(self._stream.device))  # a copy: a block may write into it
        args, kwargs = with_stream_in(*chunk.arguments[n], state[None])
        with (
            model.taps.during(step),
            handled_by(model, attend),
            positions_as_cache(model, [block], stage.tree.positions[chunk.tokens.values]),
            fastest_linear(state.device),
        ):
            return stream_out(block(*args, **kwargs))[0]

    def _attend(
        self,
        n: int,
        number: int,
        stage: Stage,
        chunk: Chunk,
        attention: TreeAttention,
        call: AttentionCall,
        only_wanted: bool,
    ) -> Tensor:
        """Block n's attention, for its call `number`."""
        key, past, known = (ATTENTION, n + 1), self._job.past, int(stage.tree.positions[0])
        if past and known and chunk.start == 0:
            for buffer, kept in zip(attention.buffers(number, call), past.get(n, number, known)):
                buffer[:, :, :known] = kept
        is_read = key in self._sites.keys and len(chunk.pick) > 0
        if is_read and number:
            raise Unsupported("its blocks attend more than once")
        output = attention.attend(
            call,
            chunk.start,
            number=number,
            layer=n + 1,
            attention_edits=stage.attention_edits,
            only_wanted=only_wanted,
            reads=self._reads if is_read else None,
        )
        if past and chunk.start + len(chunk) == len(stage.tree) and past.is_filled_by(self._job.rows):
            past.put(n, number, *attention.buffers(number, call))
        if self._prefill is not None:
            if chunk.start == 0:
                keys, values = (
                    new.new_empty(len(new), len(stage.tree), new.shape[2]) for new in (call.key, call.value)
                )
                self._prefill.keys_values[n, number], self._prefill.paths[n] = (keys, values), stage.tree.paths
            for kept, new in zip(self._prefill.keys_values[n, number], (call.key, call.value)):
                kept[:, chunk.start : chunk.start + len(chunk)] = new
        return output

    def _write(self, chunk: Chunk, state: Tensor) -> None:
        self._stream = self._stream.to(state)  # blocks may differ in device or dtype
        self._stream.index_copy_(0, chunk.tokens.on(state.device), state)

    def _advance(self, stage: Stage, chunk: Chunk) -> None:
        if self._stream.is_cpu:
            slack = _SLACK_NARROW if stage.few_long_rows else _SLACK_WIDE
            self._heap.after_step(slack * stage.chunk_tokens * self._stream[0].nbytes)
        self._job.advance(self._tokens * len(chunk) / len(stage.tree) / self._sites.deepest)


def run_together(model: HookedModel, runs: Sequence[Blockwise]) -> None:
    """Each block on all of them before the next, so that its weights are read once. They have the same sites."""
    with ExitStack() as held:
        held.enter_context(attention_routed(model))
        spill = held.enter_context(Spill()) if len(runs) > 1 else None
        steps = [held.enter_context(closing(one.steps(spill))) for one in runs]
        with accelerate_api.weights_held(model.stack.model.get_input_embeddings()):  # type: ignore[operator]
            for one in steps:
                next(one, None)
        for _ in held.enter_context(closing(each_held(model.stack.blocks[: runs[0].depth]))):
            for one in steps:
                next(one, None)


class _Replay:
    """Answers one call of attention with an output that is known already."""

    def __init__(self, output: Tensor) -> None:
        self._outputs = [output]

    def __call__(self, _call: AttentionCall) -> Tensor:
        if not self._outputs:
            raise NotOnce
        return self._outputs.pop()
