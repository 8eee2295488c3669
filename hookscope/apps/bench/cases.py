"""What is measured, and the running of one measurement in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil

from hookscope.core.errors import HookscopeError

WAYS = {
    "usual": "the LM with output_hidden_states=True",
    "headless": "the same without head and cache",
    "hooks": "plain hooks, no head, no cache",
    "capture": "hookscope.capture",
    "extract": "hookscope.extract",
    "floor": "one block's residual, keys and values; the time of the linear layers",
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "smollm2-135m": {"model_type": "llama", "vocab_size": 49152, **dict(zip(_SIZES, (30, 576, 1536, 9, 3)))},
    "qwen2.5-1.5b": {"model_type": "qwen2", "vocab_size": 151936, **dict(zip(_SIZES, (28, 1536, 8960, 12, 2)))},
    # Three recurrent blocks and one of attention.
    "qwen3.5-blocks": {
        "model_type": "qwen3_5_text",
        "vocab_size": 32768,
        "linear_num_value_heads": 16,
        **dict(zip(_SIZES, (4, 1024, 3584, 8, 2))),
    },
}


@dataclass
class Case:
    way: str  # one of WAYS, or "module:function"
    tokens: int
    model: str | None = None
    shape: str = "smollm2-135m"  # with random weights, where no model is named
    depth: int | None = None
    dtype: str = "float32"
    device: str = "cpu"


@dataclass
class Cost:
    way: str
    tokens: int
    peak_bytes: int | None = None  # above the loaded model; None if memory ran out
    seconds: float | None = None
    error: float | None = None  # the worst vector's relative distance from the first way's


def measure(case: Case, limit: int | None = None, python: str = sys.executable) -> tuple[Cost, np.ndarray | None]:
    """The figures and the vectors. A process that grows past `limit` bytes is stopped before the machine suffers."""
    limit = limit or int(0.95 * psutil.virtual_memory().available)
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w+") as log:
        command = [python, "-m", "hookscope.apps.bench.worker", json.dumps(asdict(case)), folder]
        child = psutil.Popen(command, stdout=log, stderr=log, env={**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"})
        stopped = False
        try:
            while not stopped and child.poll() is None:
                with suppress(psutil.Error, subprocess.TimeoutExpired):
                    stopped = child.memory_info().rss > limit
                    child.communicate(timeout=0.1)
        finally:
            with suppress(psutil.Error):
                child.kill()
            child.communicate()
        log.seek(0)
        last = (log.read().strip().splitlines() or [""])[-1]
        if stopped or child.returncode == -9 or "MemoryError" in last or "can't allocate memory" in last:
            return Cost(case.way, case.tokens), None
        if child.returncode:
            raise HookscopeError(f"Measuring {case.way!r} at {case.tokens:,} tokens failed: {last}")
        figures = json.loads((Path(folder) / "figures.json").read_text())
        vectors = Path(folder) / "vectors.npy"
        return Cost(case.way, case.tokens, **figures), np.load(vectors) if vectors.exists() else None


def worst_error(vectors: np.ndarray, reference: np.ndarray) -> float:
    """Over [rows, layers, hidden]."""
    return float((np.linalg.norm(vectors - reference, axis=-1) / np.linalg.norm(reference, axis=-1).clip(1e-30)).max())
