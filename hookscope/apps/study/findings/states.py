"""Findings on the states: how far context moves them, where, and in which direction."""

import itertools

import numpy as np

from hookscope.apps.study.curves import DISTANCES, SHARE, Point, Reading, layers_of, point_of, site_in_words
from hookscope.apps.study.findings.finding import (
    NO_EVIDENCE,
    TOO_FEW,
    Caution,
    KeyDetail,
    Peak,
    Sentences,
    Verdict,
    Viewpoint,
    answering,
    could_miss,
)
from hookscope.apps.study.result import Result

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
        f"By {context.scale.name}, the context turns the state by about {ours} at {view.place(context)}, and "
        f"unrelated text by about {theirs}, which is {SHARE.write(theirs.value / ours.value)} as far.",
        KeyDetail(
            f"Those are the angles of the mean {context.scale.name} from the bare prompt's state: {context.in_full} "
            f"with the context, and {control.in_full} with unrelated text."
        ),
        context,
    ]
    if context.point == Point("resid", 0, result.blocks):
        sentences.append(KeyDetail(_BEFORE_BLOCKS))
    if control.value > context.value:
        sentences.append("Unrelated text can move it further, since distance measures change and not usefulness.")
    if not context.interval:
        sentences.append(Caution("There are too few tasks for intervals."))
    return sentences


@answering("Where does it change them most?")
def where(result: Result, view: Viewpoint) -> Sentences:
    curve = result.curve("context", view.metric)
    layers, peak = curve.on_axis, view.peak(curve)
    if not peak.value:
        return [f"Nowhere in {site_in_words(point_of(peak).site)}.", _UNMOVED, *_other_peaks(result, view)]
    if len(layers) < 2:
        return [
            f"This run cannot say: it can compare only {layers[0].point}.",
            Caution("Capture more layers with --layers."),
        ]
    among = "" if len(layers) > result.blocks else f", of the {len(layers)} layers compared,"
    step = max(itertools.pairwise(layers), key=_slope)
    sentences: Sentences = [
        f"The {peak.scale.name} is largest{among} at {view.place(peak)}, where it is {peak}.",
        Peak(peak, result.blocks),
        *[KeyDetail(_BEFORE_BLOCKS)] * (peak.point == Point("resid", 0, result.blocks)),
        f"Over the model's {result.blocks} blocks it {_course(layers[0], layers[-1])}.",
        *[f"It changes fastest where it {_course(*step)}."] * (len(layers) > 2),
    ]
    if (last := curve.readings[-1]).point not in (layers[-1].point, peak.point):
        sentences.append(f"After the final norm the {last.scale.name} is {last}.")
    return [*sentences, *_other_peaks(result, view)]


def _other_peaks(result: Result, view: Viewpoint) -> list[str]:
    """Name the peak of each further plot of drift, which is one for each site and metric."""
    sentences = []
    for (site, keys), metric in itertools.product(result.sites.items(), DISTANCES):
        peak = view.peak(result.curve("context", metric, keys))
        if peak.value and len(keys) > 1 and (site, metric) != (result.points[0].site, view.metric):
            sentences.append(f"The {peak.scale.name} is largest at {point_of(peak).in_full}, where it is {peak}.")
    return sentences


def _slope(step: tuple[Reading, Reading]) -> float:
    first, second = step
    return abs(second.value - first.value) / (point_of(second).layer - point_of(first).layer)


def _course(first: Reading, last: Reading) -> str:
    verb = "goes" if str(first) == str(last) else "rises" if last.value > first.value else "falls"
    return f"{verb} from {first} at {first.point} to {last} at {last.point}"


@answering("Is it the context, or would any text do?")
def odd_one_out(result: Result, view: Viewpoint) -> Sentences:
    curve, peak = result.oddness(view.metric), view.peak(result.curve("context", view.metric))
    if curve.p is None:
        one_draw = "Tasks with one context share its two controls, so they count as one draw of texts."
        return [
            f"There are {TOO_FEW}.",
            *[one_draw] * bool(result.draws.max() + 1 < len(result.tasks)),
            *_stand_ins(result),
        ]
    if not (curve.above or peak.value):
        return ["There is nothing to compare.", KeyDetail(_UNMOVED)]
    if curve.above:
        most = curve.best
        sentences: Sentences = [
            f"It is the context: it stands out from unrelated text at {layers_of(curve.above)}.",
            KeyDetail(
                f"There it lies further from two unrelated texts than they do from each other: by up to {most} in "
                f"{most.scale.name}, at {point_of(most).in_full} ({most.p_value})."
            ),
        ]
    else:
        at = curve.at(peak.point)
        sentences = [
            "No evidence that the context stands out from unrelated text.",
            KeyDetail(
                "At no layer does it lie clearly further from two unrelated texts than they do from each other. At "
                f"{point_of(at).in_full}, where the {peak.scale.name} is largest, the difference is {at.in_full}."
            ),
            *could_miss(at, "a difference there"),
        ]
    verdict = "the context stands out from unrelated text"
    sentences += view.at_equal_depth(curve, "its distance from two unrelated texts less theirs from each other")
    sentences.append(Verdict(verdict if curve.above else f"{NO_EVIDENCE} that {verdict}"))
    return [*sentences, *_stand_ins(result)]


def _stand_ins(result: Result) -> list[Caution]:
    """Say where the controls are not other tasks' contexts, as the test of the odd one out assumes."""
    setup, tasks = result.setup, len(result.tasks)
    notes = {
        f"For {setup.shipped_controls} of {tasks} tasks the file had no fitting control, and neutral text stood in: "
        "there the test compares kinds of text, and not relevance.": setup.shipped_controls,
        f"{setup.own_controls} of {tasks} tasks bring their own control, and only the second is drawn: there the "
        "three texts are not alike by chance, so read the p-value as a rough guide.": setup.own_controls,
    }
    return [Caution(note) for note, count in notes.items() if count]


@answering("Do the shifts share one direction?")
def direction(result: Result, view: Viewpoint) -> Sentences:
    context = result.direction("context", view.metric).at_depth(view.depth or 1)
    if np.isnan(context.value):
        return ["There are too few tasks: it takes two with different contexts."]
    if not result.curve("context", view.metric).at(context.point).value:
        return [f"There are no shifts at {view.place(context)}."]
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
