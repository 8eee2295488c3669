"""`hookscope probe`: a linear probe at each layer of a run, as a table and a plot."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hookscope.analysis.probes import Probe
from hookscope.errors import HookscopeError, listing
from hookscope.progress import bar
from hookscope.report.sheets import cell, write_csv
from hookscope.store.activations import Activations, load, read_vectors
from hookscope.store.files import atomic, read_json, reading
from hookscope.store.shards import Record, widths

_COLUMNS = ("label", "site", "layer", "score", "shuffled", "n")
_SHUFFLES = 3


def write_probe(run: Path, label: str, group: str | None, seed: int) -> list[dict[str, Any]]:
    """Returns this label's rows of probe.csv. Rows of the run without the label are left out."""
    acts = load(run)
    if acts.manifest["ragged"]:
        raise HookscopeError(
            f"A probe needs one vector a row, and {run} has several. Capture with tokens last or mean."
        )
    records = with_answers(acts, run)
    labels = column(records, label)
    kept = np.flatnonzero([value is not None for value in labels])
    groups = column(records, group) if group else [str(n) for n in range(len(records))]
    for row in (row for row in kept if groups[row] is None):
        raise HookscopeError(f"Row {row} has a label but no {group!r}. Give every labelled row a group.")
    try:
        probe = Probe(np.array([labels[n] for n in kept]), np.array([groups[n] for n in kept]), _SHUFFLES, seed)
    except HookscopeError as reason:
        raise HookscopeError(f"Cannot probe {label!r}: {reason}. Choose a column of classes, or add rows.") from None
    earlier, rows, keys = _earlier_rows(run / "probe.csv", label), [], list(widths(acts.manifest))
    with bar(True, "Probing", len(keys), "layers") as advance:
        for key in keys:
            scores = probe.scores(read_vectors(acts, key, kept))
            rows.append(dict(zip(_COLUMNS, (label, *key, float(scores[0]), float(scores[1:].mean()), len(kept)))))
            advance(1)
    write_csv(run / "probe.csv", _COLUMNS, earlier + rows)
    _plot(earlier + rows, run / "probe.png")
    return rows


def with_answers(acts: Activations, run: Path) -> list[Record]:
    """The run's rows; for a study, with the columns of answers.csv."""
    if not (run / "answers.json").exists():
        return acts.rows
    with reading(run / "answers.json") as path:
        answers = {(entry["task"], entry["condition"]): entry for entry in read_json(path)["rows"]}
        return [row | answers.get((row["task"], row["condition"]), {}) for row in acts.rows]


def column(records: Sequence[Record], name: str) -> list[str | None]:
    """A column as text, with None where it is empty."""
    names = list(dict.fromkeys(name for record in records for name in record))
    alike = [name] if name in names else [other for other in names if other.casefold() == name.casefold()]
    if len(alike) != 1:
        raise HookscopeError(f"The run has no column {name!r}. Choose from {listing(names)}.")
    values = [record.get(alike[0]) for record in records]
    texts = (value.strip() if isinstance(value, str) else json.dumps(value) for value in values)
    return [None if value is None or value != value else text or None for value, text in zip(values, texts)]


def _earlier_rows(path: Path, label: str) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        kinds = dict(zip(_COLUMNS, (str, str, int, float, float, int)))
        rows = [{name: kind(row[name]) for name, kind in kinds.items()} for row in csv.DictReader(file)]
    return [row for row in rows if row["label"] != cell(label)]


def _plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, site in dict.fromkeys((row["label"], row["site"]) for row in rows):
        own = [row for row in rows if (row["label"], row["site"]) == (label, site)]
        layers, scores, shuffled = ([row[name] for row in own] for name in ("layer", "score", "shuffled"))
        (line,) = axes.plot(layers, scores, "o-", markersize=3, label=f" {label} ({site})".replace("$", r"\$"))
        axes.plot(layers, shuffled, ".:", markersize=3, color=line.get_color())
    axes.set(xlabel="Layer", ylabel="Balanced accuracy (dotted: shuffled labels)", ylim=(0, 1.03))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(frameon=False)
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=150)
