"""A probe does not test on rows that it has seen, and its file is whole or refused."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import HIDDEN, padded, random_ids, tiny

import hookscope
from hookscope import HookscopeError

PROMPTS = [random_ids(12, seed) for seed in range(40)]
LABELS = np.random.default_rng(0).permutation([0, 1] * 20).tolist()
COPIES = [{"label": LABELS[n % 40], "original": n % 40} for n in range(200)]


def assert_grouped_as(acts, column):
    """The user's own groups are the reference, and without any the labels leak."""
    first_seen = {}
    for row in acts.rows:  # groups are dealt to the folds in the order of their names
        row["group"] = f"{first_seen.setdefault(row[column], len(first_seen)):03}"
    found, expected, leaking = (hookscope.probe(acts, "label", by, layers=3) for by in (None, "group", "hookscope_row"))
    assert found.scores.equals(expected.scores) and found.scores.low[0] < 0.5 < leaking.scores.low[0]


def test_repeated_rows_share_a_fold(tmp_path):
    model = tiny().bfloat16()  # in which copies in other windows differ by rounding
    acts = hookscope.extract(model, PROMPTS * 5, records=COPIES, shard_rows=33, out=tmp_path / "run")
    acts.select(slice(None, None, -1)).save(tmp_path / "turned")
    assert_grouped_as(hookscope.load(tmp_path / "turned"), "original")


@pytest.mark.parametrize("given", ["input_ids", "inputs_embeds", "generated"])
def test_repeated_rows_of_a_capture_share_a_fold(given):
    model, ids = tiny().bfloat16(), padded(PROMPTS * 5)["input_ids"]
    with torch.no_grad(), hookscope.capture(model, tokens="generated" if given == "generated" else "last") as cap:
        for n, batch in enumerate(ids.split(33)):  # with other padding in each, copies differ by rounding
            mask, batch = (torch.nn.functional.pad(one, (n, 0)) for one in (torch.ones_like(batch), batch))
            if given == "generated":
                model.generate(batch, attention_mask=mask, max_new_tokens=2, eos_token_id=None)
            else:
                model(
                    **{given: batch if given == "input_ids" else model.model.embed_tokens(batch)}, attention_mask=mask
                )
        cap.annotate(COPIES)
    assert_grouped_as(cap.activations, "original")


def test_a_run_without_hashes_knows_repeated_rows_by_their_states(model, monkeypatch):
    """As one from before 0.3.0."""
    monkeypatch.setattr("hookscope.analysis.folds.input_hashes", lambda _: None)
    assert_grouped_as(hookscope.extract(model, PROMPTS * 5, records=COPIES, shard_rows=33), "original")


def test_gradients_against_other_rivals_are_other_rows(model):
    acts = hookscope.gradients(model, PROMPTS[:1] * 12, [[20]] * 12, [[n] for n in range(30, 42)], layers=3)
    assert hookscope.probe(acts, [0, 1] * 6).scores.n[0] == 12


def test_the_variants_of_an_item_share_a_fold(model):
    rows = [{"a": ids, "b": [5, *ids], "c": [6, 7, *ids], "label": label} for ids, label in zip(PROMPTS, LABELS)]
    assert_grouped_as(hookscope.extract(model, rows, text_column=["a", "b", "c"]), "item")


def test_one_prompt_read_at_other_tokens_is_another_row(model):
    spans = [(n, n + 1) for n in range(12)]
    acts = hookscope.extract(model, PROMPTS[:1] * 12, tokens="span-last", spans=spans)
    assert hookscope.probe(acts, [0, 1] * 6, layers=3).scores.n[0] == 12


def test_too_few_different_rows_are_refused(model):
    with pytest.raises(HookscopeError, match="these 20 make 2 such groups.*group="):
        hookscope.probe(hookscope.extract(model, PROMPTS[:2] * 10), [0, 1] * 10)


@pytest.fixture(scope="module")
def acts():
    return hookscope.extract(tiny(), PROMPTS[:8], layers=2)


def test_any_flipped_bit_of_a_probes_file_is_noticed(acts, tmp_path):
    probe, path = hookscope.probe(acts, [0, 1] * 4), tmp_path / "probe.safetensors"
    probe.save(path)
    assert np.array_equal(hookscope.load_probe(path).weight, probe.weight)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    near_checksum = range(whole.index(b"sha256") - 4, whole.index(b"sha256") + 16)
    for place in [*near_checksum, *rng.choice(len(whole), 100)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        with pytest.raises(HookscopeError, match="damaged|not a probe"):
            hookscope.load_probe(path)


def test_mistakes_get_their_remedy(acts, tmp_path):
    with pytest.raises(HookscopeError, match=r"use acts.layer\(2\) @ vector"):
        hookscope.project(acts, 2, torch.ones(HIDDEN))
    with pytest.raises(HookscopeError, match="Name it .*x.safetensors"):
        hookscope.probe(acts, [0, 1] * 4).save(tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())
    save_file({"weight": np.ones(3)}, tmp_path / "other.safetensors")
    (tmp_path / "text.txt").write_text("A probe is not in here.")
    for name, cause in ("other.safetensors", "other tensors"), ("text.txt", "another format"), ("", "a folder"):
        with pytest.raises(HookscopeError, match=f"{cause}.*Give a file that Probe.save"):
            hookscope.load_probe(tmp_path / name)
