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
    clusters = np.arange(20) // 3
    pairs = [1 - cosine(STATES[a], STATES[b]) for a in range(20) for b in range(20) if clusters[a] != clusters[b]]
    assert distances.shared_direction(STATES, clusters) == pytest.approx(np.mean(pairs))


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
