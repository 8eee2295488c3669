"""An edit acts as a plain hook would on each row alone, or is refused."""

import copy
import io
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import EXACT, HIDDEN, alone, changed, changed_input, footprint, random_ids, states_of, tiny, worst

import hookscope
from hookscope import HookscopeError

IDS = random_ids(9)
needs_transformers_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="its routers use their logits")


def noisy(states):
    return states + torch.randn_like(states)


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize(
    "function", [noisy, lambda states: states.numpy() + np.random.default_rng().normal(size=states.shape)]
)
def test_each_row_gets_its_own_noise(model, function, plan):
    with hookscope.edit(model, function, layer=1):
        acts = hookscope.extract(model, [IDS] * 4, tokens="all", plan=plan)
    noise = (acts.layer(1).view(4, -1, HIDDEN) - states_of(model, IDS)[:, 1]).flatten(1)
    assert (torch.corrcoef(noise) - torch.eye(4)).abs().max() < 0.3 and 0.85 < noise.std() < 1.15
    for row in acts.tensor().view(4, len(IDS), -1, HIDDEN):  # later layers follow from that same noise
        with changed(model.model.layers[0], 0, None, lambda _, row=row: row[:, 1]):
            assert worst(row, states_of(model, IDS)) < EXACT


def test_each_reply_and_score_gets_its_own_noise(model):
    with hookscope.edit(model, noisy, layer=1, tokens="span", spans=(0, 3)):
        assert len(set(hookscope.score(model, [IDS] * 4, [[20]] * 4).logprob.tolist())) == 4
        assert len({tuple(reply.ids) for reply in hookscope.generate(model, [IDS] * 4, 12)}) == 4


def test_a_gradient_belongs_to_the_noise_of_its_own_pass(model):
    drawn = []

    def recorded(states):
        drawn.append(torch.randn_like(states))
        return states + drawn[-1]

    with hookscope.edit(model, recorded, layer=2, tokens="span", spans=(0, len(IDS))):
        found = hookscope.gradients(model, [IDS], [[20]], layers=1, tokens="all").layer(1)
    kept = []
    with (
        model.model.layers[0].register_forward_hook(lambda _m, _a, out: kept.append(out)),
        changed(model.model.layers[1], 0, None, lambda state: state + drawn[-1]),
    ):
        logprob = model(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)[20]
    assert worst(found, torch.autograd.grad(logprob, kept[0])[0][0]) < 1e-3


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), lambda x: x.flip(0), lambda x: x / x.norm()])
def test_a_function_that_mixes_tokens_is_refused(model, function):
    with hookscope.edit(model, function, layer=1), pytest.raises(HookscopeError, match="depends on the other tokens"):
        hookscope.extract(model, [IDS, random_ids(5)])


@pytest.mark.parametrize("places", [slice(2, 4), slice(300, 301)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_function_that_goes_by_a_tokens_place_is_refused(model, places, dtype):
    def zeroed(states):
        states[places] = 0
        return states

    prompts = [[7, 8], [9, *random_ids(400), 9]]  # the first call is too short to show it
    with hookscope.edit(model.to(dtype), zeroed, layer=0), pytest.raises(HookscopeError, match="or on their order"):
        hookscope.extract(model, prompts, shard_rows=1, chunk_tokens=512)


def test_a_function_edits_several_layers(model):
    blocks = model.model.layers
    with changed(blocks[0], 0, None, torch.tanh), changed(blocks[1], 0, None, torch.tanh):
        expected = alone(model, [IDS])
    with hookscope.edit(model, torch.tanh, layer=range(1, 3), tokens="span", spans=iter([(0, len(IDS))])):
        assert worst(hookscope.extract(model, [IDS]).tensor(), expected) < EXACT


@needs_transformers_5
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss"])
def test_a_routers_logits_that_are_only_for_show_are_refused(family):
    model = tiny(family)
    name = "router" if family == "gpt_oss" else "gate"
    router, site = getattr(model.model.layers[1].mlp, name), f"*.1.mlp.{name}"
    with pytest.raises(HookscopeError, match="does not use the output"), hookscope.edit(model, torch.neg, site=site):
        hookscope.extract(model, [IDS])
    with pytest.raises(HookscopeError, match="does not use the output"):
        hookscope.gradients(model, [IDS], [[20]], sites=site)
    with changed_input(router, 0, None, torch.neg):
        expected = alone(model, [IDS])
    with hookscope.edit(model, torch.neg, site=f"{site}:input"):
        assert (
            worst(hookscope.extract(model, [IDS]).tensor(), expected)
            < EXACT
            < worst(alone(tiny(family), [IDS]), expected)
        )


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize(
    "function", [lambda x: np.tanh(x.numpy()), lambda x: torch.tensor(np.tanh(x.detach().numpy())) + x]
)
def test_no_gradient_goes_through_numpy(model, function, plan):
    with hookscope.edit(model, function, layer=2):
        with pytest.raises(HookscopeError, match="no gradient passes"):
            hookscope.gradients(model, [IDS], [[20]], layers=1, plan=plan)
        assert hookscope.gradients(model, [IDS], [[20]], layers=3, plan=plan).tensor().any()


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_experts_without_a_backward_pass_are_refused(plan):
    """As those of gpt-oss in MXFP4, whose kernels autograd does not see."""
    model = tiny("gpt_oss")
    for block in model.model.layers:
        block.mlp.forward = torch.no_grad()(block.mlp.forward)
    with pytest.raises(HookscopeError, match="pass no gradient"):
        hookscope.gradients(model, [IDS], [[20]], layers=1, plan=plan)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, pickled])
