"""Peak memory and time of the whole `hookscope capture` process as the rows grow.

python benchmarks/scaling.py --rows 100000 1000000
python benchmarks/scaling.py --rows 512 5120 --model HuggingFaceTB/SmolLM2-135M-Instruct
python benchmarks/scaling.py --rows 16 --tokens 256 --model HuggingFaceTB/SmolLM2-1.7B-Instruct --stream-weights
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--tokens", type=int, default=8, help="in each row")
parser.add_argument("--model", help="default: one block of width 16, with random weights")
args, flags = parser.parse_known_args()  # the others go to `hookscope capture`

with tempfile.TemporaryDirectory() as scratch:
    folder, rng = Path(scratch), random.Random(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=1000, **sizes)).save_pretrained(folder / "tiny")
    for rows in args.rows:
        with (folder / "in.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": rng.choices(range(1000), k=args.tokens)}) + "\n" for _ in range(rows))
        words = [folder / "in.jsonl", "--model", args.model or folder / "tiny", "--out", folder / "run", "--overwrite"]
        start = time.perf_counter()
        summary = subprocess.check_output([sys.executable, "-m", "hookscope", "capture", *words, *flags], text=True)
        peak = summary.split("Peak memory")[1].strip()
        print(f"{rows:,} rows of {args.tokens:,} tokens: {time.perf_counter() - start:,.1f} s, {peak}", flush=True)
