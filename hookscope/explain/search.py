"""Find the sources that an answer rests on, with as few ablations as will do."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from hookscope.explain.ablations import Ablation, Ablations, deleting, hiding

AUTO, DELETE, KNOCK_OUT, COARSE_TO_FINE = "auto", "delete", "knock-out", "coarse to fine"
FEW = 3  # the sources that are ranked by what they do together
# In nats from one token of the answer: what a source must take to matter, and a group to matter only together.
_MATTERS, _MATTERS_JOINTLY = 1.5, 3.0
_SIZEABLE = 0.5  # of the best score: an estimate above that is worth a deletion
_PARTNERS, _DELETED_PARTNERS = 16, 4  # sources that are tried beside the best: by knock-out, and where there is none
_ALL_AT_ONCE = 8  # up to this many sources, a search in groups saves nothing


@dataclass
class Found:
    per_token: np.ndarray  # [sources, tokens]
    measured: np.ndarray
    ranking: list[int]
    used: bool
    together: list[int]  # sources that matter only together, if there are such
    together_score: float | None


class Search:
    """First a score for each source by itself; then a look at what the best few do together."""

    def __init__(self, ablations: Ablations, count: int, method: str, can_hide: bool) -> None:
        self._ablations, self._sources, self._method, self._can_hide = ablations, range(count), method, can_hide
        self._without: Callable[..., Ablation] = hiding if method == KNOCK_OUT else deleting
        self._per_token = np.zeros((count, 0))
        self._measured = np.zeros(count, bool)

    def run(self) -> Found:
        if self._method == COARSE_TO_FINE:
            self._delete_in_groups()
        else:
            single = deleting if self._method == DELETE else hiding
            self._ablations.compute([*map(single, self._sources), self._without(*self._sources)])
            self._per_token = self._ablations.by_token(list(map(single, self._sources)))
            self._measured[:] = self._method == DELETE
        if self._method == AUTO:
            self._confirm_best()

        few = self._best_few()
        together = self._matter_only_together(few[:2]) if self._hints_at_pair(few) else []
        if not together and self._much_is_unexplained(few):
            together = self._matter_only_together(self._likeliest_group(few))
        if together:
            self._measure_until_best_is_known()
            best = self._by_score()[0]
            leads = self._scores[best] > self._ablations.loss(self._without(*together))
            few = [*([best] if leads else []), *sorted(together, key=lambda source: -self._scores[source]), *few]
        evidence = [self._per_token[self._by_score()[0]]]
        evidence += list(self._ablations.by_token([self._without(*together)])) if together else []
        return Found(
            self._per_token,
            self._measured,
            list(dict.fromkeys([*few, *self._by_score()])),
            bool(np.max(evidence) >= _MATTERS),
            sorted(together),
            self._ablations.loss(self._without(*together)) if together else None,
        )

    @property
    def _scores(self) -> np.ndarray:
        return self._per_token.sum(1)

    def _by_score(self) -> list[int]:
        return np.argsort(-self._scores, kind="stable").tolist()

    def _measure(self, sources: Iterable[int]) -> None:
        sources = list(sources)
        if sources and self._method != KNOCK_OUT:
            self._per_token[sources] = self._ablations.by_token(list(map(deleting, sources)))
            self._measured[sources] = True

    def _rivals(self) -> list[int]:
        """The best source and those of the best few that come near it, as far as they are only estimated."""
        best, *others = self._by_score()[:FEW]
        near = [source for source in others if self._scores[source] > _SIZEABLE * abs(self._scores[best])]
        return [source for source in (best, *near) if not self._measured[source]]

    def _confirm_best(self) -> None:
        """The best estimate mostly holds, so its pairs are computed in the same run as its deletion."""
        best = self._by_score()[0]
        self._ablations.compute([*map(deleting, self._rivals()), *self._pairs(best).values()])
        self._measure(self._rivals())
        self._measure_until_best_is_known()

    def _measure_until_best_is_known(self) -> None:
        """Each run computes the context again, so each takes twice as many of the estimates that still lead."""
        count = 2
        while self._method != KNOCK_OUT and not self._measured[self._by_score()[0]]:
            leading = itertools.takewhile(lambda source: not self._measured[source], self._by_score())
            self._measure(itertools.islice(leading, count))
            count *= 2

    def _delete_in_groups(self) -> None:
        """A source that is never deleted alone gets an equal share of what its group takes."""
        count = len(self._sources)
        size = 1 if count <= _ALL_AT_ONCE else round(math.sqrt(count))
        groups = [list(self._sources[start : start + size]) for start in range(0, count, size)]
        self._ablations.compute([*(deleting(*group) for group in groups), deleting(*self._sources)])
        losses = self._ablations.by_token([deleting(*group) for group in groups])
        sizes = np.array(list(map(len, groups)))
        self._per_token, self._measured = np.repeat(losses / sizes[:, None], sizes, 0), np.repeat(sizes == 1, sizes)
        totals = losses.sum(1)
        best, *others = np.argsort(-totals, kind="stable")[:FEW]
        opened = [best, *(n for n in others if totals[n] > _SIZEABLE * abs(totals[best]))]
        self._measure(itertools.chain.from_iterable(groups[n] for n in opened))
        self._measure_until_best_is_known()

    def _pair(self, best: int, other: int) -> Ablation:
        """Both are gone, in the cheapest way that the method allows."""
        if self._method == KNOCK_OUT or not self._can_hide:
            return self._without(best, other)
        return Ablation(deleted=frozenset([best]), hidden=frozenset([other]))

    def _pairs(self, best: int) -> dict[int, Ablation]:
        """The best source with each that it may have masked: its neighbours, and those with any effect of their own."""
        by_effect = np.argsort(-np.abs(self._scores), kind="stable").tolist()
        likely = [best - 1, best + 1, *by_effect] if self._can_hide else self._by_score()
        others = [source for source in dict.fromkeys(likely) if source != best and source in self._sources]
        return {
            other: self._pair(best, other) for other in others[: _PARTNERS if self._can_hide else _DELETED_PARTNERS]
        }

    def _best_few(self) -> list[int]:
        """The best source, and then those that cost most once it is gone."""
        best = self._by_score()[0]
        pairs = self._pairs(best)
        self._ablations.compute(pairs.values())
        return [best, *sorted(pairs, key=lambda other: -self._ablations.loss(pairs[other]))[: FEW - 1]]

    def _exceeds_parts(self, whole: Ablation, group: list[int]) -> bool:
        joint, parts = self._ablations.by_token([whole])[0], self._scores[group].clip(0).sum()
        return bool(joint.max() >= _MATTERS_JOINTLY and joint.sum() >= 2 * parts)

    def _hints_at_pair(self, few: list[int]) -> bool:
        return len(few) > 1 and self._exceeds_parts(self._pair(*few[:2]), few[:2])

    def _matter_only_together(self, candidates: list[int]) -> list[int]:
        """The fewest first candidates that take far more together than one at a time."""
        groups = [candidates[:size] for size in range(2, len(candidates) + 1)]
        self._ablations.compute([*(self._without(*group) for group in groups), *map(self._without, candidates)])
        self._measure(candidates)
        losses = [self._ablations.loss(self._without(*group)) for group in groups]
        for group, loss in zip(groups, losses):
            if loss >= _SIZEABLE * max(losses) and self._exceeds_parts(self._without(*group), group):
                return group
        return []

    def _much_is_unexplained(self, few: list[int]) -> bool:
        """Whether the context as a whole matters, and the best two sources hardly account for it."""
        if len(few) < 2:
            return False
        whole = self._ablations.by_token([self._without(*self._sources)])[0]
        return bool(whole.max() >= _MATTERS_JOINTLY and self._ablations.loss(self._pair(*few[:2])) < whole.sum() / 4)

    def _likeliest_group(self, few: list[int]) -> list[int]:
        """`few`, or the sources that do most when each is the only one: copies of a fact show there, however many."""
        alone = [self._without(*(other for other in self._sources if other != kept)) for kept in self._sources]
        sufficient = np.argsort(self._ablations.by_token(alone).sum(1), kind="stable")[:FEW].tolist()
        losses = self._ablations.by_token([self._without(*few), self._without(*sufficient)]).sum(1)
        return few if losses[0] > losses[1] else sufficient
