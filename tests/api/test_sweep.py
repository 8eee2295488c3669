"""`sweep` against a loop of plain hooks."""

import numpy as np
import pytest
import torch
from support import EXACT, HIDDEN, blocks_of, changed, distributions_of, logprobs_of, random_ids, tokens_through

import hookscope
from hookscope import Direction, HookscopeError, HookscopeWarning

PROMPTS, NEUTRAL = [[10 + n, *random_ids(4, n)] for n in range(10)], [[30, *random_ids(7)], [31, 32, 33]]
ANSWER, RIVAL = [20, 30], [40, 50]
DIRECTION = Direction({0: torch.zeros(HIDDEN), 1: torch.linspace(-1, 1, HIDDEN), 2: torch.linspace(0, 1, HIDDEN)})


def by_hand(model, layer, vector, start):
    def measured():
        metric = [logprobs_of(model, ids, ANSWER).sum() - logprobs_of(model, ids, RIVAL).sum() for ids in PROMPTS]
        return np.array(metric), torch.cat([distributions_of(model, ids) for ids in NEUTRAL])

    before, plain = measured()
    with changed(blocks_of(model)[layer - 1], start, None, lambda states: states + vector):
        after, steered = measured()
    return (after - before).mean(), float((plain.exp() * (plain - steered)).sum(1).mean())


@pytest.mark.parametrize(("plan", "tokens"), [("auto", "all"), ("auto", "after-first"), ("padded", "all")])
def test_each_setting_and_its_control(model, plan, tokens, monkeypatch):
    monkeypatch.setattr("hookscope.api.variants.TREE_TOKENS", 150)
    how = {"against": [RIVAL] * 10, "neutral": NEUTRAL, "scales": [-1, 2], "tokens": tokens, "plan": plan, "seed": 3}
    table = hookscope.sweep(model, DIRECTION, PROMPTS, [ANSWER] * 10, **how).frame()
    assert list(table) == ["layer", "scale", "effect", "low", "high", "kl", "random_effect", "random_kl"]
    assert table[["layer", "scale"]].values.tolist() == [[1, -1], [1, 2], [2, -1], [2, 2]]
    for line in table.itertuples():
        vector = line.scale * DIRECTION[line.layer]
        drawn = torch.tensor(np.random.default_rng([3, line.layer]).standard_normal(HIDDEN)).float()
        control = line.scale * drawn / drawn.norm() * DIRECTION[line.layer].norm()
        expected = [by_hand(model, line.layer, one, tokens != "all") for one in (vector, control)]
        assert [line.effect, line.kl, line.random_effect, line.random_kl] == pytest.approx(
            np.ravel(expected), abs=EXACT
        )
        assert line.low < line.effect < line.high


def test_the_work_before_each_edit_is_shared(model):
    counts = []
    for block in blocks_of(model):
        with tokens_through(block.mlp) as seen:
            for _ in "the proofs", "the work":
                seen.clear()
                hookscope.sweep(model, DIRECTION, [[7]], [[8]], neutral=NEUTRAL, scales=[1, 2, 3])
        counts.append(sum(seen))
    assert counts == [12, 12 * 7, 12 * 13]


def test_the_best_setting(model):
    toward = model.lm_head.weight[20].detach() * 4
    found = hookscope.sweep(model, {2: toward, 3: toward}, PROMPTS, [[20]] * 10, scales=[0.5, 1, 4])
    table = found.frame()
    limit = table.kl.median()
    line = table.loc[table[table.kl <= limit].effect.idxmax()]
    assert line.effect < table.effect.max()
    assert {layer: vector.tolist() for layer, vector in found.best(limit).items()} == {
        line.layer: (line.scale * toward).tolist()
    }
    with pytest.raises(HookscopeError, match=f"the least is {table.kl.min():.3g}"):
        found.best(table.kl.min() / 2)
    curve = found.plot().axes[0].lines[0]
    assert curve.get_xydata().tolist() == table[table.layer == 2][["kl", "effect"]].values.tolist()
    with pytest.warns(HookscopeWarning, match="does no better than the control"):
        hookscope.sweep(model, {3: -toward}, PROMPTS, [[20]] * 10).best(np.inf)


def test_neutral_texts_that_steering_would_not_touch_are_refused(model, tokenizer):
    with pytest.raises(HookscopeError, match="their KL would be zero"):
        hookscope.sweep(model, DIRECTION, ["Hi"], ["Yes"], tokens="assistant", chat=True, tokenizer=tokenizer)
