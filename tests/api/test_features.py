"""An autoencoder as a reader, and top examples against brute force."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import (
    EXACT,
    HIDDEN,
    REPLIED,
    TURNS,
    blocks_of,
    branching,
    changed_input,
    ids_of_turns,
    outputs_of,
    random_ids,
    read_csv,
    saved_autoencoder,
    states_of,
    tiny,
    worst,
)

import hookscope
from hookscope import HookscopeError

PROMPTS = [*branching(), [5, 6, 2, 7, 1, 8], *(random_ids(30, n) for n in range(8))]
COUNTED = torch.tensor([n > 0 and token > 2 for ids in PROMPTS for n, token in enumerate(ids)])


@pytest.fixture
def sae(tmp_path):
    saved_autoencoder(tmp_path / "sae")
    return hookscope.load_autoencoder(tmp_path / "sae")


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr("hookscope.api.unit_readers._NUMBERS_ON_CPU", 1)
    monkeypatch.setattr("hookscope.analysis.autoencoders.autoencoder._FEATURES_IN_CACHE", 700)
    monkeypatch.setattr("hookscope.analysis.autoencoders.autoencoder._FEATURES_AT_ONCE", 1)
    monkeypatch.setattr("hookscope.api.offers._TOKENS_AT_ONCE", 40)


def at_layer(model, layer=2):
    return torch.cat([states_of(model, ids)[:, layer] for ids in PROMPTS])


def explained(outputs, targets):
    return float(
        1 - (outputs - targets)[COUNTED].square().sum() / targets[COUNTED].var(0, unbiased=False).sum() / COUNTED.sum()
    )


@pytest.mark.parametrize(("plan", "tokens"), [("auto", "all"), ("padded", "last"), ("auto", "mean")])
def test_features_and_the_two_figures(model, sae, plan, tokens):
    states = at_layer(model)
    features, found = sae.encode(states), hookscope.read(model, PROMPTS, sae, tokens, plan=plan, chunk_tokens=50)
    rows = features.split(list(map(len, PROMPTS)))
    best = torch.cat([{"all": own, "last": own[-1:], "mean": own.mean(0, True)}[tokens] for own in rows]).topk(10)
    lines = found.frame()
    assert lines.value.to_numpy() == pytest.approx(best.values[best.values > 0].numpy(), abs=EXACT)
    assert lines.unit.tolist() == best.indices[best.values > 0].tolist()
    assert found.l0 == pytest.approx(float((features[COUNTED] > 0).sum(1).float().mean()), abs=0.01)
    assert found.explained_variance == pytest.approx(explained(sae.decode(features), states), abs=EXACT)


def test_zeros_are_left_out_and_each_turn_has_its_mean(model, sae, tokenizer):
    features = sae.encode(states_of(model, ids_of_turns(tokenizer))[:, 2])
    expected = torch.stack([features[tokens].mean(0) for tokens in REPLIED])
    lines = hookscope.read(model, [TURNS], sae, "assistant-turns", top=1000, tokenizer=tokenizer).frame()
    assert len(lines) == (expected > 0).sum() < expected.numel()
    assert lines.value.to_numpy() == pytest.approx(
        expected[lines.message.to_numpy(int) // 2, lines.unit.tolist()], abs=EXACT
    )


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_a_transcoder_reads_its_modules_input_and_explains_its_output(plan, tmp_path):
    """Gemma norms the MLP's output before it joins the stream, and sparsify's folder names the module itself."""
    model, folder = tiny("gemma2", "eager"), tmp_path / "layers.1.mlp"
    block = blocks_of(model)[1]
    inputs, outputs = torch.cat(
        [outputs_of(model, ids, [block.pre_feedforward_layernorm, block.mlp]) for ids in PROMPTS]
    ).unbind(1)
    encoder, skip = torch.randn(64, HIDDEN), torch.linalg.lstsq(inputs, outputs).solution.T.contiguous()
    weights = {
        "encoder.weight": encoder,
        "encoder.bias": torch.zeros(64),
        "W_dec": 1e-3 * encoder,
        "b_dec": torch.full((HIDDEN,), 0.01),
    }
    folder.mkdir()
    save_file(weights | {"W_skip": skip}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"k": 3, "transcode": True, "skip_connection": True}))
    found, best = (
        hookscope.read(model, PROMPTS, hookscope.load_autoencoder(folder), top=3, plan=plan),
        (inputs @ encoder.T).topk(3),
    )
    assert found.values == pytest.approx(best.values.numpy(), abs=EXACT)
    predicted = (best.values[..., None] * weights["W_dec"][best.indices]).sum(1) + 0.01 + inputs @ skip.T
    assert found.explained_variance == pytest.approx(explained(predicted, outputs), abs=EXACT)


def test_another_model_or_site_is_refused_from_enough_tokens_on(model, sae, tmp_path):
    saved_autoencoder(tmp_path, tensors={"W_dec": torch.randn(48, HIDDEN)})
    wrong = hookscope.load_autoencoder(tmp_path)
    assert hookscope.read(model, [random_ids(256)], wrong).explained_variance < 0
    for call in hookscope.read, hookscope.top_examples:
        with pytest.raises(HookscopeError, match="explains less than nothing.* 256 tokens"):
            call(model, [random_ids(257)], wrong, tokens="last")
    unchecked = hookscope.read(model, [random_ids(257)], wrong.encode, top=1, layer=wrong.layer, site=wrong.site)
    assert unchecked.values[:, 0] == pytest.approx(
        wrong.encode(states_of(model, random_ids(257))[:, 2]).amax(1), abs=EXACT
    )
    with pytest.raises(HookscopeError, match="has the width 32"):
        hookscope.read(tiny(hidden_size=48), PROMPTS, sae)


def test_it_stands_in_for_its_site_and_watches_generate(model, sae, tmp_path):
    saved_autoencoder(tmp_path, "blocks.1.attn.hook_z")
    of_heads, ids = hookscope.load_autoencoder(tmp_path), PROMPTS[0]
    with hookscope.edit(model, of_heads.reconstruct, layer=of_heads.layer, site=of_heads.site, tokens="after-first"):
        found = hookscope.extract(model, [ids]).tensor()[0]
    with changed_input(
        blocks_of(model)[1].self_attn.o_proj, 1, None, lambda heads: of_heads.decode(of_heads.encode(heads))
    ):
        assert worst(found, states_of(model, ids)[-1]) < EXACT
    (reply,) = hookscope.generate(model, [ids], 2, probes={"sae": sae})
    assert reply.readings["sae"] == pytest.approx(
        sae.encode(states_of(model, ids + reply.ids)[-3:-1, 2]).numpy(), abs=EXACT
    )


def by_brute_force(values, k, above_zero):
    """For each unit, the row and position of each example, and its value."""
    found = []
    for unit in values.masked_fill(~COUNTED[:, None], -torch.inf).T:
        best = [
            (round(float(own.max()), 4), -row, int(own.argmax()))
            for row, own in enumerate(unit.split(list(map(len, PROMPTS))))
        ]
        found += [
            (-row, at, value)
            for value, row, at in sorted(best, reverse=True)[:k]
            if value > (0 if above_zero else -np.inf)
        ]
    return found


@pytest.mark.parametrize("kind", ["features", "some features", "neurons", "direction"])
@pytest.mark.parametrize("k", [2, 20])
def test_top_examples_are_those_of_brute_force(model, sae, kind, k, monkeypatch):
    monkeypatch.setattr("hookscope.api.windows.SHARD_ROWS", 9)
    vector, units = torch.linspace(-1, 1, HIDDEN), [40, 3] if kind == "some features" else None
    reader, values = sae, sae.encode(at_layer(model))[:, [3, 40] if units else slice(None)]
    if kind == "neurons":
        acts = hookscope.extract(model, PROMPTS, sites="neurons", tokens="all")
        reader, values = ["0.5", "2.1"], torch.stack([acts.unit(name, "neurons") for name in ("0.5", "2.1")], 1)
    if kind == "direction":
        reader = hookscope.Direction({1: vector, 3: vector})
        values = torch.stack([at_layer(model, layer) @ vector / vector.norm() for layer in (1, 3)], 1)
    top = hookscope.top_examples(model, iter(PROMPTS), reader, k, units, chunk_tokens=50)
    lines, expected = top.frame(), by_brute_force(values, k, reader is sae)
    assert list(lines) == ["unit", "layer", "rank", "value", "row", "message", "role", "position", "token", "excerpt"]
    assert lines[["row", "position"]].values.tolist() == [[row, at] for row, at, _ in expected]
    assert lines.value.to_numpy() == pytest.approx([value for *_, value in expected], abs=2 * EXACT)
    assert top.density == pytest.approx((values[COUNTED] > 0).float().mean(0).numpy())
    for line in lines.itertuples():
        around = PROMPTS[line.row][max(0, line.position - 16) : line.position + 5]
        assert line.token == PROMPTS[line.row][line.position] and line.excerpt.split() == list(map(str, around))


KINDS = {
    "standard": {},
    "jumprelu": {"tensors": {"threshold": torch.linspace(0, 0.5, 48)}},
    "topk": {"k": 5},
    "abstopk": {"k": 5},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("units", "most_active"), [(None, 48), (range(1, 48, 2), 48), (None, 4), (range(1, 48, 2), 1)])
def test_the_same_once_the_fit_is_known_however_many_are_active(model, kind, units, most_active, tmp_path, monkeypatch):
    monkeypatch.setattr("hookscope.api.offers._MOST_ACTIVE", most_active)
    monkeypatch.setattr("hookscope.api.top_examples._MEASURED_TOKENS", 30)
    monkeypatch.setattr("hookscope.api.windows.SHARD_ROWS", 9)
    saved_autoencoder(tmp_path, architecture=kind, **KINDS[kind])
    sae = hookscope.load_autoencoder(tmp_path)
    values = sae.encode(at_layer(model))[:, units or slice(None)]
    top, expected = (
        hookscope.top_examples(model, PROMPTS, sae, 3, units, chunk_tokens=50),
        by_brute_force(values, 3, True),
    )
    assert top.frame()[["row", "position"]].values.tolist() == [[row, at] for row, at, _ in expected]
    assert top.frame().value.to_numpy() == pytest.approx([value for *_, value in expected], abs=2 * EXACT)
    assert top.density == pytest.approx((values[COUNTED] > 0).float().mean(0).numpy())


def test_examples_by_role(model, sae, tokenizer):
    top = hookscope.top_examples(model, [TURNS], sae, tokens="assistant", tokenizer=tokenizer)
    lines = top.frame()
    assert set(lines.role) == {"assistant"} and set(lines.token) <= set("YesNo.") and top.tokens_read == 6
    assert (lines.message == np.where(lines.position < 20, 1, 3)).all() and "Yes</s>" not in top._repr_html_()
    with pytest.raises(HookscopeError, match="no unit 48"):
        hookscope.top_examples(model, [TURNS], sae, units=[48], tokenizer=tokenizer)


def test_the_command_takes_each_kind_of_file(model, saved, sae, tokenizer, cli, tmp_path):
    texts = ["=1+1", "Hello there", "Good day", "Bad day"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    probe = hookscope.probe(hookscope.extract(saved, texts, layers=2), [0, 1, 0, 1])
    probe.save(tmp_path / "probe.safetensors")
    probe.directions().save(tmp_path / "d.gguf")
    words = "examples", tmp_path / "in.txt", "--model", saved, "--out", tmp_path / "out", "-k", 2
    for of, reader in {"sae": sae, "probe.safetensors": probe, "d.gguf": probe.directions()}.items():
        assert "examples.html" in cli(*words, "--of", tmp_path / of, "--overwrite")
        lines, expected = (
            read_csv(tmp_path / "out" / "examples.csv"),
            hookscope.top_examples(saved, texts, reader, 2).frame(),
        )
        assert [float(line["value"]) for line in lines] == pytest.approx(expected.value.tolist())
        assert not any(line["excerpt"].startswith("=") for line in lines)
    assert "--overwrite" in cli(*words, "--neurons", "1.2", fails=True)
    assert "2 of 2 have examples" in cli(*words, "--of", tmp_path / "sae", "--units", "3-4", "--overwrite")
