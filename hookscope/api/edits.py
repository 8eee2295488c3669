"""`steer`, `patch`, `edit`, `ablate` and `knock_out`: context managers that change what a model computes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.analysis.directions import Direction, require_place
from hookscope.core.edit_scope import ModelEdit
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layer, resolve_layers
from hookscope.core.options import Options
from hookscope.core.positions import EDITABLE, Span, Tokens, is_pair
from hookscope.core.sites import ATTENTION, BRANCHES, FINAL, HEADS, OF_UNITS, RESID, Site, find_unit, unit_name
from hookscope.hooks.attention_edits import KnockOut, ScoreEdit
from hookscope.hooks.edits import StateEdit, UnitAblation
from hookscope.hooks.function_edits import FunctionEdit
from hookscope.hooks.harness import Harness
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.prepare import prepare
from hookscope.hooks.sites import Sites
from hookscope.hooks.units import head_size, named_heads
from hookscope.model.blocks import Blocks, Stack, find_stack
from hookscope.model.calls import input_device
from hookscope.model.loading import ModelSource, loaded_name
from hookscope.model.spec import refuse_learnt_tokens
from hookscope.model.split import team_of
from hookscope.store.activations import Activations
from hookscope.store.vectors import require_states

Spans = Iterable[Span] | Span | None


@public
def steer(
    model: nn.Module,
    *,
    layer: Layers = None,
    vector: Any,
    scale: float = 1.0,
    tokens: str = "all",
    spans: Spans = None,
    site: str | None = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Add `scale * vector` to a site at `layer`, or at each of several.

        with hookscope.steer(model, layer=12, vector=direction, scale=2):
            model.generate(**batch)

    `vector` is [hidden], or [rows, hidden]. For several layers it is one [hidden] for all, or a dict with an entry for
    each, such as a `Direction`; `layer` is then by default all of those. `tokens` is "all" (generated ones too),
    "after-first", "last" (of the prompt), "last:N", "from-last" (that token and all after it), "span" or "span-last"
    with `spans`, or a role such as "user". `site` is any that `extract` reads but "attention": by default a
    direction's own, or "resid".
    """
    stack = find_stack(model, blocks)
    return intervening(stack, steering_edits(stack, vector, layer, scale, tokens, spans, site))


def steering_edits(
    stack: Stack, vector: Any, layer: Layers, scale: float, tokens: str, spans: Spans = None, site: str | None = None
) -> list[StateEdit]:
    if isinstance(vector, Direction):
        require_place(vector, stack.depth, site)
        site = vector.site
    layer = list(vector) if layer is None and isinstance(vector, Mapping) else layer
    layers, spans, edits = _each_layer(layer, stack.depth), checked_spans(spans), []
    for number in layers:
        targets = edit_targets(stack, number, tokens, spans, site or RESID)
        own = _vector_at(targets[0]["layer"], vector, stack.depth) if isinstance(vector, Mapping) else vector
        edits += _state_edits(stack, targets, own, operation="add", scale=float(scale))
    if len(layers) > 1 and edits[0].per_row and not isinstance(vector, Mapping):
        raise HookscopeError("Several vectors may be meant for the layers or for the rows. Give {layer: vector}.")
    return edits


def _vector_at(layer: int, vectors: Mapping[int, Any], depth: int) -> Any:
    by_layer = {resolve_layer(number, depth): vector for number, vector in vectors.items()}
    if layer not in by_layer:
        raise HookscopeError(f"There is no vector for layer {layer}, only for [{format_layers(sorted(by_layer))}].")
    return by_layer[layer]


@public
def patch(
    model: nn.Module,
    *,
    layer: int,
    state: Any,
    tokens: str = "last",
    spans: Spans = None,
    site: str = "resid",
    blocks: Blocks = None,
) -> ModelEdit:
    """Replace a site's value at `layer`.

        with hookscope.patch(model, layer=12, state=donor.layer(12)):
            logits = model(**batch).logits

    `state` is [hidden], [rows, hidden], or a list with a [tokens, hidden] for each row. The rest is as for `steer`.
    """
    stack = find_stack(model, blocks)
    targets = edit_targets(stack, layer, tokens, spans, site)
    return intervening(stack, _state_edits(stack, targets, state, operation="replace"))


