"""The files of a scan: its setup, and a piece for each window of rows.

scan.json says all that changes the readings, under the names that a run's manifest has for it. A piece is a
safetensors file, scan-000000.safetensors or, named by its rows so that new ones replace no old ones,
harmless-HASH.safetensors.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import msgspec
import numpy as np
import safetensors.numpy
import xxhash

from hookscope.core.errors import HookscopeError
from hookscope.core.records import Record
from hookscope.store.files import DamagedFile, names_in, reading, write_json
from hookscope.store.folder import RunFolder
from hookscope.store.manifest import Growth, ModelEntry, Signature, differences, identity_digest
from hookscope.store.setups import Changes, Setup

SCANNED, HARMLESS = "scan", "harmless"
SCAN_SETUP = "scan.json"
_PIECE = re.compile(rf"({SCANNED}-\d{{6,}}|{HARMLESS}-[0-9a-f]{{16}})\.safetensors")
_ARRAYS = ("scores", "lengths", "offsets", "readings", "rows", "stretches")


class ScanningProbe(TypedDict):
    label: str
    watched: Any
    classes: list[Any]  # every label that it knows
    site: str
    layer: int
    stretch: int
    sha256: str


class ScanSetup(TypedDict):
    format_version: int
    model: ModelEntry
    dtype: str | None
    autocast: str | None
    tokens: str
    options: dict[str, Any]  # with a `ScanningProbe` as "probe"
    input: dict[str, Any]
    grown: NotRequired[list[Growth]]
    signature: NotRequired[Signature]
    plan: dict[str, str]
    about: NotRequired[dict[str, str]]  # for the page: a `description`, and the rows' `file`
    remarks: NotRequired[dict[str, dict[str, int]]]  # counted, for SCANNED and HARMLESS
    false_alarms: float
    harmless_rows: int  # different ones, with a score
    complete: bool
    pieces: dict[str, list[str]]  # the hashes of each piece's input, for SCANNED and HARMLESS


class ShownText(NamedTuple):
    message: int | None
    role: str  # "call" for a whole call, and "argument" for each of its texts
    text: str


class Excerpt(NamedTuple):
    text: int  # its number among the row's texts
    role: str
    start: int
    stop: int


class ReadRow(NamedTuple):
    columns: Record
    texts: list[ShownText]
    excerpt: Excerpt | None
    prompt: Record | None = None  # as the columns that `extract` takes; of a long row, only what is around its stretch


@dataclass
class Readings:
    """One window's results."""

    setup_sha256: str
    input_sha256: str
    scores: np.ndarray  # NaN for a row without tokens to read
    lengths: np.ndarray  # how many tokens had a chance to raise each score
    offsets: np.ndarray
    readings: np.ndarray
    rows: np.ndarray  # the bytes of a JSON list of `ReadRow`; an empty one for harmless rows
    stretches: np.ndarray | None = None  # a hash of the tokens of each row's best stretch; pieces before 0.3.0 lack it

    @cached_property
    def read_rows(self) -> list[ReadRow]:
        return msgspec.convert(json.loads(self.rows.tobytes()), list[ReadRow])

    def to_bytes(self) -> bytes:
        about = " ".join([self.setup_sha256, self.input_sha256, self._checksum()]).encode()
        return safetensors.numpy.save(self._arrays | {"hashes": np.frombuffer(about, np.uint8)})

    @classmethod
    def read(cls, path: Path, input_sha256: str | None = None) -> "Readings":
        with reading(path):
            try:
                arrays = safetensors.numpy.load(path.read_bytes())
            except safetensors.SafetensorError as error:
                raise ValueError(error) from error
            setup, rows, checksum = arrays.pop("hashes").tobytes().decode().split()
            found = cls(setup, rows, **arrays)
            if found._checksum() != checksum:
                raise ValueError("it does not match its checksum")
            if input_sha256 not in (None, rows):
                raise ValueError("it is of other rows")
        return found

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name in _ARRAYS if (array := getattr(self, name)) is not None}

    def _checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in self._arrays.values()))


def piece_path(folder: Path, setup: ScanSetup, kind: str, number: int) -> Path:
    name = f"{number:06d}" if kind == SCANNED else setup["pieces"][kind][number][:16]
    return folder / f"{kind}-{name}.safetensors"


def setup_digest(setup: Mapping[str, Any]) -> str:
    """Of all but the rows, which each piece vouches for itself."""
    return identity_digest({name: value for name, value in setup.items() if name != "input"})


def read_setup(folder: Path) -> ScanSetup:
    if SCAN_SETUP not in names_in(folder):
        raise HookscopeError(f"{folder} is not a scan: it has no {SCAN_SETUP}. Give the folder that --out named.")
    with reading(folder / SCAN_SETUP) as path:
        setup = json.loads(path.read_bytes())
        if setup["format_version"] != 1:
            raise HookscopeError(f"{folder} has format version {setup['format_version']!r:.20}. Upgrade hookscope.")
        msgspec.convert(setup, ScanSetup)
        msgspec.convert(setup["options"]["probe"], ScanningProbe)
    return setup


class ScanFolder(RunFolder):
    WHAT, SETUP = "a scan", SCAN_SETUP
    OWN = re.compile(rf"{_PIECE.pattern}|scan\.csv|report\.html")

    def has(self, path: Path, setup_sha256: str, input_sha256: str) -> bool:
        with suppress(DamagedFile):
            return Readings.read(path, input_sha256).setup_sha256 == setup_sha256
        return False

    def _read(self) -> ScanSetup:
        return read_setup(self.folder)

    def _changes(self, stored: ScanSetup, wanted: Setup) -> Changes:
        return differences(stored, wanted)

    def _has_remains(self) -> bool:
        return bool(self._files(_PIECE))

    def _has_pieces_of_another(self, wanted: ScanSetup) -> bool:
        for path in self._files(_PIECE):
            with suppress(DamagedFile):
                if Readings.read(path).setup_sha256 != setup_digest(wanted):
                    return True
        return False

    def _date_in(self, stored: ScanSetup) -> str | None:
        return stored["options"].get("date")

    def _to_store(self, stored: ScanSetup | None, wanted: ScanSetup) -> ScanSetup:
        """Of the same rows, a scan stays as it is until `finish`. So other harmless rows that fail do it no harm."""
        if stored and stored["input"] == wanted["input"]:
            return stored
        for path in self.own_files():  # the table and the page would pass for those of the new rows
            if not _PIECE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        return wanted

    def finish(self, setup: ScanSetup) -> None:
        write_json(self.folder / self.SETUP, setup)
        used = {
            piece_path(self.folder, setup, kind, n) for kind, own in setup["pieces"].items() for n in range(len(own))
        }
        for path in set(self._files(_PIECE)) - used:
            path.unlink()
