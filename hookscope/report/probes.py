"""`hookscope probe`: each site's probe of a run, saved and added to probe.csv and probe.png."""

import re
from pathlib import Path

import pandas as pd

from hookscope.analysis.plots import literal, new_axes
from hookscope.analysis.probes import Probe, probe
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Layers, resolve_layers
from hookscope.report.sheets import cell, write_table
from hookscope.store.activations import Activations, check_whole, load
from hookscope.store.files import DamagedFile, atomic, reading
from hookscope.study.result import with_answers

_COLUMNS = ["label", "site", "layer", "score", "shuffled", "n", "group", "low", "high", "measure"]
_TEST_COLUMNS = ["label", "site", "layer", "score", "test_score", "test_auroc", "test_n", "test", "group", "measure"]


def write_probes(
    run: Path, label: str, group: str | None, seed: int, numeric: bool, layers: Layers, test: Path | None
) -> dict[Path, Probe]:
    """Each probe, by its file. Results for another label, grouping or test run stay in the tables."""
    acts, other = _opened(run), _opened(test) if test else None
    probes = {}
    wanted = set(resolve_layers(layers, acts.manifest["model"]["depth"]))
    for site in [site for site, held in acts.sites.items() if wanted.intersection(held)] or acts.sites:
        found = probe(
            acts, label, group, numeric=numeric, layers=layers, site=site, seed=seed, test=other, progress=True
        )
        probes[run / _file_name(found)] = found
    for path, found in probes.items():
        found.save(path)
    ours = {"label": cell(label), "group": cell(group or ""), "measure": "r2" if numeric else "balanced accuracy"}
    scores = pd.concat([one.scores.assign(site=one.site, **ours) for one in probes.values()])
    table = _added(run / "probe.csv", scores[_COLUMNS], ours)
    if test:
        ours["test"] = cell(str(test))
        tested = scores.rename(columns={"test_r2": "test_score", "test_balanced_accuracy": "test_score"})
        tested = tested.assign(test=ours["test"], test_n=tested.test_n.astype(int)).reindex(columns=_TEST_COLUMNS)
        _added(run / "probe-test.csv", tested, ours)
    _plot(table, run / "probe.png")
    return probes


def _opened(run: Path) -> Activations:
    acts = load(run)
    check_whole(acts)
    acts.rows = with_answers(acts, run)
    return acts


def _file_name(found: Probe) -> str:
    """Signs that a file's name cannot have are written as their numbers."""
    label, site = (re.sub(r"[^\w.-]", lambda sign: f"%{ord(sign[0]):02X}", text) for text in (found.label, found.site))
    return f"probe-{label[:50]}-{site[-50:]}.safetensors"


def _added(path: Path, table: pd.DataFrame, ours: dict[str, str]) -> pd.DataFrame:
    """Write the table, after the file's rows that are about something else."""
    if path.exists():
        try:
            earlier = _read_table(path, list(table.columns))
        except DamagedFile:
            raise HookscopeError(
                f"Cannot add to {path}: it is not the table that hookscope wrote. Move it away, and run this again."
            ) from None
        table = pd.concat([earlier[(earlier[list(ours)] != list(ours.values())).any(axis=1)], table])
    write_table(path, table)
    return table


def _read_table(path: Path, columns: list[str]) -> pd.DataFrame:
    """The first release's has fewer columns."""
    with reading(path):
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
        table = table.assign(**{name: "" for name in _COLUMNS[6:] if name not in table})[columns]
        for name in table.columns.difference(["label", "site", "group", "measure", "test"]):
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
