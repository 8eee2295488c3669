"""Keep each unit's highest values, from different rows, while the rows go by."""

from collections.abc import Callable

import numpy as np

from hookscope.analysis.examples import AFTER, BEFORE
from hookscope.analysis.lines import UNKNOWN
from hookscope.core.positions import ROLES
from hookscope.core.rows import Row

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
        self.least = np.full(units, self._floor, np.float32)  # that can still get in
        self.tokens, self.above_zero = 0, np.zeros(units, np.int64)

    def offer(
        self, row: int, units: np.ndarray, highest: np.ndarray, positions_of: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Take these units' highest values among some of a row's tokens.

        `positions_of` finds the tokens of some places in `units`, and is asked only for those that get in.
        """
        places = np.flatnonzero(highest >= self.least[units])
        new, held = _packed(highest[places], row), self.keys.take(units[places], 0)
        is_own = (held & _LAST_ROW) == _LAST_ROW - row
        ranks = np.where(is_own.any(1), is_own.argmax(1), held.argmin(1))
        if (better := new > held[np.arange(len(places)), ranks]).any():
            units, ranks = units[places[better]], ranks[better]
            self.keys[units, ranks], self.positions[units, ranks] = new[better], positions_of(places[better])
            self.least[units] = np.fmax(_unpacked(self.keys.take(units, 0).min(1))[0], self._floor)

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
