"""Probes, `on_token` and captures at work in `generate`, against plain hooks."""

import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import EXACT, blocks_of, branching, changed, gemma4, greedy_by_hand, outputs_of, states_of, tiny, worst

import hookscope
from hookscope import HookscopeError
from hookscope.engine import generation
from hookscope.text.decoding import token_pieces, token_ranges

PROMPTS = branching()


def probe_for(model, site="resid", layer=2, classes=("no", "yes"), **options):
    """With random weights, so that its readings are spread between 0 and 1."""
    acts = hookscope.extract(model, [[5]], sites=site, layers=[layer], **options)
    outputs, width = len(classes) if len(classes or ()) > 2 else 1, acts.manifest["sites"][site]["width"]
    weight = np.random.default_rng(layer).normal(size=(outputs, width)) / float(acts.layer(layer, site).norm())
    about, tokens = acts.manifest["model"], acts.manifest["tokens"]
    return hookscope.Probe(
        "x", site, layer, None, classes and list(classes), about, weight, np.ones(outputs), weight, tokens
    )


def by_hand(probe, states):
    outputs = states.double() @ torch.tensor(probe.weight).T + 1
    if probe.classes is not None:
        two = outputs.shape[1] == 1
        outputs = torch.cat([1 - outputs.sigmoid(), outputs.sigmoid()], 1) if two else outputs.softmax(1)
    return outputs.numpy()


def with_early_ends(model):
    """Row 0 ends at once, and row 3 later."""
    model.generation_config.eos_token_id = [greedy_by_hand(model, PROMPTS[n], n + 1, ())[-1] for n in (0, 3)]
    return model


@pytest.mark.parametrize("way", generation.Way)
def test_every_decoder_reads_every_site_under_an_edit(model, monkeypatch, way):
    monkeypatch.setattr(generation, "_works", lambda _engine, tried: tried is way)
    blocks, vector = blocks_of(with_early_ends(model)), torch.linspace(-1, 1, 32)
    modules = {"resid": blocks[0], "mlp": blocks[1].mlp, "final": model.model.norm, "*.up_proj": blocks[2].mlp.up_proj}
    kinds = [(1, "ab"), (2, "abc"), (3, None), (3, "ab")]
    probes = {site: probe_for(model, site, *kind) for site, kind in zip(modules, kinds)}
    with hookscope.steer(model, layer=1, vector=vector, tokens="from-last"):
        replies = hookscope.generate(model, PROMPTS, 5, probes=probes)
    for prompt, reply in zip(PROMPTS, replies):
        with changed(blocks[0], len(prompt) - 1, None, lambda state: state + vector):
            assert reply.ids == greedy_by_hand(model, prompt, 5, model.generation_config.eos_token_id)
            for site, module in modules.items():
                states = outputs_of(model, prompt + reply.ids, [module])[len(prompt) - 1 : -1, 0]
                assert reply.readings[site] == pytest.approx(by_hand(probes[site], states), abs=EXACT)
        assert reply.decoder == way.value


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mamba", "lfm2", "qwen3_5_text", "gemma4"])
def test_readings_and_a_capture_while_rows_leave(family):
    model = with_early_ends(gemma4() if family == "gemma4" else tiny(family))
    probe = probe_for(model)
    with hookscope.capture(model, tokens="generated") as cap:
        replies = hookscope.generate(model, PROMPTS, 5, probes={"p": probe})
    rows = cap.activations.tensor().split(cap.activations.offsets.diff().tolist())
    assert replies[0].readings["p"].shape == (0, 2) and len(rows) == len(PROMPTS)
    for n, (prompt, reply) in enumerate(zip(PROMPTS, replies)):
        states = states_of(model, prompt + reply.ids)[len(prompt) - 1 :]
        assert reply.readings["p"] == pytest.approx(by_hand(probe, states[:-1, 2]), abs=EXACT)
        assert worst(rows[n], states[:5]) < EXACT  # the state that gave the end token too, as in the model's generate
        assert cap.activations.select([n]).token_ids.tolist() == [prompt[-1], *reply.ids][:5]


def test_heads_and_neurons_while_sampling(model):
    probes = {site: probe_for(model, site) for site in ("heads", "neurons")}
    (reply,) = hookscope.generate(model, PROMPTS[:1], 4, temperature=1, seed=0, probes=probes)
    assert reply.ids == hookscope.generate(model, PROMPTS[:1], 4, temperature=1, seed=0)[0].ids
    acts = hookscope.extract(model, [PROMPTS[0] + reply.ids[:-1]], sites=list(probes), tokens="last:4")
    for site, probe in probes.items():
        expected = by_hand(probe, acts.layer(2, site).flatten(1))
        assert reply.readings[site] == pytest.approx(expected, abs=EXACT)
        assert probe.probabilities(acts.layer(2, site)) == pytest.approx(expected)


