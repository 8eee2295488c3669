"""`read` against plain hooks."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logsumexp
from support import (
    EXACT,
    HIDDEN,
    HOSTILE,
    REPLIED,
    TURNS,
    blocks_of,
    branching,
    changed,
    ids_of_turns,
    random_ids,
    states_of,
    tiny,
)

import hookscope
from hookscope import HookscopeError


def near(expected):
    return pytest.approx(np.asarray(expected), abs=EXACT, rel=EXACT)


def norm(states):
    return states.norm(dim=-1)


def all_states(model, prompts):
    return torch.cat([states_of(model, ids) for ids in prompts])


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_a_function_at_several_layers_under_an_edit(model, plan, monkeypatch):
    monkeypatch.setattr("hookscope.api.unit_readers._NUMBERS_ON_CPU", 1)
    prompts, vector = branching(), torch.randn(HIDDEN)
    with hookscope.steer(model, layer=1, vector=vector):
        found = hookscope.read(model, prompts, lambda states: states.mul_(2)[:, :2], layer=[1, 3], plan=plan)
    with changed(blocks_of(model)[0], 0, None, lambda states: states + vector):
        expected = 2 * all_states(model, prompts)[:, [1, 3], :2]
    lines = found.frame()
    assert list(lines) == ["row", "position", "message", "role", "token", "layer", "unit", "value"]
    assert lines.value.to_numpy() == near(expected.ravel()) and found.values == near(expected.flatten(1))
    assert lines[["layer", "unit"]][:4].values.tolist() == [[1, 0], [1, 1], [3, 0], [3, 1]]
    assert lines.token[::4].tolist() == sum(prompts, [])
    assert lines.position[::4].tolist() == [n for ids in prompts for n in range(len(ids))]


def test_neurons_and_the_top_of_all_layers(model, saved):
    prompts, names = branching(), ["2.7", "0.3", "0.40"]
    acts = hookscope.extract(model, prompts, sites="neurons", tokens="all")
    expected = torch.stack([acts.unit(name, "neurons") for name in ("0.3", "0.40", "2.7")], 1)
    assert hookscope.read(saved, prompts, names, site="neurons", stream_weights=True).values == near(expected)
    lines, best = hookscope.read(model, prompts, names, top=2).frame(), expected.topk(2)
    assert lines.value.to_numpy() == near(best.values.ravel())
    assert lines.unit.tolist() == [("0.3", "0.40", "2.7")[n] for n in best.indices.ravel()]
    assert lines.layer.tolist() == [(1, 1, 3)[n] for n in best.indices.ravel()]


def test_values_are_averaged_and_then_the_top_is_taken(model, tokenizer):
    squares = states_of(model, ids_of_turns(tokenizer))[:, 2] ** 2
    how = {"layer": 2, "tokenizer": tokenizer, "chunk_tokens": 11}
    turns = hookscope.read(model, [TURNS], torch.square, "assistant-turns", 1, **how).frame()
    expected = torch.stack([squares[tokens].mean(0) for tokens in REPLIED]).max(1)
    assert turns.value.to_numpy() == near(expected.values) and turns.unit.tolist() == expected.indices.tolist()
    assert (turns.message.tolist(), turns.role.tolist()) == ([1, 3], ["assistant"] * 2)
    assert turns.position.isna().all() and turns.token.isna().all()
    mean = hookscope.read(model, [TURNS], torch.square, "assistant-mean", **how)
    assert mean.values[0] == near(squares[sum(REPLIED, [])].mean(0)) and mean.frame().message.isna().all()
    last = hookscope.read(model, [TURNS], norm, "user-last", **how).frame()
    assert last[["position", "message", "role", "token"]].values.tolist() == [[20, 2, "user", "?"]]


@pytest.mark.parametrize("labels", [[0, 1] * 6, list("abc") * 4, np.linspace(0, 1, 12)])
@pytest.mark.parametrize("tokens", ["last", "mean"])
def test_a_probe_gives_what_it_does_on_a_run(model, labels, tokens):
    acts = hookscope.extract(model, prompts := [random_ids(6, n) for n in range(12)], layers=2, tokens=tokens)
    probe = hookscope.probe(acts, labels)
    logits = probe.logits(acts)
    if probe.classes:
        logits = np.stack([logits[:, n] - logsumexp(np.delete(logits, n, 1), 1) for n in range(logits.shape[1])], 1)
    found = hookscope.read(model, prompts, probe, tokens)
    assert found.values == near(logits[:, -len(probe.weight) :])
    assert found.units.tolist() == {1: probe.classes and [1] or ["label"], 3: list("abc")}[len(probe.weight)]
    with pytest.raises(HookscopeError, match="fitted on another model"):
        hookscope.read(tiny(seed=1), prompts, probe)
    with pytest.raises(HookscopeError, match="brings its own place"):
        hookscope.read(model, prompts, probe, layer=1)


def test_heads_come_one_by_one_and_any_reader_watches_generate(model):
    ids = random_ids(7)
    expected = hookscope.extract(model, [ids], sites="heads", tokens="all").layer(2, "heads").norm(dim=-1)
    assert hookscope.read(model, [ids], norm, site="heads", layer=2).values == near(expected)
    (reply,) = hookscope.generate(model, [ids], 3, probes={"size": norm})
    assert reply.readings["size"] == near(norm(states_of(model, ids + reply.ids)[6:-1]))


@pytest.mark.parametrize(
    ("reader", "how", "message"),
    [
        (lambda states: states.cumsum(0), {}, "Treat each token by itself"),
        (lambda states: states[:, 0] - states[:, 0].mean(), {}, "Treat each token by itself"),
        (lambda states: states.sum(), {}, r"Return \[tokens\] or"),
        (lambda states: states[:, 0] * torch.nan, {}, "Row 0 has a value that is not a number"),
        (["1.48"], {}, "count from 0 to 47"),
        (["1.1"], {"site": "heads"}, "read it by a function"),
        (torch.ones(HIDDEN), {}, "hookscope.Direction"),
        (type("SAE", (torch.nn.Identity,), {"encode": torch.relu})(), {}, "this SAE may give its reconstruction"),
        (norm, {"site": "attention"}, "needs a span"),
        (norm, {"site": "*.mlp.*_proj"}, "is several"),
        (norm, {"top": 0}, "whole number"),
    ],
)
def test_what_is_refused(model, reader, how, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.read(model, [[5, 6, 7]], reader, **how)


def test_a_result_that_cannot_fit_is_refused_before_the_work(model, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    sizes = []
    with pytest.raises(HookscopeError, match="128 values at each of 100 tokens .* top="):
        hookscope.read(model, [random_ids(100)], lambda states: sizes.append(len(states)) or states)
    assert max(sizes) < 20
    assert hookscope.read(model, [random_ids(100)], lambda states: states, top=1).values.shape == (100, 1)


def test_what_a_person_sees(model, tokenizer):
    found = hookscope.read(model, [HOSTILE, "Hi"], norm, layer=2, tokenizer=tokenizer)
    assert repr(found) == f"<Readings: 2 rows, {len(HOSTILE) + 4} tokens, 1 unit at layer 2>"
    assert "<img" not in found._repr_html_() and f'title="{found.values[-1, 0]:.3g}">i<' in found._repr_html_()
    assert found.plot(1).axes[0].lines[0].get_ydata() == near(found.values[-3:, 0])
    wide = hookscope.read(model, [TURNS] * 2, lambda states: states, "user,assistant-turns", 3, tokenizer=tokenizer)
    assert wide.plot()._repr_png_() and wide._repr_html_().count("<details") == 8


@pytest.mark.parametrize("tokens", ["assistant", "assistant-mean", "assistant-turns", "assistant-last"])
def test_rows_without_the_chosen_tokens_keep_their_numbers(model, tokenizer, tokens):
    chats, how = [TURNS[:1], TURNS, TURNS[:1], TURNS[:2]], {"tokens": tokens, "tokenizer": tokenizer}
    calls = [partial(hookscope.read, reader=norm, layer=2)]
    calls += [] if tokens.endswith(("mean", "turns")) else [hookscope.predict, hookscope.logit_lens]
    for call in calls:
        found, expected = call(model, chats, skip_empty=True, **how), call(model, chats[1::2], **how).frame()
        pd.testing.assert_frame_equal(
            found.frame()[list(expected)], expected.assign(row=2 * expected.row + 1), atol=EXACT
        )
        assert found.plot(1) and found._repr_html_()
        with pytest.raises(HookscopeError, match="No row has"):
            call(model, chats[:1], skip_empty=True, **how)


def test_one_value_a_row_is_plotted_by_row(model):
    axes = hookscope.read(model, [[5, 6], [7], [8, 9]], norm, "last", layer=2).plot().axes[0]
    assert (axes.get_xlabel(), axes.lines[0].get_linewidth()) == ("Row", 0)
    with pytest.raises(HookscopeError, match="Row 0 has none"):
        hookscope.predict(model, [[7], [7, 8, 9]], "last:2").plot(0)
