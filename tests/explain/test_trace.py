import numpy as np
import pytest
from support import EXACT, changed, logprobs_of, outputs_of, random_ids, tiny, tokens_through

import hookscope
from hookscope import HookscopeError

SOURCE, ANSWER = random_ids(7), [20, 30, 40]
TARGET = [*SOURCE[:2], 9, *SOURCE[3:]]


def by_hand(model, modules, source, target, pairs):
    states, expected = outputs_of(model, source, modules), np.zeros((len(modules), len(pairs)))
    for layer, n in np.ndindex(expected.shape):
        taken, patched = pairs[n]
        with changed(modules[layer], patched, patched + 1, lambda _, state=states[taken, layer]: state):
            expected[layer, n] = logprobs_of(model, target, ANSWER).sum()
    return expected


@pytest.mark.parametrize(("family", "plan"), [("llama", "auto"), ("llama", "padded"), ("qwen3_5_text", "auto")])
def test_every_layer_and_token(family, plan):
    model = tiny(family)
    modules = [model.model.embed_tokens, *model.model.layers]
    traced = hookscope.trace(model, SOURCE, TARGET, ANSWER, plan=plan)
    assert traced.logprob == pytest.approx(
        by_hand(model, modules, SOURCE, TARGET, [(n, n) for n in range(7)]), abs=EXACT
    )
    assert traced.restored[0, [0, 2]] == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(("site", "module"), [("attn", "self_attn"), ("mlp", "mlp")])
@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"tokens": "last"}, [(6, 9)]),
        ({"tokens": "span", "spans": [(1, 3), (4, 6)]}, [(1, 4), (2, 5)]),
        ({"tokens": "span-last", "spans": [(1, 3), (4, 9)]}, [(2, 8)]),
    ],
)
def test_prompts_of_different_lengths(model, site, module, options, pairs):
    target, modules = random_ids(10), [getattr(block, module) for block in model.model.layers]
    traced = hookscope.trace(model, SOURCE, target, ANSWER, site=site, **options)
    assert traced.logprob == pytest.approx(by_hand(model, modules, SOURCE, target, pairs), abs=EXACT)
    assert traced.layers == [1, 2, 3]


def test_all_tokens_need_equal_lengths(model):
    with pytest.raises(HookscopeError, match="equal length, but the source has 7 tokens and the target 3"):
        hookscope.trace(model, SOURCE, TARGET[:3], ANSWER)


def test_a_variant_runs_from_its_token_and_block_on(model):
    source, target = random_ids(40), random_ids(40, 1)
    with tokens_through(model.model.layers[0].mlp) as seen:
        hookscope.trace(model, [5], [6], [7], "last")
        seen.clear()
        hookscope.trace(model, source, target, [7], "last")
    assert sum(seen) == 3 * 40 + 1  # the source twice, the target, and the one patch at layer 0


def test_the_views(model, tokenizer):
    traced = hookscope.trace(model, "a $b", "c $b", "!", tokenizer=tokenizer)
    assert traced.frame().pivot(index="layer", columns="position", values="logprob").to_numpy() == pytest.approx(
        traced.logprob
    )
    assert traced.tokens == ["<s>", "c", " ", "$", "b"] and "4 layers × 5 tokens" in repr(traced)
    assert traced.plot()._repr_png_().startswith(b"\x89PNG")
