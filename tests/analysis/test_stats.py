"""Seeded simulations: 30 passages of 4 questions, which share most of their noise, over 8 layers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hookscope.analysis import significance, stats
from hookscope.analysis.auroc import auroc, probe_evidence

CLUSTERS, LAYERS, TRIALS = np.repeat(np.arange(30), 4), 8, 400


def noise(rng, *shape):
    return rng.normal(size=(30, *shape))[CLUSTERS] + 0.3 * rng.normal(size=(120, *shape))


def odd_one_out(rng, planted, clusters=CLUSTERS):
    context, first, second = (noise(rng, LAYERS, 6) for _ in range(3))
    context[:, 5] += planted
    sides = ((context, first), (context, second), (first, second))
    return significance.odd_one_out(*(np.linalg.norm(a - b, axis=-1) for a, b in sides), clusters)


def paired(rng, planted, clusters=CLUSTERS):
    return significance.paired(noise(rng, LAYERS) + planted * (np.arange(LAYERS) == 5), clusters)


def association(rng, planted, clusters=CLUSTERS):
    values, right = noise(rng, LAYERS), noise(rng) > 0.5
    values[:, 5] += 2 * planted * right
    return significance.association(values, right, clusters)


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
        assert all(evidence.p[5] == evidence.p.min() and 5 in evidence.significant for evidence in found)

    def test_a_band_leaves_zero_just_where_the_test_finds_an_effect(self, test):
        rng = np.random.default_rng(0)
        found = [test(rng, 0.6) for _ in range(60)]
        assert 0 < sum(len(one.significant) > 0 for one in found) < 60
        for one in found:
            assert np.flatnonzero(one.estimate.low * one.estimate.high > 0).tolist() == one.significant.tolist()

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
    assert significance.association(values, right, CLUSTERS).estimate.mean[0] == pytest.approx(
        spearmanr(values[:, 0], right)[0]
    )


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


def test_the_auroc_is_that_of_the_pairs_within_each_stratum():
    rng = np.random.default_rng(0)
    labels = rng.random((120, 2)) < 0.4
    scores, strata = (labels + rng.normal(size=(120, 2))).round(1), [np.arange(50), np.arange(50, 120)]
    for column, found in enumerate(auroc(scores, labels, strata, CLUSTERS)[0]):
        own = [(labels[rows, column], scores[rows, column]) for rows in strata]
        pairs = [truth.sum() * (~truth).sum() for truth, _ in own]
        assert found == pytest.approx(np.average([roc_auc_score(*one) for one in own], weights=pairs))


def test_the_aurocs_error_is_its_spread_over_data_sets():
    rng = np.random.default_rng(0)
    labels = noise(rng, TRIALS) > 0
    values, errors = auroc(labels + noise(rng, TRIALS), labels, [np.arange(120)], CLUSTERS)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.12)


def test_a_probe_learns_nothing_from_knowing_a_group_again():
    """Each group has one label and almost one state."""
    rng = np.random.default_rng(0)
    states, labels = noise(rng, 40), (rng.random(30) < 0.5)[CLUSTERS].astype(float)
    held_out, mixed = (probe_evidence([states], labels, groups, 0 * CLUSTERS) for groups in (CLUSTERS, np.arange(120)))
    assert not len(held_out.significant) and mixed.estimate.mean[0] > 0.45


@pytest.mark.parametrize("test", ["log_probability", "accuracy", pytest.param("correlation", marks=pytest.mark.slow)])
def test_an_effect_of_the_size_that_could_be_missed_is_found_four_times_in_five(test):
    """benchmarks/power.py has the other tests, and more trials."""
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "power.py"))
    found = simulation["simulate"](simulation[test], 160, 60)
    assert 0.65 < found["found at that size"] < 0.95 and 0.65 < found["found with those"] < 0.95


def test_a_layer_that_does_not_vary_is_no_surer_than_a_guess():
    rng = np.random.default_rng(0)
    found = probe_evidence([np.ones((120, 4)), noise(rng, 4)], 1.0 * (noise(rng) > 0), CLUSTERS, 0 * CLUSTERS)
    assert found.estimate.mean[0] == 0 and found.power[0].missed > 0.15


def test_with_five_wrong_replies_any_correlation_could_be_missed():
    values, right = np.random.default_rng(0).normal(size=(60, 12)), np.arange(60) >= 5
    assert significance.association(values, right, np.arange(60)).power[0].missed > 1