@public
def edit(
    model: nn.Module,
    function: Callable[[Tensor], Tensor],
    layer: Layers = None,
    site: str = "resid",
    tokens: str = "all",
    *,
    spans: Spans = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Replace a site's value at `layer`, or at each of several, by what your own function makes of it.

        with hookscope.edit(model, lambda states: states.clamp(-5, 5), layer=12):
            scores = hookscope.score(model, prompts, answers)

    `function` gets the chosen tokens' states, [tokens, width] or [tokens, heads, head size], and returns their
    replacement. It must treat each token by itself: one call may hold tokens of many rows, or a part of one. A glob
    without `layer` is edited wherever it matches. The rest is as for `steer`.
    """
    stack = find_stack(model, blocks)
    if not callable(function):
        raise HookscopeError(f"edit takes a function from states to states, not {function!r:.60}. For a vector: patch.")
    spans = checked_spans(spans)
    targets = [at for one in _each_layer(layer, stack.depth) for at in edit_targets(stack, one, tokens, spans, site)]
    how: dict[str, Any] = {"function": function, "_team": team_of(stack).tensor_parallel}
    return intervening(stack, [FunctionEdit(head_size=_head_size(stack, at), **how, **at) for at in targets])


@public
def ablate(
    model: nn.Module,
    units: str | Iterable[str],
    site: str = "heads",
    to: Literal["zero"] | Activations = "zero",
    tokens: str = "all",
    *,
    spans: Spans = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Take heads or neurons out, by setting them to zero or to their mean.

        with hookscope.ablate(model, ["9.9", "10.0"]):
            scores = hookscope.score(model, prompts, answers, against=rivals)

    A unit is named "block.index", both from 0. `site` is "heads" or "neurons". With activations of that site as `to`,
    each unit gets its mean over all their vectors. `tokens` and `spans` are as for `steer`.
    """
    stack, by_layer = find_stack(model, blocks), dict[int, list[int]]()
    if site not in OF_UNITS:
        raise HookscopeError(f"ablate acts on the site 'heads' or 'neurons', not {site!r}. For others, use patch.")
    if not isinstance(to, Activations) and not (isinstance(to, str) and to == "zero"):
        raise HookscopeError(f"to= is 'zero', or for a mean what extract(..., sites={site!r}) gave, not {to!r:.60}.")
    if isinstance(to, Activations):
        require_states(to, ModelSource(model, None, Options(blocks=blocks)).identity, "to=")
    for unit in units if isinstance(units, Iterable) and not isinstance(units, str) else [units]:
        layer, index = find_unit(unit, stack.depth)
        by_layer.setdefault(layer, []).append(index)
    spans, edits = checked_spans(spans), []
    for layer, given in sorted(by_layer.items()):
        (target,), indices = edit_targets(stack, layer, tokens, spans, site), sorted(set(given))
        values = torch.zeros(len(indices), _head_size(stack, target) or 1, device="cpu")
        if isinstance(to, Activations):
            shape = to.unit(unit_name(layer, indices[-1]), site).shape  # which names what is missing
            if shape[1:].numel() != values.shape[1]:
                raise HookscopeError(f"to= holds the {site} of another model, {to.manifest['model']['name']}.")
            values = to.layer(layer, site)[:, indices].mean(0).view_as(values)
        edits.append(UnitAblation(units=indices, values=values, **target))
    return intervening(stack, edits)


@public
def knock_out(
    model: nn.Module,
    *,
    spans: Spans,
    layers: Layers = None,
    heads: str | Iterable[str] | None = None,
    since: int | Iterable[int] | None = None,
    blocks: Blocks = None,
) -> ModelEdit:
    """Keep later tokens from attending to a span.

        with hookscope.knock_out(model, spans=["It leaves at noon."], layers="16-30"):
            scores = hookscope.score(model, [prompt], [" noon"])

    The tokens from `since` on (a number, or one for each row; default: the span's stop) cannot attend to the span in
    the blocks that make `layers` (default: all). Block 0 makes layer 1, and so on. With `heads`, such as ["9.9"], only
    those heads cannot.
    """
    stack = find_stack(model, blocks)
    if spans is None:
        raise HookscopeError("knock_out needs spans=: a (start, stop) or a piece of text for each row.")
    refuse_learnt_tokens(stack, in_cache_too=True)
    chosen = [layer for layer in resolve_layers(layers, stack.depth) if layer > 0]
    if not chosen:
        raise HookscopeError(f"No block makes layer 0, so it has no attention. Choose from 1 to {stack.depth}.")
    if heads is not None and layers is not None:
        raise HookscopeError("A head's name says its block, so give either heads= or layers=.")
    where = dict.fromkeys(chosen) if heads is None else named_heads(stack, heads)
    given = np.asarray(list(since) if isinstance(since, Iterable) else since)
    if since is not None and (given.dtype.kind not in "iu" or given.ndim > 1 or (given < 0).any()):
        raise HookscopeError(f"since= is a token's position from 0 on, or one for each row, not {since!r:.80}.")
    return intervening(stack, [KnockOut(spans=checked_spans(spans), heads=where, since=given.tolist())])


@public
def edit_attention(
    model: nn.Module,
    function: Callable[[Tensor], Tensor],
    *,
    spans: Spans,
    heads: str | Iterable[str] | None = None,
    tokens: str = "all",
    blocks: Blocks = None,
) -> ModelEdit:
    """Replace the attention scores from some tokens to a span by what your own function makes of them.

        with hookscope.edit_attention(model, lambda scores: 5 * scores, spans=spans, heads=["10.7"], tokens="last"):
            replies = hookscope.generate(model, prompts)

    `function` gets a flat tensor of scores, after scaling and capping and before the softmax. It must treat each number
    by itself. `heads` are named "block.index", and are by default all. `spans` and `tokens` are as for `steer`, but
    here the span is what the tokens look at.
    """
    stack = find_stack(model, blocks)
    if not callable(function):
        raise HookscopeError(f"edit_attention takes a function from scores to scores, not {function!r:.60}.")
    if spans is None:
        raise HookscopeError("edit_attention needs spans=: a (start, stop) or a piece of text for each row.")
    refuse_learnt_tokens(stack, in_cache_too=True)
    choice = Tokens.parse(tokens, [name for name in EDITABLE if not name.startswith("span")])
    where: dict[str, Any] = {"spans": checked_spans(spans), "heads": named_heads(stack, heads), "tokens": choice}
    return intervening(stack, [ScoreEdit(function=function, _device=input_device(stack), **where)])


def intervening(stack: Stack, interventions: Sequence[Intervention]) -> ModelEdit:
    @contextmanager
    def hooked() -> Iterator[None]:
        team_of(stack).tensor_parallel.require_same(lambda: tuple(one.digest for one in interventions), "edits")
        with Harness.on(stack) as harness:
            with harness.lock.held():
                prepare(harness, stack, interventions)
                for one in interventions:
                    harness.follower.refuse_stray_calls(stack.blocks[min(one.first_block, stack.depth - 1)])
            yield

    return ModelEdit(stack.key, loaded_name(stack), interventions, hooked)


def _each_layer(layer: Layers, depth: int) -> Sequence[Any]:
    """The layers that `layer=` names. A single one, or None, stays as it is."""
    layer = layer.tolist() if isinstance(layer, Tensor | np.ndarray) else layer
    if isinstance(layer, Sized) and not len(layer):
        raise HookscopeError("The list of layers is empty. Name at least one.")
    return resolve_layers(layer, depth) if isinstance(layer, Iterable) else [layer]


def edit_targets(stack: Stack, layer: int | None, tokens: str, spans: Spans, site: str) -> list[dict[str, Any]]:
    """The checked arguments of an `Edit` that say where it acts, for each module that the site has at this layer."""
    choice, site = Tokens.parse(tokens, EDITABLE), Site(site)
    choice.check_spans(spans is not None)
    if spans is not None:
        refuse_learnt_tokens(stack, in_cache_too=True)
    if site == ATTENTION:
        raise HookscopeError("The site 'attention' can only be read. knock_out and edit_attention change it.")
    if layer is None and not site.glob and site != FINAL:
        raise HookscopeError(f"An edit of the site {site!r} needs layer=, from 0 to {stack.depth}.")
    layers = None if layer is None else [resolve_layer(layer, stack.depth)]
    targets = Sites(stack, [site], layers).targets
    if layers and (other := next((key for key in targets if key[1] != layers[0]), None)):
        raise HookscopeError(f"The site {other[0]!r} is at layer {other[1]}, not {layers[0]}. Give layer={other[1]}.")
    shared = {"tokens": choice, "spans": checked_spans(spans)}
    return [shared | {"site": name, "layer": number, "module": module} for (name, number), module in targets.items()]


def _state_edits(stack: Stack, targets: list[dict[str, Any]], given: Any, **how: Any) -> list[StateEdit]:
    edits = [StateEdit(**target, **_vectors(given, _head_size(stack, target)), **how) for target in targets]
    hidden = getattr(stack.config, "hidden_size", None)
    # A stream may be several times as wide, and then a pass will tell.
    if hidden and edits[0].site in (RESID, *BRANCHES) and edits[0].values.shape[-1] % hidden:
        edits[0].check_width(hidden)
    return edits


def _head_size(stack: Stack, target: dict[str, Any]) -> int | None:
    return head_size(stack, target["layer"]) if target["site"] == HEADS else None


def checked_spans(spans: Any) -> Span | list[Span] | None:
    """A single span serves every row."""

    def one(span: Any, place: str) -> Span:
        if not isinstance(span, str) and not is_pair(span):
            raise HookscopeError(f"{place}: {span!r:.80} is not a span. Give (start, stop), or a piece of the text.")
        return span if isinstance(span, str) else (int(span[0]), int(span[1]))

    if spans is None:
        return None
    if isinstance(spans, str) or is_pair(spans) or not isinstance(spans, Iterable):
        return one(spans, "spans=")
    return [one(span, f"Row {number}") for number, span in enumerate(spans)]


def _as_tensor(values: Any) -> Tensor:
    """A tensor stays where it is, whatever torch's default device."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def _vectors(given: Any, head_size: int | None) -> dict[str, Any]:
    """One vector, one for each row, or one for each token of each row: as the fields of a `StateEdit`."""
    try:
        parts = [_as_tensor(part) for part in given] if isinstance(given, Sequence) else _as_tensor(given)
        if head_size and len(parts) and parts[0].shape[-1:] == (head_size,):  # heads may come as [heads, head size]
            parts = torch.stack(parts) if isinstance(parts, list) and parts[0].ndim == 1 else parts
            parts = [part.flatten(-2) for part in parts] if isinstance(parts, list) else parts.flatten(-2)
        per_token = len(parts) > 0 and parts[0].ndim == 2
        values: Tensor = (
            torch.cat(list(parts)) if per_token else torch.stack(parts) if isinstance(parts, list) else parts
        )
    except (TypeError, ValueError, RuntimeError):
        raise HookscopeError(
            "An edit takes [hidden], [rows, hidden] or a list of [tokens, hidden] of one width."
        ) from None
    if values.ndim not in (1, 2) or not values.numel():
        raise HookscopeError(f"An edit takes [hidden] or [rows, hidden], not the shape {list(values.shape)}.")
    if not values.isfinite().all():
        raise HookscopeError("The edit's vector holds NaN or infinity. Check how it was computed.")
    if per_token:
        return {"values": values, "per_row": True, "offsets": np.cumsum([0, *map(len, parts)]).tolist()}
    values = torch.atleast_2d(values if values.requires_grad else values.clone())  # only one in training may change
    return {"values": values, "per_row": len(values) > 1}
