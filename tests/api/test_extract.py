import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from support import EXACT, alone, blocks_of, branching, footprint, random_ids, tiny, tokens_through, worst
from transformers import AutoModelForCausalLM

import hookscope
from hookscope import HookscopeError
from hookscope.engine.blockwise import Blockwise
from hookscope.model.loading import ModelSource


def test_text_is_tokenised_as_given(model, tokenizer, saved):
    texts = [" a ", "a", "naïve\n"]
    acts = hookscope.extract(saved, texts, device="cpu")
    assert worst(acts.tensor(), alone(model, tokenizer(texts)["input_ids"])) < EXACT
    assert acts.rows[0] == {"prompt": " a ", "hookscope_row": 0, "hookscope_tokens": 4}


@pytest.mark.parametrize(
    ("last", "override", "ends_with_header"),
    [("user", None, True), ("assistant", None, False), ("user", False, False), ("assistant", True, True)],
)
def test_chats_get_exactly_the_ids_of_the_template(model, tokenizer, last, override, ends_with_header):
    chat = [{"role": "system", "content": "Be brief."}, {"role": last, "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=ends_with_header, return_dict=False)
    acts = hookscope.extract(model, [chat], tokenizer=tokenizer, generation_prompt=override)
    assert ids.count(tokenizer.bos_token_id) == 1
    assert acts.rows[0]["hookscope_tokens"] == len(ids)
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT
    assert acts.manifest["options"]["generation_prompt"] is override


def test_chat_makes_text_a_users_message(model, tokenizer):
    text = hookscope.extract(model, ["Hi"], tokenizer=tokenizer, chat=True)
    messages = hookscope.extract(model, [[{"role": "user", "content": "Hi"}]], tokenizer=tokenizer)
    assert torch.equal(text.tensor(), messages.tensor())


@pytest.mark.parametrize(("side", "kept"), [("left", slice(-8, None)), ("right", slice(8))])
def test_truncating_is_a_recorded_choice(model, side, kept):
    ids = random_ids(20)
    acts = hookscope.extract(model, [ids], max_length=8, truncate=side)
    assert worst(acts.tensor(), alone(model, [ids[kept]])) < EXACT
    assert (acts.rows[0]["hookscope_truncated"], acts.manifest["options"]["truncate"]) == (12, side)


@pytest.mark.parametrize("plan", ["block-wise", "padded"])
@pytest.mark.parametrize("layers", [[0], [1], "0,-2", [-1]])
def test_no_head_and_no_block_past_the_deepest_layer_runs(model, plan, layers):
    expected = alone(model, branching())
    hookscope.extract(model, [[5]], layers=layers, plan=plan)
    deepest = hookscope.extract(model, [[5]], layers=layers, plan=plan).layers[-1]
    for module in (model.lm_head, *(block.mlp for block in blocks_of(model)[deepest:])):
        module.forward = lambda *_: pytest.fail("this module was not needed")
    acts = hookscope.extract(model, branching(), layers=layers, plan=plan)
    assert worst(acts.tensor(), expected[:, acts.layers]) < EXACT


def test_shared_text_is_computed_once(model):
    prompts, mlp = [random_ids(100) + [n] for n in range(10)], blocks_of(model)[0].mlp
    with tokens_through(mlp) as seen:
        hookscope.extract(model, [[5]])
        seen.clear()
        hookscope.extract(model, prompts)
    assert sum(seen) == 110


def test_somebody_elses_hook_sees_prompts_and_takes_effect(model):
    blocks_of(model)[0].mlp.register_forward_hook(lambda _m, _a, output: output.cumsum(1))
    acts = hookscope.extract(model, branching())
    assert "hooks" in acts.manifest["plan"]["reason"]
    assert worst(acts.tensor(), alone(model, branching())) < EXACT


def test_the_model_comes_back_as_it_came_also_after_an_exception():
    model = tiny("gpt2")
    expected = alone(model, branching())
    before = footprint(model.train())
    assert worst(hookscope.extract(model, branching()).tensor(), expected) < EXACT  # dropout was off
    assert footprint(model) == before
    blocks_of(model)[1].mlp.forward = lambda _: 1 / 0
    before = footprint(model)
    with pytest.raises(ZeroDivisionError):
        hookscope.extract(model, branching())
    assert footprint(model) == before


def test_threads_take_turns(model):
    prompts = [[random_ids(30 + n)] for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda rows: hookscope.extract(model, rows).tensor(), prompts))
    assert worst(torch.cat(found), alone(model, [rows[0] for rows in prompts])) < EXACT


def test_running_out_of_device_memory_shrinks_the_chunk(model, monkeypatch):
    real, prompts = Blockwise._call, [random_ids(200), random_ids(90)]

    def limited(self, n, stage, chunk, *more, **named):
        if len(chunk) > 40 and n == 1:
            raise torch.OutOfMemoryError
        return real(self, n, stage, chunk, *more, **named)

    monkeypatch.setattr(Blockwise, "_call", limited)
    expected = hookscope.extract(model, prompts, tokens="mean", plan="padded").tensor()
    assert worst(hookscope.extract(model, prompts, tokens="mean").tensor(), expected) < EXACT


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "bloom", "mamba"])
def test_streamed_weights_give_the_same_vectors(tmp_path, family, tied):
    model = tiny(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    acts = hookscope.extract(tmp_path, branching(), stream_weights=True, device="cpu", sites="resid,final")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert worst(acts.tensor(), alone(model, branching())) < EXACT


def test_blocks_offloaded_to_disk(model, saved, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    split = AutoModelForCausalLM.from_pretrained(saved, device_map=places, offload_folder=tmp_path)
    before, expected = footprint(split), alone(model, branching())
    acts = hookscope.extract(split, branching())
    with torch.no_grad(), hookscope.capture(split) as cap:
        split(torch.tensor(branching()[:1]))
    assert acts.manifest["plan"]["name"] == "block-wise"
    assert max(worst(acts.tensor(), expected), worst(cap.activations.tensor(), expected[:1])) < EXACT
    assert footprint(split) == before
    assert all(weight.is_meta for weight in blocks_of(split)[2].parameters())


def test_a_value_that_is_not_finite_is_reported_with_row_and_layer(model):
    with torch.no_grad():
        model.get_input_embeddings().weight[3] = 1e5
    with pytest.raises(HookscopeError, match=r"Row 1 is not finite.*layer 0.*float16 overflows"):
        hookscope.extract(model.half(), [[5, 6], [5, 3]])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["a", ""], {}, "Row 1: the prompt is empty"),
        (["a", "b" * 2048], {}, "Row 1: the prompt has 2,049 tokens, and the limit is 2,048"),
        ([[1, 999]], {}, "Row 0: a token id is outside"),
        ([3.5], {}, "is not a prompt"),
        (["\ud800"], {}, "surrogate"),
        ([[{"role": "user"}]], {}, "no 'content'"),
        (["a"], {"layers": [4]}, "Layer 4 is out of range.*0 to 3"),
        (["a"], {"layers": "2-1"}, "backwards"),
        (["a"], {"sites": "mlp.down_prj"}, "Near names: 'model.layers.*.mlp.down_proj'"),
        (["a"], {"tokens": "first"}, "Unknown token choice"),
        (["a"], {"tokens": "span"}, "spans="),
        (["a"], {"tokens": "span", "spans": ["b"]}, "Row 0: the span 'b' is not in this row"),
        (["a"], {"tokens": "span", "spans": [(1, 9)]}, "Row 0: the span .* is not in this row"),
        (["a", "b"], {"records": [{}]}, "records ends after 1 rows"),
        (["a"], {"records": [{"hookscope_row": 1}]}, "reserved"),
        (["a"], {"device": "abacus"}, "Cannot use the device"),
        (["a"], {"shard_rows": 0}, "from 1 on"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(saved, tmp_path, monkeypatch, prompts, options, message):
    monkeypatch.setattr(ModelSource, "stack", property(lambda _: pytest.fail("the weights were loaded")))
    with pytest.raises(HookscopeError, match=message):
        hookscope.extract(saved, prompts, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_unknown_model(tmp_path):
    with pytest.raises(HookscopeError, match="Cannot load .*nothing"):
        hookscope.extract(tmp_path / "nothing", ["a"])


def test_a_checkpoint_without_its_tokenizer_or_some_weights(model, tmp_path):
    weights = {name: value for name, value in model.state_dict().items() if "layers.1.mlp" not in name}
    model.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(HookscopeError, match="tokenizer"):
        hookscope.extract(tmp_path, ["a"])
    with pytest.raises(HookscopeError, match="lacks weights"):
        hookscope.extract(tmp_path, [[5]])


def test_a_models_own_code_runs_only_when_trusted(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(HookscopeError, match="--trust-remote-code"):
        hookscope.extract(folder, ["a"])
    assert not (tmp_path / "ran").exists()


def test_records_may_be_a_data_frame_and_a_column_is_given_by_name(model):
    table = pd.DataFrame({"noun": ["owl", "fox"] * 6, "number": range(12)})
    acts = hookscope.extract(model, [[n] for n in range(5, 17)], records=table)
    assert acts.frame()[["noun", "number"]].equals(table)
    with pytest.raises(HookscopeError, match="Give a column's name here, not a Series"):
        hookscope.probe(acts, "noun", group=table.number)
