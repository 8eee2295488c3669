"""Interventions that change a site's value at some tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import OPEN_END, Pick, Placement, Range, RowInfo, Tokens
from hookscope.core.sites import RESID, unit_name
from hookscope.hooks.interventions import Fork, Intervention
from hookscope.hooks.placed import Placed, PlacedEdit


@dataclass(eq=False, kw_only=True)
class Edit(Intervention):
    """Knows where and at which tokens. A subclass says what becomes of their states."""

    layer: int
    tokens: Tokens
    site: str = RESID
    module: str | None = None  # the name of the one that a glob matched
    per_row: bool = False  # whether rows are changed in different ways

    @abstractmethod
    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        """New values for `states`, [tokens, width], which are a copy. Each token comes with its number from `slots`."""

    def slots(self, row: RowInfo, first: int, count: int) -> np.ndarray:
        """For `count` of a row's edited tokens from its `first` on, the numbers that `changed` gets."""
        return np.full(count, self.entry(row.number) if self.per_row else 0)

    def ranges(self, row: RowInfo) -> list[Range]:
        return self.tokens.edited(row, self.span(row))

    @property
    def needs_roles(self) -> bool:
        return bool(self.tokens.roles)

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.needs_roles and not Edit.ranges(self, row):
            raise HookscopeError(
                f"{place}: the model sees no text of the role {self.tokens.name!r}, so the edit would not act. Run "
                "this row outside the edit."
            )

    @property
    def name(self) -> str:
        return f"The edit at layer {self.layer}"

    @property
    def action(self) -> str:
        """The name of the call that makes such an edit."""
        return "edit"

    @property
    def description(self) -> str:
        return f"{self.action} {self.site}.{self.layer}, tokens {self.tokens.name}"

    @property
    def key(self) -> Key:
        return self.site, self.layer

    @property
    def targets(self) -> dict[Key, str | None]:
        return {self.key: self.module}

    @property
    def first_block(self) -> int:
        """What is inside a block is named by the layer after it."""
        return self.layer if self.site == RESID else max(self.layer - 1, 0)

    def acts_in(self, blocks: Sequence[int]) -> bool:
        return self.first_block in blocks

    def fork(self, row: RowInfo) -> Fork | None:
        if self.tokens.whole_row and not self.per_row and self.rows is None:  # alike for all
            return None
        ranges = self.ranges(row)
        return Fork(ranges[0][0], self.first_block, (id(self), *ranges, row.number if self.per_row else None))

    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        index, slots = self.tokens_and_slots(placements)
        tokens, first_seen = np.unique(index, return_index=True)  # rows may share a token
        return Placed([PlacedEdit(self.key, Pick(tokens, slots[first_seen]), self.changed)])

    def tokens_and_slots(self, placements: Sequence[Placement]) -> tuple[np.ndarray, np.ndarray]:
        """Of one row after another."""
        index, slots = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for placement in placements:
            before = 0
            for start, stop in self.ranges(placement.row) if self.serves(placement.row.number) else ():
                first, tokens = placement.between(start, stop)
                index.append(tokens)
                slots.append(self.slots(placement.row, before + first - start, len(tokens)))
                before += stop - start
        return np.concatenate(index), np.concatenate(slots)


@dataclass(eq=False, kw_only=True)
class StateEdit(Edit):
    """Add to a site's value, or replace it."""

    operation: Literal["add", "replace"]
    values: Tensor  # [vectors, width]
    scale: float = 1.0
    offsets: list[int] | None = None  # with a vector for each token: where each row's start, [rows + 1]
    _copies: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict, repr=False)

    @property
    def action(self) -> str:
        return "steer" if self.operation == "add" else "patch"

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        self.check_width(states.shape[-1])
        values = self.values_for(states)[slots]
        return states + self.scale * values if self.operation == "add" else values

    def slots(self, row: RowInfo, first: int, count: int) -> np.ndarray:
        return super().slots(row, first, count) if self.offsets is None else self._own_vectors(row)[first:][:count]

    def ranges(self, row: RowInfo) -> list[Range]:
        """An open end lasts for as long as there are vectors."""
        *earlier, (start, stop) = ranges = super().ranges(row)
        if self.offsets is None:
            return ranges
        left = len(self._own_vectors(row)) - sum(high - low for low, high in earlier)
        return [*earlier, (start, min(stop, start + left))]

    def fork(self, row: RowInfo) -> Fork | None:
        return super().fork(row) if self.scale else None

    def counts(self) -> dict[str, int]:
        if self.offsets is not None:
            return super().counts() | {"lists of vectors": len(self.offsets) - 1}
        return super().counts() | ({"vectors": len(self.values)} if self.per_row else {})

    def check_width(self, width: int) -> None:
        if self.values.shape[-1] != width:
            where = "residual stream" if self.site == RESID else f"site {self.site!r}"
            raise HookscopeError(
                f"The vector for layer {self.layer} has width {self.values.shape[-1]}, but the model's {where} has "
                f"width {width}. Take the vector from this model."
            )

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.offsets is not None and self.has_entries_for(row.number):
            ranges, given = super().ranges(row), len(self._own_vectors(row))
            needed = sum((row.prompt_length if stop == OPEN_END else stop) - start for start, stop in ranges)
            if given < needed or (given > needed and ranges[-1][1] != OPEN_END):
                raise HookscopeError(
                    f"{place}: the patch has {given} vectors for {needed} tokens. Give one for each token."
                )

    def values_for(self, state: Tensor) -> Tensor:
        """On the state's device. They are cast before they move, since a Mac's GPU has no float64."""
        kind = state.device, torch.promote_types(state.dtype, torch.float32)
        if self.values.requires_grad:  # a vector that is being trained changes between calls
            return self.values.to(kind[1]).to(state.device)
        if kind not in self._copies:
            self._copies[kind] = self.values.to(kind[1]).to(state.device)
        return self._copies[kind]

    def _own_vectors(self, row: RowInfo) -> np.ndarray:
        assert self.offsets is not None
        return np.arange(self.offsets[self.entry(row.number)], self.offsets[self.entry(row.number) + 1])


@dataclass(eq=False, kw_only=True)
class UnitAblation(Edit):
    """Give some of a block's heads or neurons a fixed value."""

    units: list[int]
    values: Tensor  # [units, size of one]

    @property
    def action(self) -> str:
        return "ablate"

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        by_unit = states.unflatten(1, (-1, self.values.shape[1]))
        if max(self.units) >= by_unit.shape[1]:
            raise HookscopeError(
                f"There is no unit {unit_name(self.layer, max(self.units))!r}: the {self.site} of that block count "
                f"from 0 to {by_unit.shape[1] - 1}."
            )
        by_unit[:, uploaded(self.units, states.device)] = uploaded(self.values.to(states.dtype), states.device)
        return states
