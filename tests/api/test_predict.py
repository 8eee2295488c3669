"""`predict` against the plain forward."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    EXACT,
    HIDDEN,
    HOSTILE,
    REPLIED,
    TURNS,
    blocks_of,
    branching,
    byte_tokenizer,
    changed,
    distributions_of,
    ids_of_turns,
    random_ids,
    tiny,
    tokens_through,
)

import hookscope
from hookscope import HookscopeError
from hookscope.engine.blockwise import run_together

VECTOR = torch.linspace(-1, 1, HIDDEN)


def near(expected):
    return pytest.approx(np.asarray(expected), abs=EXACT, nan_ok=True)


def kl(first, second):
    return (first.exp() * (first - second)).sum(1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "bloom", "granite"])
def test_each_line_is_that_of_the_plain_forward(family):
    more = {"gemma2": {"final_logit_softcapping": 1.5}, "granite": {"logits_scaling": 3.0}}.get(family, {})
    model, prompts = tiny(family, "eager", **more), branching()
    found = hookscope.predict(model, prompts, top=3, chunk_tokens=16)
    lines = found.frame()
    assert found.plan == ("padded" if family == "bloom" else "block-wise")
    assert list(lines) == [
        "row",
        "position",
        "message",
        "role",
        "token",
        "logprob",
        "rank",
        "entropy",
        "top",
        "top_logprob",
    ]
    for n, ids in enumerate(prompts):
        expected, own = distributions_of(model, ids), lines[lines.row == n]
        at_tokens = expected[range(len(ids) - 1), ids[1:]]
        assert own.position.tolist() == list(range(1, len(ids) + 1)) and own.token.tolist() == [*ids[1:], None]
        assert own.logprob.to_numpy() == near([*at_tokens, np.nan])
        assert own["rank"][:-1].tolist() == (1 + (expected[:-1] > at_tokens[:, None]).sum(1)).tolist()
        assert own.entropy.to_numpy() == near(-(expected.exp() * expected).sum(1))
        assert found.top_ids[own.index].tolist() == expected.topk(3).indices.tolist()
        assert found.top_logprobs[own.index] == near(expected.topk(3).values)
        assert found.loss[n] == near(-at_tokens.mean())


def test_the_choices_of_tokens(model, tokenizer):
    expected, ids = distributions_of(model, ids_of_turns(tokenizer)), ids_of_turns(tokenizer)
    ends = {"next": [len(ids)], "last:2": [len(ids) - 2, len(ids) - 1], "after-first": list(range(1, len(ids)))}
    for tokens, positions in {**ends, "assistant": sum(REPLIED, [])}.items():
        lines = hookscope.predict(model, [TURNS], tokens, tokenizer=tokenizer).frame()
        assert lines.position.tolist() == positions
        assert lines.top_logprob.to_numpy() == near(expected[np.subtract(positions, 1)].amax(1))
    assert "".join(lines.token) == "YesNo." and lines.message.tolist() == [1] * 3 + [3] * 3
    assert set(lines.role) == {"assistant"}
    spanned = hookscope.predict(model, ["It is noon."], "span", spans=["noon"], tokenizer=tokenizer)
    assert spanned.logprob == near(
        hookscope.score(model, [tokenizer.encode("It is ")], ["noon"], tokenizer=tokenizer).per_token[0]
    )
    for tokens, remedy in ("last", "tokens='next'"), ("assistant-turns", "groupby"):
        with pytest.raises(HookscopeError, match=remedy):
            hookscope.predict(model, [TURNS], tokens, tokenizer=tokenizer)


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_versus_an_edit_inside_another(model, plan):
    """Each edit has a vector for each row, and the outer one acts on both sides."""
    prompts, (first, second, _) = branching(), blocks_of(model)
    vectors = torch.randn(len(prompts), HIDDEN)
    with hookscope.steer(model, layer=1, vector=vectors, tokens="last"):
        found = hookscope.predict(model, prompts, versus=hookscope.steer(model, layer=2, vector=-vectors), plan=plan)
    lines = found.frame()
    for n, ids in enumerate(prompts):
        with changed(first, -1, None, lambda states, n=n: states + vectors[n]):
            plain = distributions_of(model, ids)
            with changed(second, 0, None, lambda states, n=n: states - vectors[n]):
                steered = distributions_of(model, ids)
        own = lines[lines.row == n]
        assert own.kl.to_numpy() == near(kl(plain, steered)) and own.top_versus.tolist() == steered.argmax(1).tolist()
        assert own.logprob_versus.to_numpy() == near([*steered[range(len(ids) - 1), ids[1:]], np.nan])
        assert own.top_logprob.to_numpy() == near(plain.amax(1))


def test_versus_an_edit_after_the_blocks(model):
    ids = random_ids(9)
    found = hookscope.predict(model, [ids], versus=hookscope.steer(model, layer=-1, vector=VECTOR, site="final"))
    plain = distributions_of(model, ids)
    with changed(model.model.norm, 0, None, lambda states: states + VECTOR):
        assert found.kl == near(kl(plain, distributions_of(model, ids)))


def test_no_rows_logits_are_held_whole_under_an_edit_of_the_final_norm(model, monkeypatch):
    monkeypatch.setattr("hookscope.model.head._LOGITS_ON_CPU", 1)
    edit = hookscope.steer(model, layer=-1, vector=VECTOR, site="final")
    with tokens_through(model.lm_head) as seen:
        for _ in "the proofs", "the work":
            seen.clear()
            hookscope.predict(model, [random_ids(100)], versus=edit)
    assert max(seen) == 32 and sum(seen) == 200


def test_the_work_before_an_edit_and_on_shared_text_is_done_once(model, monkeypatch):
    monkeypatch.setattr("hookscope.api.variants.TREE_TOKENS", 256)
    monkeypatch.setattr("hookscope.engine.engine.TREE_TOKENS", 256)
    prompts, edit = [[n, *random_ids(49, n)] for n in range(10, 22)], hookscope.steer(model, layer=2, vector=VECTOR)

    def tokens(module, prompts, **how):
        with tokens_through(module) as seen:
            for _ in "the proofs", "the work":
                seen.clear()
                hookscope.predict(model, prompts, **how)
        return sum(seen)

    assert [tokens(block.mlp, prompts, versus=edit) for block in blocks_of(model)] == [600, 600, 1200]
    assert tokens(model.lm_head, [[*prompts[0], n] for n in range(10, 30)]) == 49 + 20 + 20


def test_versus_another_model_and_streamed_weights(saved):
    other, prompts = tiny("gpt2"), branching()
    found = hookscope.predict(saved, prompts, versus=other, stream_weights=True)
    expected = [kl(distributions_of(tiny(), ids), distributions_of(other, ids)) for ids in prompts]
    assert found.kl == near(torch.cat(expected))
    assert hookscope.predict(tiny(), prompts, versus=saved).kl == near(np.zeros(len(found.kl)))
    assert torch.is_grad_enabled()


def test_tokens_that_neither_side_can_give_add_nothing(model):
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(260).index_fill(0, torch.arange(3), -torch.inf))
    found = hookscope.predict(model, [[5, 6, 7]], versus=hookscope.steer(model, layer=1, vector=VECTOR))
    plain = distributions_of(model, [5, 6, 7])[:, 3:]
    assert found.entropy == near(-(plain.exp() * plain).sum(1)) and np.isfinite(found.kl).all()


def test_what_is_refused_at_the_start(model, saved, tmp_path, monkeypatch):
    other = byte_tokenizer()
    other.save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text((tmp_path / "tokenizer.json").read_text().replace("<unk>", "<what>"))
    for versus, message in [
        (tiny(vocab_size=300), "260 and 300 tokens"),
        (tmp_path, "token 3 is '<unk>' to one and '<what>'"),
        (hookscope.steer(model, layer=1, vector=VECTOR), "of another model"),
        (VECTOR, "is an edit"),
        (tiny(max_position_embeddings=2), "takes 2"),
    ]:
        with pytest.raises(HookscopeError, match=message):
            hookscope.predict(saved, ["Hello"], versus=versus)
    with pytest.raises(HookscopeError, match="Row 0 has logits that are not finite"):
        hookscope.predict(model, [[5, 6]], versus=hookscope.edit(model, lambda states: states / 0, 1))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(HookscopeError, match="smaller top="):
        hookscope.predict(model, [[5, 6, 7]], top=100)


def test_what_a_person_sees(model, tokenizer):
    edit = hookscope.steer(model, layer=1, vector=VECTOR)
    found = hookscope.predict(model, [f"$é{HOSTILE}", *["Hi"] * 20], versus=edit, tokenizer=tokenizer)
    assert found.frame().token[:3].tolist() == ["$", "é", "é"]
    assert f"mean KL {found.kl.mean():.3g}" in repr(found) and len(repr(found)) < 100
    page = found._repr_html_()
    assert "<img" not in page and f"KL {found.kl[0]:.3g}" in page and "first 12 of 21 rows" in page
    figure = found.plot(row=1)
    assert figure.axes[1].lines[0].get_ydata() == near(found.kl[found.offsets[1] : found.offsets[2]])
    assert found.plot()._repr_png_()


def test_a_reply_has_its_logprobs_and_scores_a_frame(model):
    prompts = branching()[:3]
    for temperature in 0, 2:
        replies = hookscope.generate(model, prompts, 5, temperature=temperature, seed=1)
        for ids, reply in zip(prompts, replies):
            expected = distributions_of(model, ids + reply.ids)[len(ids) - 1 : -1]
            assert reply.logprobs == near(expected[range(len(reply.ids)), reply.ids])
    scores = hookscope.score(model, prompts, [[5, 6], [7], [8]], against=[[9]] * 3)
    assert scores.frame().to_dict("list") == {
        "row": [0, 1, 2],
        "logprob": scores.logprob.tolist(),
        "tokens": [2, 1, 1],
        "greedy": scores.greedy.tolist(),
        "difference": scores.difference.tolist(),
    }


def test_streamed_weights_go_through_all_groups_at_once(saved, monkeypatch):
    monkeypatch.setattr("hookscope.api.variants.TREE_TOKENS", 20)
    model, prompts = hookscope.load_model(saved, stream_weights=True), [random_ids(9, n) for n in range(5)]
    edit = hookscope.steer(model, layer=1, vector=VECTOR)
    expected = hookscope.predict(plain := tiny(), prompts, versus=hookscope.steer(plain, layer=1, vector=VECTOR))
    with mock.patch("hookscope.engine.engine.run_together", wraps=run_together) as passes:
        assert hookscope.predict(model, prompts, versus=edit).kl == near(expected.kl)
    assert [len(call.args[1]) for call in passes.call_args_list] == [5]
