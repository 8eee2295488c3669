"""The search, on made-up models whose reasons are known."""

import numpy as np
import pytest

from hookscope.explain import citations, search
from hookscope.explain.ablations import Ablations

COUNT = 30
NOISE = np.random.default_rng(0).normal(0, 0.1, COUNT)
METHODS = [search.AUTO, search.DELETE, search.KNOCK_OUT, search.COARSE_TO_FINE]


class Planted(Ablations):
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
