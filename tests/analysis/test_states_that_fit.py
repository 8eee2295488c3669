"""Analysis takes only states that fit, and its defaults lose nothing."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support import EXACT, HIDDEN, alone, random_ids, read_csv, real_tokenizer, said, states_of, tiny, worst

import hookscope
from hookscope import HookscopeError

PROMPTS = [[*random_ids(6, n), 10 + n % 2] for n in range(24)]
RECORDS = [{"odd": n % 2, "id": n % 12, "third": n % 3} for n in range(24)]


def run_of(model, **options):
    return hookscope.extract(model, PROMPTS, records=RECORDS, **options)


def uses(acts):
    """Each way in which stored states meet a model."""
    probe = hookscope.probe(acts, "odd")
    return [
        lambda model: probe.predict(hookscope.extract(model, PROMPTS[:2])),
        lambda model: hookscope.generate(model, PROMPTS[:1], 1, probes={"odd": probe}),
        lambda model: hookscope.logit_lens(model, acts),
        lambda model: hookscope.ablate(model, "1.0", to=acts),
        lambda model: hookscope.concat([acts, run_of(model, sites="resid,heads")]),
    ]


def test_gradients_are_not_states(model):
    acts, grads = (
        run_of(model, sites="resid,heads"),
        hookscope.gradients(model, PROMPTS, [[5]] * 24, sites="resid,heads"),
    )
    of_gradients = hookscope.probe(grads, [n % 2 for n in range(24)])
    for call in (
        lambda: hookscope.probe(acts, "odd").predict(grads),
        lambda: hookscope.probe(acts, "odd").evaluate(grads, [0, 1] * 12),
        lambda: of_gradients.predict(acts),
        lambda: hookscope.generate(model, PROMPTS[:1], 1, probes={"odd": of_gradients}),
        lambda: hookscope.drift(acts, grads),
        lambda: hookscope.logit_lens(model, grads),
        lambda: hookscope.ablate(model, "1.0", to=grads),
        lambda: hookscope.concat([acts, grads]),
    ):
        with pytest.raises(HookscopeError, match="gradient"):
            call()
    assert hookscope.drift(grads, grads)["mean"].abs().max() < 1e-6


def test_a_probe_of_gradients_stays_one(model, tmp_path):
    grads = hookscope.gradients(model, PROMPTS, [[5 + n % 2] for n in range(24)], layers=3)
    hookscope.probe(grads, [0, 1] * 12).save(tmp_path / "probe")
    assert hookscope.load_probe(tmp_path / "probe").predict(grads).tolist() == [0, 1] * 12


@pytest.mark.parametrize("tuned", ["layers.1.self_attn.q_proj", "layers.0.input_layernorm", "embed_tokens"])
def test_a_fine_tune_is_another_model(model, tuned):
    other = copy.deepcopy(model)
    other.model.get_submodule(tuned).weight.data *= 1.0001 if "proj" in tuned else 1.1
    acts = run_of(model, sites="resid,heads")
    for use in uses(acts):
        use(model)
        with pytest.raises(HookscopeError, match="differ in their weights"):
            use(other)
    assert 0 < hookscope.drift(acts, run_of(other), "relative_l2")["mean"].iloc[-1] < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_is_itself_in_any_dtype_and_from_any_folder(model, saved, dtype):
    for use in uses(run_of(saved, sites="resid,heads"))[:4]:
        use(model.to(dtype))
    streamed = run_of(saved, stream_weights=True)
    assert hookscope.probe(run_of(model), "odd").predict(streamed).tolist() == [0, 1] * 12


def test_an_adapter_makes_another_model_while_it_acts(model):
    peft, acts = pytest.importorskip("peft"), run_of(model, sites="resid,heads")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).eval()
    for use in uses(acts):
        with pytest.raises(HookscopeError, match="differ in their weights"):
            use(adapted)
        with adapted.disable_adapter():
            use(adapted)


@pytest.mark.parametrize("other", [{"family": "qwen2"}, {"num_attention_heads": 2}, {"num_hidden_layers": 2}])
def test_drift_stays_within_one_architecture(model, other):
    with pytest.raises(HookscopeError, match="differ in their"):
        hookscope.drift(run_of(model), run_of(tiny(**other)))


def test_a_mean_and_a_token_do_not_fit(model):
    last, mean = run_of(model), run_of(model, tokens="mean")
    for fitted, read in (last, mean), (mean, last):
        probe = hookscope.probe(fitted, "odd")
        with pytest.raises(HookscopeError, match="fitted on tokens="):
            probe.predict(read)
        assert probe.predict(read.layer(probe.layer)).shape == (24,)


def test_class_ids_are_ambiguous(model, cli, tmp_path):
    acts = run_of(model, out=tmp_path, layers=1)
    for label in "id", [str(n % 12 + 1) for n in range(24)]:
        with pytest.raises(HookscopeError, match="classes or a quantity"):
            hookscope.probe(acts, label)
    assert hookscope.probe(acts, "id", numeric=False).classes == list(range(12))
    assert hookscope.probe(acts, [2 * n for n in range(24)]).classes is None
    assert "--no-numeric" in cli("probe", tmp_path, "--label", "id", fails=True)
    assert "R²" in cli("probe", tmp_path, "--label", "id", "--numeric")
    assert "Balanced" in cli("probe", tmp_path, "--label", "id", "--no-numeric")


def test_of_tied_layers_the_middle_one_is_kept():
    model = tiny(num_hidden_layers=6, initializer_range=0.002)  # so each layer holds the last token plainly
    found = hookscope.probe(run_of(model), "odd")
    assert found.scores.score.tolist() == [1] * 7 and found.layer == 3
    assert hookscope.probe(run_of(model), "odd", layers=[0, 1, 6]).layer == 1


def test_every_label_and_test_run_counts(model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of(model, out="run", layers=0)
    for name, flipped in ("same", 0), ("flipped", 1):
        records = [record | {"odd": record["odd"] ^ flipped} for record in RECORDS]
        hookscope.extract(model, PROMPTS, records=records, layers=0, out=name)
    cli("probe", "run", "--label", "odd", "--label", "third", "--test", "same", "--test", "flipped")
    found = {(row["label"], row["test"]): float(row["test_score"]) for row in read_csv(Path("run/probe-test.csv"))}
    assert (found["odd", "same"], found["odd", "flipped"], len(found)) == (1, 0, 4)


def test_a_name_given_twice_is_refused(cli, capsys):
    with pytest.raises(SystemExit):
        cli("probe", "run", "--label", "odd", "--group", "a", "--group", "b")
    assert "got 'a' and 'b'" in capsys.readouterr().err


def test_no_probe_and_no_file_of_the_users_is_deleted(model, cli, tmp_path):
    hookscope.probe(run_of(model, out=tmp_path), "odd").save(tmp_path / "probe-my-best.safetensors")
    for name in "drift.csv", "answers.csv", "report.html", "causal.csv":
        (tmp_path / name).write_text("mine")
    cli("probe", tmp_path, "--label", "odd", "--layers", 1)
    cli("probe", tmp_path, "--label", "odd", "--layers", 1)
    assert "Earlier probe" in cli("probe", tmp_path, "--label", "odd", "--layers", 2)
    layers = {path.name: hookscope.load_probe(path).layer for path in tmp_path.glob("probe-odd*")}
    assert layers == {"probe-odd-resid.safetensors": 2, "probe-odd-resid.1.safetensors": 1}
    mine = {
        path: path.read_bytes()
        for path in tmp_path.iterdir()
        if path.name.startswith(("probe-", "dr", "an", "re", "ca"))
    }
    run_of(model, out=tmp_path, layers=1, overwrite=True)
    assert {path: path.read_bytes() for path in mine} == mine and len(mine) == 7
    assert not (tmp_path / "probe.csv").exists()


def in_order(acts, **options):
    return torch.cat(list(acts.batches(2, shuffle=False, **options)))


@pytest.mark.parametrize("asked", [{"tokens": "last:3"}, {"tokens": "span", "spans": [(4, 7)] * 24}])
def test_batches_keep_all_of_a_choice(model, asked):
    assert worst(in_order(run_of(model, **asked)), torch.cat([states_of(model, ids)[4:, 2] for ids in PROMPTS])) < EXACT


@pytest.mark.parametrize("stored", [False, True])
def test_batches_leave_out_a_plain_texts_special_tokens(model, tokenizer, stored, tmp_path):
    text, chat = "ab</s>cd<pad>e", [said("user", "hi")]
    ids = tokenizer.encode(text), tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    acts = hookscope.extract(model, [text, chat], tokenizer=tokenizer, tokens="all", out=tmp_path if stored else None)
    plain, turns = (states_of(model, one)[:, 2] for one in ids)
    assert worst(in_order(acts), torch.cat([plain[[1, 2, 4, 5, 7]], turns[1:]])) < EXACT
    assert worst(in_order(acts.select([1, 0])), torch.cat([turns[1:], plain[[1, 2, 4, 5, 7]]])) < EXACT
    assert worst(in_order(acts, skip_first=0), torch.cat([plain, turns])) < EXACT


def test_the_lens_follows_no_bare_space():
    tokenizer = real_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny(vocab_size=len(tokenizer))
    acts = hookscope.extract(model, PROMPTS[:1])
    with pytest.raises(HookscopeError, match="only its space"):
        hookscope.logit_lens(model, acts, [" 1945"], tokenizer=tokenizer)
    for answer, token in (" Paris", "ĠParis"), ("1945", "1"), (" ", "Ġ"), ("\n", "Ċ"):
        lens = hookscope.logit_lens(model, acts, [answer], tokenizer=tokenizer)
        assert tokenizer.convert_ids_to_tokens(lens.answer_ids) == [token]


def test_prompt_tuning_is_refused_with_its_cause(model):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    for call in (
        lambda: run_of(tuned),
        lambda: hookscope.steer(tuned, layer=1, vector=torch.ones(HIDDEN), tokens="span", spans=(0, 1)),
    ):
        with pytest.raises(HookscopeError, match="learnt tokens"):
            call()


def test_roberta_is_cut_to_the_positions_that_it_has():
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    model = transformers.RobertaModel(
        transformers.RobertaConfig(vocab_size=260, max_position_embeddings=514, **sizes)
    ).eval()
    ids = random_ids(600)
    acts = hookscope.extract(model, [ids], truncate="right")
    assert acts.rows[0]["hookscope_tokens"] == 512 and worst(acts.tensor(), alone(model, [ids[:512]])) < EXACT


def test_several_runs_are_joined_first(model, tmp_path):
    first = hookscope.extract(model, PROMPTS[:10], records=RECORDS[:10], out=tmp_path / "first")
    second = hookscope.extract(model, PROMPTS[10:], records=RECORDS[10:])
    both = hookscope.concat([first, second])
    for call in (
        lambda runs: hookscope.probe(runs, "odd"),
        lambda runs: hookscope.probe(both, "odd").predict(runs),
        lambda runs: hookscope.drift(runs, both),
        lambda runs: hookscope.project(runs, 1),
        lambda runs: hookscope.logit_lens(model, runs),
    ):
        with pytest.raises(HookscopeError, match="hookscope.concat"):
            call([first, second])
        call(both)
    both.save(tmp_path / "both")
    assert worst(hookscope.load(tmp_path / "both").tensor(), alone(model, PROMPTS)) < EXACT
    assert both.frame()[["odd", "id", "third"]].equals(pd.DataFrame(RECORDS)) and np.array_equal(
        both.offsets, range(25)
    )
    for other in {"layers": 1}, {"tokens": "mean"}:
        with pytest.raises(HookscopeError, match="Run 1 does not fit"):
            hookscope.concat([first, run_of(model, **other)])


def pruned(model):
    model.model.layers[0].self_attn.o_proj.weight.data[:, 8:16] = 0
    return model


def with_new_embeddings(model):
    model.model.embed_tokens.weight.data[:120] += 0.1
    return model


@pytest.mark.parametrize(
    "other", [lambda: pruned(tiny()), lambda: with_new_embeddings(tiny()), lambda: tiny(hidden_act="relu")]
)
def test_a_pruned_or_reconfigured_model_is_another(model, other):
    for use in uses(run_of(model, sites="resid,heads")):
        with pytest.raises(HookscopeError, match="differ in their"):
            use(other())


def test_stored_runs_know_the_least_edit(model, tmp_path):
    probe = hookscope.probe(run_of(model, out=tmp_path / "a"), "odd")
    model.model.layers[1].mlp.up_proj.weight.data[0, 1] += 1
    with pytest.raises(HookscopeError, match="differ in their weights"):
        probe.predict(run_of(model, out=tmp_path / "b"))
