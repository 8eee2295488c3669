"""What `trace` gives, and its views."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hookscope.core.options import check_count
from hookscope.core.sites import HEADS, OF_UNITS, unit_name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS_DRAWN = 256


@dataclass(repr=False, eq=False)
class Trace:
    """What `trace` gives. The metric is the answer's log-probability, less the rival's if there is one.

    traced.effect     # [layers, columns]: the metric's mean change after the target, with one thing from the source
    traced.top(10), traced.plot()

    The columns are tokens, or else heads or neurons. For those, the rows are the blocks: `effect[9, 6]` is head 9.6.
    NaN stands where a pair has no such token, or a block no such unit.
    """

    logprob: np.ndarray  # [layers, columns]: the metric with that one thing patched, as a mean over the pairs
    layers: list[int]
    positions: list[int]  # of the patched tokens, in the first target that has as many as any
    tokens: list[str]  # the same as text
    source_logprob: float  # the mean metric after the sources as they are
    target_logprob: float  # and after the targets
    site: str
    by_pair: np.ndarray  # [pairs, layers, columns]: the change of each pair's metric
    measured: np.ndarray  # [layers, columns], bool: patched, or estimated from the gradient?
    plan: str  # that ran, as in `Scores`
    as_text: tuple[str, ...] = ()  # what the chat template had no place for in some prompt

    @property
    def effect(self) -> np.ndarray:
        """[layers, columns]: the mean of `by_pair`."""
        return mean_over_pairs(self.by_pair)

    @property
    def restored(self) -> np.ndarray:
        """[layers, columns]: 0 is the target's metric and 1 the source's."""
        return self.effect / ((self.source_logprob - self.target_logprob) or np.nan)

    def top(self, count: int | None = 10) -> "pd.DataFrame":
        """The largest effects of either sign: unit, effect, low and high of a 95% interval over the pairs, measured."""
        import pandas as pd
        from scipy.stats import t

        check_count("count", 1 if count is None else count)
        cells = largest(self.effect, count)
        values = self.by_pair[:, cells[0], cells[1]]
        effect, pairs = mean_over_pairs(values), np.isfinite(values).sum(0)
        freedom = np.where(pairs > 1, pairs - 1, np.nan)
        reach = t.ppf(0.975, freedom) * np.sqrt(mean_over_pairs((values - effect) ** 2) / freedom)
        names = [self._name(*cell) for cell in zip(*cells)]
        return pd.DataFrame({"unit": names, "effect": effect, "low": effect - reach, "high": effect + reach}).assign(
            measured=self.measured[cells]
        )

    def frame(self) -> "pd.DataFrame":
        """A row for each layer and column: layer, then position and token or else unit, logprob, restored."""
        import pandas as pd

        if self.site in OF_UNITS:
            units = [(self.layers[row], self._name(row, column)) for row, column in np.ndindex(self.logprob.shape)]
            table = pd.DataFrame(units, columns=["layer", "unit"])
        else:
            cells = [(layer, *token) for layer in self.layers for token in zip(self.positions, self.tokens)]
            table = pd.DataFrame(cells, columns=["layer", "position", "token"])
        return table.assign(logprob=self.logprob.ravel(), restored=self.restored.ravel())

    def plot(self) -> "Figure":
        """A heat map of the effects: tokens by layers, or blocks by units with the largest named."""
        from hookscope.analysis.plots import heat_map, literal, new_axes

        label, estimated = "Nats that the answer gains", np.isfinite(self.logprob) & ~self.measured
        if estimated.any():
            label += (
                f"\n({self.measured.sum()} measured, the rest estimated)" if self.measured.any() else " (estimated)"
            )
        if self.site in OF_UNITS:
            return self._plot_units(label)
        axes = new_axes(7, min(12, max(3, 1.6 + 0.2 * len(self.tokens))))
        heat_map(axes, self.effect.T, label)
        rows, columns = range(0, len(self.tokens), len(self.tokens) // 60 + 1), range(len(self.layers))
        axes.set_yticks(rows, [literal(repr(self.tokens[n]), 24) for n in rows], size=8)
        axes.set_xticks(shown := columns[:: len(columns) // 12 + 1], [self.layers[n] for n in shown])
        axes.set_xlabel(f"Layer at which {self.site} is patched")
        return axes.figure

    def _plot_units(self, label: str) -> "Figure":
        """Thousands of neurons have no pixel each, so a stripe shows the largest effect among its own."""
        from matplotlib.ticker import MaxNLocator

        from hookscope.analysis.plots import heat_map, new_axes

        effect, axes = self.effect, new_axes(7, min(9, max(3, 1.6 + 0.26 * len(self.layers))))
        stripes = np.array_split(effect, min(effect.shape[1], _COLUMNS_DRAWN), axis=1)
        drawn = np.hstack([np.take_along_axis(one, np.abs(one).argmax(1)[:, None], 1) for one in stripes])
        heat_map(
            axes, drawn, label, interpolation="nearest", extent=(-0.5, effect.shape[1] - 0.5, len(effect) - 0.5, -0.5)
        )
        reach = np.nanmax(np.abs(effect))
        for row, column in zip(*largest(effect, 10 if effect.shape[1] <= 16 else 3)):
            inside = effect.shape[1] <= 16
            colour = "white" if inside and abs(effect[row, column]) > 0.6 * reach else "black"
            name = self._name(row, column) if inside else f" {self._name(row, column)}"
            axes.text(column, row, name, ha="center" if inside else "left", va="center", size=7, color=colour)
        rows = range(0, len(self.layers), len(self.layers) // 32 + 1)
        axes.set_yticks(rows, [self.layers[n] - 1 for n in rows])
        axes.xaxis.set_major_locator(MaxNLocator(16 if self.site == HEADS else 8, integer=True))
        axes.set(xlabel="Head" if self.site == HEADS else "Neuron", ylabel="Block")
        return axes.figure

    def _name(self, row: int, column: int) -> str:
        if self.site in OF_UNITS:
            return unit_name(self.layers[row], column)
        return f"layer {self.layers[row]}, token {self.positions[column]} {self.tokens[column]!r}"

    def __repr__(self) -> str:
        pairs, (row,), (column,) = len(self.by_pair), *largest(self.effect, 1)
        rows, columns = ("blocks", self.site) if self.site in OF_UNITS else ("layers", "tokens")
        how = "" if self.measured[row, column] else "an estimated "
        return (
            f"<Trace of {self.site}: {len(self.layers)} {rows} × {self.logprob.shape[1]} {columns}, {pairs} "
            f"{'pair' if pairs == 1 else 'pairs'}; source {self.source_logprob:.2f}, target {self.target_logprob:.2f}; "
            f"the largest effect is {how}{self.effect[row, column]:+.2f}, at {self._name(row, column)}>"
        )


def mean_over_pairs(values: np.ndarray) -> np.ndarray:
    """Of those that have a value."""
    counts = np.isfinite(values).sum(0)
    return np.nansum(values, 0) / np.where(counts, counts, np.nan)


def largest(effect: np.ndarray, count: int | None) -> tuple[np.ndarray, ...]:
    """Rows and columns, by the size of the effect."""
    order = np.argsort(-np.abs(effect), axis=None, kind="stable")[: np.isfinite(effect).sum()]
    return np.unravel_index(order[:count], effect.shape)
