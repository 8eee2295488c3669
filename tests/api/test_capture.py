import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import (
    COMMON,
    EXACT,
    FAMILIES,
    MODERN,
    alone,
    blocks_of,
    branching,
    footprint,
    padded,
    random_ids,
    states_of,
    tiny,
    worst,
)
from torch import nn

import hookscope
from hookscope import HookscopeError, HookscopeWarning

PROMPTS = branching()


def captured(model, call, **options):
    with torch.no_grad(), hookscope.capture(model, **options) as cap:
        call()
    return cap.activations


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("side", ["right", "left"])
def test_every_family_is_exact_or_warns(family, side):
    model = tiny(family)
    with warnings.catch_warnings(record=True, action="always", category=HookscopeWarning) as caught:
        acts = captured(model, lambda: model(**padded(PROMPTS, side), use_cache=False))
    warned = any(warning.category is HookscopeWarning for warning in caught)
    assert warned == (side == "left" and family in ("gpt2", "mamba", "lfm2", "qwen3_5_text"))
    assert warned or worst(acts.tensor(), alone(model, PROMPTS)) < EXACT


def test_left_padding_that_shifts_positions_is_recorded_as_it_is_and_warns_once():
    model, batch = tiny("gpt2"), padded(PROMPTS, "left")
    with pytest.warns(HookscopeWarning, match="shifts this model's positions") as caught:
        acts = captured(model, lambda: [model(**batch), model(**batch)])
    assert len(caught) == 1
    own = torch.stack(model(**batch, output_hidden_states=True).hidden_states[:-1], 2)[:, -1].detach()
    assert worst(acts.tensor()[: len(PROMPTS), :-1], own) < EXACT
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    acts = captured(model, lambda: model(**batch, position_ids=positions))
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_pad_token_may_be_a_real_token_too(model, side):
    prompts = [[5, 2, 2], [2, 6, 7, 8, 2]]
    assert worst(captured(model, lambda: model(**padded(prompts, side, pad=2))).tensor(), alone(model, prompts)) < EXACT


@pytest.mark.parametrize("rows", [None, 2, 7, 100])
def test_calls_append_rows_and_take_columns(model, rows):
    with torch.inference_mode(), hookscope.capture(model, rows=rows, layers=[-1, 0]) as cap:
        for start in range(0, len(PROMPTS), 3):
            model(**padded(PROMPTS[start : start + 3]))
            cap.annotate({"n": n} for n in range(len(PROMPTS))[start : start + 3])
        with pytest.raises(HookscopeError, match="annotate got 2 records"):
            cap.annotate([{}, {}])
    assert cap.activations.layers == [0, 3]
    assert [row["n"] for row in cap.activations.rows] == list(range(len(PROMPTS)))
    assert worst(cap.activations.tensor(), alone(model, PROMPTS)[:, [0, 3]]) < EXACT


def test_out_streams_to_a_run(model, tmp_path):
    prompts = [random_ids(3, n) for n in range(300)]
    with torch.no_grad(), hookscope.capture(model, out=tmp_path) as cap:
        for _ in range(2):
            model(**padded(prompts))
        cap.annotate({"n": n} for n in range(600))
    acts = hookscope.load(tmp_path)
    assert len(acts.manifest["shards"]) == 2
    assert [row["n"] for row in acts.rows] == list(range(600))
    assert worst(acts.tensor()[[0, 599]], alone(model, [prompts[0], prompts[-1]])) < EXACT


def test_rows_reach_the_disk_after_an_exception(model, tmp_path):
    before = footprint(model)
    with pytest.raises(KeyError), hookscope.capture(model, out=tmp_path, sites="resid,attn,final"):
        model(**padded(PROMPTS))
        raise KeyError
    assert footprint(model) == before
    assert len(hookscope.load(tmp_path, partial=True)) == len(PROMPTS)


@pytest.mark.parametrize("checkpointing", [None, True, False], ids=["plain", "reentrant", "not reentrant"])
def test_a_training_step_is_unchanged_and_gives_each_row_once(model, checkpointing):
    expected, batch = alone(model, PROMPTS), padded(PROMPTS)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})

    def step():
        model.train().zero_grad()
        output = model(**batch, labels=batch["input_ids"], use_cache=False)
        output.loss.backward()
        return [output.logits, *(weight.grad.clone() for weight in model.parameters())]

    plain = step()
    with hookscope.capture(model) as cap:
        watched = step()
    assert all(map(torch.equal, plain, watched))
    assert not cap.activations.tensor().requires_grad
    assert worst(cap.activations.tensor(), expected) < EXACT


