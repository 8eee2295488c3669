"""Time and memory of `extract` against the rows of a folder of Parquet parts, and of an IterableDataset.

python benchmarks/large_data.py [--rows 20000 200000] [--repeats 2]

Each measurement has a process of its own. The model is tiny, so that the time is mostly that of the data.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import pandas as pd
import timing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hookscope
from hookscope.core.memory import peak_resident

PART_ROWS = 5000


def write_parts(folder: Path, rows: int) -> None:
    folder.mkdir()
    for start in range(0, rows, PART_ROWS):
        numbers = range(start, min(rows, start + PART_ROWS))
        texts = [f"Parcel {n} left the harbour on day {n % 365}, and it weighs {n % 97} pounds." for n in numbers]
        pd.DataFrame({"text": texts, "label": [n % 2 for n in numbers]}).to_parquet(folder / f"part-{start}.parquet")


def measure(holder: str, folder: Path) -> dict[str, float]:
    data: Any = folder
    if holder == "IterableDataset":
        import datasets

        data = datasets.load_dataset("parquet", data_dir=str(folder), split="train", streaming=True)
    tokenizer = AutoTokenizer.from_pretrained(timing.MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes))
    extract, found = hookscope.extract, dict[str, float]()
    with tempfile.TemporaryDirectory() as out:

        def watch() -> None:
            while not Path(out, "shard-000000.safetensors").exists():
                time.sleep(0.05)
            found["first shard"] = time.perf_counter() - start

        start = time.perf_counter()
        threading.Thread(target=watch, daemon=True).start()
        extract(model, data, tokenizer=tokenizer, out=out)
        return found | {"seconds": time.perf_counter() - start, "MiB": peak_resident() / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args, results = parser.parse_args(), []
    if args.one:
        print(json.dumps(measure(args.one[0], Path(args.one[1]))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        for rows in args.rows:
            write_parts(Path(scratch, str(rows)), rows)
        for holder in ["folder", "IterableDataset"] * args.repeats:
            for rows in args.rows:
                command = [sys.executable, __file__, "--one", holder, str(Path(scratch, str(rows)))]
                results.append({"holder": holder, "rows": rows} | json.loads(subprocess.check_output(command)))
    table = pd.DataFrame(results).groupby(["holder", "rows"])
    print(table.agg({"first shard": "median", "seconds": "median", "MiB": "max"}).round(1))


if __name__ == "__main__":
    main()
