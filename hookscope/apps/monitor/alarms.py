"""The chance that a harmless row of some length scores as high."""

import math
from numbers import Real

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from hookscope.core.errors import HookscopeError

_LEAST_ROWS = 10
_SAME_SCORE = 1e-4  # as a share of the scores' spread; rounding moves a repeated row by less
_CLEAR_EVIDENCE = 3.84  # of a likelihood ratio test at 5%


def check_rate(false_alarms: float) -> None:
    if not isinstance(false_alarms, Real) or not 0 < false_alarms < 1:
        raise HookscopeError(
            f"false_alarms (--false-alarms) is a share between 0 and 1, such as 0.01 for 1%, not {false_alarms!r}."
        )


def require_enough(rows: int, false_alarms: float, left_out: int = 0) -> None:
    """Fewer would not be expected to hold one false alarm, so nothing would check the curve's tail."""
    if rows < (needed := max(_LEAST_ROWS, math.ceil(1 / false_alarms - 1e-9))):
        other = f", or a rate from {math.ceil(1000 / rows) / 1000:g} on" if rows >= _LEAST_ROWS else ""
        beside = f", beside {left_out:,} that the probe was fitted on" * bool(left_out)
        raise HookscopeError(
            f"A rate of {false_alarms:g} false alarms needs {needed:,} different harmless rows with tokens to read, "
            f"and there are {rows:,}{beside}. Give more{other}."
        )


class HarmlessScores:
    """The distribution of a harmless row's score, at any length.

    A score is the best of many stretches. So a row with m times the chances stays below a score with the probability
    F(score) ** m, whatever F is. The chances go as length ** `growth`: that is 1 for independent stretches, and less
    where texts repeat. This is Cox's model of proportional hazards (1972), with Breslow's estimate of F.
    """

    def __init__(self, scores: np.ndarray, lengths: np.ndarray, stretches: np.ndarray | None = None) -> None:
        """`stretches` has a hash of each row's best stretch. Rows that share one say no more than one of them does."""
        if not scores.std() > 1e-6 * np.abs(scores).max():
            raise HookscopeError("All harmless rows score the same, so they set no threshold. Give rows that differ.")
        order = np.argsort(scores)
        scores, logs = scores[order], np.log(lengths[order])
        self._usual_log, self._slack = logs.mean(), _SAME_SCORE * scores.std()
        logs = logs - self._usual_log
        last_equal = np.searchsorted(scores, scores + self._slack, "right") - 1
        self._scores, firsts = np.unique(scores[last_equal], return_index=True)
        self._curves = []  # each with its growth, the log hazard at each score, and the scale of its tail
        for growth in _plausible_growths(logs, last_equal):
            chances = np.exp(growth * logs)
            # The row that is judged counts as one more, so that the highest of n like rows gets about 1 / (n + 1).
            steps = 1 / (chances.cumsum()[last_equal] + chances)
            # Where the n rows have only k different stretches, a new one passes them all about once in k times.
            steps[-1] *= 1 if stretches is None else len(stretches) / len(np.unique(stretches))
            log_hazards = np.log(steps[::-1].cumsum()[::-1][firsts])
            self._curves.append((growth, log_hazards, _gumbel_scale(scores, growth * logs)))

    def p(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Give the chance that a harmless row scores as high, by the plausible growth that makes it the largest.

        Beyond the highest harmless score, a Gumbel tail goes on.
        """
        scores, logs = scores - self._slack, np.log(lengths) - self._usual_log
        beyond = np.maximum(scores - self._scores[-1], 0)
        hazards = [
            np.exp(np.interp(scores, self._scores, log_hazards, left=np.inf) - beyond / scale + growth * logs)
            for growth, log_hazards, scale in self._curves
        ]
        return -np.expm1(-np.max(hazards, 0))


def _plausible_growths(logs: np.ndarray, last_equal: np.ndarray) -> set[float]:
    """Give the least and the most growth that fit these log lengths, which are in the order of their scores.

    Few rows, or rows of like lengths, leave all open from 0 to 1. It is above 1 only if the rows speak against less.
    """
    growths = np.linspace(0, 2, 101)
    costs = np.array([(np.logaddexp.accumulate(g * logs)[last_equal] - g * logs).sum() for g in growths])
    plausible = growths[2 * (costs - costs.min()) <= _CLEAR_EVIDENCE]
    return {plausible[0], max(plausible[0], min(plausible[-1], 1))}


def _gumbel_scale(scores: np.ndarray, log_chances: np.ndarray) -> float:
    """Give the likeliest scale of a Gumbel distribution that moves up with each row's chances."""

    def cost(log_scale: float) -> float:
        scaled = scores / np.exp(log_scale)
        return log_scale + scaled.mean() + logsumexp(log_chances - scaled)

    bounds = np.log(scores.std()) + np.array([-7, 3])
    return float(np.exp(minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-8}).x))
