"""The sinks of a search for examples. They offer each row's highest values to the best rows so far."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from hookscope.analysis.autoencoders.autoencoder import Tile
from hookscope.api.best_rows import BestRows
from hookscope.api.features import FeatureReader
from hookscope.api.read import not_a_number
from hookscope.api.unit_readers import UnitReader
from hookscope.core.devices import Copies, uploaded
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.rows import Row, vector_offsets
from hookscope.engine.linear import fastest_linear
from hookscope.hooks.readers import ReaderSink, Values

_TOKENS_AT_ONCE = 1024  # whose active features are held
_MOST_ACTIVE = 1024  # features a token, beyond which a list of the active ones costs more than it saves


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
        return found if (among := self.among(key, found)) is None else found.index_select(1, among)

    def among(self, key: Key, beside: Tensor) -> Tensor | None:
        """Give the chosen units' places in this layer, or None where all are chosen."""
        return self._within[key].on(beside.device) if key in self._within else None


class Offers(ReaderSink):
    """The sink of one window. Of each slice, only each row's highest values leave the device."""

    def __init__(self, reader: UnitReader, rows: list[Row], chosen: ChosenUnits, best: BestRows) -> None:
        super().__init__(reader)
        self._rows, self._chosen, self._best, self._offsets = rows, chosen, best, vector_offsets(rows)
        self._positions = np.concatenate([row.wanted_positions for row in rows])
        self._above_zero = np.zeros_like(best.above_zero)

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        found = self._chosen.of(key, values)
        units = self._chosen.firsts[key] + np.arange(found.shape[1])
        for row, tokens, positions in self._by_row(pick) if len(units) else ():
            together = tokens[-1] - tokens[0] == len(tokens) - 1
            of_row = found[tokens[0] : tokens[-1] + 1] if together else found[uploaded(tokens, found.device)]
            counts = torch.gt(of_row, 0, out=torch.empty_like(of_row)).sum(0)  # as floats, which sum far quicker
            highest, above_zero = torch.stack([of_row.amax(0), counts]).cpu().numpy()
            if np.isnan(highest).any():
                raise not_a_number(row)
            self._above_zero[units] += above_zero.astype(int)
            self._best.offer(row, units, highest, partial(_positions_of_highest, of_row, positions))

    def clear(self) -> None:
        self._above_zero[:] = 0

    def finish(self) -> None:
        self._best.describe(self._rows)
        self._best.tokens += len(self._positions)
        self._best.above_zero += self._above_zero

    def _by_row(self, pick: Pick) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Give each row that has tokens in a slice: its number, their places in the slice, and their positions."""
        order = np.argsort(pick.slots)
        index, slots = pick.index[order], pick.slots[order]
        homes = np.searchsorted(self._offsets, slots, "right") - 1
        for pairs in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(homes)) + 1):
            yield self._rows[homes[pairs[0]]].number, index[pairs], self._positions[slots[pairs]]


class FeatureOffers(Offers):
    """The same for an autoencoder. Few of its features are active, so only those leave the device and are looked at."""

    _reader: FeatureReader
    _is_dense = False  # once too many were active, the window's other tokens are searched as any reader's are

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        for in_slice, tokens, _ in self.slices(pick, flat, _TOKENS_AT_ONCE):
            states = flat.index_select(0, tokens)
            tiles = self._reader.autoencoder.tiles(states, self._chosen.among(key, flat))
            with fastest_linear(flat.device):
                active = self._active(tiles, len(tokens))
            if active is None:
                super().put(key, in_slice, states)
            else:
                self._offer(in_slice, active)

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        if (active := self._active([(0, 0, self._chosen.of(key, values))], len(values[0]))) is None:
            super().take(key, pick, values)
        else:
            self._offer(pick, active)

    def _active(self, tiles: Iterable[Tile], tokens: int) -> csr_array | None:
        """Gather the values that are not zero on the host, or give None where they are too many."""
        if self._is_dense:
            return None
        found, room = [], tokens * _MOST_ACTIVE
        for first_token, first_unit, tile in tiles:
            places, values = _not_zero(tile.reshape(-1))
            if (room := room - len(places)) < 0:
                self._is_dense = True
                return None
            found.append((values, first_token + places // tile.shape[1], first_unit + places % tile.shape[1]))
        values, lines, columns = map(np.concatenate, zip(*found))
        return csr_array((values, (lines, columns)), (tokens, len(self._above_zero)))

    def _offer(self, pick: Pick, active: csr_array) -> None:
        for row, tokens, positions in self._by_row(pick):
            own = active[tokens]
            units, values, positions = own.indices, own.data, positions.repeat(np.diff(own.indptr))
            if np.isnan(values).any():
                raise not_a_number(row)
            np.add.at(self._above_zero, units[values > 0], 1)
            high = np.flatnonzero(values >= self._best.least[units])
            high = high[np.lexsort((-values[high], units[high]))]  # of equal values, the earlier token comes first
            highest = high[np.diff(units[high], prepend=-1) > 0]
            self._best.offer(row, units[highest], values[highest], positions[highest].take)


def _not_zero(flat: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Give the places and the values. NumPy finds them several times as fast as torch on a CPU."""
    if flat.is_cpu:
        return (places := np.flatnonzero(flat.numpy() != 0)), flat.numpy()[places]
    return (on_device := flat.nonzero()[:, 0]).cpu().numpy(), flat[on_device].cpu().numpy()


def _positions_of_highest(values: Tensor, positions: np.ndarray, units: np.ndarray) -> np.ndarray:
    return positions[values.T[uploaded(units, values.device)].argmax(1).cpu().numpy()]