def test_a_site_outside_the_blocks(model):
    probe = probe_for(model, "lm_head", 3)
    (reply,) = hookscope.generate(model, PROMPTS[:1], 3, probes={"p": probe})
    logits = model(torch.tensor([PROMPTS[0] + reply.ids])).logits[0, -4:-1].detach()
    assert reply.readings["p"] == pytest.approx(by_hand(probe, logits), abs=EXACT) and reply.decoder == "cache"


def test_on_token_gets_each_token_as_it_is_made_and_can_end_a_row(model):
    probes, calls = {"p": probe_for(model)}, []
    whole = hookscope.generate(model, PROMPTS, 5, probes=probes)

    def on_token(row, token, readings):
        calls.append((row, token, readings["p"].copy()))
        made = sum(call[0] == row for call in calls)
        assert len(cap.activations.select(hookscope_row=row).layer(1)) == made
        return {1: np.bool_(made == 2), 3: torch.tensor(made == 1), 4: made == 5}.get(row, 7)

    with hookscope.capture(model, tokens="generated", layers=[1]) as cap:
        replies = hookscope.generate(model, PROMPTS, 5, probes=probes, on_token=on_token)
    assert [(len(reply.ids), reply.cut_off) for reply in replies[1:5]] == [
        (2, False),
        (5, True),
        (1, False),
        (5, False),
    ]
    for row, reply in enumerate(replies):
        tokens, readings = zip(*(call[1:] for call in calls if call[0] == row))
        assert list(tokens) == reply.ids == whole[row].ids[: len(tokens)]
        assert np.stack(readings) == pytest.approx(whole[row].readings["p"][: len(tokens)], abs=EXACT)
        assert np.array_equal(readings, reply.readings["p"])
    (reply,) = hookscope.generate(model, PROMPTS[:1], 5, on_token=lambda _row, _token, readings: readings == {})
    assert (len(reply.ids), reply.readings, reply._repr_html_()) == (1, {}, None)


def test_a_capture_stores_finished_generations_of_its_own_workers(model, tmp_path):
    with hookscope.capture(model, tokens="generated", out=tmp_path) as cap:
        (worker := threading.Thread(target=hookscope.generate, args=(model, PROMPTS[:2], 3))).start()
        worker.join()
        cap.annotate([{"name": "a"}, {"name": "b"}])
        with pytest.raises(ZeroDivisionError):
            hookscope.generate(model, PROMPTS, 3, on_token=lambda *_: 1 / 0)
        model.generate(torch.tensor(PROMPTS[1:2]), max_new_tokens=3)
    acts = hookscope.load(tmp_path)
    assert [row.get("name") for row in acts.rows] == ["a", "b", None]
    assert worst(acts.select([1]).tensor(), acts.select([2]).tensor()) < EXACT
    with hookscope.capture(model) as cap:
        hookscope.generate(model, PROMPTS, 1)
    with pytest.raises(HookscopeError, match="generate is recorded with tokens='generated'"):
        len(cap.activations)


def test_probes_that_do_not_fit(model):
    probe = probe_for(model)
    with pytest.raises(HookscopeError, match="another model"):
        hookscope.generate(tiny(seed=1), PROMPTS, probes={"p": probe})
    with pytest.raises(HookscopeError, match="probes= is a dict"):
        hookscope.generate(model, PROMPTS, probes=["p"])
    with pytest.raises(HookscopeError, match="fitted on tokens='mean'"):
        hookscope.generate(model, PROMPTS, 1, probes={"p": replace(probe, tokens="mean")})
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert hookscope.generate(model, PROMPTS, 1, probes={"p": probe})[0].readings["p"].shape == (1, 2)


def test_a_notebook_shows_the_reply_shaded(model, tokenizer):
    probes = {"<i>": probe_for(model, classes=["<no>", "yes"]), "size": probe_for(model, classes=None)}
    (reply,) = hookscope.generate(model, ["Hello"], 3, tokenizer=tokenizer, probes=probes)
    assert "".join(reply.tokens) == tokenizer.decode(reply.ids)
    reply.tokens = token_pieces(*token_ranges(tokenizer, tokenizer.encode("<é", add_special_tokens=False)))
    reply.readings = {"<i>": np.array([[0.5, 0.5], [0.5, 0.5], [0.0, 1.0]]), "size": np.array([[4.0], [0.0], [2.0]])}
    page = reply._repr_html_()
    shaded = re.findall(r'([\d.]+)\); border-radius: 3px" title="[^"]*">(.*?)<', page)
    assert shaded == [("0.00", "&lt;"), ("0.00", ""), ("0.65", "é"), ("0.65", "&lt;"), ("0.00", ""), ("0.33", "é")]
    assert "<i>" not in page and "<no>" not in page
