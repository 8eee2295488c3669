"""Intervals and tests that resample whole clusters, and correct for many layers by the maximum statistic."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.stats import rankdata

MIN_CLUSTERS = 10  # with fewer there is no interval and no p-value
ALPHA = 0.05
_DRAWS = 1999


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


@lru_cache(2)  # a study asks for many intervals over the same clusters
def resampled(clusters: int, seed: int) -> np.ndarray:
    """How often each cluster is drawn in each bootstrap sample, [draws, clusters]."""
    return np.random.default_rng(seed).multinomial(clusters, np.full(clusters, 1 / clusters), _DRAWS).astype(np.float32)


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
    kinds = np.zeros(len(outcome), int) if kinds is None else kinds
    return paired(_rank_scores(values, kinds) * _rank_scores(outcome[:, None], kinds), clusters, seed)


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
