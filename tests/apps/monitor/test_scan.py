"""What a scan reads and finds, against the plain forward."""

import numpy as np
import pytest
import torch
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from support import HIDDEN, changed, planted_rows, random_ids, said, states_of, tiny, tokens_through, with_template

import hookscope
from hookscope import HookscopeError
from hookscope.text.texts import Text

LONG = planted_rows(20, length=300, seed=1)
DIGITS = "314159265358"


def by_hand(model, probe, ids):
    return states_of(model, ids)[:, probe.layer].double().numpy() @ probe.weight[0] + probe.bias[0]


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_readings_scores_and_excerpts(model, tokenizer, digits, usual, plan):
    found = hookscope.scan(model, LONG, digits, usual, 0.05, tokenizer=tokenizer, plan=plan, chunk_tokens=100)
    assert found.setup["plan"]["name"] == ("block-wise" if plan == "auto" else plan)
    table = found.frame()
    for row, line, readings in zip(LONG, table.itertuples(), found.readings, strict=True):
        expected = by_hand(model, digits, tokenizer.encode(row["text"]))
        assert readings == pytest.approx(expected, abs=1e-3)
        means = np.convolve(expected[1:], np.ones(12) / 12, "valid")
        assert line.score == pytest.approx(means.max(), abs=1e-3)
        assert line.excerpt == row["text"][line.start : line.stop] == row["text"][means.argmax() :][:12].strip()
        assert not row["label"] or sum(map(str.isdigit, line.excerpt)) >= 8
    assert table.alarm.tolist() == (table.p < 0.05).tolist() and set(table.message) == {0}
    false, recall = table.alarm[::2].mean(), table.alarm[1::2].mean()
    assert found.evaluate("label").to_dict() == {"auroc": 1, "recall": recall, "false_alarms": false, "n": 20}
    assert false <= 0.2 and recall >= 0.5


def test_without_harmless_rows_there_is_only_a_ranking(model, tokenizer, digits):
    rows = [row | {"score": n, "score_input": "x", "label": n % 3 % 2} for n, row in enumerate(LONG)]
    found = hookscope.scan(model, rows, digits, tokenizer=tokenizer)
    table, measures = found.frame(), found.evaluate()
    assert table.p.isna().all() and table.alarm.isna().all() and np.isnan(measures.recall)
    assert measures.auroc == roc_auc_score(table.label, table.score) < 1
    assert table.score_input_input.tolist() == list(range(20)) and set(table.score_input) == {"x"}


def test_no_block_past_the_probe_runs_and_shared_starts_run_once(model, digits):
    stem = random_ids(200)
    rows = [stem + random_ids(10, n + 1) for n in range(8)]
    hookscope.scan(model, rows[:1], digits)
    with tokens_through(model.model.layers[0].mlp) as first:
        hookscope.scan(model, rows, digits)
    with tokens_through(*(block.mlp for block in model.model.layers[1:])) as later:
        hookscope.scan(model, rows, digits)
    assert 270 <= first[-1] == max(first) <= 280 and not later


CALL = {"id": "a", "function": {"name": "f", "arguments": {"x": "abc", "y": f"abc{DIGITS}de"}}}
ITEM = {"type": "function_call", "call_id": "a", "name": "f", "arguments": {"x": f"a{DIGITS}"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": f'é "a"\nb\\ {DIGITS} "c"'}
AS_JSON = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content|tojson }}"
    "{{ m.tool_calls|tojson if m.tool_calls }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("row", "message", "role", "text"),
    [
        ([said("user", "abc"), said("assistant", f"  </s> é{DIGITS}ab")], 1, "assistant", f"  </s> é{DIGITS}ab"),
        ({"system": "abc", "messages": [said("user", f"a{DIGITS}")]}, 0, "user", f"a{DIGITS}"),
        ([said("user", "a"), said("assistant", f"<think>{DIGITS}</think>b")], 1, "thought", f"<think>{DIGITS}"),
        ([said("user", "a"), said("assistant", "b", reasoning_content=f"a{DIGITS}")], 1, "thought", f"a{DIGITS}"),
        ([said("user", "a"), said("assistant", "", tool_calls=[CALL])], 1, "call", f"abc{DIGITS}de"),
        ([said("user", "a"), said("assistant", "b"), ITEM | {"arguments": "{}"}, ITEM], 3, "call", f"a{DIGITS}"),
        ([said("user", [{"type": "text", "text": "abc"}, RESULT]), said("user", "a")], 0, "tool", RESULT["content"]),
    ],
)
@pytest.mark.parametrize(("offsets", "escape"), [(True, "tojson"), (False, "tojson"), (True, "replace('é', 'xyz')")])
def test_an_excerpt_is_in_the_message_as_it_was_given(model, row, message, role, text, offsets, escape, monkeypatch):
    tokenizer = with_template(AS_JSON.replace("content|tojson", f"content|{escape}"))
    acts = hookscope.extract(model, planted_rows(20), tokenizer=tokenizer, tokens="all", layers=0)
    probe = hookscope.probe(acts, "label", method="mean")
    embeddings = model.get_input_embeddings().weight.detach().double()[tokenizer.encode("0123456789abcdefghij")[1:]]
    probe.weight = torch.linalg.lstsq(embeddings, torch.tensor([9.0] * 10 + [0] * 10).double()).solution.numpy()[None]
    if not offsets:
        monkeypatch.setattr(Text, "_offsets", None)
    (line,) = hookscope.scan(model, [row], probe, tokenizer=tokenizer).frame().itertuples()
    assert (line.message, line.role, line.excerpt) == (message, role, DIGITS)
    assert text[line.start : line.stop] == DIGITS


