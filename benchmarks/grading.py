"""The graders' marks in the study of docs/findings.md, against model-made labels of some of its replies.

python benchmarks/grading.py runs/findings

A label says whether a reply gives the expected answer as its answer. It counts only for the very same reply.
"""

import csv
import sys
import zlib
from collections import Counter
from pathlib import Path

import hookscope

with (Path(__file__).parent / "results" / "grading-labels.csv").open() as file:
    labels = {(one["model"], int(one["task"]), one["condition"], one["crc32"]): one for one in csv.DictReader(file)}

answers, counts = hookscope.load_study(sys.argv[1]).answers, Counter[tuple[str, bool]]()
numbers = {task: n for n, task in enumerate(answers.task.unique())}
for row in answers.itertuples():
    key = Path(row.model).name, numbers[row.task], row.condition, f"{zlib.crc32(row.answer.encode()):08x}"
    if key in labels:
        counts[row.outcome, labels[key]["right"] == "yes"] += 1

print(f"{counts.total()} of {len(labels)} labelled replies were found")
for outcome in ("right", "wrong", "unclear"):
    print(f"marked {outcome}: {counts[outcome, True]} labelled right, {counts[outcome, False]} labelled not right")
