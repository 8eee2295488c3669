"""Cosine distance from the bare prompt by layer, for each condition of a study. Bands are 95% intervals."""

import argparse

import matplotlib.pyplot as plt

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a study's folder")
parser.add_argument("--out", default="drift.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
bare = acts.select(condition="bare")

figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
for condition in sorted(set(acts.frame().condition) - {"bare", "control2"}):
    drift = hookscope.drift(bare, acts.select(condition=condition), on="task", group="cluster")
    axes.plot(drift.layer, drift["mean"], label=condition)
    axes.fill_between(drift.layer, drift.low, drift.high, alpha=0.2, linewidth=0)
    print(condition, *(f"{value:.5f}" for value in drift["mean"]))
axes.set(xlabel="Layer", ylabel="Cosine distance from bare")
axes.legend(frameon=False)
figure.savefig(args.out, dpi=300)
