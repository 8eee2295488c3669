"""A study's numbers, each with its scale and its layer, so that a sentence cannot take them from different places."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hookscope.analysis import stats
from hookscope.analysis.auroc import GUESSING
from hookscope.analysis.power import Power
from hookscope.analysis.significance import ALPHA, Evidence
from hookscope.core.layers import format_layers


@dataclass(frozen=True)
class Scale:
    """What a number measures, and how it is written."""

    name: str
    decimals: int | None = None  # None for three significant digits
    signed: bool = False
    factor: float = 1
    unit: str = ""
    neutral: float = 0  # the value without any effect
    most: float = np.inf  # and the least lies as far below `neutral`

    def write(self, value: float) -> str:
        if not np.isfinite(value := value * self.factor):
            return "undefined"
        if self.decimals is None:
            digits = np.format_float_positional(abs(value), 3, fractional=False, trim="-")
        else:
            digits = f"{abs(value):.{self.decimals}f}"
        sign = "" if not float(digits) else "-" if value < 0 else "+" if self.signed else ""
        return f"{sign}{digits}{self.unit}"


DISTANCES = {
    "cosine": Scale("cosine distance"),
    "standardised": Scale("standardised cosine distance"),
    "relative_l2": Scale("relative L2 distance"),
}
DEGREES = Scale("angle", unit="°")
SHARE = Scale("share", 0, factor=100, unit="%")
POINTS = Scale("change in percentage points", 0, signed=True, factor=100, most=1)
NATS = Scale("change in log-probability", 2, signed=True)
CORRELATION = Scale("rank correlation", 2, signed=True, most=1)
AUROC = Scale("AUROC", 2, neutral=GUESSING, most=1)
MEAN_COSINE = Scale("mean cosine", 2)


@dataclass(frozen=True)
class Point:
    """Where in a model a state is read."""

    site: str
    layer: int
    blocks: int  # of the model

    @property
    def depth(self) -> float:
        return self.layer / self.blocks

    def __str__(self) -> str:
        named = {"resid": f"layer {self.layer}", "final": "the final norm"}
        return named.get(self.site, f"layer {self.layer} of {self.site}")

    @property
    def in_full(self) -> str:
        """The place with its site, which the short form leaves out for the residual stream."""
        return f"{self} of {site_in_words(self.site)}" if self.site == "resid" else str(self)


def site_in_words(site: str) -> str:
    return {"resid": "the residual stream", "final": "the final norm"}.get(site, site)


@dataclass(frozen=True)
class Reading:
    """One number. As text, it is its value alone."""

    scale: Scale
    value: float
    low: float = np.nan
    high: float = np.nan
    point: Point | None = None
    p: float | None = None  # corrected for the number of layers
    power: Power | None = None

    @classmethod
    def of(cls, scale: Scale, estimate: stats.Estimate, n: int = 0, power: Power | None = None) -> Self:
        return cls(scale, float(estimate.mean[n]), float(estimate.low[n]), float(estimate.high[n]), power=power)

    def __str__(self) -> str:
        return self.scale.write(self.value)

    @property
    def interval(self) -> str:
        return f"{self.scale.write(self.low)} to {self.scale.write(self.high)}" if np.isfinite(self.low) else ""

    @property
    def in_full(self) -> str:
        return f"{self} (95% interval {self.interval})" if self.interval else str(self)

    @property
    def side(self) -> int | None:
        """1 where the interval lies above no effect, -1 below, 0 where it holds that, and None without one."""
        return int(self.low > self.scale.neutral) - int(self.high < self.scale.neutral) if self.interval else None

    @property
    def p_value(self) -> str:
        assert self.p is not None
        return "p < 0.001" if self.p < 0.001 else f"p = {self.p:.2g}"

    def as_angle(self) -> "Reading":
        """Of a cosine distance."""
        value, low, high = np.degrees(np.arccos(np.clip(1 - np.array([self.value, self.low, self.high]), -1, 1)))
        return replace(self, scale=DEGREES, value=value, low=low, high=high)


@dataclass(frozen=True)
class Curve:
    """A number at each of several points, which are in the model's order."""

    scale: Scale
    points: list[Point]
    estimate: stats.Estimate
    p: np.ndarray | None = None
    power: list[Power] | None = None

    @classmethod
    def tested(cls, scale: Scale, points: list[Point], evidence: Evidence) -> Self:
        """Its band is that of the test, so a plot shows an effect just where a sentence names one.

        A layer with nothing to compare is left out, so no sentence, table or plot has it. That may leave no point.
        """
        reach = scale.most - scale.neutral
        kept = [n for n in range(len(points)) if evidence.blank is None or not evidence.blank[n]]
        parts = (scale.neutral + part[kept].clip(-reach, reach) for part in vars(evidence.estimate).values())
        p, power = (
            None if evidence.p is None else evidence.p[kept],
            evidence.power and [evidence.power[n] for n in kept],
        )
        return cls(scale, [points[n] for n in kept], stats.Estimate(*parts), p, power)

    @property
    def readings(self) -> list[Reading]:
        ps = [None] * len(self.points) if self.p is None else self.p.tolist()
        return [
            replace(Reading.of(self.scale, self.estimate, n, self.power[n] if self.power else None), point=point, p=p)
            for n, (point, p) in enumerate(zip(self.points, ps))
        ]

    @property
    def on_axis(self) -> list[Reading]:
        """Without the final norm, which has no depth of its own and only rescales; unless that is all."""
        return [one for one in self.readings if point_of(one).site != "final"] or self.readings

    @property
    def peak(self) -> Reading:
        """The highest point of its plot, and the first of equal ones."""
        return max(self.readings, key=lambda one: one.value)

    @property
    def significant(self) -> list[Reading]:
        return [one for one in self.readings if one.p is not None and one.p <= ALPHA]

    @property
    def above(self) -> list[Reading]:
        """The significant readings that lie above no effect."""
        return [one for one in self.significant if one.value > self.scale.neutral]

    @property
    def best(self) -> Reading:
        """The highest: of those in `above`, if there are any."""
        return max(self.above or self.readings, key=lambda one: one.value)

    @property
    def typical(self) -> Reading:
        """The reading of a tested curve whose power is the median. One layer's own error is noisy."""
        return sorted(self.readings, key=lambda one: one.power.missed if one.power else 0)[len(self.points) // 2]

    @property
    def strongest(self) -> Reading:
        """The furthest from 0: of the significant readings, if there are any."""
        return max(self.significant or self.readings, key=lambda one: abs(one.value))

    def at(self, point: Point | None) -> Reading:
        return next(one for one in self.readings if one.point == point)

    def at_depth(self, depth: float) -> Reading:
        """At the layer nearest to this share of the model's blocks."""
        return min(self.on_axis, key=lambda one: abs(point_of(one).depth - depth))


def point_of(reading: Reading) -> Point:
    assert reading.point is not None
    return reading.point


def layers_of(readings: list[Reading]) -> str:
    """Such as "layers 3-5, 8 and the final norm"."""
    layers = [point.layer for point in map(point_of, readings) if point.site != "final"]
    parts = [f"layer{'s' * (len(layers) > 1)} {format_layers(layers).replace(',', ', ')}"] if layers else []
    return " and ".join(parts + ["the final norm"] * (len(layers) < len(readings)))
