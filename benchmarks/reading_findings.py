"""The figures of docs/findings.md on where an answer is read, from runs of `hookscope attribute --by-layer`.

python benchmarks/reading_findings.py RUN [RUN ...]
"""

import sys
from pathlib import Path

import numpy as np
from attribution import interval

from hookscope.explain.batch import Explained, read_results
from hookscope.text.wording import contains


def where_read(results: list[Explained]) -> None:
    """For replies that use the context: the share of the best source's effect that is left, hidden from a block on."""
    used = [
        one.found for one in results if one.found and one.found.used and one.found.by_layer[one.found.ranking[0], 0] > 0
    ]
    best = np.stack([found.by_layer[found.ranking[0]] for found in used])
    controls = [found.by_layer[found.control] for found in used if found.control is not None]
    depth = best.shape[1]
    print(f"  {len(used)} replies; the best source, hidden throughout, takes {interval(best[:, 0])} nats")
    print(f"  the control takes {interval([losses[0] for losses in controls])}")
    for block in range(0, depth, 2):
        print(f"  hidden from block {block} of {depth}: {interval(best[:, block], '.0%', best[:, 0])}")
    halved = [np.flatnonzero(losses >= losses[0] / 2)[-1] for losses in best]
    print(f"  half the effect is read by block {interval(halved, '.1f')}")


def what_replies_rest_on(results: list[Explained]) -> None:
    for name, outcomes in ("right", ["right"]), ("wrong", ["wrong", "unclear"]):
        kinds = []
        for one in results:
            if one.outcome in outcomes and one.found:
                holds = any(contains(one.found.sources[one.found.ranking[0]], answer) for answer in one.expected)
                kinds.append("none" if not one.found.used else "the answer's sentence" if holds else "another")
        for kind in ("the answer's sentence", "another", "none"):
            share = interval([found == kind for found in kinds], ".0%")
            print(f"  {name} replies that rest on {kind}: {kinds.count(kind)} of {len(kinds)}, {share}")


for run in sys.argv[1:]:
    setup, results = read_results(Path(run))
    print(setup.model["name"])
    where_read(results)
    what_replies_rest_on(results)
