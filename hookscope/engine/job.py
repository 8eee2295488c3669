"""The work that the engine is given: rows, what to read from them, and what to change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hookscope.core.positions import Path, Pick, Placement, Range, RowInfo, slot_offsets
from hookscope.hooks.interventions import Fork, Intervention
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Sink
from hookscope.hooks.taps import Taps
from hookscope.model.blocks import Stack
from hookscope.model.spec import ModelSpec

Advance = Callable[[float], None]  # takes the tokens done since the last call


def no_progress(_done: float) -> None:
    pass


class Unsupported(Exception):
    """The model does something that a plan cannot follow. The message is the reason."""


@dataclass
class HookedModel:
    stack: Stack
    spec: ModelSpec
    taps: Taps


@dataclass(kw_only=True)
class Row(RowInfo):
    ids: np.ndarray
    wanted: Range  # the tokens to read
    span: Range | None = None  # that the site `attention` looks at
    answer: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # to score; `ids` has all but its last
    record: dict[str, Any] = field(default_factory=dict)  # the user's columns
    added_columns: dict[str, int] = field(default_factory=dict)  # ours

    @classmethod
    def of(cls, number: int, prompt: Sequence[int] | np.ndarray, answer: Sequence[int] | np.ndarray = ()) -> "Row":
        """Wanted are the tokens that predict the answer's, or without one the prompt's last."""
        ids = np.concatenate([prompt, answer[:-1]]).astype(np.int32)
        wanted = len(prompt) - 1, len(ids)
        return cls(number=number, prompt_length=len(prompt), ids=ids, wanted=wanted, answer=np.array(answer, np.int32))

    def variant(self, number: int) -> "Row":
        """The same tokens as another row, for an intervention to tell apart."""
        return replace(self, number=number)


@dataclass
class Readout:
    """Each row's wanted tokens go to the sink for every site and layer: one slot a token, or one for their mean."""

    sites: Sites
    sink: Sink
    pooled: bool = False


@dataclass
class Job:
    rows: list[Row]
    slots: np.ndarray  # where each row's first vector goes
    readout: Readout
    interventions: Sequence[Intervention] = ()
    advance: Advance = no_progress

    @classmethod
    def of(
        cls,
        rows: list[Row],
        readout: Readout,
        interventions: Sequence[Intervention] = (),
        advance: Advance = no_progress,
    ) -> "Job":
        slots = slot_offsets([row.wanted for row in rows], readout.pooled)[:-1]
        return cls(rows, slots, readout, interventions, advance)

    def only(self, chosen: Sequence[int]) -> "Job":
        return replace(self, rows=[self.rows[n] for n in chosen], slots=self.slots[list(chosen)])

    def pick(self, paths: Sequence[Path]) -> Pick:
        wanted = [path[slice(*row.wanted)] for path, row in zip(paths, self.rows)]
        return Pick.of(wanted, self.slots, self.readout.pooled)

    def placements(self, paths: Sequence[Path]) -> list[Placement]:
        return [Placement(row, path) for row, path in zip(self.rows, paths)]

    def forks(self) -> list[list[Fork]]:
        return forks_of(self.rows, self.interventions)


def forks_of(rows: Sequence[Row], interventions: Sequence[Intervention]) -> list[list[Fork]]:
    """Each row's forks, as far as they lie within its tokens."""
    forks = [[one.fork(row) for one in interventions if one.serves(row.number)] for row in rows]
    return [[fork for fork in own if fork and fork.token < len(row.ids)] for row, own in zip(rows, forks)]
