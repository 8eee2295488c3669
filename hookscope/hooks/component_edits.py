"""The edit that bounds a state's component along a vector, and so can take it out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key, format_layers
from hookscope.core.positions import Placement
from hookscope.hooks.edits import Edit
from hookscope.hooks.placed import Placed, PlacedEdit


class Bounded(NamedTuple):
    """What is done at one place. A bound of None is open."""

    module: str | None  # the name of the one that a glob matched
    vector: Tensor
    low: float | None
    high: float | None


@dataclass(eq=False, kw_only=True)
class ComponentEdit(Edit):
    """Acts at all of `places` on the same tokens, which it finds once. `site` and `layer` are those of the first."""

    places: dict[Key, Bounded]
    call: str  # that made it
    _units: dict[tuple, Tensor] = field(default_factory=dict, repr=False)

    @property
    def description(self) -> str:
        sites = dict.fromkeys(site for site, _ in self.places)
        where = (f"{site}.{format_layers(layer for own, layer in self.places if own == site)}" for site in sites)
        return f"{self.call} {', '.join(where)}, tokens {self.tokens.name}"

    @property
    def name(self) -> str:
        return self.call

    @property
    def targets(self) -> dict[Key, str | None]:
        return {key: bounded.module for key, bounded in self.places.items()}

    def acts_in(self, blocks: Sequence[int]) -> bool:
        return self.first_block <= max(blocks)

    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        (first,) = super().place(placements, size).edits
        changes = {key: partial(self._bounded, key) for key in self.places}
        return Placed([PlacedEdit(key, first.pick, change, change) for key, change in changes.items()])

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        return self._bounded(self.key, states)

    def _bounded(self, key: Key, states: Tensor, _slots: Tensor | None = None) -> Tensor:
        _, vector, low, high = self.places[key]
        unit = self._unit(key, vector, states)
        component = (states * unit).sum(-1, keepdim=True)  # no matrix product, which autocast would round
        excess = component if low == high == 0 else component - component.clamp(low, high)
        return torch.addcmul(states, excess, unit, value=-1)

    def _unit(self, key: Key, vector: Tensor, states: Tensor) -> Tensor:
        """Give the unit vector on the states' device. It is cast before it moves, since a Mac's GPU has no float64."""
        kind = id(vector), states.shape[-1], states.device, states.dtype
        if (unit := self._units.get(kind)) is not None:
            return unit
        if len(vector) != states.shape[-1]:
            raise HookscopeError(
                f"The vector for layer {key[1]} has width {len(vector)}, but the model's site {key[0]!r} has width "
                f"{states.shape[-1]}. Take the vector from this model."
            )
        dtype = torch.promote_types(states.dtype, torch.float32)
        if vector.requires_grad:  # a vector that is being trained changes between calls
            return (vector.to(dtype) / vector.to(dtype).norm()).to(states.device)
        with torch.inference_mode(False):  # a later call may need it in a graph
            exact = vector.cpu().double()
            unit = self._units[kind] = uploaded((exact / exact.norm()).to(dtype), states.device)
        return unit
