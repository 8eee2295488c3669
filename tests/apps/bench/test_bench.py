import json

import pytest
import torch

from hookscope.apps.bench import ways, worker
from hookscope.apps.bench.cases import Case, measure, worst_error


@pytest.mark.parametrize("way", [ways.headless, ways.hooks, ways.capture, ways.extract])
def test_every_way_gives_the_usual_vectors(model, way):
    with torch.no_grad():
        assert worst_error(way(model, [[5, 6, 7], [8]]).numpy(), ways.usual(model, [[5, 6, 7], [8]]).numpy()) < 1e-4


def test_the_peak_counts_memory_that_was_freed_again():
    _, peak, _ = worker.watch(lambda: [torch.ones(50 << 20).cumsum_(0)[-1].item()], torch.device("cpu"))
    assert peak == pytest.approx(200 << 20, rel=0.1)


def test_running_out_of_memory_is_a_result():
    result, vectors = measure(Case("usual", 64), limit=50 << 20)
    assert result.peak_bytes is None and vectors is None


def test_the_command(cli, saved, tmp_path):
    assert "extract" in cli(
        "bench", "--shape", saved, "--lengths", 64, "--ways", "usual,extract,floor", "--out", tmp_path
    )
    _, extract, floor = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert extract["error"] < 1e-4 and floor["peak_bytes"] == 64 * (32 + 2 * 16) * 4
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
