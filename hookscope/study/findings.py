"""A study's questions, each answered from the data: first in one plain sentence, then with intervals and method."""

from dataclasses import dataclass

import numpy as np

from hookscope.analysis import stats
from hookscope.core.layers import Key, format_layers
from hookscope.study.result import CausalResult, Result

_TOO_FEW = f"too few tasks for a test: it takes {stats.MIN_CLUSTERS} with different contexts"


@dataclass
class Finding:
    question: str
    plain: str
    detail: str

    @property
    def text(self) -> str:
        return f"{self.plain} {self.detail}".strip()


def quick_findings(result: Result) -> dict[str, Finding]:
    """All but the probe's, which takes longer. The three main ones come first."""
    found = {
        "helps": Finding("Does the context help?", *_helps(result)),
        "how_much": Finding("How much does context change the states?", *_how_much(result)),
        "being_right": Finding("Does the change relate to being right?", *_being_right(result)),
        "where": Finding("Where does it change them most?", *_where(result)),
        "odd_one_out": Finding("Is it the context, or would any text do?", *_odd_one_out(result)),
        "direction": Finding("Do the shifts share one direction?", *_direction(result)),
    }
    if result.setup.distractors:
        found["place"] = Finding("Does it matter where the context stands?", *_place(result))
    if result.causal:
        found["steering"] = Finding(
            "How far does context act as one steering vector?", *_steering(result, result.causal)
        )
    return found


def all_findings(result: Result) -> dict[str, Finding]:
    probe = Finding("At which layer does being right become predictable?", *_predictable(result))
    return quick_findings(result) | {"probe": probe}


def _name(key: Key) -> str:
    return {"resid": f"layer {key[1]}", "final": "the final norm"}.get(key[0], f"{key[0]} at layer {key[1]}")


def _names(points: list[Key], chosen: np.ndarray) -> str:
    layers, parts = [points[n][1] for n in chosen if points[n][0] != "final"], []
    if layers:
        parts.append(f"{'layers' if len(layers) > 1 else 'layer'} {format_layers(layers).replace(',', ', ')}")
    if len(layers) < len(chosen):
        parts.append("the final norm")
    return " and ".join(parts)


def _value(estimate: stats.Estimate, n: int, form: str = ".3g") -> str:
    if not np.isfinite(estimate.low[n]):
        return f"{estimate.mean[n]:{form}}"
    return f"{estimate.mean[n]:{form}} (95% interval {estimate.low[n]:{form}} to {estimate.high[n]:{form}})"


def _p(evidence: stats.Evidence) -> str:
    assert evidence.p is not None
    return "p < 0.001" if evidence.p.min() < 0.001 else f"p = {evidence.p.min():.2g}"


def _layers(result: Result) -> list[int]:
    return [layer for site, layer in result.points if site != "final"]


def _peak(result: Result, values: np.ndarray) -> int:
    """Among the blocks' outputs: layer 0 has read no context yet, and the final norm rescales the dimensions."""
    layers = _layers(result)
    first = 1 if len(layers) > 1 and layers[0] == 0 else 0
    return first + int(values[first : max(1, len(layers))].argmax())


def _round(factor: float) -> str:
    """To three digits, without an exponent."""
    return "over a billion" if factor > 1e9 else f"{float(f'{factor:.3g}'):,.12g}"


def _verdict(change: stats.Estimate, up: str, down: str, unclear: str) -> str:
    return up if change.low[0] > 0 else down if change.high[0] < 0 else unclear


def _right(result: Result, condition: str) -> str:
    graded = result.correct[condition][np.isfinite(result.correct[condition])]
    return f"{graded.sum():.0f} of {len(graded)}"


