"""Each task's drift at one layer against what the context did for its answer. The report has the tests."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a study's folder")
parser.add_argument("--layer", type=int, default=-1)
parser.add_argument("--out", default="correctness.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
state = {(row["task"], row["condition"]): vector for row, vector in zip(acts.rows, acts.layer(args.layer))}
answer = {(row["task"], row["condition"]): row for row in json.loads((args.run / "answers.json").read_bytes())["rows"]}
tasks = [task for (task, condition), row in answer.items() if condition == "context" and row["logprob"] is not None]

drift = np.array([1 - float(torch.cosine_similarity(state[t, "bare"], state[t, "context"], dim=0)) for t in tasks])
gain = np.array([answer[t, "context"]["logprob"] - answer[t, "bare"]["logprob"] for t in tasks])

figure, axes = plt.subplots(figsize=(4.5, 3.5), layout="constrained")
for name, verdict, marker in ("right", True, "o"), ("wrong", False, "x"), ("not graded", None, "."):
    if any(chosen := [answer[t, "context"]["correct"] is verdict for t in tasks]):
        axes.scatter(drift[chosen], gain[chosen], s=16, marker=marker, label=name)
        print(f"{name}: {sum(chosen)} tasks, mean drift {drift[chosen].mean():.5f}")
axes.set(xlabel=f"Cosine distance at layer {args.layer}", ylabel="Gain in the gold log-probability")
axes.legend(frameon=False)
figure.savefig(args.out, dpi=300)
