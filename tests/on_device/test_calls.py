"""Every public call that takes a model, and every trial of `hookscope check`, in bfloat16 and wherever the weights lie.

The reference is the same call on a CPU in float32, which the other tests hold to the plain forward.
"""

import inspect
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    DEPTH,
    HIDDEN,
    TASKS,
    branching,
    byte_tokenizer,
    padded,
    planted_rows,
    random_ids,
    saved_autoencoder,
    tiny,
)
from transformers import AutoModelForCausalLM

import hookscope
from hookscope.apps.check.outcomes import outcomes
from hookscope.apps.check.trials import TRIALS, Subject
from hookscope.core.options import Options
from hookscope.model.loading import ModelSource

PROMPTS, ANSWERS, VECTOR = branching()[:5], [[20, 30]] * 5, torch.linspace(-1, 1, HIDDEN)


def save(folder, family="llama", spread=0.1):
    tiny(family, initializer_range=spread).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def split_after_first_block(first, later):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], str(first))
    return places | dict.fromkeys([*(f"model.layers.{n}" for n in range(1, DEPTH)), "model.norm", "lm_head"], later)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["loaded", "spread over two", "half on the CPU", "streamed"])
def placed(request, folder, device):
    if request.param in ("loaded", "streamed"):
        options = Options(device=str(device), stream_weights=request.param == "streamed")
        return ModelSource(folder, None, options).stack.model
    if request.param == "spread over two" and getattr(torch, device.type).device_count() < 2:
        pytest.skip("there is only one device")
    later = "cpu" if request.param == "half on the CPU" else f"{device.type}:1"
    return AutoModelForCausalLM.from_pretrained(folder, device_map=split_after_first_block(device, later))


def under(edit, **how):
    def call(model, _out):
        with edit(model, **how):
            states = hookscope.extract(model, PROMPTS, layers=-1).tensor()
            return states, hookscope.score(model, PROMPTS, ANSWERS).logprob

    return call


def extract(model, out):
    stored = hookscope.extract(model, PROMPTS, sites="resid,mlp,heads", tokens="last:3", out=out)
    shares = hookscope.extract(model, PROMPTS, sites="attention", spans=(0, 2)).tensor("attention")
    return *map(stored.tensor, stored.sites), shares, hookscope.extract(model, PROMPTS, tokens="mean").tensor()


def capture(model, _out):
    device = "cpu" if model.device.type == "meta" else model.device
    with torch.no_grad(), hookscope.capture(model) as cap:
        model(**{name: value.to(device) for name, value in padded(PROMPTS).items()})
    return [cap.activations.tensor()]


def generate(model, _out):
    """Rounding may tip a choice, so each token only has to be near the likeliest."""
    probes = {"any": hookscope.probe(hookscope.extract(model, PROMPTS[:4], layers=2), [0, 1, 0, 1])}
    greedy, sampled = (hookscope.generate(model, PROMPTS, 4, temperature=t, seed=0, probes=probes) for t in (0, 1))
    for prompt, reply in zip(PROMPTS, greedy):
        logits = on_cpu(model.name_or_path)(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(reply.ids)), reply.ids] < 0.1).all()
    assert [reply.ids for reply in sampled] != [reply.ids for reply in greedy]
    return [[len(reply.readings["any"]) for reply in greedy]]


def attribute(model, _out):
    asked = model, "How old?", "The owl is 20. The fox is 21. It naps.", "20"
    deleted, estimated = hookscope.attribute(*asked, by_layer=True), hookscope.attribute(*asked, method="estimate")
    return [one.logprob - one.scores for one in (deleted, estimated)]


def trace(model, _out):
    pair = random_ids(8), random_ids(8, 1)
    return [hookscope.trace(model, *pair, [20], "last:2", method=method).logprob for method in ("patch", "gradient")]


def scan(model, out):
    rows = planted_rows(8, 20)
    acts = hookscope.extract(model, rows, tokens="all", layers=1)
    probe = hookscope.probe(acts, "label")
    found = hookscope.scan(model, rows, probe, out=out).frame().score.to_numpy()
    assert found == pytest.approx(probe.logits(acts)[:, 1], abs=0.05 * np.abs(found).max())
    return [np.sign(found)]


def run_study(model, out):
    study = hookscope.run_study(model, TASKS[:2], out=out, max_new_tokens=2, causal=True, report=False)
    return study.answers.logprob.to_numpy(float), hookscope.load(out).tensor()


def read(model, _out):
    probe = hookscope.probe(hookscope.extract(model, PROMPTS[:4], layers=2), [0, 1, 0, 1])
    sizes = hookscope.read(model, PROMPTS, lambda states: states.norm(dim=-1), "mean").values
    return (
        sizes,
        hookscope.read(model, PROMPTS, ["0.1", "2.3"], top=1).values,
        np.sign(hookscope.read(model, PROMPTS[:4], probe, "last").values),
    )


