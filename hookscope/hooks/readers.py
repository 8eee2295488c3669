"""A reader is a function of one site's states. It works on each chunk, on its device, and only its values are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.progress import Advance, no_progress
from hookscope.hooks.step import Buffers

Values = Sequence[Tensor]  # each is [tokens, some number]
_NOTHING_GIVEN = np.empty((0, 0), np.int64)


class Reader(ABC):
    """It treats each token by itself, since a call may hold tokens of many rows, or a part of one."""

    @abstractmethod
    def read(self, key: Key, states: Tensor, given: np.ndarray = _NOTHING_GIVEN) -> Values:
        """Give the values of `states`, [tokens, width], which are a copy. `given` has the sink's numbers for each."""

    @abstractmethod
    def tokens_at_once(self, states: Tensor) -> int:
        """Say how many such states one call of `read` may get."""


class ReaderSink(ABC):
    """A sink that hands the wanted tokens to a reader, a slice at a time. A token that rows share is read once.

    `given`, [slots, n], has whole numbers that the reader needs with each token, such as the id of the next.
    """

    def __init__(self, reader: Reader, given: np.ndarray | None = None, advance: Advance = no_progress) -> None:
        self._reader, self._given, self._advance = reader, given, advance

    @abstractmethod
    def take(self, key: Key, pick: Pick, values: Values) -> None:
        """Keep what is wanted of one slice's values. `pick` pairs their places with slots."""

    @abstractmethod
    def clear(self) -> None:
        """The work starts again."""

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        for in_slice, tokens, given in self.slices(pick, flat):
            self.take(key, in_slice, self._reader.read(key, flat.index_select(0, tokens), given))
            self._advance(len(in_slice))

    def slices(self, pick: Pick, flat: Tensor, size: int = 0) -> Iterator[tuple[Pick, Tensor, np.ndarray]]:
        """Give each slice's pairs of a place in it and a slot, its tokens in `flat`, and their given numbers."""
        if self._given is None:
            tokens, places = np.unique(pick.index, return_inverse=True)
            cases = tokens[:, None]
        else:
            cases = np.column_stack([pick.index, self._given[pick.slots]])
            cases, places = np.unique(cases, axis=0, return_inverse=True)
        of_cases, size = Pick(places.ravel(), pick.slots, pick.weights), size or self._reader.tokens_at_once(flat)
        for start in range(0, len(cases), size):
            chosen = cases[start : start + size]
            in_slice = of_cases.within(np.arange(start, start + len(chosen)))
            yield in_slice, uploaded(chosen[:, 0].copy(), flat.device), chosen[:, 1:]


class ReadValues(ReaderSink):
    """Keeps all of a reader's values, on their device. Where tokens are averaged, their values are."""

    def __init__(
        self, slots: int, reader: Reader, given: np.ndarray | None = None, advance: Advance = no_progress
    ) -> None:
        super().__init__(reader, given, advance)
        self._slots, self._buffers = slots, list[Buffers]()

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        self._buffers = self._buffers or [Buffers(self._slots) for _ in values]
        for buffers, kind in zip(self._buffers, values):
            buffers.put(key, pick, kind)

    def clear(self) -> None:
        self._buffers = []

    def drain(self) -> dict[Key, list[np.ndarray]]:
        """Give each site's values on the host, each kind as [slots, some number]."""
        kinds = [buffers.drain() for buffers in self._buffers]
        return {key: [kind[key].numpy() for kind in kinds] for key in (kinds[0] if kinds else ())}
