"""The effects of patching one thing at a time from a source into its target: measured, or to first order.

A cell is a layer and a column: a token, or a unit at all of the patched tokens.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.core.positions import Pick, Range, RowInfo, Tokens
from hookscope.core.progress import bar
from hookscope.core.rows import Row
from hookscope.core.sites import OF_UNITS
from hookscope.engine.backward import gradient_not_finite
from hookscope.engine.engine import Engine
from hookscope.engine.gradients import Gradients
from hookscope.engine.job import Readout
from hookscope.engine.logprobs import score_rows
from hookscope.hooks.edits import Edit
from hookscope.hooks.sites import Sites
from hookscope.text.texts import common_start

_NUMBERS_AT_ONCE = 1 << 24  # of the pairs' states
_ROWS_AT_ONCE = 4096

States = dict[Key, Tensor]  # of the changing tokens of some pairs, one pair after another


@dataclass
class Pair:
    source: Row
    target: Row
    taken: Range
    patched: Range

    def __len__(self) -> int:
        return self.patched[1] - self.patched[0]

    @property
    def changing(self) -> int:
        """How many of the last patched tokens count: before the prompts first differ, their states are the same."""
        same = common_start(self.source.ids, self.target.ids) if self.taken == self.patched else 0
        return int(np.clip(self.patched[1] - same, 1, len(self)))

    def rows(self) -> list[Row]:
        """The source and the target, each wanting the changing tokens."""
        ends = (self.source, self.taken[1]), (self.target, self.patched[1])
        return [replace(row, wanted=(stop - self.changing, stop)) for row, stop in ends]


@dataclass(eq=False, kw_only=True)
class _Patches(Edit):
    """Each row gets one unit of its span from `values`. A site without units is one unit."""

    values: Tensor  # [vectors, units, size of one]
    firsts: list[int]  # for each row, the vector for its span's first token
    units: list[int]

    def slots(self, row: RowInfo, first: int, count: int) -> np.ndarray:
        entry = self.entry(row.number)
        return (self.firsts[entry] + first + np.arange(count)) * self.values.shape[1] + self.units[entry]

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        self.values = values = self.values.to(states.device)
        tokens = torch.arange(len(slots), device=slots.device)
        states.view(-1, *values.shape[1:])[tokens, slots % values.shape[1]] = values.flatten(0, 1)[slots].to(states)
        return states


class Patching:
    """`effects`, [pairs, layers, columns], fills as cells are estimated and measured. Tokens align at their end."""

    def __init__(self, engine: Engine, sites: Sites, pairs: list[Pair], progress: bool) -> None:
        self._engine, self._sites, self._pairs, self._progress = engine, sites, pairs, progress
        widths = engine.proof(sites).widths
        self._by_unit = sites.keys[0][0] in OF_UNITS
        self._unit_size = sites.head_size or 1
        columns = max(widths.values()) // self._unit_size if self._by_unit else max(map(len, pairs))
        self.effects = np.full((len(pairs), len(sites.keys), columns), np.nan)
        for n, pair in enumerate(pairs):
            for row, key in enumerate(sites.keys):
                self.effects[
                    n, row, slice(widths[key] // self._unit_size) if self._by_unit else slice(-len(pair), None)
                ] = 0
        self.measured = np.zeros(self.effects.shape[1:], bool)
        self._groups = list(_groups(pairs, sum(widths.values())))
        self._latest: dict[range, list[States]] = {}
        self._unpatched: dict[int, np.ndarray] = {}  # each pair's metric after its source and after its target

    def unpatched(self) -> np.ndarray:
        """The metric after each pair's source and after its target, [pairs, 2]."""
        self._metric([], [], range(len(self._pairs)))
        return np.array([self._unpatched[n] for n in range(len(self._pairs))])

    def estimate(self, chunk_tokens: int | None) -> None:
        """All cells at once: the gradient at the target's states, times the way from there to the source's."""
        gradients = Gradients(self._engine, self._sites, chunk_tokens)
        with bar(self._progress, "Estimating", sum(len(pair.target.ids) for pair in self._pairs), "tokens") as advance:
            for group in self._groups:
                sources, targets = self._states(group, 2)
                sink = _Products({key: sources[key].float() - targets[key] for key in sources}, self._unit_size)
                gradients.run([self._pairs[n].rows()[1] for n in group], Readout(self._sites, sink), (), advance)
                for row, key in enumerate(self._sites.keys):
                    for n, own in zip(group, sink.values[key].split([self._pairs[n].changing for n in group])):
                        if self._by_unit:
                            self.effects[n, row, : own.shape[1]] = own.sum(0).numpy()
                        else:
                            self.effects[n, row, -len(own) :] = own.sum(1).numpy()

    def measure(self, cells: np.ndarray) -> None:
        """`cells` is a mask, [layers, columns]."""
        with bar(self._progress, "Patching", cells.sum() * len(self._pairs), "patches") as advance:
            for group in self._groups:
                todo = [
                    (n, *cell) for n in group for cell in np.argwhere(cells & np.isfinite(self.effects[n])).tolist()
                ]
                for start in range(0, len(todo), _ROWS_AT_ONCE):
                    self._measure(group, todo[start : start + _ROWS_AT_ONCE])
                    advance(min(_ROWS_AT_ONCE, len(todo) - start))
        self.measured |= cells

    def _measure(self, group: range, todo: Sequence[tuple[int, ...]]) -> None:
        """An edit serves consecutive rows, so they go by layer."""
        sources, rows, edits, done = self._states(group, 1)[0], list[Row](), [], []
        changing = {n: self._pairs[n].changing for n in group}
        ends = dict(zip(group, itertools.accumulate(changing.values())))
        for layer, cells in itertools.groupby(sorted(todo, key=lambda cell: cell[1]), lambda cell: cell[1]):
            key, spans, firsts, units = self._sites.keys[layer], [], [], []
            for n, _, column in cells:
                pair, self.effects[n, layer, column] = self._pairs[n], 0
                start, stop = self._span(pair, changing[n], key[1], column)
                if start < stop:
                    spans.append((start, stop))
                    firsts.append(ends[n] - (pair.patched[1] - start))
                    units.append(column if self._by_unit else 0)
                    rows.append(pair.target.variant(len(rows)))
                    done.append((n, layer, column))
            values = sources[key].unflatten(1, (-1, self._unit_size) if self._by_unit else (1, -1))
            where = {"site": key[0], "layer": key[1], "rows": range(len(rows) - len(spans), len(rows)), "spans": spans}
            edits.append(
                _Patches(tokens=Tokens("span"), per_row=True, values=values, firsts=firsts, units=units, **where)
            )  # type: ignore[arg-type]
        if rows:
            pairs, layers, columns = np.array(done).T
            self.effects[pairs, layers, columns] = self._metric(rows, edits, pairs.tolist())
            self.effects[pairs, layers, columns] -= [self._unpatched[n][1] for n in pairs]

    def _span(self, pair: Pair, changing: int, layer: int, column: int) -> Range:
        """Those of a cell's tokens that can change the answer. After the last block's attention, none reads another."""
        stop = pair.patched[1] if self._by_unit else pair.patched[1] - (self.effects.shape[2] - 1 - column)
        last_block = pair.target.prompt_length - 1 if layer == self._engine.model.stack.depth else 0
        return max(pair.patched[1] - changing, last_block, 0 if self._by_unit else stop - 1), stop

    def _metric(self, rows: list[Row], edits: list[_Patches], pairs: Iterable[int]) -> np.ndarray:
        """Of `rows`. The pairs' own prompts come along the first time, since they share most of the work."""
        new = sorted(set(pairs) - self._unpatched.keys())
        plain = [row for n in new for row in (self._pairs[n].source, self._pairs[n].target)]
        scores = score_rows(self._engine, rows + [row.variant(n) for n, row in enumerate(plain, len(rows))], edits)
        metric = scores.logprob if scores.difference is None else scores.difference
        self._unpatched |= zip(new, metric[len(rows) :].reshape(-1, 2))
        return metric[: len(rows)]

    def _states(self, group: range, sides: int) -> list[States]:
        """The sources', and with two sides the targets' too. The latest are kept: most data sets are one group."""
        if len(self._latest.get(group, ())) < sides:
            self._latest.clear()
            rows = [self._pairs[n].rows()[side] for side in range(sides) for n in group]
            states = self._engine.states(rows, self._sites)
            self._latest[group] = [{key: states[key].chunk(sides)[side] for key in states} for side in range(sides)]
        return self._latest[group]


class _Products:
    """A sink for gradients, which keeps only their products with `ways`, by token and unit."""

    def __init__(self, ways: States, unit_size: int) -> None:
        self._ways, self._unit_size = ways, unit_size
        self.values = {key: way.new_zeros(len(way), way.shape[1] // unit_size) for key, way in ways.items()}

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        slots, gradients = (tensor.cpu() for tensor in pick.gather(flat))
        products = gradients.float() * self._ways[key][slots]
        if not products.isfinite().all():
            raise gradient_not_finite("method='patch'")
        self.values[key][slots] = products.unflatten(1, (-1, self._unit_size)).sum(2)

    def clear(self) -> None:
        """What was written will be written over."""


def _groups(pairs: list[Pair], width: int) -> Iterator[range]:
    first = size = 0
    for n, pair in enumerate(pairs):
        if n > first and size + pair.changing * width > _NUMBERS_AT_ONCE:
            yield range(first, n)
            first, size = n, 0
        size += pair.changing * width
    yield range(first, len(pairs))
