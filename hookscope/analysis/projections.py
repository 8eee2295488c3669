"""PCA and UMAP of one layer after another, each turned to fit the one before."""

import warnings

import numpy as np
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits

MIN_UMAP_ROWS = 10
_COMPONENTS = 50  # that UMAP starts from


class Projector:
    """Call it with each layer's [rows, width] in order. It gives {"PCA 2D": [rows, 2], ...}, each of unit spread."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._previous: dict[str, np.ndarray] = {}

    def __call__(self, states: np.ndarray) -> dict[str, np.ndarray]:
        scores, found = np.zeros((len(states), _COMPONENTS)), {}
        if varies := bool(np.ptp(states, axis=0).max() > 1e-6 * np.abs(states).max()):
            count = min(_COMPONENTS, *states.shape)
            scores[:, :count] = PCA(count, random_state=self._seed).fit_transform(states.astype(float))
        for method in ("PCA", "UMAP")[: 1 + (len(states) >= MIN_UMAP_ROWS)]:
            for dimensions in (2, 3):
                name, points = f"{method} {dimensions}D", scores[:, :dimensions]
                if varies:
                    if method == "UMAP":
                        points = self._umap(scores, self._previous.get(name, _normalised(points)))
                    points = self._previous[name] = _aligned(_normalised(points), self._previous.get(name))
                found[name] = points
        return found

    def _umap(self, scores: np.ndarray, start: np.ndarray) -> np.ndarray:
        # UMAP changes the number of OpenMP threads, which torch shares; `threadpool_limits` puts it back.
        # Its warnings are about TensorFlow, threads and duplicate rows.
        with threadpool_limits(), warnings.catch_warnings(action="ignore"):
            from umap import UMAP

            start = start + np.random.default_rng(self._seed).normal(0, 1e-3, start.shape)  # no axis may be flat
            neighbours = min(15, len(scores) // 2)
            squares = (scores**2).sum(1)
            apart = np.sqrt((squares[:, None] + squares - 2 * scores @ scores.T).clip(0))
            np.fill_diagonal(apart, 0)
            umap = UMAP(neighbours, start.shape[1], "precomputed", init=start, n_epochs=200, random_state=self._seed)
            return umap.fit_transform(apart).astype(float)


def _normalised(points: np.ndarray) -> np.ndarray:
    points = points - points.mean(0)
    return points / (np.sqrt((points**2).sum(1).mean()) or 1)


def _aligned(points: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """The rotation or reflection that brings `points` nearest to `target` (orthogonal Procrustes)."""
    if target is None:
        return points
    left, _, right = np.linalg.svd(points.T @ target)
    return points @ left @ right