def _helps(result: Result) -> tuple[str, str]:
    context, control, details = result.outcome("context"), result.outcome("control"), []
    verdicts = "Yes", "No, it hurts", "These tasks do not settle it"
    if context.accuracy_change:
        plain = (
            f"{_verdict(context.accuracy_change, *verdicts)}: the model gets {_right(result, 'context')} right with "
            f"the context, and {_right(result, 'bare')} without."
        )
        counts = ", ".join(f"{name} {_right(result, name)}" for name in result.conditions[2:])
        details.append(f"Accuracy changes by {_value(context.accuracy_change, 0, '+.0%')}. Other conditions: {counts}.")
    elif context.logprob_change:
        factor = np.exp(min(abs(context.logprob_change.mean[0]), 700))
        plain = (
            f"{_verdict(context.logprob_change, *verdicts)}: with the context, the right answer is typically "
            f"{_round(factor)} times {'more' if context.logprob_change.mean[0] > 0 else 'less'} likely."
        )
    else:
        plain = "No task has an answer to compare with."
    if context.logprob_change and control.logprob_change:
        details.append(
            f"The gold answer's log-probability changes by {_value(context.logprob_change, 0, '+.2f')} with the "
            f"context, and by {_value(control.logprob_change, 0, '+.2f')} with unrelated text."
        )
    if default := result.setup.default_context:
        lacking = sum(default in row["text"] for row in result.rows["context"])
        details.append(f"{lacking} of {len(result.tasks)} tasks have no context, and got a general instruction as one.")
    return plain, " ".join(details + cut_off_notes(result))


def cut_off_notes(result: Result) -> list[str]:
    replies = [row for rows in result.rows.values() for row in rows if row.get("answer") is not None]
    cut, thinking = (sum(bool(row.get(column)) for row in replies) for column in ("cut_off", "still_thinking"))
    notes = []
    if cut:
        notes.append(
            f"{cut} of {len(replies)} replies were cut off at {result.max_new_tokens} tokens and graded as they stood; "
            "a larger --max-new-tokens lets them finish."
        )
    if thinking:
        notes.append(
            f"{thinking} of {len(replies)} ended inside their thought, so they have no answer and count as wrong: "
            "raise --max-new-tokens, or turn thinking off with --template-arg enable_thinking=false."
        )
    return notes


def _place(result: Result) -> tuple[str, str]:
    middle, last = result.outcome("middle", "first"), result.outcome("last", "first")
    count = result.setup.distractors
    if middle.accuracy:
        plain = (
            f"Among {count} other contexts, the model gets {_right(result, 'first')} right with it first, "
            f"{_right(result, 'middle')} in the middle and {_right(result, 'last')} last."
        )
    elif last.logprob_change:
        gap = f"{abs(last.logprob_change.mean[0]):.2f} nats"
        verdict = _verdict(
            last.logprob_change,
            f"it does {gap} better last than first",
            f"it does {gap} better first than last",
            f"first and last place differ by {gap}, which may be chance",
        )
        plain = f"Among {count} other contexts, {verdict}."
    else:
        return "No task has an answer to compare with.", ""
    if not (middle.logprob_change and last.logprob_change):
        return plain, ""
    return plain, (
        f"Against first place, the gold answer's log-probability changes by {_value(middle.logprob_change, 0, '+.2f')} "
        f"in the middle and by {_value(last.logprob_change, 0, '+.2f')} last."
    )


def _how_much(result: Result) -> tuple[str, str]:
    context, control = result.curve("context"), result.curve("control")
    peak = _peak(result, context.mean)
    if not context.mean[peak]:
        return "Not at all.", "The states are the same with and without context at every layer held."
    ratio = control.mean[peak] / context.mean[peak]
    plain = (
        f"The context turns the state by about {np.degrees(np.arccos(1 - context.mean[peak])):.0f}° at "
        f"{_name(result.points[peak])}, and unrelated text moves it {ratio:.0%} as far."
    )
    detail = (
        f"The mean cosine distance from the bare prompt is {_value(context, peak)}, against {_value(control, peak)}."
    )
    if ratio > 1:
        detail += (
            " That unrelated text moves it further is no fault: distance measures how different the input is, not how "
            "useful. A context on the question's own subject can leave the state near the bare question's, while text "
            "on another subject pulls it away."
        )
    if np.isnan(context.low[peak]):
        detail += " There are too few tasks for intervals."
    return plain, detail


