"""`attribute` on a conversation or on the caller's own prompt, and its citations."""

import dataclasses

import numpy as np
import pytest
from support import byte_tokenizer, logprobs_of, read_csv, tiny, write_lines
from tokenizers import models

import hookscope
from hookscope import HookscopeError
from hookscope.apps.explain import views
from hookscope.apps.explain.citations import Group

CHAT = [
    {"role": "system", "content": "Be brief. Praise the owl."},
    {"role": "user", "content": "Ages?"},
    {"role": "tool", "content": '{"owl": 20, "fox": 3}'},
    {"role": "user", "content": "- owl\n- fox"},
]
REPLY = "It is 20. A fine owl!"
LOG = [*CHAT, {"role": "assistant", "content": REPLY}]


def by_deletion(model, tokenizer, messages, places, answer=REPLY, **settings):
    def logprobs(chat):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **settings)
        return logprobs_of(model, ids, tokenizer.encode(answer)[1:])

    def without(n, start, stop):
        text = messages[n]["content"]
        return [*messages[:n], messages[n] | {"content": text[:start] + text[stop:]}, *messages[n + 1 :]]

    return np.stack([logprobs(messages) - logprobs(without(*place)) for place in places])


@pytest.mark.parametrize(
    ("sources", "texts"),
    [
        ("sentences", ["Be brief.", "Praise the owl.", "Ages?", '{"owl": 20,', '"fox": 3}', "- owl", "- fox"]),
        ("messages", [message["content"] for message in CHAT]),
        (["fox", "fox", " Praise"], ["fox", "fox", " Praise"]),
    ],
)
def test_deletion_is_exact(model, tokenizer, sources, texts):
    found = hookscope.attribute(model, LOG, sources=sources, method="delete", tokenizer=tokenizer)
    assert found.sources == texts == [CHAT[n]["content"][start:stop] for n, start, stop in found.places]
    assert len(set(found.places)) == len(texts) and found.roles == [CHAT[n]["role"] for n, _, _ in found.places]
    assert found.answer == REPLY and found.messages == CHAT
    assert found.per_token == pytest.approx(by_deletion(model, tokenizer, CHAT, found.places), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "bloom"])
def test_each_sentences_best_source_is_measured(tokenizer, family):
    model = tiny(family)
    found = hookscope.attribute(model, CHAT, answer=REPLY, tokenizer=tokenizer)
    exact = by_deletion(model, tokenizer, CHAT, found.places)
    assert found.per_token[found.measured] == pytest.approx(exact[found.measured], abs=1e-3)
    assert found.measured[found.by_sentence.argmax(1)].all() and len(found.citations) == 2
    assert all(found.measured[cited[0]] for cited in found.citations if cited)


def test_tools_reach_the_template_and_thoughts_stay_thoughts(model):
    tokenizer, tools = byte_tokenizer(), [{"type": "function", "function": {"name": "age"}}]
    tokenizer.chat_template = (
        "{{ tools|tojson }}{% for m in messages %}[{{ m.content.split('</think>')[-1]|tojson }}]{% endfor %}:"
    )
    chat = [{"role": "assistant", "content": '<think>Hm. So.</think>Say "owl".\nOr not.'}, CHAT[1]]
    log = [*chat, {"role": "assistant", "content": f"<think>Well.</think>{REPLY}"}]
    found = hookscope.attribute(model, log, tools=tools, method="knock-out", tokenizer=tokenizer)
    assert found.sources == ["Hm.", "So.", 'Say "owl".', "Or not.", "Ages?"] and found.answer == REPLY
    assert (np.abs(found.scores) > 1e-4).tolist() == [False, False, True, True, True]


def test_a_text_without_the_template_is_scored_as_written(model, tokenizer):
    found = hookscope.attribute(
        model,
        "A: Owls hoot.",
        answer="Yes",
        sources=["A: Owls", " hoot."],
        chat=False,
        method="delete",
        tokenizer=tokenizer,
    )
    whole, *rest = (
        logprobs_of(model, tokenizer.encode(text), tokenizer.encode("Yes")[1:]).sum()
        for text in ("A: Owls hoot.", " hoot.", "A: Owls")
    )
    assert found.places == [(0, 0, 7), (0, 7, 13)] and found.scores == pytest.approx(whole - np.array(rest), abs=1e-4)
    only = hookscope.attribute(model, "Owls hoot.", answer="Yes", chat=False, tokenizer=tokenizer)
    assert only.logprob - only.scores[0] == pytest.approx(
        logprobs_of(model, [1], tokenizer.encode("Yes")[1:]).sum(), abs=1e-4
    )