def test_no_activation_is_kept_alive(model):
    held = []
    blocks_of(model)[1].register_forward_hook(lambda _m, _a, output: held.append(weakref.ref(output.untyped_storage())))
    with torch.no_grad(), hookscope.capture(model):
        model(**padded(PROMPTS))
        gc.collect()
        assert held[0]() is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_generate_gives_one_row_a_prompt(model, options):
    batch = padded(PROMPTS, "left")
    acts = captured(model, lambda: model.generate(**batch, max_new_tokens=4, **options))
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT


def test_drafted_tokens_are_not_taken_for_the_prompt(model):
    ids = [5, 6, 7, 8, 9, 5, 6]
    acts = captured(model, lambda: model.generate(torch.tensor([ids]), max_new_tokens=4, prompt_lookup_num_tokens=3))
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT


@pytest.mark.parametrize("cache", [True, False])
def test_each_generated_token(model, cache):
    batch = padded(PROMPTS[:3], "left")
    end = int(model.generate(**batch, max_new_tokens=2)[0, -1])
    with hookscope.capture(model, tokens="generated") as cap:
        new = model.generate(**batch, max_new_tokens=5, eos_token_id=end, use_cache=cache)[:, -5:].tolist()
    new = [ids[: ids.index(end) + 1] if end in ids else ids for ids in new]
    expected = [states_of(model, prompt + ids)[len(prompt) - 1 : -1] for prompt, ids in zip(PROMPTS, new)]
    assert cap.activations.offsets.diff().tolist() == [len(ids) for ids in new] != [5] * 3
    assert worst(cap.activations.tensor(), torch.cat(expected)) < EXACT
    assert cap.activations.token_ids.tolist() == [n for one, ids in zip(PROMPTS, new) for n in [one[-1], *ids[:-1]]]


def test_a_streamer_reads_the_rows_so_far(model):
    batch, seen = padded(PROMPTS[:3], "left"), []
    end = int(model.generate(**batch, max_new_tokens=2)[0, -1])

    def put(tokens):
        if tokens.ndim == 1:
            seen.append(cap.activations)
        elif not seen:
            with pytest.raises(HookscopeError, match="first call brings the prompt"):
                len(cap.activations)

    with hookscope.capture(model, tokens="generated") as cap:
        for _ in range(2):
            model.generate(**batch, max_new_tokens=4, eos_token_id=end, streamer=SimpleNamespace(put=put, end=list))
    rows = cap.activations.tensor().split(cap.activations.offsets.diff().tolist())
    assert [len(row) for row in rows] == [1, 4, 4] * 2 and len(seen) == 8
    for step, acts in enumerate(seen):
        earlier = 3 * (step // 4)
        assert acts.tensor().equal(torch.cat([*rows[:earlier], *(row[: step % 4 + 1] for row in rows[:3])]))
        assert acts.rows == cap.activations.rows[: earlier + 3]


def test_a_square_mask(model):
    batch = padded(PROMPTS)
    allowed = batch["attention_mask"].bool()[:, None, None] & torch.ones(37, 37, dtype=torch.bool).tril()
    acts = captured(model, lambda: model(batch["input_ids"], attention_mask=torch.where(allowed, 0, -1e30)))
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, ids: m.generate(ids, max_new_tokens=2, prefill_chunk_size=2), "Chunked prefill"),
        (lambda m, ids: m(ids, position_ids=torch.tensor([[0, 1, 0, 1]])), "packs several prompts"),
        (lambda m, ids: m(ids, attention_mask=torch.tensor([[1, 1, 2, 2]])), "packed sequences"),
        (lambda m, ids: m(ids, attention_mask=torch.eye(4, dtype=torch.bool)[None, None].flip(3)), "not a causal mask"),
        (lambda m, ids: m(ids, attention_mask=0 * ids), "no real token"),
        (lambda m, ids: m(ids, past_key_values=m(ids).past_key_values), "continues the cache"),
        (lambda m, ids: None, "No pass was captured"),
    ],
)
def test_what_is_ambiguous_is_refused(model, call, message):
    with pytest.raises(HookscopeError, match=message):
        captured(model, lambda: call(model, torch.tensor([[5, 6, 7, 8]])))