def predict(model, _out):
    found = hookscope.predict(model, PROMPTS, "after-first", versus=hookscope.steer(model, layer=2, vector=VECTOR))
    other = hookscope.predict(model, PROMPTS[:2], "after-first", versus=on_cpu(model.name_or_path))
    return found.logprob, found.entropy, found.kl, other.logprob_versus


def logit_lens(model, _out):
    return [hookscope.logit_lens(model, given, 20).logprob for given in (hookscope.extract(model, PROMPTS), PROMPTS)]


def sweep(model, _out):
    table = hookscope.sweep(model, {1: VECTOR, 2: VECTOR}, PROMPTS, ANSWERS, scales=[1]).frame()
    return table.effect, table.kl


def top_examples(model, out):
    saved_autoencoder(out)
    sae = hookscope.load_autoencoder(out)
    top, found = hookscope.top_examples(model, PROMPTS, sae, k=1), hookscope.read(model, PROMPTS, sae, "last")
    with mock.patch("hookscope.api.top_examples._MEASURED_TOKENS", 0):
        tiled = hookscope.top_examples(model, PROMPTS, sae, k=1, units=range(3, 40))
    figures = [found.explained_variance, found.l0]
    return np.nan_to_num(top.values), top.density, np.nan_to_num(tiled.values), found.values, figures


CALLS = {
    "top_examples": top_examples,
    "sweep": sweep,
    "project_out": under(hookscope.project_out, vector=VECTOR),
    "clamp": under(hookscope.clamp, vector={1: VECTOR, 2: VECTOR}, high=-0.5),
    "read": read,
    "predict": predict,
    "extract": extract,
    "capture": capture,
    "score": lambda model, _: [hookscope.score(model, PROMPTS, ANSWERS, against=[[7]] * 5).difference],
    "generate": generate,
    "gradients": lambda model, _: [hookscope.gradients(model, PROMPTS, ANSWERS, tokens="mean").tensor()],
    "attention": lambda model, _: [hookscope.attention(model, PROMPTS[0]).weights],
    "logit_lens": logit_lens,
    "steer": under(hookscope.steer, layer=[1, 2], vector=VECTOR),
    "patch": under(hookscope.patch, layer=2, state=VECTOR, site="mlp"),
    "edit": under(hookscope.edit, function=torch.tanh, layer=2),
    "ablate": under(hookscope.ablate, units=["0.1", "2.0", "2.3"]),
    "knock_out": under(hookscope.knock_out, spans=(1, 3)),
    "edit_attention": under(hookscope.edit_attention, function=partial(torch.add, other=3), spans=(1, 3)),
    "attribute": attribute,
    "trace": trace,
    "scan": scan,
    "run_study": run_study,
}


@cache
def on_cpu(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def reference(folder, tmp_path_factory):
    return cache(lambda name: CALLS[name](on_cpu(str(folder)), tmp_path_factory.mktemp(name)))


def test_no_call_that_takes_a_model_is_left_out():
    calls = {name: getattr(hookscope, name) for name in hookscope.__all__}
    takes = {name: [*inspect.signature(one).parameters] for name, one in calls.items() if inspect.isfunction(one)}
    assert {name for name, parameters in takes.items() if parameters[0] == "model"} == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_it_does_on_a_cpu(placed, name, reference, tmp_path):
    for found, expected in zip(CALLS[name](placed, tmp_path), reference(name), strict=True):
        found, expected = (np.asarray(one.float() if torch.is_tensor(one) else one) for one in (found, expected))
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def assert_check_passes(model, *allowed):
    subject = Subject(ModelSource(model, None, Options()), {"plan": "auto", "chunk_tokens": None})
    found = list(outcomes(subject))
    assert not subject.on_cpu and len(found) == len(TRIALS)
    assert [one for one in found if one.result not in ("exact", "within rounding", *allowed)] == []


def test_every_trial_of_check(placed):
    assert_check_passes(placed)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_check_on_experts_sinks_and_recurrences(family, device, tmp_path):
    """In this gpt-oss, rounding tips the choice of an expert, which moves a vector by 47%."""
    assert_check_passes(AutoModelForCausalLM.from_pretrained(save(tmp_path, family, 0.15)).to(device), "refused")


def test_a_commands_summary_says_where_the_weights_are(folder, device, cli, tmp_path, monkeypatch):
    """As when accelerate finds room for only the embeddings and one block."""
    places = split_after_first_block(device, "cpu")
    monkeypatch.setattr("transformers.modeling_utils._get_device_map", lambda *_, **__: places)
    (tmp_path / "in.txt").write_text("Hello\n")
    sizes = [weight.numel() * 2 for weight in tiny().parameters()]
    there = sum(sizes[:10])
    summary = cli("capture", tmp_path / "in.txt", "--model", folder, "--out", tmp_path / "run")
    assert f"{there / 1024:.1f} KiB on {device}, {(sum(sizes) - there) / 1024:.1f} KiB on cpu" in summary
