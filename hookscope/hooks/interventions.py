"""Changes to a model's computation: what each does, to which tokens, and from where on a row differs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import OPEN_END, Indices, Pick, Placement, Range, RowInfo, Span, Tokens, checked_span


@dataclass(frozen=True)
class Fork:
    """From this token and this block on, a row is computed apart from all rows that lack the same fork."""

    token: int
    block: int  # counted from 0
    cause: Hashable


@dataclass(eq=False, kw_only=True)
class Intervention(ABC):
    """A list in any field has an entry for each row that is served; anything else serves all alike."""

    spans: Span | list[Span] | None = None
    rows: range | None = None  # the rows that it serves; None for all

    @property
    @abstractmethod
    def name(self) -> str:
        """For messages."""

    @abstractmethod
    def fork(self, row: RowInfo) -> Fork | None:
        """Where a row that it serves first differs, if that can set it apart from another."""

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Equal for interventions that do the same."""

    def serves(self, number: int) -> bool:
        return self.rows is None or number in self.rows

    def entry(self, number: int) -> int:
        return number - (self.rows.start if self.rows else 0)

    def given_span(self, number: int) -> Span | None:
        """None for a row past the list, which `check_count` reports once the rows are counted."""
        if not isinstance(self.spans, list):
            return self.spans
        return self.spans[self.entry(number)] if self.entry(number) < len(self.spans) else None

    def span(self, row: RowInfo) -> Range | None:
        given = self.given_span(row.number)
        if given in row.located_spans:
            return row.located_spans[given]
        if isinstance(given, str):
            raise HookscopeError(
                f"Row {row.number}: hookscope does not see the text of your own calls, so it cannot find the span "
                f"{given!r:.80}. Give (start, stop) of real tokens."
            )
        return given

    def counts(self) -> dict[str, int]:
        """The length of each list that needs an entry a row."""
        return {"spans": len(self.spans)} if isinstance(self.spans, list) else {}

    def has_entries_for(self, number: int) -> bool:
        return all(self.entry(number) < count for count in self.counts().values())

    def check_count(self, rows: int) -> None:
        for what, count in self.counts().items():
            if self.rows is None and count != rows:
                raise HookscopeError(
                    f"{self.name} has {count} {what}, but there are {rows} rows, so row {min(count, rows)} has no "
                    "match. Give one for each row."
                )

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        """`length` counts the tokens that are known: the prompt's, and those of an answer to score."""
        if (span := self.span(row)) is not None:
            checked_span(span, length, place)


@dataclass(eq=False, kw_only=True)
class StateEdit(Intervention):
    """Add to a site's value, or replace it."""

    layer: int
    operation: Literal["add", "replace"]
    values: Tensor  # [vectors, hidden]
    tokens: Tokens
    site: str = "resid"
    scale: float = 1.0
    per_row: bool = False  # a vector for each row, in place of one for all
    offsets: list[int] | None = None  # with a vector for each token: where each row's start, [rows + 1]
    _copies: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return f"The edit at layer {self.layer}"

    @property
    def key(self) -> Key:
        return self.site, self.layer

    def counts(self) -> dict[str, int]:
        if self.offsets is not None:
            return super().counts() | {"lists of vectors": len(self.offsets) - 1}
        return super().counts() | ({"vectors": len(self.values)} if self.per_row else {})

    def check_width(self, hidden: int) -> None:
        if self.values.shape[-1] != hidden:
            raise HookscopeError(
                f"The vector for layer {self.layer} has width {self.values.shape[-1]}, but the model's residual "
                f"stream has width {hidden}. Take the vector from this model."
            )

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.offsets is not None and self.has_entries_for(row.number):
            start, stop = self.tokens.range(row.prompt_length, self.span(row))
            needed, given = (row.prompt_length if stop == OPEN_END else stop) - start, len(self._own_vectors(row))
            if given < needed or (given > needed and stop != OPEN_END):
                raise HookscopeError(
                    f"{place}: the patch has {given} vectors for {needed} tokens. Give one for each token."
                )

    def range(self, row: RowInfo) -> Range:
        start, stop = self.tokens.range(row.prompt_length, self.span(row))
        return (start, stop) if self.offsets is None else (start, min(stop, start + len(self._own_vectors(row))))

    def fork(self, row: RowInfo) -> Fork | None:
        alike_for_all = self.tokens.name == "all" and not self.per_row and self.rows is None
        if self.scale == 0 or alike_for_all:
            return None
        start, stop = self.range(row)
        block = self.layer if self.site == "resid" else self.layer - 1
        return Fork(start, block, (id(self), stop, row.number if self.per_row else None))

    def place(self, placements: Sequence[Placement]) -> "PlacedEdit":
        index, slots = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for placement in placements:
            row = placement.row
            if self.serves(row.number):
                start, stop = self.range(row)
                first, tokens = placement.between(start, stop)
                index.append(tokens)
                if self.offsets is None:
                    slots.append(np.full(len(tokens), self.entry(row.number) if self.per_row else 0))
                else:
                    slots.append(self._own_vectors(row)[first - start :][: len(tokens)])
        tokens, first_seen = np.unique(np.concatenate(index), return_index=True)  # rows may share a token
        return PlacedEdit(self, Pick(tokens, np.concatenate(slots)[first_seen]))

    def values_for(self, state: Tensor) -> Tensor:
        """On the state's device. They are cast before they move, since a Mac's GPU has no float64."""
        kind = state.device, torch.promote_types(state.dtype, torch.float32)
        if self.values.requires_grad:  # a vector that is being trained changes between calls
            return self.values.to(kind[1]).to(state.device)
        if kind not in self._copies:
            self._copies[kind] = self.values.to(kind[1]).to(state.device)
        return self._copies[kind]

    def fingerprint(self) -> bytes:
        settings: tuple = (self.layer, self.operation == "replace", self.tokens.name == "all", self.scale)
        if self.site != "resid" or self.tokens.name not in ("all", "last") or self.offsets:
            settings += (self.site, self.tokens.name, self.spans, self.offsets)
        return repr(settings).encode() + self.values.detach().cpu().float().numpy().tobytes()

    def _own_vectors(self, row: RowInfo) -> np.ndarray:
        assert self.offsets is not None
        return np.arange(self.offsets[self.entry(row.number)], self.offsets[self.entry(row.number) + 1])


