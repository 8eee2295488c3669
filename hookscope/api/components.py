"""`project_out` and `clamp`: take a direction out of a model's states, or keep it within bounds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn

from hookscope.analysis.directions import Direction, placed, require_place, require_width, without_zeros
from hookscope.api.edits import Spans, checked_spans, edit_targets, intervening
from hookscope.core.edit_scope import ModelEdit
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, resolve_layer, resolve_layers
from hookscope.core.sites import BRANCHES, RESID, Site
from hookscope.hooks.branches import NoBranches
from hookscope.hooks.component_edits import Bounded, ComponentEdit
from hookscope.model.blocks import Blocks, Stack, find_stack

Bound = float | Mapping[int, float] | None


@public
def project_out(
    model: nn.Module,
    vector: Any,
    layer: Layers = None,
    tokens: str = "all",
    *,
    spans: Spans = None,
    site: str | None = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Take a direction out of all that is written into the stream: layer 0, and each block's `attn` and `mlp`.

        with hookscope.project_out(model, d[12]):
            replies = hookscope.generate(model, prompts)

    That equals the model whose weights have had the vector taken out, as in Arditi et al. (arXiv 2406.11717). A
    `Direction` of one layer counts as its vector. With `layer`, or a direction of several layers, it is taken out of
    `site` (by default the stream) at just those. Layers whose vector is zero are left out. `tokens` and `spans` are as
    for `steer`.
    """
    stack = find_stack(model, blocks)
    if isinstance(vector, Mapping) and len(vector) == 1:
        direction = without_zeros(placed(vector, stack.depth, site))
        if layer is not None:
            (vector,), site = direction.values(), direction.site
        elif site is None:
            require_place(direction, stack.depth, None if Site(direction.site).may_be_in_stream else RESID)
            (vector,) = direction.values()
    if layer is not None or isinstance(vector, Mapping) or site not in (None, RESID):
        direction = _at_layers(stack, vector, layer, site)
        return _bounded(stack, "project_out", [direction], lambda _: (0, 0), tokens, spans)
    if not (vector := Direction({0: vector})[0]).any():
        raise HookscopeError("The vector is zero, so there is no direction to take out. Choose another layer's.")
    branches = [Direction(dict.fromkeys(range(1, stack.depth + 1), vector), site) for site in BRANCHES]
    edit = _bounded(stack, "project_out", [Direction({0: vector}), *branches], lambda _: (0, 0), tokens, spans)

    @contextmanager
    def hooked() -> Iterator[None]:
        with ExitStack() as held:
            try:
                held.enter_context(edit.hooked())
            except NoBranches as error:
                raise HookscopeError(
                    f"{error.cause}. Take the vector out of the stream itself, with layer=range({stack.depth + 1})."
                ) from None
            yield

    return replace(edit, hooked=hooked)


@public
def clamp(
    model: nn.Module,
    vector: Any,
    low: Bound = None,
    high: Bound = None,
    *,
    layer: Layers = None,
    tokens: str = "all",
    spans: Spans = None,
    site: str | None = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Keep each state's component along a direction between `low` and `high`, and leave the rest of it alone.

        with hookscope.clamp(model, d.at([20, 21]), high={20: 3.0, 21: 3.5}):
            replies = hookscope.generate(model, prompts)

    The component is along the unit vector, as `read` gives it. Each bound is a number, a dict by layer, or None for no
    bound. `vector` is a `Direction`, at its own layers and site, or one vector with `layer`. Layers whose vector is
    zero are left out. `tokens` and `spans` are as for `steer`.
    """
    stack = find_stack(model, blocks)
    if low is None and high is None:
        raise HookscopeError("clamp needs low=, high= or both. read(model, data, direction) shows the usual values.")

    def bounds(layer: int) -> tuple[float | None, float | None]:
        least, most = _bound_at(layer, low, "low", stack.depth), _bound_at(layer, high, "high", stack.depth)
        if least is not None and most is not None and least > most:
            raise HookscopeError(f"At layer {layer}, low={least:g} is above high={most:g}.")
        return least, most

    return _bounded(stack, "clamp", [_at_layers(stack, vector, layer, site)], bounds, tokens, spans)


def _at_layers(stack: Stack, vector: Any, layer: Layers, site: str | None) -> Direction:
    if isinstance(vector, Mapping):
        return without_zeros(placed(vector, stack.depth, site).at(layer))
    if layer is None:
        raise HookscopeError(f"A bare vector needs layer=, from 0 to {stack.depth}. A Direction brings its own.")
    return without_zeros(placed(dict.fromkeys(resolve_layers(layer, stack.depth), vector), stack.depth, site))


def _bound_at(layer: int, bound: Any, name: str, depth: int) -> float | None:
    if isinstance(bound, Mapping) or hasattr(bound, "items"):
        by_layer = {resolve_layer(number, depth): value for number, value in bound.items()}
        if layer not in by_layer:
            raise HookscopeError(f"{name}= has no bound for layer {layer}. Give one, or choose layers with d.at(...).")
        bound = by_layer[layer]
    bound = bound.item() if isinstance(bound, Tensor) and bound.numel() == 1 else bound
    if bound is not None and (not isinstance(bound, Real) or bound != bound):
        raise HookscopeError(f"{name}= is a number, or a dict with one for each layer, not {bound!r:.60}.")
    return None if bound is None else float(bound)


def _bounded(
    stack: Stack,
    call: str,
    directions: list[Direction],
    bounds: Callable[[int], tuple[float | None, float | None]],
    tokens: str,
    spans: Spans,
) -> ModelEdit:
    hidden, spans = getattr(stack.config, "hidden_size", None), checked_spans(spans)
    places, targets, kept = {}, [], dict[int, Tensor]()
    for direction in directions:
        # A stream may be several times as wide, and then a pass will tell.
        if hidden and direction.site in (RESID, *BRANCHES) and any(len(one) % hidden for one in direction.values()):
            require_width(direction, dict.fromkeys(direction, hidden))
        for layer, vector in direction.items():
            low, high = bounds(layer)
            own = kept.setdefault(id(vector), vector if vector.requires_grad else vector.clone())
            for target in (
                edit_targets(stack, layer, tokens, spans, direction.site) if (low, high) != (None, None) else ()
            ):
                places[target["site"], layer] = Bounded(target["module"], own, low, high)
                targets.append(target)
    if not targets:
        raise HookscopeError("No layer has a bound, so clamp would do nothing.")
    return intervening(stack, [ComponentEdit(places=places, call=call, **targets[0])])
