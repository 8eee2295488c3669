"""The search's first step where a model gives gradients: estimate all sources at the cost of a few passes."""

from collections.abc import Callable

import numpy as np

from hookscope.apps.explain.citations import FEW
from hookscope.engine.gradient_estimate import GradientEstimate

# The first estimate is the mean of two: with the gates open, and with a quarter of the attention let through to every
# source, where one that is read more than enough shows too.
_OPENINGS = np.log([1, 0.25])


class Screen:
    """`estimate` takes the gates, [variants, tokens, sources]."""

    def __init__(self, estimate: Callable[[np.ndarray], GradientEstimate], tokens: int, sources: int) -> None:
        self._estimate, self._shape = estimate, (tokens, sources)
        self._odds = self.losses = np.empty(0)
        self._with_hidden: dict[bytes, np.ndarray] = {}

    def run(self) -> None:
        """Fills `losses`, [sources, tokens]."""
        found = self._estimate(np.tile(_OPENINGS[:, None, None], (1, *self._shape)))
        self._odds = found.odds[0]
        self.losses = self._lost(self._odds - found.drops.mean(0))

    def chains(self, parts: list[np.ndarray], firsts: list[int]) -> list[tuple[list[int], list[np.ndarray]]]:
        """For each part of the answer: its first source, then each that costs most with those before it hidden.

        With them come estimates of what the first two take together, then the first three, [tokens] each.
        """
        chains: list[tuple[list[int], list[np.ndarray]]] = [([first], []) for first in firsts]
        for _ in range(min(FEW, self._shape[1]) - 1 if parts else 0):
            hidden = np.zeros(self._shape, bool)
            for tokens, (chain, _) in zip(parts, chains):
                hidden[tokens[:, None], chain] = True
            losses = self._losses_beside(hidden)
            for tokens, (chain, joint) in zip(parts, chains):
                totals = losses[:, tokens].sum(1)
                totals[chain] = -np.inf
                chain.append(int(totals.argmax()))
                joint.append(losses[chain[-1]])
        return chains

    def _losses_beside(self, hidden: np.ndarray) -> np.ndarray:
        """[sources, tokens]: what each takes together with the hidden ones, [tokens, sources]."""
        if (key := np.packbits(hidden).tobytes()) not in self._with_hidden:
            found = self._estimate(np.where(hidden, -np.inf, 0)[None])
            self._with_hidden[key] = self._lost(found.odds[0] - found.drops[0])
        return self._with_hidden[key]

    def _lost(self, odds: np.ndarray) -> np.ndarray:
        """The nats of log-probability that the answer's tokens lose, where their log-odds become these."""
        return np.logaddexp(0, -odds) - np.logaddexp(0, -self._odds)
