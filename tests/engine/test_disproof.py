"""The block-wise plan proves wrong in the middle of a call: nothing that it gave passes for right."""

import itertools
import json

import pytest
from support import EXACT, TASKS, alone, greedy_by_hand, logprobs_of, random_ids, worst

import hookscope
from hookscope import HookscopeError, HookscopeWarning
from hookscope.core.errors import Disproved
from hookscope.engine.mixers import kernels
from hookscope.engine.spot_checks import SpotChecks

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


def stopped():
    return pytest.raises(HookscopeError, match="in doubt.*real work differed.*--plan padded.*--plan block-wise")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if "doubt" not in path.name}


def test_a_call_in_memory_does_its_work_again(model):
    with disproved():
        acts = hookscope.extract(model, PROMPTS, shard_rows=2)
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT and acts.manifest["plan"]["name"] == "padded"


def test_a_stored_run_stops_whole_and_starts_anew_only_on_request(model, saved, tmp_path):
    def extract(**options):  # which loads the model anew, so that it would pass the proof
        return hookscope.extract(saved, PROMPTS, shard_rows=2, out=tmp_path, **options)

    with stopped():
        extract()
    kept = files_in(tmp_path)
    for again in extract, lambda: hookscope.load(tmp_path, partial=True):
        with stopped():
            again()
    assert "shard-000000.safetensors" in kept and files_in(tmp_path) == kept
    acts = extract(plan="padded")
    assert worst(acts.tensor(), alone(model, PROMPTS)) < EXACT and acts.manifest["plan"]["name"] == "padded"
    (tmp_path / "shard-000001.safetensors").unlink()
    assert worst(extract().tensor(), alone(model, PROMPTS)) < EXACT  # the run keeps to the padded plan
    with pytest.raises(HookscopeError, match="another plan than block-wise.*--overwrite"):
        extract(plan="block-wise")


def test_a_stored_run_goes_on_as_it_is_on_request(model, cli, tmp_path):
    with stopped():
        hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path)
    first = (tmp_path / "shard-000000.safetensors").read_bytes()
    for _ in range(2):
        acts = hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path, plan="block-wise")
        assert worst(acts.tensor()[2:], alone(model, PROMPTS[2:])) < EXACT  # the fault is in the checked work alone
        assert (tmp_path / "shard-000000.safetensors").read_bytes() == first
        assert acts.manifest["plan"]["name"] == "block-wise" and "differed" in acts.manifest["plan"]["failed_check"]
        assert "it went on although a row" in cli("inspect", tmp_path)
        (tmp_path / "shard-000002.safetensors").unlink()
    with pytest.raises(HookscopeError, match="another plan than padded.*--overwrite"):
        hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path, plan="padded")
    acts = hookscope.extract(model, PROMPTS, out=tmp_path, overwrite=True)
    assert "failed_check" not in acts.manifest["plan"] and not (tmp_path / "overruled.json").exists()


def test_repeating_a_command_overrules_nothing(saved, tmp_path):
    def extract():
        return hookscope.extract(saved, PROMPTS, shard_rows=2, out=tmp_path, plan="block-wise")

    for _ in range(2):
        with pytest.raises(HookscopeError, match="in doubt.*renaming in-doubt.json to overruled.json"):
            extract()
    (tmp_path / "in-doubt.json").rename(tmp_path / "overruled.json")
    assert "differed" in extract().manifest["plan"]["failed_check"]


@pytest.mark.parametrize("plan", ["padded", "block-wise"])
def test_a_stored_attribution_takes_either_way_on(saved, cli, tmp_path, plan):
    task = {"question": "How old?", "context": "The owl is 20. The fox is 21. " * 8, "answer": "20"}
    (tasks := tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task | {"id": n}) + "\n" for n in "ab"))
    words = "attribute", tasks, "--model", saved, "--out", tmp_path / "run", "--explain", "answer"
    assert "in doubt" in cli(*words, fails=True)
    cli(*words, "--plan", plan)
    (last := tmp_path / "run" / "attribution-000001.json").unlink()
    cli(*words, *(["--plan", plan] if plan == "block-wise" else []))
    assert json.loads(last.read_text())["found"]


def test_a_released_note_of_a_disproof_still_counts(model, tmp_path):
    hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path, plan="padded")
    (tmp_path / "disproved.json").write_text('"a row differed"')
    (tmp_path / "shard-000001.safetensors").unlink()
    assert worst(hookscope.extract(model, PROMPTS, shard_rows=2, out=tmp_path).tensor(), alone(model, PROMPTS)) < EXACT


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
    with stopped():
        hookscope.run_study(model, TASKS[:4], out=tmp_path / "found", **asked)
    found = hookscope.run_study(model, TASKS[:4], out=tmp_path / "found", plan="padded", **asked)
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
