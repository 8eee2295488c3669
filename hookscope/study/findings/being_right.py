"""Findings on whether the states tell right replies from wrong ones."""

from hookscope.study.curves import Curve
from hookscope.study.findings.finding import NO_EVIDENCE, TOO_FEW, KeyDetail, Sentences, Verdict, Viewpoint, answering
from hookscope.study.result import Result

# For each of `Result.outcomes`, what more of it means.
OUTCOMES = {
    "right": "a right answer",
    "margin": "a larger margin of the expected answer over its rivals",
    "gain": "a larger gain in the expected answer's log-probability",
}
_TOPICS = {"right": "being right", "margin": "the margin", "gain": "the gain"}


def link(correlation: Curve, meaning: str) -> str:
    """What a tested correlation shows, as a clause."""
    signs = {one.value > 0 for one in correlation.significant}
    if len(signs) == 2:
        return f"more drift goes with {meaning} at some layers, and less at others"
    if signs:
        return f"{'more' if signs.pop() else 'less'} drift goes with {meaning}"
    return f"{NO_EVIDENCE} that drift goes with {meaning}"


@answering("Does the change relate to being right?")
def relates(result: Result, view: Viewpoint) -> Sentences:
    sentences: Sentences = []
    tally = result.replies.change("context").after
    for outcome, meaning in OUTCOMES.items():
        if (relation := result.relation(outcome, view.metric)) is None:
            continue
        curve, best = relation.correlation, relation.correlation.strongest
        if curve.p is None:
            sentences.append(KeyDetail(f"On drift and {meaning} there are {TOO_FEW}."))
        else:
            strongest = (
                f"{link(curve, meaning).capitalize()}: the strongest {'clear ' * bool(curve.significant)}"
                f"{best.scale.name} is {best}, at {best.point} ({best.p_value}, {relation.tasks} tasks)."
            )
            sentences += [
                KeyDetail(strongest),
                *view.at_equal_depth(curve, f"the {best.scale.name}"),
                Verdict(link(curve, "it"), _TOPICS[outcome]),
            ]
    tested = bool(sentences)
    if not tally.graded:
        sentences.append(KeyDetail("No answers were graded."))
    elif not tally.right + tally.wrong:
        sentences.append(KeyDetail("The replies cannot tell: with the context, all are unclear."))
    elif not (tally.right and tally.wrong):
        every = "right" if tally.right else "wrong"
        sentences.append(KeyDetail(f"The replies cannot tell: with the context, every clear one is {every}."))
    elif result.relation("right") is None:
        sentences.append(
            KeyDetail("The replies cannot tell: with the context, no kind of task has both right and wrong ones.")
        )
    elif tally.unclear:
        sentences.append(
            f"The first test sets {tally.right} right replies against {tally.wrong} wrong ones, and leaves out "
            f"{tally.unclear} unclear."
        )
    if tested:
        sentences.append("Drift is the cosine distance of a task's state with the context from its bare state.")
    if tested and result.by_kind:
        sentences.append(f"Tasks are compared within their {len(result.by_kind)} kinds.")
    return sentences


@answering("At which layer does being right become predictable?")
def predictable(result: Result) -> Sentences:
    if (probe := result.probe) is None:
        return ["There are too few clear replies for a probe: it takes 5 right and 5 wrong, with different contexts."]
    best = max(probe.scores.readings, key=lambda one: one.value)
    above = [one for one in probe.scores.readings if one.value > probe.threshold.value]
    return [
        f"A probe first beats luck at {above[0].point}, and scores up to {best}, at {best.point}."
        if above
        else f"No evidence that it does at any: a probe scores at best {best}, at {best.point}, which luck can match.",
        f"The probe is a linear classifier that tells right replies from wrong ones ({probe.replies} in all) by the "
        "state with the context. Its score is balanced accuracy on tasks that it has not seen, where guessing gets "
        f"50%. To beat luck it must pass {probe.threshold}, the best that shuffled labels reach at any layer.",
        *["Labels are shuffled within kinds of task, so telling the kinds apart earns nothing."] * bool(result.by_kind),
    ]
