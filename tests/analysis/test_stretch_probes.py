"""Probes on rows with several vectors, and by the difference of means."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.neighbors import NearestCentroid
from support import EXACT, HIDDEN, alone, changed, planted_rows, random_ids, said, states_of, tiny, worst

import hookscope
from hookscope import HookscopeError
from hookscope.analysis import stretches

ROWS = planted_rows(60)


@pytest.fixture(scope="module")
def acts(tokenizer):
    return hookscope.extract(tiny(), ROWS, tokenizer=tokenizer, tokens="all", layers=[0, 1])


@pytest.fixture(scope="module")
def probe(acts):
    return hookscope.probe(acts, "label")


def best_by_hand(probe, states):
    readings = states.double().numpy() @ probe.weight[0] + probe.bias[0]
    ordinary = probe.means[0] @ probe.weight[0] + probe.bias[0]
    readings = np.append(readings, [ordinary] * (8 - len(readings)))
    return max(readings[n : n + 12].mean() for n in range(max(1, len(readings) - 11)))


def test_it_finds_what_is_planted_in_longer_rows(probe, model, tokenizer):
    assert probe.scores.score.min() > 0.85 and probe.scores.shuffled.max() < 0.7 and probe.scores.low.notna().all()
    rows = planted_rows(20, length=400, seed=1)
    longer = hookscope.extract(model, rows, tokenizer=tokenizer, tokens="all", layers=[0, 1])
    assert probe.evaluate(longer).auroc == 1
    states = [states_of(model, tokenizer.encode(row["text"]))[1:, probe.layer] for row in rows]
    expected = np.array([best_by_hand(probe, one) for one in states])
    assert probe.logits(longer)[:, 1] == pytest.approx(expected, abs=1e-3)
    assert probe.predict(longer).tolist() == (expected > 0).astype(int).tolist()


@pytest.mark.parametrize("tokens", ["all", "last:5"])
def test_the_weights_minimise_the_stated_loss(model, tokenizer, tokens):
    acts = hookscope.extract(model, ROWS, tokenizer=tokenizer, tokens=tokens, layers=1)
    rows = [states[tokens == "all" :].double() for states in acts.layer(1).split(acts.offsets.diff().tolist())]
    mean = torch.stack([states.mean(0) for states in rows]).mean(0)
    spread = torch.stack([(states - mean).square().mean(0) for states in rows]).mean(0).sqrt()
    found = torch.from_numpy(hookscope.probe(acts, "label", layers=1).weight[0]) * spread
    ordinary = torch.stack([states.mean(0) for states in rows[::2]]).mean(0)
    rows = [torch.cat([states, ordinary.repeat(max(0, 8 - len(states)), 1)]) for states in rows]
    rolling = [((states - mean) / spread).unfold(0, min(12, len(states)), 1).mean(2) for states in rows]
    weight, bias = torch.zeros(HIDDEN).double().requires_grad_(), torch.zeros(1).double().requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        logits = torch.stack([(means @ weight).logsumexp(0) for means in rolling]) + bias
        total = torch.nn.functional.softplus(logits * torch.tensor([1, -1] * 30)).sum() + weight.square().sum() / 2
        total.backward()
        return total

    optimiser.step(loss)
    assert worst(found, weight.detach()) < 0.05


def test_only_rows_of_other_groups_are_fitted_on():
    """Labels that mean nothing can be learnt by heart, from a row's copies."""
    run = hookscope.extract(tiny(), [random_ids(4, n) for n in range(20)], tokens="all", layers=1)
    thrice, labels = hookscope.concat([run] * 3), np.tile(np.arange(20) % 2, 3)
    thrice.rows = [row | {"copy": n} for n, row in enumerate(thrice.rows)]
    scores = [hookscope.probe(thrice, labels, group).scores.score[0] for group in ("copy", "hookscope_row", None)]
    assert scores[0] > 0.8 and max(scores[1:]) < 0.7


def test_a_run_is_read_in_batches(acts, probe, monkeypatch, tmp_path):
    acts.save(tmp_path / "run")
    monkeypatch.setattr(stretches, "BATCH_BYTES", 64 << 10)
    read, sizes = stretches.read_vectors, []

    def counted(*arguments):
        sizes.append((vectors := read(*arguments)).nbytes)
        return vectors

    monkeypatch.setattr("hookscope.analysis.stretch_fitting.read_vectors", counted)
    found = hookscope.probe(hookscope.load(tmp_path / "run"), "label", layers=probe.layer)
    assert max(sizes) < 80 << 10 < acts.layer(1).nbytes / 4
    assert found.scores.score[0] > 0.9 and found.means == pytest.approx(probe.means, abs=1e-5)
    assert np.corrcoef(found.logits(acts)[:, 1], probe.logits(acts)[:, 1])[0, 1] > 0.98


