"""A study's numbers as tables."""

from typing import Any

import numpy as np
import pandas as pd

from hookscope.analysis.stats import Estimate
from hookscope.core.errors import HookscopeError, listing
from hookscope.study.result import Result

_ANSWER_COLUMNS = ("task", "condition", "answer", "expected", "correct", "cut_off", "logprob")


def drift_table(result: Result) -> pd.DataFrame:
    rows = [
        (condition, *key, metric, *_at(curve, n), len(result.tasks))
        for (condition, metric), curve in result.curves.items()
        for n, key in enumerate(result.keys)
    ]
    return pd.DataFrame(rows, columns=["condition", "site", "layer", "metric", "mean", "low", "high", "n"])


def answers_table(result: Result) -> pd.DataFrame:
    rows = [result.rows[condition][n] for n in range(len(result.tasks)) for condition in result.conditions]
    columns = [*_ANSWER_COLUMNS, "prompt"]
    columns += [name for name in ("thought", "topic") if any(row.get(name) for row in rows)]
    columns += [f"task_{name}" if any(f"task_{name}" in row for row in rows) else name for name in result.setup.columns]
    table = pd.DataFrame([[row.get(name) for name in columns] for row in rows], columns=columns, dtype=object)
    table = table.loc[:, ~table.columns.duplicated()]
    return table.astype({"correct": "boolean", "cut_off": "boolean", "logprob": float})


def conditions_table(result: Result, against: str = "bare") -> pd.DataFrame:
    if against not in result.conditions:
        raise HookscopeError(f"The study has no condition {against!r}. Choose from {listing(result.conditions)}.")
    rows = []
    for condition in result.conditions:
        row: dict[str, Any] = {"condition": condition, "against": against, "n": len(result.tasks)}
        for name, estimate in vars(result.outcome(condition, against)).items():
            row |= zip((name, f"{name}_low", f"{name}_high"), _at(estimate, 0))
        rows.append(row)
    return pd.DataFrame(rows)


def causal_table(result: Result) -> pd.DataFrame | None:
    if (causal := result.causal) is None:
        return None
    rows = [
        (measure, edit, layer, *_at(curve, n), causal.counts[measure])
        for measure, curves in causal.restored.items()
        for edit, curve in zip(causal.edits, curves)
        for n, layer in enumerate(causal.layers)
    ]
    return pd.DataFrame(rows, columns=["measure", "edit", "layer", "restored", "low", "high", "n"])


def _at(estimate: Estimate | None, n: int) -> tuple[float, float, float]:
    if estimate is None:
        return np.nan, np.nan, np.nan
    return float(estimate.mean[n]), float(estimate.low[n]), float(estimate.high[n])
