"""Write the tables and the page of a study, of several models' studies, or of a plain capture."""

from pathlib import Path
from typing import Any

import numpy as np

from hookscope.analysis.distances import METRICS
from hookscope.analysis.projections import MIN_UMAP_ROWS, Projector
from hookscope.core.layers import Key
from hookscope.core.progress import bar
from hookscope.core.rows import PREFIX, Record
from hookscope.report.pages import write_page
from hookscope.report.sheets import write_table
from hookscope.store.activations import Activations, check_whole, precision, read_vectors
from hookscope.store.columns import column
from hookscope.study.findings import all_findings, cut_off_notes
from hookscope.study.result import Result, main_points, with_answers
from hookscope.study.studies import Comparison, Study

_MAX_POINTS = 2000
_NOT_IN_HOVER = (PREFIX, "cluster", "grader", "seen", "thought", "still_thinking")


def write_tables(study: Study) -> None:
    for name in ("drift", "answers", "conditions", "causal"):
        if (table := getattr(study, name)) is not None:
            write_table(study.folder / f"{name}.csv", table)


def write_study_report(study: Study, color: str | None = None, progress: bool = True) -> None:
    result, acts = study.result, study.activations
    tasks = np.stack([result.numbers[name] for name in result.conditions], 1)
    data, notes = _scatter(acts, with_answers(acts, study.folder), tasks, color or "condition", result.seed, progress)
    write_page(
        study.report,
        "study.html",
        data | {"study": _plots(result)},
        **_about(acts),
        result=result,
        findings=all_findings(result),
        conditions=study.conditions.to_dict("records"),
        cut_off=cut_off_notes(result),
        notes=notes,
    )


def write_capture_report(acts: Activations, run: Path, color: str | None, progress: bool = True) -> None:
    check_whole(acts)
    data, notes = _scatter(acts, acts.rows, np.arange(len(acts))[:, None], color, 0, progress)
    write_page(run / "report.html", "study.html", data, **_about(acts), result=None, notes=notes)


def write_comparison(comparison: Comparison, page: bool = True) -> None:
    table = comparison.by_depth
    write_table(comparison.folder / "models.csv", table)
    if not page:
        return
    plots = [
        {
            "condition": condition,
            "metric": metric,
            "curves": [
                {"name": Path(name).name} | {part: own[part].to_numpy() for part in ("depth", "mean", "low", "high")}
                for name, own in rows.groupby("model", sort=False)
            ],
        }
        for (condition, metric), rows in table[table.metric != "relative_l2"].groupby(
            ["condition", "metric"], sort=False
        )
    ]
    write_page(
        comparison.report,
        "comparison.html",
        {"plots": plots},
        studies=comparison.studies,
        result=next(iter(comparison.studies.values())).result,
        findings=comparison.summary(),
        conditions=comparison.conditions.to_dict("records"),
    )


def _about(acts: Activations) -> dict[str, Any]:
    return {
        "manifest": acts.manifest,
        "precision": precision(acts.manifest),
        "rows": len(acts),
        "site": main_points(acts)[0][0],
    }


def _point_names(points: list[Key]) -> list[str]:
    return ["final" if site == "final" else str(layer) for site, layer in points]


def _scatter(
    acts: Activations, records: list[Record], groups: np.ndarray, color: str | None, seed: int, progress: bool
) -> tuple[dict[str, Any], list[str]]:
    """The projections, and notes on them. `groups`, [groups, rows], has the rows that stay or go together."""
    colors, points = column(records, color) if color else None, main_points(acts)
    shown = groups[np.sort(np.random.default_rng(seed).permutation(len(groups))[: _MAX_POINTS // groups.shape[1]])]
    rows, project, views = shown.ravel(), Projector(seed), dict[str, list[np.ndarray]]()
    last_vectors = acts.offsets.numpy()[rows + 1] - 1
    with bar(progress, "Projecting", len(points), "layers") as advance:
        for key in points:
            for name, places in project(read_vectors(acts, key, last_vectors)).items():
                views.setdefault(name, []).append(places.round(3))
            advance(1)
    notes = []
    if len(rows) < groups.size:
        notes.append(f"The projections show a sample of {len(rows):,} of {groups.size:,} rows.")
    if len(rows) < MIN_UMAP_ROWS:
        notes.append(f"There are too few rows for UMAP: it takes {MIN_UMAP_ROWS}.")
    if acts.manifest["ragged"]:
        notes.append("Each row is shown by the last of its tokens.")
    scatter = {
        "views": [{"name": name, "layers": layers} for name, layers in views.items()],
        "group": shown.shape[1],  # so many points in a row belong to one task, and the first is bare
        "hover": [_hover(records[n]) for n in rows],
        "color": colors and [colors[n] for n in rows],
        "colorTitle": color,
    }
    return {"points": _point_names(points), "scatter": scatter}, notes


def _hover(record: Record) -> list[str]:
    skipped = (*_NOT_IN_HOVER, "text") if "condition" in record else (PREFIX,)
    shown = [(name, value) for name, value in record.items() if value is not None and not name.startswith(skipped)]
    lines = [f"{name}: {value}" for name, value in shown[:8]] or [f"row {record.get(f'{PREFIX}row')}"]
    return [line if len(line) <= 80 else f"{line[:79]}…" for line in lines]


def _plots(result: Result) -> dict[str, Any]:
    def curves(chosen: list[int], metric: str) -> list[dict[str, Any]]:
        whole = {name: vars(result.curves[name, metric]) for name in result.conditions[1:]}
        return [{"name": name} | {part: values[chosen] for part, values in whole[name].items()} for name in whole]

    sites = {result.points[0][0]: result.main}
    for n, (site, _) in enumerate(result.keys):
        if n not in result.main:
            sites.setdefault(site, []).append(n)
    plots: dict[str, Any] = {
        "sites": [
            {
                "name": site,
                "points": _point_names([result.keys[n] for n in chosen]),
                "metrics": {metric: curves(chosen, metric) for metric in METRICS},
            }
            for site, chosen in sites.items()
        ],
        "tasks": result.tasks,
        "drift": result.drift["context", "cosine"][:, result.main],
        "oddness": [{"name": "context"} | vars(result.oddness)],
        "shared": [{"name": name, "mean": values} for name, values in result.shared.items()],
        "outcomes": [{"name": name} | vars(curve) for name, curve in result.drift_by_outcome().items()],
    }
    if evidence := result.against(result.gain):
        plots["gain"] = {"point": evidence.best, "values": result.gain, "correct": result.correct["context"]}
    if (probe := result.probe) is not None:
        plots["probe"] = [{"name": "probe", "mean": probe[:, 0]}, {"name": "shuffled", "mean": probe[:, 1:].mean(1)}]
    if causal := result.causal:
        plots["causal"] = {"points": list(map(str, causal.layers))}
        for measure, estimates in causal.restored.items():
            plots["causal"][measure] = [{"name": edit} | vars(curve) for edit, curve in zip(causal.edits, estimates)]
    return plots
