"""`hookscope probe`: each site's probe of a run, saved and added to probe.csv and probe.png."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hookscope.analysis.plots import literal, new_axes
from hookscope.analysis.probe_fitting import ProbeFitting
from hookscope.analysis.probes import Probe
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Layers, resolve_layers
from hookscope.core.records import Record
from hookscope.pages.sheets import cell, write_table
from hookscope.store.activations import Activations, check_whole
from hookscope.store.files import DamagedFile, atomic, reading, write_bytes
from hookscope.store.opening import concat, load

_COLUMNS = ["label", "site", "layer", "score", "shuffled", "n", "group", "low", "high", "measure"]
_TEST_COLUMNS = ["label", "site", "layer", "score", "test_score", "test_auroc", "test_n", "test", "group", "measure"]


@dataclass
class SavedProbe:
    probe: Probe
    path: Path
    tests: dict[Path, pd.DataFrame]  # each test run's scores, beside the probe's own
    earlier: Path | None = None  # where the probe that had this path now is


def write_probes(
    run: Path,
    label: str,
    group: str | None,
    layers: Layers,
    tests: Sequence[Path],
    *,
    method: str,
    watch: str | None,
    numeric: bool | None,
    seed: int,
    added: Sequence[Path],
    harmless: Path | None,
    rows_of: Callable[[Activations, Path], list[Record]],
) -> list[SavedProbe]:
    """Fit and save a probe for each site. Results for another label, grouping or test run stay in the tables.

    `rows_of` gives a run's rows, with any columns that an application has stored beside them.
    """
    acts, others, saved = _opened(run, rows_of), [_opened(test, rows_of) for test in tests], []
    if more := [_opened(other, rows_of) for other in added]:
        rows, acts = [row for one in (acts, *more) for row in one.rows], concat([acts, *more])
        acts.rows = rows
    fitting = ProbeFitting(
        acts, label, group, method, watch, numeric, seed, _opened(harmless, rows_of) if harmless else None
    )
    wanted = set(resolve_layers(layers, acts.manifest["model"]["depth"]))
    for site in [site for site, held in acts.sites.items() if wanted.intersection(held)] or acts.sites:
        found, tested = fitting.best(layers, site, others, progress=True)
        tables = {test: pd.concat([found.scores, table], axis=1) for test, table in zip(tests, tested)}
        found.scores = next(iter(tables.values()), found.scores)
        saved.append(SavedProbe(found, run / _file_name(found), tables))
    for one in saved:
        one.earlier = _save_beside_earlier(one.probe, one.path)
    measure = "r2" if saved[0].probe.classes is None else "balanced accuracy"
    name = label + f" = {watch}" * (watch is not None) + " (by means)" * (method == "mean")
    name += (
        f" (with {', '.join(other.name for other in extra)})" if (extra := [*added, *filter(None, [harmless])]) else ""
    )
    ours = {"label": cell(name), "group": cell(group or ""), "measure": measure}
    scores = pd.concat([one.probe.scores.assign(site=one.probe.site, **ours) for one in saved])
    table = _added(run / "probe.csv", scores[_COLUMNS], ours)
    for test in tests:
        about = ours | {"test": cell(str(test))}
        scores = pd.concat([one.tests[test].assign(site=one.probe.site, **about) for one in saved])
        scores = scores.rename(columns={"test_r2": "test_score", "test_balanced_accuracy": "test_score"})
        _added(run / "probe-test.csv", scores.astype({"test_n": int}).reindex(columns=_TEST_COLUMNS), about)
    _plot(table, run / "probe.png")
    return saved


def _save_beside_earlier(found: Probe, path: Path) -> Path | None:
    """A probe that has this name already moves to a numbered one, which is returned."""
    earlier = path.read_bytes() if path.is_file() else None
    names = (path.with_suffix(f".{n}{path.suffix}") for n in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    if earlier is not None:
        write_bytes(kept, earlier)
    found.save(path)
    if earlier == path.read_bytes():
        kept.unlink()
    return kept if kept.exists() else None


def _opened(run: Path, rows_of: Callable[[Activations, Path], list[Record]]) -> Activations:
    acts = load(run)
    check_whole(acts)
    acts.rows = rows_of(acts, run)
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
    """Read a table of probes. One that 0.1.0 wrote has fewer columns."""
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
