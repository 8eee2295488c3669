"""One model that threads share."""

import asyncio
import contextvars
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import EXACT, HIDDEN, alone, changed, footprint, logprobs_of, random_ids, tiny, worst

import hookscope
from hookscope import HookscopeError, HookscopeWarning

IDS, OTHER, ANSWER = random_ids(9), random_ids(5), [20, 30]
VECTOR = torch.linspace(-2, 2, HIDDEN)


def steering(model, scale=1):
    return hookscope.steer(model, layer=1, vector=VECTOR, scale=scale)


def steered_by_hand(model, scale=1):
    with changed(model.model.layers[0], 0, None, lambda state: state + scale * VECTOR):
        return logprobs_of(model, IDS, ANSWER).sum()


def scored(model):
    return hookscope.score(model, [IDS], [ANSWER]).logprob[0]


def by_forward(model):
    return logprobs_of(model, IDS, ANSWER).sum()


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_each_thread_gets_its_own_result(model):
    expected, before = {scale: steered_by_hand(model, scale) for scale in (0, 1, 2)}, footprint(model)

    def loop(scale, call):
        for _ in range(12):
            if scale:
                with steering(model, scale):
                    found = call(model)
            else:
                found = call(model)
            assert found == pytest.approx(expected[scale], abs=EXACT)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(loop, [1, 2, 0, 0, 0], [scored, by_forward, scored, by_forward, by_forward]))
    finally:
        sys.setswitchinterval(interval)
    assert footprint(model) == before


def test_a_call_waits_for_a_plain_pass_that_began_before_it(model):
    expected, inside, real = by_forward(model), threading.Event(), type(model.model.norm).forward

    def slow(norm, state):
        if norm is model.model.layers[1].input_layernorm and not inside.is_set():
            inside.set()
            threading.Event().wait(0.3)
            assert not norm._forward_hooks and not model.model.layers[1]._forward_hooks
        return real(norm, state)

    with mock.patch.object(type(model.model.norm), "forward", slow), ThreadPoolExecutor(1) as pool:
        plain = pool.submit(by_forward, model)
        inside.wait()
        assert scored(model) == pytest.approx(expected, abs=EXACT) == plain.result()


def test_an_edit_reaches_another_thread_only_with_its_context(model):
    plain, steered = by_forward(model), steered_by_hand(model)
    with steering(model):
        context = contextvars.copy_context()
        assert in_thread(lambda: scored(model)) == pytest.approx(plain, abs=EXACT)
        assert in_thread(lambda: context.run(scored, model)) == pytest.approx(steered, abs=EXACT)
        with pytest.warns(HookscopeWarning, match="copy_context"):
            in_thread(lambda: model.generate(torch.tensor([IDS]), max_new_tokens=1, streamer=mock.Mock()))
    with hookscope.capture(model):
        assert context.run(by_forward, model) == pytest.approx(plain, abs=EXACT)


def test_tasks_of_one_thread_keep_their_edits_apart(model):
    async def request(scale):
        with steering(model, scale):
            await asyncio.sleep(0)
            return scored(model)

    async def both():
        return await asyncio.gather(request(1), request(2))

    assert asyncio.run(both()) == pytest.approx([steered_by_hand(model, scale) for scale in (1, 2)], abs=EXACT)


def test_a_capture_takes_its_workers_passes_and_not_a_strangers(model):
    with ThreadPoolExecutor(1) as strangers:
        strangers.submit(int).result()
        with hookscope.capture(model) as cap:
            model(torch.tensor([IDS]))
            strangers.submit(model, torch.tensor([ANSWER])).result()
            in_thread(lambda: model(torch.tensor([OTHER])))
        assert worst(cap.activations.tensor(), alone(model, [IDS, OTHER])) < EXACT

        with hookscope.capture(model) as cap:  # as long as it runs nothing itself, any thread may be its worker
            strangers.submit(model, torch.tensor([OTHER])).result()
            with pytest.raises(HookscopeError, match="another thread's"):
                model(torch.tensor([IDS]))
        assert worst(cap.activations.tensor(), alone(model, [OTHER])) < EXACT


def test_an_interrupt_in_any_clean_up_leaves_nothing_behind():
    model = tiny(num_hidden_layers=1).train()
    before, real = footprint(model), torch.utils.hooks.RemovableHandle.remove
    for moment in itertools.count():
        calls = itertools.count()

        def remove(handle, calls=calls, moment=moment):
            if next(calls) == moment:
                raise KeyboardInterrupt
            real(handle)

        with mock.patch.object(torch.utils.hooks.RemovableHandle, "remove", remove):
            try:
                with hookscope.steer(model, layer=1, vector=VECTOR, site="mlp"):
                    scored(model)
            except KeyboardInterrupt:
                assert footprint(model) == before
                continue
        break
    assert moment > 8 and footprint(model) == before