def test_a_long_log_loses_its_oldest_turns(model, tokenizer):
    with pytest.raises(HookscopeError, match="limit is 85.*--truncate left"):
        hookscope.attribute(model, LOG, max_length=85, tokenizer=tokenizer)
    found = hookscope.attribute(model, LOG, method="delete", max_length=85, truncate="left", tokenizer=tokenizer)
    assert [n for n, _, _ in found.places] == [0, 0, 3, 3] and "oldest messages were left out (2)" in repr(found)
    places = [(min(n, 1), start, stop) for n, start, stop in found.places]
    assert found.per_token == pytest.approx(by_deletion(model, tokenizer, CHAT[::3], places), abs=1e-4)


def test_a_reply_says_why_it_was_cut_off(model, tokenizer):
    length = len(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False))
    for cause, options in ("limit", {"max_new_tokens": 5}), ("window", {"max_length": length + 5}):
        found = hookscope.attribute(model, CHAT, tokenizer=tokenizer, **options)
        assert found.cut_off == cause and cause in found.remarks[0] and found.remarks[0] in repr(found)


def test_the_system_message_is_measured_beside_a_context(model, tokenizer):
    found = hookscope.attribute(model, "Age?", "It is 20.", REPLY, system="Be brief.", tokenizer=tokenizer)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It is 20.\n\nAge?"}]
    assert found.without_system == pytest.approx(by_deletion(model, tokenizer, chat, [(0, 0, 9)])[0], abs=1e-4)
    assert found.places == [(1, 0, 9)]
    found.per_token[:], found.without_system[:] = 0.0, 0.0
    found.per_token[0, 0], found.without_system[-1] = 9.0, 4.0
    assert "matters more than the best source: without it, “A fine owl!” loses 4.0 nats, against 0.0" in repr(found)
    found.per_token[0, -1] = 5.0
    assert "system message" not in repr(found)


@pytest.fixture
def planted(model, tokenizer):
    """The number rests on source 3, and the praise on nothing."""
    found = hookscope.attribute(model, LOG, method="delete", tokenizer=tokenizer)
    losses = np.zeros_like(found.per_token)
    losses[3, 6:8], losses[5, 0], losses[0, 1], losses[1, -1] = 4.0, 3.5, 1.0, 0.9
    return dataclasses.replace(found, per_token=losses, used=True, groups=[], together=[])


def test_citations_and_their_views(planted):
    assert planted.citations == [[3, 5], []]
    frame = planted.sentence_frame()
    assert list(frame)[:6] == ["sentence", "source", "role", "text", "score", "measured"]
    assert frame.iloc[0, :6].tolist() == [0, 3, "tool", '{"owl": 20,', 8.0, True] and frame.iloc[2, 1:].isna().all()
    assert repr(planted).splitlines()[:8] == [
        "It is 20.",
        "      ███",
        '  rests on     8.00  [3] tool: {"owl": 20,',
        "  and on       3.50  [5] user: - owl",
        "",
        "A fine owl!",
        "  rests on no source",
        "  nearest      0.90  [1] system: Praise the owl.",
    ]
    assert f'{views.tint(8)}; border-radius: 3px" title="gains 8.0 nats">20.<' in planted._repr_html_()
    assert "support" not in repr(planted) + planted._repr_html_()


def test_a_sentence_may_rest_on_copies(planted):
    planted.groups = [Group([1, 6], np.r_[np.zeros(20), 7.0])]
    assert planted.citations == [[3, 5], [1, 6]] and "together     7.00" in repr(planted)


def test_where_a_source_is_read_counts_from_the_peak(planted):
    planted.by_layer = np.tile([0.6, 2.0, 5.8, 5.8, 0.5, 0.5, 0.3, 0.0], (7, 1))
    assert planted.read_in(3) == (3, 3)


def test_noise_gets_no_range_of_blocks(planted):
    """Sources 3 and 5 are cited, and the others are not."""
    planted.by_layer = np.outer([2.0, 0.01, 0.7, 2.0, 3.5, 0.7, np.nan], [1, 1, 0])
    assert [planted.read_in(n) for n in range(7)] == [None, None, None, (1, 1), (1, 1), None, None]
    assert planted.frame().first_block.notna().tolist() == [False, False, False, True, True, False, False]


