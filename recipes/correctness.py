"""Each task's drift at one layer against what the context did for its answer. The report has the tests."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a study's folder")
parser.add_argument("--layer", type=int, default=-1)
parser.add_argument("--out", default="correctness.png", help="PNG, SVG or PDF")
args = parser.parse_args()

study = hookscope.load_study(args.run)
if not isinstance(study, hookscope.Study):
    parser.error("This study has several models. Give the folder of one of them.")
answers = study.answers.dropna(subset="logprob").set_index(["condition", "task"])
bare, context = (
    study.activations.select(condition=name, task=list(answers.loc[name].index)) for name in ("bare", "context")
)
tasks = bare.frame().task
drift = hookscope.drift(bare, context, on="task", layers=[args.layer]).pairs[:, 0]
gain = (answers.loc["context"].logprob - answers.loc["bare"].logprob)[tasks].to_numpy()
verdicts = answers.loc["context"].outcome[tasks].fillna("not graded")

figure, axes = plt.subplots(figsize=(4.5, 3.5), layout="constrained")
for name, marker in ("right", "o"), ("wrong", "x"), ("unclear", "+"), ("not graded", "."):
    if any(chosen := (verdicts == name).tolist()):
        axes.scatter(drift[chosen], gain[chosen], s=16, marker=marker, label=name)
        print(f"{name}: {sum(chosen)} tasks, mean drift {drift[chosen].mean():.5f}")
axes.set(xlabel=f"Cosine distance at layer {args.layer}", ylabel="Gain in the answer's log-probability")
axes.legend(frameon=False)
figure.savefig(args.out, dpi=300)
