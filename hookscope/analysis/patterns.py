"""Attention patterns, as a table, a heat map and shaded text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hookscope.pages.shading import Panel, Shaded, notebook_view, tint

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

        from hookscope.analysis.plots import NotebookFigure, label_tokens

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
            label_tokens(axes.yaxis, names, numbers, int(height / 0.15))
        label_tokens(every[-1].xaxis, self.tokens, range(len(self.tokens)), _MOST_LABELS)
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
        chosen, first = len(self.positions), self.positions[0]
        source = f"token {first}, “{self.tokens[first]}”" if chosen == 1 else f"{chosen} tokens, as their mean"
        intro = f"Attention from {source}. Each head has its own scale, on which the first token does not count."
        if len(shown) < len(self.heads):
            intro += (
                f" These are the {len(shown)} of {len(self.heads)} heads that look most at any one other token; "
                "heads= chooses."
            )
        return notebook_view(intro, [self._panel(self.heads[n], means[n], float(peaks[n])) for n in shown])

    def _panel(self, head: str, weights: Tensor, peak: float) -> Panel:
        legend = f"{float(weights[0]):.0%} on the first token, and at most {peak:.1%} on another"
        pieces = [
            Shaded(text, tint(shade**0.5) * (shade >= _FAINTEST), f"{weight:.3f}")
            for text, weight, shade in zip(self.tokens, weights.tolist(), (weights / _deepest(weights)).tolist())
        ]
        return Panel(f"Head {head}", [Shaded(legend)], pieces)


def _deepest(weights: Tensor) -> float:
    """The weight with the deepest colour. Heads park spare attention on the first token, which would drown all else."""
    return max(float(weights[..., min(1, weights.shape[-1] - 1) :].max()), 1e-9)
