"""A model that is split over processes, on gloo."""

import re
from pathlib import Path

import pytest
from support import EXACT, alone, random_ids, two_processes, worst, write_lines

import hookscope


def test_every_call_gives_the_whole_models_results(saved, tmp_path):
    script = Path(__file__).with_name("split_model.py")
    said = two_processes(saved, tmp_path, "tp,fsdp", program=[script])
    assert "FAILED" not in said, said
    assert said.count("passed") == 2 * 2 * script.read_text("utf-8").count("@check")


@pytest.mark.slow
def test_two_copies_of_a_split_model_share_the_windows(model, saved, tmp_path):
    prompts = [random_ids(9, n) for n in range(10)]
    write_lines(tmp_path / "rows.jsonl", [{"prompt": ids} for ids in prompts])
    words = "capture", tmp_path / "rows.jsonl", "--model", saved, "--shard-rows", 2, "--out", tmp_path / "run"
    assert two_processes(*words, "--tensor-parallel", 2, count=4).count("block-wise") == 1
    assert worst(hookscope.load(tmp_path / "run").tensor(), alone(model, prompts)) < EXACT


@pytest.mark.slow
def test_check_runs_on_it(saved):
    said = two_processes("check", "--model", saved, "--tensor-parallel", 2)
    assert "split over 2 processes" in said and not re.search("refused|WRONG|FAILED", said)


def test_what_cannot_be_split_is_refused(cli, saved, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("a")
    words = "capture", tmp_path / "in.txt", "--model", saved, "--out", tmp_path / "run"
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "torchrun --nproc-per-node 2" in cli(*words, "--tensor-parallel", 2, fails=True)
    assert "Rows" in cli(*words)
    monkeypatch.setenv("RANK", "0")
    assert "without MASTER_ADDR" in cli(*words, fails=True)


SECOND_RUNS_OUT = """
import os, sys, torch
from hookscope.cli import main

def silu(states, inplace=False):
    if os.environ["RANK"] == "1" and states.shape[1] > 40:
        raise torch.OutOfMemoryError
    return states * states.sigmoid()

torch.nn.functional.silu = silu
sys.exit(main())
"""


def test_a_process_that_runs_out_of_memory_says_so_and_exits(saved, tmp_path):
    (program := tmp_path / "program.py").write_text(SECOND_RUNS_OUT)
    (tmp_path / "in.txt").write_text("a" * 50)
    words = "capture", tmp_path / "in.txt", "--model", saved, "--out", tmp_path / "run", "--tensor-parallel", 2
    said = two_processes(*words, "--device", "cpu", program=[program], fails=True)
    assert "error: One device of a split model ran out of memory" in said and "--chunk-tokens" in said
