"""Figures for results. They are made without pyplot, so they need no display and leave no global state."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


class NotebookFigure(Figure):
    """A notebook shows it even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png", dpi=110)
        return picture.getvalue()


def new_axes(width: float = 6, height: float = 3.6) -> Any:
    axes = NotebookFigure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def literal(text: object, most: int = 60) -> str:
    """Users' text on one line, without matplotlib taking any of it for a formula or a hidden label."""
    line = " ".join(str(text).split())
    line = line if len(line) <= most else f"{line[: most - 1]}…"
    return (f" {line}" if line.startswith("_") else line).replace("$", r"\$")


def plot_curves(table: pd.DataFrame, x: str, y: str, label: str, by: str | None = None) -> Figure:
    """A line for each value of `by`, in a band from `low` to `high` if the table has those."""
    axes = new_axes()
    for name, rows in table.groupby(by, sort=False) if by else [(None, table)]:
        (line,) = axes.plot(rows[x].to_numpy(), rows[y].to_numpy(), "o-", markersize=3, label=by and literal(name))
        if "low" in rows:
            axes.fill_between(rows[x], rows["low"], rows["high"], alpha=0.2, linewidth=0, color=line.get_color())
    axes.set(xlabel="Relative depth" if x == "depth" else x.capitalize(), ylabel=label)
    if x != "depth":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if by and len(table):
        axes.legend(frameon=False)
    return axes.figure


def heat_map(axes: Any, values: np.ndarray, label: str, centre: float = 0.0, **placing: Any) -> None:
    """Blue above `centre` and red below, on one scale."""
    reach = float(np.nanmax(np.abs(values - centre), initial=1e-9))
    image = axes.imshow(values, aspect="auto", cmap="RdBu", vmin=centre - reach, vmax=centre + reach, **placing)
    axes.figure.colorbar(image, ax=axes, label=label)


def label_tokens(axis: Any, texts: Sequence[str], numbers: Any, most: int) -> None:
    """Label the places 0, 1, ... of an axis with the texts, or with some of the numbers where those would not fit."""
    if len(texts) <= most:
        axis.set_ticks(range(len(texts)), [literal(text.replace("\n", "↵"), 14) for text in texts], fontsize="small")
    else:
        places = [int(n) for n in MaxNLocator(min(10, most), integer=True).tick_values(0, len(texts)) if n < len(texts)]
        axis.set_ticks(places, [str(numbers[n]) for n in places], fontsize="small")
