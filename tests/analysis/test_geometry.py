import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine, pdist
from scipy.stats import ortho_group, zscore

from hookscope.analysis import distances
from hookscope.analysis.projections import Projector

STATES = np.random.default_rng(0).normal(size=(20, 6)) * [9, 5, 3, 1, 1, 1] + 4


def test_standardised_distance():
    scaled = zscore(STATES)
    found = distances.distances(STATES[:10], STATES[10:], STATES)["standardised"]
    assert found == pytest.approx([cosine(a, b) for a, b in zip(scaled[:10], scaled[10:])])


def test_shared_direction_counts_pairs_across_clusters_only():
    def mean_cosine(rows):
        return np.mean([1 - cosine(STATES[a], STATES[b]) for a in rows for b in rows if a // 2 != b // 2])

    found = distances.shared_direction(STATES, np.arange(20) // 2)
    without_each = [mean_cosine([n for n in range(20) if n // 2 != cluster]) for cluster in range(10)]
    assert found.mean[0] == pytest.approx(mean_cosine(range(20)))
    assert found.high[0] - found.mean[0] == pytest.approx(1.96 * np.sqrt(9 * np.var(without_each)), rel=1e-3)


def test_projections_are_seeded_and_do_not_move_when_the_space_only_turns():
    project = Projector()
    first, turned = project(STATES), project(3 * STATES @ ortho_group.rvs(6, random_state=0))
    assert list(first) == ["PCA 2D", "PCA 3D", "UMAP 2D", "UMAP 3D"]
    assert all(np.array_equal(points, first[name]) for name, points in Projector()(STATES).items())
    assert turned["PCA 3D"] == pytest.approx(first["PCA 3D"])
    assert np.linalg.norm(turned["UMAP 2D"] - first["UMAP 2D"], axis=1).mean() < 0.5
    assert np.corrcoef(pdist(first["PCA 3D"]), pdist(STATES))[0, 1] > 0.99


def test_umap_leaves_the_number_of_threads_alone():
    before = torch.get_num_threads()
    Projector()(np.random.default_rng(0).normal(size=(12, 5)))
    assert torch.get_num_threads() == before == 1
