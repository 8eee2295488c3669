"""One model that threads share."""

import asyncio
import contextvars
import itertools
import queue
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import EXACT, HIDDEN, alone, changed, footprint, greedy_by_hand, logprobs_of, random_ids, tiny, worst

import hookscope
from hookscope import HookscopeError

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


@contextmanager
def stranger():
    """Gives a function that runs a call in a thread that is already there, and waits for it."""
    calls = queue.Queue()

    def serve():
        for future, call in iter(calls.get, None):
            try:
                future.set_result(call())
            except HookscopeError as error:
                future.set_exception(error)

    def run(call, *args):
        calls.put((future := Future(), partial(call, *args)))
        return future.result(30)

    (thread := threading.Thread(target=serve, daemon=True)).start()
    yield run
    calls.put(None)
    thread.join()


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


def test_a_pools_job_is_steered_and_its_worker_is_clean_for_the_next(model):
    plain, steered, before = by_forward(model), steered_by_hand(model), footprint(model)
    with ThreadPoolExecutor(1) as pool:
        for call in scored, by_forward:  # the worker starts inside the first block, and is there for the second
            with steering(model):
                assert pool.submit(call, model).result() == pytest.approx(steered, abs=EXACT)
                assert list(pool.map(call, [model] * 2)) == pytest.approx([steered] * 2, abs=EXACT)
                assert pool.submit(in_thread, partial(call, model)).result() == pytest.approx(steered, abs=EXACT)
            assert pool.submit(call, model).result() == pytest.approx(plain, abs=EXACT)
    assert footprint(model) == before


def test_a_job_that_waits_in_a_pool_keeps_its_own_edit(model):
    go, before = threading.Event(), footprint(model)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait)
        jobs = []
        for scale in 1, 2:
            with steering(model, scale):
                jobs.append(pool.submit(scored, model))
                pool.submit(scored, model).cancel()
        jobs.append(pool.submit(scored, model))
        go.set()
    assert footprint(model) == before
    assert [job.result() for job in jobs] == pytest.approx([steered_by_hand(model, n) for n in (1, 2, 0)], abs=EXACT)


def test_a_thread_from_before_the_block_is_not_steered(model):
    with stranger() as elsewhere, steering(model):
        found = [elsewhere(call, model) for call in (scored, by_forward)]
    assert found == pytest.approx([by_forward(model)] * 2, abs=EXACT)


@pytest.mark.parametrize("begun", [False, True])
def test_a_generate_that_outlives_its_block_is_steered_to_its_end(model, begun):
    with changed(model.model.layers[0], 0, None, lambda state: state + VECTOR):
        expected = greedy_by_hand(model, IDS, 6, ends=())
    before, tokens, left = footprint(model), queue.Queue(), threading.Event()

    def put(ids):
        tokens.put(ids.flatten().tolist())
        if ids.numel() == 1 or not begun:
            left.wait()

    streamer = SimpleNamespace(put=put, end=lambda: tokens.put(None))
    asked = {"input_ids": torch.tensor([IDS]), "max_new_tokens": 6, "eos_token_id": None, "streamer": streamer}
    with steering(model):
        (thread := threading.Thread(target=model.generate, kwargs=asked)).start()
        found = tokens.get() + tokens.get() if begun else []
    left.set()
    found += itertools.chain(*iter(tokens.get, None))
    thread.join()
    assert found == IDS + expected and expected != greedy_by_hand(model, IDS, 6, ends=())
    assert footprint(model) == before


def test_a_second_call_after_the_block_is_refused(model):
    steered, left, found = steered_by_hand(model), threading.Event(), []

    def twice():
        left.wait()
        found.append(scored(model))
        scored(model)

    with ThreadPoolExecutor(1) as pool:
        with steering(model):
            job = pool.submit(twice)
        left.set()
        with pytest.raises(HookscopeError, match="has already called the model"):
            job.result()
    assert found == pytest.approx([steered], abs=EXACT)


