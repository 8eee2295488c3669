"""`project_out` against a model whose weights have had the vector taken out, and `clamp` against plain hooks."""

import copy
from contextlib import ExitStack, contextmanager

import pytest
import torch
from all_ways import PROMPTS, assert_all_ways_agree
from support import EXACT, HIDDEN, alone, blocks_of, changed, footprint, tiny, worst

import hookscope
from hookscope import Direction, HookscopeError

VECTORS = torch.randn(4, HIDDEN, generator=torch.Generator().manual_seed(0))
UNITS = VECTORS / VECTORS.norm(dim=1, keepdim=True)


def orthogonalised(model, unit):
    """Each module that writes into the stream loses its component. The head, which may be tied, keeps its own."""
    other, without = copy.deepcopy(model), torch.eye(HIDDEN) - unit.outer(unit)
    other.lm_head.weight = torch.nn.Parameter(other.lm_head.weight.clone())
    for name, weight in other.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data = without @ weight
        elif name.endswith(("embed_tokens.weight", "wte.weight", "wpe.weight", "c_proj.weight", "c_proj.bias")):
            weight.data = weight @ without
    return other


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_project_out_equals_the_model_with_other_weights(family):
    model = tiny(family, tie_word_embeddings=True)
    for name, weight in model.named_parameters():
        if name.endswith("c_proj.bias"):
            weight.data.normal_(0, 0.1)
    other, before = orthogonalised(model, UNITS[0]), footprint(model)

    @contextmanager
    def with_other_weights(_row):
        own, name = model.base_model, model.base_model_prefix
        setattr(model, name, other.base_model)
        yield
        setattr(model, name, own)

    edit = hookscope.project_out(model, Direction({2: 3 * VECTORS[0]}))
    assert repr(edit) == "<Edit: project_out resid.0, attn.1-3, mlp.1-3, tokens all>"
    if family == "llama":  # gpt2's own passes go wrong with padding on the left
        assert_all_ways_agree(model, edit, with_other_weights)
    assert footprint(model) == before
    with edit:
        assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(other, PROMPTS)) < EXACT
        gradient = hookscope.gradients(model, PROMPTS, [[7]] * 4, layers=1).layer(1)
    assert worst(gradient, hookscope.gradients(other, PROMPTS, [[7]] * 4, layers=1).layer(1)) < EXACT


def bounded(unit, low, high):
    return lambda states: states + ((states @ unit).clamp(low, high) - states @ unit)[:, None] * unit


@pytest.mark.parametrize("call", ["clamp", "project_out"])
def test_each_layer_has_its_own_vector_and_bounds(model, call):
    direction = Direction({0: torch.zeros(HIDDEN), 1: VECTORS[1], 3: VECTORS[3]})
    bounds = {1: (-0.3, 0.1), 3: (-0.3, 0.5)} if call == "clamp" else {1: (0, 0), 3: (0, 0)}
    more = {"low": -0.3, "high": {1: 0.1, -1: 0.5}} if call == "clamp" else {}

    @contextmanager
    def by_hand(row):
        with ExitStack() as hooks:
            for layer, (low, high) in bounds.items():
                change = bounded(UNITS[layer], low, high)
                hooks.enter_context(changed(blocks_of(model)[layer - 1], len(PROMPTS[row]) - 1, None, change))
            yield

    assert_all_ways_agree(model, getattr(hookscope, call)(model, direction, tokens="from-last", **more), by_hand)


def test_a_model_without_branches_is_told_to_use_layers():
    model = tiny("bloom")
    with pytest.raises(HookscopeError, match=r"with layer=range\(4\)"), hookscope.project_out(model, VECTORS[0]):
        pass
    with hookscope.project_out(model, VECTORS[0], layer=range(4)):
        assert (hookscope.extract(model, PROMPTS).tensor() @ UNITS[0]).abs().max() < 1e-5


def test_it_keeps_its_vector_unless_that_is_trained_and_a_run_notices_another(model, tmp_path):
    vector = VECTORS[0].clone()
    edit = hookscope.project_out(model, vector)
    vector.normal_()
    with edit:
        assert (alone(model, PROMPTS) @ UNITS[0]).abs().max() < 1e-5
        for _ in range(2):
            hookscope.extract(model, PROMPTS, out=tmp_path)
    with pytest.raises(HookscopeError, match="edit"), hookscope.project_out(model, vector):
        hookscope.extract(model, PROMPTS, out=tmp_path)
    with hookscope.project_out(model, vector.requires_grad_()):
        model(torch.tensor(PROMPTS[:1])).logits.sum().backward()
    assert vector.grad.any() and abs(vector.grad @ vector) < 1e-3 * vector.grad.norm()  # its length does not matter


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({}, "needs low=, high= or both"),
        ({"low": 2, "high": 1}, "is above"),
        ({"high": {1: 2.0}}, "no bound for layer 2"),
        ({"high": float("nan")}, "is a number"),
        ({"high": 1, "vector": VECTORS[0]}, "needs layer="),
        ({"high": 1, "vector": VECTORS, "layer": 1}, "one vector"),
    ],
)
def test_what_clamp_refuses(model, how, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.clamp(model, **{"vector": {1: VECTORS[1], 2: VECTORS[2]}} | how)
