"""One row's keys and values at every block, kept so that rows which start alike need not compute them again."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hookscope.core.rows import Row
from hookscope.engine.spill import Spill
from hookscope.hooks.interventions import Fork


class KVCache:
    """The first run of `row` by itself fills it. All runs must have the same edits, but for those that fork."""

    def __init__(self, row: Row, spill: Spill) -> None:
        self.row, self._spill = row, spill
        self.length = 0  # of the start that is kept and that no edit has set apart

    def is_filled_by(self, rows: Sequence[Row]) -> bool:
        return not self.length and len(rows) == 1 and np.array_equal(rows[0].ids, self.row.ids)

    def starts(self, rows: Sequence[Row], forks: Sequence[Sequence[Fork]]) -> list[int]:
        """For each row, the first token that has to be computed."""
        starts = []
        for row, own in zip(rows, forks):
            most = min(self.length, row.wanted[0], *(fork.token for fork in own))
            differs = np.flatnonzero(row.ids[:most] != self.row.ids[:most])
            starts.append(int(differs[0]) if len(differs) else most)
        return starts

    def put(self, block: int, call: int, keys: Tensor, values: Tensor) -> None:
        """Each is [key heads, 1, tokens, width]. `call` counts the calls of a block that attends more than once."""
        for name, tensor in ("keys", keys), ("values", values):
            self._spill.put((name, block, call), tensor)

    def get(self, block: int, call: int, tokens: int) -> tuple[Tensor, Tensor]:
        return tuple(self._spill.get((name, block, call))[:, :, :tokens] for name in ("keys", "values"))  # type: ignore[return-value]
