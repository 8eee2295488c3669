"""Tip a model from a counterfactual to the fact, by two heads' attention (Ortu et al., 2024, arXiv 2402.11655).

The paper multiplies the score from the last token to the counterfactual, in gpt2's heads 10.7 and 11.10.
"""

import argparse
from functools import partial

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "file", help="JSON Lines with prompt, fact, counterfactual, and position: the counterfactual's token"
)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--heads", nargs="+", default=["10.7", "11.10"])
parser.add_argument("--factors", nargs="+", type=float, default=[5])
args = parser.parse_args()

model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
data = pd.read_json(args.file, lines=True)
spans = [(position, position + 1) for position in data.position]
first_tokens = data[["fact", "counterfactual"]].map(lambda text: tokenizer.encode(text, add_special_tokens=False)[0])

print(f"Top token in {len(data):,} prompts\nfactor   fact  counterfactual")
for factor in args.factors:
    with hookscope.edit_attention(model, partial(torch.mul, factor), spans=spans, heads=args.heads, tokens="last"):
        acts = hookscope.extract(model, data.prompt, tokenizer=tokenizer, layers=[-1], progress=True)
    top = hookscope.logit_lens(model, acts, tokenizer=tokenizer).top_ids[:, 0, 0]
    fact, counterfactual = first_tokens.eq(top, axis=0).sum()
    print(f"{factor:6g} {fact:6} {counterfactual:15}")
