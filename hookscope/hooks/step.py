"""One call of a model or of a block: what is to be changed in it, and what is to be read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Indices, Pick, Placement
from hookscope.core.sites import FINAL, RESID
from hookscope.hooks.interventions import Intervention, place_all
from hookscope.hooks.placed import PlacedAttention, PlacedEdit
from hookscope.model.blocks import first_output
from hookscope.model.calls import Stop


class Sink(Protocol):
    """Where the vectors go that are read."""

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None: ...

    def clear(self) -> None:
        """The work starts again."""


class Buffers:
    """A [slots, width] tensor for each site and layer, on the device that computes it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tensors: dict[Key, Tensor] = {}
        self._dtypes: dict[Key, torch.dtype] = {}

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        slots, values = pick.gather(flat)
        if key not in self._tensors:
            self._tensors[key], self._dtypes[key] = values.new_zeros(self._slots, values.shape[1]), flat.dtype
        if pick.weights is None:
            self._tensors[key].index_copy_(0, slots, values)
        else:
            self._tensors[key].index_add_(0, slots, values)

    def clear(self) -> None:
        self._tensors.clear()

    def drain(self) -> dict[Key, Tensor]:
        """The values on the CPU, in the dtype that they were computed in."""
        return {key: self._tensors.pop(key).cpu().to(self._dtypes[key]) for key in list(self._tensors)}


@dataclass
class Read:
    """The picked tokens of each of `keys` go to the sink."""

    keys: Collection[Key]
    pick: Pick
    sink: Sink
    then_stop: bool = False  # end the pass once every key is filled
    filled: set[Key] = field(default_factory=set)


@dataclass
class Step:
    shape: tuple[int, int]  # batch, tokens
    reads: Sequence[Read] = ()
    edits: Sequence[PlacedEdit] = ()
    attention_edits: Sequence[PlacedAttention] = ()  # those that are to be closed in the blocks' masks
    key_positions: Indices | None = None  # for them, [batch, cached + tokens]; -1 at padding
    past_blocks: bool = False  # whether the last block has run
    visited: set[Key] = field(default_factory=set)

    @classmethod
    def over_batch(
        cls,
        real: np.ndarray,
        cached: int,
        placements: Sequence[Placement],
        interventions: Sequence[Intervention],
        reads: Sequence[Read] = (),
    ) -> "Step":
        """For the model's own forward. `real`, [batch, cached + tokens], is true at real tokens."""
        shape = len(real), real.shape[1] - cached
        edits, attention_edits = place_all(interventions, placements, shape[0] * shape[1])
        positions = Indices(np.where(real, real.cumsum(1) - 1, -1)) if attention_edits else None
        return cls(shape, reads, edits, attention_edits, positions)

    def wants(self, key: Key) -> bool:
        return any(key in read.keys for read in self.reads) or any(edit.key == key for edit in self.edits)

    def visit(self, keys: Collection[Key], value: Any) -> Any:
        """A tensor that these keys name has its value: apply the edits in the order they were entered, then read it."""
        for edit in self.edits:
            if edit.key in keys:
                value = edit.apply(self._checked(edit.key, value))
        self.visited.update(keys)
        for key in keys:
            self.record(key, value)
        return value

    def record(self, key: Key, value: Any) -> None:
        for read in self.reads:
            if key not in read.keys:
                continue
            if key in read.filled:
                raise HookscopeError(
                    f"The module for {key[0]}.{key[1]} runs more than once a pass, so it is ambiguous."
                )
            flat = self._checked(key, value).detach().flatten(0, -2)
            read.filled.add(key)
            if len(read.pick):
                read.sink.put(key, read.pick, flat)
            if read.then_stop and len(read.filled) == len(read.keys):
                raise Stop

    def require_filled(self, whole_pass: bool = False) -> None:
        """After a whole pass, every edit must have had its turn too."""
        missing = [key for read in self.reads for key in read.keys if key not in read.filled]
        missing += [edit.key for edit in self.edits if whole_pass and edit.key not in self.visited]
        if not missing:
            return
        site, layer = missing[0]
        if site == FINAL and self.past_blocks:
            raise HookscopeError("No norm follows this model's last block, so it has no site 'final'. Use resid.")
        if whole_pass and layer == 0 and site != RESID:
            raise HookscopeError(
                f"The hook for {site} never fired: in your own passes, hookscope learns of the tokens only at the "
                "first block. Use the site 'resid' at layer 0, or extract, score and generate."
            )
        raise HookscopeError(
            f"The hook for {site}.{layer} never fired: the model skipped that module, or runs a version "
            "compiled earlier. Choose other layers or sites, or call torch.compiler.reset() first."
        )

    def _checked(self, key: Key, value: Any) -> Tensor:
        if not _has_each_token(states := first_output(value), self.shape):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise HookscopeError(
                f"The site {key[0]}.{key[1]} gives {found}, not one vector for each of the {list(self.shape)} "
                "tokens. Choose a module whose output is [batch, tokens, width]."
            )
        return states


def flatten(output: Any, shape: tuple[int, int]) -> Tensor | None:
    """A module's output as [batch * tokens, width], if it has a vector for each token."""
    value = first_output(output)
    return value.detach().flatten(0, -2) if _has_each_token(value, shape) else None


def _has_each_token(value: Any, shape: tuple[int, int]) -> bool:
    return (
        isinstance(value, Tensor) and value.is_floating_point() and value.shape[:-1] in (shape, (shape[0] * shape[1],))
    )
