"""The plots of a study's page and of a comparison's, as data for plots.js."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.analysis.auroc import GUESSING
from hookscope.apps.study.curves import DISTANCES, NATS, SHARE, Curve, Point
from hookscope.apps.study.result import Result

Plot = dict[str, Any]

_ODDNESS = "Does the context stand out?", "Extra {}"
_DIRECTION = "Do the shifts share a direction?", "Mean cosine of two shifts"
_PROBE = "Telling right from wrong by the state"
_OUTCOMES = {"right": "right reply", "margin": "margin", "gain": "gain"}
_MEASURES = {"kl": "Effect on the next token", "logprob": "Effect on the expected answer"}


def point_names(points: list[Point]) -> list[str]:
    return ["final" if point.site == "final" else str(point.layer) for point in points]


def study_plots(result: Result) -> dict[str, Any]:
    conditions, plots = result.conditions[1:], []
    for site, keys in result.sites.items():
        for metric, scale in DISTANCES.items():
            title = f"{scale.name[0].upper()}{scale.name[1:]}, at {site}"
            curves = {name: result.curve(name, metric, keys) for name in conditions}
            plots.append(_plot("drift", title, "Drift", curves, axis=metric))
    directions = {name: result.direction(name) for name in conditions}
    plots += [
        _plot("controls", _ODDNESS[0], _ODDNESS[1].format("cosine distance"), {"context": result.oddness()}),
        _plot("controls", *_DIRECTION, directions),
    ]
    relations = {name: found.correlation for name in _OUTCOMES if (found := result.relation(name))}
    if relations:
        named = {_OUTCOMES[name]: curve for name, curve in relations.items()}
        plots.append(_plot("correctness", "What drift goes with", "Rank correlation with drift", named))
    if probes := result.probes:
        curves = {"context": probes.context} | ({"bare": probes.bare} if probes.bare.points else {})
        levels = {f"lengths alone: {probes.lengths}": probes.lengths.value, "guessing": GUESSING}
        plots.append(_plot("probes", _PROBE, "AUROC", curves) | {"levels": list(levels.items())})
    for measure, curves in result.causal.restored.items() if result.causal else ():
        plots.append(_plot("causal", _MEASURES[measure], "Share restored", curves))
    drift = result.drift["context", "cosine"][:, result.main]
    return {
        "plots": _on_equal_axes(plots),
        "tasks": result.tasks,
        "conditions": result.conditions,
        "drift": drift,
        "outcomes": result.replies.outcome["context"],
        "dots": [_dots(result, name, relations[name], drift) for name in ("margin", "gain") if name in relations],
    }


def comparison_plots(results: Mapping[str, Result]) -> list[Plot]:
    """Each has a line for each model, over relative depth."""
    short = [Path(name).name for name in results]
    models = dict(zip(short if len(set(short)) == len(short) else results, results.values()))

    def plot(section: str, title: str, label: str, curves: Mapping[str, Curve], axis: str | None = None) -> list[Plot]:
        return [_plot(section, title, label, curves, axis, by_depth=True)] if curves else []

    plots = []
    for metric in ("standardised", "cosine"):
        for condition in next(iter(models.values())).conditions[1:]:
            curves = {name: result.curve(condition, metric) for name, result in models.items()}
            plots += plot(metric, f"Condition: {condition}", DISTANCES[metric].name.capitalize(), curves, metric)
    curves = {name: result.oddness("standardised") for name, result in models.items()}
    plots += plot("controls", _ODDNESS[0], _ODDNESS[1].format("standardised distance"), curves)
    curves = {name: result.direction("context", "standardised") for name, result in models.items()}
    plots += plot("controls", *_DIRECTION, curves)
    for outcome, meaning in _OUTCOMES.items():
        relations = {name: result.relation(outcome, "standardised") for name, result in models.items()}
        curves = {name: found.correlation for name, found in relations.items() if found}
        plots += plot("correctness", f"Drift against {meaning}", "Rank correlation", curves, "correlation")
    for state in ("context", "bare"):
        curves = {name: getattr(result.probes, state) for name, result in models.items() if result.probes}
        curves = {name: curve for name, curve in curves.items() if curve.points}
        found = plot("probes", f"A probe on the state: {state}", "AUROC", curves, "auroc")
        plots += [one | {"levels": [("guessing", GUESSING)]} for one in found]
    for edit in ("context mean", "control mean", "own"):
        curves = {name: result.causal.restored["kl"][edit] for name, result in models.items() if result.causal}
        plots += plot("causal", f"Edit: {edit}", "Share restored", curves, "restored")
    return _on_equal_axes(plots)


def _plot(
    section: str, title: str, label: str, curves: Mapping[str, Curve], axis: str | None = None, by_depth: bool = False
) -> Plot:
    """Plots with the same `axis` get the same range. A tooltip's text is that of the findings."""
    lines = []
    for name, curve in curves.items():
        kept = [n for n, point in enumerate(curve.points) if not by_depth or point.site != "final" or n == 0]
        readings, points = curve.readings, [curve.points[n] for n in kept]
        texts = [f"{readings[n]} ({readings[n].interval})".removesuffix(" ()") for n in kept]
        line = {"name": name, "text": texts} | {part: values[kept] for part, values in vars(curve.estimate).items()}
        lines.append(line | {"points": point_names(points), "depth": [point.depth for point in points]})
    scale = next(iter(curves.values())).scale
    about = {"section": section, "title": title, "label": label, "axis": axis, "byDepth": by_depth}
    return about | {"percent": scale == SHARE, "neutral": scale.neutral, "curves": lines}


def _on_equal_axes(plots: list[Plot]) -> list[Plot]:
    for axis in {plot["axis"] for plot in plots} - {None}:
        alike = [plot for plot in plots if plot["axis"] == axis]
        values = np.concatenate([line[n] for plot in alike for line in plot["curves"] for n in ("mean", "low", "high")])
        neutral = alike[0]["neutral"]
        low, high = (end(values[np.isfinite(values)], initial=neutral) for end in (np.min, np.max))
        for plot in alike:
            plot["range"] = [low - 0.04 * (high - low), high + 0.04 * (high - low or 1)]
    return plots


def _dots(result: Result, outcome: str, correlation: Curve, drift: np.ndarray) -> Plot:
    """Each task's drift, at the layer that the finding names, against its margin or its gain."""
    point, values = correlation.strongest.point, result.outcomes[outcome]
    assert point is not None
    x = drift[:, result.points.index(point)]
    return {
        "title": f"Each task's {outcome}",
        "label": {"margin": "Margin with the context", "gain": "Gain in log-probability"}[outcome],
        "xlabel": f"Drift at {point} (cosine distance)",
        "point": result.points.index(point),
        "x": x,
        "y": values,
        "text": [f"drift {DISTANCES['cosine'].write(a)}, {outcome} {NATS.write(b)}" for a, b in zip(x, values)],
    }
