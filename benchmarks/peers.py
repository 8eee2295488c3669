"""`hookscope bench` with more ways: `score` and `attribute`, and the peers in their own environment.

python -m venv .venv-peers && .venv-peers/bin/pip install nnsight transformer_lens .
.venv-peers/bin/pip install --no-deps openvino
python benchmarks/peers.py --python .venv-peers/bin/python
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from rich.console import Console

from hookscope.apps.bench import sweep
from hookscope.apps.bench.cases import WAYS, Case, Cost, measure

PEERS = ("nnsight", "transformer_lens", "openvino")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--python", default=sys.executable, help="the interpreter that has the peers")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 8192])
parser.add_argument("--ways", nargs="+", default=[*WAYS, *PEERS])
parser.add_argument("--repeats", type=int, default=1)
parser.add_argument("--out", type=Path, default="runs/peers")
args = parser.parse_args()

here = Path(__file__).resolve().parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(here), str(here.parent)])


def one(case: Case) -> tuple[Cost, np.ndarray | None]:
    if case.way in ("score", "attribute"):  # which give no vectors to compare
        return replace(measure(replace(case, way=f"memory_ways:{case.way}"))[0], way=case.way), None
    if case.way not in PEERS:
        return measure(case)
    result, vectors = measure(replace(case, way=f"peer_ways:{case.way}"), python=args.python)
    return replace(result, way=case.way), vectors


case = Case("", 0, args.model)
results = sweep.sweep(case, args.ways, args.lengths, args.repeats, one)
Console().print(sweep.table(case, results))
args.out.mkdir(parents=True, exist_ok=True)
sweep.save(case, results, args.out)
