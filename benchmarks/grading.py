"""The rules' marks, against model-made labels of replies that the rules were not written on.

python benchmarks/grading.py tasks.jsonl

The tasks are those of docs/findings.md. A larger model answers the ones that have a label, each after its context. A
label says whether a reply gives the expected answer as its answer, and counts only for the very same reply.
"""

import csv
import sys
import zlib
from collections import Counter
from pathlib import Path

import hookscope
from hookscope.apps.study.tasks.tasks import read_tasks

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 32

with (Path(__file__).parent / "results" / "grading-labels.csv").open() as file:
    labels = list(csv.DictReader(file))
pool = read_tasks(sys.argv[1])
tasks = [pool[int(label["task"])] for label in labels]
replies = hookscope.generate(MODEL, [f"{task.context}\n\n{task.prompt}" for task in tasks], NEW_TOKENS, chat=True)

counts = Counter(
    (task.outcome(reply.text.strip(), reply.cut_off), label["right"])
    for label, task, reply in zip(labels, tasks, replies)
    if label["crc32"] == f"{zlib.crc32(reply.text.strip().encode()):08x}"
)
print(f"{counts.total()} of {len(labels)} labelled replies were found")
for outcome in ("right", "unclear", "wrong"):
    print(f"marked {outcome}: {counts[outcome, 'yes']} labelled right, {counts[outcome, 'no']} labelled not right")
