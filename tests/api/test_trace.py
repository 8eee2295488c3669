import numpy as np
import pytest
import torch
from scipy import stats
from support import EXACT, changed, changed_input, logprobs_of, outputs_of, random_ids, tiny, tokens_through

import hookscope
from hookscope import HookscopeError
from hookscope.api import patching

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


SOURCES = [SOURCE, random_ids(5), random_ids(9)]
TARGETS = [TARGET, random_ids(5, 1), [*random_ids(9)[:8], 5]]
ANSWERS, RIVALS = [ANSWER, [7], [8]], [[20, 50], [9], [9, 10]]
UNITS = {"heads": ("self_attn.o_proj", 8), "neurons": ("mlp.down_proj", 1)}


def metric(model, prompt, n):
    return logprobs_of(model, prompt, ANSWERS[n]).sum() - logprobs_of(model, prompt, RIVALS[n]).sum()


def patched_by_hand(model, site, n, block, unit, share=1.0):
    """The change of pair n's metric, with a unit moved by a share of the way to the source's."""
    name, size = UNITS[site]
    module, found = model.model.layers[block].get_submodule(name), []
    with module.register_forward_pre_hook(lambda _, args: found.append(args[0][0])):
        logprobs_of(model, SOURCES[n], [0])
    length, chosen = len(SOURCES[n]), torch.arange(found[0].shape[1]) // size == unit
    with changed_input(module, 0, length, lambda state: state + share * chosen * (found[0][:length] - state)):
        moved = metric(model, TARGETS[n], n)
    return moved - metric(model, TARGETS[n], n)


@pytest.mark.parametrize(("site", "plan"), [("heads", "block-wise"), ("heads", "padded"), ("neurons", "block-wise")])
def test_units_over_pairs_of_different_lengths(site, plan, monkeypatch):
    monkeypatch.setattr(patching, "_NUMBERS_AT_ONCE", 500)
    monkeypatch.setattr(patching, "_ROWS_AT_ONCE", 7)
    model = tiny(intermediate_size=4)
    traced = hookscope.trace(model, SOURCES, TARGETS, ANSWERS, against=RIVALS, site=site, plan=plan)
    expected = np.reshape([patched_by_hand(model, site, *cell) for cell in np.ndindex(3, 3, 4)], (3, 3, 4))
    assert traced.by_pair == pytest.approx(expected, abs=EXACT) and traced.measured.all() and traced.plan == plan
    assert traced.source_logprob == pytest.approx(np.mean([metric(model, SOURCES[n], n) for n in range(3)]), abs=EXACT)

    best, (block, unit) = traced.top(2).iloc[0], np.unravel_index(np.abs(expected.mean(0)).argmax(), (3, 4))
    interval = stats.ttest_1samp(expected[:, block, unit], 0).confidence_interval()
    assert best.unit == f"{block}.{unit}" and best.unit in repr(traced)
    assert [best.effect, best.low, best.high] == pytest.approx([expected[:, block, unit].mean(), *interval], abs=1e-3)
    assert traced.plot()._repr_png_().startswith(b"\x89PNG") and len(traced.frame()) == 12


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_gradient_gives_the_slope(family):
    model = tiny(family)
    traced = hookscope.trace(model, SOURCES, TARGETS, ANSWERS, against=RIVALS, site="heads", method="gradient")
    model.double()
    for n, unit in np.ndindex(3, 4):
        up, down = (patched_by_hand(model, "heads", n, 1, unit, share) for share in (0.01, -0.01))
        assert traced.by_pair[n, 1, unit] == pytest.approx((up - down) / 0.02, abs=1e-3)
    assert not traced.measured.any() and np.isnan(traced.effect[0]).all() == (family != "llama")


def test_tokens_of_pairs_align_at_their_end(model):
    for method in "patch", "gradient":
        traced = hookscope.trace(model, SOURCES, TARGETS, ANSWERS, against=RIVALS, method=method)
        for n, (source, target) in enumerate(zip(SOURCES, TARGETS)):
            single = hookscope.trace(model, source, target, ANSWERS[n], against=RIVALS[n], method=method)
            assert traced.by_pair[n, :, -len(source) :] == pytest.approx(single.effect, abs=EXACT)
            assert np.isnan(traced.by_pair[n, :, : -len(source)]).all()
    call = {"model": model, "tokens": "all"}
    way = hookscope.extract(prompts=[source], **call).tensor() - hookscope.extract(prompts=[target], **call).tensor()
    slopes = hookscope.gradients(prompts=[target], answers=ANSWERS[2:], against=RIVALS[2:], **call).tensor()
    assert single.effect == pytest.approx((way * slopes).sum(2).T.numpy(), abs=EXACT)


def test_auto_measures_the_largest_and_estimates_the_rest(model):
    exact, estimated, auto = (
        hookscope.trace(model, SOURCES, TARGETS, ANSWERS, against=RIVALS, site="neurons", method=method)
        for method in ("patch", "gradient", "auto")
    )
    assert auto.by_pair == pytest.approx(np.where(auto.measured, exact.by_pair, estimated.by_pair), abs=EXACT)
    assert auto.top(10).measured.all() and auto.measured.sum() < 30
    assert auto.top(3).unit.tolist() == exact.top(3).unit.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": TARGETS[:2]}, "3 sources. Give as many targets"),
        ({"target": TARGET}, "or a list of each"),
        ({"target": [TARGET, TARGET, TARGET]}, "pair 1's source has 5 tokens"),
        ({"method": "exact"}, "method is one of"),
    ],
)
def test_bad_pairs(model, change, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.trace(**{"model": model, "source": SOURCES, "target": TARGETS, "answer": ANSWERS} | change)
