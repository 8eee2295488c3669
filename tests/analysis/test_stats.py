"""Seeded simulations: 30 passages of 4 questions, which share most of their noise, over 8 layers."""

import numpy as np
import pytest

from hookscope.analysis import stats

CLUSTERS, LAYERS, TRIALS = np.repeat(np.arange(30), 4), 8, 400


def noise(rng, *shape):
    return rng.normal(size=(30, *shape))[CLUSTERS] + 0.3 * rng.normal(size=(120, *shape))


def odd_one_out(rng, planted, clusters=CLUSTERS):
    context, first, second = (noise(rng, LAYERS, 6) for _ in range(3))
    context[:, 5] += planted
    sides = ((context, first), (context, second), (first, second))
    return stats.odd_one_out(*(np.linalg.norm(a - b, axis=-1) for a, b in sides), clusters)


def paired(rng, planted, clusters=CLUSTERS):
    return stats.paired(noise(rng, LAYERS) + planted * (np.arange(LAYERS) == 5), clusters)


def association(rng, planted, clusters=CLUSTERS):
    values, right = noise(rng, LAYERS), noise(rng) > 0.5
    values[:, 5] += 2 * planted * right
    return stats.association(values, right, clusters)


@pytest.mark.parametrize("test", [odd_one_out, paired, association])
class TestEachTest:
    def test_raises_about_five_percent_false_alarms(self, test):
        rng = np.random.default_rng(0)
        assert 0.02 < np.mean([len(test(rng, 0).significant) > 0 for _ in range(TRIALS)]) < 0.08

    def test_would_raise_many_without_its_clusters(self, test):
        rng = np.random.default_rng(0)
        assert np.mean([len(test(rng, 0, np.arange(120)).significant) > 0 for _ in range(50)]) > 0.25

    def test_finds_a_planted_effect_at_its_layer(self, test):
        rng = np.random.default_rng(0)
        found = [test(rng, 1.5) for _ in range(20)]
        assert all(evidence.best == 5 and 5 in evidence.significant for evidence in found)

    def test_gives_no_p_value_for_few_clusters(self, test):
        assert test(np.random.default_rng(0), 2, CLUSTERS // 4).p is None


def test_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    found = [stats.estimate(noise(rng, LAYERS), CLUSTERS) for _ in range(100)]
    assert 0.91 < np.mean([(estimate.low < 0) & (estimate.high > 0) for estimate in found]) < 0.98


def test_association_is_spearmans():
    from scipy.stats import spearmanr

    rng = np.random.default_rng(0)
    values, right = noise(rng, 1), noise(rng) > 0
    assert stats.association(values, right, CLUSTERS).effect[0] == pytest.approx(spearmanr(values[:, 0], right)[0])


@pytest.mark.parametrize("hits", [0, 1, 7, 12])
def test_a_proportion_of_independent_tasks_has_wilsons_interval(hits):
    from scipy.stats import binomtest

    found = stats.proportion(np.arange(12) < hits, np.arange(12))
    assert [found.low[0], found.high[0]] == pytest.approx(binomtest(hits, 12).proportion_ci(method="wilson"), abs=1e-6)


@pytest.mark.parametrize("chance", [0.01, 0.5, 0.97])
def test_proportions_and_their_changes_cover_the_truth_near_the_edges_too(chance):
    from scipy.stats import norm

    rng, covered = np.random.default_rng(0), []
    for _ in range(TRIALS):
        before, after = ((noise(rng) < norm.ppf(p, scale=1.09**0.5)).astype(float) for p in (0.01, chance))
        found = stats.proportion(after, CLUSTERS), stats.proportion_change(after - before, CLUSTERS)
        covered.append([one.low[0] <= truth <= one.high[0] for one, truth in zip(found, (chance, chance - 0.01))])
    assert (np.mean(covered, 0) > 0.91).all()
