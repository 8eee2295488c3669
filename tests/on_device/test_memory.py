"""Batches go by the device's free memory, and are halved where it runs out."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import EXACT, alone, greedy_by_hand, logprobs_of, random_ids, tiny, worst

import hookscope
from hookscope import HookscopeError
from hookscope.engine import tree_decoder
from hookscope.engine.spill import Spill
from hookscope.model import room

pytestmark = pytest.mark.usefixtures("unchecked")
PROMPTS = [random_ids(100, n) for n in range(16)]


@pytest.fixture
def batches(monkeypatch):
    """The rows of each batch that has begun to decode."""
    sizes, real = [], tree_decoder.TreeDecoder.start

    def start(decoder):
        sizes.extend([len(decoder._rows)] if len(decoder._rows[0].ids) > 30 else [])  # the proof's rows are shorter
        return real(decoder)

    monkeypatch.setattr(tree_decoder.TreeDecoder, "start", start)
    return sizes


@pytest.fixture
def overrated(simulated, monkeypatch):
    """The device claims room that it lacks, as when another process takes some."""
    monkeypatch.setattr(room, "free_bytes", lambda _: 1 << 36)
    return simulated


def test_as_many_rows_decode_together_as_there_is_room_for(model, simulated, batches):
    hookscope.generate(model, [random_ids(2000, n) for n in range(16)], 1)
    assert batches == [16]
    batches.clear()
    with simulated.room_for(5 << 20) as memory:
        hookscope.generate(model, [random_ids(100, n) for n in range(64)], 2, chunk_tokens=256)
    assert sum(batches) == 64 and 8 <= max(batches) < 64 and not memory.failures


def test_batch_size_changes_no_reply(model, batches):
    sampled = {"max_new_tokens": 4, "temperature": 1, "seed": 0}
    assert hookscope.generate(model, PROMPTS, batch_size=5, **sampled) == hookscope.generate(model, PROMPTS, **sampled)
    assert batches == [5, 5, 5, 1, 16]


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_a_full_device_gets_fewer_rows(model, overrated, plan):
    hookscope.generate(model, PROMPTS[:1], 2, plan=plan)
    with overrated.room_for(600_000) as memory:
        replies = hookscope.generate(model, PROMPTS, 3, plan=plan)
    assert memory.failures and [reply.ids for reply in replies] == [greedy_by_hand(tiny(), ids, 3) for ids in PROMPTS]


def test_one_long_prompt_leaves_the_others_their_batch(model, overrated, batches):
    prompts = [[4, *random_ids(1500)], *(random_ids(32, n) for n in range(16))]
    hookscope.generate(model, prompts[1:2], 2)
    batches.clear()
    with overrated.room_for(2_000_000) as memory:
        hookscope.generate(model, prompts, 2)
    assert memory.failures and batches == [1, 16]


@pytest.mark.parametrize("where", ["softmax", "searchsorted", "silu"])
def test_replies_go_on_where_memory_ran_out_between_two_tokens(model, where, batches, monkeypatch):
    model.generation_config.eos_token_id = None
    owner = {"softmax": torch.Tensor, "searchsorted": torch, "silu": torch.nn.functional}[where]
    real, made, failed = getattr(owner, where), [], []
    probe = hookscope.probe(hookscope.extract(model, PROMPTS[:4]), [0, 1] * 2, layers=2)

    def fails_once(*args, **more):
        if len(made) == 3 * 6 and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError
        return real(*args, **more)

    def replies(**more):
        with hookscope.steer(model, layer=1, vector=torch.ones(32), tokens="last"):
            return hookscope.generate(model, PROMPTS[:6], 6, temperature=1, seed=0, probes={"any": probe}, **more)

    expected = replies()
    monkeypatch.setattr(owner, where, fails_once)
    found = replies(on_token=lambda row, token, _: made.append((row, token)))
    assert failed and batches == [6, 6, 3, 3] and found == expected
    assert Counter(made) == Counter((row, token) for row, reply in enumerate(expected) for token in reply.ids)
    assert np.allclose(*([reply.readings["any"] for reply in one] for one in (found, expected)), atol=1e-3)


def test_the_head_takes_fewer_rows(device, overrated):
    model, answer = tiny(vocab_size=20000).to(device), random_ids(200)
    hookscope.score(model, [[5]], [[6]])
    with overrated.room_for(4 << 20) as memory:
        found = hookscope.score(model, [[5]], [answer]).per_token[0]
    assert memory.failures and found == pytest.approx(logprobs_of(tiny(vocab_size=20000), [5], answer), abs=EXACT)


def test_gradients_and_states_take_smaller_chunks(model, overrated):
    def gradients(model):
        return hookscope.gradients(model, PROMPTS[:6], [[20]] * 6, tokens="mean").tensor()

    gradients(model), hookscope.extract(model, PROMPTS[:1])
    with overrated.room_for(600_000) as memory:
        assert worst(gradients(model), gradients(tiny())) < 1e-3 and memory.failures
    with overrated.room_for(600_000) as memory:
        assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(tiny(), PROMPTS)) < EXACT and memory.failures


@pytest.mark.parametrize("size", [1000, 30_000, 50_000])
def test_where_nothing_fits_the_advice_is_to_stream(model, saved, device, size, overrated):
    long = [random_ids(2000)]
    for call in (
        lambda: hookscope.extract(saved, long, device=str(device)),
        lambda: hookscope.extract(model, long),
        lambda: hookscope.generate(model, long * 2, 2),
        lambda: hookscope.gradients(model, long, [[20]]),
        lambda: hookscope.score(model, long, [[20]]),
        lambda: hookscope.extract(model, long, sites="heads"),
    ):
        with overrated.room_for(size), pytest.raises(HookscopeError, match="ran out of memory.*--stream-weights"):
            call()


def test_what_waits_between_blocks_takes_a_share_of_free_memory(device, simulated):
    stream = torch.ones(1000, device=device)
    with simulated.room_for(10 * stream.nbytes) as memory, Spill() as spill:
        before = memory.used[0]
        for n in range(6):
            spill.put(n, stream)
        assert memory.used[0] - before == 2 * stream.nbytes
        assert all(spill.pop(n).equal(stream) for n in range(6))
