"""The page of top examples, in a browser."""

import pytest
import torch
from support import HOSTILE, saved_autoencoder, states_of

import hookscope

TEXTS = [HOSTILE, "The ferry leaves at noon", "Dogs travel free", "Où est le café ?"]


@pytest.fixture
def written(saved, cli, tmp_path):
    def write(*words):
        (tmp_path / "in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
        cli("examples", tmp_path / "in.txt", "--model", saved, "--out", tmp_path, "-k", 3, *words)
        return tmp_path / "examples.html"

    return write


def test_shades_search_and_links(model, tokenizer, written, visit, expect, tmp_path, monkeypatch):
    monkeypatch.setattr("hookscope.apps.examples.report._MOST_UNITS", 20)
    weights, sae = saved_autoencoder(tmp_path / "sae"), hookscope.load_autoencoder(tmp_path / "sae")
    page = visit(written("--of", tmp_path / "sae"), "#units", {"width": 390, "height": 800}, "#unit-12")
    unit = page.locator("#unit-12")
    expect(unit.locator(".example").first).to_be_in_viewport()
    expect(page.locator("header")).to_contain_text("first 20 of those, unit 0 to unit 19")
    promoted = model.lm_head(model.model.norm(weights["W_dec"][12])).topk(8).indices
    assert unit.locator("code").all_text_contents() == [
        tokenizer.decode(token).replace("\n", "↵") for token in promoted
    ]
    row = int(unit.locator(".example .note").first.text_content().split()[1])
    values = sae.encode(states_of(model, tokenizer.encode(TEXTS[row]))[:, 2])[1:, 12]
    near = values[max(0, values.argmax() - 16) : values.argmax() + 5]
    shaded = unit.locator(".example").first.locator(".word").evaluate_all("spans => spans.map((span) => +span.title)")
    assert shaded == pytest.approx(near[near >= 0.02 * values.max()].tolist(), rel=0.01)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.fill("#search", "7")
    expect(page.locator("details:visible")).to_have_id("unit-7")
    page.fill("#search", "no such words")
    expect(page.locator("#count")).to_have_text("0 of 20")
    page.fill("#search", "OU EST")
    assert all("Où est" in text for text in page.locator("details:visible").all_text_contents() or [""])
    page.evaluate("location.hash = '#unit-3'")
    expect(page.locator("#unit-3 .example").first).to_be_visible()


def test_a_neuron_promotes_the_tokens_of_its_output_weights(model, tokenizer, written, visit):
    page = visit(written("--neurons", "1.5,2.7"), "#units")
    with torch.no_grad():
        promoted = model.lm_head(model.model.norm(model.model.layers[2].mlp.down_proj.weight[:, 7])).topk(8).indices
    found = page.locator("[id='unit-2.7'] code").all_text_contents()
    assert found == [tokenizer.decode(token).replace("\n", "↵") for token in promoted]