def test_a_stored_control_that_has_an_effect_is_no_control(planted):
    for peak, control in (0.4, 6), (8.8, None):
        stored = planted.to_json() | {"by_layer": [[peak, 0, 0]] * 7, "control": 6}
        assert type(planted).from_json(stored).control == control


def test_a_character_of_several_tokens_keeps_its_whole_score(model):
    tokenizer = byte_tokenizer()
    vocabulary = {name: n for name, n in tokenizer.get_vocab().items() if name != "~"}
    tokenizer.backend_tokenizer.model = models.BPE(vocabulary | {"Ġð": tokenizer.get_vocab()["~"]}, [("Ġ", "ð")])
    found = hookscope.attribute(model, "Sign?", "It is 🦉. Fine.", "An 🦉!", "delete", tokenizer=tokenizer)
    assert len(found.tokens) == 7 and "".join(found.tokens) == "An 🦉!"
    assert found.scores_for("🦉") == pytest.approx(found.per_token[:, 2:6].sum(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": ["eel"]}, "Source 0, 'eel', is not in the prompt"),
        ({"sources": ["Be brief.", "brief"]}, "overlaps another"),
        ({"sources": "words"}, "sources is 'sentences'"),
        ({"sources": "messages", "context": "One."}, "Leave out the context"),
        ({"context": "One."}, "A conversation goes without a context"),
        ({"system": "Hi"}, "system message of its own"),
        ({"question": LOG[-1:]}, "the only one"),
        ({"question": "Half \ud83e."}, "lone surrogate"),
        ({"question": "Why?", "context": "Half \ud83e."}, "lone surrogate"),
        ({"question": [5, 6]}, "or a list of messages"),
    ],
)
def test_bad_input(model, tokenizer, arguments, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.attribute(model, **{"question": LOG, "tokenizer": tokenizer} | arguments)


def test_a_file_of_logs(cli, saved, tmp_path):
    shared_gpt = [{"from": "human", "value": "Am 2. Juni. Ja?"}, {"from": "gpt", "value": "Ja."}]
    rows = [
        {"id": "owl", "messages": LOG, "answer": "20"},
        {"id": "june", "messages": shared_gpt},
        {"id": "own", "messages": CHAT},
        {"id": "silent", "messages": [*CHAT, {"role": "assistant", "content": None}]},
    ]
    words = "attribute", write_lines(tmp_path / "logs.jsonl", rows), "--model", saved, "--out", tmp_path / "run"
    printed = cli(*words, "--language", "de", "--max-new-tokens", 3)
    assert "Right replies: 1 of 4" in printed and "1 of 4 had nothing to explain" in printed
    cited, expected = read_csv(tmp_path / "run" / "citations.csv"), hookscope.attribute(saved, LOG, language="de")
    assert list(cited[0])[:8] == ["task", "sentence", "reply", "source", "role", "text", "score", "measured"]
    assert [(row["reply"], row["source"]) for row in cited if row["task"] == "owl"] == [
        (text, str(source)) for text, own in zip(expected.sentences, expected.citations) for source in own or [""]
    ]
    sources = read_csv(tmp_path / "run" / "attribution.csv")
    assert [row["text"] for row in sources if row["task"] == "june"] == ["Am 2. Juni.", "Ja?"]
    changed = cli(*words, "--max-new-tokens", 3, "--sources", "messages", "--truncate", "left", fails=True)
    assert "sources, language, truncate changed" in changed


def test_a_blank_passage_keeps_its_number(cli, saved, tmp_path):
    row = {"prompt": "Who?", "context": ["One.", " ", None, "Two."], "answer": "Two"}
    words = "--model", saved, "--out", tmp_path / "run", "--explain", "answer", "--method", "delete"
    cli("attribute", write_lines(tmp_path / "tasks.jsonl", [row]), *words, "--max-new-tokens", 1)
    one, two = hookscope.attribute(saved, "Who?", ["One.", "Two."], "Two", "delete").scores
    scores = [float(row["score"]) for row in read_csv(tmp_path / "run" / "attribution.csv")]
    assert scores == pytest.approx([one, 0, 0, two], abs=1e-4)
