import numpy as np
import pytest
from support import HOSTILE, blinded, byte_tokenizer, chat_ids, greedy_by_hand, logprobs_of, tiny, tokens_through

import hookscope
from hookscope import HookscopeError
from hookscope.apps.explain.sources import Context

SENTENCES = ["The owl is 20.", "Dr. Fox is older.", "An eel swims!", "Yaks are slow.", "Bees hum."]
CONTEXT, QUESTION, ANSWER = " ".join(SENTENCES), "How old?", "It is 20. Yes."


def by_deletion(model, tokenizer, sources, answer, gap=" "):
    """[sources, tokens], by the plain forward."""

    def logprobs(kept):
        return logprobs_of(model, chat_ids(tokenizer, f"{gap.join(kept)}\n\n{QUESTION}".lstrip()), answer)

    return np.stack([logprobs(sources) - logprobs(sources[:n] + sources[n + 1 :]) for n in range(len(sources))])


def by_knock_out(model, tokenizer, source, first_block=0):
    ids, answer = chat_ids(tokenizer, f"{CONTEXT}\n\n{QUESTION}"), tokenizer.encode(ANSWER)[1:]
    start = 4 + CONTEXT.index(SENTENCES[source])  # after <s>[u]
    with blinded(model, (start, start + len(SENTENCES[source])), 4 + len(CONTEXT) + 2, range(first_block, 3)):
        hidden = logprobs_of(model, ids, answer)
    return (logprobs_of(model, ids, answer) - hidden).sum()


@pytest.fixture
def attribute(model, tokenizer):
    def run(context=CONTEXT, answer=ANSWER, model=model, **options):
        return hookscope.attribute(model, QUESTION, context, answer, **{"tokenizer": tokenizer} | options)

    return run


@pytest.mark.parametrize("family", ["llama", "mistral", "bloom", "mamba", "lfm2", "qwen3_5_text"])
def test_deletion_is_exact(attribute, tokenizer, family):
    model = tiny(family)
    found = attribute(model=model, method="delete")
    assert found.sources == SENTENCES and found.measured.all() and found.answer == ANSWER
    assert found.per_token == pytest.approx(
        by_deletion(model, tokenizer, SENTENCES, tokenizer.encode(ANSWER)[1:]), abs=1e-4
    )
    assert sorted(found.ranking) == list(range(5))


def test_documents_are_joined_by_blank_lines_and_the_reply_is_the_models(attribute, model, tokenizer):
    documents = ["One. Two.", "Three."]
    reply = greedy_by_hand(model, chat_ids(tokenizer, f"One. Two.\n\nThree.\n\n{QUESTION}"), 8)
    found = attribute(documents, None, method="delete", max_new_tokens=8)
    assert found.answer == tokenizer.decode(reply, skip_special_tokens=True)
    assert found.per_token == pytest.approx(by_deletion(model, tokenizer, documents, reply, "\n\n"), abs=1e-4)


def test_knock_out_and_by_layer_match_a_closed_mask(attribute, tokenizer):
    model = tiny(attention="eager")
    found = attribute(model=model, method="knock-out", by_layer=True)
    assert not found.measured.any()
    assert found.scores == pytest.approx([by_knock_out(model, tokenizer, n) for n in range(5)], abs=1e-3)
    assert [source for source in found.layered if source != found.control] == found.ranking[:3].tolist()
    for source in found.layered:
        expected = [by_knock_out(model, tokenizer, source, block) for block in range(3)]
        assert found.by_layer[source] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["auto", "estimate"])
