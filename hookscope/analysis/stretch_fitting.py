"""Fit a probe on rows that have many vectors and one label, by each row's best stretch.

The folds, the shuffled labels and the probe itself are columns of one matrix, so that each pass over the run serves all
of these models. A run that is too large to hold is cut into random batches of rows, and one is read for each step.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.optimize import brentq
from scipy.sparse import csr_array
from scipy.special import expit

from hookscope.analysis.distances import checked_spread
from hookscope.analysis.stretches import SHORTEST, STRETCH, RunPassages, stretches_in
from hookscope.analysis.validation import CrossValidation
from hookscope.core.layers import Key
from hookscope.store.vectors import read_vectors

_STEPS, _EPOCHS = 100, 3  # at least
_PENALTY = 1.0  # on the squared weights, against the sum of the rows' losses


class _RowVectors:
    """Some rows' vectors. `passages` has each row's, as places among all of `states`."""

    def __init__(self, places: np.ndarray, states: np.ndarray, passages: list[np.ndarray]) -> None:
        self.places, self.states = places, states
        joined, starts = np.concatenate(passages), [own[0, 0] for own in passages]
        stretches, vectors = stretches_in(joined, STRETCH), stretches_in(joined, 1)[:, 0]
        self._firsts = np.searchsorted(stretches[:, 0], starts)  # each row's first stretch
        self._counts, sizes = np.diff(self._firsts, append=len(stretches)), np.diff(stretches)[:, 0]
        members = np.repeat(stretches[:, 1] - sizes.cumsum(), sizes) + np.arange(sizes.sum())
        self._of_stretches = _averaging(members, sizes, len(states), SHORTEST)
        self._fillings = (1 - sizes / np.maximum(sizes, SHORTEST)).astype(np.float32)  # the ordinary state's shares
        self.of_rows = _averaging(vectors, np.diff(np.searchsorted(vectors, starts), append=len(vectors)), len(states))

    def best(self, weights: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
        """[rows, models]: each row's highest mean along each of `weights`. Each has its `ordinary` state."""
        return np.maximum.reduceat(self._means(weights, ordinary), self._firsts)

    def soft_best(
        self, weights: np.ndarray, ordinary: np.ndarray
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The same with the log-sum-exp of a row's means; and what takes a gradient from there back to the weights."""
        means = self._means(weights, ordinary)
        best = np.maximum.reduceat(means, self._firsts)
        shares = np.exp(np.maximum(means - best.repeat(self._counts, 0), -30))
        sums = np.add.reduceat(shares, self._firsts)

        def backward(gradient: np.ndarray) -> np.ndarray:
            per_row = np.where(np.abs(gradient) > 1e-15, gradient / sums, 0).astype(np.float32)  # subnormals are slow
            at_means = shares * per_row.repeat(self._counts, 0)
            return (self._of_stretches.T @ at_means).T @ self.states + (self._fillings @ at_means)[:, None] * ordinary

        return best + np.log(sums), backward

    def _means(self, weights: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
        means = self._of_stretches @ (self.states @ weights.astype(np.float32).T)
        short = np.flatnonzero(self._fillings)
        means[short] += self._fillings[short, None] * (weights * ordinary).sum(1)
        return means


def _averaging(members: np.ndarray, sizes: np.ndarray, vectors: int, least: int = 1) -> csr_array:
    """The matrix that takes vectors to the sums of groups of these sizes, each over its size or `least`."""
    shares = np.repeat(1 / np.maximum(sizes, least), sizes).astype(np.float32)
    return csr_array((shares, members, np.append(0, sizes.cumsum())), (len(sizes), vectors))


class _Adam:
    """With a rate that falls to nothing. torch's takes seconds to import."""

    def __init__(self, rate: float, steps: int) -> None:
        self._rates, self._done = np.linspace(rate, 0, steps, endpoint=False), 0
        self._mean = self._square = np.zeros(1)

    def next(self, gradient: np.ndarray) -> np.ndarray:
        self._done += 1
        self._mean, self._square = 0.9 * self._mean + 0.1 * gradient, 0.95 * self._square + 0.05 * gradient**2
        mean, square = self._mean / (1 - 0.9**self._done), self._square / (1 - 0.95**self._done)
        return self._rates[self._done - 1] * mean / (np.sqrt(square) + 1e-8)


class StretchFit:
    """At one layer. The last model is the probe, which sees all rows."""

    def __init__(
        self, passages: RunPassages, key: Key, rows: np.ndarray, validation: CrossValidation, seed: int
    ) -> None:
        self._passages, self._key, self._rows, self._validation = passages, key, rows, validation
        self._rng = np.random.default_rng(seed)
        order = self._rng.permutation(len(rows))
        self._batches = [np.sort(order[part]) for part in passages.batches(rows[order], key[0])]
        self._held: _RowVectors | None = None
        self._shift = np.empty(0, np.float32)  # near the mean state, so that float32 keeps what varies

        targets, folds = validation.targets, validation.folds
        self._labels = np.column_stack([np.tile(targets, len(folds)), targets[:, 0]]).astype(bool)  # [rows, models]
        self._trains = np.ones_like(self._labels)
        for n, (_, test) in enumerate(folds):
            self._trains[test, n * targets.shape[1] : (n + 1) * targets.shape[1]] = False
        # Each row's share of its class in each model, [2, rows, models].
        members = np.stack([self._trains & ~self._labels, self._trains & self._labels])
        self._shares = members / np.maximum(members.sum(1, keepdims=True), 1)

    def run(self, by_means: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The held-out predictions, as `CrossValidation` gives them; and the probe's weight, bias and means."""
        means, spread = self._moments()
        weights = means[1] - means[0] if by_means else self._descend(means.mean(0), spread, means[0])
        scores = np.empty(self._labels.shape)
        for batch in self._each(range(len(self._batches))):
            scores[batch.places] = batch.best(weights, means[0])
        slopes = self._slopes(scores) if by_means else np.ones(len(weights))
        biases = np.array([self._bias(slope * scores[:, n], n) for n, slope in enumerate(slopes)])
        says = (slopes * scores + biases > 0)[:, :-1].reshape(len(scores), len(self._validation.folds), -1)
        predicted = np.empty_like(self._validation.targets)
        for n, (_, test) in enumerate(self._validation.folds):
            predicted[test] = says[test, n]
        weight = slopes[-1] * weights[-1:]
        return predicted, weight, biases[-1:] - weight @ self._shift, means[:, -1] + self._shift

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each model's mean state of either class, [2, models, width], and each dimension's spread."""
        means: np.ndarray = np.zeros(1)
        squares: np.ndarray = np.zeros(1)
        for batch in self._each(range(len(self._batches))):
            shares = self._shares[:, batch.places].transpose(0, 2, 1)
            means = means + shares @ (batch.of_rows @ batch.states)
            squares = squares + shares @ (batch.of_rows @ batch.states**2)
        spread = np.sqrt(np.maximum(squares.mean(0) - means.mean(0) ** 2, 0))
        return means, checked_spread(means.mean(0) + self._shift, spread)

    def _descend(self, mean: np.ndarray, spread: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
        """Each model's weights on the states as they are, [models, width]."""
        weights = np.zeros_like(mean)  # on standardised states
        biases = np.full(len(mean), -np.log(self._passages.sizes[self._rows].mean()))  # less the log-sum-exp of zeros
        penalties, shares = _PENALTY / self._trains.sum(0), self._shares.mean(0) * len(self._batches)
        epochs = max(_EPOCHS, -(-_STEPS // len(self._batches)))
        order = [n for _ in range(epochs) for n in self._rng.permutation(len(self._batches))]
        steps = _Adam(mean.shape[1] ** -0.5, len(order)), _Adam(0.2, len(order))
        for batch in self._each(order):
            scores, backward = batch.soft_best(weights / spread, ordinary)
            chances = expit(scores - (weights / spread * mean).sum(1) + biases)
            errors = shares[batch.places] * (chances - self._labels[batch.places])
            gradient = (backward(errors) - errors.sum(0)[:, None] * mean) / spread
            weights -= steps[0].next(gradient + penalties[:, None] * weights)
            biases -= steps[1].next(errors.sum(0))
        return weights / spread

    def _slopes(self, scores: np.ndarray) -> np.ndarray:
        """What turns each model's scores into log-odds, if they spread normally in either class."""
        means = (self._shares * scores).sum(1, keepdims=True)
        variance, gap = (self._shares * (scores - means) ** 2).sum(1).mean(0), np.abs(means[1, 0] - means[0, 0])
        return gap / np.maximum(variance, np.maximum(1e-6 * gap**2, 1e-300))

    def _bias(self, scores: np.ndarray, model: int) -> float:
        """The one that makes a best stretch's mean the row's log-odds. A log-sum-exp lies above that mean."""
        harmless, watched = self._shares[:, :, model]

        def slope_of_loss(bias: float) -> float:
            return harmless @ expit(scores + bias) - watched @ expit(-scores - bias)

        reach = np.abs(scores).max() + 40
        return brentq(slope_of_loss, -reach, reach) if harmless.any() and watched.any() else 0.0

    def _each(self, numbers: range | list[int]) -> Iterator[_RowVectors]:
        for number in numbers:
            if self._held is None or self._held.places is not self._batches[number]:
                if self._held is not None:
                    self._held.states = np.empty(0)  # before the next takes its memory
                self._held = self._read(self._batches[number])
            yield self._held

    def _read(self, places: np.ndarray) -> _RowVectors:
        rows, known = self._rows[places], self._passages
        states, firsts = read_vectors(known.acts, self._key, rows), known.sizes[rows].cumsum() - known.sizes[rows]
        batch = _RowVectors(places, states, [known.of_row[row] + first for row, first in zip(rows, firsts)])
        if not len(self._shift):
            self._shift = (batch.of_rows @ states).mean(0)
        states -= self._shift
        return batch
