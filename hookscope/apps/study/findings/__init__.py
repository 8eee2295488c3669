"""A study's questions, each answered from the data: first in one plain sentence, then with intervals and method."""

from hookscope.apps.study.findings import answers, being_right, states, steering
from hookscope.apps.study.findings.finding import ALONE, Finding, Viewpoint
from hookscope.apps.study.result import Result


def quick_findings(result: Result, view: Viewpoint = ALONE) -> dict[str, Finding]:
    """All but the probe's, which takes longer. The three main ones come first."""
    found = {
        "helps": answers.helps(result),
        "how_much": states.how_much(result, view),
        "being_right": being_right.relates(result, view),
        "where": states.where(result, view),
        "odd_one_out": states.odd_one_out(result, view),
        "direction": states.direction(result, view),
    }
    if result.setup.distractors:
        found["place"] = answers.place(result)
    if result.causal:
        found["steering"] = steering.steers(result, result.causal, view)
    return found


def all_findings(result: Result, view: Viewpoint = ALONE) -> dict[str, Finding]:
    return quick_findings(result, view) | {"probe": being_right.predictable(result)}
