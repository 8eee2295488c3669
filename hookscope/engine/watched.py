"""The states that are read while tokens are generated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.rows import Row
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers, Read, Step

States = dict[Key, Tensor]


@dataclass
class Watched:
    """Whenever a decoder gives logits, `states` has each row's state behind them, [rows, width], for all of `sites`."""

    sites: Sites | None = None
    report: Callable[[list[Row], np.ndarray, States], None] = lambda _rows, _tokens, _states: None
    calls_back: bool = False  # whether the user's code runs between the steps, and so may want the model
    states: States = field(default_factory=dict)

    @property
    def outside_blocks(self) -> bool:
        return self.sites is not None and self.sites.outside_blocks

    @contextmanager
    def reading(self, step: Step, tokens: np.ndarray) -> Iterator[None]:
        """Around a step of the model's own forward. `tokens` has the index of each row's last token in it."""
        if self.sites is None:
            yield
            return
        buffers = Buffers(len(tokens))
        step.reads = [Read(dict.fromkeys(self.sites.keys), Pick(tokens, np.arange(len(tokens))), buffers)]
        yield
        step.require_filled()
        self.states = buffers.drain()
