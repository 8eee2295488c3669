"""Find the heads by which gpt2 knows who is given something (Wang et al., 2022, arXiv 2211.00593)."""

import argparse
import itertools

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--out", default="name_movers.png", help="PNG, SVG or PDF")
args = parser.parse_args()

names = list(itertools.permutations([" Mary", " John", " Anna", " Paul", " Lucy", " Mark", " Kate", " Adam"], 2))[:50]
scenes = itertools.cycle([("store", "drink"), ("park", "ball"), ("school", "book")])
story = "When{0} and{1} went to the {2},{giver} gave a {3} to"
pairs = [[story.format(*two, *scene, giver=giver) for giver in two] for two, scene in zip(names, scenes)]
targets, sources = zip(*pairs)  # in a source the second person gives, so the first is the answer
answers, rivals = zip(*names)

traced = hookscope.trace(args.model, sources, targets, answers, against=rivals, site="heads", method="auto")
print(traced.top(10).round(2).to_string(index=False))
traced.plot().savefig(args.out, dpi=150)
