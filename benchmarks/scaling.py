"""Peak memory and time of the whole process as the rows grow: of `hookscope capture`, or of `hookscope study`.

python benchmarks/scaling.py --rows 100000 1000000
python benchmarks/scaling.py --rows 2000 20000 --study --max-new-tokens 1 --no-report
python benchmarks/scaling.py --rows 16 --tokens 10 --model HuggingFaceTB/SmolLM2-1.7B-Instruct --stream-weights
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = [f"w{n}" for n in range(1000)]

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
parser.add_argument("--tokens", type=int, default=8, help="in each row")
parser.add_argument("--model", help="default: one block of width 16, with random weights")
parser.add_argument("--study", action="store_true", help="each row is a task with a context of its own")
args, flags = parser.parse_known_args()  # the others go to the command
rng = random.Random(0)


def save_tiny_model(folder: Path) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def row() -> dict[str, object]:
    if not args.study:
        return {"prompt": rng.choices(range(len(WORDS)), k=args.tokens)}
    lengths = {"prompt": 3, "context": args.tokens, "answer": 1}
    return {column: " ".join(rng.choices(WORDS, k=length)) for column, length in lengths.items()}


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    save_tiny_model(folder / "tiny")
    for rows in args.rows:
        with (folder / "in.jsonl").open("w") as file:
            file.writelines(json.dumps(row()) + "\n" for _ in range(rows))
        words = [folder / "in.jsonl", "--model", args.model or folder / "tiny", "--out", folder / "run", "--overwrite"]
        command = [sys.executable, "-m", "hookscope", "study" if args.study else "capture", *words, *flags]
        start = time.perf_counter()
        peak = subprocess.check_output(command, text=True).partition("Peak memory")[2].strip()
        print(f"{rows:,} rows of {args.tokens:,} tokens: {time.perf_counter() - start:,.1f} s", peak, flush=True)
