"""The rows' first two principal components at an early, a middle and a late layer."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--color", default="condition", help="a column of the rows")
parser.add_argument("--out", default="pca.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
labels = np.array([str(row.get(args.color, "rows")) for row in acts.rows])
layers = sorted({acts.layers[round(share * (len(acts.layers) - 1))] for share in (0.2, 0.5, 0.9)})

figure = plt.figure(figsize=(3 * len(layers) + 1, 3), layout="constrained")
for axes, layer in zip(figure.subplots(1, len(layers), squeeze=False)[0], layers):
    points = hookscope.project(acts, layer)
    for label in np.unique(labels):
        axes.scatter(*points[labels == label].T, s=10, label=label)
    first, second = points.var(0) / acts.layer(layer).numpy().var(0).sum()
    axes.set(title=f"Layer {layer}", xlabel=f"PC 1 ({first:.0%})", ylabel=f"PC 2 ({second:.0%})", xticks=[], yticks=[])
    print(layer, f"{first:.4f} {second:.4f}")
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig(args.out, dpi=300)
