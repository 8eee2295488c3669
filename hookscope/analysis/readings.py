"""What `read` gives: a reader's values at each token, as a table, a plot and shaded text."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hookscope.analysis.lines import UNKNOWN, Lines, counted
from hookscope.analysis.plots import heat_map, label_tokens, literal, new_axes
from hookscope.core.layers import format_layers
from hookscope.core.memory import require_room
from hookscope.core.records import Record
from hookscope.pages.shading import signed_tint

_MOST_CURVES, _MOST_MAPPED, _MOST_SHADED = 6, 40, 4  # units
_BYTES_A_VALUE = 120  # in a frame, while it is made


@dataclass(repr=False)
class Readings:
    """What `hookscope.read` gives. In a notebook it shows the text, shaded by its values.

    found.values    # [tokens, units]; row i has `offsets[i]:offsets[i + 1]`
    found.layers, found.units       # of each column

    With `top`, `values` is [tokens, top], and `top_units` has the place of each in `layers` and `units`.
    """

    values: np.ndarray
    layers: np.ndarray
    units: np.ndarray
    top_units: np.ndarray | None
    rows: list[Record]  # each row's columns
    plan: str  # that ran, as in `Scores`
    _lines: Lines
    _what: str  # the kind of value, for a plot's axis
    _without_zeros: bool = False
    explained_variance: float | None = None  # by an autoencoder, on all tokens but the first and the special ones
    l0: float | None = None  # its features that are not zero, on average over the same tokens

    @property
    def offsets(self) -> np.ndarray:
        """Where each row's lines start in `values`, [rows + 1]."""
        return self._lines.offsets

    def __repr__(self) -> str:
        lines = counted(len(self.values), "mean" if (self._lines.position == UNKNOWN).all() else "token")
        layers = sorted(set(self.layers.tolist()))
        where = f"{counted(len(set(self.units.tolist())), 'unit')} at layer{'s' * (len(layers) > 1)}"
        fit = "" if self.l0 is None else f"; explained variance {self.explained_variance:.2f}, L0 {self.l0:.1f}"
        return f"<Readings: {counted(self._lines.rows, 'row')}, {lines}, {where} {format_layers(layers)}{fit}>"

    def frame(self) -> pd.DataFrame:
        """A line for each value: row, position, message, role, token, layer, unit and value."""
        kept = self.values != 0 if self._without_zeros else np.ones(self.values.shape, bool)
        remedy = "Use the array `values`, or read fewer, as with top=."
        require_room(_BYTES_A_VALUE * int(kept.sum()), f"The lines of {kept.sum():,} values", remedy)
        lines, columns = kept.nonzero()
        units = columns if self.top_units is None else self.top_units[kept]
        table = self._lines.frame().iloc[lines].reset_index(drop=True)
        return table.assign(layer=self.layers[units], unit=self.units[units], value=self.values[kept])

    def plot(self, row: int = 0) -> Figure:
        """One row's values along its tokens: a curve for each unit, or a map of those that go furthest from zero.

        Where each row has one value, all rows are shown. A row's first token, unlike all others, sets no scale.
        """
        lines = slice(None) if self._lines.one_a_row else self._lines.of_row(row)
        units = self._strongest(lines, _MOST_MAPPED)
        values, names = np.stack([self._of_unit(unit)[lines] for unit in units]), [self._name(unit) for unit in units]
        usual = values[:, self._usual(lines)]
        usual = usual[np.isfinite(usual)]
        if len(units) <= _MOST_CURVES:
            axes = new_axes(9, 3.8)
            for curve, name in zip(values, names):
                axes.plot(curve, label=literal(name), **self._lines.curve_style(lines))
            if len(usual) and (margin := 0.08 * np.ptp(usual)):
                axes.set_ylim(usual.min() - margin, usual.max() + margin)
            axes.set_ylabel(self._what)
            axes.figure.legend(frameon=False, fontsize="small", loc="outside upper center", ncols=3)
        else:
            axes, reach = new_axes(9, 1.8 + 0.16 * len(units)), np.abs(usual).max(initial=1e-9)
            heat_map(axes, furthest_in_cells(values).clip(-reach, reach), self._what, **cell_extent(values))
            label_tokens(axes.yaxis, [name.replace("layer ", "L") for name in names], names, _MOST_MAPPED)
            if len(units) < len(self.units):
                axes.set_title(
                    f"The {len(units)} of {len(self.units):,} units that go furthest from zero", fontsize="medium"
                )
        self._lines.label(axes, lines)
        return axes.figure

    def _repr_html_(self) -> str:
        units = self._strongest(slice(None), _MOST_SHADED)
        series = []
        for unit in units:
            values = self._of_unit(unit)
            deepest = float(np.nan_to_num(np.abs(values[self._usual(slice(None))])).max(initial=0))
            series.append((f"{self._name(unit)} (deepest at {deepest:.3g})", partial(_shade, values, deepest)))
        intro = f"{self._what}: blue above zero, and orange below. A row's first token sets no scale."
        if len(units) < len(self.units):
            intro += f" These are the {len(units)} of {len(self.units):,} units that go furthest from zero."
        return self._lines.view(intro, series)

    def _usual(self, lines: slice) -> np.ndarray:
        """Mask the lines that are not of a row's first token, or all where there are no others."""
        later = self._lines.position[lines] != 0
        return later if later.any() else ~later

    def _strongest(self, lines: slice, most: int) -> np.ndarray:
        """Choose the units that go furthest from zero on these lines, and give them in their order."""
        usual = self._usual(lines)
        sizes = np.abs(self.values[lines][usual])
        if self.top_units is None:
            peaks = sizes.max(0)
        else:
            np.maximum.at(peaks := np.full(len(self.units), -1.0), self.top_units[lines][usual], sizes)
            most = min(most, max(1, int((peaks > 0).sum())))
        return np.sort(np.argsort(-peaks, kind="stable")[:most])

    def _of_unit(self, unit: int) -> np.ndarray:
        """Give one unit's value on each line. Where it is not among the top, that is NaN."""
        if self.top_units is None:
            return self.values[:, unit]
        held = self.top_units == unit
        return np.where(held.any(1), np.where(held, self.values, 0).sum(1), np.nan)

    def _name(self, unit: int) -> str:
        name = self.units[unit]
        if len(set(self.layers.tolist())) == len(self.layers) and isinstance(name, int | np.integer) and not name:
            return f"layer {self.layers[unit]}"
        return f"{name}" if len(set(self.units.tolist())) == len(self.units) else f"layer {self.layers[unit]}, {name}"


def _shade(values: np.ndarray, deepest: float, line: int) -> tuple[str, str]:
    return ("", "") if np.isnan(values[line]) else (signed_tint(values[line], deepest), f"{values[line]:.3g}")


def furthest_in_cells(values: np.ndarray, most: int = 400) -> np.ndarray:
    """Narrow [lines, tokens] to `most` cells, each with its value furthest from zero, so that no peak is lost."""
    cells = np.array_split(np.nan_to_num(values), min(most, values.shape[1]), axis=1)
    return np.stack([cell[np.arange(len(cell)), np.abs(cell).argmax(1)] for cell in cells], 1)


def cell_extent(values: np.ndarray) -> dict[str, Any]:
    return {"extent": (-0.5, values.shape[1] - 0.5, len(values) - 0.5, -0.5), "interpolation": "none"}