@dataclass
class PlacedEdit:
    """An edit with its tokens in one call, each paired with a row of its values."""

    edit: StateEdit
    pick: Pick

    def within(self, tokens: np.ndarray) -> "PlacedEdit":
        return PlacedEdit(self.edit, self.pick.within(tokens))

    def apply(self, state: Tensor) -> Tensor:
        """A changed copy of `state`, [..., hidden]; or `state` itself where nothing changes."""
        edit = self.edit
        edit.check_width(state.shape[-1])
        if edit.scale == 0 or not len(self.pick):
            return state
        index, slots = self.pick.on(state.device)
        flat, values = state.flatten(0, -2), edit.values_for(state)[slots]
        if edit.operation == "add":
            values = flat[index] + edit.scale * values
        return flat.index_copy(0, index, values.to(state.dtype)).view_as(state)


@dataclass(eq=False, kw_only=True)
class KnockOut(Intervention):
    """In the blocks that make `layers`, the tokens from `since` on cannot attend to the span."""

    layers: Sequence[int]
    since: int | list[int] | None = None  # None for the span's stop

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
        return Fork(since, min(self.layers) - 1, (id(self), span))

    def place(self, placements: Sequence[Placement], size: int) -> "PlacedKnockOut":
        """`size` is the number of tokens in the call."""
        starts, stops = np.zeros(size, np.int64), np.zeros(size, np.int64)
        for placement in placements:
            if self.serves(placement.row.number):
                span, since = self._closed(placement.row)
                _, blind = placement.between(since, OPEN_END)
                starts[blind], stops[blind] = span
        return PlacedKnockOut(self.layers, Indices(starts), Indices(stops))

    def fingerprint(self) -> bytes:
        return repr(("knock-out", list(self.layers), self.spans, self.since)).encode()

    def _closed(self, row: RowInfo) -> tuple[Range, int]:
        """The span, and the first token that cannot attend to it."""
        span = self.span(row)
        assert span is not None
        since = self.since[self.entry(row.number)] if isinstance(self.since, list) else self.since
        return span, span[1] if since is None else since


@dataclass
class PlacedKnockOut:
    """For each token of one call, the positions that it cannot attend to. An empty range for most."""

    layers: Sequence[int]
    starts: Indices
    stops: Indices

    def first_hidden(self, low: int, high: int) -> int:
        """The earliest position that is hidden from any of these tokens of the call. There has to be one."""
        return int(self.starts.values[low:high][self.stops.values[low:high] > 0].min())

    def hides(self, tokens: Tensor, key_positions: Tensor) -> Tensor:
        """[..., tokens, keys], from indices of the call's tokens and the keys' positions, [..., keys]."""
        starts, stops = (ends.on(tokens.device)[tokens, None] for ends in (self.starts, self.stops))
        return (key_positions[..., None, :] >= starts) & (key_positions[..., None, :] < stops)


def place_all(
    interventions: Sequence[Intervention], placements: Sequence[Placement], size: int
) -> tuple[list[PlacedEdit], list[PlacedKnockOut]]:
    edits = [one.place(placements) for one in interventions if isinstance(one, StateEdit)]
    return edits, [one.place(placements, size) for one in interventions if isinstance(one, KnockOut)]
