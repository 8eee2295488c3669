"""The edit that bounds a state's component along a vector, and so can take it out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookscope.core.devices import Copies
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
    _units: dict[int, Copies] = field(default_factory=dict, repr=False)  # by a vector's id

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
        return Placed([PlacedEdit(key, first.pick, partial(self.changed, key=key)) for key in self.places])

    def changed(self, states: Tensor, slots: Tensor, key: Key | None = None) -> Tensor:
        _, vector, low, high = self.places[key := key or self.key]
        if len(vector) != states.shape[1]:
            raise HookscopeError(
                f"The vector for layer {key[1]} has width {len(vector)}, but the model's site {key[0]!r} has width "
                f"{states.shape[1]}. Take the vector from this model."
            )
        unit = self._unit(vector, states)
        component = (states * unit).sum(1, keepdim=True)  # no matrix product, which autocast would round
        excess = component if low == high == 0 else component - component.clamp(low, high)
        return torch.addcmul(states, excess, unit, value=-1)

    def _unit(self, vector: Tensor, states: Tensor) -> Tensor:
        dtype = torch.promote_types(states.dtype, torch.float32)
        if vector.requires_grad:  # a vector that is being trained changes between calls
            return (vector.to(dtype) / vector.to(dtype).norm()).to(states.device)
        if id(vector) not in self._units:
            self._units[id(vector)] = Copies(vector.cpu().double() / vector.cpu().double().norm())
        return self._units[id(vector)].on(states.device, dtype)
