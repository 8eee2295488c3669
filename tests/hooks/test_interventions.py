"""Each intervention, through every way of running a model, against plain hooks on each prompt alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from all_ways import ANSWER, PROMPTS, SPANS, assert_all_ways_agree
from support import (
    EXACT,
    HIDDEN,
    alone,
    blinded,
    changed,
    changed_input,
    greedy_by_hand,
    logprobs_of,
    padded,
    random_ids,
    tiny,
    tokens_through,
    worst,
)

import hookscope
from hookscope import HookscopeError
from hookscope.api.edits import edit_targets, intervening
from hookscope.hooks.edits import Edit
from hookscope.model.blocks import find_stack

VECTORS = torch.randn(4, HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("site", ["resid", "attn", "mlp"])
@pytest.mark.parametrize("tokens", ["all", "last", "last:3", "from-last", "span", "span-last"])
def test_steer(model, tokens, site):
    block = model.model.layers[1]

    def by_hand(n):
        length, (start, stop) = len(PROMPTS[n]), SPANS[n]
        ranges = {"all": (0, None), "last": (length - 1, length), "last:3": (length - 3, length)}
        ranges |= {"from-last": (length - 1, None), "span": (start, stop), "span-last": (stop - 1, stop)}
        module = {"resid": block, "attn": block.self_attn, "mlp": block.mlp}[site]
        return changed(module, *ranges[tokens], lambda state: state + 2 * VECTORS[n])

    spans = SPANS if "span" in tokens else None
    steering = hookscope.steer(model, layer=2, vector=VECTORS, scale=2, tokens=tokens, spans=spans, site=site)
    assert_all_ways_agree(model, steering, by_hand)


def squashed(states):
    return states.tanh() * states.norm(dim=-1, keepdim=True) / 3


@pytest.mark.parametrize(
    ("site", "layer", "module"),
    [
        ("resid", 2, "model.layers.1"),
        ("mlp", 3, "model.layers.2.mlp"),
        ("*.k_proj", 3, "model.layers.2.self_attn.k_proj"),
        ("model.layers.1", None, "model.layers.1"),
        (hookscope.Site("*.post_attention_layernorm", "input"), 1, "model.layers.0.post_attention_layernorm"),
        ("*.self_attn:input", 2, "model.layers.1.input_layernorm"),
    ],
)
@pytest.mark.parametrize("tokens", ["all", "span"])
def test_edit_with_a_function(model, site, layer, module, tokens):
    module, spans = model.get_submodule(module), SPANS if tokens == "span" else None
    hook = changed_input if site.endswith("layernorm:input") else changed
    editing = hookscope.edit(model, squashed, layer=layer, site=site, tokens=tokens, spans=spans)
    assert_all_ways_agree(model, editing, lambda n: hook(module, *(spans[n] if spans else (0, None)), squashed))


@pytest.mark.parametrize(("site", "module"), [("final", "model.norm"), ("lm_head",) * 2, ("model.embed_tokens",) * 2])
def test_an_edit_outside_the_blocks_reaches_the_logits(model, site, module):
    with changed(model.get_submodule(module), 0, None, torch.cos):
        logprobs, reply = logprobs_of(model, PROMPTS[0], ANSWER), greedy_by_hand(model, PROMPTS[0], 3)
    with hookscope.edit(model, torch.cos, site=site):
        scores = hookscope.score(model, PROMPTS, [ANSWER] * 4)
        assert scores.per_token[0] == pytest.approx(logprobs, abs=EXACT) and scores.plan == "padded"
        assert hookscope.generate(model, PROMPTS, 3)[0].ids == reply
    assert hookscope.score(model, PROMPTS, [ANSWER] * 4).plan == "block-wise"


@pytest.mark.parametrize("site", ["final_layer_norm", "project_out", "project_in"])
def test_so_does_one_of_a_module_that_is_listed_before_the_blocks(site):
    """The first two run after them."""
    model, site, ids = tiny("opt", word_embed_proj_dim=16), f"model.decoder.{site}", PROMPTS[0]
    block, zeros = model.model.decoder.layers[0], torch.zeros(HIDDEN, requires_grad=True)
    with changed(model.get_submodule(site), 0, None, lambda states: states.clone().cos()):
        logprobs, reply = logprobs_of(model, ids, ANSWER), greedy_by_hand(model, ids, 3)
        with changed(block, len(ids) - 1, None, lambda states: states + zeros), torch.enable_grad():
            model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[ANSWER[0]].backward()
    with (editing := hookscope.edit(model, torch.cos, site=site)):
        assert hookscope.score(model, PROMPTS, [ANSWER] * 4).per_token[0] == pytest.approx(logprobs, abs=EXACT)
        assert hookscope.generate(model, PROMPTS, 3)[0].ids == reply
        assert worst(hookscope.gradients(model, [ids], [ANSWER[:1]]).layer(1)[0], zeros.grad) < EXACT
    found = hookscope.predict(model, [ids + ANSWER], "after-first", versus=editing).frame()
    assert found.logprob_versus[-len(ANSWER) :].to_numpy() == pytest.approx(logprobs, abs=EXACT)


def test_a_glob_without_a_layer_is_edited_wherever_it_matches():
    model = tiny("lfm2")
    with (
        changed(model.model.layers[0].conv.in_proj, 0, None, squashed),
        changed(model.model.layers[2].conv.in_proj, 0, None, squashed),
    ):
        expected = alone(model, PROMPTS)
    with hookscope.edit(model, squashed, site="*.conv.in_proj"):
        assert worst(hookscope.extract(model, PROMPTS, chunk_tokens=7).tensor(), expected) < EXACT


def test_a_new_kind_of_intervention_needs_only_its_own_class(model):
    """As docs/development.md describes it."""

    @dataclass(eq=False, kw_only=True)
    class Clamp(Edit):
        limit: float

        def changed(self, states, slots):
            return states.clamp(-self.limit, self.limit)

    stack = find_stack(model)
    clamping = intervening(stack, [Clamp(limit=0.3, **one) for one in edit_targets(stack, 2, "span", SPANS, "resid")])
    by_hand = partial(changed, model.model.layers[1], change=lambda state: state.clamp(-0.3, 0.3))
    assert_all_ways_agree(model, clamping, lambda n: by_hand(*SPANS[n]))


def test_an_edit_whose_module_never_runs_is_an_error(model):
    model.model.layers[0].spare = torch.nn.Linear(2, 2)
    for call in (lambda: model(torch.tensor([ANSWER])), lambda: hookscope.score(model, [ANSWER], [ANSWER])):
        with hookscope.edit(model, torch.cos, site="spare"), pytest.raises(HookscopeError, match="never fired"):
            call()


@pytest.mark.parametrize("function", [lambda states: None, lambda states: states[:, :3], lambda states: states.sum(0)])
def test_a_function_must_give_a_replacement(model, function):
    with hookscope.edit(model, function, layer=1), pytest.raises(HookscopeError, match="a replacement for each token"):
        hookscope.extract(model, PROMPTS)


def test_a_run_under_a_function_resumes_only_under_the_same(model, tmp_path):
    def run(scale, settings=None):
        with hookscope.edit(model, lambda states: states * scale + (settings or {"shift": 0})["shift"], layer=1):
            return hookscope.extract(model, PROMPTS, out=tmp_path).tensor()

    assert torch.equal(run(2, {"shift": 1}), run(2, {"shift": 1}))
    for other in (3, {"shift": 1}), (2, {"shift": 5}):
        with pytest.raises(HookscopeError, match="different run"):
            run(*other)


def test_all_positions_count_in_the_row_before_it_is_cut():
    model, prompt = tiny(attention="eager"), random_ids(20)
    with blinded(model, (6, 8), 9):
        expected = alone(model, [prompt[4:]])
    with hookscope.knock_out(model, spans=(10, 12), since=13):
        assert worst(hookscope.extract(model, [prompt], max_length=16, truncate="left").tensor(), expected) < EXACT


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5_text"])
def test_patch_with_a_vector_for_each_token(family):
    model, states = tiny(family), [torch.randn(stop - start, HIDDEN) for start, stop in SPANS]
    patching = hookscope.patch(model, layer=1, state=states, tokens="span", spans=SPANS)
    expected = []
    for prompt, span, state in zip(PROMPTS, SPANS, states):
        with changed(model.model.layers[0], *span, lambda _, state=state: state):
            expected.append((logprobs_of(model, prompt, ANSWER), greedy_by_hand(model, prompt, 4)))
    with patching:
        scores, replies = hookscope.score(model, PROMPTS, [ANSWER] * 4), hookscope.generate(model, PROMPTS, 4)
    assert np.stack(scores.per_token) == pytest.approx(np.stack([one for one, _ in expected]), abs=EXACT)
    assert [reply.ids for reply in replies] == [ids for _, ids in expected]


@pytest.mark.parametrize(("layers", "since"), [(None, None), ([2, 3], 9), ([1], [9, 12, 8, 15])])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_knock_out(family, layers, since):
    model = tiny(family, "eager")

    def by_hand(n):
        first = SPANS[n][1] if since is None else np.broadcast_to(since, 4)[n]
        return blinded(model, SPANS[n], first, layers and [layer - 1 for layer in layers])

    assert_all_ways_agree(model, hookscope.knock_out(model, spans=SPANS, layers=layers, since=since), by_hand)


@pytest.mark.parametrize("chunk_tokens", [32, None])
def test_knock_outs_late_in_a_long_prompt_also_from_inside_their_span(chunk_tokens):
    """The keys before a span go apart from the masked ones, of which a token inside the span sees none."""
    model, ids = tiny("llama", "eager"), np.random.default_rng(0).integers(3, 60, 200).tolist()
    spans, since = [(150, 200), (150, 170), (140, 160), (3, 9)], [150, 190, 190, 190]
    expected = []
    for span, first in zip(spans, since):
        with blinded(model, span, first):
            expected.append(alone(model, [ids])[0, -1])
    with hookscope.knock_out(model, spans=spans, since=since):
        found = hookscope.extract(model, [ids] * 4, plan="block-wise", chunk_tokens=chunk_tokens)
    assert worst(found.layer(-1), torch.stack(expected)) < EXACT


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_knock_out_under_sdpa_with_a_span_of_text(family, tokenizer):
    model, eager, ids = tiny(family, "sdpa"), tiny(family, "eager"), tokenizer.encode("one two three")
    closed = torch.zeros(1, 1, 17, 17).masked_fill(torch.ones(17, 17).triu(1).bool(), -1e30)
    closed[..., 8:, 5:8] = -1e30
    expected = logprobs_of(eager, ids, ANSWER, attention_mask=closed)
    with hookscope.knock_out(model, spans=["two"]):
        found = hookscope.score(model, ["one two three"], [ANSWER], tokenizer=tokenizer).per_token[0]
    with hookscope.knock_out(model, spans=[(5, 8)]):
        assert logprobs_of(model, ids, ANSWER) == pytest.approx(expected, abs=EXACT)
    assert found == pytest.approx(expected, abs=EXACT)


def test_edits_and_knock_outs_nest():
    model = tiny(attention="eager")
    with blinded(model, (2, 5), 5), changed(model.model.layers[0], 0, None, lambda state: state + VECTORS[0]):
        expected = alone(model, PROMPTS)[:, -1]
    with hookscope.knock_out(model, spans=(2, 5)), hookscope.steer(model, layer=1, vector=VECTORS[0]):
        assert worst(hookscope.extract(model, PROMPTS).layer(-1), expected) < EXACT


def test_variants_share_the_tokens_and_blocks_before_their_edit(model):
    for block, tokens in enumerate([50, 40 + 4 * 10]):
        with tokens_through(model.model.layers[block].mlp) as seen:
            hookscope.extract(model, [[5]])
            with hookscope.patch(model, layer=1, state=VECTORS, tokens="span", spans=[(40, 41)] * 4):
                seen.clear()
                hookscope.extract(model, [random_ids(50)] * 4)
        assert sum(seen) == tokens


@pytest.mark.parametrize("family", ["mamba", "lfm2"])
def test_knock_out_is_refused_where_tokens_mix_otherwise(family):
    with pytest.raises(HookscopeError, match="cannot honour"), hookscope.knock_out(tiny(family), spans=(1, 2)):
        pass


@pytest.mark.parametrize(
    ("spans", "message"), [([(1, 2), (1, 30)], "Row 1: the span"), ([(1, 2)], "row 1 has no match")]
)
def test_bad_spans_name_their_row(model, spans, message):
    with hookscope.knock_out(model, spans=spans):
        with pytest.raises(HookscopeError, match=message):
            hookscope.score(model, PROMPTS[:2], [ANSWER] * 2)
        with pytest.raises(HookscopeError, match=message):
            model(**padded(PROMPTS[:2]))


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"])
def test_the_site_attention_sums_eager_weights(family, plan):
    model = tiny(family, "eager")
    spans = [(9, 14), (3, 16), (2, 5), (8, 9)]
    acts = hookscope.extract(model, PROMPTS, sites=("attention", "resid"), spans=spans, plan=plan, chunk_tokens=7)
    for n, (prompt, (start, stop)) in enumerate(zip(PROMPTS, spans)):
        weights = torch.cat(model(torch.tensor([prompt]), output_attentions=True).attentions).detach()
        assert acts.tensor("attention")[n] == pytest.approx(weights[:, :, -1, start:stop].sum(-1), abs=1e-5)
