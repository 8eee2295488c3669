"""The files of `hookscope attribute`: its setup, and one for each finished task."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hookscope.core.errors import HookscopeError
from hookscope.store.files import DamagedFile, read_json
from hookscope.store.folder import RunFolder
from hookscope.store.setups import Changes, changes, digest

_PIECE = re.compile(r"attribution-\d{6,}\.json")


class AttributionSettings(msgspec.Struct, kw_only=True):
    """The command's own flags that change the results. A default is what runs without the entry were made with."""

    explain: str  # "reply" or "answer"
    method: str
    by_layer: bool
    max_new_tokens: int
    system: str | None
    sources: str = "sentences"
    language: str | None = None


class AttributionSetup(msgspec.Struct, kw_only=True):
    """attribution.json. A stored file of format 1 may lack what has a default."""

    format_version: int = 1
    model: dict[str, Any]
    dtype: str | None
    template_args: dict[str, Any] | None
    settings: AttributionSettings
    running: dict[str, Any] = {}  # how the model runs, as far as that changes the results
    tasks_sha256: str
    prompts_sha256: str | None = None  # of the tasks' tokens
    screen: str = "knock-out"  # how the method auto estimates
    tasks: int
    date: str  # that chat templates get
    command: str | None

    def identity(self) -> dict[str, Any]:
        own = {"model": self.model, "dtype": self.dtype, "template_args": self.template_args}
        return own | msgspec.structs.asdict(self.settings) | self.running | {"the tasks_sha256": self.tasks_sha256}

    def digest(self) -> str:
        """What each task's file of this run carries."""
        return digest([self.identity(), self.prompts_sha256])


class Saved(msgspec.Struct):
    """attribution-000000.json."""

    setup_sha256: str
    task: str
    question: str
    expected: list[str]
    reply: str
    cut_off: bool
    correct: bool | None
    found: dict[str, Any] | None
    why_not: str | None
    cut_off_by: str | None = None  # a stored file may lack this field and the next two
    outcome: str | None = None
    logged: bool | None = None


class AttributionFolder(RunFolder):
    WHAT, SETUP = "an attribution", "attribution.json"
    OWN = re.compile(rf"{_PIECE.pattern}|(attribution|citations|blocks)\.csv|report\.html")

    def _read(self) -> dict[str, Any]:
        return msgspec.to_builtins(read_setup(self.folder))

    def _changes(self, stored: dict[str, Any], wanted: Mapping[str, Any]) -> Changes:
        if wanted.keys() <= {"model"}:
            return changes(stored, wanted)
        then, now = msgspec.convert(stored, AttributionSetup), msgspec.convert(wanted, AttributionSetup)
        if not then.running or then.screen != now.screen:
            return {"hookscope's version": ""}
        found = changes(then.identity(), now.identity())
        if not found and then.prompts_sha256 != now.prompts_sha256:
            return {"the model's chat template or tokenizer": ""}
        return found

    def _has_remains(self) -> bool:
        return bool(self._files(_PIECE))

    def _has_pieces_of_another(self, wanted: dict[str, Any]) -> bool:
        own = msgspec.convert(wanted, AttributionSetup).digest()
        for path in self._files(_PIECE):
            with suppress(DamagedFile):
                if read_json(path, Saved).setup_sha256 != own:
                    return True
        return False

    def _date_in(self, stored: dict[str, Any]) -> str:
        return stored["date"]


def read_setup(folder: Path) -> AttributionSetup:
    setup = read_json(folder / AttributionFolder.SETUP, AttributionSetup)
    if setup.format_version != 1:
        raise HookscopeError(f"{folder} has format version {setup.format_version}. Upgrade hookscope.")
    return setup


def piece_path(folder: Path, number: int) -> Path:
    return folder / f"attribution-{number:06d}.json"
