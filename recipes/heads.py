"""Rank the attention heads by how much the prompt's last token looks at the sentence that the answer rests on."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", help="JSON Lines with prompt, context and answer")
parser.add_argument("--model", required=True)
parser.add_argument("--out", default="heads.png", help="PNG, SVG or PDF")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
prompts, sources = [], []
for task in pd.read_json(args.tasks, lines=True, dtype=False, encoding="utf-8-sig").itertuples():
    found = hookscope.attribute(model, task.prompt, task.context, str(task.answer), tokenizer=tokenizer)
    prompts.append(f"{task.context}\n\n{task.prompt}")
    sources.append(found.sources[found.ranking[0]])

chat = bool(tokenizer.chat_template)
acts = hookscope.extract(model, prompts, tokenizer=tokenizer, chat=chat, sites="attention", spans=sources)
shares = acts.numpy("attention").mean(
    0
)  # [blocks, heads]; a head is named block.index, and its layer is the block's + 1

print(" head share")
for row, head in zip(*np.unravel_index(np.argsort(-shares, axis=None)[:10], shares.shape)):
    print(f"{acts.layers[row] - 1:>2}.{head:<2} {shares[row, head]:5.0%}")

figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
figure.colorbar(
    axes.pcolormesh(np.subtract(acts.layers, 1), range(shares.shape[1]), shares.T), label="Share of attention"
)
axes.set(xlabel="Block", ylabel="Head")
figure.savefig(args.out, dpi=300)