def test_asyncio_hands_an_edit_on(model):
    async def later():
        await asyncio.sleep(0)
        return scored(model)

    async def main():
        with steering(model):
            threaded = await asyncio.to_thread(scored, model)
            pooled = await asyncio.get_running_loop().run_in_executor(None, scored, model)
            task = asyncio.create_task(later())
        return threaded, pooled, await task, await asyncio.to_thread(scored, model)

    assert asyncio.run(main()) == pytest.approx([steered_by_hand(model, n) for n in (1, 1, 1, 0)], abs=EXACT)


@pytest.fixture
def run_sync():
    """As `anyio.to_thread.run_sync`: the first job starts a worker, and each job runs in its caller's context."""
    with ExitStack() as stack:
        worker = cache(lambda: stack.enter_context(stranger()))

        async def run(call, *args):
            return worker()(contextvars.copy_context().run, call, *args)

        yield run


@pytest.mark.parametrize("call", [scored, by_forward])
def test_a_worker_that_one_request_started_does_not_edit_the_next(model, call, run_sync):
    """As in FastAPI, whose handlers share anyio's workers."""

    async def steered_request(begun, others_done):
        with steering(model):
            found = await run_sync(call, model)
            begun.set()
            await others_done.wait()
        return found

    async def server():
        begun, others_done = asyncio.Event(), asyncio.Event()
        steered = asyncio.create_task(steered_request(begun, others_done))
        await begun.wait()
        found = [await run_sync(call, model)]
        others_done.set()
        return found + [await steered] + [await run_sync(call, model) for _ in range(2)]

    assert asyncio.run(server()) == pytest.approx([steered_by_hand(model, n) for n in (0, 1, 0, 0)], abs=EXACT)


def test_a_jobs_own_context_wins(model):
    plain, left = contextvars.copy_context(), threading.Event()

    async def task():
        return scored(model)

    async def tasks():
        with steering(model):
            started = [asyncio.create_task(task(), context=one) for one in (plain, contextvars.copy_context())]
        return [await one for one in started]

    with ThreadPoolExecutor(1) as pool:
        with steering(model):
            pool.submit(left.wait)
            jobs = [pool.submit(one.run, by_forward, model) for one in (plain, contextvars.copy_context())]
        left.set()
    for found in [job.result() for job in jobs], asyncio.run(tasks()):
        assert found == pytest.approx([steered_by_hand(model, n) for n in (0, 1)], abs=EXACT)


def test_a_runner_from_before_the_block_runs_edited_within_it(model):
    async def main():
        return by_forward(model)

    with asyncio.Runner() as runner:
        with steering(model):
            found = [runner.run(main())]
        found.append(runner.run(main()))
    assert found == pytest.approx([steered_by_hand(model, n) for n in (1, 0)], abs=EXACT)


def test_a_task_that_outlives_its_block_hands_its_one_call_to_a_worker(model, run_sync):
    async def twice(found):
        for _ in range(2):
            found.append(await run_sync(by_forward, model))

    async def main(found):
        await run_sync(int)  # so that the worker is from before the block
        with steering(model):
            task = asyncio.create_task(twice(found))
        await task

    with pytest.raises(HookscopeError, match="has already called"):
        asyncio.run(main(found := []))
    assert found == pytest.approx([steered_by_hand(model)], abs=EXACT)


