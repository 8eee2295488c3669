"""Kill a command at seeded random moments, run it again, and compare with an unbroken run.

python benchmarks/kills.py [--kills 50] [--kinds capture,scan,attribute,study,models]
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tiny_models import VOCABULARY, build
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hookscope


def prepare(folder: Path) -> dict[str, list[Any]]:
    """Each kind of run's command, without its --out."""
    rng = random.Random(0)
    words = ["owl", "fox", "eel", "yak", "bee", "elk", "How", "old", "is", "the", "The", "?", ".", *map(str, range(40))]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<unk>", *words])}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in "llama", "qwen2":
        build(name).save_pretrained(folder / name)
        PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder / name)
    rows = [{"prompt": rng.choices(range(VOCABULARY), k=rng.randint(1, 60))} for _ in range(200)]
    facts = [(words[n % 6], n) for n in range(24)]
    tasks = [
        {"prompt": f"How old is the {thing} {n}?", "context": f"The {thing} is {n}. The bee is old.", "answer": n}
        for thing, n in facts
    ]
    for name, lines in ("rows", rows), ("tasks", tasks):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    trained = hookscope.extract(folder / "llama", rows[:20], tokens="all", layers=[1])
    hookscope.probe(trained, [0, 1] * 10).save(folder / "probe.safetensors")
    reading = [folder / "rows.jsonl", "--model", folder / "llama", "--shard-rows", 4]
    asked = [folder / "tasks.jsonl", "--model", folder / "llama", "--max-new-tokens", 3]
    study = ["study", *asked, "--shard-rows", 8, "--causal", "--no-report"]
    return {
        "capture": ["capture", *reading],
        "scan": ["scan", *reading, "--probe", folder / "probe.safetensors", "--harmless", folder / "rows.jsonl"],
        "attribute": ["attribute", *asked],
        "study": study,
        "models": [*study, "--model", folder / "qwen2"],
    }


def files(run: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and not path.name.startswith(".lock")}


def stamps(run: Path) -> set[tuple[Path, int, int]]:
    """Of the pieces that stay."""
    pieces = [*run.rglob("*-0*.safetensors"), *run.glob("attribution-*.json")]
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in pieces}


def work(words: list[Any], run: Path, kill_after: float | None = None) -> float:
    """Seconds from the folder's first sign of this command to its last write. Outside that, a kill tests nothing."""
    (run / ".lock-0").unlink(missing_ok=True)
    command = [sys.executable, "-m", "hookscope", *map(str, words), "--out", str(run)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        while not (run / ".lock-0").exists() and child.poll() is None:
            time.sleep(0.001)
        start = time.time()
        if kill_after is not None:
            time.sleep(kill_after)
            child.kill()
            return kill_after
        if (errors := child.communicate()[1]) and child.returncode:
            raise SystemExit(errors)
    return max(path.stat().st_mtime for path in files(run)) - start


def undated(run: Path) -> dict[Path, bytes]:
    """An attribution's setup holds the time at which it began."""
    return {path: re.sub(rb'"date": "[^"]*"', b"", content) for path, content in files(run).items()}


def holds(kind: str, words: list[Any], run: Path, kills: int) -> bool:
    rng, outcomes = random.Random(0), Counter[str]()
    seconds, whole, pieces = work(words, run), undated(run), len(stamps(run))
    for _ in range(kills):
        shutil.rmtree(run)
        work(words, run, rng.uniform(0, seconds))
        finished = stamps(run)
        outcomes["killed inside a write"] += any(run.rglob(".*.partial"))
        outcomes["killed before the last piece"] += len(finished) < pieces
        work(words, run)
        outcomes["finished pieces untouched"] += finished <= stamps(run)
        outcomes["bit-identical"] += undated(run) == whole
    print(f"{kind}, {kills} kills:", dict(outcomes), flush=True)
    return outcomes["bit-identical"] == outcomes["finished pieces untouched"] == kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kinds", default="capture,scan,attribute,study,models")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        commands = prepare(Path(scratch))
        held = [holds(kind, commands[kind], Path(scratch, kind), args.kills) for kind in args.kinds.split(",")]
    sys.exit(not all(held))
