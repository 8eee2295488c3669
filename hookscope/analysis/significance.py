"""Permutation tests over whole clusters, corrected for many layers by the maximum statistic."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.stats import rankdata

from hookscope.analysis.power import SMALL_CORRELATION, SMALL_SHARE_OF_SPREAD, VARIATION, Power, of_test
from hookscope.analysis.stats import DRAWS, MIN_CLUSTERS, Estimate, by_cluster

ALPHA = 0.05
_TIE = 1e-6  # standard errors, within which two statistics are equal but for rounding


@dataclass
class Evidence:
    """An effect for each layer. With too few clusters it has no p-values, bands or power."""

    estimate: Estimate  # its band holds for all layers at once, and leaves 0 just where p is at most ALPHA
    p: np.ndarray | None = None
    power: list[Power] | None = None
    blank: np.ndarray | None = None  # marks the layers that rank no task above another, and so have nothing to compare

    @classmethod
    def against_chance(
        cls,
        effect: np.ndarray,
        error: np.ndarray,
        by_chance: np.ndarray,
        clusters: np.ndarray,
        small: np.ndarray,
        variation: float,
    ) -> Self:
        """`by_chance` has each permutation's effects in their own standard errors, [draws, layers]."""
        if (count := len(np.unique(clusters))) < MIN_CLUSTERS:
            return cls(Estimate(effect, *np.full((2, len(effect)), np.nan)))
        maxima = np.sort(np.abs(by_chance).max(1)) + _TIE
        p = (1 + (maxima[:, None] >= np.abs(in_errors(effect, error))).sum(0)) / (1 + len(maxima))
        critical = maxima[-int(ALPHA * (1 + len(maxima)))]
        powers = [of_test(own, critical, len(clusters), count, least, variation) for own, least in zip(error, small)]
        return cls(Estimate(effect, effect - critical * error, effect + critical * error), p, powers)

    @property
    def significant(self) -> np.ndarray:
        return np.flatnonzero(self.p <= ALPHA) if self.p is not None else np.empty(0, int)


def in_errors(effect: np.ndarray, error: np.ndarray) -> np.ndarray:
    return effect / np.where(error > 0, error, np.inf)


def odd_one_out(
    to_first: np.ndarray, to_second: np.ndarray, between: np.ndarray, clusters: np.ndarray, seed: int = 0
) -> Evidence:
    """How much further the context lies from two controls than they lie from each other. Each is [tasks, layers].

    Without an effect the three texts are exchangeable, so each cluster may call any of them the context.
    """
    total = to_first + to_second + between
    return _permuted([(total - opposite) / 2 - opposite for opposite in (between, to_first, to_second)], clusters, seed)


def paired(differences: np.ndarray, clusters: np.ndarray, seed: int = 0) -> Evidence:
    """Whether `differences`, [tasks, layers], lean to one side of 0."""
    return _permuted([differences, -differences], clusters, seed)


def association(
    values: np.ndarray, outcome: np.ndarray, clusters: np.ndarray, seed: int = 0, kinds: np.ndarray | None = None
) -> Evidence:
    """Spearman's correlation of each layer of `values`, [tasks, layers], with `outcome`, [tasks].

    With `kinds`, tasks are ranked within their kind, so that a difference between kinds counts for nothing.
    """
    kinds = np.zeros(len(outcome), int) if kinds is None else kinds
    outcome_scores = _rank_scores(outcome[:, None], kinds)
    products = (value_scores := _rank_scores(values, kinds)) * outcome_scores
    # A correlation shows in the tasks whose outcome stands out. Where those are few, as a few wrong replies are, it
    # varies between clusters by more than it takes off their noise.
    shares = by_cluster(outcome_scores**2, clusters)[:, 0] / by_cluster(np.ones(len(outcome)), clusters)
    evidence = _permuted([products, -products], clusters, seed, SMALL_CORRELATION, max(shares.var() - 1, 0) ** 0.5)
    return replace(evidence, blank=np.ptp(value_scores, axis=0) == 0)


def _rank_scores(values: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    scores = np.zeros(values.shape)
    for kind in np.unique(kinds):
        ranks = rankdata(values[kinds == kind], axis=0)
        scores[kinds == kind] = (ranks - ranks.mean(0)) / len(ranks)
    spread = scores.std(0)
    return scores / np.where(spread > 0, spread, 1)


def _permuted(
    alternatives: list[np.ndarray],
    clusters: np.ndarray,
    seed: int,
    small: float | None = None,
    variation: float = VARIATION,
) -> Evidence:
    """Of the first alternative's mean. By chance, a cluster could have shown any. Each is [tasks, layers]."""
    sums, sizes = [by_cluster(one, clusters) for one in alternatives], by_cluster(np.ones(len(clusters)), clusters)
    drawn = np.random.default_rng(seed).integers(len(sums), size=(1 + DRAWS, len(sizes)), dtype=np.int8)
    drawn[0] = 0
    total, squares, weighted = sum(
        (drawn == n) @ np.stack([one, one**2, one * sizes[:, None]]) for n, one in enumerate(sums)
    )  # type: ignore[misc]
    means = total / len(clusters)
    residuals = np.maximum(squares - 2 * means * weighted + means**2 * (sizes**2).sum(), 1e-12 * squares)
    errors = np.sqrt(residuals) / len(clusters)
    least = np.full(means.shape[1], small) if small else SMALL_SHARE_OF_SPREAD * alternatives[0].std(0)
    return Evidence.against_chance(means[0], errors[0], in_errors(means[1:], errors[1:]), clusters, least, variation)
