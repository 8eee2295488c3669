"""What the model would say from each layer of one row: top tokens, and an answer's rank."""

import argparse

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--row", type=int, default=0)
parser.add_argument("--answer", help="its first token is ranked; mind a leading space (default: the top token)")
parser.add_argument("--out", default="lens.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run)
name, revision = acts.manifest["model"]["name"], acts.manifest["model"]["revision"]
model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)

# A state patched in after the last block goes through the model's own final norm, head and capping.
states = acts.tensor()[acts.offsets[args.row + 1] - 1]  # [layers, hidden]
with torch.no_grad(), hookscope.patch(model, layer=-1, state=states):
    logits = model(torch.zeros(len(states), 1, dtype=torch.long), use_cache=False).logits[:, -1]

answer = tokenizer.encode(args.answer, add_special_tokens=False)[0] if args.answer else int(logits[-1].argmax())
ranks = 1 + (logits > logits[:, answer, None]).sum(1)
for layer, rank, top in zip(acts.layers, ranks, logits.topk(5).indices):
    print(f"layer {layer:>3}  rank {rank:>6}  {[tokenizer.decode([token]) for token in top]}")

figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
axes.semilogy(acts.layers, ranks, "o-", markersize=3)
axes.set_xlabel("Layer")
axes.set_ylabel(f"Rank of {tokenizer.decode([answer])!r}", parse_math=False)
axes.invert_yaxis()
figure.savefig(args.out, dpi=300)
