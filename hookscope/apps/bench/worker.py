"""One measurement. Runs as a fresh process, so that no other has shaped its heap."""

import gc
import json
import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hookscope.apps.bench import ways
from hookscope.apps.bench.cases import SHAPES, WAYS, Case
from hookscope.core.memory import peak_resident, release_freed


def build(case: Case) -> Any:
    dtype = getattr(torch, case.dtype)
    if case.model:
        return AutoModelForCausalLM.from_pretrained(case.model, dtype=dtype).to(case.device).eval()
    sizes = {"max_position_embeddings": max(case.tokens, 1024)} | (
        {"num_hidden_layers": case.depth} if case.depth else {}
    )
    if case.shape.lower() in SHAPES:
        config = AutoConfig.for_model(**{**SHAPES[case.shape.lower()], **sizes, "tie_word_embeddings": True})
    else:
        config = AutoConfig.from_pretrained(case.shape, **sizes)
    torch.manual_seed(0)
    with torch.device(case.device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def watch(work: Callable[[], Any], device: torch.device) -> tuple[Any, int, float]:
    """The result, the peak above the memory in use now, and the time."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before, start = torch.cuda.memory_allocated(device), time.perf_counter()
        result = work()
        torch.cuda.synchronize(device)
        return result, torch.cuda.max_memory_allocated(device) - before, time.perf_counter() - start

    process, done, exact = psutil.Process(), threading.Event(), False
    release_freed()  # what loading freed must not hide what the work needs
    with suppress(OSError):  # on Linux the kernel keeps the peak; elsewhere it is sampled
        Path("/proc/self/clear_refs").write_text("5")
        exact = True
    before = peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not exact and not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    result = work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    seconds = time.perf_counter() - start
    done.set()
    return result, max(0, (peak_resident() if exact else peak) - before), seconds


def main(case: Case, folder: Path) -> None:
    model = build(case)
    ids = np.random.default_rng(0).integers(0, model.get_input_embeddings().num_embeddings, case.tokens).tolist()
    if case.way == "floor":
        way = lambda prompts: ways.floor(model, len(prompts[0]))  # noqa: E731
    else:  # a peer's function wraps the model once, and returns the way
        way = partial(getattr(ways, case.way), model) if case.way in WAYS else pkgutil.resolve_name(case.way)(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.max()  # weights mapped from a file count as loaded only once they are read
        way([ids[:16]])
        vectors, peak, seconds = watch(lambda: way([ids]), model.device)
    if vectors is None:
        peak = ways.floor_bytes(model, case.tokens)
    else:
        np.save(folder / "vectors.npy", vectors.float().cpu().numpy())
    (folder / "figures.json").write_text(json.dumps({"peak_bytes": peak, "seconds": seconds}))


if __name__ == "__main__":
    main(Case(**json.loads(sys.argv[1])), Path(sys.argv[2]))
