"""Layer numbers. Layer k is the residual stream after k blocks."""

import operator
import re
from collections.abc import Iterable

from hookscope.core.errors import HookscopeError

Layers = int | str | Iterable[int] | None
Key = tuple[str, int]  # a site and a layer


def resolve_layer(layer: int, depth: int) -> int:
    """The layer as a number from 0 to `depth`. Negative numbers count from the model's end."""
    try:
        layer = operator.index(layer)
    except TypeError:
        raise HookscopeError(f"A layer is a whole number, not {layer!r}.") from None
    if not -depth - 1 <= layer <= depth:
        raise HookscopeError(
            f"Layer {layer} is out of range: the model has {depth} blocks, so choose from 0 to {depth} "
            f"(or {-depth - 1} to -1)."
        )
    return layer % (depth + 1)


def resolve_layers(layers: Layers, depth: int) -> list[int]:
    """Sorted, distinct layers from numbers or from text such as "0,8-12,-1". None means all."""
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return list(range(depth + 1))
    if isinstance(layers, str):
        layers = [layer for part in layers.split(",") for layer in _parse_range(part, depth)]
    chosen = {resolve_layer(layer, depth) for layer in (layers if isinstance(layers, Iterable) else [layers])}
    if not chosen:
        raise HookscopeError("The list of layers is empty. Name at least one, or leave it out to get all.")
    return sorted(chosen)


def format_layers(layers: Iterable[int]) -> str:
    """The reverse of `resolve_layers`: [0, 8, 9, 10] gives "0,8-10"."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][1] == layer - 1:
            runs[-1][1] = layer
        else:
            runs.append([layer, layer])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def _parse_range(text: str, depth: int) -> range:
    match = re.fullmatch(r"\s*(-?\d+)\s*(?:-\s*(-?\d+)\s*)?", text)
    if not match:
        raise HookscopeError(f"Cannot read {text!r} as layers. Write numbers and ranges, such as 0,8-12,-1.")
    low, high = (resolve_layer(int(end), depth) for end in (match[1], match[2] or match[1]))
    if low > high:
        raise HookscopeError(f"The layer range {text!r} runs backwards. Put the lower layer first.")
    return range(low, high + 1)
