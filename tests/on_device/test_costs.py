"""Launches, waits and copies, as the simulated device counts them."""

import runpy
from pathlib import Path

import pytest
import torch
from support import EXACT, HIDDEN, alone, branching, random_ids, tiny, tokens_through, worst

import hookscope
from hookscope.core.options import Options
from hookscope.model.loading import ModelSource

pytestmark = pytest.mark.usefixtures("simulated", "unchecked")


def counted(simulated, work):
    work()  # the proof
    with simulated.counting() as counts:
        work()
    return counts


@pytest.mark.parametrize(
    "figure, arguments, most",
    [
        ("unrelated_rows", [], 500),
        ("shared_start", [], 650),
        ("hybrid", [], 8),
        ("attention_waits", [True, 24], 0),
        ("attention_waits", [False, 24], 0),
        ("score_waits", [], 100),
    ],
)
def test_the_benchmarks_counts(figure, arguments, most):
    assert runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "device_counts.py")[figure](*arguments) <= most


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_more_blocks_add_no_waits(family, simulated, device):
    def waits(depth):
        model = tiny(family, "eager", num_hidden_layers=depth).to(device)
        with hookscope.knock_out(model, spans=(0, 1)), hookscope.steer(model, layer=1, vector=torch.ones(HIDDEN)):
            counts = counted(simulated, lambda: hookscope.score(model, branching(), [[5, 6]] * 7, chunk_tokens=16))
        return counts.waits

    assert waits(2) == waits(4) != {}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("start, kind", [(3, "causal"), (600, "mask")])
def test_shared_text_runs_once(family, start, kind, simulated, device):
    """A short start is copied within attention, which then needs no mask. A long one is not."""
    model, prompts = tiny(family).to(device), [random_ids(start) + [n] + random_ids(29, n) for n in range(4, 24)]
    with tokens_through(model.model.layers[0].mlp) as seen:
        counts = counted(simulated, lambda: seen.clear() or hookscope.extract(model, prompts))
    assert sum(seen) == start + 20 * 30 and kind in {call.kind for call in counts.attention}
    assert kind == "mask" or {call.kind for call in counts.attention} == {kind}


def test_a_step_of_decoding_waits_once(model, simulated):
    model.generation_config.eos_token_id = None
    few, many = (
        counted(simulated, lambda count=count: hookscope.generate(model, branching(), count, temperature=1, top_k=9))
        for count in (2, 12)
    )
    assert list((many.waits - few.waits).values()) == [10]


def test_no_attention_is_left_to_cudnn(model, simulated):
    with simulated.counting() as counts:
        for plan in "auto", "padded":
            hookscope.generate(model, branching(), 2, plan=plan)
            hookscope.gradients(model, [random_ids(64)], [[20]], plan=plan)
    assert {call.allows_cudnn for call in counts.attention} == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def streamed(saved, device):
    return ModelSource(saved, None, Options(device=str(device), stream_weights=True)).stack.model


@pytest.mark.parametrize("tokens, spans, count", [("last", None, 1), ("span", (3, 5), 2)])
def test_only_the_wanted_vectors_go_to_the_host(saved, device, tokens, spans, count, simulated, tmp_path):
    def to_host(rows):
        prompts, how = [random_ids(200, n) for n in range(rows)], {"device": str(device), "stream_weights": True}
        with simulated.counting() as counts:
            hookscope.extract(saved, prompts, tokens=tokens, spans=spans, out=tmp_path / str(rows), **how)
        return counts.bytes_to_host

    assert to_host(7) - to_host(1) == 6 * count * 4 * HIDDEN * 4  # rows, tokens, layers, width and bytes


def test_streamed_weights_are_copied_ahead_from_pinned_memory(streamed, simulated):
    counts = counted(simulated, lambda: hookscope.extract(streamed, branching()))
    assert counts.uploads[True, True] == sum(weight.nbytes for weight in tiny().model.layers.parameters())
    assert not counts.caches_emptied and not counts.uploads[False, True]
    assert worst(hookscope.extract(streamed, branching()).tensor(), alone(tiny(), branching())) < EXACT
