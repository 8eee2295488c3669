"""Analysis from Python, against plain NumPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy.spatial.distance import cosine
from support import EXACT, random_ids, read_csv, tiny

import hookscope
from hookscope import HookscopeError
from hookscope.store.shards import Shard


def rows(count, seed=0):
    """A prompt has as many of the token 10 as its column `tens` says."""
    tens = [n % 6 for n in range(count)]
    prompts = [[*random_ids(1, seed + n), *[10] * k, *[11] * (5 - k), 5] for n, k in enumerate(tens)]
    columns = [{"pair": n // 2, "side": "ab"[n % 2], "tens": k, "many": k > 2} for n, k in enumerate(tens)]
    return {"prompts": prompts, "records": columns}


@pytest.fixture(scope="module")
def acts(tmp_path_factory):
    return hookscope.extract(tiny(), **rows(72), out=tmp_path_factory.mktemp("run"), shard_rows=20)


def test_select_and_frame(acts, tmp_path):
    whole, table = acts.tensor(), acts.frame()
    assert isinstance(table, pd.DataFrame) and table.tens.tolist()[:7] == [0, 1, 2, 3, 4, 5, 0]
    assert acts.select(side="b").tensor().equal(whole[1::2])
    assert acts.select(table.tens == 3).tensor().equal(whole[3::6])
    assert acts.select([50, 3, 51]).select([2, 1]).layer(2).equal(whole[[51, 3], 2])
    acts.select(tens=[0, 1], side="a").save(tmp_path)
    assert hookscope.load(tmp_path).tensor().equal(whole[::6])
    with pytest.raises(HookscopeError, match="The column has 'a', 'b'"):
        acts.select(side="c")


def test_select_keeps_all_of_a_rows_tokens(model):
    acts = hookscope.extract(model, [[5, 6], [7], [8, 9, 10]], tokens="all")
    chosen = acts.select([2, 0])
    assert chosen.offsets.tolist() == [0, 3, 5] and chosen.tensor().equal(acts.tensor()[[3, 4, 5, 0, 1]])


def test_drift_pairs_by_a_column_and_reads_a_layer_at_a_time(acts, monkeypatch):
    states, real, names = acts.numpy().astype(float), Shard.read, []
    monkeypatch.setattr(Shard, "read", lambda shard, name: names.append(name) or real(shard, name))
    first, backwards = acts.select(side="a"), acts.select(side="b").select(slice(None, None, -1))
    assert not names
    table = hookscope.drift(first, backwards, on="pair")
    assert names == sorted(names)
    expected = [np.mean([cosine(a[k], b[k]) for a, b in zip(states[::2], states[1::2])]) for k in range(4)]
    assert list(table.columns) == ["layer", "mean", "low", "high", "n"]
    assert table["mean"].tolist() == pytest.approx(expected, abs=1e-9)
    assert (table.low[1:] < table["mean"][1:]).all() and set(table.n) == {36}
    assert isinstance(table.plot(), Figure)
    assert hookscope.drift(first, backwards, group="tens").low.isna().all()  # three groups are too few
    with pytest.raises(HookscopeError, match="Name a column with on="):
        hookscope.drift(first, acts)


def test_project(acts):
    states = acts.layer(2).double().numpy()
    left, sizes, _ = np.linalg.svd(states - states.mean(0), full_matrices=False)
    assert np.abs(hookscope.project(acts, 2, dims=3)) == pytest.approx(np.abs(left * sizes)[:, :3], abs=1e-4)
    assert hookscope.project(acts, 2, "umap").shape == (72, 2)


def test_a_probe_predicts_on_another_run_and_survives_saving(acts, tmp_path):
    probe = hookscope.probe(acts, "many", group="pair")
    best = probe.scores.set_index("layer").loc[probe.layer]
    assert best.low <= best.score <= best.high and best.score > 0.8 > best.shuffled
    assert probe.scores.score[0] == 0.5 and isinstance(probe.plot(), Figure)
    probe.save(tmp_path / "p.safetensors")
    loaded, other = hookscope.load_probe(tmp_path / "p.safetensors"), hookscope.extract(tiny(), **rows(30, seed=100))
    assert repr(loaded) == repr(probe)
    assert (loaded.predict(other) == other.frame().many).mean() > 0.8
    with pytest.raises(HookscopeError, match="another model"):
        loaded.predict(hookscope.extract(tiny(seed=1), **rows(4)))


def test_a_probes_direction_steers(acts, model):
    probe, few = hookscope.probe(acts, "many"), acts.select(many=False)
    means = [part.layer(probe.layer).mean(0) for part in (few, acts.select(many=True))]
    assert torch.allclose(probe.direction(), means[1] - means[0], atol=1e-5)
    with hookscope.steer(model, layer=probe.layer, vector=probe.direction(), scale=3):
        steered = hookscope.extract(model, rows(3)["prompts"])
    assert probe.predict(steered).all()


def test_a_probe_for_numbers(acts):
    truth = acts.layer(2).double().numpy() @ np.arange(32)
    probe = hookscope.probe(acts, truth)
    assert probe.layer == 2 and probe.scores.score[2] > 0.98
    assert probe.predict(acts) == pytest.approx(truth, abs=0.05 * truth.std())


def test_the_command_keeps_each_grouping(cli, model, tmp_path):
    hookscope.extract(model, **rows(24), out=tmp_path, layers=[2])
    for words in ([], ["--group", "pair"], []):
        cli("probe", tmp_path, "--label", "many", *words)
    assert [row["group"] for row in read_csv(tmp_path / "probe.csv")] == ["pair", ""]


def test_the_lens_uses_the_models_norm_and_cap():
    model, prompts, answers = tiny("gemma2", final_logit_softcapping=1.0), [[5, 6, 7], [8, 9]], [20, 21]
    acts = hookscope.extract(model, prompts)
    lens = hookscope.logit_lens(model, acts, answers)
    with torch.no_grad():
        logprobs = model.lm_head(model.model.norm(acts.tensor())).tanh().log_softmax(-1)
    own = logprobs[[0, 1], :, answers]
    assert lens.logprob == pytest.approx(own.numpy(), abs=EXACT)
    assert lens.rank.tolist() == (1 + (logprobs > own[..., None]).sum(-1)).tolist()
    assert len(lens.frame()) == 8 and isinstance(lens.plot(), Figure) and "2 rows" in repr(lens)
    with pytest.raises(HookscopeError, match="another model"):
        hookscope.logit_lens(tiny(hidden_size=48), acts)
