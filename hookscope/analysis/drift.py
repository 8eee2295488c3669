"""`drift`: how far the states of paired rows lie apart, layer by layer."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hookscope.analysis import stats
from hookscope.analysis.distances import METRICS, distances
from hookscope.analysis.plots import plot_curves
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.identity import architecture_difference, identity_of
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, resolve_layers
from hookscope.core.positions import Tokens
from hookscope.store.activations import Activations, holds_gradients
from hookscope.store.columns import column
from hookscope.store.vectors import read_vectors, require_run


class DriftTable(pd.DataFrame):
    """A DataFrame whose `plot()` draws its curve. `pairs` has each pair's distances, [pairs, layers]."""

    _metadata = ["metric", "pairs"]  # noqa: RUF012

    def plot(self, *args: Any, **kwargs: Any) -> Figure | Any:  # type: ignore[override]
        """With arguments, it is pandas' own."""
        if args or kwargs:
            return pd.DataFrame(self).plot(*args, **kwargs)
        return plot_curves(self, "layer", "mean", f"Distance ({self.metric})")


@public
def drift(
    a: Activations,
    b: Activations,
    metric: str = "cosine",
    on: str | None = None,
    group: str | None = None,
    *,
    layers: Layers = None,
    site: str | None = None,
    seed: int = 0,
) -> DriftTable:
    """The mean distance from `a` to `b` at each layer that both have: a DataFrame of layer, mean, low, high and n.

        hookscope.drift(acts.select(condition="bare"), acts.select(condition="context"), on="task")

    Rows are paired by the column `on`, or else in order. `metric` is "cosine", "standardised" or "relative_l2".
    The 95% intervals resample pairs, or the whole groups that the column `group` of `a` names; they take ten.

    Where rows have several vectors, two paired rows need the same tokens. Then each vector and its partner are a pair,
    in the order of `a.vectors()`, and the intervals resample whole rows.
    """
    if metric not in METRICS:
        raise HookscopeError(f"metric is one of {listing(METRICS)}, not {metric!r}.")
    for acts in (a, b):
        require_run(acts, "Drift")
    if holds_gradients(a) != holds_gradients(b):
        raise HookscopeError("One of the two holds gradients, and the other states. Drift compares like with like.")
    if change := architecture_difference(identity_of(a.manifest), identity_of(b.manifest)):
        raise HookscopeError(
            f"Drift compares states of one model, or of two of its checkpoints, and {change}. To compare two "
            "architectures, use a measure such as CKA (recipes/cka.py)."
        )
    site = site or a.main_site
    wanted = resolve_layers(layers, a.manifest["model"]["depth"])
    layers = [layer for layer in a.layers_of(site) if layer in b.layers_of(site) and layer in wanted]
    if not layers or a.manifest["sites"][site]["width"] != b.manifest["sites"][site]["width"]:
        raise HookscopeError("The two have no chosen layer of one width in common. Drift compares states of one model.")
    partners, found = _partners(a, b, on), []
    _require_same_tokens(a, b.select(partners))
    for layer in layers:
        first, second = read_vectors(a, (site, layer)), read_vectors(b, (site, layer), partners)
        found.append(distances(first, second, np.concatenate([first, second]))[metric])
    pairs = np.stack(found, 1)
    estimate = stats.estimate(pairs, groups_of(a, group).repeat(a.offsets.diff().numpy()), seed)
    table = DriftTable({"layer": layers, **vars(estimate), "n": len(pairs)})
    table.metric, table.pairs = metric, pairs
    return table


def groups_of(acts: Activations, group: str | None, rows: np.ndarray | None = None) -> np.ndarray:
    """Each row's group, or each of `rows`'. Without a column, every row is its own."""
    rows = np.arange(len(acts)) if rows is None else rows
    if group is None:
        return rows
    values = column(acts.rows, group)
    if lacking := [row for row in rows if values[row] is None]:
        raise HookscopeError(f"Row {lacking[0]} has no {group!r}. Give every row that counts a group.")
    return np.array([values[row] for row in rows])


def _partners(a: Activations, b: Activations, on: str | None) -> np.ndarray:
    """For each row of `a`, its partner in `b`."""
    if on is None:
        if len(a) != len(b):
            raise HookscopeError(
                f"Rows are paired in order, but there are {len(a)} and {len(b)}. Name a column with on=."
            )
        return np.arange(len(a))
    keys = [column(acts.rows, on) for acts in (a, b)]
    for own in keys:
        if None in own or len(set(own)) < len(own):
            raise HookscopeError(
                f"The column {on!r} is empty or repeats in some rows, so it cannot pair them. Select first."
            )
    if unmatched := set(keys[0]) ^ set(keys[1]):
        raise HookscopeError(
            f"Only one side has {on} {listing(sorted(map(str, unmatched)), 3)}. Select the same rows of both."
        )
    places = {key: n for n, key in enumerate(keys[1])}
    return np.array([places[key] for key in keys[0]])


def _require_same_tokens(a: Activations, b: Activations) -> None:
    """Refuse paired rows whose vectors do not stand at the same tokens, as far as the runs know those."""
    if not (a.manifest["ragged"] or b.manifest["ragged"]):
        return
    if Tokens(a.manifest["tokens"]).pooled != Tokens(b.manifest["tokens"]).pooled:
        raise HookscopeError("One of the two holds means, and the other single tokens. Drift compares like with like.")
    if Tokens(a.manifest["tokens"]).pooled and a.manifest["tokens"] != b.manifest["tokens"]:
        raise HookscopeError(f"These are means of other texts: {a.manifest['tokens']} and {b.manifest['tokens']}.")
    differing = np.flatnonzero((a.offsets.diff() != b.offsets.diff()).numpy())
    if not len(differing) and a.token_ids is not None and b.token_ids is not None:
        differing = (
            np.searchsorted(a.offsets.numpy(), np.flatnonzero((a.token_ids != b.token_ids).numpy()), "right") - 1
        )
    if len(differing):
        raise HookscopeError(
            f"Row {differing[0]} has other tokens than its partner, so their vectors cannot be paired. Choose tokens "
            "that both have, as with tokens='span', or one vector a row, with tokens='last' or 'mean'."
        )