def test_a_control_was_measured_not_to_matter(attribute, tokenizer, method):
    controls = []
    for spread in 0.05, 0.2, 0.4, 0.6:  # the larger the weights, the more each source matters
        model = tiny(attention="eager", initializer_range=spread)
        found = attribute(model=model, method=method, by_layer=True)
        controls.append(control := found.control)
        assert len(found.layered) == 3 + (control is not None)
        if control is not None:
            deleted = by_deletion(model, tokenizer, SENTENCES, tokenizer.encode(ANSWER)[1:])[control].sum()
            hidden = [by_knock_out(model, tokenizer, control, block) for block in range(3)]
            assert np.abs([deleted, *hidden]).max() < 1
    assert controls[0] is not None and controls[-1] is None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_auto_always_measures_the_best(attribute, tokenizer, family, seed):
    model, sentences = tiny(family, seed=seed), [f"Fact {n} holds." for n in range(12)]
    sentences[3 * seed + 1] = "Z" * 150 + "!"  # so that the model's own reply rests on one source
    reply = greedy_by_hand(model, chat_ids(tokenizer, f"{' '.join(sentences)}\n\n{QUESTION}"), 12, ends=())
    found = attribute(" ".join(sentences), reply, model=model)
    exact = by_deletion(model, tokenizer, sentences, reply).sum(1)
    assert found.ranking[0] == exact.argmax() and found.measured[exact.argmax()]
    assert found.scores[found.measured] == pytest.approx(exact[found.measured], abs=1e-3)
    assert ("without knock-out" in repr(found)) == (family == "lfm2")


def test_where_knock_out_is_impossible(attribute):
    with pytest.raises(HookscopeError, match="cannot honour"):
        attribute(model=tiny("mamba"), method="knock-out")
    model = tiny("mamba")
    with tokens_through(model.backbone.layers[0].norm) as seen, pytest.raises(HookscopeError, match="by_layer"):
        attribute(model=model, by_layer=True)
    assert not seen
    assert attribute(plan="padded").method == "coarse to fine"


def test_parts_of_the_answer(attribute):
    found = attribute()
    assert found.sentences == ["It is 20.", "Yes."]
    assert found.by_sentence[0] == pytest.approx(found.per_token[:, :9].sum(1))
    assert found.by_sentence.sum(0) == pytest.approx(found.scores)
    assert found.scores_for("20") == pytest.approx(found.per_token[:, 6:8].sum(1))
    assert found.scores_for((6, 8)) == pytest.approx(found.scores_for("20"))
    with pytest.raises(HookscopeError, match="not in the answer"):
        found.scores_for("21")


def test_the_views(attribute):
    found = attribute([HOSTILE, "$x^$ costs", "Plain."], HOSTILE, by_layer=True)
    assert "<img" not in found._repr_html_() and "&lt;img" in found._repr_html_()
    assert found.frame().sort_values("rank").source.tolist() == found.ranking.tolist()
    assert f"{found.by_sentence[0].max():.2f}  [{found.by_sentence[0].argmax()}]" in repr(found)
    assert found.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_single_source_is_measured_against_the_bare_question(attribute, model, tokenizer):
    found = attribute("Only this.", by_layer=True)
    assert found.per_token == pytest.approx(
        by_deletion(model, tokenizer, ["Only this."], tokenizer.encode(ANSWER)[1:]), abs=1e-4
    )
    assert found.control is None


def test_chinese_without_a_chat_template(attribute, model):
    tokenizer = byte_tokenizer(chat=False)
    found = attribute("猫是黑的。狗是白的！鸟会飞吗？", "黑的。", tokenizer=tokenizer, method="delete")
    assert found.sources == ["猫是黑的。", "狗是白的！", "鸟会飞吗？"]
    whole, without = (
        logprobs_of(model, tokenizer.encode(f"{text}\n\n{QUESTION}"), tokenizer.encode(" 黑的。")[1:])
        for text in ("猫是黑的。狗是白的！鸟会飞吗？", "猫是黑的。鸟会飞吗？")
    )
    assert found.scores_for("黑")[1] == pytest.approx((whole - without)[1:4].sum(), abs=1e-3)


def test_paragraphs_stay_paragraphs():
    sources = Context.before("?", "One. Two.\n\nThree. Four.")
    assert [sources.without(without)[0].last_question.removesuffix("\n\n?") for without in ([], [1], [2], [0, 3])] == [
        "One. Two.\n\nThree. Four.",
        "One.\n\nThree. Four.",
        "One. Two.\n\nFour.",
        "Two.\n\nThree.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context": " \n"}, "context is empty"),
        ({"context": []}, "context is empty"),
        ({"context": ["One.", ""]}, "Source 1"),
        ({"context": [1]}, "list of texts"),
        ({"context": "Long. " * 400}, "limit is 2,048. Shorten the context"),
        ({"answer": ""}, "answer is empty"),
        ({"method": "guess"}, "method is one of"),
    ],
)
def test_bad_input(attribute, arguments, message):
    with pytest.raises(HookscopeError, match=message):
        attribute(**arguments)
