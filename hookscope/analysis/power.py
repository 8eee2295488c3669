"""What a test that found nothing could have missed, and how many tasks it would need."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm, t

from hookscope.analysis import stats

POWER = 0.8  # an effect counts as seen from the size on at which so large a share of studies finds it
SMALL_CORRELATION, SMALL_CHANGE, SMALL_AUROC = 0.1, 0.05, 0.1  # the last is above that of guessing
SMALL_SHARE_OF_SPREAD = 0.2  # Cohen's small effect, for what has no scale of its own
VARIATION = 0.5  # of an effect on a mean, between clusters, as a share of its size
_MARGIN = float(norm.ppf(POWER))


@dataclass(frozen=True)
class Power:
    tasks: int
    missed: float  # the largest effect that they could miss
    small: float
    needed: float | None  # tasks like these, to see the small effect; None where this study cannot tell


def of_test(error: float, critical: float, tasks: int, clusters: int, small: float, variation: float) -> Power:
    """For a test that finds an effect where its estimate lies `critical` standard errors from 0.

    `variation` is how much an effect differs between clusters, as a share of its size.
    """
    # The estimate has to pass the bar with a margin, which is wider where few clusters leave the error uncertain.
    errors = critical + _MARGIN * math.sqrt(1 + critical**2 / (2 * clusters))
    # An effect that varies adds to the error: missed² = errors² (error² + (variation × missed)² / clusters).
    room = 1 - (variation * errors) ** 2 / clusters
    missed = errors * error / math.sqrt(room) if room > 0 else math.inf
    # With many clusters, the same rate of false alarms has a lower bar: the normal's in place of Student's.
    errors_with_many = norm.isf(t.sf(critical * math.sqrt(1 - 1 / clusters), clusters - 1)) + _MARGIN
    needed = tasks * errors_with_many**2 * ((error / small) ** 2 + variation**2 / clusters) if small else tasks
    return Power(tasks, missed, small, max(needed, tasks) if missed > small else needed)


def of_mean(values: np.ndarray, clusters: np.ndarray) -> Power:
    """For the interval of `stats.estimate`."""
    sums, sizes = stats.by_cluster(values, clusters), stats.by_cluster(np.ones(len(values)), clusters)
    error = math.sqrt(stats.ratio(sums, sizes)[1])
    return of_test(error, stats.Z, len(values), len(sums), SMALL_SHARE_OF_SPREAD * float(values.std()), VARIATION)


def of_proportion_change(changes: np.ndarray, clusters: np.ndarray) -> Power:
    """For the interval of `stats.proportion_change`.

    Its variance grows with the share of tasks that change either way, and that share is at least the effect.
    """
    tasks, size = len(changes), len(changes) / len(np.unique(clusters))
    changing = (np.abs(changes).sum() + 2 * size) / (tasks + 2 * size)
    # An effect is seen where its square is at least `bar` times the share of tasks that change.
    bar = (stats.Z + _MARGIN) ** 2 * stats.padded_ratio(changes, clusters)[1] / changing
    missed = max(math.sqrt(bar * changing), bar / (1 + bar))
    needed = tasks * bar * max(np.abs(changes).mean(), SMALL_CHANGE) / SMALL_CHANGE**2
    return Power(tasks, missed, SMALL_CHANGE, needed)
