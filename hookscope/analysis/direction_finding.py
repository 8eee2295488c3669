"""`direction`: the difference between classes' mean states, at every layer."""

from typing import Any

import numpy as np
import torch

from hookscope.analysis.directions import Direction, contrast, warn_of_first_tokens
from hookscope.analysis.labels import Label, as_targets, labelled_rows, watched_class
from hookscope.analysis.stretches import BATCH_BYTES, RunPassages
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layers
from hookscope.core.positions import Tokens
from hookscope.core.records import PREFIX
from hookscope.store.activations import Activations, holds_gradients
from hookscope.store.vectors import read_vectors, require_run


@public
def direction(
    acts: Activations, label: Label, toward: Any = None, *, layers: Layers = None, site: str | None = None
) -> Direction:
    """The mean state of the class `toward`, less the mean of the other classes' means, at each layer of a run.

        d = hookscope.direction(acts, "mood", toward="bad")

    `label` is a column, or a value for each row; rows without one are left out. Of two classes, `toward` is by default
    the second in sorted order. A row with several vectors counts once, by their mean; its first token, special tokens
    and a template's frame are left out of that. A run of `tokens="mean"` has the first token in it for good, so take
    "after-first-mean".
    """
    require_run(acts, "direction")
    name, rows, values = labelled_rows(acts, label)
    acts, (classes, numbers) = acts.select(rows), np.unique(as_targets(values, name, False)[0], return_inverse=True)
    if len(classes) < 2:
        raise HookscopeError(f"All rows have the same {name!r}, so there is no contrast. Add rows of another class.")
    chosen = watched_class(classes.tolist(), toward, "Name the class that the direction points to, with toward=")
    site, about = site or acts.main_site, acts.manifest["model"]
    held = acts.layers_of(site)
    if not (wanted := [layer for layer in resolve_layers(layers, about["depth"]) if layer in held]):
        raise HookscopeError(f"None of these layers was captured. This run has {format_layers(held)}.")
    weights = _weights(acts, numbers, classes)
    if acts.manifest["tokens"] == "mean" and not holds_gradients(acts):
        shares_of_first = weights @ [1 / row[f"{PREFIX}tokens"] for row in acts.rows]
        if not np.allclose(shares_of_first, shares_of_first[0]):
            warn_of_first_tokens(stacklevel=3)
    vectors = {layer: contrast(_class_means(acts, site, layer, weights), chosen) for layer in wanted}
    return Direction(vectors, site, about["depth"], about.get("type"))


def _weights(acts: Activations, numbers: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Give each vector's share in each class's mean, [classes, vectors]."""
    offsets = acts.offsets.numpy()
    counted, rows = np.ones(offsets[-1]), np.repeat(np.arange(len(acts)), np.diff(offsets))
    if Tokens(acts.manifest["tokens"]).token_by_token:
        counted[:] = 0
        for first, passages in zip(offsets, RunPassages(acts).of_row):
            for start, stop in first + passages:
                counted[start:stop] = 1
    in_row = counted / np.bincount(rows, counted).clip(1)[rows]
    weights = in_row * (numbers[rows] == np.arange(len(classes))[:, None])
    if not (totals := weights.sum(1, keepdims=True)).all():
        raise HookscopeError(f"No row of the class {classes.tolist()[totals.argmin()]!r} has a token after its first.")
    return weights / totals


def _class_means(acts: Activations, site: str, layer: int, weights: np.ndarray) -> np.ndarray:
    """Sum some rows at a time, in float64, so that the run may be larger than memory."""
    offsets, width = acts.offsets.numpy(), acts.manifest["sites"][site]["width"]
    means, batches = np.zeros((len(weights), width)), offsets[1:] * 8 * width // BATCH_BYTES
    for rows in np.split(np.arange(len(acts)), np.flatnonzero(np.diff(batches)) + 1):
        shares = torch.from_numpy(weights[:, offsets[rows[0]] : offsets[rows[-1] + 1]])
        means += (shares @ torch.from_numpy(read_vectors(acts, (site, layer), rows)).double()).numpy()
    return means