def _where(result: Result) -> tuple[str, str]:
    raw, standardised = (result.curve("context", metric).mean for metric in ("cosine", "standardised"))
    points, layers, details = result.points, _layers(result), []
    if not raw.any():
        return "Nowhere.", "The states are the same with and without context at every layer held."
    if len(layers) < 2:
        return f"This run cannot say: it has only {_name(points[0])}.", "Capture more layers with --layers."
    if (growth := np.diff(raw[: len(layers)]) / np.diff(layers)).max() > 0:
        details.append(f"It grows fastest from layer {layers[growth.argmax()]} to {layers[growth.argmax() + 1]}.")
    details.append(f"With standardised dimensions it is largest at {_name(points[_peak(result, standardised)])}.")
    if len(layers) < len(points):
        details.append(f"After the final norm it is {raw[-1]:.3g}.")
    peak, depth = _peak(result, raw), result.acts.manifest["model"]["depth"]
    if layers[0] == 0 and raw[0] > raw[peak]:
        details.append(f"Before the first block it is {raw[0]:.3g}, through the tokens and their positions alone.")
    among = "" if len(layers) > depth else f" among the {len(layers)} layers captured"
    return (
        f"The distance is largest{among} at {_name(points[peak])} of {depth}, where it is {raw[peak]:.3g}.",
        " ".join(details),
    )


def _being_right(result: Result) -> tuple[str, str]:
    def sentences(evidence: stats.Evidence, outcome: str) -> tuple[str, str]:
        if evidence.p is None:
            return f"On drift and {outcome} there are {_TOO_FEW}.", ""
        rho = evidence.effect[evidence.best]
        where = f"It is at {_name(result.points[evidence.best])}, {_p(evidence)}."
        if not len(evidence.significant):
            return f"No evidence that drift goes with {outcome}: the strongest rank correlation is {rho:+.2f}.", where
        return f"{'More' if rho > 0 else 'Less'} drift goes with {outcome}, by a rank correlation of {rho:+.2f}.", where

    correct = result.correct["context"]
    if evidence := result.against(correct):
        plain, *details = sentences(evidence, "a right answer")
    elif np.isfinite(correct).any():
        all_alike = "right" if np.nanmax(correct) else "wrong"
        plain, details = f"No evidence from the answers: with context they are all {all_alike}.", []
    else:
        plain, details = "No answers were graded.", []
    if evidence := result.against(result.gain):
        details += sentences(evidence, "a larger gain in the gold answer's log-probability")
        if not np.isfinite(correct).any():  # then the gain is all there is to say
            plain, details = details[0], [*details[1:], plain]
    if result.kinds.any():
        details.append(f"Tasks are compared within their {result.kinds.max() + 1} kinds.")
    return plain, " ".join(filter(None, details))


def _odd_one_out(result: Result) -> tuple[str, str]:
    odd, setup = result.odd, result.setup
    if odd.p is None:
        one_draw = "Tasks with one context share its two controls, so they count as one draw of texts."
        return f"There are {_TOO_FEW}.", one_draw if result.draws.max() + 1 < len(result.tasks) else ""
    plain = "No evidence that the context moves the states differently from unrelated text."
    detail = f"It lies no further from two unrelated texts than they do from each other ({_p(odd)})."
    if len(odd.significant):
        plain = f"It is the context: it stands out from unrelated text at {_names(result.points, odd.significant)}."
        detail = (
            f"It lies up to {odd.effect.max():.2g} further from two unrelated texts than they do from each other, in "
            f"cosine distance ({_p(odd)})."
        )
    if setup.shipped_controls:
        detail += (
            f" For {setup.shipped_controls} of {len(result.tasks)} tasks the file had no fitting control, and neutral "
            "text stood in: there the test compares kinds of text, and not relevance."
        )
    if setup.own_controls:
        detail += (
            f" {setup.own_controls} of {len(result.tasks)} tasks bring their own control, and only the second is "
            "drawn: there the three texts are not alike by chance, so read the p-value as a rough guide."
        )
    return plain, detail


