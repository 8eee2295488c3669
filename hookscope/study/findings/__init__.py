"""A study's questions, each answered from the data: first in one plain sentence, then with intervals and method."""

from hookscope.study.findings import answers, being_right, states, steering
from hookscope.study.findings.finding import Finding
from hookscope.study.result import Result


def quick_findings(result: Result) -> dict[str, Finding]:
    """All but the probe's, which takes longer. The three main ones come first."""
    found = {
        "helps": answers.helps(result),
        "how_much": states.how_much(result),
        "being_right": being_right.relates(result),
        "where": states.where(result),
        "odd_one_out": states.odd_one_out(result),
        "direction": states.direction(result),
    }
    if result.setup.distractors:
        found["place"] = answers.place(result)
    if result.causal:
        found["steering"] = steering.steers(result, result.causal)
    return found


def all_findings(result: Result) -> dict[str, Finding]:
    return quick_findings(result) | {"probe": being_right.predictable(result)}
