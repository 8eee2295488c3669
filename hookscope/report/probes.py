"""`hookscope probe`: each site's probe of a run, added to probe.csv and probe.png."""

from pathlib import Path

import pandas as pd

from hookscope.analysis.plots import literal, new_axes
from hookscope.analysis.probes import Probe, probe
from hookscope.report.sheets import cell, write_table
from hookscope.store.activations import check_whole, load
from hookscope.store.files import atomic, reading
from hookscope.study.result import with_answers

_COLUMNS = ["label", "site", "layer", "score", "shuffled", "n", "group", "low", "high", "measure"]


def write_probes(run: Path, label: str, group: str | None, seed: int, numeric: bool) -> list[Probe]:
    """Results for another label, or another grouping, stay in the table."""
    acts = load(run)
    check_whole(acts)
    acts.rows = with_answers(acts, run)
    probes = [probe(acts, label, group, numeric=numeric, site=site, seed=seed, progress=True) for site in acts.sites]
    ours = {"label": cell(label), "group": cell(group or ""), "measure": "r2" if numeric else "balanced accuracy"}
    table = pd.concat([one.scores.assign(site=one.site, **ours) for one in probes])[_COLUMNS]
    if (run / "probe.csv").exists():
        earlier = _read_table(run / "probe.csv")
        table = pd.concat([earlier[(earlier[list(ours)] != list(ours.values())).any(axis=1)], table])
    write_table(run / "probe.csv", table)
    _plot(table, run / "probe.png")
    return probes


def _read_table(path: Path) -> pd.DataFrame:
    """The first release's has fewer columns."""
    with reading(path):
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
        table = table.assign(**{name: "" for name in _COLUMNS[6:] if name not in table})[_COLUMNS]
        for name in ("layer", "score", "shuffled", "n", "low", "high"):
            table[name] = pd.to_numeric(table[name])
    return table.assign(measure=table.measure.replace("", "balanced accuracy"))


def _plot(table: pd.DataFrame, path: Path) -> None:
    axes = new_axes(7, 4)
    for (label, site, group, _), rows in table.groupby(["label", "site", "group", "measure"], sort=False):
        name = f"{label} ({site}, grouped by {group})" if group else f"{label} ({site})"
        (line,) = axes.plot(rows.layer, rows.score, "o-", markersize=3, label=literal(name))
        axes.plot(rows.layer, rows.shuffled, ".:", markersize=3, color=line.get_color())
    measures = " or ".join("R²" if name == "r2" else "Balanced accuracy" for name in table.measure.unique())
    axes.set(xlabel="Layer", ylabel=f"{measures} (dotted: shuffled labels)", ylim=(0, 1.03))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    with atomic(path) as file:
        axes.figure.savefig(file, format="png", dpi=150)
