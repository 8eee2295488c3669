"""A linear probe, cross-validated by group, beside the same probe on shuffled labels."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from threadpoolctl import threadpool_limits

from hookscope.analysis.drift import standardise
from hookscope.errors import HookscopeError, listing

_FOLDS = 5


class Probe:
    """Holds the folds and the shuffles, so that every layer meets the same ones."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray, shuffles: int, seed: int = 0) -> None:
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise HookscopeError(f"it has only one class ({listing(classes.tolist())}), and a probe needs two")
        groups = np.unique(groups, return_inverse=True)[1]
        spread = np.bincount(np.unique(np.stack([codes, groups]), axis=1)[0])
        if spread.min() < 2:
            raise HookscopeError(
                f"its class {classes.tolist()[spread.argmin()]!r:.60} occurs in one row or group only, "
                "and a probe needs one to learn from and one to test on"
            )
        self.chance = 1 / len(classes)
        folds = StratifiedGroupKFold(min(_FOLDS, spread.min()), shuffle=True, random_state=seed)
        self._folds = [(train, test) for train, test in folds.split(codes, codes, groups) if len(test) and len(train)]
        rng = np.random.default_rng(seed)
        self._labels = np.stack([codes, *(_shuffled(codes, groups, rng) for _ in range(shuffles))])

    def scores(self, states: np.ndarray) -> np.ndarray:
        """Balanced accuracy of held-out predictions: for the true labels, then for each shuffle."""
        if not standardise(states, states).any():
            return np.full(len(self._labels), self.chance)
        predicted = np.full(self._labels.shape, -1)
        small = 1 if states.size < 1 << 21 else None  # there threads cost more than they give
        with threadpool_limits(small), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for train, test in self._folds:
                scaled = standardise(states, states[train])
                if len(train) < states.shape[1]:  # the same probe, in the space that the training rows span
                    scaled = scaled @ np.linalg.qr(scaled[train].T)[0]
                # Both solvers find the same optimum; Newton's is twice as fast where the Hessian is small.
                solver = "newton-cholesky" if scaled.shape[1] <= 128 and self._labels.max() == 1 else "lbfgs"
                for labels, into in zip(self._labels, predicted):
                    if len(set(labels[train])) == 1:
                        into[test] = labels[train[0]]
                        continue
                    model = LogisticRegression(class_weight="balanced", solver=solver, max_iter=300)
                    into[test] = model.fit(scaled[train], labels[train]).predict(scaled[test])
        return np.array([(np.bincount(y, y == p) / np.bincount(y)).mean() for y, p in zip(self._labels, predicted)])


def _shuffled(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole groups' labels change places, so that labels stay as alike within a group as they were."""
    source, target = (np.lexsort((rng.random(len(groups)), rng.permutation(groups.max() + 1)[groups])) for _ in "st")
    shuffled = np.empty_like(labels)
    shuffled[target] = labels[source]
    return shuffled
