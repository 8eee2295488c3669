"""`hookscope check` passes what is right, and fails what is not."""

import re

import pytest
from support import tiny

from hookscope.apps.check import outcomes, trials
from hookscope.cli import main
from hookscope.engine import tree_decoder
from hookscope.engine.mixers import kernels


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")


def results(output):
    """Each call's results, in the table."""
    found = {}
    for call, result in re.findall(r"^│ (\w+) +│[^│]+│ (.+?) +│", output, re.MULTILINE):
        found.setdefault(call, set()).add(result)
    return found


def only(monkeypatch, *calls):
    monkeypatch.setattr(outcomes, "TRIALS", {key: one for key, one in trials.TRIALS.items() if key[0] in calls})


def test_every_call_is_exact_in_float32(cli, saved):
    found = results(cli("check", "--model", saved))
    assert found == {call: {"exact"} for call, _ in trials.TRIALS}
    assert {"extract", "capture", "score", "generate", "attribute", "trace", "knock_out", "logit_lens"} < found.keys()


def test_half_precision_is_within_rounding(cli, saved, monkeypatch):
    only(monkeypatch, "generate")
    assert results(cli("check", "--model", saved, "--dtype", "bfloat16")) == {"generate": {"within rounding"}}


def test_a_refusal_says_why_and_is_no_fault(cli, tmp_path, monkeypatch):
    only(monkeypatch, "knock_out", "attribute")
    tiny("mamba").save_pretrained(tmp_path)
    output = cli("check", "--model", tmp_path)
    assert results(output) == {"knock_out": {"refused"}, "attribute": {"refused"}}
    assert "cannot honour knock_out" in output and "tokenizer" in output


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu", "accelerator"])
def test_a_kernel_that_fails_at_one_size(saved, dtype, on_cpu, monkeypatch, capsys):
    name = "cpu_flash" if on_cpu else "accelerator_flash"
    real = getattr(kernels, name)
    monkeypatch.setattr(kernels, "on_cpu", lambda _: on_cpu)
    monkeypatch.setattr(kernels, name, lambda call, q, *rest: real(call, q.roll(int(q.shape[2] == 65), 2), *rest))
    monkeypatch.setattr(outcomes, "TRIALS", {key: one for key, one in trials.TRIALS.items() if "tile" in key[1]})
    assert main(["check", "--model", str(saved), "--dtype", dtype]) == 1
    output, error = capsys.readouterr()
    assert results(output) == {"extract": {"WRONG"}} and "Do not trust these calls in this set-up: extract" in error


def test_a_decoder_that_goes_wrong_after_the_steps_of_its_proof(saved, monkeypatch, capsys):
    real = tree_decoder.TreeDecoder.advance
    monkeypatch.setattr(
        tree_decoder.TreeDecoder, "advance", lambda self, kept, tokens: real(self, kept, tokens + (self._width > 20))
    )
    only(monkeypatch, "generate", "score")
    assert main(["check", "--model", str(saved)]) == 1
    assert results(capsys.readouterr().out) == {"score": {"exact"}, "generate": {"WRONG"}}
