"""Write the tables and the page of a study, of several models' studies, or of a plain capture."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.analysis.projections import MIN_UMAP_ROWS, Projector
from hookscope.apps.study.curves import Point
from hookscope.apps.study.findings import all_findings
from hookscope.apps.study.report_plots import comparison_plots, point_names, study_plots
from hookscope.apps.study.report_tasks import kinds_of, marked_prompt
from hookscope.apps.study.result import main_points, with_answers
from hookscope.apps.study.studies import MODELS, Comparison, Study
from hookscope.chats.conversations import COLUMNS
from hookscope.core.progress import bar
from hookscope.core.records import PREFIX, Record
from hookscope.pages.files import write_page
from hookscope.pages.html import one_line
from hookscope.pages.sheets import write_table
from hookscope.store.activations import Activations, check_whole, precision
from hookscope.store.columns import column
from hookscope.store.vectors import last_vectors

_MAX_POINTS = 2000
_LEAST_TASKS = 500  # that a study's projections show, however many conditions it has
_OF_A_STUDY = ("task", "condition", "prompt", "answer", "expected", "outcome")  # what a tooltip shows
_PROMPTS = ("prompt", "text", *COLUMNS)
_LINE = 44  # characters of a tooltip


def write_tables(study: Study) -> None:
    for name in ("drift", "answers", "conditions", "causal", *["probes"] * study.probed):
        if (table := getattr(study, name)) is not None:
            write_table(study.folder / f"{name}.csv", table)


def write_study_report(study: Study, color: str | None = None, progress: bool = True) -> None:
    result, acts = study.result, study.activations
    tasks = np.stack([result.numbers[name] for name in result.conditions], 1)
    data, notes = _scatter(acts, with_answers(acts, study.folder), tasks, color or "condition", result.seed, progress)
    write_page(
        study.report,
        "apps/study/study.html",
        data | {"study": study_plots(result)},
        **_about(acts),
        result=result,
        findings=all_findings(result),
        kinds=kinds_of(result),
        marked_prompt=marked_prompt,
        compared=(study.folder.resolve().parent / MODELS).exists(),
        notes=notes,
    )


def write_capture_report(acts: Activations, run: Path, color: str | None, progress: bool = True) -> None:
    check_whole(acts)
    data, notes = _scatter(acts, acts.rows, np.arange(len(acts))[:, None], color, 0, progress)
    write_page(run / "report.html", "apps/study/study.html", data, **_about(acts), result=None, notes=notes)


def write_comparison(comparison: Comparison, page: bool = True) -> None:
    write_table(comparison.folder / "models.csv", comparison.by_depth)
    if page:
        results = {name: study.result for name, study in comparison.studies.items()}
        first, plots = next(iter(results.values())), comparison_plots(results)
        write_page(
            comparison.report,
            "apps/study/comparison.html",
            {"plots": plots},
            studies=comparison.studies,
            result=first,
            kinds=kinds_of(first),
            findings=comparison.compared,
            sections={plot["section"] for plot in plots},
        )


def _about(acts: Activations) -> dict[str, Any]:
    return {
        "manifest": acts.manifest,
        "precision": precision(acts.manifest),
        "rows": len(acts),
        "site": main_points(acts)[0][0],
    }


def _scatter(
    acts: Activations, records: list[Record], groups: np.ndarray, color: str | None, seed: int, progress: bool
) -> tuple[dict[str, Any], list[str]]:
    """The projections, and notes on them. `groups`, [groups, rows], has the rows that stay or go together."""
    colors, points = column(records, color) if color else None, main_points(acts)
    most = max(_MAX_POINTS // groups.shape[1], _LEAST_TASKS)
    chosen = np.sort(np.random.default_rng(seed).permutation(len(groups))[:most])
    shown = groups[chosen]
    rows, project, views = shown.ravel(), Projector(seed), dict[str, list[np.ndarray]]()
    with bar(progress, "Projecting", len(points), "layers") as advance:
        for key in points:
            for name, places in project(last_vectors(acts, key, rows)).items():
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
        "tasks": chosen.tolist(),
        "hover": [_hover(records[n], _OF_A_STUDY if shown.shape[1] > 1 else None) for n in rows],
        "color": colors and [colors[n] for n in rows],
        "colorTitle": color,
    }
    names = point_names([Point(*key, acts.manifest["model"]["depth"]) for key in points])
    return {"points": names, "scatter": scatter}, notes


def _hover(record: Record, columns: Sequence[str] | None) -> list[str]:
    """Lines that fit a phone's screen. The row's text comes first, with its start and its end."""
    names = [name for name in columns or record if record.get(name) is not None and not name.startswith(PREFIX)]
    texts = {name: " ".join(_text_of(record[name]).split()) for name in names}
    main = next((name for name in _PROMPTS if name in texts), max(texts, key=lambda name: len(texts[name]), default=""))
    if not main:
        return [f"row {record.get(f'{PREFIX}row')}"]
    text = texts.pop(main)
    text = text if len(text) <= 4 * _LINE else f"{text[: 2 * _LINE]} … {text[-2 * _LINE :]}"
    return [*textwrap.wrap(f"{main}: {text}", _LINE), *(one_line(f"{n}: {t}", _LINE) for n, t in [*texts.items()][:6])]


def _text_of(value: Any) -> str:
    """Of a chat, that is its last message."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return _text_of(next((value[-1][key] for key in ("content", "text", "value") if value[-1].get(key)), value[-1]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
