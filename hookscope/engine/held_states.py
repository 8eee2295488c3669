"""States that wait for the end of a pass, since their reader is the model's own head."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.engine.spill import Spill


class HeldStates:
    """A sink that keeps each wanted token's state once, however many rows share it, within `spill`'s budget."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._chunks: defaultdict[Key, list[tuple[Hashable, np.ndarray, np.ndarray]]] = defaultdict(list)

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        (tokens, places), name = np.unique(pick.index, return_inverse=True), object()
        self._spill.put(name, flat.index_select(0, uploaded(tokens, flat.device)))
        self._chunks[key].append((name, places, pick.slots))

    def clear(self) -> None:
        for key in list(self._chunks):
            self.pop(key)

    def pop(self, key: Key) -> tuple[Tensor, np.ndarray]:
        """Give one site's states, [tokens, width], and for each slot the place of its state among them."""
        chunks = self._chunks.pop(key)
        states, first = [self._spill.pop(name) for name, *_ in chunks], 0
        of_slots = np.zeros(max(slots.max() for *_, slots in chunks) + 1, np.int64)
        for (_, places, slots), held in zip(chunks, states):
            of_slots[slots], first = first + places, first + len(held)
        return torch.cat(states), of_slots
