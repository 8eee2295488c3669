"""What is measured of a model's prediction. A metric is a function from logits to a tensor, and so has a gradient."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.positions import Path, Pick
from hookscope.core.rows import Row
from hookscope.engine.mixers.kernels import widened

# Takes the logits after some of the tokens that it concerns, and their places among those. Gives terms to be summed.
Metric = Callable[[Tensor, np.ndarray], Tensor]


def log_probabilities(logits: Tensor) -> Tensor:
    return widened(logits).log_softmax(-1)


class AnswerMetric:
    """The metric of some rows together: each answer's log-probability, less that of its rival."""

    def __init__(self, sides: Sequence[tuple[Row, int]], paths: Sequence[Path]) -> None:
        """`paths` say where each side's tokens are."""
        predicting = np.concatenate([path[row.prompt_length - 1 :] for (row, _), path in zip(sides, paths)])
        self.tokens, places = np.unique(predicting, return_inverse=True)  # those that it concerns
        self._targets = np.concatenate([row.answer for row, _ in sides])
        self._signs = np.concatenate([np.full(len(row.answer), sign, np.float32) for row, sign in sides])
        self._terms = Pick(places, np.arange(len(places)))

    def __call__(self, logits: Tensor, places: np.ndarray) -> Tensor:
        terms = self._terms.within(places)
        rows, targets, signs = (
            uploaded(values, logits.device)
            for values in (terms.index, self._targets[terms.slots].astype(np.int64), self._signs[terms.slots])
        )
        return signs * log_probabilities(logits)[rows, targets]
