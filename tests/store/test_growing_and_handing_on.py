"""A run takes an input that has grown, and is handed on as a selection or a data set."""

import numpy as np
import pytest
import torch
from support import EXACT, alone, random_ids, states_of, worst

import hookscope
from hookscope import HookscopeError
from hookscope.engine.engine import Engine
from hookscope.store import parts

PROMPTS = [random_ids(3 + n % 5, n) for n in range(600)]


@pytest.fixture
def computed(monkeypatch):
    numbers, real = [], Engine.run_all

    def run_all(self, work, *more):
        numbers.extend(row.number for rows, _ in work for row in rows)
        real(self, work, *more)

    monkeypatch.setattr(Engine, "run_all", run_all)
    return numbers


@pytest.mark.parametrize("shard_rows", [None, 100])
def test_only_the_new_rows_are_computed(model, shard_rows, computed, tmp_path, cli):
    for count in 5, 256, 256, 301, 600:
        acts = hookscope.extract(model, PROMPTS[:count], out=tmp_path, shard_rows=shard_rows)
        assert computed == list(range(count)) == [row["hookscope_row"] for row in acts.rows]
    assert worst(acts.tensor()[::20], alone(model, PROMPTS[::20])) < EXACT
    assert "every shard matches" in cli("inspect", tmp_path, "--verify")


@pytest.mark.parametrize(
    "other",
    [
        {"prompts": [[9], *PROMPTS[1:20]]},
        {"prompts": PROMPTS[:9]},
        {"prompts": PROMPTS[1:20]},
        {"prompts": PROMPTS[:20], "layers": 1},
    ],
)
def test_any_other_change_is_refused_and_loses_nothing(model, other, tmp_path):
    hookscope.extract(model, PROMPTS[:10], out=tmp_path)
    with pytest.raises(HookscopeError, match="different run"):
        hookscope.extract(model, out=tmp_path, **other)
    assert len(hookscope.load(tmp_path)) == 10


def test_a_run_that_was_stopped_while_it_grew_goes_on(model, computed, tmp_path):
    for count in 5, 20:
        hookscope.extract(model, PROMPTS[:count], out=tmp_path, shard_rows=4)
    (tmp_path / "shard-000003.safetensors").unlink()
    computed.clear()
    acts = hookscope.extract(model, PROMPTS[:22], out=tmp_path, shard_rows=4)
    assert computed == [9, 10, 11, 12, 20, 21] and worst(acts.tensor(), alone(model, PROMPTS[:22])) < EXACT


@pytest.mark.parametrize("tokens", ["last", "all"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_shuffled_selection_is_saved_in_shards_of_the_usual_size(model, tokens, stored, tmp_path, monkeypatch):
    acts = hookscope.extract(
        model.bfloat16(), PROMPTS, tokens=tokens, shard_rows=50, out=tmp_path / "a" if stored else None
    )
    order, by_row = np.random.default_rng(0).permutation(600), acts.tensor().split(acts.offsets.diff().tolist())
    with monkeypatch.context() as patched:
        patched.setattr(parts.InShard, "read", lambda *_: pytest.fail("a whole tensor was read"))
        acts.select(order).save(tmp_path / "b")
    found = hookscope.load(tmp_path / "b")
    assert [shard["rows"] for shard in found.manifest["shards"]] == pytest.approx([512, 88], abs=2)
    assert torch.equal(found.tensor(), torch.cat([by_row[n] for n in order]))
    assert [row["hookscope_row"] for row in found.rows] == order.tolist()
    assert tokens == "last" or found.token_ids.tolist() == [id for n in order for id in PROMPTS[n]]


@pytest.mark.parametrize("tokens", ["last", "all"])
def test_to_dataset(model, tokens, tmp_path):
    records = [{"n": n, "mixed": [1, "a", None, [2]][n % 4]} for n in range(8)]
    acts = hookscope.extract(
        model, PROMPTS[:8], records=records, tokens=tokens, layers=[1, 3], shard_rows=3, out=tmp_path
    )
    data = hookscope.concat([acts, acts.select([7, 0])]).to_dataset()
    assert data.column_names == ["n", "mixed", "hookscope_row", "hookscope_tokens", "resid.1", "resid.3"]
    assert [row["n"] for row in data] == [*range(8), 7, 0] and data[3]["mixed"] == "[2]"
    for row in data.with_format("torch"):
        expected = states_of(model, PROMPTS[row["n"]])[:, 3]
        assert worst(row["resid.3"], expected[-1] if tokens == "last" else expected) < EXACT
