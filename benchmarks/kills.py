"""Kill `hookscope capture` at seeded random moments, run it again, and compare with an unbroken run.

python benchmarks/kills.py [--kills 50]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tiny_models import VOCABULARY, build

import hookscope


def files(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in run.iterdir() if not path.name.startswith(".lock")}


def stamps(run: Path) -> set[tuple[str, int, int]]:
    return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in run.glob("shard-*.safetensors")}


def work(run: Path, kill_after: float | None = None) -> float:
    """Seconds from the folder's first sign of this command to its end. Before that, a kill would test nothing."""
    inputs = [run.with_name("in.jsonl"), "--model", run.with_name("model"), "--shard-rows", 4, "--out", run]
    (run / ".lock-0").unlink(missing_ok=True)
    command = [sys.executable, "-m", "hookscope", "capture", *map(str, inputs)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        while not (run / ".lock-0").exists() and child.poll() is None:
            time.sleep(0.001)
        start = time.perf_counter()
        if kill_after is not None:
            time.sleep(kill_after)
            child.kill()
        elif child.stdout and not child.stdout.readline():
            raise SystemExit("The command failed.")
        return time.perf_counter() - start


def main(folder: Path, kills: int) -> bool:
    rng, outcomes = random.Random(0), Counter[str]()
    build("llama").save_pretrained(folder / "model")
    rows = [{"prompt": rng.choices(range(VOCABULARY), k=rng.randint(1, 60))} for _ in range(200)]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    seconds = work(folder / "whole")
    for n in range(kills):
        work(run := folder / f"run-{n}", rng.uniform(0, seconds))
        finished = stamps(run)
        outcomes["killed inside a write"] += any(run.glob(".*.partial"))
        outcomes["killed before the last shard"] += len(finished) < len(stamps(folder / "whole"))
        work(run)
        outcomes["finished shards untouched"] += finished <= stamps(run)
        outcomes["bit-identical"] += files(run) == files(folder / "whole") and len(hookscope.load(run)) == len(rows)
    print(f"{kills} kills:", dict(outcomes))
    return outcomes["bit-identical"] == outcomes["finished shards untouched"] == kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), parser.parse_args().kills))