@pytest.mark.parametrize("tokens", ["user", "all"])
def test_a_stretch_lies_in_one_message(probe, model, tokenizer, tokens):
    chat = [said("user", "abcdefgh 123456"), said("assistant", "ab"), said("user", "789012 abcdefghijk")]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    states, texts = states_of(model, ids)[:, probe.layer], [(4, 19), (29, 47)] + [(23, 25)] * (tokens == "all")
    run = hookscope.extract(model, [chat], tokenizer=tokenizer, tokens=tokens)
    expected = max(best_by_hand(probe, states[start:stop]) for start, stop in texts)
    assert probe.logits(run)[0, 1] == pytest.approx(expected, abs=1e-3)


def test_the_class_to_watch(acts, tmp_path):
    labels = ["digits" if row["label"] else "ab"[n // 2 % 2] for n, row in enumerate(ROWS)]
    with pytest.raises(HookscopeError, match=r"watch=.*'a', 'b', 'digits'"):
        hookscope.probe(acts, labels)
    hookscope.probe(acts, labels, watch="digits", layers=0).save(tmp_path / "probe")
    probe = hookscope.load_probe(tmp_path / "probe")
    assert probe.classes == ["not digits", "digits"] and probe.evaluate(acts, labels).auroc == 1
    first = hookscope.probe(acts, [1 - row["label"] for row in ROWS], watch=0, layers=0)
    assert first.classes == [1, 0] and first.weight == pytest.approx(probe.weight, abs=1e-3)
    with pytest.raises(HookscopeError, match="is a quantity"):
        hookscope.probe(acts, np.linspace(0, 1, 60))


def test_it_fits_whatever_mode_torch_is_in(acts, probe):
    with torch.inference_mode():
        assert hookscope.probe(acts, "label", layers=probe.layer).weight == pytest.approx(probe.weight)


def test_generate_reads_the_stretch_so_far(probe, model):
    model.generation_config.eos_token_id = None
    prompts = [random_ids(5), random_ids(9)]
    for prompt, reply in zip(prompts, hookscope.generate(model, prompts, 16, probes={"p": probe})):
        states = states_of(model, prompt + reply.ids)[len(prompt) - 1 : -1, probe.layer]
        expected = [expit(best_by_hand(probe, states[max(0, n - 11) : n + 1])) for n in range(16)]
        assert reply.readings["p"][:, 1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_by_means_the_nearest_mean_wins(model, classes):
    run = hookscope.extract(model, [random_ids(6, n) for n in range(30)], layers=[1, 2])
    labels = np.arange(30) % classes
    probe = hookscope.probe(run, labels, method="mean")
    states = run.layer(probe.layer).numpy()
    assert probe.predict(run).tolist() == NearestCentroid().fit(states, labels).predict(states).tolist()
    for layer, found in probe.directions(1).items():
        means = torch.stack([run.layer(layer)[labels == n].mean(0) for n in range(classes)])
        assert worst(found, means[1] - (means.sum(0) - means[1]) / (classes - 1)) < EXACT


def test_by_means_on_stretches_each_row_counts_once(acts):
    probe = hookscope.probe(acts, "label", method="mean", layers=0)
    means = torch.stack([states[1:].mean(0) for states in acts.layer(0).split(acts.offsets.diff().tolist())])
    expected = means[1::2].mean(0) - means[::2].mean(0)
    assert worst(probe.direction(), expected) < EXACT and probe.scores.score[0] > 0.9
    assert np.corrcoef(probe.weight[0], expected)[0, 1] == pytest.approx(1)


def test_contrast_pairs_steer_at_several_layers(model, tokenizer, tmp_path):
    pairs = {"yes": "{text} Y", "no": "{text} N"}
    run = hookscope.extract(model, ROWS[:6], tokenizer=tokenizer, prompt_template=pairs)
    hookscope.probe(run, "variant", "item", method="mean").save(tmp_path / "probe")
    vectors, prompt = hookscope.load_probe(tmp_path / "probe").directions("yes"), random_ids(7)
    assert list(vectors) == run.layers
    with hookscope.steer(model, layer=[1, -2], vector=vectors, scale=2):
        found = hookscope.extract(model, [prompt]).tensor()
    first, second = (2 * (run.layer(n)[::2] - run.layer(n)[1::2]).mean(0) for n in (1, -2))
    with (
        changed(model.model.layers[0], 0, None, lambda state: state + first),
        changed(model.model.layers[-2], 0, None, lambda state: state + second),
    ):
        assert worst(found, alone(model, [prompt])) < EXACT
    with pytest.raises(HookscopeError, match="no vector for layer 2, only for .1."):
        hookscope.steer(model, layer=[1, 2], vector={1: vectors[1]})
    with pytest.raises(HookscopeError, match="for the layers or for the rows"):
        hookscope.steer(model, layer=[1, 2], vector=torch.ones(2, HIDDEN))
