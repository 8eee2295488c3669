"""The work that the engine is given: rows, what to read from them, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from hookscope.core.hashing import value_hash
from hookscope.core.positions import Path, Pick, Placement
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row, vector_offsets
from hookscope.engine.kv_cache import KVCache
from hookscope.hooks.interventions import Fork, Intervention
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Sink
from hookscope.hooks.taps import Taps
from hookscope.model.blocks import Stack
from hookscope.model.calls import input_device
from hookscope.model.spec import ModelSpec
from hookscope.model.split import Team


@dataclass
class HookedModel:
    stack: Stack
    spec: ModelSpec
    taps: Taps
    team: Team

    @cached_property
    def heads(self) -> int:
        return getattr(self.stack.config, "num_attention_heads", 0)

    @cached_property
    def on_accelerator(self) -> bool:
        return input_device(self.stack).type != "cpu"

    def all_heads(self, values: Tensor, axis: int) -> Tensor:
        """From the values of the heads that this process holds."""
        return self.team.all_heads(values, axis, self.heads)

    def require_same_rows(self, rows: Sequence[Row], *more: object) -> None:
        """In all of the team."""
        own = ((one.ids, one.answer, one.wanted, one.scattered, one.span) for row in rows for one, _ in row.sides)
        self.team.require_same(lambda: value_hash([*own, *more]), "prompts or options")


@dataclass
class Patterns:
    """Where some heads of one row look."""

    places: dict[int, dict[int, int]]  # for each layer and head, its place in `weights`
    weights: Tensor  # [heads, wanted tokens, all tokens], zeros at first


@dataclass
class Readout:
    """Each row's wanted tokens go to the sink for every site and layer: one slot a token, or one for each mean."""

    sites: Sites
    sink: Sink
    pooled: bool = False
    patterns: Patterns | None = None  # which the site `attention` then fills, in place of giving shares to the sink


Work = tuple[list[Row], Readout]


@dataclass
class Job:
    rows: list[Row]
    slots: np.ndarray  # where each row's first vector goes
    readout: Readout
    interventions: Sequence[Intervention] = ()
    advance: Advance = no_progress
    past: KVCache | None = None  # for the block-wise plan

    @classmethod
    def of(
        cls,
        rows: list[Row],
        readout: Readout,
        interventions: Sequence[Intervention] = (),
        advance: Advance = no_progress,
    ) -> "Job":
        slots = vector_offsets(rows, readout.pooled)[:-1]
        return cls(rows, slots, readout, interventions, advance)

    def only(self, chosen: Sequence[int]) -> "Job":
        return replace(self, rows=[self.rows[n] for n in chosen], slots=self.slots[list(chosen)])

    def pick(self, paths: Sequence[Path]) -> Pick:
        wanted = [
            path[slice(*row.wanted)] if row.scattered is None else path[:][row.scattered]
            for path, row in zip(paths, self.rows)
        ]
        if not self.readout.pooled:
            return Pick.of(wanted, self.slots, pooled=False)
        means = [mean for own, row in zip(wanted, self.rows) for mean in np.split(own, np.cumsum(row.mean_sizes)[:-1])]
        slots = [first + n for first, row in zip(self.slots, self.rows) for n in range(len(row.mean_sizes))]
        return Pick.of(means, slots, pooled=True)

    def placements(self, paths: Sequence[Path]) -> list[Placement]:
        return [Placement(row, path) for row, path in zip(self.rows, paths)]

    def forks(self) -> list[list[Fork]]:
        return forks_of(self.rows, self.interventions)


def forks_of(rows: Sequence[Row], interventions: Sequence[Intervention]) -> list[list[Fork]]:
    """Each row's forks, as far as they lie within its tokens."""
    forks = [[one.fork(row) for one in interventions if one.serves(row.number)] for row in rows]
    return [[fork for fork in own if fork and fork.token < len(row.ids)] for row, own in zip(rows, forks)]
