"""Several models' findings side by side: on the standardised metric, at equal relative depth, and if they agree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hookscope.study.curves import SHARE, Curve, Reading, layers_of, point_of
from hookscope.study.findings import quick_findings
from hookscope.study.findings.being_right import OUTCOMES, link
from hookscope.study.findings.finding import TOO_FEW, Finding, in_words
from hookscope.study.findings.states import extent
from hookscope.study.result import Result

METRIC = "standardised"  # a few huge dimensions, which differ by model, rule the raw cosine
_NEAR = 0.1  # values, and depths, that lie this close together agree
_NO_EVIDENCE = "no evidence"
_TOPICS = {"right": "being right", "margin": "the margin", "gain": "the gain"}

Results = Mapping[str, Result]


@dataclass
class Compared(Finding):
    """`plain` has a line for each model, and then the agreement."""

    lines: dict[str, str] = field(default_factory=dict)
    agreement: str = ""


def compared_findings(results: Results) -> dict[str, Compared]:
    own = {name: quick_findings(result) for name, result in results.items()}
    depth, found = common_depth(results), {}
    for key, first in next(iter(own.values())).items():
        if any(key not in findings for findings in own.values()):
            continue
        lines, agreement = _COMPARISONS[key](results, depth)
        lines = {name: " ".join(filter(None, [own[name][key].plain * (key in _AS_IS), lines[name]])) for name in own}
        agreement = agreement if len(results) > 1 else ""
        plain = "\n".join(filter(None, [*(f"{name}: {line}" for name, line in lines.items()), agreement]))
        cautions = [f"{name}: {caution}" for name in own for caution in own[name][key].cautions]
        found[key] = Compared(first.question, plain, "", cautions, lines, agreement)
    return found


def common_depth(results: Results) -> float:
    """The deepest layer that all models have, as a share of their blocks."""
    return min(point_of(result.curve("context").at_depth(1)).depth for result in results.values())


def _at(reading: Reading) -> str:
    point = point_of(reading)
    return str(point) if point.site == "final" else f"{SHARE.write(point.depth)} of the depth ({point})"


def _same_verdict(verdicts: Mapping[str, str | None], topic: str = "") -> str:
    """A verdict is a clause, or None where there was no test."""
    distinct = [verdict for verdict in dict.fromkeys(verdicts.values()) if verdict]
    on = f" on {topic}" if topic else ""
    if None in verdicts.values():
        return f"There is too little data to say whether the models agree{on}."
    if len(distinct) == 1:
        return f"The models agree{on}: {distinct[0]}."
    groups = [f"in {in_words([name for name in verdicts if verdicts[name] == one])}, {one}" for one in distinct]
    one_way = sum(not verdict.startswith(_NO_EVIDENCE) for verdict in distinct) == 1
    return f"The models do not agree{on}: {'; '.join(groups)}." + " That gap may be chance." * one_way


def _same_value(readings: Mapping[str, Reading]) -> str:
    first, values = next(iter(readings.values())), [one.value for one in readings.values()]
    depths = [point_of(one).depth for one in readings.values()]
    if not np.isfinite(values).all():
        return "There is too little data to say whether the models agree."
    if np.ptp(depths) > _NEAR:
        return "Whether the models agree is open: they have no layers at equal depth. Capture all layers."
    scale = replace(first.scale, unit=" points") if first.scale == SHARE else first.scale
    gap, near = float(np.ptp(values)), scale.write(_NEAR)
    verdict, rule = ("agree", f"within {near}") if gap <= _NEAR else ("do not agree", f"more than {near}")
    about = "about " * (len(set(depths)) > 1)
    return (
        f"The models {verdict} at {about}{SHARE.write(min(depths))} of the depth: their values lie "
        f"{scale.write(gap)} apart, which is {rule}."
    )


def _side(change: Reading | None, more: str, less: str, neither: str) -> str | None:
    return {1: more, -1: less, 0: f"{_NO_EVIDENCE} {neither}", None: None}[change.side if change else None]


def _helps(results: Results, _depth: float) -> tuple[dict[str, str], str]:
    changes = {name: result.replies.change("context") for name, result in results.items()}
    lines, agreements = {}, []
    for name, one in changes.items():
        gain = one.logprob_change
        lines[name] = f"The expected answer's log-probability changes by {gain.in_full}." if gain else ""
    if any(one.accuracy_change for one in changes.values()):
        clauses = "the context brings more", "the context brings fewer", "of a change"
        verdicts = {name: _side(one.accuracy_change, *clauses) for name, one in changes.items()}
        agreements.append(_same_verdict(verdicts, "right replies"))
    clauses = "it gets likelier", "it gets less likely", "of a change"
    verdicts = {name: _side(one.logprob_change, *clauses) for name, one in changes.items()}
    return lines, " ".join([*agreements, _same_verdict(verdicts, "the expected answer")])


def _how_much(results: Results, depth: float) -> tuple[dict[str, str], str]:
    readings = {name: result.curve("context", METRIC).at_depth(depth) for name, result in results.items()}
    lines = {
        name: f"At {_at(one)}, the {one.scale.name} from the bare prompt is {one.in_full} with the context, and "
        f"{results[name].curve('control', METRIC).at(one.point)} with unrelated text."
        for name, one in readings.items()
    }
    return lines, _same_value(readings)


def _being_right(results: Results, depth: float) -> tuple[dict[str, str], str]:
    lines, agreements = {name: list[str]() for name in results}, []
    for outcome, meaning in OUTCOMES.items():
        verdicts: dict[str, str | None] = dict.fromkeys(results)
        for name, result in results.items():
            relation = result.relation(outcome, METRIC)
            if relation and relation.correlation.p is not None:
                curve = relation.correlation
                equal, best = curve.at_depth(depth), curve.strongest
                verdicts[name] = link(curve, "it")
                figures = f"the {equal.scale.name} is {equal} at {_at(equal)}"
                if curve.significant:
                    figures += f", and {best} at {_at(best)}" * (best.point != equal.point) + f", with {best.p_value}"
                lines[name].append(f"{link(curve, meaning).capitalize()}: {figures}.")
            elif np.isfinite(result.outcomes[outcome]).any():
                lines[name].append(f"Too few tasks differ to test drift against {meaning}.")
        if any(verdicts.values()):
            agreements.append(_same_verdict(verdicts, _TOPICS[outcome]))
    agreement = " ".join(agreements) or _same_verdict(dict.fromkeys(results))
    return {name: " ".join(own) or "No answers were graded." for name, own in lines.items()}, agreement


def _where(results: Results, _depth: float) -> tuple[dict[str, str], str]:
    curves = {name: result.curve("context", METRIC) for name, result in results.items()}
    if any(len(curve.after_blocks) < 2 for curve in curves.values()):
        lines = dict.fromkeys(results, "This run cannot say: it takes two layers or more of each model.")
        return lines, _same_verdict(dict.fromkeys(results))
    peaks = {name: curve.peak for name, curve in curves.items()}
    lines = {name: f"The {one.scale.name} is largest at {_at(one)}, where it is {one}." for name, one in peaks.items()}
    gap = float(np.ptp([point_of(one).depth for one in peaks.values()]))
    near = max(_NEAR, *(1 / result.blocks for result in results.values()))  # no closer than one block can be asked
    verdict, rule = ("agree", "within") if gap <= near else ("do not agree", "more than")
    apart = f"their peaks lie {SHARE.write(gap)} of the depth apart, which is {rule} {SHARE.write(near)}"
    return lines, f"The models {verdict}: {apart}."


def _odd_one_out(results: Results, depth: float) -> tuple[dict[str, str], str]:
    def verdict(curve: Curve) -> str | None:
        stands_out = "the context stands out from unrelated text"
        return None if curve.p is None else stands_out if curve.significant else f"{_NO_EVIDENCE} that {stands_out}"

    def line(curve: Curve) -> str:
        if not (found := verdict(curve)):
            return f"There are {TOO_FEW}."
        equal, where = curve.at_depth(depth), f" at {layers_of(curve.significant)}" if curve.significant else ""
        return (
            f"{found.capitalize()}{where}. At {_at(equal)}, its distance from two unrelated texts less theirs from "
            f"each other is {equal.in_full} in {equal.scale.name}."
        )

    curves = {name: result.oddness(METRIC) for name, result in results.items()}
    verdicts = {name: verdict(curve) for name, curve in curves.items()}
    return {name: line(curve) for name, curve in curves.items()}, _same_verdict(verdicts)


def _direction(results: Results, depth: float) -> tuple[dict[str, str], str]:
    readings = {name: result.direction("context", METRIC).at_depth(depth) for name, result in results.items()}
    lines = {
        name: f"{extent(one)}: at {_at(one)}, two tasks' standardised shifts have a mean cosine of {one.in_full}."
        if np.isfinite(one.value)
        else "There are too few tasks: it takes two with different contexts."
        for name, one in readings.items()
    }
    return lines, _same_value(readings)


def _place(results: Results, _depth: float) -> tuple[dict[str, str], str]:
    changes = {name: result.replies.change("last", "first").logprob_change for name, result in results.items()}
    lines = {
        name: f"Last against first, the expected answer's log-probability changes by {one.in_full}." if one else ""
        for name, one in changes.items()
    }
    clauses = "last place is better than first", "first place is better than last", "that first and last place differ"
    return lines, _same_verdict({name: _side(one, *clauses) for name, one in changes.items()})


def _steering(results: Results, _depth: float) -> tuple[dict[str, str], str]:
    curves = {name: result.causal.restored["kl"]["context mean"] for name, result in results.items() if result.causal}
    depth = min(point_of(curve.at_depth(1)).depth for curve in curves.values())
    readings = {name: curve.at_depth(depth) for name, curve in curves.items()}
    lines = {
        name: f"At {_at(one)} it restores {one.in_full}." if np.isfinite(one.value) else ""
        for name, one in readings.items()
    }
    return lines, _same_value(readings)


_COMPARISONS: dict[str, Callable[[Results, float], tuple[dict[str, str], str]]] = {
    "helps": _helps,
    "how_much": _how_much,
    "being_right": _being_right,
    "where": _where,
    "odd_one_out": _odd_one_out,
    "direction": _direction,
    "place": _place,
    "steering": _steering,
}
_AS_IS = ("helps", "place", "steering")  # no distance is in these, so each model's own sentence comes first
