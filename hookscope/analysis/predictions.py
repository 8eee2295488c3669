"""What `predict` gives: how well a model foresaw each token, as a table, a plot and shaded text."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hookscope.analysis.lines import UNKNOWN, Lines, counted, token_names
from hookscope.analysis.plots import NotebookFigure
from hookscope.core.records import Record
from hookscope.pages.shading import BLUE, ORANGE, tint

_DEEPEST_LOSS = 12.0  # nats


@dataclass(repr=False)
class Predictions:
    """What `hookscope.predict` gives. In a notebook it shows the text, shaded by its loss or, with `versus`, by `kl`.

    A line is about the prediction of its token, from the state before it. Arrays have an entry for each line, and
    row i has `offsets[i]:offsets[i + 1]`. The line about what comes next has no token, and so NaN as its `logprob`.
    """

    top_ids: np.ndarray  # [lines, top]
    top_logprobs: np.ndarray
    logprob: np.ndarray
    rank: np.ndarray  # from 1; 0 where there is no token
    entropy: np.ndarray  # in nats
    rows: list[Record]  # each row's columns
    plan: str  # that ran, as in `Scores`
    _lines: Lines
    top_ids_versus: np.ndarray | None = None  # [lines]
    logprob_versus: np.ndarray | None = None
    kl: np.ndarray | None = None  # KL(this model ‖ versus), in nats

    @property
    def offsets(self) -> np.ndarray:
        """Where each row's lines start, [rows + 1]."""
        return self._lines.offsets

    @property
    def loss(self) -> np.ndarray:
        """Each row's mean negative log-probability, in nats. It is NaN for a row without a token."""
        by_row = pd.Series(-self.logprob.astype(float)).groupby(self._lines.row).mean()
        return by_row.reindex(range(self._lines.rows)).to_numpy()

    def __repr__(self) -> str:
        known = self.logprob[self._lines.token_id != UNKNOWN]
        said = [counted(self._lines.rows, "row")]
        if len(known):
            said += [counted(len(known), "token"), f"mean loss {-known.mean():.2f}"]
        else:
            said += [f"next {', '.join(map(repr, self._names(self.top_ids[:5, 0])))}{', ...' * (len(self.rank) > 5)}"]
        said += [] if self.kl is None else [f"mean KL {self.kl.mean():.3g}"]
        return f"<Predictions: {', '.join(said)}>"

    def frame(self) -> pd.DataFrame:
        """A line for each token: row, position, message, role, token, logprob, rank, entropy, top and top_logprob.

        With `versus`, logprob_versus, top_versus and kl follow.
        """
        table = self._lines.frame().assign(
            logprob=self.logprob,
            rank=pd.arrays.IntegerArray(self.rank, self.rank == 0),
            entropy=self.entropy,
            top=self._names(self.top_ids[:, 0]),
            top_logprob=self.top_logprobs[:, 0],
        )
        if self.top_ids_versus is None:
            return table
        return table.assign(logprob_versus=self.logprob_versus, top_versus=self._names(self.top_ids_versus), kl=self.kl)

    def plot(self, row: int = 0) -> Figure:
        """One row's loss and entropy along its tokens, and with `versus` the divergence. With "next", all rows'."""
        lines = slice(None) if self._lines.one_a_row else self._lines.of_row(row)
        curves = {"loss": -self.logprob, "entropy": self.entropy}
        if self.logprob_versus is not None:
            curves = {"loss": -self.logprob, "loss of versus": -self.logprob_versus}
        if np.isnan(self.logprob[lines]).all():
            curves = {"entropy": self.entropy}
        panels = [("Nats", curves), *([] if self.kl is None else [("KL, in nats", {"": self.kl})])]
        figure = NotebookFigure(figsize=(9, 1.4 + 2.4 * len(panels)), layout="constrained")
        every = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (label, shown) in zip(every, panels):
            for n, (name, values) in enumerate(shown.items()):
                axes.plot(values[lines], label=name, zorder=3 - n, **self._lines.curve_style(lines))
            axes.set_ylabel(label)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(frameon=False, fontsize="small", loc="outside upper center", ncols=2)
        self._lines.label(every[-1], lines)
        return figure

    def _repr_html_(self) -> str | None:
        if (self._lines.token_id == UNKNOWN).all():
            return None
        deepest = _DEEPEST_LOSS if self.kl is None else float(self.kl[np.isfinite(self.kl)].max(initial=1e-9))

        def shade(line: int) -> tuple[str, str]:
            top = self._names(self.top_ids[line, :1])[0]
            note = f"log-probability {self.logprob[line]:.2f}, rank {self.rank[line]}; likeliest {top!r}"
            if self.kl is None or self.top_ids_versus is None:
                return tint(-self.logprob[line] / deepest, ORANGE), note
            other = self._names(self.top_ids_versus[line : line + 1])[0]
            return tint((self.kl[line] / deepest) ** 0.5, BLUE), f"KL {self.kl[line]:.3g}; {note}, versus {other!r}"

        what = "the less the model expected it" if self.kl is None else "the more the two predictions of it differ"
        return self._lines.view(f"The deeper a token's shade, {what}, up to {deepest:.3g} nats.", [("", shade)])

    def _names(self, ids: np.ndarray) -> np.ndarray:
        return token_names(self._lines.tokenizer, ids)
