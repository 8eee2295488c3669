"""Text that is shaded token by token: the one view of attention, attribution, readings, predictions and the lens."""

from collections.abc import Sequence
from typing import NamedTuple

from hookscope.pages.html import render

# Okabe and Ito's colours, which stay apart for the colour-blind.
COLOURS = ("0, 114, 178", "213, 94, 0", "0, 158, 115", "204, 121, 167", "230, 159, 0", "86, 180, 233")
BLUE, ORANGE = 0, 1
_OPEN_TOKENS = 200  # of a text that is unfolded although it is not the first


class Shaded(NamedTuple):
    """A piece of text."""

    text: str
    colour: str = ""  # in CSS
    note: str = ""  # which shows where the pointer rests


class Panel(NamedTuple):
    """One text, under a line that says what its shades mean."""

    name: str
    legend: Sequence[Shaded]
    pieces: Sequence[Shaded]


def tint(strength: float, colour: int = BLUE) -> str:
    """Give the CSS colour for a strength from 0 to 1."""
    return f"rgba({COLOURS[colour % len(COLOURS)]}, {0.65 * min(strength, 1):.2f})"


def signed_tint(value: float, deepest: float) -> str:
    """Give blue for a value above zero and orange for one below, as deep as can be from `deepest` on."""
    return tint(abs(value) / (deepest or 1), ORANGE if value < 0 else BLUE)


def notebook_view(intro: str, panels: Sequence[Panel]) -> str:
    return render("pages/shaded_texts.html", intro=intro, panels=panels, open_tokens=_OPEN_TOKENS)
