"""What `sweep` gives: each setting's effect and its damage, beside those of a random vector."""

import warnings
from dataclasses import dataclass
from numbers import Real

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from hookscope.analysis.directions import Direction
from hookscope.analysis.lines import counted
from hookscope.analysis.plots import new_axes
from hookscope.core.errors import HookscopeError, HookscopeWarning


@dataclass(repr=False)
class Sweep:
    """What `hookscope.sweep` gives. All its figures are in nats."""

    direction: Direction
    plan: str  # that ran, as in `Scores`
    _table: pd.DataFrame

    def __repr__(self) -> str:
        table, top = self._table, self._table.loc[self._table.effect.idxmax()]
        return (
            f"<Sweep: {counted(table.layer.nunique(), 'layer')} by {counted(table.scale.nunique(), 'scale')}; the "
            f"largest effect is {top.effect:.2f} at layer {top.layer:.0f} and scale {top.scale:g}, "
            f"with a KL of {top.kl:.3g}>"
        )

    def frame(self) -> pd.DataFrame:
        """A line for each setting: layer, scale, effect, low, high, kl, random_effect and random_kl.

        `low` and `high` are the effect's 95% bootstrap interval over the prompts, which takes ten of them.
        """
        return self._table.copy()

    def best(self, max_kl: float = 0.1) -> Direction:
        """The setting with the largest effect whose `kl` is at most `max_kl`, as a direction of one layer at its scale.

        It warns where that does no better than its control, or than no steering.
        """
        if not isinstance(max_kl, Real):
            raise HookscopeError(f"max_kl is a number, or math.inf for no limit, not {max_kl!r:.60}.")
        within = self._table[self._table.kl <= max_kl]
        if not len(within):
            raise HookscopeError(
                f"No setting has a KL of at most {max_kl:g}: the least is {self._table.kl.min():.3g}. Sweep smaller "
                "scales, or raise max_kl."
            )
        line = within.loc[within.effect.idxmax()]
        if line.effect <= max(line.random_effect, 0):
            warnings.warn(
                f"The best setting, layer {line.layer:.0f} at scale {line.scale:g}, does no better than "
                f"{'the control, a random vector' if line.effect <= line.random_effect else 'no steering'}: its effect "
                f"is {line.effect:.3g}, and the control's {line.random_effect:.3g}. "
                "Check the direction's sign and the answers.",
                HookscopeWarning,
                stacklevel=2,
            )
        return float(line.scale) * self.direction.at([int(line.layer)])

    def plot(self) -> Figure:
        """Effect against KL. Each layer has a curve through its scales, and its control a dotted one."""
        axes, layers = new_axes(7, 4.4), self._table.groupby("layer")
        for n, (layer, table) in enumerate(layers):
            lines, colour = table.sort_values("scale"), colormaps["viridis"](0.9 * n / max(1, len(layers) - 1))
            axes.plot(lines.kl, lines.effect, "o-", color=colour, markersize=4, label=f"layer {layer}")
            axes.vlines(lines.kl, lines.low, lines.high, color=colour, alpha=0.4)
            axes.plot(lines.random_kl, lines.random_effect, "x:", color=colour, alpha=0.7, markersize=4)
            for line in lines.itertuples() if len(self._table) <= 24 else ():
                axes.annotate(
                    f"×{line.scale:g}", (line.kl, line.effect), (4, -9), textcoords="offset points", fontsize=7
                )
        axes.plot([], [], "x:", color="0.4", label="random vector")
        axes.axhline(0, color="0.85", zorder=0)
        if (self._table[["kl", "random_kl"]] > 0).all(axis=None):
            axes.set_xscale("log")
        axes.set(xlabel="KL on the neutral texts, in nats a token", ylabel="Effect on the answers, in nats")
        axes.figure.legend(frameon=False, fontsize="small", loc="outside right upper", ncols=1 + len(layers) // 20)
        return axes.figure
