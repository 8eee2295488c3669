"""Intervals that allow for clusters: groups of tasks that are not independent of each other."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

MIN_CLUSTERS = 10  # with fewer there is no interval and no p-value
DRAWS = 1999
Z = 1.959964  # standard errors to each side of a 95% interval


@dataclass
class Estimate:
    """A value for each layer, with its 95% interval. What cannot be computed is NaN."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(values: np.ndarray, clusters: np.ndarray, seed: int = 0, over: np.ndarray | None = None) -> Estimate:
    """The mean of `values`, [tasks, layers]; with `over`, [tasks], the ratio of their sums."""
    sums, weights = by_cluster(values, clusters), by_cluster(np.ones(len(values)) if over is None else over, clusters)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = sums.sum(0) / weights.sum()
        if len(sums) < MIN_CLUSTERS:
            return Estimate(mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan))
        counts = resampled(len(sums), seed)
        return Estimate(mean, *np.quantile(counts @ sums / (counts @ weights)[:, None], [0.025, 0.975], axis=0))


def proportion(hits: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The share of `hits`, [tasks], that are 1, with Wilson's interval, which holds at 0 and 1 too.

    Tasks that are alike within their clusters count as fewer: at the least, as one for each cluster.
    """
    sums, sizes = by_cluster(hits, clusters), by_cluster(np.ones(len(hits)), clusters)
    share, variance = ratio(sums, sizes)
    count = sizes.sum() ** 2 / (sizes**2).sum()
    if 0 < share < 1:
        count = np.clip(share * (1 - share) / max(variance, 1e-300), count, len(hits))
    reach = Z * np.sqrt(count * share * (1 - share) + Z**2 / 4)
    low, high = np.clip((count * share + Z**2 / 2 + np.array([-reach, reach])) / (count + Z**2), 0, 1)
    return _single(share, min(low, share), max(high, share), len(sums))


def proportion_change(changes: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The mean of `changes`, [tasks], each -1, 0 or 1.

    As Bonett and Price do, the interval adds one gain and one loss, here of a whole cluster. So it has a width even
    where all tasks change alike.
    """
    centre, variance = padded_ratio(changes, clusters)
    reach = Z * np.sqrt(variance)
    return _single(changes.mean(), max(centre - reach, -1), min(centre + reach, 1), len(np.unique(clusters)))


def padded_ratio(changes: np.ndarray, clusters: np.ndarray) -> tuple[float, float]:
    """`ratio`, with one more cluster that gains and one that loses."""
    sums, sizes = by_cluster(changes, clusters), by_cluster(np.ones(len(changes)), clusters)
    return ratio(np.append(sums, [sizes.mean(), -sizes.mean()]), np.append(sizes, [sizes.mean()] * 2))


def jackknife(whole: float, without_each: np.ndarray) -> Estimate:
    """From a value, and the same with each cluster left out in turn."""
    reach = Z * np.sqrt((len(without_each) - 1) * without_each.var())
    return _single(whole, whole - reach, whole + reach, len(without_each))


def joined(parts: Iterable[Estimate]) -> Estimate:
    """One layer's estimate after another."""
    return Estimate(*map(np.concatenate, zip(*((one.mean, one.low, one.high) for one in parts))))


def ratio(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """The mean over tasks and its variance, from each cluster's sum and size."""
    mean = sums.sum() / sizes.sum()
    return mean, ((sums - mean * sizes) ** 2).sum() / sizes.sum() ** 2


def _single(mean: float, low: float, high: float, clusters: int) -> Estimate:
    return Estimate(*np.array([mean, low, high] if clusters >= MIN_CLUSTERS else [mean, np.nan, np.nan])[:, None])


@lru_cache(2)  # a study asks for many intervals over the same clusters
def resampled(clusters: int, seed: int) -> np.ndarray:
    """How often each cluster is drawn in each bootstrap sample, [draws, clusters]."""
    return np.concatenate(list(resampled_in_parts(clusters, seed)))


def resampled_in_parts(clusters: int, seed: int, draws_at_once: int = DRAWS) -> Iterator[np.ndarray]:
    rng, chances = np.random.default_rng(seed), np.full(clusters, 1 / clusters)
    for done in range(0, DRAWS, draws_at_once):
        yield rng.multinomial(clusters, chances, min(draws_at_once, DRAWS - done)).astype(np.float32)


def by_cluster(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    names, inverse = np.unique(clusters, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, inverse, values)
    return sums
