"""A study's numbers as tables."""

from typing import Any

import numpy as np
import pandas as pd

from hookscope.apps.study.curves import Reading
from hookscope.apps.study.replies import Change
from hookscope.apps.study.result import Result
from hookscope.core.errors import HookscopeError, listing

_ANSWER_COLUMNS = ("task", "condition", "answer", "expected", "correct", "cut_off", "logprob", "prompt")


def drift_table(result: Result) -> pd.DataFrame:
    rows = [
        (condition, *key, metric, estimate.mean[n], estimate.low[n], estimate.high[n], len(result.tasks))
        for (condition, metric), estimate in result.estimates.items()
        for n, key in enumerate(result.keys)
    ]
    return pd.DataFrame(rows, columns=["condition", "site", "layer", "metric", "mean", "low", "high", "n"])


def answers_table(result: Result) -> pd.DataFrame:
    """`outcome` and `margin` come last, so that the columns of version 0.1.0 keep their places."""
    rows = [result.rows[condition][n] for n in range(len(result.tasks)) for condition in result.conditions]
    columns = [*_ANSWER_COLUMNS, *(name for name in ("thought", "topic") if any(row.get(name) for row in rows))]
    columns += [f"task_{name}" if any(f"task_{name}" in row for row in rows) else name for name in result.setup.columns]
    columns += ["outcome", *["margin"] * _has_margins(result)]
    table = pd.DataFrame([[row.get(name) for name in columns] for row in rows], columns=columns, dtype=object)
    table = table.loc[:, ~table.columns.duplicated()].copy()
    table.loc[table.outcome == "unclear", "correct"] = False
    numbers = dict.fromkeys(["logprob", *["margin"] * _has_margins(result)], float)
    return table.astype({"correct": "boolean", "cut_off": "boolean"} | numbers)


def conditions_table(result: Result, against: str = "bare") -> pd.DataFrame:
    if against not in result.conditions:
        raise HookscopeError(f"The study has no condition {against!r}. Choose from {listing(result.conditions)}.")
    table = pd.DataFrame(
        {"condition": name, "against": against} | _columns(result.replies.change(name, against), _has_margins(result))
        for name in result.conditions
    )
    itself = (table.condition == against) & table.accuracy_change.notna()  # whose change is 0 for certain
    table.loc[itself, ["accuracy_change_low", "accuracy_change_high"]] = 0.0
    return table


def kinds_table(result: Result) -> pd.DataFrame | None:
    rows = [{"kind": name} | _columns(change, _has_margins(result)) for name, change in result.by_kind.items()]
    return pd.DataFrame(rows) if rows else None


def probes_table(result: Result) -> pd.DataFrame | None:
    if (probes := result.probes) is None:
        return None
    readings = {"context": probes.context.readings, "bare": probes.bare.readings, "lengths": [probes.lengths]}
    rows = [
        (name, one.point and one.point.site, one.point and one.point.layer, *_parts(one), one.p, probes.replies)
        for name, own in readings.items()
        for one in own
    ]
    table = pd.DataFrame(rows, columns=["reads", "site", "layer", "auroc", "low", "high", "p", "n"])
    return table.astype({"layer": "Int64"})


def causal_table(result: Result) -> pd.DataFrame | None:
    if (causal := result.causal) is None:
        return None
    rows = [
        (measure, edit, point.layer, *_parts(reading), causal.counts[measure])
        for measure, curves in causal.restored.items()
        for edit, curve in curves.items()
        for point, reading in zip(curve.points, curve.readings)
    ]
    return pd.DataFrame(rows, columns=["measure", "edit", "layer", "restored", "low", "high", "n"])


def _has_margins(result: Result) -> bool:
    return any(np.isfinite(values).any() for values in result.replies.margin.values())


def _columns(change: Change, margins: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"n": change.tasks}
    for name in ("accuracy", "accuracy_change", "logprob_change", *["margin_change"] * margins):
        row |= zip((name, f"{name}_low", f"{name}_high"), _parts(getattr(change, name)))
    return row | vars(change.after)


def _parts(reading: Reading | None) -> tuple[float, float, float]:
    return (reading.value, reading.low, reading.high) if reading else (np.nan, np.nan, np.nan)
