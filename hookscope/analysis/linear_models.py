"""The linear models behind probes on one vector a row."""

from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, RidgeCV

from hookscope.analysis.distances import scale_of

LARGE = 1 << 21  # numbers, from which on threads are worth their cost, and float64 is not
_SMALL = 128  # dimensions, up to which Newton's method is the quickest
_PENALTIES = np.logspace(-2, 5, 8)


def linear_model(numeric: bool) -> Any:
    if numeric:
        return _Ridge()
    return LogisticRegression(class_weight="balanced", max_iter=300)


def in_fitting_precision(states: np.ndarray) -> np.ndarray:
    return states.astype(float if states.size < LARGE else np.float32, copy=False)


def nearest_mean(states: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weight and bias by which the nearest of the classes' means wins. For two classes they have one output.

    The outputs are log-odds if the classes spread normally, and as far as they do along the lines between the means.
    """
    present, own = np.unique(codes, return_inverse=True)
    means = class_means(states, codes)
    offsets = means - (centre := means.mean(0))
    along = (states @ offsets.T.astype(states.dtype)) - (means @ offsets.T)[own]
    size = (offsets**2).sum()
    variance = max((along**2).mean(0).sum() / size, 1e-6 * size) if size else np.inf
    weight, bias = offsets / variance, -(offsets @ centre + (offsets**2).sum(1) / 2) / variance
    return (np.diff(weight, axis=0), np.diff(bias)) if len(present) == 2 else (weight, bias)


def class_means(states: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.stack([states.mean(0, dtype=float, where=(codes == code)[:, None]) for code in np.unique(codes)])


class _Ridge(BaseEstimator):
    """`RidgeCV`. That takes eight times the memory of its input, so a tall input gets the same sums in pieces."""

    def fit(self, states: np.ndarray, targets: np.ndarray) -> Self:
        if states.size < LARGE or len(states) <= states.shape[1]:
            fitted = RidgeCV(_PENALTIES, alpha_per_target=True).fit(states, targets)
            self.coef_, self.intercept_ = fitted.coef_, fitted.intercept_
            return self
        mean, centred = states.mean(0, dtype=float), (targets - targets.mean(0)).reshape(len(states), -1)
        parts = np.array_split(np.arange(len(states)), 4 * states.size // LARGE)
        values, basis = np.linalg.eigh(sum((own := states[rows] - mean).T @ own for rows in parts))
        inverses = 1 / (values.clip(0) + _PENALTIES[:, None])  # [penalties, width]
        weights = inverses[..., None] * (basis.T @ sum((states[rows] - mean).T @ centred[rows] for rows in parts))
        errors = np.zeros((len(_PENALTIES), centred.shape[1]))  # with each row left out in turn
        for rows in parts:
            own = (states[rows] - mean) @ basis
            leverages = inverses @ (own**2).T + 1 / len(states)
            errors += (((centred[rows] - own @ weights) / (1 - leverages[..., None])) ** 2).sum(1)
        best = weights[errors.argmin(0), :, range(centred.shape[1])] @ basis.T
        self.coef_ = best.reshape(*targets.shape[1:], -1)
        self.intercept_ = targets.mean(0) - self.coef_ @ mean
        return self

    def predict(self, states: np.ndarray) -> np.ndarray:
        return states @ self.coef_.T + self.intercept_


class Standardiser(TransformerMixin, BaseEstimator):
    """Unlike StandardScaler, it does not blow up a dimension that varies by rounding alone."""

    def fit(self, states: np.ndarray, _labels: Any = None) -> Self:
        self.mean_, self.spread_ = scale_of(states)
        return self

    def transform(self, states: np.ndarray) -> np.ndarray:
        """In place, since a fold is a copy."""
        states -= self.mean_
        states /= self.spread_
        return states


class NearestMeans(BaseEstimator):
    """`nearest_mean` for each column of labels."""

    def fit(self, states: np.ndarray, labels: np.ndarray) -> Self:
        self.models_ = [(np.unique(column), *nearest_mean(states, column)) for column in labels.T]
        return self

    def predict(self, states: np.ndarray) -> np.ndarray:
        outputs = [(present, states @ weight.T + bias) for present, weight, bias in self.models_]
        return np.stack(
            [own[(out[:, 0] > 0).astype(int) if len(own) == 2 else out.argmax(1)] for own, out in outputs], 1
        )


class Classifiers(BaseEstimator):
    """A classifier for each column of labels."""

    def fit(self, states: np.ndarray, labels: np.ndarray) -> Self:
        mixed = labels.min(0) < labels.max(0)
        self.weights_ = None
        if labels.max() == 1 and mixed.all() and states.shape[1] <= _SMALL and len(states) <= 4 * _SMALL:
            self.weights_ = _logistic_weights(states, labels)
        else:
            models = [linear_model(False) if varies else DummyClassifier() for varies in mixed]
            self.models_ = [model.fit(states, column) for model, column in zip(models, labels.T)]
        return self

    def predict(self, states: np.ndarray) -> np.ndarray:
        if self.weights_ is not None:
            return (states @ self.weights_[:, :-1].T + self.weights_[:, -1] > 0).astype(int)
        return np.stack([model.predict(states) for model in self.models_], 1)


def _logistic_weights(states: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The optimum of `linear_model` for each column of binary labels, [columns, width + 1], all at once.

    Probing every layer fits thousands of these. On a few dozen rows, scikit-learn's time goes into checking its input.
    """
    inputs, labels = np.column_stack([states, np.ones(len(states))]), labels.T
    share = labels.mean(1, keepdims=True)
    balance = np.where(labels, 0.5 / share, 0.5 / (1 - share))
    penalty = np.diag([*np.ones(states.shape[1]), 1e-10])  # none on the intercept
    weights = np.zeros((len(labels), inputs.shape[1]))
    for _ in range(50):
        chances = expit(weights @ inputs.T)
        gradient = (balance * (chances - labels)) @ inputs + weights @ penalty
        hessian = (inputs.T * (balance * chances * (1 - chances))[:, None]) @ inputs + penalty
        weights -= (step := np.linalg.solve(hessian, gradient[..., None])[..., 0])
        if np.abs(step).max() < 1e-6:
            break
    return weights
