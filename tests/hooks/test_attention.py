"""Reading and editing attention, against an attention function that is written out by hand."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from all_ways import PROMPTS, SPANS, assert_all_ways_agree
from support import EXACT, HIDDEN, changed, padded, random_ids, said, tiny, tokens_through, worst
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import hookscope
from hookscope import HookscopeError
from hookscope.engine import tree_decoder
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call

FAMILIES = ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"]
HEADS = ["0.1", "1.0", "1.3"]
AttentionMaskInterface.register("by hand", eager_mask)


@contextmanager
def by_hand(model, change, heads, queries, span):
    """For one prompt without a cache."""

    def attend(module, query, key, value, mask, scaling=None, softcap=None, s_aux=None, **_):
        key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
        scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        for block, head in (map(int, name.split(".")) for name in heads):
            if block == module.layer_idx:
                at, scores = (0, head, queries, slice(*span)), scores.clone()
                scores[at] = change(scores[at].clone())
        scores = scores + mask
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1)[..., : key.shape[2]]
        return (weights @ value).transpose(1, 2).contiguous(), weights

    AttentionInterface.register("by hand", attend)
    own, model.config._attn_implementation = model.config._attn_implementation, "by hand"
    try:
        yield
    finally:
        model.config._attn_implementation = own


def eager(model, ids):
    with torch.no_grad():
        return torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions, 1)[0]


def change(scores):
    return 3 * scores + 1


def closed(scores):
    return torch.full_like(scores, -torch.inf)


@pytest.mark.parametrize("family", [*FAMILIES, "lfm2"])
@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_patterns_are_eager_attentions(family, plan, monkeypatch):
    monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 1000)
    model, ids = tiny(family, "eager"), random_ids(45)
    expected = eager(model, ids)
    for tokens, chosen in ("last", [44]), ("last:20", range(25, 45)), ("all", range(45)):
        found = hookscope.attention(model, ids, tokens=tokens, plan=plan, chunk_tokens=16)
        assert found.positions == list(chosen) and found.plan == ("block-wise" if plan == "auto" else plan)
        assert (found.weights - expected[:, chosen]).abs().max() < 1e-5
    some = [found.heads[n] for n in (3, 0)]
    found = hookscope.attention(model, ids, some, "span", span=(3, 9), plan=plan)
    assert found.heads == some and (found.weights - expected[[3, 0], 3:9]).abs().max() < 1e-5


def test_patterns_see_edits_and_run_no_later_block():
    model, ids, vector = tiny(attention="eager"), random_ids(20), torch.linspace(-2, 2, HIDDEN)
    with (
        hookscope.steer(model, layer=1, vector=vector),
        hookscope.edit_attention(model, change, spans=(2, 9), heads=HEADS, tokens="last:7"),
    ):
        found, own = hookscope.attention(model, ids, tokens="all", chunk_tokens=8), eager(model, ids)
    with changed(model.model.layers[0], 0, None, vector.add), by_hand(model, change, HEADS, slice(13, None), (2, 9)):
        expected = eager(model, ids)
    assert (found.weights - expected).abs().max() < 1e-5 and (own - expected).abs().max() < 1e-5
    with tokens_through(model.model.layers[2].mlp) as seen:
        hookscope.attention(model, ids, "1.2")
    assert not seen


@pytest.mark.parametrize(
    ("family", "implementation", "tokens"),
    [("llama", "sdpa", tokens) for tokens in ("all", "last", "from-last")]
    + [(family, "eager", "all") for family in FAMILIES[1:-1]]
    + [("mistral", "sdpa", "last:3")],
)
def test_edit_attention(family, implementation, tokens):
    model = tiny(family, implementation)

    def for_row(n):
        length = len(PROMPTS[n])
        ranges = {"all": (0, None), "last": (length - 1, length), "from-last": (length - 1, None)}
        return by_hand(model, change, HEADS, slice(*ranges.get(tokens, (length - 3, length))), SPANS[n])

    edit = hookscope.edit_attention(model, change, spans=SPANS, heads=HEADS, tokens=tokens)
    assert_all_ways_agree(model, edit, for_row)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_knock_out_in_some_heads(family, on_cpu, monkeypatch):
    monkeypatch.setattr(kernels, "on_cpu", lambda _: on_cpu)
    monkeypatch.setattr(tree_decoder, "SHARED_ON_CPU", 0)
    model = tiny(family)
    edit = hookscope.knock_out(model, spans=SPANS, heads=HEADS)
    assert_all_ways_agree(model, edit, lambda n: by_hand(model, closed, HEADS, slice(SPANS[n][1], None), SPANS[n]))


def test_decoding_on_keys_that_are_held_once(model, monkeypatch):
    monkeypatch.setattr(tree_decoder, "SHARED_ON_CPU", 0)
    prompts = [random_ids(12) + random_ids(n, n) for n in (2, 5)]
    with hookscope.edit_attention(model, change, spans=(2, 14), heads=HEADS, tokens="from-last"):
        found, expected = (hookscope.generate(model, prompts, 8, plan=plan) for plan in ("auto", "padded"))
    assert found == expected != hookscope.generate(model, prompts, 8) and found[0].decoder == "tree"


def test_a_knock_out_stays_closed_under_a_function(model):
    with (
        hookscope.knock_out(model, spans=(2, 5), heads="1.1"),
        hookscope.knock_out(model, spans=(6, 7)),
        hookscope.edit_attention(model, torch.zeros_like, spans=(0, 10)),
    ):
        found = hookscope.attention(model, random_ids(10), ["1.1", "1.2"]).weights[:, 0]
    assert found.tolist() == [
        pytest.approx(np.array(seen) / sum(seen)) for seen in ([1, 1, 0, 0, 0, 1, 0, 1, 1, 1], [1] * 6 + [0, 1, 1, 1])
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("function", [change, closed])
def test_gradients_under_them(family, plan, function):
    model, ids, states = tiny(family, "eager"), random_ids(20), []
    edit = (
        partial(hookscope.edit_attention, function=change, tokens="last:14")
        if function is change
        else hookscope.knock_out
    )
    with edit(model, spans=(2, 6), heads=HEADS):
        found = hookscope.gradients(model, [ids], [[9]], tokens="all", layers=0, plan=plan, chunk_tokens=8)
    assert found.manifest["plan"]["name"] == ("block-wise" if plan == "auto" else "autograd")
    with (
        by_hand(model, function, HEADS, slice(6, None), (2, 6)),
        model.model.layers[0].register_forward_pre_hook(lambda _, args: states.append(args[0])),
    ):
        metric = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[9]
    assert worst(found.layer(0).flatten(), torch.autograd.grad(metric, states)[0].flatten()) < EXACT


def test_rows_share_the_work_before_the_edit_and_only_edited_scores_are_held(model, monkeypatch):
    ids, held, scores = random_ids(40), [], attention_call.scores
    with hookscope.edit_attention(model, change, spans=[(n, n + 1) for n in range(5)], heads="1.2", tokens="last"):
        monkeypatch.setattr(
            "hookscope.hooks.sight.scores", lambda *given: held.append(given[1].shape[:2]) or scores(*given)
        )
        with tokens_through(model.model.layers[0].mlp) as before:
            hookscope.extract(model, [ids] * 5)
        with tokens_through(model.model.layers[1].mlp) as after:
            hookscope.extract(model, [ids] * 5)
    assert (before[-1], after[-1]) == (40, 44) and held == [(5, 1)] * 2


def test_by_role_and_by_text(model, tokenizer):
    chat = [said("user", "ab cd"), said("assistant", "ef")]
    with hookscope.edit_attention(model, closed, spans="cd", heads="1.0", tokens="assistant"):
        found = hookscope.attention(model, chat, "1.0", "user,assistant", tokenizer=tokenizer)
    assert "".join(found.tokens[n] for n in found.positions) == "ab cdef"
    table = found.frame().query("key_token in ('c', 'd')")
    assert table.groupby("query_token").weight.max().gt(0).to_dict() == {"c": True, "d": True, "e": False, "f": False}
    assert found.frame().groupby("query").weight.sum().tolist() == pytest.approx([1] * 7)


def test_what_cannot_be_right_is_refused(model, monkeypatch):
    ids = random_ids(9)
    edit = partial(hookscope.edit_attention, model, spans=(1, 3))
    for words, call in {
        "depends on the other scores": lambda: edit(lambda scores: scores - scores.mean()),
        "on the other scores": lambda: edit(lambda scores: scores / scores.abs().max().clamp(min=20)),
        "or on chance": lambda: edit(torch.rand_like),
        "Return one for each": lambda: edit(torch.sum),
        "no head '1.4'": lambda: edit(change, heads="1.4").__enter__(),
        "no head '0.4'": lambda: hookscope.attention(model, ids, "0.4"),
        "either heads= or layers=": lambda: hookscope.knock_out(model, spans=(1, 3), heads="1.0", layers=1),
        "block 0 .* has no attention": lambda: hookscope.attention(tiny("lfm2"), ids, "0.0"),
        "No block .* has attention": lambda: hookscope.attention(tiny("mamba"), ids),
        "attention interface": lambda: hookscope.attention(tiny("bloom"), ids),
        "bypasses": lambda: hookscope.knock_out(tiny("bloom"), spans=(1, 3), heads="1.0").__enter__(),
    }.items():
        with pytest.raises(HookscopeError, match=words):
            call()
    for function in (
        (lambda scores: scores.numpy() * 2),
        (lambda scores: scores.where(scores.abs() > 0.5, scores.detach())),
    ):
        with edit(function), pytest.raises(HookscopeError, match="gradient is missing or wrong"):
            hookscope.gradients(model, [ids], [[9]])
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(HookscopeError, match="Name fewer with heads="):
        hookscope.attention(model, ids, tokens="all")


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_callers_own_mask_counts_in_each_head(implementation):
    model, ids = tiny(attention=implementation), torch.tensor([random_ids(20)])
    mask = torch.full((1, 4, 20, 20), -1e4).triu(1)
    mask[0, 2, 10:, 5] = -1.5
    with torch.no_grad():
        expected = model(ids, attention_mask=mask).logits
        with hookscope.edit_attention(model, lambda scores: scores, spans=(2, 8)):
            assert worst(model(ids, attention_mask=mask).logits, expected) < EXACT


def test_a_run_is_not_resumed_under_a_function_that_reads_another_value(model, tmp_path):
    def from_file(scores):
        return scores * float((tmp_path / "factor").read_text())

    def extract(factor):
        (tmp_path / "factor").write_text(factor)
        with hookscope.edit_attention(model, from_file, spans=(2, 8)):
            return hookscope.extract(model, PROMPTS, out=tmp_path / "run").tensor()

    assert extract("2").equal(extract("2"))
    with pytest.raises(HookscopeError, match="different run"):
        extract("5")


@pytest.mark.parametrize("by", [1e9, torch.inf])
def test_closing_by_subtraction_has_a_gradient(model, by):
    found = []
    for edit in (
        hookscope.edit_attention(model, lambda scores: scores - by, spans=(2, 5), tokens="last:4"),
        hookscope.knock_out(model, spans=(2, 5)),
    ):
        with edit:
            found.append(hookscope.gradients(model, [random_ids(9)], [[9]], tokens="all", layers=0).tensor().flatten())
    assert worst(*found) < EXACT


def test_a_head_that_sees_nothing_gives_zeros(model):
    with hookscope.edit_attention(model, closed, spans=(0, 9), heads="1.0", tokens="last"):
        heads = hookscope.extract(model, [random_ids(9)], sites="heads")
    assert not heads.unit("1.0").any() and heads.unit("1.1").all()


def test_under_an_attention_without_masks(monkeypatch):
    """As flash attention, it applies a window itself."""

    def maskless(module, query, key, value, mask, sliding_window=None, **more):
        assert mask is None
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        allowed = ((distance >= 0) & (distance < sliding_window))[None, None]
        return AttentionInterface()["sdpa"](module, query, key, value, allowed, **more)

    AttentionInterface.register("with its own window", maskless)
    model, batch = tiny("mistral"), padded([random_ids(30)])
    with by_hand(model, change, HEADS, slice(None), (2, 28)):
        expected = model(**batch).logits.detach()
    model.config._attn_implementation = "with its own window"
    with hookscope.edit_attention(model, change, spans=(2, 28), heads=HEADS):
        assert worst(model(**batch).logits.detach(), expected) < EXACT
    with hookscope.knock_out(model, spans=(2, 4)), pytest.raises(HookscopeError, match="needs a mask"):
        model(**batch)


@pytest.mark.parametrize(("heads", "tokens", "panels"), [(None, "last", 1), (HEADS, "all", 3), (None, "last:2", 1)])
def test_the_plot_and_the_text(model, tokenizer, heads, tokens, panels):
    found = hookscope.attention(model, "a <b>$\\x$" + "c" * 400 * (panels == 1), heads, tokens, tokenizer=tokenizer)
    figure = found.plot()
    drawn = np.array([axes.images[0].get_array() for axes in figure.axes[:-1]])
    expected = found.weights if panels > 1 else found.weights.mean(1)[None]
    assert figure._repr_png_() and len(drawn) == panels and drawn.max(2) == pytest.approx(expected.amax(2).numpy())
    page = found._repr_html_()
    assert page.count("<details") == len(found.heads) and page.count("&lt;") == 2 * len(found.heads)  # <s> and <b>
