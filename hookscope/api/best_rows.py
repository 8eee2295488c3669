"""Keep each unit's highest values, from different rows, while the rows go by."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.examples import AFTER, BEFORE
from hookscope.analysis.lines import UNKNOWN
from hookscope.api.read import not_a_number
from hookscope.api.unit_readers import UnitReader
from hookscope.core.devices import Copies, uploaded
from hookscope.core.layers import Key
from hookscope.core.positions import ROLES, Pick
from hookscope.core.rows import Row, vector_offsets
from hookscope.hooks.readers import ReaderSink, Values

_EMPTY = np.iinfo(np.int64).min
_LAST_ROW = (1 << 32) - 1


def _packed(values: np.ndarray, row: int) -> np.ndarray:
    """Make whole numbers that sort by value, and among equal values with the earlier row above."""
    bits = (values + np.float32(0)).view(np.int32)  # without a negative zero
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | (_LAST_ROW - row)


def _unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = (keys >> 32).astype(np.int32)
    values = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(np.float32)
    return np.where(keys == _EMPTY, np.nan, values), np.where(keys == _EMPTY, -1, _LAST_ROW - (keys & _LAST_ROW))


class BestRows:
    """Each unit's k best rows so far, in no order. Offering the same row's values twice changes nothing."""

    def __init__(self, units: int, k: int, above_zero_only: bool) -> None:
        self.keys, self.positions = np.full((units, k), _EMPTY), np.full((units, k), UNKNOWN, np.int32)
        self.about = np.full((units, k, BEFORE + AFTER + 3), UNKNOWN, np.int32)
        self._floor = np.finfo(np.float32).smallest_subnormal if above_zero_only else -np.inf
        self._least = np.full(units, self._floor, np.float32)  # that can still get in
        self.tokens, self.above_zero = 0, np.zeros(units, np.int64)

    def offer(
        self, row: int, first: int, highest: np.ndarray, positions_of: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Take the highest values among some of a row's tokens, for the units from `first` on.

        `positions_of` finds their tokens, and is asked only for those that get in.
        """
        places = np.flatnonzero(highest >= self._least[first : first + len(highest)])
        new, held = _packed(highest[places], row), self.keys.take(first + places, 0)
        is_own = (held & _LAST_ROW) == _LAST_ROW - row
        ranks = np.where(is_own.any(1), is_own.argmax(1), held.argmin(1))
        if (better := new > held[np.arange(len(places)), ranks]).any():
            units, ranks = first + places[better], ranks[better]
            self.keys[units, ranks], self.positions[units, ranks] = new[better], positions_of(places[better])
            self._least[units] = np.fmax(_unpacked(self.keys.take(units, 0).min(1))[0], self._floor)

    def ranked(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Give the examples' values, rows, positions and descriptions, from each unit's highest."""
        order = np.argsort(~self.keys, axis=1)
        keys, positions = (np.take_along_axis(one, order, 1) for one in (self.keys, self.positions))
        return *_unpacked(keys), positions, self.about[np.arange(len(order))[:, None], order]

    def describe(self, rows: list[Row]) -> None:
        """Note the message, the role and the tokens around the examples that these rows have given."""
        numbers = (_LAST_ROW - (self.keys & _LAST_ROW)).ravel()
        places = np.flatnonzero((numbers >= rows[0].number) & (numbers <= rows[-1].number))
        places = places[np.argsort(numbers[places])]
        bounds = np.searchsorted(numbers[places], [row.number for row in rows])
        for row, own in zip(rows, np.split(places, bounds[1:])):
            positions, ids = self.positions.ravel()[own], np.pad(row.ids, (BEFORE, AFTER), constant_values=UNKNOWN)
            roles = np.array([*(ROLES.index(text.role) for text in row.roles or ()), UNKNOWN])[row.texts_at(positions)]
            around = np.lib.stride_tricks.sliding_window_view(ids, BEFORE + 1 + AFTER)[positions]
            about = self.about.reshape(self.keys.size, -1)
            about[own, 0], about[own, 1], about[own, 2:] = row.messages_at(positions), roles, around


class ChosenUnits:
    """Picks some of a reader's units out of each layer's values. `columns` are their places among all, ascending."""

    def __init__(self, reader: UnitReader, columns: np.ndarray) -> None:
        self._reader, self.firsts, self._within = reader, dict[Key, int](), dict[Key, Copies]()
        ends = np.cumsum([len(reader.units[key]) for key in reader.keys])
        for key, end in zip(reader.keys, ends):
            self.firsts[key], stop = np.searchsorted(columns, [start := end - len(reader.units[key]), end]).tolist()
            if stop - self.firsts[key] < end - start:
                self._within[key] = Copies(torch.from_numpy(columns[self.firsts[key] : stop] - start))

    def of(self, key: Key, values: Values) -> Tensor:
        found = self._reader.finished(values[0]).float()
        return found.index_select(1, self._within[key].on(found.device)) if key in self._within else found


class Offers(ReaderSink):
    """The sink of one window. Of each slice, only each row's highest values leave the device."""

    def __init__(self, reader: UnitReader, rows: list[Row], chosen: ChosenUnits, best: BestRows) -> None:
        super().__init__(reader)
        self._rows, self._chosen, self._best, self._offsets = rows, chosen, best, vector_offsets(rows)
        self._positions = np.concatenate([row.wanted_positions for row in rows])
        self._above_zero: dict[Key, Tensor] = {}

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        found, order = self._chosen.of(key, values), np.argsort(pick.slots)
        index, slots = pick.index[order], pick.slots[order]
        homes = np.searchsorted(self._offsets, slots, "right") - 1
        for pairs in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(homes)) + 1) if found.shape[1] else ():
            tokens, row = index[pairs], self._rows[homes[pairs[0]]].number
            together = tokens[-1] - tokens[0] == len(tokens) - 1
            of_row = found[tokens[0] : tokens[-1] + 1] if together else found[uploaded(tokens, found.device)]
            counts = torch.gt(of_row, 0, out=torch.empty_like(of_row)).sum(0).int()  # as floats, which sum far quicker
            self._above_zero[key] = counts + self._above_zero.get(key, 0)
            if np.isnan(highest := of_row.amax(0).cpu().numpy()).any():
                raise not_a_number(row)
            positions_of = partial(_positions_of_highest, of_row, self._positions[slots[pairs]])
            self._best.offer(row, self._chosen.firsts[key], highest, positions_of)

    def clear(self) -> None:
        self._above_zero.clear()

    def finish(self) -> None:
        self._best.describe(self._rows)
        self._best.tokens += len(self._positions)
        for key, counts in self._above_zero.items():
            self._best.above_zero[self._chosen.firsts[key] :][: len(counts)] += counts.cpu().numpy()


def _positions_of_highest(values: Tensor, positions: np.ndarray, units: np.ndarray) -> np.ndarray:
    return positions[values.T[uploaded(units, values.device)].argmax(1).cpu().numpy()]
