"""A seeded UMAP of one layer, with a measure of how well it keeps neighbours."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.manifold import trustworthiness

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--layer", type=int, default=-1)
parser.add_argument("--color", default="condition", help="a column of the rows")
parser.add_argument("--out", default="umap.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
points = hookscope.project(acts, args.layer, "umap")
print(
    f"trustworthiness {trustworthiness(acts.layer(args.layer).numpy(), points, n_neighbors=min(5, len(acts) // 3)):.3f}"
)

values = np.array([str(row.get(args.color, "rows")) for row in acts.rows])
figure, axes = plt.subplots(figsize=(4.5, 4), layout="constrained")
for value in np.unique(values):
    axes.scatter(points[values == value, 0], points[values == value, 1], s=10, label=value)
axes.set(title=f"UMAP of layer {args.layer}", xticks=[], yticks=[])
axes.legend(frameon=False)
figure.savefig(args.out, dpi=300)
