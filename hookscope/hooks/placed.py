"""Interventions with their tokens in one call of a model: all that hooks and attention know of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    change_all: Callable[[Tensor], Tensor] | None = None  # a quicker way where every token is picked, without a copy

    def within(self, tokens: np.ndarray) -> "PlacedEdit":
        return replace(self, pick=self.pick.within(tokens))

    def apply(self, state: Tensor) -> Tensor:
        """A changed copy of `state`, [..., width]; or `state` itself where nothing changes."""
        if not len(self.pick):
            return state
        if self.change_all and len(self.pick) == state.shape[:-1].numel():
            return self.change_all(state).to(state.dtype)
        index, slots = self.pick.on(state.device)
        flat = state.flatten(0, -2)
        return flat.index_copy(0, index, self.change(flat[index], slots).to(state.dtype)).view_as(state)


@dataclass
class PlacedAttention:
    """For each token of one call, the positions whose attention is closed or changed. An empty range for most."""

    heads: Mapping[int, Sequence[int] | None]  # by layer; None for all
    starts: Indices
    stops: Indices
    function: Callable[[Tensor], Tensor] | None = None  # of the scores. Without one, they are closed

    def is_mask(self, layer: int) -> bool:
        """Whether a mask can do it, and so any kernel."""
        return self.function is None and self.heads[layer] is None

    def first_hidden(self, low: int, high: int) -> int:
        """The earliest position that is hidden from any of these tokens of the call. There has to be one."""
        return int(self.starts.values[low:high][self.stops.values[low:high] > 0].min())

    def covers(self, tokens: Any, key_positions: Any) -> Any:
        """[..., tokens, keys], from indices of the call's tokens and the keys' positions, [..., tokens or 1, keys]."""
        return (key_positions >= self.starts.at(tokens)[..., None]) & (key_positions < self.stops.at(tokens)[..., None])


@dataclass
class LayerEdits:
    """What is done to one block's attention."""

    masks: Sequence[PlacedAttention] = ()
    by_head: Sequence[tuple[Sequence[int] | None, PlacedAttention]] = ()  # which need the scores; with their heads

    @classmethod
    def of(cls, edits: Sequence[PlacedAttention], layer: int, low: int = 0, high: int | None = None) -> "LayerEdits":
        """As far as it concerns these tokens of the call."""
        own = [one for one in edits if layer in one.heads and one.stops.values[low:high].any()]
        by_head = [(one.heads[layer], one) for one in own if not one.is_mask(layer)]
        return cls([one for one in own if one.is_mask(layer)], by_head)

    def edited(self, tokens: np.ndarray) -> np.ndarray:
        """The places of those of the call's `tokens` that have scores changed."""
        return np.flatnonzero(sum(one.stops.values[tokens] > 0 for _, one in self.by_head))


class Placed(NamedTuple):
    edits: Sequence[PlacedEdit] = ()
    attention_edits: Sequence[PlacedAttention] = ()
