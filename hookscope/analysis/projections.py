"""PCA and UMAP: of one layer, or of one after another with each turned to fit the one before."""

import warnings

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import check_count
from hookscope.store.activations import Activations
from hookscope.store.vectors import require_run

MIN_UMAP_ROWS = 10
_COMPONENTS = 50  # that UMAP starts from


@public
def project(
    acts: Activations, layer: int, method: str = "pca", dims: int = 2, *, site: str | None = None, seed: int = 0
) -> np.ndarray:
    """One layer's vectors in a few dimensions, [rows, dims]. `method` is "pca" or "umap", which takes ten rows."""
    require_run(acts, "project")
    check_count("dims", dims)
    if not isinstance(method, str):
        raise HookscopeError(
            f"project's third argument is the method, 'pca' or 'umap', not a {type(method).__name__}. For the states' "
            f"components along a vector, use acts.layer({layer}) @ vector."
        )
    if method.lower() not in ("pca", "umap"):
        raise HookscopeError(f"method is 'pca' or 'umap', not {method!r}.")
    states = acts.layer(layer, site or acts.main_site).flatten(1).numpy()
    fewest = max(dims + 2, MIN_UMAP_ROWS) if method.lower() == "umap" else dims
    if len(states) < fewest or dims > states.shape[1] or not np.isfinite(states).all():
        raise HookscopeError(
            f"{method.upper()} in {dims} dimensions takes {fewest} finite vectors of that width or more, and this "
            f"layer is {list(states.shape)}."
        )
    scores = _components(states, dims if method.lower() == "pca" else max(dims, _COMPONENTS), seed)
    return (
        _umap(scores, _normalised(scores[:, :dims]), seed)
        if method.lower() == "umap" and scores.any()
        else scores[:, :dims]
    )


class Projector:
    """Call it with each layer's [rows, width] in order. It gives {"PCA 2D": [rows, 2], ...}, each of unit spread."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._previous: dict[str, np.ndarray] = {}

    def __call__(self, states: np.ndarray) -> dict[str, np.ndarray]:
        scores, found = _components(states, _COMPONENTS, self._seed), {}
        for method in ["PCA", "UMAP"] if len(states) >= MIN_UMAP_ROWS else ["PCA"]:
            for dimensions in (2, 3):
                name, points = f"{method} {dimensions}D", scores[:, :dimensions]
                if scores.any():
                    if method == "UMAP":
                        points = _umap(scores, self._previous.get(name, _normalised(points)), self._seed)
                    points = self._previous[name] = _aligned(_normalised(points), self._previous.get(name))
                found[name] = points
        return found


def _components(states: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The first principal components, [rows, count]. All are 0 where the states differ by rounding alone."""
    scores, available = np.zeros((len(states), count)), min(count, *states.shape)
    if np.ptp(states, axis=0).max() > 1e-6 * np.abs(states).max():
        scores[:, :available] = PCA(available, random_state=seed).fit_transform(states.astype(float))
    return scores


def _umap(scores: np.ndarray, start: np.ndarray, seed: int) -> np.ndarray:
    # UMAP changes the number of OpenMP threads, which torch shares; `threadpool_limits` puts it back.
    # Its warnings are about TensorFlow, threads and duplicate rows.
    with threadpool_limits(), warnings.catch_warnings(action="ignore"):
        from umap import UMAP

        start = start + np.random.default_rng(seed).normal(0, 1e-3, start.shape)  # no axis may be flat
        count = min(15, len(scores) // 2)
        distances, neighbours = NearestNeighbors(n_neighbors=count).fit(scores).kneighbors(scores)
        known = neighbours.astype(np.int32), distances.astype(np.float32)  # which spares compiling UMAP's own search
        umap = UMAP(count, start.shape[1], init=start, n_epochs=200, random_state=seed, precomputed_knn=known)
        return umap.fit_transform(scores).astype(float)


def _normalised(points: np.ndarray) -> np.ndarray:
    points = points - points.mean(0)
    return points / (np.sqrt((points**2).sum(1).mean()) or 1)


def _aligned(points: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """The rotation or reflection that brings `points` nearest to `target`."""
    return points if target is None else points @ orthogonal_procrustes(points, target)[0]
