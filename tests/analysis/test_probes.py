"""A fitted probe at work, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import random_ids, read_csv, tiny

import hookscope
from hookscope import HookscopeError
from hookscope.analysis import linear_models


def run_of(count, seed, spelt=int, **options):
    """The label is a token in the middle of the prompt, among others that make it hard to read."""
    prompts = [[*random_ids(2, seed + n), 10 + n % 6, *random_ids(1, seed + n), 5] for n in range(count)]
    records = [{"two": spelt(n % 2), "three": n % 3, "size": n % 6 / 2} for n in range(count)]
    return hookscope.extract(tiny(), prompts, records=records, **{"layers": [1, 2]} | options)


@pytest.fixture(scope="module")
def runs():
    return run_of(90, 0), run_of(47, 1000)


def by_scikit_learn(runs, layer, label):
    train, test = (acts.layer(layer).double().numpy() for acts in runs)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=300))
    return pipeline.fit(train, runs[0].frame()[label]).predict_proba(test)


@pytest.mark.parametrize("label", ["two", "three"])
def test_probabilities_and_evaluation(runs, label):
    probe, test = hookscope.probe(runs[0], label), runs[1]
    expected, truth = by_scikit_learn(runs, probe.layer, label), test.frame()[label]
    assert probe.probabilities(test) == pytest.approx(expected, abs=1e-4)
    states = test.layer(probe.layer).requires_grad_()
    assert probe.probabilities(states[:6].view(2, 3, -1)) == pytest.approx(expected[:6].reshape(2, 3, -1), abs=1e-4)
    assert probe.probabilities(states[0].bfloat16()).shape == expected[0].shape
    assert probe.predict(states).tolist() == expected.argmax(1).tolist()
    auroc = roc_auc_score(truth, expected[:, 1] if label == "two" else expected, multi_class="ovr")
    wanted = {"balanced_accuracy": balanced_accuracy_score(truth, expected.argmax(1)), "auroc": auroc, "n": 47}
    assert probe.evaluate(test, label).to_dict() == pytest.approx(wanted) and 0.5 < auroc < 1


@pytest.mark.parametrize("spelt", [str, float, bool, lambda n: f" {n}.0", lambda n: str(bool(n)).upper()])
def test_a_labels_spelling_does_not_matter(runs, spelt):
    probe, test = hookscope.probe(runs[0], "two"), runs[1]
    expected = probe.evaluate(test)
    assert probe.evaluate(test, [spelt(n % 2) for n in range(47)]).equals(expected)
    assert hookscope.probe(runs[0], [spelt(n % 2) for n in range(90)]).evaluate(test, "two").equals(expected)
    assert probe.direction(spelt(0)).equal(probe.direction(0))


def test_labels_that_are_missing_unknown_or_all_alike(runs):
    probe, test = hookscope.probe(runs[0], "two"), runs[1]
    found = probe.evaluate(test, [1] * 10 + [None] * 37)
    assert (found.n, found.balanced_accuracy) == (10, probe.predict(test)[:10].mean()) and np.isnan(found.auroc)
    with pytest.raises(HookscopeError, match="2 is not one of this probe's classes, which are 0, 1"):
        probe.evaluate(test, "three")
    with pytest.raises(HookscopeError, match=r"vectors of 32 numbers, and these states are \[3, 31\]"):
        probe.probabilities(torch.zeros(3, 31))


def test_a_probe_for_numbers(runs):
    probe, test = hookscope.probe(runs[0], "size"), runs[1]
    assert probe.evaluate(test).to_dict() == {"r2": r2_score(test.frame()["size"], probe.predict(test)), "n": 47}
    with pytest.raises(HookscopeError, match="gives numbers"):
        probe.probabilities(test)


def test_a_probe_remembers_its_tokens(runs, tmp_path):
    hookscope.probe(run_of(20, 0, tokens="mean"), "two").save(tmp_path / "probe")
    probe = hookscope.load_probe(tmp_path / "probe")
    for use in probe.predict, probe.probabilities, probe.evaluate:
        with pytest.raises(HookscopeError, match="fitted on tokens='mean' and would read tokens='last'"):
            use(runs[1])


def test_the_command_saves_the_probe_and_tests_each_layer(cli, runs, tmp_path):
    runs[0].save(run := tmp_path / "run")
    for name in ("a", "b", "a"):
        run_of(47, 1000, str).save(tmp_path / name, overwrite=True)
        printed = cli("probe", run, "--label", "two", "--test", tmp_path / name)
    rows, truth = read_csv(run / "probe-test.csv"), runs[1].frame().two
    assert [(row["test"][-1], row["layer"], row["test_n"]) for row in rows] == [
        (x, n, "47") for x in "ba" for n in "12"
    ]
    for row in rows:
        expected = by_scikit_learn(runs, int(row["layer"]), "two")
        assert float(row["test_score"]) == pytest.approx(balanced_accuracy_score(truth, expected.argmax(1)))
        assert f"{roc_auc_score(truth, expected[:, 1]):.2f}" in printed
    probe = hookscope.load_probe(run / "probe-two-resid.safetensors")
    assert probe.probabilities(runs[1]) == pytest.approx(by_scikit_learn(runs, probe.layer, "two"), abs=1e-4)
    cli("probe", run, "--label", "two", "--layers", 3 - probe.layer)
    assert hookscope.load_probe(run / "probe-two-resid.safetensors").layer == 3 - probe.layer
    run_of(4, 0, layers=[2]).save(tmp_path / "c")
    assert "test run does not fit. Layer 1" in cli("probe", run, "--label", "two", "--test", tmp_path / "c", fails=True)
    (run / "probe.csv").write_text((run / "probe.csv").read_text().replace(",", ";"))
    assert "Move it away" in cli("probe", run, "--label", "two", "--layers", 1, fails=True)


@pytest.mark.parametrize("columns", [(), (3,)])
def test_a_tall_ridge_regression_is_scikit_learns(monkeypatch, columns):
    monkeypatch.setattr(linear_models, "LARGE", 1000)
    rng = np.random.default_rng(0)
    states = rng.normal(3, 1, (200, 30)).astype(np.float32)
    targets = states @ (rng.normal(size=(30, *columns)) * ([0.01, 0.3, 9] if columns else 0.1))
    targets += rng.normal(size=targets.shape)
    expected = RidgeCV(np.logspace(-2, 5, 8), alpha_per_target=True).fit(states.astype(float), targets)
    assert not columns or len(set(expected.alpha_)) == 3
    assert linear_models.linear_model(True).fit(states, targets).predict(states) == pytest.approx(
        expected.predict(states)
    )
