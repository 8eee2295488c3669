"""The block-wise plan: one block at a time over all chunks of a prefix tree, updating the residual in place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.engine.attention import TreeAttention, Unsupported, handled_by, tree_attention
from hookscope.engine.job import Job, Stop, run_model
from hookscope.engine.kernels import fastest_linear
from hookscope.engine.loading import weights_held
from hookscope.engine.tree import Tree
from hookscope.hooks.blocks import stream_in, stream_out, with_stream_in, with_stream_out
from hookscope.hooks.recorder import Recorder, Take
from hookscope.hooks.stream import Stream, Touches, replaced
from hookscope.hooks.tokens import Pick
from hookscope.memory import release_freed

_TRIM_EVERY = 16  # chunks between two returns of freed memory to the system, each of which costs page faults


@dataclass
class Sizes:
    """In tokens."""

    chunk: int  # for many short rows, where speed is at stake
    narrow: int  # the chunk for a few long rows, where memory is
    tile: int  # of attention among branches


@dataclass
class Chunk:
    tokens: np.ndarray  # of the tree, ascending
    calls: list[tuple[tuple, dict[str, Any]]]  # what the model gave each block, but for the stream
    pick: Pick
    touches: Touches


class Blockwise:
    """One window's run. `returns` has a sample of each block's output, so that a bypass can give its like."""

    def __init__(self, stream: Stream, recorder: Recorder, job: Job, returns: list[Any], sizes: Sizes) -> None:
        self._stream, self._recorder, self._job, self._returns = stream, recorder, job, returns
        self._stack, self._tree = recorder.stack, Tree.of(job.rows, job.edits)
        few = 4 * self._tree.positions.max() > len(self._tree)
        self._size = min(sizes.chunk, sizes.narrow) if few else sizes.chunk
        self._pick, self._touches = job.pick(self._tree.paths), job.touches(self._tree.paths)
        caps = getattr(self._stack.config, "_attn_implementation", None) != "sdpa"
        self._attention = TreeAttention(self._tree, self._size, sizes.tile, caps)
        self._state = torch.empty(0)  # [tokens, hidden]
        self._done = 0
        self._tokens = sum(len(row.ids) for row in job.rows)

    def run(self) -> None:
        deepest, wanted = self._recorder.deepest, np.unique(self._pick.index)
        with tree_attention(self._stack):
            with self._bypassed() as collect:
                chunks = collect(np.arange(len(self._tree)))
                last = collect(wanted) if deepest and 2 * len(wanted) <= len(self._tree) else None
            if not deepest:
                for chunk in chunks:
                    with self._recording(chunk):
                        self._stream.arrive(0, self._read(chunk))
                self._job.advance(self._tokens)
            for n, block in enumerate(self._stack.blocks[:deepest]):
                with weights_held(block):
                    if last and n == deepest - 1:
                        self._last_block(n, chunks, last, wanted)
                    else:
                        self._whole_block(n, chunks)

    @contextmanager
    def _bypassed(self) -> Iterator[Callable[[np.ndarray], list[Chunk]]]:
        """With the blocks passing their input through, the model's own forward gives embeddings and rotary tables."""
        blocks, tree = self._stack.blocks[: max(self._recorder.deepest, 1)], self._tree
        calls: list[tuple[tuple, dict[str, Any]]] = []
        states: list[Tensor] = []

        def bypass(n: int, *args: Any, **kwargs: Any) -> Any:
            state = stream_in(args, kwargs)
            if n != len(calls) or (states and not (state is states[0] or torch.equal(state, states[0]))):
                raise Unsupported("the model changes the stream between its blocks")
            states.append(state)
            calls.append(with_stream_in(args, kwargs, None))
            if n == len(blocks) - 1:
                raise Stop
            return with_stream_out(self._returns[n], state)

        def collect(tokens: np.ndarray) -> list[Chunk]:
            chunks = []
            for part in np.split(tokens, range(self._size, len(tokens), self._size)):
                run_model(self._stack, tree.ids[None, part], np.ones((1, len(part))), tree.positions[None, part])
                if len(calls) < len(blocks):
                    raise Unsupported("the model skips a block")
                if not len(self._state):
                    self._state = states[0].new_empty(len(tree), states[0].shape[2])
                self._state[part] = states[0][0]
                touches = [(edit, pick.within(part)) for edit, pick in self._touches]
                chunks.append(Chunk(part, calls.copy(), self._pick.within(part), touches))
                calls.clear()
                states.clear()
            return chunks

        with ExitStack() as undo:
            for n, block in enumerate(blocks):
                undo.enter_context(replaced(block, "forward", partial(bypass, n)))
            undo.enter_context(weights_held(self._stack.model.get_input_embeddings()))  # type: ignore[operator]
            yield collect

    def _whole_block(self, n: int, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            with self._recording(chunk):
                state = self._call(n, chunk, partial(self._attention.attend, int(chunk.tokens[0]), None))
                self._finish(n, state)
            if (state.device, state.dtype) != (self._state.device, self._state.dtype):
                self._state = self._state.to(state)
            self._state[chunk.tokens[0] : chunk.tokens[-1] + 1] = state[0]
            self._advance(chunk)

    def _last_block(self, n: int, chunks: list[Chunk], last: list[Chunk], wanted: np.ndarray) -> None:
        """All tokens give their keys and values; the rest of the block runs on the wanted tokens alone."""
        attended: list[Tensor] = []

        def attend_and_stop(start: int, *args: Any, **kwargs: Any) -> Tensor:
            attended.append(self._attention.attend(start, wanted, *args, **kwargs))
            raise Stop

        for chunk in chunks:
            with replaced(self._stream, "touches", chunk.touches), suppress(Stop):
                self._call(n, chunk, partial(attend_and_stop, int(chunk.tokens[0])))
            self._advance(chunk)
        for chunk, output in zip(last, torch.cat(attended, 1).split([len(chunk.tokens) for chunk in last], 1)):
            with self._recording(chunk):
                self._finish(n, self._call(n, chunk, lambda *_, given=output, **__: given))

    def _call(self, n: int, chunk: Chunk, attend: Callable[..., Tensor]) -> Tensor:
        calls = []

        def counted(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(n)
            return attend(*args, **kwargs)

        args, kwargs = with_stream_in(*chunk.calls[n], self._read(chunk))
        with handled_by(counted), fastest_linear(self._state.device):
            output = self._stack.blocks[n](*args, **kwargs)
        if len(calls) != 1:
            raise Unsupported(f"block {n + 1} calls transformers' attention interface {len(calls)} times, not once")
        return stream_out(output)

    def _read(self, chunk: Chunk) -> Tensor:
        """A copy, since a block may write into its input."""
        return self._state[chunk.tokens][None]

    def _finish(self, n: int, state: Tensor) -> None:
        if n == self._stack.depth - 1 and self._recorder.final_norm is not None:
            self._recorder.final_norm(state)

    def _advance(self, chunk: Chunk) -> None:
        self._done += 1
        if self._done % _TRIM_EVERY == 0:
            release_freed()
        self._job.advance(self._tokens * len(chunk.tokens) / len(self._tree) / self._recorder.deepest)

    @contextmanager
    def _recording(self, chunk: Chunk) -> Iterator[None]:
        take = Take((1, len(chunk.tokens)), chunk.pick, self._job.sink)
        with replaced(self._recorder, "take", take), replaced(self._stream, "touches", chunk.touches):
            yield
