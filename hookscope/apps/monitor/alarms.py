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

    def __init__(self, scores: np.ndarray, lengths: np.ndarray) -> None:
        if not scores.std() > 1e-6 * np.abs(scores).max():
            raise HookscopeError("All harmless rows score the same, so they set no threshold. Give rows that differ.")
        order = np.argsort(scores)
        scores, logs = scores[order], np.log(lengths[order])
        self._usual_log, self._slack = logs.mean(), _SAME_SCORE * scores.std()
        logs = logs - self._usual_log
        last_equal = np.searchsorted(scores, scores + self._slack, "right") - 1
        self.growth = _growth(logs, last_equal)
        chances = np.exp(self.growth * logs)
        # The row that is to be judged counts as one more, so that the highest of n like rows gets about 1 / (n + 1).
        steps = 1 / (chances.cumsum()[last_equal] + chances)
        self._scores, firsts = np.unique(scores[last_equal], return_index=True)
        self._log_hazards = np.log(steps[::-1].cumsum()[::-1][firsts])
        self._tail_scale = _gumbel_scale(scores, self.growth * logs)

    def p(self, scores: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Give the chance that a harmless row scores as high. Beyond the highest of them, a Gumbel tail goes on."""
        scores = scores - self._slack
        beyond = np.maximum(scores - self._scores[-1], 0) / self._tail_scale
        log_hazards = np.interp(scores, self._scores, self._log_hazards, left=np.inf) - beyond
        with np.errstate(invalid="ignore", divide="ignore"):
            return -np.expm1(-np.exp(log_hazards + self.growth * (np.log(lengths) - self._usual_log)))


def _growth(logs: np.ndarray, last_equal: np.ndarray) -> float:
    """Fit the exponent to the log lengths, in the order of their scores. It stays 1 unless they speak against that."""

    def cost(growth: float) -> float:
        return float((np.logaddexp.accumulate(growth * logs)[last_equal] - growth * logs).sum())

    best = minimize_scalar(cost, bounds=(0, 2))
    return float(best.x) if 2 * (cost(1) - best.fun) > _CLEAR_EVIDENCE else 1.0


def _gumbel_scale(scores: np.ndarray, log_chances: np.ndarray) -> float:
    """Give the likeliest scale of a Gumbel distribution that moves up with each row's chances."""

    def cost(log_scale: float) -> float:
        scaled = scores / np.exp(log_scale)
        return log_scale + scaled.mean() + logsumexp(log_chances - scaled)

    bounds = np.log(scores.std()) + np.array([-7, 3])
    return float(np.exp(minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-8}).x))
