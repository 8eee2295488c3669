"""Findings on the states: how far context moves them, where, and in which direction."""

import itertools

import numpy as np

from hookscope.study.curves import SHARE, Point, Reading, layers_of, point_of
from hookscope.study.findings.finding import (
    NO_EVIDENCE,
    TOO_FEW,
    KeyDetail,
    Peak,
    Sentences,
    Verdict,
    Viewpoint,
    answering,
    could_miss,
)
from hookscope.study.result import Result

_UNMOVED = "The states are the same with and without context, at every layer held."
_BEFORE_BLOCKS = "Layer 0 lies before the first block, so its change comes from tokens and positions alone."


@answering("How much does context change the states?")
def how_much(result: Result, view: Viewpoint) -> Sentences:
    curve = result.curve("context", view.metric)
    context = view.read(curve, curve.peak)
    control = result.curve("control", view.metric).at(context.point)
    if not context.value:
        return ["Not at all.", KeyDetail(_UNMOVED), context]
    ours, theirs = context.as_angle(), control.as_angle()
    sentences: Sentences = [
        f"The context turns the state by about {ours} at {view.place(context)}, and unrelated text by about {theirs}, "
        f"which is {SHARE.write(theirs.value / ours.value)} as far.",
        KeyDetail(
            f"Those are the angles of the mean {context.scale.name} from the bare prompt's state: {context.in_full} "
            f"with the context, and {control.in_full} with unrelated text."
        ),
        context,
    ]
    if context.point == Point("resid", 0, result.blocks):
        sentences.append(_BEFORE_BLOCKS)
    if control.value > context.value:
        sentences.append("Unrelated text can move it further, since distance measures change and not usefulness.")
    if not context.interval:
        sentences.append("There are too few tasks for intervals.")
    return sentences


@answering("Where does it change them most?")
def where(result: Result, view: Viewpoint) -> Sentences:
    curve = result.curve("context", view.metric)
    layers, peak = curve.on_axis, view.peak(curve)
    if not peak.value:
        return ["Nowhere.", _UNMOVED]
    if len(layers) < 2:
        return [f"This run cannot say: it can compare only {layers[0].point}.", "Capture more layers with --layers."]
    among = "" if len(layers) > result.blocks else f", of the {len(layers)} layers compared,"
    standardised = view.peak(result.curve("context", "standardised"))
    step = max(itertools.pairwise(layers), key=_slope)
    sentences: Sentences = [
        f"The {peak.scale.name} is largest{among} at {view.place(peak)}, where it is {peak}.",
        Peak(peak, result.blocks),
        *[KeyDetail(_BEFORE_BLOCKS)] * (peak.point == Point("resid", 0, result.blocks)),
        f"Over the model's {result.blocks} blocks it {_course(layers[0], layers[-1])}.",
        *[f"It changes fastest where it {_course(*step)}."] * (len(layers) > 2),
        f"The {standardised.scale.name} is largest at {standardised.point}, where it is {standardised}.",
    ]
    if (last := curve.readings[-1]).point not in (layers[-1].point, peak.point):
        sentences.append(f"After the final norm the {last.scale.name} is {last}.")
    return sentences


def _slope(step: tuple[Reading, Reading]) -> float:
    first, second = step
    return abs(second.value - first.value) / (point_of(second).layer - point_of(first).layer)


def _course(first: Reading, last: Reading) -> str:
    verb = "goes" if str(first) == str(last) else "rises" if last.value > first.value else "falls"
    return f"{verb} from {first} at {first.point} to {last} at {last.point}"


@answering("Is it the context, or would any text do?")
def odd_one_out(result: Result, view: Viewpoint) -> Sentences:
    curve, setup, tasks = result.oddness(view.metric), result.setup, len(result.tasks)
    if curve.p is None:
        one_draw = "Tasks with one context share its two controls, so they count as one draw of texts."
        return [f"There are {TOO_FEW}.", *[one_draw] * bool(result.draws.max() + 1 < tasks)]
    if curve.above:
        most = curve.best
        sentences: Sentences = [
            f"It is the context: it stands out from unrelated text at {layers_of(curve.above)}.",
            KeyDetail(
                f"There it lies further from two unrelated texts than they do from each other: by up to {most} in "
                f"{most.scale.name}, at {most.point} ({most.p_value})."
            ),
        ]
    else:
        at = curve.at(view.peak(result.curve("context", view.metric)).point)
        sentences = [
            "No evidence that the context stands out from unrelated text.",
            KeyDetail(
                "At no layer does it lie clearly further from two unrelated texts than they do from each other. At "
                f"{at.point}, where drift is largest, the difference is {at.in_full}."
            ),
            *could_miss(at, "a difference there"),
        ]
    verdict = "the context stands out from unrelated text"
    sentences += view.at_equal_depth(curve, "its distance from two unrelated texts less theirs from each other")
    sentences.append(Verdict(verdict if curve.above else f"{NO_EVIDENCE} that {verdict}"))
    if setup.shipped_controls:
        sentences.append(
            f"For {setup.shipped_controls} of {tasks} tasks the file had no fitting control, and neutral text stood "
            "in: there the test compares kinds of text, and not relevance."
        )
    if setup.own_controls:
        sentences.append(
            f"{setup.own_controls} of {tasks} tasks bring their own control, and only the second is drawn: there the "
            "three texts are not alike by chance, so read the p-value as a rough guide."
        )
    return sentences


@answering("Do the shifts share one direction?")
def direction(result: Result, view: Viewpoint) -> Sentences:
    context = result.direction("context", view.metric).at_depth(view.depth or 1)
    if np.isnan(context.value):
        return ["There are too few tasks: it takes two with different contexts."]
    control = result.direction("control", view.metric).at(context.point)
    standardised = result.direction("context", "standardised").at(context.point)
    extent = "Mostly" if context.value > 0.6 else "Partly" if context.value > 0.15 else "Hardly"
    return [
        f"{extent}: at {view.place(context)}, two tasks' {'standardised ' * (view.metric != 'cosine')}shifts have a "
        f"mean cosine of {context.in_full if view.depth else context}, where 1 is one direction and 0 is none.",
        context,
        "A shift is a task's state with the context, less its bare state.",
        f"At that layer the figure is {context.in_full} for the context and {control.in_full} for unrelated text. With "
        f"standardised dimensions the context's is {standardised.in_full}.",
    ]
