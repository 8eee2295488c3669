"""Findings on the replies: whether the context helps, and whether its place matters."""

from collections.abc import Sequence

import numpy as np

from hookscope.apps.study.curves import Reading
from hookscope.apps.study.findings.finding import (
    Caution,
    KeyDetail,
    Sentences,
    Verdict,
    answering,
    could_miss,
    in_words,
)
from hookscope.apps.study.replies import Change
from hookscope.apps.study.result import Result

_MOST_KINDS = 8  # in a sentence; the table has all
_NO_ANSWERS = "No task has an answer to compare with."
_VERDICTS = {
    1: "Yes",
    -1: "No, it hurts",
    0: "These tasks do not settle it",
    None: "With fewer than ten different contexts there is no test",
}


def cut_off(result: Result, conditions: Sequence[str], which: str = "replies") -> list[Caution]:
    """Say how many replies under these conditions were cut off. It goes with every finding that counts them."""
    replies = [row for name in conditions for row in result.rows[name] if row.get("answer") is not None]
    if not (cut := [row for row in replies if row.get("cut_off")]):
        return []
    unclear = sum(row.get("outcome") == "unclear" for row in cut)
    return [
        Caution(
            f"{len(cut)} of {len(replies)} {which} were cut off at {result.max_new_tokens} tokens"
            f"{f', and {unclear} of those are unclear' if unclear else ''}; a larger --max-new-tokens lets them finish."
        )
    ]


def _cautions(result: Result) -> list[Caution]:
    """What a reader must know before trusting a count of right replies."""
    replies = [row for rows in result.rows.values() for row in rows if row.get("answer") is not None]
    thinking = sum(bool(row.get("still_thinking")) for row in replies)
    unclear = sum(row.get("outcome") == "unclear" for row in replies)
    default = result.setup.default_context
    lacking = sum(default in row["text"] for row in result.rows["context"]) if default else 0
    notes = {
        f"{thinking} of {len(replies)} ended inside their thought, so they have no answer: raise --max-new-tokens, or "
        "turn thinking off with --template-arg enable_thinking=false.": thinking,
        f"{unclear} of {len(replies)} replies are unclear: the grader could not say whether they are right. They do "
        "not count as right, and are left out of the tests of right against wrong.": unclear,
        f"{result.two_way_marks} replies were stored without the field 'outcome'. Their marks are never unclear, and "
        "may be right for a mere mention of the answer. Your own --grader grades them anew.": result.two_way_marks,
        f"{lacking} of {len(result.tasks)} tasks have no context, and got a general instruction as one.": lacking,
    }
    return [*cut_off(result, result.conditions), *(Caution(note) for note, count in notes.items() if count)]


@answering("Does the context help?")
def helps(result: Result) -> Sentences:
    context, control = result.replies.change("context"), result.replies.change("control")
    points, gain, details = context.accuracy_change, context.logprob_change, []
    if points:
        plain = (
            f"{_VERDICTS[points.side]}: the model gets {context.after} right with the context, and {context.before} "
            "without."
        )
        plain += _from_few_kinds(result, points)
        if gain and gain.side and gain.side != points.side:
            plain += f" Yet with the context the expected answer is {_likelier(gain)}, which is a clear change."
        others = ", ".join(f"{name} {result.replies.change(name).after}" for name in result.conditions[2:])
        interval = f" (95% interval {points.interval})" if points.interval else ""
        details.append(f"Accuracy changes by {points} points{interval}. Other conditions: {others}.")
        if points.side == 0:
            details += could_miss(points, "a change in accuracy", " points")
        if context.before.unclear or context.after.unclear:
            details.append(_among_clear(result))
    elif gain:
        plain = f"{_VERDICTS[gain.side]}: with the context, the expected answer is {_likelier(gain)}."
    else:
        plain = _NO_ANSWERS
    if (points or gain) and 0 < len(result.by_kind) <= _MOST_KINDS:
        measure = "right replies without and with the context" if points else "the change in log-probability"
        kinds = [
            f"{name} {_before_and_after(one) if points else one.logprob_change}"
            for name, one in result.by_kind.items()
            if (one.accuracy_change if points else one.logprob_change)
        ]
        details.append(f"By kind, {measure}: {'; '.join(kinds)}.")
    for name, field in ("The expected answer's log-probability", "logprob_change"), ("Its margin", "margin_change"):
        if (ours := getattr(context, field)) and (theirs := getattr(control, field)):
            over = " over the best rival" * (field == "margin_change")
            both = f"{ours.in_full} with the context, and by {theirs.in_full} with unrelated text"
            details.append((str if over else KeyDetail)(f"{name}{over} changes by {both}."))
    if gain and gain.side == 0:
        details += could_miss(gain, "a change in log-probability")
    if own := [name for name in result.graders if name != "rule"]:
        details.append(f"The replies were graded by {in_words(own)}.")
    more, fewer = "the context brings more", "the context brings fewer"
    on_replies = [Verdict.on_change(points, more, fewer, "of a change", "right replies")] if points else []
    on_answer = Verdict.on_change(gain, "it gets likelier", "it gets less likely", "of a change", "the expected answer")
    return [plain, *details, *_cautions(result), *on_replies, on_answer]


