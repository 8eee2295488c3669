"""The block-wise plan proves wrong in the middle of a call: nothing that it gave may stay."""

import itertools

import pytest
from support import EXACT, TASKS, alone, greedy_by_hand, logprobs_of, random_ids, worst

import hookscope
from hookscope import HookscopeError, HookscopeWarning
from hookscope.core.errors import Disproved
from hookscope.engine.mixers import kernels
from hookscope.engine.spot_checks import SpotChecks
from hookscope.store.writer import RunWriter

PROMPTS = [random_ids(40, n) for n in range(6)]


@pytest.fixture(autouse=True)
def late_fault(monkeypatch):
    """Real work comes out wrong from the start, and only the second job's check sees it."""
    jobs, real = itertools.count(), kernels.scaled_dot_product_attention
    postponed = []  # while it is not empty

    def run(_self, _model, job, work):
        if max(len(row.ids) for row in job.rows) < 40:  # a trial of a decoder
            return work(job)
        with monkeypatch.context() as faulty:
            faulty.setattr(kernels, "on_cpu", lambda _: False)
            faulty.setattr(kernels, "scaled_dot_product_attention", lambda *args, **more: -real(*args, **more))
            work(job)
        if next(jobs) and not postponed:
            raise Disproved("a row of the real work differed")

    monkeypatch.setattr(SpotChecks, "run", run)
    return postponed


def disproved():
    return pytest.warns(HookscopeWarning, match="real work differed")


@pytest.mark.parametrize("stored", [False, True])
def test_earlier_shards_are_computed_again(model, stored, tmp_path):
    with disproved():
        acts = hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path if stored else None)
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT and acts.manifest["plan"]["name"] == "padded"


def test_a_run_that_is_killed_in_doubt_does_not_open_and_resumes_right(model, saved, tmp_path, monkeypatch):
    starts, real = itertools.count(), RunWriter._begin

    def begin(*args):
        if next(starts) == 1:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(RunWriter, "_begin", begin)
    with disproved(), pytest.raises(KeyboardInterrupt):
        hookscope.extract(saved, PROMPTS, shard_rows=2, out=tmp_path)
    with pytest.raises(HookscopeError, match="in doubt"):
        hookscope.load(tmp_path)
    acts = hookscope.extract(saved, PROMPTS, shard_rows=2, out=tmp_path)  # loaded anew, so it would pass the proof
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT


def test_scores(model):
    hookscope.score(model, PROMPTS[:1], [[20]])
    with disproved():
        found = hookscope.score(model, PROMPTS, [[20]] * 6).logprob
    assert found == pytest.approx([logprobs_of(model, ids, [20]).sum() for ids in PROMPTS], abs=EXACT)


def test_replies(model):
    hookscope.score(model, PROMPTS[:1], [[20]])
    with disproved():
        replies = hookscope.generate(model, PROMPTS, 3)
    assert [reply.ids for reply in replies] == [greedy_by_hand(model, ids, 3) for ids in PROMPTS]


def test_tokens_that_were_handed_out_cannot_be_taken_back(model, monkeypatch, late_fault):
    late_fault.append("until a token is out")
    monkeypatch.setattr("hookscope.engine.generation._PREFILL_TOKENS", 100)
    with disproved(), pytest.raises(HookscopeError, match="after on_token had got tokens"):
        hookscope.generate(model, PROMPTS, 3, on_token=lambda *_: late_fault.clear())


def test_a_study(model, tokenizer, tmp_path):
    asked = {"tokenizer": tokenizer, "max_new_tokens": 2, "report": False, "shard_rows": 4}
    with disproved():
        found = hookscope.run_study(model, TASKS[:4], out=tmp_path / "found", **asked)
    expected = hookscope.run_study(model, TASKS[:4], out=tmp_path / "expected", plan="padded", **asked)
    assert found.answers.logprob.tolist() == pytest.approx(expected.answers.logprob.tolist(), abs=EXACT)
    assert worst(*(hookscope.load(tmp_path / name).tensor() for name in ("found", "expected"))) < EXACT


def test_an_attribution(model, tokenizer):
    asked = {"question": "How old?", "context": "The owl is 20. The fox is 21.", "answer": "20", "tokenizer": tokenizer}
    hookscope.score(model, PROMPTS[:1], [[20]])
    with disproved():
        found = hookscope.attribute(model, **asked, method="delete")
    assert found.scores == pytest.approx(
        hookscope.attribute(model, **asked, method="delete", plan="padded").scores, abs=1e-3
    )
