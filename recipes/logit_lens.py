"""What the model would say from each layer of one row: top tokens, and an answer's rank."""

import argparse

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--row", type=int, default=0)
parser.add_argument("--answer", help="its first token is ranked; mind a leading space (default: the top token)")
parser.add_argument("--out", default="lens.png", help="PNG, SVG or PDF")
args = parser.parse_args()

acts = hookscope.load(args.run).select([args.row])
about = acts.manifest["model"]
model = about.get("adapter", about["name"])
lens = hookscope.logit_lens(model, acts, args.answer, revision=about["revision"], keep_logits=True)
assert lens.logits is not None
logits = lens.logits[0]  # [layers, vocabulary]

for layer, rank, top in zip(lens.layers, lens.rank[0], logits.topk(5).indices):
    print(f"layer {layer:>3}  rank {rank:>6}  {[lens.tokenizer.decode([token]) for token in top]}")
lens.plot().savefig(args.out, dpi=300)
