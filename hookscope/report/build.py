"""Turn a run into report.html: one file, which opens offline."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from hookscope.analysis.drift import METRICS
from hookscope.analysis.projections import MIN_UMAP_ROWS, Projector
from hookscope.analysis.stats import estimate
from hookscope.layers import Key
from hookscope.progress import bar
from hookscope.report.findings import findings
from hookscope.report.probing import column, with_answers
from hookscope.report.tables import Tables, main_points
from hookscope.store.activations import Activations, load, read_vectors
from hookscope.store.files import write_bytes
from hookscope.store.shards import PREFIX, Record

_MAX_POINTS = 2000
_PAGE = Path(__file__).parent / "page"


def write_report(run: Path, color: str | None = None, progress: bool = True) -> dict[str, str]:
    """Writes a study's tables too. Returns its findings; a plain capture has none."""
    acts = load(run)
    records, points = with_answers(acts, run), main_points(acts)
    tables = Tables(acts, run) if (run / "study.json").exists() else None
    color = color or ("condition" if tables else None)
    colors = column(records, color) if color else None
    data: dict[str, Any] = {"points": ["final" if site == "final" else str(layer) for site, layer in points]}
    found, seed = {}, tables.seed if tables else 0
    groups = np.arange(len(acts))[:, None]
    if tables:
        tables.write(run)
        found = findings(tables, probe := tables.probe())
        data["study"] = _study(tables, probe)
        groups = np.stack([tables.numbers[name] for name in tables.conditions], 1)
    shown = groups[np.sort(np.random.default_rng(seed).permutation(len(groups))[: _MAX_POINTS // groups.shape[1]])]
    rows = shown.ravel()
    data["scatter"] = {
        "views": _projections(acts, points, acts.offsets.numpy()[rows + 1] - 1, seed, progress),
        "group": shown.shape[1],  # so many points in a row belong to one task, and the first is bare
        "hover": [_hover(records[n]) for n in rows],
        "color": colors and [colors[n] for n in rows],
        "colorTitle": color,
    }
    notes = [f"The projections show a sample of {len(rows):,} of {groups.size:,} rows."] * (len(rows) < groups.size)
    notes += [f"There are too few rows for UMAP: it takes {MIN_UMAP_ROWS}."] * (len(rows) < MIN_UMAP_ROWS)
    notes += ["Each row is shown by the last of its tokens."] * acts.manifest["ragged"]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html").render(
        manifest=acts.manifest,
        rows=len(acts),
        site=points[0][0],
        tables=tables,
        findings=list(found.items()),
        notes=notes,
        data=_for_json(data),
        plotly=get_plotlyjs(),
    )
    write_bytes(run / "report.html", page.encode(errors="backslashreplace"))
    return found


def _projections(acts: Activations, points: list[Key], vectors: np.ndarray, seed: int, progress: bool) -> Any:
    project, views = Projector(seed), dict[str, list[np.ndarray]]()
    with bar(progress, "Projecting", len(points), "layers") as advance:
        for key in points:
            for name, places in project(read_vectors(acts, key, vectors)).items():
                views.setdefault(name, []).append(places.round(3))
            advance(1)
    return [{"name": name, "layers": layers} for name, layers in views.items()]


def _hover(record: Record) -> list[str]:
    skipped = (PREFIX, "cluster", "grader") + ("text",) * ("condition" in record)
    shown = [(name, value) for name, value in record.items() if value is not None and not name.startswith(skipped)]
    lines = [f"{name}: {value}" for name, value in shown[:8]] or [f"row {record.get(f'{PREFIX}row')}"]
    return [line if len(line) <= 80 else f"{line[:79]}…" for line in lines]


def _study(tables: Tables, probe: np.ndarray | None) -> dict[str, Any]:
    def curves(chosen: list[int], metric: str) -> list[dict[str, Any]]:
        whole = {name: vars(tables.curves[name, metric]) for name in tables.conditions[1:]}
        return [{"name": name} | {part: values[chosen] for part, values in whole[name].items()} for name in whole]

    sites = {tables.points[0][0]: tables.main}
    for n, (site, _) in enumerate(tables.keys):
        if n not in tables.main:
            sites.setdefault(site, []).append(n)
    drift, correct = tables.drift["context", "cosine"][:, tables.main], tables.correct["context"]
    outcomes = {"right": correct == 1, "wrong": correct == 0}
    gain = tables.logprob["context"] - tables.logprob["bare"]
    evidence, causal = tables.against(gain), tables.causal
    return {
        "sites": [
            {
                "name": site,
                "points": ["final" if tables.keys[n][0] == "final" else str(tables.keys[n][1]) for n in chosen],
                "metrics": {metric: curves(chosen, metric) for metric in METRICS},
            }
            for site, chosen in sites.items()
        ],
        "tasks": tables.tasks,
        "drift": drift,
        "oddness": [{"name": "context"} | vars(tables.oddness)],
        "shared": [{"name": name, "mean": values} for name, values in tables.shared.items()],
        "outcomes": [
            {"name": name} | vars(estimate(drift[chosen], tables.clusters[chosen], tables.seed))
            for name, chosen in outcomes.items()
            if chosen.any()
        ],
        "gain": evidence and {"point": evidence.best, "values": gain, "correct": correct},
        "probe": None
        if probe is None
        else [{"name": "probe", "mean": probe[:, 0]}, {"name": "shuffled", "mean": probe[:, 1:].mean(1)}],
        "causal": causal
        and {"points": list(map(str, causal.layers))}
        | {
            measure: [{"name": edit} | vars(curve) for edit, curve in zip(causal.edits, estimates)]
            for measure, estimates in causal.restored.items()
        },
    }


def _for_json(value: Any) -> Any:
    """JSON has no NaN, and five digits are enough for a plot."""
    if isinstance(value, dict):
        return {name: _for_json(inner) for name, inner in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_for_json(inner) for inner in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if np.isfinite(value) else None
    return value
