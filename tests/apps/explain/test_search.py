"""The search, on made-up models whose reasons are known."""

import numpy as np
import pytest

from hookscope.apps.explain import citations, search
from hookscope.apps.explain.deletions import Deletions
from hookscope.apps.explain.screen import Screen
from hookscope.engine.gradient_estimate import GradientEstimate

COUNT = 30
NOISE = np.random.default_rng(0).normal(0, 0.1, COUNT)
METHODS = [search.AUTO, search.DELETE, search.KNOCK_OUT, search.COARSE_TO_FINE]


class Planted(Deletions):
    """The answer loses 10 nats once all of `holders` are gone. Hiding `decoy` looks worse than deleting it is."""

    def __init__(self, holders, decoy=None):
        self.holders, self.decoy, self.asked = set(holders), decoy, set()

    def compute(self, ablations):
        self.asked.update(ablations)

    def by_token(self, ablations):
        self.compute(ablations)
        return np.array([[self._loss(one)] for one in ablations])

    def _loss(self, ablation):
        gone = ablation.deleted | ablation.hidden
        lost = bool(self.holders) and self.holders <= gone
        return 10 * lost + 30 * (self.decoy in ablation.hidden) + NOISE[list(gone)].sum()


def used(found):
    token = np.arange(1)
    return bool(citations.singly(found.per_token, token) or citations.jointly(found.per_token, token, found.groups))


def run(planted, method):
    return search.Search(planted, COUNT, [np.arange(1)], method, can_hide=method != search.COARSE_TO_FINE).run()


@pytest.mark.parametrize("method", METHODS)
class TestEachMethod:
    def test_finds_the_one_source(self, method):
        found = run(Planted([17]), method)
        assert (found.ranking[0], used(found), found.together) == (17, True, [])

    def test_says_when_no_source_matters(self, method):
        assert not used(run(Planted([]), method))

    @pytest.mark.parametrize("holders", [[4, 21], [4, 5], [2, 11, 25]])
    def test_finds_sources_that_hide_each_other(self, method, holders):
        found = run(Planted(holders), method)
        assert used(found) and found.together == holders == sorted(found.ranking[: len(holders)])
        assert found.together_score == pytest.approx(10, abs=0.5)


def test_a_false_estimate_does_not_survive():
    found = run(Planted([17], decoy=3), search.AUTO)
    assert found.ranking[0] == 17 and found.measured[[3, 17]].all()


@pytest.mark.parametrize(("method", "most"), [(search.AUTO, 2), (search.COARSE_TO_FINE, 16)])
def test_few_deletions_are_made(method, most):
    run(planted := Planted([17]), method)
    assert len({one.deleted for one in planted.asked if one.deleted}) <= most


class Sentences(Deletions):
    """Each token is a sentence, which loses 10 nats once all of its holders are gone. Its log-odds are very low."""

    def __init__(self, *holders, sign=1):
        self.holders, self.sign, self.deleted, self.screens = holders, sign, set(), 0

    def compute(self, ablations):
        self.deleted.update(one.deleted for one in ablations)

    def by_token(self, ablations):
        self.compute(ablations)
        return np.array([[self._loss(own, one.deleted) for own in self.holders] for one in ablations])

    def screen(self, gates):
        """A copy shows only faintly while another is in sight."""
        self.screens += 1
        odds, drops = np.empty(gates.shape[:2]), np.empty((len(gates), COUNT, len(self.holders)))
        for variant, token in np.ndindex(odds.shape):
            own, hidden = self.holders[token], set(np.flatnonzero(gates[variant, token] == -np.inf).tolist())
            odds[variant, token] = -50 - (before := self._loss(own, hidden))
            for source in range(COUNT):
                drop = self._loss(own, hidden | {source}) - before + 0.5 * (source in own - hidden)
                drops[variant, source, token] = self.sign * drop
        return GradientEstimate(odds, drops)

    def _loss(self, holders, gone):
        return 10 * (bool(holders) and holders <= gone) + NOISE[list(gone)].sum()

    def cited(self, method=search.AUTO):
        sentences = [np.array([n]) for n in range(len(self.holders))]
        self.found = found = search.Search(
            self, COUNT, sentences, method, screen=Screen(self.screen, sum(map(len, sentences)), COUNT)
        ).run()
        groups = [citations.jointly(found.per_token, tokens, found.groups) for tokens in sentences]
        return [
            group.sources if group else citations.singly(found.per_token, own) for group, own in zip(groups, sentences)
        ]


def test_the_screen_finds_each_sentences_source_or_its_copies():
    planted = Sentences({17}, set(), {4, 21}, {2, 11, 25})
    assert planted.cited() == [[17], [], [4, 21], [2, 11, 25]]
    assert planted.screens <= 5 and planted.found.measured[[17, 4, 21, 2, 11, 25]].all()


def test_the_screen_deletes_once_for_a_clear_source_and_never_for_an_estimate():
    for method, deleted in (search.AUTO, {frozenset([17])}), (search.ESTIMATE, set()):
        planted = Sentences({17})
        assert planted.cited(method) == [[17]] and planted.deleted == deleted


def test_a_large_estimate_with_the_wrong_sign_is_measured():
    assert Sentences({17}, sign=-1).cited() == [[17]]


def test_the_screen_gives_nats_and_sees_a_source_that_is_read_more_than_enough():
    def estimate(gates):  # the token has the probability 0.9, and the source shows only with its gate partly shut
        drops = np.where(gates < 0, 2 * np.log(9), 0).transpose(0, 2, 1)
        return GradientEstimate(np.full(gates.shape[:2], np.log(9)), drops)

    (screen := Screen(estimate, 1, 1)).run()
    assert screen.losses.item() == pytest.approx(np.log(0.9 / 0.5))
