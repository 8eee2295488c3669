"""Several models' findings side by side: on the standardised metric, at equal relative depth, and if they agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hookscope.apps.study.curves import SHARE, Curve, Reading, point_of, site_in_words
from hookscope.apps.study.findings import all_findings, quick_findings
from hookscope.apps.study.findings.finding import NO_EVIDENCE, Claim, Finding, Peak, Verdict, Viewpoint, in_words
from hookscope.apps.study.result import Result

METRIC = "standardised"  # a few huge dimensions, which differ by model, rule the raw cosine
_NEAR = 0.1  # values, and depths, that lie this close together agree


@dataclass
class Compared(Finding):
    """`plain` has a line for each model, and then the agreement."""

    lines: dict[str, str] = field(default_factory=dict)
    agreement: str = ""


def compared_findings(results: Mapping[str, Result], probed: bool = True) -> dict[str, Compared]:
    edited = [result.causal.restored["kl"]["context mean"] for result in results.values() if result.causal]
    view = Viewpoint(
        METRIC, _common_depth(result.curve("context") for result in results.values()), _common_depth(edited)
    )
    findings_of = all_findings if probed else quick_findings
    own = {name: findings_of(result, view) for name, result in results.items()}
    found = {}
    for key, first in next(iter(own.values())).items():
        if any(key not in findings for findings in own.values()):
            continue
        lines = {name: findings[key].brief for name, findings in own.items()}
        agreement = _agreement({name: findings[key].claims for name, findings in own.items()}) * (len(results) > 1)
        plain = "\n".join(filter(None, [*(f"{name}: {line}" for name, line in lines.items()), agreement]))
        limited: dict[str, list[str]] = {}  # the models that each caution is about
        for name, findings in own.items():
            for caution in findings[key].cautions:
                limited.setdefault(caution, []).append(name)
        cautions = [f"{in_words(names)}: {caution}" for caution, names in limited.items()]
        found[key] = Compared(first.question, plain, cautions=cautions, lines=lines, agreement=agreement)
    return found


def _common_depth(curves: Iterable[Curve]) -> float | None:
    """The deepest layer that all have, as a share of their model's blocks."""
    return min((point_of(curve.at_depth(1)).depth for curve in curves), default=None)


def _agreement(claims: Mapping[str, Sequence[Claim]]) -> str:
    """A sentence for each thing on which some model makes a claim."""
    by_topic: dict[str, dict[str, Any]] = {}
    for name, own in claims.items():
        for claim in own:
            by_topic.setdefault(getattr(claim, "topic", ""), {})[name] = claim
    sentences = []
    for topic, made in (by_topic or {"": {}}).items():
        on, first = f" on {topic}" if topic else "", next(iter(made.values()), None)
        if len(made) < len(claims) or not all(map(_is_known, made.values())):
            sentences.append(f"There is too little data to say whether the models agree{on}.")
        elif isinstance(first, Verdict):
            sentences.append(_same_verdict({name: one.clause for name, one in made.items()}, on))
        else:
            sentences.append(_same_peak(made) if isinstance(first, Peak) else _same_value(made))
    return " ".join(sentences)


def _is_known(claim: Claim) -> bool:
    return bool(claim.clause) if isinstance(claim, Verdict) else isinstance(claim, Peak) or np.isfinite(claim.value)


def _same_verdict(verdicts: Mapping[str, str], on: str) -> str:
    distinct = list(dict.fromkeys(verdicts.values()))
    if len(distinct) == 1:
        return f"The models agree{on}: {distinct[0]}."
    groups = [f"in {in_words([name for name in verdicts if verdicts[name] == one])}, {one}" for one in distinct]
    one_way = sum(not verdict.startswith(NO_EVIDENCE) for verdict in distinct) == 1
    return f"The models do not agree{on}: {'; '.join(groups)}." + " That gap may be chance." * one_way


def _same_value(readings: Mapping[str, Reading]) -> str:
    first, values = next(iter(readings.values())), [one.value for one in readings.values()]
    depths = [point_of(one).depth for one in readings.values()]
    if np.ptp(depths) > _NEAR:
        return "Whether the models agree is open: they have no layers at equal depth. Capture all layers."
    scale = replace(first.scale, unit=" points") if first.scale == SHARE else first.scale
    gap, near = float(np.ptp(values)), scale.write(_NEAR)
    verdict, rule = ("agree", f"within {near}") if gap <= _NEAR else ("do not agree", f"more than {near}")
    about = "about " * (len(set(depths)) > 1)
    return (
        f"The models {verdict} at {about}{SHARE.write(min(depths))} of the depth: their values lie "
        f"{scale.write(gap)} apart in {first.scale.name}, which is {rule}."
    )


def _same_peak(peaks: Mapping[str, Peak]) -> str:
    gap = float(np.ptp([point_of(one.reading).depth for one in peaks.values()]))
    near = max(_NEAR, *(1 / one.blocks for one in peaks.values()))  # no closer than one block can be asked
    verdict, rule = ("agree", "within") if gap <= near else ("do not agree", "more than")
    first = next(iter(peaks.values())).reading
    return (
        f"The models {verdict}: their peaks of {first.scale.name} in {site_in_words(point_of(first).site)} lie "
        f"{SHARE.write(gap)} of the depth apart, which is {rule} {SHARE.write(near)}."
    )
