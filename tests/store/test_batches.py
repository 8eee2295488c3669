from pathlib import Path

import numpy as np
import pytest
import torch
from support import random_ids, tiny

import hookscope
from hookscope import HookscopeError
from hookscope.store import batches

PROMPTS = [random_ids(1 + n % 23, n) for n in range(120)]


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """A piece has 4 vectors of float32, and the buffer 200 of the run's 1,400."""
    monkeypatch.setattr(batches, "PIECE_BYTES", 4 * 128)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 200 * 128)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    hookscope.extract(tiny(), PROMPTS, tokens="all", layers=[1, 2], out=folder, shard_rows=30)
    return folder


def without_first(acts, count):
    return torch.cat([row[count:] for row in acts.layer(2).split(acts.offsets.diff().tolist())])


def in_any_order(vectors):
    return sorted(vectors.tolist())


@pytest.mark.parametrize(("size", "skip"), [(64, 1), (7, 0), (450, 3), (5000, 1)])
@pytest.mark.parametrize("rows", [slice(None), [100, 3, 4, 3, 50, 0]])
def test_an_epoch_has_every_vector_once(run, rows, size, skip):
    acts = hookscope.load(run).select(rows)
    expected, epoch = without_first(acts, skip), list(acts.batches(2, size=size, skip_first=skip))
    assert [len(batch) for batch in epoch] == [len(batch) for batch in expected.split(size)]
    assert in_any_order(torch.cat(epoch)) == in_any_order(expected)
    assert torch.cat(list(acts.batches(-2, size=size, skip_first=skip, shuffle=False))).equal(expected)


def test_the_seed_decides_the_order_and_each_batch_mixes_the_whole_run(run):
    acts = hookscope.load(run)
    first, again, other = (torch.cat(list(acts.batches(2, seed=seed))) for seed in (0, np.int64(0), 1))
    assert first.equal(again) and not first.equal(other)
    places = {tuple(vector): n for n, vector in enumerate(acts.layer(2).tolist())}
    for batch in first.split(100)[:-1]:
        found = np.array([places[tuple(vector)] for vector in batch.tolist()])
        assert len(set(4 * found // int(acts.offsets[-1]))) == 4 and (np.diff(found) == 1).mean() < 0.1


def test_from_memory_in_bfloat16(model):
    acts = hookscope.extract(model.bfloat16(), PROMPTS[:20], tokens="all", shard_rows=8)
    found = torch.cat(list(acts.batches(2, size=50)))
    assert found.dtype == torch.float32 and in_any_order(found) == in_any_order(without_first(acts, 1))


def test_a_rows_only_vector_is_not_its_first_token(model):
    acts = hookscope.extract(model, PROMPTS[:9])
    assert in_any_order(next(acts.batches(2))) == in_any_order(acts.layer(2))


def test_a_run_of_the_first_release():
    acts = hookscope.load(Path(__file__).parents[1] / "data" / "format-1")
    assert in_any_order(next(acts.batches(0, skip_first=1))) == [[3, -3], [6, -6]]


def test_damage_is_found_before_the_first_batch(run, tmp_path):
    hookscope.load(run).save(tmp_path)
    shard = tmp_path / "shard-000002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"1234")
    with pytest.raises(HookscopeError, match="shard-000002.*resid.2 does not match its checksum"):
        next(hookscope.load(tmp_path).batches(2))


@pytest.mark.parametrize(
    ("given", "message"),
    [({"size": 0}, "size is a whole number"), ({"skip_first": 23}, "No row has a vector"), ({"site": "mlp"}, "'mlp'")],
)
def test_bad_settings(run, given, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.load(run).batches(2, **given)


def test_a_run_that_was_overwritten_is_refused(tmp_path):
    acts = hookscope.extract(tiny(), PROMPTS, tokens="all", layers=1, out=tmp_path)
    assert torch.equal(torch.cat(list(acts.batches(1, shuffle=False, skip_first=0))), acts.layer(1))
    next(under_way := acts.batches(1, size=100))
    hookscope.extract(tiny(seed=1), PROMPTS, tokens="all", layers=1, out=tmp_path, overwrite=True)
    for read in lambda: list(under_way), lambda: list(acts.batches(1)), lambda: acts.layer(1):
        with pytest.raises(HookscopeError, match="replaced since"):
            read()