def test_a_thread_is_steered_under_a_wrapper_like_sentrys(model, monkeypatch):
    def start(thread, real=threading.Thread.start):
        run = getattr(thread.run, "__func__", thread.run)
        thread.run = lambda: run(threading.current_thread())
        real(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    found = []
    with steering(model):
        (thread := threading.Thread(target=lambda: found.append(scored(model)))).start()
        thread.join()
    assert found == pytest.approx([steered_by_hand(model)], abs=EXACT)


@pytest.mark.parametrize("call", [scored, by_forward])
def test_a_thread_pool_of_multiprocessing_serves_each_job_as_it_came(model, call):
    plain, steered, before, left = by_forward(model), steered_by_hand(model), footprint(model), threading.Event()
    with ThreadPool(1) as earlier:
        with steering(model):
            within = ThreadPool(1)
            for pool in earlier, within:
                found = [pool.apply(call, [model]), *pool.map(call, [model] * 2), *pool.imap(call, [model])]
                assert found + pool.starmap(call, [[model]]) == pytest.approx([steered] * 5, abs=EXACT)
            earlier.apply_async(left.wait)
            late = earlier.map_async(call, [model] * 2, chunksize=2)
        left.set()
        assert late.get() == pytest.approx([steered] * 2, abs=EXACT)
        with within:
            assert [pool.apply(call, [model]) for pool in (earlier, within)] == pytest.approx([plain] * 2, abs=EXACT)
    assert footprint(model) == before


def test_tasks_enter_one_edit_at_the_same_time(model):
    edit, before = steering(model), footprint(model)

    async def request(turns):
        with edit:
            for _ in range(turns):
                await asyncio.sleep(0)
            inside = scored(model)
        return inside, scored(model)

    async def all_three():
        return await asyncio.gather(request(1), request(3), request(2))

    expected = [steered_by_hand(model, n) for n in (1, 0)]
    assert [list(found) for found in asyncio.run(all_three())] == [pytest.approx(expected, abs=EXACT)] * 3
    assert footprint(model) == before


def test_python_is_left_as_it_was(model):
    def starters():
        return (
            threading.Thread.start,
            ThreadPoolExecutor.submit,
            asyncio.BaseEventLoop.create_task,
            {**vars(ThreadPool)},
        )

    before = starters()
    with steering(model), hookscope.capture(model):
        in_thread(lambda: by_forward(model))
        assert starters() != before
    assert starters() == before


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_on_token_may_wait_for_another_threads_call(model, plan):
    found = []
    with stranger() as elsewhere, steering(model):
        reply = hookscope.generate(
            model, [IDS], 3, plan=plan, on_token=lambda *_: found.append(elsewhere(scored, model))
        )[0]
    assert found == pytest.approx([by_forward(model)] * 3, abs=EXACT)
    with changed(model.model.layers[0], 0, None, lambda state: state + VECTOR):
        assert reply.ids == greedy_by_hand(model, IDS, 3)


def test_a_wait_inside_a_pass_is_refused(model, monkeypatch):
    monkeypatch.setattr("hookscope.hooks.model_lock.PATIENCE", 0.1)
    with (
        stranger() as elsewhere,
        hookscope.edit(model, lambda states: states + float(elsewhere(scored, model)), layer=1),
        pytest.raises(HookscopeError, match="might never start"),
    ):
        scored(model)


def test_tasks_of_one_thread_keep_their_edits_apart(model):
    async def request(scale):
        with steering(model, scale):
            await asyncio.sleep(0)
            return scored(model)

    async def both():
        return await asyncio.gather(request(1), request(2))

    assert asyncio.run(both()) == pytest.approx([steered_by_hand(model, scale) for scale in (1, 2)], abs=EXACT)


def test_a_capture_takes_its_workers_passes_and_not_a_strangers(model):
    with stranger() as elsewhere:
        with hookscope.capture(model) as cap:
            model(torch.tensor([IDS]))
            elsewhere(model, torch.tensor([ANSWER]))
            in_thread(lambda: model(torch.tensor([OTHER])))
        assert worst(cap.activations.tensor(), alone(model, [IDS, OTHER])) < EXACT

        with hookscope.capture(model) as cap:  # as long as it runs nothing itself, any thread may be its worker
            elsewhere(model, torch.tensor([OTHER]))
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
    assert moment >= 8 and footprint(model) == before
