"""Interventions in attention: keep tokens from attending to a span, or change their scores for it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import format_layers
from hookscope.core.positions import OPEN_END, Indices, Placement, Range, RowInfo, Tokens
from hookscope.hooks.interventions import Fork, Intervention
from hookscope.hooks.placed import Placed, PlacedAttention


@dataclass(eq=False, kw_only=True)
class AttentionEdit(Intervention):
    """Knows the heads and the span. A subclass says whose attention it is, and what becomes of it."""

    heads: Mapping[int, Sequence[int] | None]  # by layer; None for all

    @abstractmethod
    def queries(self, row: RowInfo) -> list[Range]:
        """The tokens whose attention is changed."""

    @property
    def change(self) -> Callable[[Tensor], Tensor] | None:
        """Of the scores. None closes them."""
        return None

    @property
    def first_block(self) -> int:
        return min(self.heads) - 1

    def fork(self, row: RowInfo) -> Fork | None:
        ranges = self.queries(row)
        return Fork(ranges[0][0], self.first_block, (id(self), self.span(row), *ranges)) if ranges else None

    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        starts, stops = np.zeros(size, np.int64), np.zeros(size, np.int64)
        for placement in placements:
            for tokens in self.queries(placement.row) if self.serves(placement.row.number) else ():
                _, own = placement.between(*tokens)
                starts[own], stops[own] = self.keys(placement.row)
        return Placed(attention_edits=[PlacedAttention(self.heads, Indices(starts), Indices(stops), self.change)])

    def keys(self, row: RowInfo) -> Range:
        span = self.span(row)
        assert span is not None
        return span


@dataclass(eq=False, kw_only=True)
class KnockOut(AttentionEdit):
    """The tokens from `since` on cannot attend to the span."""

    since: int | list[int] | None = None  # None for the span's stop

    @property
    def name(self) -> str:
        return "The knock-out"

    @property
    def description(self) -> str:
        return f"knock_out in layers {format_layers(sorted(self.heads))}"

    def counts(self) -> dict[str, int]:
        return super().counts() | ({"values of since": len(self.since)} if isinstance(self.since, list) else {})

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.has_entries_for(row.number):
            (start, stop), ((since, _),) = self.keys(row), self.queries(row)
            if start == 0 and since < stop:
                raise HookscopeError(
                    f"{place}: token {since} could attend to nothing at all. Give since= from {stop} on."
                )

    def queries(self, row: RowInfo) -> list[Range]:
        since = self.since[self.entry(row.number)] if isinstance(self.since, list) else self.since
        return [(self.keys(row)[1] if since is None else row.after_cut(since), OPEN_END)]


@dataclass(eq=False, kw_only=True)
class ScoreEdit(AttentionEdit):
    """The chosen tokens' scores for the span become what the user's function makes of them."""

    function: Callable[[Tensor], Any]
    tokens: Tokens
    _device: torch.device  # on which the function is tried
    results: list[str] = field(init=False)  # of that, which show another function even where no hash sees the change

    @property
    def name(self) -> str:
        return "The edit of attention"

    @property
    def description(self) -> str:
        return f"edit_attention in layers {format_layers(sorted(self.heads))}, tokens {self.tokens.name}"

    @property
    def needs_roles(self) -> bool:
        return bool(self.tokens.roles)

    @property
    def change(self) -> Callable[[Tensor], Tensor]:
        return self._applied

    def queries(self, row: RowInfo) -> list[Range]:
        """Those before the span cannot see it."""
        first = self.keys(row)[0]
        return [(max(start, first), stop) for start, stop in self.tokens.edited(row) if stop > first]

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        super().check_row(row, length, place)
        if self.has_entries_for(row.number) and not self.queries(row):
            raise HookscopeError(
                f"{place}: no token of the kind {self.tokens.name!r} can see the span, so the edit would not act."
            )

    def __post_init__(self) -> None:
        """The engine cuts scores into pieces, and computes shared tokens once."""
        with torch.no_grad():
            scores = _trial_scores(self._device, torch.float32)
            whole, parts = (
                self._applied(scores.clone()),
                [slice(1, None, 2), slice(64), slice(192, None), slice(70, 71)],
            )
            alike = all(_close(self._applied(scores[part].flip(0)).flip(0), whole[part]) for part in parts)
        self.results = [f"{value:.3g}" for value in whole[::8].tolist()]
        if not alike:
            raise HookscopeError(
                f"{self.name} has a function whose result for a score depends on the other scores, or on chance. One "
                "call may hold scores of many heads and rows, or a part of one. Treat each number by itself."
            )

    def for_gradients(self, passes_through: bool) -> Self:
        if passes_through and not self._has_gradient():
            raise HookscopeError(
                f"{self.name} has a function whose gradient is missing or wrong, since it leaves torch or detaches. "
                "Write it in torch, or ask only for gradients after it."
            )
        return self

    def _has_gradient(self) -> bool:
        """Against differences. A few of the scores may lie on kinks."""
        with torch.inference_mode(False), torch.enable_grad():
            scores = _trial_scores(self._device, torch.float32 if self._device.type == "mps" else torch.float64)
            try:
                result = self._applied(scores.requires_grad_().clone())
            except RuntimeError:
                return False
            slope = torch.autograd.grad(result.sum(), scores)[0] if result.requires_grad else torch.zeros_like(scores)
        with torch.no_grad():
            step = 1e-3 * scores.abs().clamp(min=1)
            expected = (self._applied(scores + step) - self._applied(scores - step)) / (2 * step)
        return int((result.isfinite() & ~slope.isclose(expected, 0.02, 0.01)).sum()) <= 3

    def _applied(self, scores: Tensor) -> Tensor:
        if not len(scores):
            return scores
        result = self.function(scores)
        if not isinstance(result, Tensor | np.ndarray) or result.shape != scores.shape:
            found = f"the shape {list(result.shape)}" if hasattr(result, "shape") else f"{result!r:.40}"
            raise HookscopeError(
                f"{self.name} gave its function {len(scores)} scores, and got back {found}. Return one for each."
            )
        return torch.as_tensor(result, dtype=scores.dtype, device=scores.device)


def _trial_scores(device: torch.device, dtype: torch.dtype) -> Tensor:
    """64 each of four sizes."""
    sizes = np.repeat([0.3, 3, 30, 300], 64)
    return torch.tensor(np.random.default_rng(0).normal(0, sizes), dtype=dtype, device=device)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)
