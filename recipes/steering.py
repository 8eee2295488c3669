"""Make a steering vector from two groups of a run's rows, and generate with it at several scales."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("prompt", help="the text to continue")
parser.add_argument("--column", required=True, help="the column that tells the groups apart")
parser.add_argument("--toward", required=True, help="its value in one group")
parser.add_argument("--away", required=True, help="its value in the other")
parser.add_argument("--layer", type=int, required=True)
parser.add_argument("--scales", type=float, nargs="+", default=[-1, 0, 1])
parser.add_argument("--max-new-tokens", type=int, default=20)
args = parser.parse_args()

acts = hookscope.load(args.run)
toward, away = (acts.select(**{args.column: value}).layer(args.layer) for value in (args.toward, args.away))
vector = toward.mean(0) - away.mean(0)

about = acts.manifest["model"]
tokenizer = AutoTokenizer.from_pretrained(about["name"], revision=about["revision"])
model = AutoModelForCausalLM.from_pretrained(about["name"], revision=about["revision"], dtype=torch.float32)
batch = tokenizer(args.prompt, return_tensors="pt")
for scale in args.scales:
    with hookscope.steer(model, layer=args.layer, vector=vector, scale=scale):
        ids = model.generate(**batch, max_new_tokens=args.max_new_tokens, do_sample=False)
    print(f"{scale:+g} {tokenizer.decode(ids[0], skip_special_tokens=True)!r}")
