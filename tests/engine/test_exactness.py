"""Both plans against each prompt run alone, and proof that these comparisons can fail."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import EXACT, FAMILIES, PADDED, alone, branching, random_ids, states_of, tiny, worst

import hookscope
from hookscope.core.rows import Row
from hookscope.engine import bypass, linear, proof
from hookscope.engine.job import Job
from hookscope.engine.mixers import attention, kernels
from hookscope.engine.tree import Tree
from hookscope.hooks.interventions import Fork


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 7}, {"plan": "padded"}], ids=str)
def test_every_family_is_exact(family, options):
    model = tiny(family)
    acts = hookscope.extract(model, branching(), **options)
    assert worst(acts.tensor(), alone(model, branching())) < EXACT
    if "plan" in options:
        assert acts.manifest["plan"]["name"] == "padded"
        assert acts.manifest["plan"]["reason"].startswith("it was asked for")
    elif family in PADDED:
        assert acts.manifest["plan"]["name"] == "padded"
        assert re.search("attention interface|state|not plainly causal", acts.manifest["plan"]["reason"])
    else:
        assert acts.manifest["plan"]["name"] == "block-wise", acts.manifest["plan"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize("suits", [True, False], ids=["oneDNN", "default"])
def test_both_linear_kernels_are_exact(family, suits, monkeypatch):
    model, calls, real = tiny(family), [], linear._linear
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    monkeypatch.setattr(linear, "_suits_cpu", lambda: suits)
    monkeypatch.setattr(linear, "_linear", lambda *args: calls.append(1) or real(*args))
    acts = hookscope.extract(model, branching(), plan="block-wise", chunk_tokens=32)
    assert worst(acts.tensor(), alone(model, branching())) < EXACT
    assert bool(calls) == suits


def test_layers_are_those_of_hidden_states(model):
    ids = random_ids(12)
    hidden = torch.stack(model(torch.tensor([ids]), output_hidden_states=True).hidden_states, 2)[:, -1].detach()
    acts = hookscope.extract(model, [ids], sites=["resid", "final"])
    assert acts.manifest["plan"]["name"] == "block-wise"  # transformers' idle hooks do not count
    assert worst(torch.cat([acts.tensor()[:, :-1], acts.tensor("final")], 1), hidden) < EXACT


@pytest.mark.parametrize("fused", [True, False], ids=["cpu kernel", "accelerator kernel"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("seed", range(3))
def test_random_trees_with_long_stems(family, seed, fused, monkeypatch):
    monkeypatch.setattr(kernels, "on_cpu", lambda _: fused)
    monkeypatch.setattr(attention, "_KEYS_AT_ONCE", 100)
    rng, prompts = np.random.default_rng(seed), [random_ids(420, seed)]
    for n in range(10):
        parent = prompts[rng.integers(len(prompts))]
        prompts.append(parent[: rng.integers(1, len(parent) + 1)] + random_ids(rng.choice([0, 3, 40, 170]), n))
    model = tiny(family, "eager", sliding_window=150)
    tokens, chunk = ["last", "all", "last"][seed], [None, 97, 300][seed]
    acts = hookscope.extract(model, prompts, plan="block-wise", chunk_tokens=chunk, tokens=tokens)
    expected = alone(model, prompts) if tokens == "last" else torch.cat([states_of(model, ids) for ids in prompts])
    assert worst(acts.tensor(), expected) < EXACT


@pytest.mark.parametrize("seed", range(30))
def test_rows_share_a_token_exactly_when_their_ids_and_forks_agree_up_to_it(seed):
    rng = np.random.default_rng(seed)
    rows = [Row.of(n, rng.choice([1, 1, 1, 255], rng.integers(1, 7))) for n in range(25)]
    forks = [[Fork(n, 0, rng.integers(2)) for n in range(len(row.ids)) if rng.random() < 0.2] for row in rows]
    tree, index_of, ancestors = Tree.of(rows, forks), {}, {}
    for row, own, path in zip(rows, forks, tree.paths):
        for n, index in enumerate(path[:]):
            history = tuple(row.ids[: n + 1]), tuple(fork for fork in own if fork.token <= n)
            assert index_of.setdefault(history, index) == index
            ancestors[index] = path[: n + 1].tolist()
    assert len(tree) == len(index_of)
    assert all([j for j in range(i + 1) if i < tree.end[j]] == ancestors[i] for i in range(len(tree)))


def wrong_mask(monkeypatch):
    real = Tree.of
    monkeypatch.setattr(Tree, "of", lambda *args: (tree := real(*args), tree.end.fill(len(tree)))[0])


def wrong_positions(monkeypatch):
    real = bypass.run_model
    monkeypatch.setattr(bypass, "run_model", lambda stack, ids, positions: real(stack, ids))


def wrong_token(monkeypatch):
    real = Tree.of

    def shifted(*args):
        tree = real(*args)
        tree.paths = [np.roll(path[:], 1) for path in tree.paths]
        return tree

    monkeypatch.setattr(Tree, "of", shifted)


@pytest.mark.parametrize("fault", [wrong_mask, wrong_positions, wrong_token])
class TestFaults:
    def test_turn_the_comparison_red(self, model, fault, monkeypatch):
        fault(monkeypatch)
        monkeypatch.setattr(proof, "distance", lambda *_: mock.Mock(objection=None))
        assert worst(hookscope.extract(model, branching()).tensor(), alone(model, branching())) > 100 * EXACT

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_are_caught_by_the_proof(self, model, fault, dtype, monkeypatch):
        fault(monkeypatch)
        acts = hookscope.extract(model.to(dtype), branching())
        assert acts.manifest["plan"]["name"] == "padded"
        assert "differed" in acts.manifest["plan"]["reason"]
        assert worst(acts.tensor(), alone(model, branching())) < (EXACT if dtype == torch.float32 else 0.1)


def test_an_off_by_one_token_in_the_padded_plan_turns_the_comparison_red(model, monkeypatch):
    real = Job.pick
    monkeypatch.setattr(Job, "pick", lambda self, paths: real(self, [np.roll(path, 1) for path in paths]))
    assert worst(hookscope.extract(model, branching(), plan="padded").tensor(), alone(model, branching())) > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_take_the_block_wise_plan(model, dtype):
    acts = hookscope.extract(model.to(dtype), branching())
    assert (acts.manifest["plan"]["name"], acts.tensor().dtype, acts.numpy().dtype) == ("block-wise", dtype, np.float32)
    assert worst(acts.tensor(), alone(model, branching())) < 0.06


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "phi3",
            {
                "max_position_embeddings": 64,
                "original_max_position_embeddings": 16,
                "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
            },
        ),
    ],
)
@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_rope_that_depends_on_length_never_depends_on_neighbours(family, settings, plan):
    prompts = [random_ids(length) for length in (50, 8, 30, 16, 17)]
    expected = torch.cat([alone(tiny(family, **settings), [ids]) for ids in prompts])
    assert worst(hookscope.extract(tiny(family, **settings), prompts, plan=plan).tensor(), expected) < EXACT


def test_a_real_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Paris is in", "Paris is the capital of", " 2 + 2 =\n"]
    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    acts = hookscope.extract(name, texts, device="cpu")
    assert acts.manifest["plan"]["name"] == "block-wise"
    assert len(acts.manifest["model"]["revision"]) == 40
    assert worst(acts.tensor(), alone(model, tokenizer(texts)["input_ids"])) < EXACT
