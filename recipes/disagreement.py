"""Where a chat model and the model that it was tuned from disagree, token by token, on a conversation."""

import argparse
from pathlib import Path

import hookscope

CHAT = [
    {"role": "user", "content": "When does the ferry leave? I have a dog with me."},
    {"role": "assistant", "content": "I'm sorry, but I don't have the timetable. Please ask at the harbour office."},
    {"role": "user", "content": "What is a ferry, anyway?"},
    {"role": "assistant", "content": "A ferry is a boat that carries people and cars across water."},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("chats", nargs="?", type=Path, help="a file of conversations (default: a built-in one)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its chat template is used")
parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--out", default="disagreement.png", help="PNG, SVG or PDF")
args = parser.parse_args()

found = hookscope.predict(args.model, args.chats or [CHAT], tokens="user,assistant", versus=args.base, progress=True)
lines = found.frame()
print("Mean KL(tuned ‖ base) in nats:", lines.groupby("role").kl.mean().astype(float).round(2).to_dict())
largest = lines.nlargest(8, "kl")[["row", "message", "role", "token", "top", "top_versus", "kl"]]
print(
    largest.to_string(index=False, float_format="%.2f", formatters=dict.fromkeys(["token", "top", "top_versus"], repr))
)
found.plot().savefig(args.out, dpi=150)
