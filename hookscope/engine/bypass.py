"""Learn what a model would hand its blocks, without running them.

With each block passing its input through, the model's own forward gives the embeddings, the rotary tables and the
masks for any tokens at any positions.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import Unsupported
from hookscope.core.overrides import replaced
from hookscope.model.blocks import Stack, stream_in, with_stream_in, with_stream_out
from hookscope.model.calls import Stop, run_model
from hookscope.model.compat import accelerate_api

BlockArguments = tuple[tuple, dict[str, Any]]  # with None in the stream's place


class Bypass:
    def __init__(self, stack: Stack, block_returns: Sequence[Any], blocks: int) -> None:
        """Only the first `blocks` are of interest."""
        self._stack, self._block_returns, self._blocks = stack, block_returns, blocks
        self._arguments: list[BlockArguments] = []
        self._stream: Tensor | None = None

    @contextmanager
    def installed(self) -> Iterator["Bypass"]:
        model: Any = self._stack.model
        with ExitStack() as undo:
            for n, block in enumerate(self._stack.blocks[: self._blocks]):
                undo.enter_context(replaced(block, "forward", partial(self._in_place_of_block, n)))
            undo.enter_context(accelerate_api.weights_held(model.get_input_embeddings()))
            yield self

    def run(self, ids: np.ndarray, positions: np.ndarray) -> tuple[Tensor, list[BlockArguments]]:
        """The first block's input, [tokens, hidden], and each block's other arguments."""
        run_model(self._stack, ids[None], positions=positions[None])
        stream, arguments = self._stream, self._arguments
        self._stream, self._arguments = None, []
        if stream is None or len(arguments) < self._blocks:
            raise Unsupported("the model skips a block")
        if stream.shape[:2] != (1, len(ids)):
            raise Unsupported("the model adds tokens of its own")
        return stream[0], arguments

    def _in_place_of_block(self, n: int, *args: Any, **kwargs: Any) -> Any:
        state = stream_in(args, kwargs)
        unchanged = self._stream is None or state is self._stream or torch.equal(state, self._stream)
        if n != len(self._arguments) or not unchanged:
            raise Unsupported("the model changes the stream between its blocks")
        self._stream = state
        self._arguments.append(with_stream_in(args, kwargs, None))
        if n == self._blocks - 1:
            raise Stop
        return with_stream_out(self._block_returns[n], state)
