"""Keep tokens from attending to a span."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import OPEN_END, Indices, Placement, Range, RowInfo
from hookscope.hooks.interventions import Fork, Intervention
from hookscope.hooks.placed import Placed, PlacedKnockOut


@dataclass(eq=False, kw_only=True)
class KnockOut(Intervention):
    """In the blocks that make `layers`, the tokens from `since` on cannot attend to the span."""

    layers: Sequence[int]
    since: int | list[int] | None = None  # None for the span's stop

    closes_attention = True

    @property
    def first_block(self) -> int:
        return min(self.layers) - 1

    @property
    def name(self) -> str:
        return "The knock-out"

    def counts(self) -> dict[str, int]:
        return super().counts() | ({"values of since": len(self.since)} if isinstance(self.since, list) else {})

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.has_entries_for(row.number):
            (start, stop), since = self._closed(row)
            if start == 0 and since < stop:
                raise HookscopeError(
                    f"{place}: token {since} could attend to nothing at all. Give since= from {stop} on."
                )

    def fork(self, row: RowInfo) -> Fork:
        span, since = self._closed(row)
        return Fork(since, self.first_block, (id(self), span))

    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        starts, stops = np.zeros(size, np.int64), np.zeros(size, np.int64)
        for placement in placements:
            if self.serves(placement.row.number):
                span, since = self._closed(placement.row)
                _, blind = placement.between(since, OPEN_END)
                starts[blind], stops[blind] = span
        return Placed(knock_outs=[PlacedKnockOut(self.layers, Indices(starts), Indices(stops))])

    def _closed(self, row: RowInfo) -> tuple[Range, int]:
        """The span, and the first token that cannot attend to it."""
        span = self.span(row)
        assert span is not None
        since = self.since[self.entry(row.number)] if isinstance(self.since, list) else self.since
        return span, span[1] if since is None else row.after_cut(since)
