"""Distances between states. Arguments are [tasks, width], and all is computed in float64."""

import numpy as np

from hookscope.analysis.stats import Estimate, by_cluster, jackknife

METRICS = ("cosine", "standardised", "relative_l2")


def cosine_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """1 - cosine, in a form that is exactly 0 for equal vectors and keeps its digits near there."""
    return ((_unit(first) - _unit(second)) ** 2).sum(-1) / 2


def distances(bare: np.ndarray, other: np.ndarray, population: np.ndarray) -> dict[str, np.ndarray]:
    """Each of METRICS. `population` has the states whose mean and spread standardise the dimensions."""
    (mean, spread), slices = scale_of(population), 1 + bare.size // (1 << 20)
    found: dict[str, list[np.ndarray]] = {name: [] for name in METRICS}
    for first, second in zip(np.array_split(bare, slices), np.array_split(other, slices)):
        first, second = first.astype(float), second.astype(float)
        size = np.linalg.norm(first, axis=-1)
        found["cosine"].append(cosine_distance(first, second))
        found["standardised"].append(cosine_distance((first - mean) / spread, (second - mean) / spread))
        found["relative_l2"].append(np.linalg.norm(second - first, axis=-1) / np.where(size > 0, size, 1))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def scale_of(population: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each dimension's mean and spread. One that varies by no more than rounding gets an infinite spread."""
    mean, some_rows = population.mean(0, dtype=float), np.array_split(population, 1 + population.size // (1 << 20))
    return mean, checked_spread(mean, np.sqrt(sum(((rows - mean) ** 2).sum(0) for rows in some_rows) / len(population)))


def checked_spread(mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.where(spread > 1e-6 * np.abs(mean), spread, np.inf)


def shared_direction(shifts: np.ndarray, clusters: np.ndarray) -> Estimate:
    """The mean cosine between shifts of different clusters: 1 for one direction, 0 for unrelated ones."""
    sums, sizes = by_cluster(_unit(shifts), clusters), by_cluster(np.ones(len(shifts)), clusters)
    cosines, pairs = (sums * (sums.sum(0) - sums)).sum(1), sizes * (sizes.sum() - sizes)  # each cluster with the rest
    with np.errstate(divide="ignore", invalid="ignore"):
        return jackknife(cosines.sum() / pairs.sum(), (cosines.sum() - 2 * cosines) / (pairs.sum() - 2 * pairs))


def _unit(vectors: np.ndarray) -> np.ndarray:
    size = np.linalg.norm(vectors.astype(float), axis=-1, keepdims=True)
    return vectors / np.where(size > 0, size, 1)
