"""Intervals and tests that resample whole clusters, and correct for many layers by the maximum statistic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.stats import rankdata

MIN_CLUSTERS = 10  # with fewer there is no interval and no p-value
ALPHA = 0.05
_DRAWS = 1999
_Z = 1.959964  # standard errors to each side of a 95% interval


@dataclass
class Estimate:
    """A value for each layer, with its 95% interval. What cannot be computed is NaN."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Evidence:
    """An effect for each layer, with p-values corrected over the layers, or None for too few clusters."""

    effect: np.ndarray
    p: np.ndarray | None
    best: int  # the layer with the strongest evidence, as an index

    @property
    def significant(self) -> np.ndarray:
        return np.flatnonzero(self.p <= ALPHA) if self.p is not None else np.empty(0, int)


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
    share, variance = _ratio(sums, sizes)
    count = sizes.sum() ** 2 / (sizes**2).sum()
    if 0 < share < 1:
        count = np.clip(share * (1 - share) / max(variance, 1e-300), count, len(hits))
    reach = _Z * np.sqrt(count * share * (1 - share) + _Z**2 / 4)
    low, high = np.clip((count * share + _Z**2 / 2 + np.array([-reach, reach])) / (count + _Z**2), 0, 1)
    return _single(share, min(low, share), max(high, share), len(sums))


def proportion_change(changes: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The mean of `changes`, [tasks], each -1, 0 or 1.

    As Bonett and Price do, the interval adds one gain and one loss, here of a whole cluster. So it has a width even
    where all tasks change alike.
    """
    sums, sizes = by_cluster(changes, clusters), by_cluster(np.ones(len(changes)), clusters)
    centre, variance = _ratio(np.append(sums, [sizes.mean(), -sizes.mean()]), np.append(sizes, [sizes.mean()] * 2))
    reach = _Z * np.sqrt(variance)
    return _single(changes.mean(), max(centre - reach, -1), min(centre + reach, 1), len(sums))


def jackknife(whole: float, without_each: np.ndarray) -> Estimate:
    """From a value, and the same with each cluster left out in turn."""
    reach = _Z * np.sqrt((len(without_each) - 1) * without_each.var())
    return _single(whole, whole - reach, whole + reach, len(without_each))


def joined(parts: Iterable[Estimate]) -> Estimate:
    """One layer's estimate after another."""
    return Estimate(*map(np.concatenate, zip(*((one.mean, one.low, one.high) for one in parts))))


def _ratio(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """The mean over tasks and its variance, from each cluster's sum and size."""
    mean = sums.sum() / sizes.sum()
    return mean, ((sums - mean * sizes) ** 2).sum() / sizes.sum() ** 2


def _single(mean: float, low: float, high: float, clusters: int) -> Estimate:
    return Estimate(*np.array([mean, low, high] if clusters >= MIN_CLUSTERS else [mean, np.nan, np.nan])[:, None])


@lru_cache(2)  # a study asks for many intervals over the same clusters
def resampled(clusters: int, seed: int) -> np.ndarray:
    """How often each cluster is drawn in each bootstrap sample, [draws, clusters]."""
    return np.concatenate(list(resampled_in_parts(clusters, seed)))


def resampled_in_parts(clusters: int, seed: int, draws_at_once: int = _DRAWS) -> Iterator[np.ndarray]:
    rng, chances = np.random.default_rng(seed), np.full(clusters, 1 / clusters)
    for done in range(0, _DRAWS, draws_at_once):
        yield rng.multinomial(clusters, chances, min(draws_at_once, _DRAWS - done)).astype(np.float32)


def odd_one_out(
    to_first: np.ndarray, to_second: np.ndarray, between: np.ndarray, clusters: np.ndarray, seed: int = 0
) -> Evidence:
    """Whether the context lies further from two controls than they lie from each other. Each is [tasks, layers].

    Without an effect the three texts are exchangeable, so each cluster may call any of them the context.
    """
    total = to_first + to_second + between
    roles = np.stack([(total - opposite) / 2 - opposite for opposite in (between, to_first, to_second)])
    sums = np.stack([by_cluster(role, clusters) for role in roles])
    return _permuted(roles[0].mean(0), sums, seed, two_sided=False)


def paired(differences: np.ndarray, clusters: np.ndarray, seed: int = 0) -> Evidence:
    """Whether `differences`, [tasks, layers], lean to one side of 0."""
    sums = by_cluster(differences, clusters)
    return _permuted(differences.mean(0), np.stack([sums, -sums]), seed, two_sided=True)


def association(
    values: np.ndarray, outcome: np.ndarray, clusters: np.ndarray, seed: int = 0, kinds: np.ndarray | None = None
) -> Evidence:
    """Spearman's correlation of each layer of `values`, [tasks, layers], with `outcome`, [tasks].

    With `kinds`, tasks are ranked within their kind, so that a difference between kinds counts for nothing.
    """
    return paired(rank_products(values, outcome, kinds), clusters, seed)


def rank_products(values: np.ndarray, outcome: np.ndarray, kinds: np.ndarray | None = None) -> np.ndarray:
    """Each task's part in `association`, [tasks, layers]. Their mean is the correlation."""
    kinds = np.zeros(len(outcome), int) if kinds is None else kinds
    return _rank_scores(values, kinds) * _rank_scores(outcome[:, None], kinds)


def _rank_scores(values: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    scores = np.zeros(values.shape)
    for kind in np.unique(kinds):
        ranks = rankdata(values[kinds == kind], axis=0)
        scores[kinds == kind] = (ranks - ranks.mean(0)) / len(ranks)
    spread = scores.std(0)
    return scores / np.where(spread > 0, spread, 1)


def by_cluster(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    names, inverse = np.unique(clusters, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, inverse, values)
    return sums


def _permuted(effect: np.ndarray, sums: np.ndarray, seed: int, two_sided: bool) -> Evidence:
    """`sums` is [alternatives, clusters, layers], the observed first. Scaling puts the layers on an equal footing."""
    scale = np.sqrt((sums**2).mean(0).sum(0))
    sums = sums / np.where(scale > 0, scale, 1)
    fold = np.abs if two_sided else np.positive
    observed = fold(sums[0].sum(0))
    if sums.shape[1] < MIN_CLUSTERS:
        return Evidence(effect, None, int(fold(effect).argmax()))
    drawn = np.random.default_rng(seed).integers(len(sums), size=(_DRAWS, sums.shape[1]))
    maxima = fold(sum((drawn == n) @ alternative for n, alternative in enumerate(sums))).max(1)
    p = (1 + (maxima[:, None] >= observed - 1e-9).sum(0)) / (1 + _DRAWS)
    return Evidence(effect, p, int(observed.argmax()))
