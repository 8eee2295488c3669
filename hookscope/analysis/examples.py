"""What `top_examples` gives: the texts on which each unit is highest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hookscope.analysis.lines import UNKNOWN, counted, token_names
from hookscope.core.layers import format_layers
from hookscope.core.positions import ROLES
from hookscope.pages.shading import Panel, Shaded, notebook_view, tint
from hookscope.text.decoding import decoded

BEFORE, AFTER = 16, 4  # tokens around an example's own
_MOST_SHOWN = 12  # units in a notebook


@dataclass(repr=False)
class Examples:
    """What `hookscope.top_examples` gives. Arrays have an entry for each of `units`, and then for each of k examples.

    An example that does not exist, as for a feature that fired in fewer than k rows, has the row -1 and the value NaN.
    """

    units: np.ndarray
    layers: np.ndarray  # of each unit
    density: np.ndarray  # the share of tokens at which a unit is above zero
    values: np.ndarray  # [units, k], from the highest
    rows: np.ndarray
    positions: np.ndarray
    tokens_read: int
    rows_read: int
    _about: np.ndarray  # [units, k, 2 + tokens]: the message, the role's place in ROLES, and the tokens around it
    _tokenizer: Any

    def __repr__(self) -> str:
        layers = sorted(set(self.layers.tolist()))
        dead = f", {dead:,} of them never above zero" if (dead := int((self.density == 0).sum())) else ""
        return (
            f"<Examples: the top {self.values.shape[1]} of {counted(self.rows_read, 'row')}, for "
            f"{counted(len(self.units), 'unit')} at layer{'s' * (len(layers) > 1)} {format_layers(layers)}{dead}>"
        )

    def frame(self) -> pd.DataFrame:
        """A line for each example: unit, layer, rank from 1, value, row, message, role, position, token and excerpt."""
        units, ranks = (held := self.rows >= 0).nonzero()
        about = self._about[held]
        windows, places = np.unique(about[:, 2:], axis=0, return_inverse=True)  # many units may share one
        excerpts = np.array([self._text(window[window != UNKNOWN].tolist()) for window in windows], object)
        return pd.DataFrame(
            {
                "unit": self.units[units],
                "layer": self.layers[units],
                "rank": ranks + 1,
                "value": self.values[held],
                "row": self.rows[held],
                "message": pd.arrays.IntegerArray(about[:, 0].astype(np.int64), about[:, 0] == UNKNOWN),
                "role": np.array([*ROLES, None], object)[about[:, 1]],
                "position": self.positions[held],
                "token": token_names(self._tokenizer, about[:, 2 + BEFORE]),
                "excerpt": excerpts[places.ravel()],
            }
        )

    def _repr_html_(self) -> str:
        live, panels = np.flatnonzero(self.rows[:, 0] >= 0), []
        for unit in live[:_MOST_SHOWN]:
            pieces = list[Shaded]()
            for rank in np.flatnonzero(self.rows[unit] >= 0):
                window, value = self._about[unit, rank, 2:], self.values[unit, rank]
                before, own, after = (
                    self._text(ids[ids != UNKNOWN].tolist()) for ids in np.split(window, [BEFORE, BEFORE + 1])
                )
                texts = [text.replace("\n", "↵") for text in (before, own, after)]
                pieces += [Shaded(f"{value:.3g}  {texts[0]}"), Shaded(texts[1], tint(1)), Shaded(f"{texts[2]}\n")]
            legend = Shaded(f"layer {self.layers[unit]}, above zero at {self.density[unit]:.2%} of tokens")
            panels.append(Panel(f"Unit {self.units[unit]}", [legend], pieces))
        more = f"These are the first {len(panels)} of {len(live):,} units with examples; units= chooses."
        return notebook_view(more * (len(panels) < len(live)), panels)

    def _text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return "".join(f" {token}" for token in ids)
        return decoded(self._tokenizer, ids, skip_special=False, after_text=True)
