"""The search that starts from gradients, whose cost does not grow with the sources."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hookscope.engine.gradient_estimate import GradientEstimate
from hookscope.explain.citations import FEW, MATTERS, jointly, singly
from hookscope.explain.deletions import Deletions, deleting
from hookscope.explain.search import ESTIMATE, Search

Screen = Callable[[np.ndarray], GradientEstimate]  # takes the gates, [variants, tokens, sources]
# The first estimate is the mean of two: with the gates open, and with a quarter of the attention let through to every
# source, where one that is read more than enough shows too.
_OPENINGS = np.log([1, 0.25])
_WORTH_A_DOUBT = 1.0  # nats


class ScreenedSearch(Search):
    """A further screen, with the best sources hidden, shows those that they mask.

    Where the sentences rest on a few different sources already, the whole answer needs no such screen.
    """

    def __init__(
        self, deletions: Deletions, count: int, sentences: Sequence[np.ndarray], method: str, screen: Screen
    ) -> None:
        super().__init__(deletions, count, sentences, method)
        self._screen = screen
        self._odds: np.ndarray = np.empty(0)
        self._estimates: np.ndarray = np.empty(0)
        self._with_hidden: dict[bytes, np.ndarray] = {}

    def _score_each(self) -> None:
        self._deletions.compute([])
        found = self._screen(np.tile(_OPENINGS[:, None, None], (1, len(self._all), len(self._sources))))
        self._odds = found.odds[0]
        self._estimates = self._lost(self._odds - found.drops.mean(0))
        self._per_token = self._estimates.copy()
        self._measure([*self._rivals(), *self._doubtful()])
        self._measure_until_best_is_known()
        self._measure(self._doubtful())
        self._measure_until_best_is_known()

    def _doubtful(self) -> Iterator[int]:
        """A gradient may have the sign of a large effect wrong. So a source is in doubt if its size passes the best."""
        for tokens in self._all, *self._sentences:
            sizes = np.where(self._measured, 0, np.abs(self._estimates[:, tokens]).sum(1))
            if sizes.max() > max(self._per_token[:, tokens].sum(1).max(), _WORTH_A_DOUBT):
                yield int(sizes.argmax())

    def _look_at_groups(self) -> tuple[list[int], list[int]]:
        if self.method == ESTIMATE:
            return [], []
        few, together = list[int](), list[int]()
        if len({cited[0] for tokens in self._sentences if (cited := singly(self._per_token, tokens))}) < FEW:
            ((few, joint),) = self._chains([self._all], self._by_score()[:1])
            together = self._group_among(few, joint, self._all)

        # Where a sentence lost little without the source that it seemed to rest on, another may have stood in.
        weak = [
            tokens
            for tokens in self._sentences
            if self._per_token[:, tokens].sum(1).max() < 2 * MATTERS
            and not jointly(self._per_token, tokens, self._groups)
        ]
        firsts = [int(self._estimates[:, tokens].sum(1).argmax()) for tokens in weak]
        for tokens, (chain, joint) in zip(weak, self._chains(weak, firsts)):
            self._group_among(chain, joint, tokens)
        return few, together

    def _chains(self, parts: list[np.ndarray], firsts: list[int]) -> list[tuple[list[int], list[np.ndarray]]]:
        """For each part of the answer: its first source, then each that costs most with those before it hidden.

        With them come estimates of what the first two take together, then the first three, [tokens] each.
        """
        chains: list[tuple[list[int], list[np.ndarray]]] = [([first], []) for first in firsts]
        for _ in range(min(FEW, len(self._sources)) - 1 if parts else 0):
            hidden = np.zeros((len(self._all), len(self._sources)), bool)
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
            found = self._screen(np.where(hidden, -np.inf, 0)[None])
            self._with_hidden[key] = self._lost(found.odds[0] - found.drops[0])
        return self._with_hidden[key]

    def _group_among(self, chain: list[int], joint: list[np.ndarray], tokens: np.ndarray) -> list[int]:
        """The fewest first sources that seem to matter only together, if their deletion bears that out."""
        for size, estimate in enumerate(joint, 2):
            if self._exceeds_parts(estimate, group := chain[:size], tokens):
                loss = self._deletions.by_token([deleting(*group)])[0]
                if self._exceeds_parts(loss, group, tokens):
                    self._measure(group)
                    if self._exceeds_parts(loss, group, tokens):
                        return self._keep(group, loss)
        return []

    def _lost(self, odds: np.ndarray) -> np.ndarray:
        """The nats of log-probability that the answer's tokens lose, where their log-odds become these."""
        return np.logaddexp(0, -odds) - np.logaddexp(0, -self._odds)
