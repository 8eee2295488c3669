"""Fit a probe on one run, test it on a run of other data, and watch the model's reply with it."""

import argparse

import numpy as np
from transformers import AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run with one vector a row, to fit on")
parser.add_argument("test", help="a run of other data, from the same model")
parser.add_argument("prompt", help="the text to continue")
parser.add_argument("--label", required=True, help="the column of classes, in both runs")
parser.add_argument("--group", help="rows of the first run with the same value here stay in one fold")
parser.add_argument("--layers", help="those to choose from, such as 14-18 (default: all)")
parser.add_argument("--watch", help="the class whose probability is shown (default: the last)")
parser.add_argument("--stop-at", type=float, default=2, help="end the reply once that probability is reached")
parser.add_argument("--chat", action="store_true", help="put the prompt into the chat template")
parser.add_argument("--max-new-tokens", type=int, default=24)
args = parser.parse_args()

probe = hookscope.probe(hookscope.load(args.run), args.label, args.group, numeric=False, layers=args.layers)
classes = list(map(str, probe.classes or ()))
if (watched := args.watch or classes[-1]) not in classes:
    parser.error(f"--watch is one of {', '.join(classes)}.")
own, tested = probe.scores.score.max(), probe.evaluate(test := hookscope.load(args.test))
score, chance = tested.balanced_accuracy, 1 / len(classes)
print(f"Balanced accuracy at layer {probe.layer}, where chance is {chance:.2f}:")
print(f"  {own:.2f} on {args.run}, cross-validated")
print(f"  {score:.2f} on the {tested.n:.0f} rows of {args.test} (AUROC {tested.auroc:.2f})")

# What the same predictions score against labels that mean nothing.
labels = test.frame()[probe.label]
luck = [probe.evaluate(test, labels.sample(frac=1, random_state=n)).balanced_accuracy for n in range(200)]
if sum(score <= lucky for lucky in luck) >= 10:
    print("The probe does NOT transfer: luck could give that test score. Do not trust the readings below.")
    if tested.auroc >= 0.8:
        print("It still ranks the test rows well, so it may only need a new threshold.")
elif score < own - 0.1:
    print(f"The probe transfers only in part: it beats shuffled labels on the test run, but loses {own - score:.2f}.")
else:
    print("The probe transfers to the test run. A reply is yet another kind of text, so read these with care.")

name, revision = probe.model.get("adapter", probe.model["name"]), probe.model["revision"]
tokenizer = AutoTokenizer.from_pretrained(probe.model["name"], revision=revision)


def on_token(_row: int, token: int, readings: dict[str, np.ndarray]) -> bool:
    probability = readings["probe"][classes.index(watched)]
    print(f"{probability:9.2f} {'#' * round(20 * probability):<20} {tokenizer.decode([token])!r}", flush=True)
    return probability >= args.stop_at


print(f"\nP({watched}) in the state that gave each token after {args.prompt!r}:")
(reply,) = hookscope.generate(
    name,
    [args.prompt],
    args.max_new_tokens,
    probes={"probe": probe},
    on_token=on_token,
    chat=args.chat,
    revision=revision,
)
print(f"Reply: {reply.text!r}")
