"""What a scan found."""

import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from hookscope.analysis.labels import Label, class_numbers, label_of, with_labels
from hookscope.apps.monitor.alarms import HarmlessScores, check_rate, require_enough
from hookscope.apps.monitor.stored import (
    HARMLESS,
    SCANNED,
    Readings,
    ReadRow,
    ScanSetup,
    piece_path,
    read_setup,
    setup_digest,
)
from hookscope.apps.monitor.verdicts import reviewed_rows
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.records import Record
from hookscope.store.columns import column_name
from hookscope.store.failed_checks import require_trusted
from hookscope.store.files import RUN_AGAIN, DamagedFile

FOUND = ("score", "p", "alarm", "message", "role", "start", "stop", "excerpt")


class Scan:
    """Each row's score, and with harmless rows its `p` and whether it raised an alarm.

    found.frame(), found.readings[0], found.evaluate("label"), found.at_rate(0.001)
    """

    def __init__(self, setup: ScanSetup, pieces: dict[str, Sequence[Readings]]) -> None:
        self.setup, self._pieces = setup, pieces
        self.false_alarms: float = setup["false_alarms"]
        self._sizes = [len(piece.scores) for piece in pieces[SCANNED]]
        self.scores, lengths = _joined(pieces[SCANNED])
        self.p = np.full(len(self.scores), np.nan)
        usual, usual_lengths = _joined(pieces[HARMLESS])
        self.harmless_rows = setup["harmless_rows"]
        if pieces[HARMLESS]:
            require_enough(self.harmless_rows, self.false_alarms)
            known = np.isfinite(usual)
            hashes = [piece.stretches for piece in pieces[HARMLESS] if piece.stretches is not None]
            stretches = np.concatenate(hashes)[known] if len(hashes) == len(pieces[HARMLESS]) else None
            self.p = HarmlessScores(usual[known], usual_lengths[known], stretches).p(self.scores, lengths)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        alarms = f"{self.alarms.sum():,} alarms at a rate of {self.false_alarms:g}" if self.harmless_rows else "no p"
        unscored = f", {count:,} without a score" if (count := np.isnan(self.scores).sum()) else ""
        probe = self.setup["options"]["probe"]
        return f"<Scan for {probe['label']!r} = {probe['watched']!r}: {len(self):,} rows{unscored}, {alarms}>"

    @property
    def alarms(self) -> np.ndarray:
        """True at the rows whose `p` is below `false_alarms`."""
        return self.p < self.false_alarms

    @cached_property
    def readings(self) -> Sequence[np.ndarray]:
        """For each row, the log-odds of the watched class at each token that was read."""
        return _ByRow(self._pieces[SCANNED], np.cumsum([0, *self._sizes]).tolist())

    def at_rate(self, false_alarms: float) -> "Scan":
        """The same scan with another rate of false alarms. It needs no model."""
        check_rate(false_alarms)
        if not self.harmless_rows:
            raise HookscopeError("This scan has no harmless rows, and so no alarms. Run it again with harmless=.")
        return Scan(self.setup | {"false_alarms": false_alarms}, self._pieces)

    def frame(self) -> pd.DataFrame:
        """The rows' columns, and score, p, alarm, message, role, start, stop and excerpt, in the input's order."""
        table = pd.DataFrame(lines(self))
        table = table[[*table.columns.difference(FOUND, sort=False), *FOUND]].astype({"score": float, "p": float})
        kinds = {name: "Int64" if table[name].isna().any() else int for name in ("message", "start", "stop")}
        return table.astype(kinds | {"alarm": bool if self.harmless_rows else "boolean"})

    def reviewed(self, verdicts: Any) -> list[Record]:
        """The rows that a reader has marked, each with the probe's label, ready for `extract`.

        `verdicts` is the verdicts.csv from the scan's page, or any table with the columns `row` and `verdict`, which is
        "real" or "false". Of a row that was read in sections, only the messages around its stretch are given.
        """
        return reviewed_rows(read_rows(self), verdicts, self.setup["options"]["probe"])

    def evaluate(self, label: Label | None = None) -> pd.Series:
        """`auroc` of the scores, the shares of watched rows (`recall`) and of others (`false_alarms`) with an alarm.

        `label` is a column (default: the probe's), or a value for each row. `n` counts the rows with label and score.
        """
        probe = self.setup["options"]["probe"]
        label = probe["label"] if label is None else label
        if isinstance(label, str) and "." in label and not any(label in line for line in lines(self)):
            kept, values = with_labels([label_of(line, label) for line in lines(self)], len(self), label)
        elif isinstance(label, str):
            name = column_name([dict.fromkeys(name for line in lines(self) for name in line)], label)
            name += "_input" * (name in FOUND)
            kept, values = with_labels([line.get(name) for line in lines(self)], len(self), name)
        else:
            kept, values = with_labels(pd.Series(label).tolist(), len(self), "label")
        scored = np.isfinite(self.scores[kept])
        watched = (class_numbers(values, probe["classes"]) == probe["classes"].index(probe["watched"]))[scored]
        scores, alarms = self.scores[kept][scored], self.alarms[kept][scored]
        recall, false = (
            alarms[own].mean() if own.any() and self.harmless_rows else np.nan for own in (watched, ~watched)
        )
        auroc = roc_auc_score(watched, scores) if 0 < watched.sum() < len(watched) else np.nan
        return pd.Series({"auroc": auroc, "recall": recall, "false_alarms": false, "n": len(scores)})