def _direction(result: Result) -> tuple[str, str]:
    peak = _peak(result, result.curve("context").mean)
    context, control = (result.shared[name][peak] for name in ("context", "control"))
    if np.isnan(context):
        return "There are too few tasks: it takes two with different contexts.", ""
    extent = "Mostly" if context > 0.6 else "Partly" if context > 0.15 else "Hardly"
    return (
        f"{extent}: two tasks' shifts have a mean cosine of {context:.2f}, where 1 is one direction and 0 is none.",
        f"That is at {_name(result.points[peak])}. For unrelated text it is {control:.2f}.",
    )


def _predictable(result: Result) -> tuple[str, str]:
    scores = result.probe
    if scores is None:
        return (
            "There are too few graded answers for a probe: it takes 5 right and 5 wrong, with different contexts.",
            "",
        )
    best, bar = scores[:, 0].argmax(), scores[:, 1:].max()
    detail = (
        f"A linear probe on the with-context state has its best balanced accuracy at {_name(result.points[best])}; "
        f"shuffled labels reach {bar:.0%} at their best."
    )
    if result.kinds.any():
        detail += " Labels are shuffled within kinds of task, so telling the kinds apart earns nothing."
    if scores[best, 0] <= bar:
        return f"No evidence that it does at any: a probe scores {scores[best, 0]:.0%}, which luck can match.", detail
    first = result.points[(scores[:, 0] > bar).argmax()]
    return f"A probe first beats luck at {_name(first)}, and scores up to {scores[best, 0]:.0%}.", detail


def _steering(result: Result, causal: CausalResult) -> tuple[str, str]:
    own, mean, control, noise = causal.restored["kl"]
    if not np.isfinite(mean.mean).all():
        return "The context does not change the next token, so there is nothing to restore.", ""
    best, details = int(mean.mean.argmax()), []
    if mean.mean[best] < 0.005:
        plain = "Not at all: other tasks' mean shift restores none of the context's effect on the next token."
    else:
        plain = (
            f"Other tasks' mean shift restores up to {mean.mean[best]:.0%} of the context's effect on the next token."
        )
        details.append(
            f"That is at layer {causal.layers[best]}: {_value(mean, best, '.0%')}. There the task's own state restores "
            f"{own.mean[best]:.0%}, the mean shift of unrelated text {control.mean[best]:.0%} and a random direction "
            f"{noise.mean[best]:.0%}."
        )
        evidence = stats.paired(causal.kl[..., 1] - causal.kl[..., 2], result.draws[causal.done], result.seed)
        better = [causal.layers[n] for n in evidence.significant if evidence.effect[n] > 0 and mean.mean[n] > 0]
        if evidence.p is None:
            details.append(f"To tell the two mean shifts apart there are {_TOO_FEW}.")
        elif better:
            details.append(f"The context's shift beats the unrelated one at layers {format_layers(better)}.")
        else:
            details.append("No evidence that the context's shift does better than the unrelated one.")
    gain = result.average(result.gain)
    if "logprob" in causal.restored and gain:
        own, mean = causal.restored["logprob"][:2]
        if gain.low[0] <= 0 <= gain.high[0]:
            details.append("The context hardly moves the gold answer's log-probability, so shares of that mean little.")
        else:
            details.append(
                f"Of the change in the gold answer's log-probability, at layer {causal.layers[best]} the mean shift "
                f"restores {mean.mean[best]:.0%} and the own state {own.mean[best]:.0%}."
            )
    return plain, " ".join(details)
