"""The chance that a harmless row of some length scores as high."""

import math
from numbers import Real

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from hookscope.core.errors import HookscopeError

_LEAST_ROWS = 10


def check_rate(false_alarms: float) -> None:
    if not isinstance(false_alarms, Real) or not 0 < false_alarms < 1:
        raise HookscopeError(
            f"false_alarms (--false-alarms) is a share between 0 and 1, such as 0.01 for 1%, not {false_alarms!r}."
        )


def require_enough(rows: int, false_alarms: float) -> None:
    """Fewer would not be expected to hold one false alarm, so nothing would check the curve's tail."""
    if rows < (needed := max(_LEAST_ROWS, math.ceil(1 / false_alarms - 1e-9))):
        other = f", or a rate from {math.ceil(1000 / rows) / 1000:g} on" if rows >= _LEAST_ROWS else ""
        raise HookscopeError(
            f"A rate of {false_alarms:g} false alarms needs {needed:,} different harmless rows with tokens to read, "
            f"and there are {rows:,}. Give more{other}."
        )


class HarmlessScores:
    """A score is the best of many stretches, and such maxima follow a Gumbel distribution.

    A row that is m times as long has m times the chances, which moves the distribution up by its scale times log m.
    """

    def __init__(self, scores: np.ndarray, lengths: np.ndarray) -> None:
        spread, logs = scores.std(), np.log(lengths)
        if not spread > 1e-6 * np.abs(scores).max():
            raise HookscopeError("All harmless rows score the same, so they set no threshold. Give rows that differ.")

        def location(scale: float) -> float:
            """The likeliest, for a length of 1."""
            return scale * (np.log(len(scores)) - logsumexp(logs - scores / scale))

        def cost(log_scale: float) -> float:
            return log_scale + (scores.mean() - location(np.exp(log_scale))) / np.exp(log_scale)

        bounds = np.log(spread) + np.array([-7, 3])
        self._scale = np.exp(minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-8}).x)
        self._location = location(self._scale)
        self._own = np.sort(self._by_curve(scores, lengths))

    def p(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The curve's tail may be too thin. So p is at least the row's mid-rank, unless it is first of all."""
        fitted = self._by_curve(scores, lengths)
        rivals = np.searchsorted(self._own, fitted * (1 + 1e-4), "right")
        return np.maximum(fitted, (rivals + (rivals > 0) / 2) / (len(self._own) + 1))

    def _by_curve(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return -np.expm1(-lengths * np.exp((self._location - scores) / self._scale))
