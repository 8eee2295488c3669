"""One of each kind that `550ff6e` wrote, with the models of `tests/data/17ac4d6`."""

import shutil
from pathlib import Path

import pytest
import torch
from support import EXACT, TASKS, outputs_of, read_csv, states_of, worst
from transformers import AutoModelForCausalLM

import hookscope
from hookscope import HookscopeError
from hookscope.apps.study.report import write_comparison, write_tables

DATA = Path(__file__).parents[1] / "data"
PROMPTS = [task["prompt"] + mark for task in TASKS[:2] for mark in "!?"]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "550ff6e", tmp_path / "copy"))
    for name in "tiny-a", "tiny-b":
        shutil.copytree(DATA / "17ac4d6" / name, name)


@pytest.fixture
def model(copy):
    return AutoModelForCausalLM.from_pretrained("tiny-a")


@pytest.mark.parametrize("run", ["states", "heads", "gradients", "models/tiny-a", "models/tiny-b"])
def test_every_byte_verifies(run, cli):
    assert "every shard matches" in cli("inspect", run, "--verify")


def test_heads_and_token_ids(model, tokenizer):
    acts, prompts = hookscope.load("heads"), list(map(tokenizer.encode, PROMPTS))
    assert acts.token_ids.tolist() == [token for ids in prompts for token in ids[-2:]]
    assert worst(acts.tensor(), torch.cat([states_of(model, ids)[-2:] for ids in prompts])) < EXACT
    attention = model.model.layers[1].self_attn
    expected = torch.cat([outputs_of(model, ids, [attention])[-2:, 0] for ids in prompts])
    assert worst(attention.o_proj(acts.layer(2, "heads").flatten(1)).detach(), expected) < EXACT


def test_gradients(model, tokenizer):
    stored, (space, a, _, b) = hookscope.load("gradients"), tokenizer.encode(" a b", add_special_tokens=False)
    for prompt, found in zip(PROMPTS, stored.layer(0)):
        embedded = model.model.embed_tokens(torch.tensor([[*tokenizer.encode(prompt), space]]))
        logits = model(inputs_embeds=embedded).logits[0, -1]
        assert worst(found, torch.autograd.grad(logits[a] - logits[b], embedded)[0][0, -2]) < 1e-3
    with pytest.raises(HookscopeError, match="holds gradients"):
        hookscope.logit_lens(model, stored)


def test_runs_and_probes_know_their_model(model):
    probe, states, heads = hookscope.load_probe("probe.safetensors"), hookscope.load("states"), hookscope.load("heads")
    for own in "tiny-a", model:
        assert probe.predict(hookscope.extract(own, PROMPTS)).tolist() == ["bang", "query"] * 2
        hookscope.generate(own, PROMPTS, 1, probes={"mark": probe})
        hookscope.logit_lens(own, states)
    hookscope.ablate(model, "1.0", to=heads)
    assert probe.evaluate(hookscope.concat([states, states])).balanced_accuracy == 1
    for use in (
        lambda: probe.predict(hookscope.extract("tiny-b", PROMPTS)),
        lambda: hookscope.generate("tiny-b", PROMPTS, 1, probes={"mark": probe}),
        lambda: hookscope.logit_lens("tiny-b", states),
        lambda: hookscope.ablate(AutoModelForCausalLM.from_pretrained("tiny-b"), "1.0", to=heads),
    ):
        with pytest.raises(HookscopeError, match="another model"):
            use()


@pytest.mark.parametrize(
    "run, tables",
    [
        ("attribution", ["attribution.csv", "citations.csv"]),
        ("models", ["models.csv", *(f"tiny-b/{name}.csv" for name in ("answers", "causal", "conditions", "drift"))]),
    ],
)
def test_the_tables_come_out_as_they_did(run, tables, cli):
    for table in tables:
        Path(run, table).unlink()
    if run == "models":  # without the pages, whose projections take long
        write_tables(hookscope.load_study("models/tiny-b"))
        write_comparison(hookscope.load_study("models"), page=False)
    else:
        cli("report", run)
    for table in tables:
        stored, found = read_csv(DATA / "550ff6e" / run / table), read_csv(Path(run, table))
        assert len(found) == len(stored) > 0
        for then, now in zip(stored, found):
            assert all(same_cell(cell, now[name]) for name, cell in then.items()), (then, now)


def same_cell(then, now):
    return then == now or float(now) == pytest.approx(float(then), rel=1e-3, abs=1e-6)
