"""Find the sources that an answer rests on, with as few deletions as will do."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hookscope.apps.explain.citations import FEW, MATTERS, Group, jointly, singly
from hookscope.apps.explain.deletions import Deletions, SourceDeletion, deleting, hiding
from hookscope.apps.explain.screen import Screen

AUTO, DELETE, ESTIMATE, KNOCK_OUT, COARSE_TO_FINE = "auto", "delete", "estimate", "knock-out", "coarse to fine"
_MATTERS_JOINTLY = 3.0  # nats from one token of the answer: what a group must take to matter only together
_SIZEABLE = 0.5  # of the best score: an estimate above that is worth a deletion
_PARTNERS, _DELETED_PARTNERS = 16, 4  # sources that are tried beside the best: by knock-out, and where there is none
_WORTH_A_DOUBT = 1.0  # nats
_ALL_AT_ONCE = 8  # up to this many sources, a search in groups saves nothing


@dataclass
class Found:
    per_token: np.ndarray  # [sources, tokens]
    measured: np.ndarray
    ranking: list[int]
    together: list[int]  # sources that matter only together to the whole answer, if there are such
    together_score: float | None
    groups: list[Group]  # those, and any that do so to one sentence


class Search:
    """First a score for each source by itself; then a look at what the best few do together.

    Each score starts as an estimate, from the `screen` if there is one, and the leading ones are then measured.
    `sentences` has the numbers of each sentence's tokens in the answer.
    """

    def __init__(
        self,
        deletions: Deletions,
        count: int,
        sentences: Sequence[np.ndarray],
        method: str,
        can_hide: bool = True,
        screen: Screen | None = None,
    ) -> None:
        self._deletions, self._sources, self.method, self._can_hide = deletions, range(count), method, can_hide
        self._sentences, self._all = sentences, np.concatenate(sentences)
        self._screen = screen
        self._deletes = method not in (KNOCK_OUT, ESTIMATE)
        self._without: Callable[..., SourceDeletion] = deleting if self._deletes else hiding
        self._per_token: np.ndarray = np.zeros((count, 0))
        self._measured = np.zeros(count, bool)
        self._groups: list[Group] = []

    def run(self) -> Found:
        self._score_each()
        few, together = self._look_at_groups()
        self._measure_until_best_is_known()
        best, loss = self._by_score()[0], self._deletions.loss(self._without(*together)) if together else None
        if loss is not None:
            leads = self._scores[best] > loss
            few = [*([best] if leads else []), *sorted(together, key=lambda source: -self._scores[source]), *few]
        ranking = list(dict.fromkeys([*([] if together else [best]), *few, *self._by_score()]))
        return Found(self._per_token, self._measured, ranking, sorted(together), loss, self._groups)

    def _score_each(self) -> None:
        if self._screen:
            self._deletions.compute([])  # which fills the cache that the screen reads
            self._screen.run()
            self._per_token = self._screen.losses.copy()
            for rivals in self._rivals(), []:
                self._measure([*rivals, *self._doubtful(self._screen)])
                self._measure_until_best_is_known()
            return
        if self.method == COARSE_TO_FINE:
            self._delete_in_groups()
            return
        single = deleting if self.method == DELETE else hiding
        self._deletions.compute([*map(single, self._sources), self._without(*self._sources)])
        self._per_token = self._deletions.by_token(list(map(single, self._sources)))
        self._measured[:] = self.method == DELETE
        if self.method == AUTO:  # the best estimate mostly holds, so its pairs go into the same run as its deletion
            self._deletions.compute([*map(deleting, self._rivals()), *self._pairs(self._by_score()[0]).values()])
            self._measure(self._rivals())
            self._measure_until_best_is_known()

    def _look_at_groups(self) -> tuple[list[int], list[int]]:
        """The best few, and those of the sources that matter only together."""
        if self._screen:
            return ([], []) if self.method == ESTIMATE else self._groups_by_screen(self._screen)
        few = self._best_few()
        hints = len(few) > 1 and self._exceeds_parts(self._deletions.by_token([self._pair(*few[:2])])[0], few[:2])
        together = self._matter_only_together(few[:2]) if hints else []
        if not together and self._much_is_unexplained(few):
            together = self._matter_only_together(self._likeliest_group(few))
        return few, together

    @property
    def _scores(self) -> np.ndarray:
        return self._per_token.sum(1)

    def _by_score(self, tokens: np.ndarray | None = None) -> list[int]:
        scores = self._scores if tokens is None else self._per_token[:, tokens].sum(1)
        return np.argsort(-scores, kind="stable").tolist()

    def _measure(self, sources: Iterable[int]) -> None:
        sources = list(dict.fromkeys(sources))
        if sources and self._deletes:
            self._per_token[sources] = self._deletions.by_token(list(map(deleting, sources)))
            self._measured[sources] = True

    def _rivals(self) -> list[int]:
        """Each sentence's best source and the whole answer's; for an only sentence, also those that come near it."""
        rivals = [self._by_score(tokens)[0] for tokens in (self._all, *self._sentences)]
        if len(self._sentences) == 1:
            least = _SIZEABLE * abs(self._scores[rivals[0]])
            rivals += [source for source in self._by_score()[1:FEW] if self._scores[source] > least]
        return [source for source in rivals if not self._measured[source]]

    def _measure_until_best_is_known(self) -> None:
        """For the answer, each sentence and its first citation. Each round takes twice as many leading estimates."""
        count = 1
        while self._deletes:
            orders = [self._by_score(tokens) for tokens in (self._all, *self._sentences)]
            orders += [singly(self._per_token, tokens) for tokens in self._sentences]
            leading = [itertools.takewhile(lambda source: not self._measured[source], order) for order in orders]
            if not (sources := [source for own in leading for source in itertools.islice(own, count)]):
                return
            self._measure(sources)
            count *= 2

    def _doubtful(self, screen: Screen) -> Iterator[int]:
        """A gradient may have the sign of a large effect wrong. So a source is in doubt if its size passes the best."""
        for tokens in self._all, *self._sentences:
            sizes = np.where(self._measured, 0, np.abs(screen.losses[:, tokens]).sum(1))
            if sizes.max() > max(self._per_token[:, tokens].sum(1).max(), _WORTH_A_DOUBT):
                yield int(sizes.argmax())

    def _groups_by_screen(self, screen: Screen) -> tuple[list[int], list[int]]:
        """A further screen, with the best sources hidden, shows those that they mask.

        Where the sentences rest on a few different sources already, the whole answer needs no such screen.
        """
        few, together = list[int](), list[int]()
        if len({cited[0] for tokens in self._sentences if (cited := singly(self._per_token, tokens))}) < FEW:
            ((few, joint),) = screen.chains([self._all], self._by_score()[:1])
            together = self._group_among(few, joint, self._all)

        # Where a sentence lost little without the source that it seemed to rest on, another may have stood in.
        weak = [
            tokens
            for tokens in self._sentences
            if self._per_token[:, tokens].sum(1).max() < 2 * MATTERS
            and not jointly(self._per_token, tokens, self._groups)
        ]
        firsts = [int(screen.losses[:, tokens].sum(1).argmax()) for tokens in weak]
        for tokens, (chain, joint) in zip(weak, screen.chains(weak, firsts)):
            self._group_among(chain, joint, tokens)
        return few, together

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

    def _delete_in_groups(self) -> None:
        """A source that is never deleted alone gets an equal share of what its group takes."""
        count = len(self._sources)
        size = 1 if count <= _ALL_AT_ONCE else round(math.sqrt(count))
        groups = [list(self._sources[start : start + size]) for start in range(0, count, size)]
        self._deletions.compute([*(deleting(*group) for group in groups), deleting(*self._sources)])
        losses = self._deletions.by_token([deleting(*group) for group in groups])
        sizes = np.array(list(map(len, groups)))
        self._per_token, self._measured = np.repeat(losses / sizes[:, None], sizes, 0), np.repeat(sizes == 1, sizes)
        totals = losses.sum(1)
        best, *others = np.argsort(-totals, kind="stable")[:FEW]
        opened = [best, *(n for n in others if totals[n] > _SIZEABLE * abs(totals[best]))]
        opened += [losses[:, tokens].sum(1).argmax() for tokens in self._sentences]
        self._measure(itertools.chain.from_iterable(groups[n] for n in opened))
        self._measure_until_best_is_known()

    def _pair(self, best: int, other: int) -> SourceDeletion:
        """Both are gone, in the cheapest way that the method allows."""
        if self.method == KNOCK_OUT or not self._can_hide:
            return self._without(best, other)
        return SourceDeletion(deleted=frozenset([best]), hidden=frozenset([other]))

    def _pairs(self, best: int) -> dict[int, SourceDeletion]:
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
        self._deletions.compute(pairs.values())
        return [best, *sorted(pairs, key=lambda other: -self._deletions.loss(pairs[other]))[: FEW - 1]]

    def _exceeds_parts(self, joint: np.ndarray, group: list[int], tokens: np.ndarray | None = None) -> bool:
        tokens = self._all if tokens is None else tokens
        parts = self._per_token[group][:, tokens].sum(1).clip(0).sum()
        return bool(joint[tokens].max() >= _MATTERS_JOINTLY and joint[tokens].sum() >= 2 * parts)

    def _matter_only_together(self, candidates: list[int]) -> list[int]:
        """The fewest first candidates that take far more together than one at a time."""
        groups = [candidates[:size] for size in range(2, len(candidates) + 1)]
        self._deletions.compute([*(self._without(*group) for group in groups), *map(self._without, candidates)])
        self._measure(candidates)
        losses = self._deletions.by_token([self._without(*group) for group in groups])
        totals = losses.sum(1)
        for group, loss, total in zip(groups, losses, totals):
            if total >= _SIZEABLE * totals.max() and self._exceeds_parts(loss, group):
                return self._keep(group, loss)
        return []

    def _keep(self, group: list[int], loss: np.ndarray) -> list[int]:
        self._groups.append(Group(sorted(group), loss))
        return group

    def _much_is_unexplained(self, few: list[int]) -> bool:
        """Whether the context as a whole matters, and the best two sources hardly account for it."""
        if len(few) < 2:
            return False
        whole = self._deletions.by_token([self._without(*self._sources)])[0]
        return bool(whole.max() >= _MATTERS_JOINTLY and self._deletions.loss(self._pair(*few[:2])) < whole.sum() / 4)

    def _likeliest_group(self, few: list[int]) -> list[int]:
        """`few`, or the sources that do most when each is the only one: copies of a fact show there, however many."""
        alone = [self._without(*(other for other in self._sources if other != kept)) for kept in self._sources]
        sufficient = np.argsort(self._deletions.by_token(alone).sum(1), kind="stable")[:FEW].tolist()
        losses = self._deletions.by_token([self._without(*few), self._without(*sufficient)]).sum(1)
        return few if losses[0] > losses[1] else sufficient
