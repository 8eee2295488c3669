import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import random_ids, read_csv

import hookscope
from hookscope.analysis.validation import CrossValidation


@pytest.mark.parametrize("classes", [2, 3])
def test_scores_match_a_plain_pipeline(classes):
    rng, groups = np.random.default_rng(0), np.arange(60) // 2
    labels = rng.integers(classes, size=60)
    states = (rng.normal(size=(60, 80)) + 0.3 * labels[:, None]) * rng.lognormal(size=80)
    pipeline = make_pipeline(
        StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-10 if classes == 2 else 1e-4)
    )
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    expected = balanced_accuracy_score(labels, cross_val_predict(pipeline, states, labels, groups=groups, cv=folds))
    assert CrossValidation(labels, groups, 0).scores(states)[0] == pytest.approx(expected)


def test_groups_keep_near_copies_from_leaking():
    rng, groups = np.random.default_rng(0), np.arange(300) // 5
    labels, states = rng.integers(2, size=60)[groups], rng.normal(size=(60, 100))[groups]
    assert CrossValidation(labels, np.arange(300), 0).scores(states)[0] > 0.95
    assert CrossValidation(labels, groups, 10).scores(states).mean() == pytest.approx(0.5, abs=0.06)


def test_the_command(cli, model, tmp_path):
    prompts = [[*random_ids(2, n), *[10 + n % 2] * 4, 5] for n in range(80)]
    records = [{"kind": ["=cat", "dog"][n % 2], "luck": n // 2 % 2, "pair": n // 4, "all": "x"} for n in range(80)]
    hookscope.extract(model, prompts, records=records, out=tmp_path)
    for label in ("kind", "luck", "kind"):
        cli("probe", tmp_path, "--label", label, "--group", "pair")
    rows = read_csv(tmp_path / "probe.csv")
    assert [(row["label"], int(row["layer"])) for row in rows] == [(x, n) for x in ("luck", "kind") for n in range(4)]
    assert [float(row["score"]) for row in rows[4:]] == pytest.approx([0.5, 1, 1, 1], abs=0.03)
    assert np.mean([float(row["shuffled"]) for row in rows]) == pytest.approx(0.5, abs=0.07)
    assert (tmp_path / "probe.png").read_bytes().startswith(b"\x89PNG")
    assert "only one class" in cli("probe", tmp_path, "--label", "all", fails=True)