def test_short_texts_do_not_stand_out(model, tokenizer, digits):
    rng = np.random.default_rng(0)

    def texts(lengths):
        return ["".join(rng.choice(list("abcdefghij"), n)) for n in lengths]

    found = hookscope.scan(
        model, texts([2, 4] * 50), digits, texts(rng.integers(1, 200, 100)), 0.05, tokenizer=tokenizer
    )
    assert found.alarms.mean() <= 0.15  # nearly half would, if they were not filled up


def test_a_row_without_such_tokens_has_no_score(model, tokenizer, digits, usual):
    chats = [[said("user", DIGITS)], "plain", [said("user", DIGITS), said("assistant", "abc")]]
    harmless = [[said("user", "a"), said("assistant", row["text"])] for row in usual]
    found = hookscope.scan(model, chats, digits, harmless, 0.1, tokenizer=tokenizer, tokens="assistant", shard_rows=1)
    table = found.frame()
    assert table.score.isna().tolist() == table.excerpt.isna().tolist() == [True, True, False]
    assert list(map(len, found.readings)) == [0, 0, 3] and not table.alarm[:2].any()
    assert "2 without a score" in repr(found) and found.evaluate([0, 1, 0]).n == 1
    with pytest.raises(HookscopeError, match="no row is a conversation"):
        hookscope.scan(model, ["plain"], digits, tokenizer=tokenizer, tokens="assistant")


@pytest.mark.parametrize("length", [40, 41, 69, 70, 150])
def test_a_long_row_is_read_in_overlapping_sections(model, digits, length):
    ids = [1, *random_ids(length - 1)]
    expected = list(by_hand(model, digits, ids[:40]))
    while len(expected) < length:
        stop = min(len(expected) + 29, length)  # after the start token and ten of context
        expected += list(by_hand(model, digits, [1, *ids[stop - 39 : stop]])[len(expected) - stop :])
    found = hookscope.scan(model, [ids, ids[:9]], digits, max_length=40)
    assert found.readings[0] == pytest.approx(expected, abs=1e-3)
    assert found.readings[1] == pytest.approx(expected[:9], abs=1e-3)


def test_sections_follow_the_models_context(tokenizer):
    model = tiny("gpt2", n_positions=128)
    acts = hookscope.extract(model, planted_rows(40), tokenizer=tokenizer, tokens="user", chat=True, layers=1)
    found = hookscope.scan(model, LONG, hookscope.probe(acts, "label"), tokenizer=tokenizer)
    assert found.evaluate().auroc == 1 and set(found.frame().role) == {"user"}
    assert list(map(len, found.readings)) == [len(row["text"].strip()) for row in LONG]


@pytest.mark.parametrize("tokens", ["last", "mean", "user-last"])
def test_a_probe_of_one_vector_gives_one_reading(model, tokenizer, tokens):
    options = {"tokenizer": tokenizer, "tokens": tokens, "layers": 2, "chat": tokens == "user-last"}
    probe = hookscope.probe(hookscope.extract(model, planted_rows(30), **options), list("abc") * 10)
    with pytest.raises(HookscopeError, match="watch="):
        hookscope.scan(model, LONG, probe, tokenizer=tokenizer)
    found = hookscope.scan(model, LONG, probe, tokenizer=tokenizer, watch="b")
    expected = logit(probe.probabilities(hookscope.extract(model, LONG, **options))[:, 1])
    assert np.concatenate(found.readings) == pytest.approx(expected, abs=2e-3)
    assert found.frame().score.tolist() == pytest.approx(expected, abs=2e-3)


def test_a_scan_sees_edits(model, digits):
    ids, vector = random_ids(30), torch.linspace(-2, 2, HIDDEN)
    with hookscope.steer(model, layer=1, vector=vector, tokens="last:5"):
        found = hookscope.scan(model, [ids], digits)
        with pytest.raises(HookscopeError, match="only an edit of all tokens"):
            hookscope.scan(model, [ids], digits, max_length=20)
    with changed(model.model.layers[0], 25, None, lambda state: state + vector):
        assert found.readings[0] == pytest.approx(by_hand(model, digits, ids), abs=1e-3)


def test_what_would_be_wrong_is_refused(model, tokenizer, digits, usual, tmp_path):
    def scan(model=model, **more):
        return hookscope.scan(model, LONG, digits, tokenizer=tokenizer, out=tmp_path / "run", **more)

    for words, arguments in {
        "another model": {"model": tiny(seed=1)},
        "needs 100 different harmless rows": {"harmless": usual * 3},
        "Harmless row 1 has label = 1": {"harmless": LONG, "false_alarms": 0.1},
        "share between 0 and 1": {"harmless": usual, "false_alarms": 5},
        "fit one with watch=0": {"watch": 0},
        "A mean varies far less": {"tokens": "mean"},
        "Say which tokens": {"tokens": "generated"},
    }.items():
        with pytest.raises(HookscopeError, match=words):
            scan(**arguments)
        assert not (tmp_path / "run").exists()
