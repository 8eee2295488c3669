"""Cosine distance from the bare prompt by layer, for each condition of a study. The band spans half the tasks."""

import argparse

import matplotlib.pyplot as plt
import torch

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a study's folder")
parser.add_argument("--out", default="drift.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
states = acts.tensor().double()  # [rows, layers, hidden]
bare = {row["task"]: n for n, row in enumerate(acts.rows) if row["condition"] == "bare"}
distance = 1 - torch.cosine_similarity(states, states[[bare[row["task"]] for row in acts.rows]], dim=-1)

figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
for condition in sorted({row["condition"] for row in acts.rows} - {"bare", "control2"}):
    own = distance[[row["condition"] == condition for row in acts.rows]]
    axes.plot(acts.layers, own.mean(0), label=condition)
    axes.fill_between(acts.layers, own.quantile(0.25, 0), own.quantile(0.75, 0), alpha=0.2, linewidth=0)
    print(condition, *(f"{value:.5f}" for value in own.mean(0)))
axes.set(xlabel="Layer", ylabel="Cosine distance from bare")
axes.legend(frameon=False)
figure.savefig(args.out, dpi=300)