@public
def load_scan(folder: str | Path) -> Scan:
    """Open what `scan(..., out=folder)` wrote. It needs no model."""
    folder = Path(folder).expanduser()
    setup = read_setup(folder)
    require_trusted(folder)
    if not setup["complete"]:
        raise HookscopeError(f"The scan in {folder} is unfinished. Run its command again to go on.")
    return Scan(setup, {kind: StoredPieces(folder.resolve(), setup, kind) for kind in (SCANNED, HARMLESS)})


def read_rows(found: Scan) -> Iterator[ReadRow]:
    return (row for piece in found._pieces[SCANNED] for row in piece.read_rows)


def lines(found: Scan) -> Iterator[Record]:
    """Those of `frame`, one at a time."""
    for row, score, p, alarm in zip(read_rows(found), found.scores, found.p, found.alarms):
        line, at = dict(row.columns), row.excerpt
        for name in line.keys() & FOUND:
            other = f"{name}_input"
            while other in line:
                other += "_input"
            line = {other if own == name else own: value for own, value in line.items()}
        text = at and row.texts[at.text]
        where = (text.message, at.role, at.start, at.stop, text.text[at.start : at.stop]) if at and text else [None] * 5
        yield line | dict(zip(FOUND, [float(score), float(p), bool(alarm) if found.harmless_rows else None, *where]))


def _joined(pieces: Sequence[Readings]) -> tuple[np.ndarray, np.ndarray]:
    """Scores and lengths."""
    scores, lengths = np.concatenate([np.empty((2, 0)), *([piece.scores, piece.lengths] for piece in pieces)], axis=1)
    return scores, lengths


class StoredPieces(Sequence[Readings]):
    """Only the one that was read last is held."""

    def __init__(self, folder: Path, setup: ScanSetup, kind: str) -> None:
        self._folder, self._setup, self._kind = folder, setup, kind
        self._held: dict[int, Readings] = {}

    def __len__(self) -> int:
        return len(self._setup["pieces"].get(self._kind, ()))

    def __getitem__(self, number: Any) -> Any:
        if number not in self._held:
            path = piece_path(self._folder, self._setup, self._kind, range(len(self))[number])
            piece = Readings.read(path, self._setup["pieces"][self._kind][number])
            if piece.setup_sha256 != setup_digest(self._setup):
                raise DamagedFile(f"{path} is a piece of another scan. {RUN_AGAIN}")
            self._held = {number: piece}
        return self._held[number]


class _ByRow(Sequence[np.ndarray]):
    def __init__(self, pieces: Sequence[Readings], starts: list[int]) -> None:
        self._pieces, self._starts = pieces, starts

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, row: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, row: slice) -> list[np.ndarray]: ...
    def __getitem__(self, row: Any) -> Any:
        if isinstance(row := range(len(self))[row], range):
            return [self[n] for n in row]
        number = bisect.bisect(self._starts, row) - 1
        piece, place = self._pieces[number], row - self._starts[number]
        return piece.readings[piece.offsets[place] : piece.offsets[place + 1]].copy()
