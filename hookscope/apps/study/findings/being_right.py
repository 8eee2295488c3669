"""Findings on whether the states tell right replies from wrong ones."""

from hookscope.analysis import stats
from hookscope.apps.study.curves import DISTANCES, Curve, layers_of, point_of
from hookscope.apps.study.findings.answers import cut_off
from hookscope.apps.study.findings.finding import (
    NO_EVIDENCE,
    TOO_FEW,
    KeyDetail,
    Sentences,
    Verdict,
    Viewpoint,
    answering,
    could_miss,
)
from hookscope.apps.study.result import LEAST_OF_EACH, Result

# For each of `Result.outcomes`, what more of it means.
OUTCOMES = {
    "right": "a right answer",
    "margin": "a larger margin of the expected answer over its rivals",
    "gain": "a larger gain in the expected answer's log-probability",
}
_TOPICS = {"right": "being right", "margin": "the margin", "gain": "the gain"}
_OF_THE_CONTEXT = ["context"], "replies with the context"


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
    for outcome, meaning in OUTCOMES.items():
        if relation := result.relation(outcome, view.metric):
            curve, best = relation.correlation, relation.correlation.strongest
            strongest = (
                f"{link(curve, meaning).capitalize()}: the strongest {'clear ' * bool(curve.significant)}"
                f"{best.scale.name} is {best}, at {point_of(best).in_full} (by {DISTANCES[view.metric].name}, "
                f"{best.p_value}, {relation.tasks} tasks)."
            )
            sentences += [
                KeyDetail(strongest),
                *(() if curve.significant else could_miss(curve.typical, "a correlation")),
                *view.at_equal_depth(curve, f"the {best.scale.name}"),
                Verdict(link(curve, "it"), _TOPICS[outcome]),
            ]
        elif result.testable(outcome):
            sentences.append(
                KeyDetail(
                    f"At no layer held does drift differ between tasks, so it says nothing of {_TOPICS[outcome]}."
                )
            )
        elif outcome != "right" and result.comparable(outcome).any():
            sentences.append(KeyDetail(f"To relate drift to {_TOPICS[outcome]}, there are {TOO_FEW}."))
    tested = any(isinstance(one, Verdict) for one in sentences)
    tally, replies = result.replies.change("context").after, result.outcomes["right"][result.comparable("right")]
    if not tally.graded:
        sentences.append(KeyDetail(_why_not(result)))
    elif not result.testable("right"):
        sentences.insert(0, KeyDetail(_why_not(result)))
    elif len(replies) < tally.graded and result.relation("right", view.metric):
        right, alike = int(replies.sum()), tally.right + tally.wrong - len(replies)
        left_out = {"unclear": tally.unclear, "from kinds in which all clear replies are alike": alike}
        sentences.append(
            f"The first test sets {right} right replies against {len(replies) - right} wrong ones, and leaves out "
            f"{' and '.join(f'{count} {why}' for why, count in left_out.items() if count)}."
        )
    if tested:
        sentences.append("Drift is the distance of a task's state with the context from its bare state.")
    if tested and result.by_kind:
        sentences.append(f"Tasks are compared within their {len(result.by_kind)} kinds.")
    return [*sentences, *cut_off(result, *_OF_THE_CONTEXT)]


def _why_not(result: Result) -> str:
    """Why right replies cannot be set against wrong ones."""
    tally, replies = result.replies.change("context").after, result.outcomes["right"][result.comparable("right")]
    if not tally.graded:
        return "No answers were graded."
    if not tally.right + tally.wrong:
        return "The replies cannot tell: with the context, all are unclear."
    if not (tally.right and tally.wrong):
        return f"The replies cannot tell: with the context, every clear one is {'right' if tally.right else 'wrong'}."
    if not len(replies):
        return "The replies cannot tell: with the context, no kind of task has both right and wrong ones."
    within = " within kinds of task that have both" * bool(result.by_kind)
    return (
        f"The replies are too few to tell: {replies.sum():.0f} right and {(1 - replies).sum():.0f} wrong{within}. It "
        f"takes {LEAST_OF_EACH} different contexts with each, and {stats.MIN_CLUSTERS} in all."
    )


@answering("At which layer does being right become predictable?")
def predictable(result: Result) -> Sentences:
    if (probes := result.probes) is None:
        alike = "At no layer held can it set a right reply's state against a different one of a wrong reply."
        why = alike if result.testable("right") else _why_not(result)
        return [f"There is no probe. {why}", *cut_off(result, *_OF_THE_CONTEXT)]
    curve, best, lengths = probes.context, probes.context.best, probes.lengths
    tells = "a probe on the state tells right replies from wrong ones"
    verdict = "a probe tells right from wrong"
    if curve.above:
        sentences: Sentences = [
            f"{tells.capitalize()} at {layers_of(curve.above)}: its best "
            f"{'clear ' * (best.point != curve.peak.point)}AUROC is {best.in_full}, at {point_of(best).in_full}."
        ]
    else:
        sentences = [
            f"No evidence that {tells}: its best AUROC is {best.in_full}, at {point_of(best).in_full}.",
            *could_miss(curve.typical, "an AUROC"),
        ]
    baselines = f"The bare questions' states are all alike, so they reach 0.50, and lengths alone {lengths.in_full}."
    if probes.bare.points:
        bare = probes.bare.peak
        baselines = (
            f"The bare question's state reaches {bare.in_full}, at {point_of(bare).in_full}, and lengths alone "
            f"{lengths.in_full}."
        )
    if curve.above:
        baselines += (
            " The probe's interval lies above both, so the context adds to them."
            if best.low > probes.bare.estimate.high.max(initial=lengths.high)
            else " The probe's interval does not lie above both, so it may read no more than how hard a task is."
        )
    return [
        *sentences,
        KeyDetail(baselines),
        *cut_off(result, *_OF_THE_CONTEXT),
        f"The AUROC is the chance that a right reply with the context is ranked above a wrong one ({probes.replies} "
        "replies in all), where guessing gets 0.5. Each probe is linear, and is tested on contexts that it has not "
        "seen. The lengths are those of question, context and expected answer.",
        *["Replies are ranked within kinds of task, so telling the kinds apart earns nothing."] * bool(result.by_kind),
        Verdict(verdict if curve.above else f"{NO_EVIDENCE} that {verdict}"),
    ]
