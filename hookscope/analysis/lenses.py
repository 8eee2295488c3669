"""What `logit_lens` gives: what each layer would say, as a table, a plot and shaded text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from hookscope.analysis.lines import UNKNOWN, Lines, counted, token_names
from hookscope.analysis.plots import label_tokens, literal, new_axes, plot_curves
from hookscope.core.errors import HookscopeError
from hookscope.pages.shading import tint

_MOST_WRITTEN = 32  # tokens in a map whose cells have text


@dataclass(repr=False)
class Lens:
    """Arrays are [rows, layers], and those of the top tokens [rows, layers, top].

    With several tokens a row, the first axis counts tokens, and row i has `offsets[i]:offsets[i + 1]`.
    """

    layers: list[int]
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    answer_ids: np.ndarray  # [rows]: the token that is followed through the layers
    logprob: np.ndarray  # of that token
    rank: np.ndarray  # of that token, from 1
    tokenizer: Any
    logits: torch.Tensor | None = None  # [rows, layers, vocabulary], if they were asked for
    left_out: int = 0  # of a run's vectors, by the choice of tokens
    _lines: Lines | None = None  # where rows may have several tokens
    _of_direction: bool = False

    @property
    def offsets(self) -> np.ndarray:
        """Where each row's tokens start, [rows + 1]."""
        return np.arange(len(self.rank) + 1) if self._lines is None else self._lines.offsets

    def __repr__(self) -> str:
        layers = counted(len(self.layers), "layer")
        if self._of_direction:
            middle = len(self.layers) // 2
            tokens = ", ".join(map(repr, self._texts(self.top_ids[0, middle])))
            return f"<Lens of a direction: {layers}; layer {self.layers[middle]} promotes {tokens}>"
        ends = np.unique(self.offsets[1:])  # an answer follows a row's last token
        first = (np.median(self.rank[ends[ends > 0] - 1], 0) == 1).nonzero()[0]
        leads = f"first from layer {self.layers[first[0]]}" if len(first) else "never first"
        tokens = "" if self._lines is None else f", {counted(len(self.rank), 'token')}"
        left = f"; {counted(self.left_out, 'vector')} left out, which tokens='all' reads" * bool(self.left_out)
        return f"<Lens: {counted(len(self.offsets) - 1, 'row')}{tokens}, {layers}; the typical answer is {leads}{left}>"

    def frame(self) -> pd.DataFrame:
        """A line for each row and layer: the top token, and the answer's token with its log-probability and rank.

        With several tokens a row it is one for each token and layer, with its position, message, role and token.
        """
        count, layers = self.rank.shape
        places = pd.DataFrame({"row": np.arange(count)}) if self._lines is None else self._lines.frame()
        return (
            places.iloc[np.repeat(np.arange(count), layers)]
            .reset_index(drop=True)
            .assign(
                layer=np.tile(self.layers, count),
                top=self._texts(self.top_ids[..., 0].ravel()),
                top_logprob=self.top_logprobs[..., 0].ravel(),
                answer=self._texts(np.repeat(self.answer_ids, layers)),
                logprob=self.logprob.ravel(),
                rank=self.rank.ravel(),
            )
        )

    def plot(self, row: int = 0, positions: range | None = None) -> Figure:
        """The answers' median rank by layer, in a band that holds half the rows.

        With several tokens a row it is one `row`'s map of tokens by layers, or that of some `positions`. Up to 32
        tokens, each cell has its top token. Beyond that, the colour is the answer's probability.
        """
        if self._lines is not None:
            lines = np.arange(len(self.rank))[self._lines.of_row(row)]
            lines = lines if positions is None else lines[np.isin(self._lines.position[lines], list(positions))]
            if not len(lines):
                raise HookscopeError(f"Row {row} has no token that was read at these positions.")
            return self._map(self._lines, lines)
        low, median, high = np.quantile(self.rank, [0.25, 0.5, 0.75], axis=0)
        table = pd.DataFrame({"layer": self.layers, "rank": median, "low": low, "high": high})
        figure = plot_curves(table, "layer", "rank", "Rank of the answer's first token")
        figure.axes[0].set_yscale("log")
        figure.axes[0].invert_yaxis()
        return figure

    def _map(self, places: Lines, lines: np.ndarray) -> Figure:
        written = len(lines) <= _MOST_WRITTEN
        shares = np.exp(self.top_logprobs[lines, :, 0] if written else self.logprob[lines]).T
        size = (max(5, 2 + 0.56 * len(lines)), 1.6 + 0.2 * len(self.layers)) if written else (9, 4.5)
        axes = new_axes(*size)
        image = axes.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=1, origin="lower", interpolation="none")
        axes.figure.colorbar(
            image, ax=axes, label=f"Probability of the {'top token' if written else 'answer'}", aspect=40
        )
        for (layer, place), text in np.ndenumerate(self._texts(self.top_ids[lines, :, 0].T)) if written else ():
            colour = "white" if shares[layer, place] > 0.6 else "black"
            shown = literal(str(text).replace("\n", "↵"), 8) or "␣"
            axes.text(place, layer, shown, ha="center", va="center", fontsize=7, color=colour)
        label_tokens(axes.yaxis, list(map(str, self.layers)), self.layers, len(self.layers) if written else 12)
        axes.set_ylabel("Layer")
        places.label(axes, lines)
        return axes.figure

    def _repr_html_(self) -> str | None:
        if self._lines is None or (self._lines.token_id == UNKNOWN).all():
            return None
        answers, settled = self._texts(self.answer_ids), (self.rank[:, ::-1] == 1).cumprod(1).sum(1)

        def shade(line: int) -> tuple[str, str]:
            since = f"first from layer {self.layers[-settled[line]]}" if settled[line] else "not first in the end"
            return tint(settled[line] / len(self.layers)), f"then {answers[line]!r}, {since}"

        intro = "The deeper a token's shade, the earlier the layer from which the answer after it stays first."
        return self._lines.view(intro, [("", shade)])

    def _texts(self, ids: np.ndarray) -> np.ndarray:
        return token_names(self.tokenizer, ids)