def test_peft_calls_forward_directly(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config).eval()
    expected = alone(wrapped, PROMPTS)
    assert worst(captured(wrapped, lambda: wrapped(**padded(PROMPTS))).tensor(), expected) < EXACT
    generated = captured(wrapped, lambda: wrapped.generate(**padded(PROMPTS, "left"), max_new_tokens=2))
    assert worst(generated.tensor(), expected) < EXACT
    assert worst(hookscope.extract(wrapped, PROMPTS).tensor(), expected) < EXACT


@pytest.mark.parametrize("warm", [True, False])
def test_a_compiled_model_works_or_raises(model, warm):
    expected, compiled = alone(model, PROMPTS), torch.compile(model, backend="eager")
    torch.compiler.reset()
    with torch.no_grad():
        if warm:
            compiled(**padded(PROMPTS), use_cache=False)
    try:
        acts = captured(compiled, lambda: compiled(**padded(PROMPTS), use_cache=False))
    except HookscopeError as error:
        assert warm and "torch.compiler.reset()" in str(error)
    else:
        assert worst(acts.tensor(), expected) < EXACT


class Handwritten(nn.Module):
    def __init__(self, wrap=lambda state: state):
        super().__init__()
        self.embed, self.one, self.two = nn.Embedding(300, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.two.forward = lambda state, real=self.two.forward: wrap(real(state))

    def forward(self, input_ids, attention_mask=None):
        return self.two(self.one(self.embed(input_ids)))


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: (state, None)], ids=["tensor", "tuple"])
def test_blocks_of_a_handwritten_module(wrap):
    model = Handwritten(wrap)
    with pytest.raises(HookscopeError, match="blocks="):
        captured(model, lambda: None)
    last = model.embed(torch.tensor([ids[-1] for ids in PROMPTS]))
    expected = torch.stack([last, model.one(last), nn.Linear.forward(model.two, model.one(last))], 1).detach()
    acts = captured(model, lambda: model(*padded(PROMPTS).values()), blocks=[model.one, "two"])
    assert worst(acts.tensor(), expected) < EXACT
    assert worst(hookscope.extract(model, PROMPTS, blocks=["one", "two"]).tensor(), expected) < EXACT


@pytest.mark.parametrize("wrap", [lambda state: state[None], lambda state: (state, state + 1)], ids=["4-D", "two"])
def test_several_streams_are_refused(wrap):
    model = Handwritten(wrap)
    with pytest.raises(HookscopeError, match="several"):
        captured(model, lambda: model(**padded(PROMPTS)), blocks=["one", "two"])


def test_the_text_decoder_is_found_beside_a_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**COMMON, **MODERN),
        image_token_index=3,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    batch = {"input_ids": torch.tensor([[5, 3, 3, 3, 3, 6]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    expected = torch.stack(model(**batch, output_hidden_states=True).hidden_states[:-1], 2)[:, -1].detach()
    assert worst(captured(model, lambda: model(**batch)).tensor()[:, :-1], expected) < EXACT
    assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(model.model.language_model, PROMPTS)) < EXACT


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_an_encoder_decoder_lets_the_user_choose(stack):
    config = transformers.T5Config(vocab_size=260, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with pytest.raises(HookscopeError, match=r"encoder-decoder.*encoder\.block\.\*.*decoder\.block\.\*"):
        captured(model, lambda: None)
    targets = torch.tensor([[0, 9, 8]] * len(PROMPTS))
    acts = captured(model, lambda: model(**padded(PROMPTS), decoder_input_ids=targets), blocks=f"{stack}.block.*")
    for row, ids in enumerate(PROMPTS):
        output = model(torch.tensor([ids]), decoder_input_ids=targets[:1], output_hidden_states=True)
        assert worst(acts.layer(1)[row], output[f"{stack}_hidden_states"][1][0, -1].detach()) < EXACT
