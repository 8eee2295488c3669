"""Attention patterns, as a table, a heat map and shaded text."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hookscope.pages.html import render

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_SHOWN = 6, 12  # heads in a plot of each, and as text
_MOST_LABELS, _MOST_CELLS = 48, 300  # along an axis
_FAINTEST = 0.03  # of a head's deepest shade


@dataclass(repr=False)
class Pattern:
    """What `hookscope.attention` gives. In a notebook it shows the text, shaded head by head."""

    weights: Tensor  # [heads, chosen tokens, all tokens], float32; a line sums to 1, less what a sink takes
    heads: list[str]
    tokens: list[str]  # what each token of the prompt adds to its text
    positions: list[int]  # of the chosen tokens
    plan: str  # that ran, as in `Scores`

    def __repr__(self) -> str:
        return f"<Pattern of {len(self.heads)} heads, from {len(self.positions):,} of {len(self.tokens):,} tokens>"

    def frame(self) -> "pd.DataFrame":
        """A line for each head, chosen token and token up to it: head, query, key, query_token, key_token, weight."""
        import pandas as pd

        rows, keys = np.nonzero(np.arange(len(self.tokens)) <= np.array(self.positions)[:, None])
        pairs = {
            "query": np.tile(np.array(self.positions)[rows], len(self.heads)),
            "key": np.tile(keys, len(self.heads)),
        }
        texts = np.array(self.tokens, object)
        return pd.DataFrame(
            {"head": np.array(self.heads, object).repeat(len(keys))}
            | pairs
            | {f"{name}_token": texts[positions] for name, positions in pairs.items()}
            | {"weight": self.weights.numpy()[:, rows, keys].ravel()}
        )

    def plot(self) -> "Figure":
        """A heat map for each head. For one chosen token or many heads, one map with a line for each head."""
        from matplotlib.colors import PowerNorm

        from hookscope.analysis.plots import NotebookFigure

        labels = [self.tokens[n] for n in self.positions]
        panels: list[tuple[str, Tensor, list[str], Any]]  # title, weights, and each line's text and short name
        if len(self.heads) <= _MOST_PANELS and len(labels) > 1:
            panels = [(f"Head {head}", own, labels, self.positions) for head, own in zip(self.heads, self.weights)]
        else:
            title = f"Mean over {len(labels):,} tokens" if len(labels) > 1 else f"From token {self.positions[0]:,}"
            panels = [(title, self.weights.mean(1), self.heads, self.heads)]
        height = np.clip(0.2 * len(panels[0][1]), 0.6, 4.5 if len(panels) > 1 else 8)
        figure = NotebookFigure(figsize=(9, 1.4 + len(panels) * (height + 0.4)), layout="constrained")
        every = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        norm = PowerNorm(0.5, 0, deepest := max(_deepest(values) for _, values, *_ in panels))
        for axes, (title, values, names, numbers) in zip(every, panels):
            cells = torch.nn.functional.adaptive_max_pool2d(values[None], [min(n, _MOST_CELLS) for n in values.shape])[
                0
            ]
            extent = -0.5, values.shape[1] - 0.5, values.shape[0] - 0.5, -0.5
            image = axes.imshow(
                cells.numpy(), aspect="auto", cmap="Blues", norm=norm, extent=extent, interpolation="none"
            )
            axes.set_title(title, fontsize="medium")
            axes.set_ylabel("Head" if names is self.heads else "Token that attends")
            _label(axes.yaxis, names, numbers, int(height / 0.15))
        _label(every[-1].xaxis, self.tokens, range(len(self.tokens)), _MOST_LABELS)
        every[-1].tick_params("x", rotation=90 * (len(self.tokens) <= _MOST_LABELS))
        pooled = max(panels[0][1].shape) > _MOST_CELLS
        every[-1].set_xlabel("Token attended to" + " (a cell shows the largest of its weights)" * pooled)
        clipped = max(float(values.max()) for _, values, *_ in panels) > deepest
        figure.colorbar(image, ax=list(every), label="Attention", extend="max" if clipped else "neither", aspect=30)
        return figure

    def _repr_html_(self) -> str:
        means = self.weights.mean(1)
        peaks = means[:, min(1, len(self.tokens) - 1) :].amax(1)
        shown = sorted(peaks.argsort(descending=True, stable=True)[:_MOST_SHOWN].tolist())
        heads = [(self.heads[n], float(means[n, 0]), float(peaks[n]), self._shaded(means[n])) for n in shown]
        return render("analysis/pattern.html", heads=heads, pattern=self)

    def _shaded(self, weights: Tensor) -> list[tuple[str, float, float]]:
        """Pieces of the text, each with its weight and its shade from 0 to 1. Those without a shade are joined."""
        pieces, shades = list[tuple[str, float, float]](), (weights / _deepest(weights)).clamp(max=1).tolist()
        for faint, group in itertools.groupby(zip(self.tokens, weights.tolist(), shades), lambda at: at[2] < _FAINTEST):
            own = list(group)
            pieces += [("".join(text for text, *_ in own), 0.0, 0.0)] if faint else own
        return pieces


def _deepest(weights: Tensor) -> float:
    """The weight with the deepest colour. Heads park spare attention on the first token, which would drown all else."""
    return max(float(weights[..., min(1, weights.shape[-1] - 1) :].max()), 1e-9)


def _label(axis: Any, texts: list[str], numbers: Any, most: int) -> None:
    """With the texts, or with some of the numbers where those would not fit."""
    from matplotlib.ticker import MaxNLocator

    from hookscope.analysis.plots import literal

    if len(texts) <= most:
        axis.set_ticks(range(len(texts)), [literal(text.replace("\n", "↵"), 14) for text in texts], fontsize="small")
    else:
        places = [int(n) for n in MaxNLocator(min(10, most), integer=True).tick_values(0, len(texts)) if n < len(texts)]
        axis.set_ticks(places, [str(numbers[n]) for n in places], fontsize="small")
