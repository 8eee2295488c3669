"""A direction: a vector for each of some layers, with the site and the depth that they belong to."""

import operator
import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError, HookscopeWarning
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layer, resolve_layers
from hookscope.core.sites import RESID, Site
from hookscope.store.direction_files import StoredDirection, read_direction, write_direction

_ROUNDING = 1e-6  # of a mean's size. A smaller difference between two means is no difference


class NoVector(HookscopeError, KeyError):
    """Also what a dict raises for that."""

    __str__ = HookscopeError.__str__


class Direction(dict[int, Tensor]):
    """A dict of layers and their vectors, for `steer`, `project_out`, `clamp`, `sweep`, `read` and the lens.

        d = hookscope.Direction({12: vector})
        d[12], d.at(range(10, 15)), 2 * d, d + other, d.site, d.save("mood.safetensors")

    `site` is by default "resid". `depth` is its model's number of blocks, and `model_type` its family; either
    may be unknown. It is refused where the width, the site or a known depth differs, and taken by any other model.
    """

    def __init__(
        self,
        vectors: Mapping[int, Any],
        site: str | None = None,
        depth: int | None = None,
        model_type: str | None = None,
    ) -> None:
        if not isinstance(vectors, Mapping) or not vectors:
            raise HookscopeError(f"A direction is made from a dict of layers and vectors, not {vectors!r:.60}.")
        if isinstance(vectors, Direction):
            site, depth, model_type = site or vectors.site, depth or vectors.depth, model_type or vectors.model_type
        self.site: str = str(Site(site or RESID))
        self.depth: int | None = depth
        self.model_type: str | None = model_type
        by_layer = {self._number(layer): _checked(vector, layer) for layer, vector in vectors.items()}
        super().__init__(sorted(by_layer.items(), key=operator.itemgetter(0)))

    def __repr__(self) -> str:
        lengths = sorted(float(vector.detach().norm()) for vector in self.values())
        sizes = f"{lengths[0]:.3g}" + f" to {lengths[-1]:.3g}" * (len(self) > 1)
        width = len(next(iter(self.values())))
        return f"<Direction: {self.site} {format_layers(sorted(self))}, width {width}, length {sizes}>"

    def __missing__(self, layer: int) -> Tensor:
        if self.depth is not None and isinstance(layer, int) and layer < 0 and layer + self.depth + 1 in self:
            return self[layer + self.depth + 1]
        raise NoVector(f"There is no vector for layer {layer!r}, only for [{format_layers(sorted(self))}].")

    def __mul__(self, scale: float) -> "Direction":
        if not isinstance(scale, Real | Tensor):
            return NotImplemented
        return self._with({layer: scale * vector for layer, vector in self.items()})

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the product to this class

    def __truediv__(self, scale: float) -> "Direction":
        return self * (1 / scale)

    def __neg__(self) -> "Direction":
        return self * -1

    def __add__(self, other: "Direction") -> "Direction":
        """A layer that only one of the two has keeps its vector."""
        if not isinstance(other, Direction):
            return NotImplemented
        return (self | other) | {layer: self[layer] + other[layer] for layer in self.keys() & other.keys()}

    def __radd__(self, other: int) -> "Direction":
        """Take the zero from which `sum` starts."""
        return self.copy() if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Direction") -> "Direction":
        return self + -other

    def __or__(self, other: Mapping[int, Any]) -> "Direction":  # type: ignore[override]
        own = other if isinstance(other, Direction) else self._with(other)
        depth = self.depth or own.depth
        require_place(own, depth or max(own), self.site)
        for layer in self.keys() & own.keys():
            if len(self[layer]) != len(own[layer]):
                widths = f"{len(self[layer])} and {len(own[layer])}"
                raise HookscopeError(f"These directions have the widths {widths} at layer {layer}. Take one model's.")
        return Direction({**self, **own}, self.site, depth, self.model_type or own.model_type)

    __ior__ = __or__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        """Two directions are equal where their site, their layers and every number are."""
        if not isinstance(other, Mapping):
            return NotImplemented
        if getattr(other, "site", self.site) != self.site or self.keys() != other.keys():
            return False
        return all(vector.tolist() == _as_list(other[layer]) for layer, vector in self.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> "Direction":
        return self._with(self)

    def at(self, layers: Layers) -> "Direction":
        """The same direction with only these layers."""
        if layers is None:
            return self.copy()
        if isinstance(layers, str):
            layers = resolve_layers(layers, max(self) if self.depth is None else self.depth)
        given: Any = layers.tolist() if isinstance(layers, Tensor | np.ndarray) else layers
        numbers = map(self._number, given if isinstance(given, Iterable) else [given])
        return self._with({layer: self[layer] for layer in numbers})

    def save(self, path: str | Path) -> None:
        """Write a file that `hookscope.load_direction` opens: safetensors, or by the suffix .gguf one for llama.cpp."""
        vectors = {layer: vector.detach().float().cpu().contiguous().numpy() for layer, vector in self.items()}
        write_direction(Path(path).expanduser(), StoredDirection(vectors, self.site, self.depth, self.model_type))

    def _with(self, vectors: Mapping[int, Tensor]) -> "Direction":
        return Direction(vectors, self.site, self.depth, self.model_type)

    def _number(self, layer: int) -> int:
        if self.depth is None and isinstance(layer, int | np.integer) and layer < 0:
            raise HookscopeError(
                f"This direction does not know its model's depth, so layer {layer} is unknown. Count from 0."
            )
        return resolve_layer(layer, 1 << 20 if self.depth is None else self.depth)


@public
def load_direction(path: str | Path) -> Direction:
    """Open what `Direction.save` wrote, or a GGUF control vector of llama.cpp or repeng. No file's code is ever run."""
    return Direction(**vars(read_direction(Path(path).expanduser())))


def _checked(vector: Any, layer: int) -> Tensor:
    try:
        values = vector if isinstance(vector, Tensor) else torch.tensor(vector, dtype=torch.float32, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise HookscopeError(f"Layer {layer} has {vector!r:.40}, which is no vector.") from None
    if values.ndim != 1 or not len(values):
        raise HookscopeError(
            f"A direction has one vector, [width], for each layer. Layer {layer} has {list(values.shape)}."
        )
    if not values.isfinite().all():
        raise HookscopeError(f"The vector for layer {layer} holds NaN or infinity. Check how it was computed.")
    return values if values.is_floating_point() else values.float()


def _as_list(vector: Any) -> Any:
    return vector.tolist() if hasattr(vector, "tolist") else vector


def contrast(means: np.ndarray, toward: int) -> Tensor:
    """Give one class's mean less the mean of the others', which is zero where only rounding sets them apart."""
    vector = means[toward] - np.delete(means, toward, 0).mean(0)
    differs = np.linalg.norm(vector) > _ROUNDING * np.linalg.norm(means[toward])
    return torch.tensor(vector * differs, dtype=torch.float32, device="cpu")


def warn_of_first_tokens(stacklevel: int) -> None:
    """A trained model's first state is hundreds of times as long as others, and cancels only at equal shares."""
    warnings.warn(
        "These means include each row's first token. Where the classes differ in length, that token's huge state may "
        "make up nearly all of this direction. Extract with tokens='after-first-mean'.",
        HookscopeWarning,
        stacklevel=stacklevel + 1,
    )


def placed(vectors: Mapping[int, Any], depth: int, site: str | None = None) -> Direction:
    """Make a dict or a direction fit for a model of this depth, at `site` or else its own. Or refuse it."""
    if not isinstance(vectors, Direction):
        return Direction(vectors, site or RESID, depth)
    require_place(vectors, depth, site)
    return Direction(vectors, vectors.site, depth, vectors.model_type)


def require_place(direction: Direction, depth: int, site: str | None) -> None:
    if direction.depth not in (None, depth) or max(direction) > depth:
        has = f"a layer {max(direction)}" if direction.depth is None else f"{direction.depth} blocks"
        raise HookscopeError(
            f"This direction is from a model with {has}, and this one has {depth} blocks. Find it in this model, or in "
            "a sibling of the same shape."
        )
    if site is not None and Site(site) != direction.site:
        raise HookscopeError(
            f"This direction is one of the site {direction.site!r}, and would be used at {site!r}. Find one there; or, "
            "if you mean it, give its bare vector, d[layer]."
        )


def without_zeros(direction: Direction) -> Direction:
    """Leave out the layers whose vector is zero, and so points nowhere."""
    if not (layers := [layer for layer, vector in direction.items() if vector.any()]):
        raise HookscopeError(
            f"The vector is zero at layer {format_layers(sorted(direction))}, so there is no direction. Rows that end "
            "in the same token have the same last state at layer 0; choose a later one."
        )
    return direction.at(layers)


def require_width(direction: Direction, widths: Mapping[int, int]) -> None:
    """Refuse a direction whose vectors do not have the width of their layers."""
    for layer, vector in direction.items():
        if len(vector) != widths[layer]:
            raise HookscopeError(
                f"The vector for layer {layer} has width {len(vector)}, but the model's site {direction.site!r} has "
                f"width {widths[layer]}. Take the vector from this model."
            )
