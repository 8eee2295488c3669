"""A study's raw results on disk.

While the work goes on, each finished piece is a small file of its own, such as `answers-000003.json`. So a save costs
the same however large the study is, and processes do not get in each other's way. At the end they become one file.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from hookscope.apps.study.grading.graders import Outcome
from hookscope.store.files import DamagedFile, names_in, read_json, write_json
from hookscope.store.manifest import read_manifest
from hookscope.store.writer import RunWriter

T = TypeVar("T")


class StudyFolder(RunWriter):
    """A run of states, with a study's results beside them."""

    HAS_PARTS = False

    def _files_beside(self) -> Sequence[str]:
        tables = "drift.csv", "answers.csv", "causal.csv", "conditions.csv", "probes.csv"
        return "study.json", "answers.json", "causal.json", "scores-N.json", "answers-N.json", "causal-N.json", *tables


def holds_study(folder: Path) -> bool:
    """Whether the folder's study files belong to its states. Another run may have taken an earlier release's folder."""
    if "study.json" not in names_in(folder):
        return False
    manifest = read_manifest(folder)
    # Version 0.1.0 did not record a design.
    return "design_sha256" in manifest.get("options", {}) or manifest.get("versions", {}).get("hookscope") == "0.1.0"


class Expected(Struct):
    answers: list[str]
    rivals: list[str]
    # The file's own values for question, context and answer, where they are no plain text.
    as_given: dict[str, Any] = {}


class Setup(Struct, kw_only=True):
    """study.json. What has a default was not in version 0.1.0."""

    tasks: list[str]
    conditions: list[str]
    templates: dict[str, Any]
    chat: bool
    seed: int
    default_context: str | None
    shipped_controls: int
    own_controls: int = 0
    kinds: list[str | None] | None = None
    system: str | None = None
    distractors: int = 0
    columns: list[str] = []  # the file's own
    command: str | None = None
    origin: str | None = None  # where the tasks are from
    end_tokens: list[int] | None = None
    expected: dict[str, Expected] | None = None  # for each task
    found_in: dict[str, str | None] = {}  # the file's names for prompt, context and answer


class Answer(Struct, kw_only=True):
    task: str
    condition: str
    expected: str | None
    logprob: float | None
    answer: str | None  # None until it is generated
    correct: bool | None
    cut_off: bool | None
    outcome: Outcome | None = None  # a row without this field has only `correct`
    margin: float | None = None  # `logprob` less that of the likeliest rival
    rival: str | None = None  # that one
    thought: str = ""
    still_thinking: bool = False
    seen: str | None = None  # the prompt as the model got it
    graded_by: str | None = None  # the user's function, in place of the rules


class Answers(Struct):
    max_new_tokens: int
    rows: list[Answer]


class Effects(Struct):
    """Of one task's edits, as [layers][edits]."""

    bare_kl: float
    kl: list[list[float]]
    logprob: list[list[float]] | None


class Causal(Struct):
    layers: list[int]
    edits: list[str]
    tasks: dict[str, Effects]

    def __post_init__(self) -> None:
        tables = [table for one in self.tasks.values() for table in (one.kl, one.logprob) if table is not None]
        if any(list(map(len, table)) != [len(self.edits)] * len(self.layers) for table in tables):
            raise ValueError("a task lacks a value for some layer or edit")


def read_answers(folder: Path, mend: bool = False) -> Answers:
    """With `mend`, a damaged file counts as work not done."""
    rows: dict[tuple[str, str], Answer] = {}
    new_tokens = 0
    for piece in _pieces(folder, "answers", Answers, mend):
        rows |= {(row.task, row.condition): row for row in piece.rows}
        new_tokens = piece.max_new_tokens or new_tokens
    return Answers(new_tokens, list(rows.values()))


def read_causal(folder: Path, mend: bool = False) -> Causal | None:
    pieces = list(_pieces(folder, "causal", Causal, mend))
    if not pieces:
        return None
    return Causal(
        pieces[0].layers, pieces[0].edits, {name: one for piece in pieces for name, one in piece.tasks.items()}
    )


def write_piece(folder: Path, name: str, number: int, piece: Struct) -> None:
    write_json(folder / f"{name}-{number:06d}.json", msgspec.to_builtins(piece))


def write_whole(folder: Path, name: str, whole: Struct) -> None:
    write_json(folder / f"{name}.json", msgspec.to_builtins(whole))
    for path in _paths(folder, name):
        if path.name != f"{name}.json":
            path.unlink()


def _paths(folder: Path, name: str) -> list[Path]:
    """The whole file first, since pieces are newer."""
    found = [file for file in names_in(folder) if re.fullmatch(rf"{name}(-\d{{6,}})?\.json", file)]
    return [folder / file for file in sorted(found, key=lambda file: (len(file), file))]


def _pieces(folder: Path, name: str, shape: type[T], mend: bool) -> Iterator[T]:
    for path in _paths(folder, name):
        try:
            yield read_json(path, shape)
        except DamagedFile:
            if not mend:
                raise
