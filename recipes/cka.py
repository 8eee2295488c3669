"""Debiased linear CKA between every layer of two runs of the same prompts. The models may differ in width.

CKA is from Kornblith et al. (2019); the unbiased estimator of HSIC under it is from Song et al. (2012).
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs=2)
parser.add_argument("--out", default="cka.png", help="PNG, SVG or PDF")
args = parser.parse_args()

first, second = runs = [hookscope.load(run) for run in args.runs]
columns = [[{k: v for k, v in row.items() if not k.startswith("hookscope_")} for row in run.rows] for run in runs]
if columns[0] != columns[1] or len(first) < 4 or any(run.manifest["ragged"] for run in runs):
    parser.error("The runs need the same rows in the same order, at least 4, with one vector each.")


def centred_gram(states: np.ndarray) -> np.ndarray:
    """Flat and of unit length, so that a dot product gives CKA. NaN for a layer without variance."""
    states, n = states - states.mean(0), len(states)
    gram, off_diagonal = states @ states.T, 1 - np.eye(n)
    sums = (gram * off_diagonal).sum(0)
    gram = (gram - (sums + sums[:, None]) / (n - 2) + sums.sum() / (n - 1) / (n - 2)) * off_diagonal
    return gram.ravel() / (np.linalg.norm(gram) or np.nan)


grams = [np.stack([centred_gram(run.layer(layer).double().numpy()) for layer in run.layers]) for run in runs]
cka = grams[0] @ grams[1].T  # [layers of the first, layers of the second]
for layer, values in zip(first.layers, cka):
    print(layer, *(f"{value:.4f}" for value in values))

figure, axes = plt.subplots(figsize=(5, 4), layout="constrained")
figure.colorbar(axes.pcolormesh(second.layers, first.layers, cka, vmin=0, vmax=1), label="Debiased linear CKA")
axes.set(xlabel=f"Layer of {args.runs[1]}", ylabel=f"Layer of {args.runs[0]}")
figure.savefig(args.out, dpi=300)
