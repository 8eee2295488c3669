"""One question with its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import ParamSpec, Self

from hookscope.analysis import stats
from hookscope.apps.study.curves import SHARE, Curve, Reading, point_of

NO_EVIDENCE = "no evidence"
TOO_FEW = f"too few tasks for a test: it takes {stats.MIN_CLUSTERS} with different contexts"
P = ParamSpec("P")


@dataclass(frozen=True)
class Viewpoint:
    """How a study is read: by itself, or beside other models', which takes one metric and equal depths."""

    metric: str = "cosine"
    depth: float | None = None  # as a share of the blocks
    depth_of_edits: float | None = None

    def read(self, curve: Curve, alone: Reading) -> Reading:
        return alone if self.depth is None else curve.at_depth(self.depth)

    def peak(self, curve: Curve) -> Reading:
        """The highest point of the plot that goes with this view. One over depth has no place for the final norm."""
        return curve.peak if self.depth is None else max(curve.on_axis, key=lambda one: one.value)

    def place(self, reading: Reading) -> str:
        point = point_of(reading)
        plain = self.depth is None or point.site == "final"
        return point.in_full if plain else f"{SHARE.write(point.depth)} of the depth ({point.in_full})"

    def at_equal_depth(self, curve: Curve, what: str) -> list[str]:
        """A test looks at all layers, so this adds the figure that can be compared."""
        if self.depth is None:
            return []
        reading = curve.at_depth(self.depth)
        return [KeyDetail(f"At {self.place(reading)}, {what} is {reading.in_full}.")]


ALONE = Viewpoint()


class KeyDetail(str):
    """A detail that a comparison of models shows too."""


class Caution(str):
    """What limits an answer. It stands next to that answer, also in a comparison of models."""


@dataclass
class Verdict:
    """What a test shows, as a clause; None where there was no test."""

    clause: str | None
    topic: str = ""

    @classmethod
    def on_change(cls, change: Reading | None, more: str, less: str, neither: str, topic: str = "") -> Self:
        return cls(
            {1: more, -1: less, 0: f"{NO_EVIDENCE} {neither}", None: None}[change.side if change else None], topic
        )


@dataclass
class Peak:
    reading: Reading
    blocks: int


Claim = Verdict | Peak | Reading  # on which models may agree
Sentences = list[str | Claim]


@dataclass
class Finding:
    question: str
    plain: str
    detail: str = ""
    cautions: Sequence[str] = ()  # what limits the answer, and how to mend that
    brief: str = ""  # `plain`, and the main details
    claims: Sequence[Claim] = ()

    @property
    def text(self) -> str:
        return " ".join(filter(None, [self.plain, *self.cautions, self.detail]))


def answering(question: str) -> Callable[[Callable[P, Sentences]], Callable[P, Finding]]:
    """For a function that gives the plain sentence first, and then any details, cautions and claims."""

    def decorate(say: Callable[P, Sentences]) -> Callable[P, Finding]:
        @wraps(say)
        def finding(*args: P.args, **kwargs: P.kwargs) -> Finding:
            said = say(*args, **kwargs)
            plain, *details = (one for one in said if isinstance(one, str) and not isinstance(one, Caution))
            cautions = [one for one in said if isinstance(one, Caution)]
            brief = " ".join([plain, *(one for one in details if isinstance(one, KeyDetail))])
            claims = [one for one in said if not isinstance(one, str)]
            return Finding(question, plain, " ".join(details), cautions, brief, claims)

        return finding

    return decorate


def in_words(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def could_miss(reading: Reading, effect: str, unit: str = "") -> list[str]:
    """What goes with every "no evidence"."""
    if not (power := reading.power) or not reading.interval:
        return []
    if not (power.small and reading.high > reading.low):
        return [KeyDetail(f"All {power.tasks:,} tasks give the same figure, so there is no spread to hide an effect.")]
    scale = replace(reading.scale, signed=False)
    missed, small = (scale.neutral + size for size in (power.missed, power.small))
    size = f"up to {scale.write(missed)}{unit}" if missed < scale.most else "any size"
    sentence = f"These {power.tasks:,} tasks could have missed {effect} of {size}"
    if power.needed is not None:
        needed = f"{float(f'{max(power.needed, stats.MIN_CLUSTERS):.2g}'):,.0f}"
        sentence += f", and about {needed} would show a small one, of {scale.write(small)}{unit}"
    return [KeyDetail(f"{sentence}.")]
