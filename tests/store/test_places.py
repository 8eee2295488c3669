"""The token choices after-first and -turns, where a run's vectors stand, and drift between several vectors a row."""

import numpy as np
import pytest
import torch
from support import EXACT, HIDDEN, REPLIED, TURNS, branching, changed, ids_of_turns, padded, said, states_of, worst

import hookscope
from hookscope import HookscopeError


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_a_mean_for_each_turn_keeps_its_message_through_a_selection_and_a_copy(model, tokenizer, plan, tmp_path):
    states, how = states_of(model, ids_of_turns(tokenizer)), {"tokenizer": tokenizer, "plan": plan, "chunk_tokens": 11}
    acts = hookscope.extract(model, [TURNS[:2], TURNS], tokens="assistant-turns", out=tmp_path / "run", **how)
    assert worst(acts.tensor(), torch.stack([states[tokens].mean(0) for tokens in (REPLIED[0], *REPLIED)])) < EXACT
    assert acts.vectors().to_dict("list") == {"row": [0, 1, 1], "message": [1, 1, 3]}
    acts.select([1, 0]).save(tmp_path / "copy")
    assert hookscope.load(tmp_path / "copy").vectors().to_dict("list") == {"row": [0, 0, 1], "message": [1, 3, 1]}
    with pytest.raises(HookscopeError, match="with -mean"):
        hookscope.probe(acts, [0, 1])
    with pytest.raises(HookscopeError, match="Unknown token choice"):
        hookscope.steer(model, layer=1, vector=torch.ones(HIDDEN), tokens="assistant-turns")


def test_gradients_are_averaged_over_each_turn(model, tokenizer):
    each, turns = (
        hookscope.gradients(model, [TURNS], [[7]], tokens=tokens, layers=1, tokenizer=tokenizer).layer(1)
        for tokens in ("assistant", "assistant-turns")
    )
    assert worst(turns, each.view(2, 3, -1).mean(1)) < EXACT


def test_a_scan_of_turns_scores_a_row_as_its_best(model, tokenizer):
    chats = [[said("user", "Go"), said("assistant", text * 3)] for text in "aAbBcCdD"]
    how = {"tokenizer": tokenizer, "layers": 2}
    probe = hookscope.probe(hookscope.extract(model, chats, tokens="assistant-mean", **how), [0, 1] * 4)
    expected = probe.logits(hookscope.extract(model, [TURNS], tokens="assistant-turns", **how))[:, 1]
    (line,) = hookscope.scan(model, [TURNS], probe, tokens="assistant-turns", tokenizer=tokenizer).frame().itertuples()
    assert line.score == pytest.approx(expected.max(), abs=EXACT) and line.message == [1, 3][expected.argmax()]


def test_where_each_vector_stands(model, tokenizer):
    ids = ids_of_turns(tokenizer)

    def vectors(tokens, **how):
        return hookscope.extract(model, [TURNS], tokens=tokens, layers=0, tokenizer=tokenizer, **how).vectors()

    replied = sum(REPLIED, [])
    expected = {
        "row": [0] * 6,
        "position": replied,
        "message": [1, 1, 1, 3, 3, 3],
        "token_id": [ids[n] for n in replied],
    }
    assert vectors("assistant").to_dict("list") == expected
    assert vectors("all").query("message == 3").position.tolist() == REPLIED[1] and vectors("all").message.isna()[0]
    assert vectors("last").to_dict("list") == {"row": [0], "position": [len(ids) - 1]}
    assert vectors("last:2").token_id.tolist() == ids[-2:] and list(vectors("mean")) == ["row"]
    assert vectors("span", spans=["And"]).position.tolist() == [17, 18, 19]
    assert set(vectors("assistant", max_length=20, truncate="left").message) == {3}  # as the whole conversation counts


def test_after_first_in_every_call(model):
    prompts = [ids for ids in branching() if len(ids) > 1]
    expected = torch.cat([states_of(model, ids)[1:] for ids in prompts])
    acts = hookscope.extract(model, prompts, tokens="after-first")
    with torch.no_grad(), hookscope.capture(model, tokens="after-first") as cap:
        model(**padded(prompts, "left"))
    assert worst(acts.tensor(), expected) < EXACT and worst(cap.activations.tensor(), expected) < EXACT
    assert acts.vectors().equals(cap.activations.vectors()) and len(next(acts.batches(1))) == len(expected)
    with changed(model.model.layers[0], 1, None, torch.tanh):
        edited = torch.stack([states_of(model, ids)[-1] for ids in branching()])
    with hookscope.edit(model, torch.tanh, 1, tokens="after-first"):
        assert worst(hookscope.extract(model, branching()).tensor(), edited) < EXACT
    assert hookscope.attention(model, prompts[1], tokens="after-first").positions == [1, 2, 3, 4]
    assert hookscope.trace(model, [5, 6, 7], [5, 8, 9], [9], "after-first").positions == [1, 2]
    with pytest.raises(HookscopeError, match="Row 5 has no second token"):
        hookscope.extract(model, branching(), tokens="after-first")


def test_a_mean_without_the_first_token(model, tmp_path):
    prompts, how = [ids for ids in branching() if len(ids) > 1], {"tokens": "after-first-mean"}
    expected = torch.stack([states_of(model, ids)[1:].mean(0) for ids in prompts])
    with torch.no_grad(), hookscope.capture(model, **how) as cap:
        model(**padded(prompts, "left"))
    for acts in hookscope.extract(model, prompts, out=tmp_path, **how), cap.activations:
        assert worst(acts.tensor(), expected) < EXACT and list(acts.vectors()) == ["row"]
    assert (
        worst(torch.tensor(hookscope.read(model, prompts, torch.neg, layer=2, **how).values), -expected[:, 2]) < EXACT
    )
    with pytest.raises(HookscopeError, match="Row 5 has no second token"):
        hookscope.extract(model, branching(), **how)


def test_drift_pairs_each_vector(model):
    prompts, records = branching(), [{"name": n} for n in range(7)]
    plain = hookscope.extract(model, prompts, tokens="all", records=records)
    with hookscope.steer(model, layer=2, vector=torch.ones(HIDDEN)):
        steered = hookscope.extract(model, prompts, tokens="all", records=records)
    table = hookscope.drift(plain, steered.select(slice(None, None, -1)), on="name")
    expected = 1 - torch.cosine_similarity(plain.tensor(), steered.tensor(), dim=-1).numpy()
    assert table.pairs == pytest.approx(expected, abs=1e-6)
    assert table["mean"].to_numpy() == pytest.approx(expected.mean(0), abs=1e-6)
    assert np.isnan(table.low).all()  # seven rows are too few, however many tokens they have
    prompts[3] = [*prompts[3][:-1], 4]
    with pytest.raises(HookscopeError, match="Row 3 has other tokens"):
        hookscope.drift(plain, hookscope.extract(model, prompts, tokens="all"))
