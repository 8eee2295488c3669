"""What a test that found nothing could have missed, and how many tasks it would need."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm, t

from hookscope.analysis import stats

POWER = 0.8  # an effect counts as seen from the size on at which so large a share of studies finds it
SMALL_CORRELATION, SMALL_CHANGE, SMALL_AUROC = 0.1, 0.05, 0.1  # the last is above that of guessing
SMALL_SHARE_OF_SPREAD = 0.2  # Cohen's small effect, for what has no scale of its own
_VARIATION = 0.5  # of an effect between clusters, as a share of its size
_MARGIN = float(norm.ppf(POWER))


@dataclass(frozen=True)
class Power:
    tasks: int
    missed: float  # the largest effect that they could miss
    small: float
    needed: float  # tasks like these, to see the small effect


def of_test(error: float, critical: float, tasks: int, clusters: int, small: float, varying: bool) -> Power:
    """For a test that finds an effect where its estimate lies `critical` standard errors from 0.

    With few clusters the error is itself uncertain. That raises the bar for these tasks, and not for many more.
    An effect that is a mean over tasks is taken to be `varying` between clusters, which adds to the error.
    """
    errors = critical + _MARGIN * math.sqrt(1 + critical**2 / (2 * clusters))
    left = 1 - (_VARIATION * errors) ** 2 / clusters * varying
    missed = errors * error / math.sqrt(left) if left > 0 else math.inf
    with_many = norm.isf(t.sf(critical * math.sqrt(1 - 1 / clusters), clusters - 1)) + _MARGIN
    needed = tasks * (with_many * error / small) ** 2 if small else tasks
    return Power(tasks, missed, small, max(needed, 1.1 * tasks) if missed > small else needed)


def of_mean(values: np.ndarray, clusters: np.ndarray) -> Power:
    """For the interval of `stats.estimate`."""
    sums, sizes = stats.by_cluster(values, clusters), stats.by_cluster(np.ones(len(values)), clusters)
    error = math.sqrt(stats.ratio(sums, sizes)[1])
    return of_test(error, stats.Z, len(values), len(sums), SMALL_SHARE_OF_SPREAD * float(values.std()), True)


def of_proportion_change(changes: np.ndarray, clusters: np.ndarray) -> Power:
    """For the interval of `stats.proportion_change`.

    Its variance grows with the share of tasks that change either way, and that share is at least the effect.
    """
    tasks, size = len(changes), len(changes) / len(np.unique(clusters))
    changing = (np.abs(changes).sum() + 2 * size) / (tasks + 2 * size)
    at_all = (stats.Z + _MARGIN) ** 2 * stats.padded_ratio(changes, clusters)[1] / changing
    missed = max(math.sqrt(at_all * changing), at_all / (1 + at_all))
    needed = tasks * at_all * max(np.abs(changes).mean(), SMALL_CHANGE) / SMALL_CHANGE**2
    return Power(tasks, missed, SMALL_CHANGE, needed)