@pytest.mark.parametrize("block", [hookscope.capture, partial(hookscope.steer, layer=1, vector=torch.ones(HIDDEN))])
def test_a_copy_made_inside_a_block_is_its_own(model, block, copier):
    other, before = tiny(seed=1), footprint(model)
    with block(model):
        twin = copier(model)
        twin.load_state_dict(other.state_dict())
        assert torch.equal(twin(torch.tensor([IDS])).logits, other(torch.tensor([IDS])).logits)
    assert footprint(twin) == before


class Feature:
    """Acts only where a feature fires, which it does not on trial states."""

    def __init__(self, strength):
        self.settings = SimpleNamespace(strengths={"one": strength})

    def __call__(self, states):
        return states + (states[:, :1] > 1e6) * self.settings.strengths["one"]


def by_closure(strength):
    held = {"strength": [torch.tensor(strength)]}
    return lambda states: states + (states[:, :1] > 1e6) * held["strength"][0]


def by_global(strength):
    return eval(
        "lambda states: states + (states[:, :1] > 1e6) * S['s']", {"S": {"s": strength}, "__name__": "__main__"}
    )


@pytest.mark.parametrize("made", [Feature, lambda strength: Feature(strength).__call__, by_closure, by_global])
def test_a_run_resumes_only_under_the_same_function(model, made, tmp_path):
    for strength, outcome in (
        (2.0, nullcontext()),
        (2.0, nullcontext()),
        (3.0, pytest.raises(HookscopeError, match="edits")),
    ):
        with hookscope.edit(model, made(strength), layer=1), outcome:
            hookscope.extract(model, [IDS], out=tmp_path)


def test_an_attribute_is_not_taken_for_a_global(model, tmp_path):
    with (tmp_path / "log.txt").open("w") as log:
        function = eval("lambda x: torch.log(1 + x.abs())", {"torch": torch, "log": log, "__name__": "__main__"})
        with changed(model.model.layers[0], 0, None, function):
            expected = alone(model, [IDS])
        for _ in range(2):
            with hookscope.edit(model, function, layer=1):
                assert worst(hookscope.extract(model, [IDS], out=tmp_path / "run").tensor(), expected) < EXACT


def test_a_run_in_memory_hashes_no_function_and_is_not_taken_for_a_plain_one(model, tmp_path):
    hashed = []

    class Doubling:
        def __call__(self, states):
            return 2 * states

        def __reduce_ex__(self, _protocol):
            hashed.append(self)
            return "doubling"

    with hookscope.edit(model, Doubling(), layer=1):
        hookscope.extract(model, [IDS]).save(tmp_path)
    assert not hashed
    assert hookscope.load(tmp_path).manifest["edits"] == ["edit resid.1, tokens all"]
    with pytest.raises(HookscopeError, match="holds a different run"):
        hookscope.extract(model, [IDS], out=tmp_path)


def test_a_function_that_cannot_be_compared_runs_and_does_not_resume(model, tmp_path):
    lock = threading.Lock()
    with hookscope.edit(model, lambda states: states * (1 + lock.locked()), layer=1):
        assert worst(hookscope.extract(model, [IDS], out=tmp_path).tensor(), alone(tiny(), [IDS])) < EXACT
        with pytest.raises(HookscopeError, match="cannot be compared"):
            hookscope.extract(model, [IDS], out=tmp_path)


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("prompts", [[IDS] * 4, [[n, *IDS] for n in range(4, 8)]])
def test_one_draw_for_a_call_is_not_shared_among_rows(model, prompts, plan):
    with hookscope.edit(model, lambda states: states + torch.randn(HIDDEN), layer=1):
        noise = hookscope.extract(model, prompts, plan=plan).layer(1) - alone(tiny(), prompts)[:, 1]
    assert torch.pdist(noise).min() > 3


def test_a_functions_first_call_counts(model):
    scales = iter([0.0])
    with hookscope.edit(model, lambda states: states * next(scales, 1.0), layer=1):
        assert not hookscope.extract(model, [IDS]).layer(1).any()


def test_constants_and_indices_may_leave_torch(model):
    vector = torch.linspace(-1, 1, HIDDEN)
    with hookscope.steer(model, layer=2, vector=vector):
        expected = hookscope.gradients(model, [IDS], [[20]], layers=1).tensor()

    def steered(states):
        return states + torch.tensor(vector.numpy()) + 0 * states.argmax(1).tolist()[0]

    with hookscope.edit(model, steered, layer=2):
        assert worst(hookscope.gradients(model, [IDS], [[20]], layers=1).tensor(), expected) < EXACT