def _likelier(gain: Reading) -> str:
    """By the geometric mean, to three digits and without an exponent."""
    factor = np.exp(min(abs(gain.value), 700))
    times = "over a billion" if factor > 1e9 else f"{float(f'{factor:.3g}'):,.12g}"
    more = "more" if gain.value > 0 else "less"
    return "about as likely" if times == "1" else f"typically {times} times {more} likely"


def _before_and_after(change: Change) -> str:
    return f"{change.before.right} to {change.after}"


def _from_few_kinds(result: Result, points: Reading) -> str:
    """Said where, without the kinds that change most, what is left of a clear change is small and no longer clear."""
    if not (side := points.side):
        return ""

    def net(change: Change) -> int:
        return side * (change.after.right - change.before.right)

    ranked = sorted(result.by_kind, key=lambda name: -net(result.by_kind[name]))
    for count in range(1, min(len(ranked), 4)):
        rest = result.replies.change("context", among=~np.isin(result.kind_names, ranked[:count]))
        left, following = rest.accuracy_change, result.by_kind[ranked[count]].accuracy_change
        if following and following.side == side:
            continue
        if left and left.side != side and side * left.value < side * points.value / 3:
            kinds = in_words([f"{name} ({_before_and_after(result.by_kind[name])})" for name in ranked[:count]])
            return (
                f" The change comes {'wholly' if net(rest) <= 0 else 'mostly'} from "
                f"{('one kind', 'two kinds', 'three kinds')[count - 1]} of task, {kinds}; the others go from "
                f"{_before_and_after(rest)}."
            )
    return ""


def _among_clear(result: Result) -> str:
    marks = result.replies.right_or_wrong
    clear = result.replies.change("context", among=np.isfinite(marks["bare"] + marks["context"]))
    if not clear.tasks:
        return "No task has a clear reply both with the context and without."
    return f"Where both replies are clear, it gets {clear.after} right with the context, and {clear.before} without."


@answering("Does it matter where the context stands?")
def place(result: Result) -> Sentences:
    middle, last = result.replies.change("middle", "first"), result.replies.change("last", "first")
    among = f"Among {result.setup.distractors} other context{'s' * (result.setup.distractors > 1)}"
    sentences = []
    if middle.accuracy:
        sentences.append(
            f"{among}, the model gets {middle.before} right with it first, {middle.after} in the middle and "
            f"{last.after} last."
        )
        sentences += cut_off(result, ["first", "middle", "last"], "replies among other contexts")
    if middle.logprob_change and (gain := last.logprob_change):
        chance = "" if gain.side else ", and the difference may be chance"
        sentences += [
            f"{'When' if sentences else f'{among}, when'} the context moves from first place to last, the expected "
            f"answer is {_likelier(gain)}{chance}.",
            KeyDetail(
                f"Against first place, the expected answer's log-probability changes by "
                f"{middle.logprob_change.in_full} in the middle and by {gain.in_full} last."
            ),
            *(could_miss(gain, "a difference between first and last place") if gain.side == 0 else ()),
        ]
    clauses = "last place is better than first", "first place is better than last", "that first and last place differ"
    return [*(sentences or [_NO_ANSWERS]), Verdict.on_change(last.logprob_change, *clauses)]
