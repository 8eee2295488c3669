"""Interventions with their tokens in one call of a model: all that hooks and attention know of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.core.positions import Indices, Pick


@dataclass
class PlacedEdit:
    """At `key`, the picked tokens' states, [tokens, width], go to `change` with their slots, and are replaced."""

    key: Key
    pick: Pick
    change: Callable[[Tensor, Tensor], Tensor]

    def within(self, tokens: np.ndarray) -> "PlacedEdit":
        return PlacedEdit(self.key, self.pick.within(tokens), self.change)

    def apply(self, state: Tensor) -> Tensor:
        """A changed copy of `state`, [..., width]; or `state` itself where nothing changes."""
        if not len(self.pick):
            return state
        index, slots = self.pick.on(state.device)
        flat = state.flatten(0, -2)
        return flat.index_copy(0, index, self.change(flat[index], slots).to(state.dtype)).view_as(state)


@dataclass
class PlacedKnockOut:
    """For each token of one call, the positions that it cannot attend to. An empty range for most."""

    layers: Sequence[int]
    starts: Indices
    stops: Indices

    def first_hidden(self, low: int, high: int) -> int:
        """The earliest position that is hidden from any of these tokens of the call. There has to be one."""
        return int(self.starts.values[low:high][self.stops.values[low:high] > 0].min())

    def hides(self, tokens: Tensor, key_positions: Tensor) -> Tensor:
        """[..., tokens, keys], from indices of the call's tokens and the keys' positions, [..., keys]."""
        starts, stops = (ends.on(tokens.device)[tokens, None] for ends in (self.starts, self.stops))
        return (key_positions[..., None, :] >= starts) & (key_positions[..., None, :] < stops)


class Placed(NamedTuple):
    edits: Sequence[PlacedEdit] = ()
    knock_outs: Sequence[PlacedKnockOut] = ()
