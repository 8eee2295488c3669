"""`steer`, `patch` and `knock_out`: context managers that change what a model computes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, resolve_layer, resolve_layers
from hookscope.core.positions import EDITABLE, Span, Tokens, is_pair
from hookscope.core.sites import BRANCHES
from hookscope.hooks.harness import Harness
from hookscope.hooks.interventions import Intervention, KnockOut, StateEdit
from hookscope.hooks.readiness import prepare
from hookscope.model.blocks import Blocks, Stack, find_stack

Spans = Iterable[Span] | Span | None


@public
def steer(
    model: nn.Module,
    *,
    layer: int,
    vector: Any,
    scale: float = 1.0,
    tokens: str = "all",
    spans: Spans = None,
    site: str = "resid",
    blocks: Blocks = None,
) -> AbstractContextManager[None]:
    """Add `scale * vector` to a site at `layer`.

        with hookscope.steer(model, layer=12, vector=direction, scale=2):
            model.generate(**batch)

    `vector` is [hidden], or [rows, hidden]. `tokens` is "all" (generated ones too), "last" (of the prompt), "last:N",
    "from-last" (that token and all after it), or "span" or "span-last" with `spans`.
    `site` is "resid", "attn" or "mlp".
    """
    stack = find_stack(model, blocks)
    target = edit_target(stack, layer, tokens, spans, site)
    return intervening(stack, StateEdit(operation="add", scale=float(scale), **target, **_vectors(vector)))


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
) -> AbstractContextManager[None]:
    """Replace a site's value at `layer`.

        with hookscope.patch(model, layer=12, state=donor.layer(12)):
            logits = model(**batch).logits

    `state` is [hidden], [rows, hidden], or a list with a [tokens, hidden] for each row. The rest is as for `steer`.
    """
    stack = find_stack(model, blocks)
    target = edit_target(stack, layer, tokens, spans, site)
    return intervening(stack, StateEdit(operation="replace", **target, **_vectors(state)))


@public
def knock_out(
    model: nn.Module,
    *,
    spans: Spans,
    layers: Layers = None,
    since: int | Iterable[int] | None = None,
    blocks: Blocks = None,
) -> AbstractContextManager[None]:
    """Keep later tokens from attending to a span.

        with hookscope.knock_out(model, spans=["It leaves at noon."], layers="16-30"):
            scores = hookscope.score(model, [prompt], [" noon"])

    The tokens from `since` on (a number, or one for each row; default: the span's stop) cannot attend to the span in
    the blocks that make `layers` (default: all). Block k makes layer k, counted from 1.
    """
    stack = find_stack(model, blocks)
    if spans is None:
        raise HookscopeError("knock_out needs spans=: a (start, stop) or a piece of text for each row.")
    chosen = [layer for layer in resolve_layers(layers, stack.depth) if layer > 0]
    if not chosen:
        raise HookscopeError(f"No block makes layer 0, so it has no attention. Choose from 1 to {stack.depth}.")
    given = np.asarray(list(since) if isinstance(since, Iterable) else since)
    if since is not None and (given.dtype.kind not in "iu" or given.ndim > 1 or (given < 0).any()):
        raise HookscopeError(f"since= is a token's position from 0 on, or one for each row, not {since!r:.80}.")
    return intervening(stack, KnockOut(spans=_spans(spans), layers=chosen, since=given.tolist()))


@contextmanager
def intervening(stack: Stack, intervention: Intervention) -> Iterator[None]:
    with Harness.on(stack) as harness:
        prepare(harness, stack, [intervention])
        layers = intervention.layers if isinstance(intervention, KnockOut) else [intervention.layer]  # type: ignore[attr-defined]
        with harness.follower.refuse_stray_calls(stack.blocks[max(layers[0] - 1, 0)]):
            harness.interventions.append(intervention)
            try:
                yield
            finally:
                harness.interventions.remove(intervention)


def edit_target(stack: Stack, layer: int, tokens: str, spans: Spans, site: str) -> dict[str, Any]:
    """The checked arguments that say where an edit acts."""
    choice, layer = Tokens.parse(tokens, EDITABLE), resolve_layer(layer, stack.depth)
    choice.check_spans(spans is not None)
    if site not in ("resid", *BRANCHES):
        raise HookscopeError(f"An edit acts on the site 'resid', 'attn' or 'mlp', not {site!r}.")
    if site != "resid" and layer == 0:
        raise HookscopeError(f"The site {site!r} has no value at layer 0. Block k makes layer k.")
    return {"layer": layer, "tokens": choice, "spans": _spans(spans), "site": site}


def _spans(spans: Any) -> Span | list[Span] | None:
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


def _vectors(given: Any) -> dict[str, Any]:
    """One vector, one for each row, or one for each token of each row: as the fields of a `StateEdit`."""
    try:
        parts = [_as_tensor(part) for part in given] if isinstance(given, Sequence) else _as_tensor(given)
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
    values = torch.atleast_2d(values)
    return {"values": values, "per_row": len(values) > 1}
