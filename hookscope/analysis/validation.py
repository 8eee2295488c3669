"""Linear models on states, cross-validated by group, beside the same on shuffled labels."""

import warnings
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from hookscope.analysis import stats
from hookscope.analysis.distances import scale_of
from hookscope.analysis.linear_models import (
    LARGE,
    Classifiers,
    NearestMeans,
    Standardiser,
    in_fitting_precision,
    linear_model,
)
from hookscope.core.errors import HookscopeError, listing

_FOLDS = 5


class CannotProbe(HookscopeError):
    """The message is the reason, to follow "Cannot probe this:"."""


class CrossValidation:
    """Holds the folds and the shuffles, so that every layer meets the same ones.

    With `kinds`, only what tells labels apart within a kind counts: each kind's mean state is taken out, and labels
    are shuffled within it. The folds then ignore the labels, or they would favour the true ones over the shuffles.
    """

    def __init__(
        self,
        labels: np.ndarray,
        groups: np.ndarray,
        shuffles: int,
        seed: int = 0,
        kinds: np.ndarray | None = None,
        numeric: bool = False,
        names: list[Any] | None = None,
    ) -> None:
        """`names` are those of the sorted labels, for messages."""
        distinct, codes = np.unique(labels, return_inverse=True)
        self.classes = names or distinct.tolist()
        if len(self.classes) < 2:
            raise CannotProbe(f"it has only one class ({listing(self.classes)}), and a probe needs two")
        self.groups, self._numeric = np.unique(groups, return_inverse=True)[1], numeric
        self._kinds = np.zeros(len(codes), int) if kinds is None else kinds
        stratified = not numeric and kinds is None
        self.folds = self._class_folds(codes, seed) if stratified else self._blind_folds(seed)
        rng, targets = np.random.default_rng(seed), labels.astype(float) if numeric else codes
        self.targets = np.stack([targets, *(self._shuffled(targets, rng) for _ in range(shuffles))], 1)

    def predictions(self, states: np.ndarray, by_means: bool = False) -> np.ndarray:
        """Each row's, by a model that did not see its group: [rows, 1 + shuffles]."""
        if not np.isfinite(scale_of(states)[1]).any():  # nothing varies, so the score is that of chance
            return np.broadcast_to(self.targets.mean(0) if self._numeric else 0, self.targets.shape)
        states = in_fitting_precision(states)
        if len(kinds := np.unique(self._kinds)) > 1:
            states = states.copy()
            for kind in kinds:
                states[self._kinds == kind] -= states[self._kinds == kind].mean(0)
        # With fewer rows than dimensions, the same model is found faster in the space that the rows span.
        span = [PCA(svd_solver="full")] if len(states) < states.shape[1] else []
        pipeline = make_pipeline(Standardiser(), *span, linear_model(True) if self._numeric else Classifiers())
        pipeline = NearestMeans() if by_means else pipeline
        small = 1 if states.size < LARGE else None
        with threadpool_limits(small), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return cross_val_predict(pipeline, states, self.targets, cv=self.folds).reshape(self.targets.shape)

    def scores(self, states: np.ndarray) -> np.ndarray:
        """For the true labels, then for each shuffle."""
        return self.scores_of(self.predictions(states))

    def scores_of(self, predicted: np.ndarray) -> np.ndarray:
        everyone = np.ones((1, len(predicted)))
        return np.array([self.score(truth, guess, everyone)[0] for truth, guess in zip(self.targets.T, predicted.T)])

    def score(self, truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Balanced accuracy, or R² for numbers, under each of several weightings of the rows, [draws, rows]."""
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._numeric:
                truth, predicted = truth - truth.mean(), predicted - truth.mean()
                spread = weights @ truth**2 - (weights @ truth) ** 2 / weights.sum(1)
                return 1 - weights @ (truth - predicted) ** 2 / spread
            members = truth[:, None] == np.arange(len(self.classes))
            return np.nanmean(weights @ (members & (truth == predicted)[:, None]) / (weights @ members), 1)

    def interval(self, predicted: np.ndarray, seed: int = 0) -> tuple[float, float]:
        """95%, of the score of these predictions of the true labels. Whole groups are resampled, and it takes ten."""
        if (groups := self.groups.max() + 1) < stats.MIN_CLUSTERS:
            return np.nan, np.nan
        draws = stats.resampled_in_parts(groups, seed, 1 + LARGE // 4 // len(predicted))
        found = [self.score(self.targets[:, 0], predicted, part[:, self.groups]) for part in draws]
        low, high = np.nanquantile(np.concatenate(found), [0.025, 0.975])
        return low, high

    def _class_folds(self, codes: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        groups_with_class = np.bincount(np.unique(np.stack([codes, self.groups]), axis=1)[0])
        if groups_with_class.min() < 2:
            raise CannotProbe(
                f"its class {self.classes[groups_with_class.argmin()]!r:.60} occurs in one row or group only, "
                "and a probe needs one to learn from and one to test on"
            )
        folds = StratifiedGroupKFold(min(_FOLDS, groups_with_class.min()), shuffle=True, random_state=seed)
        return [(train, test) for train, test in folds.split(codes, codes, self.groups) if len(test)]

    def _blind_folds(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        count = self.groups.max() + 1
        if count < 3:
            raise CannotProbe("it has fewer than three rows or groups")
        shuffled = np.random.default_rng(seed).permutation(count)[self.groups]
        return list(GroupKFold(min(_FOLDS, count)).split(shuffled, groups=shuffled))

    def _shuffled(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Whole groups' labels change places, so that labels stay as alike within a group as they were."""

        def random_order() -> np.ndarray:
            within_group, group_order = rng.random(len(labels)), rng.permutation(self.groups.max() + 1)
            return np.lexsort((within_group, group_order[self.groups], self._kinds))

        source, target, shuffled = random_order(), random_order(), np.empty_like(labels)
        shuffled[target] = labels[source]
        return shuffled
