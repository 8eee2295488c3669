"""The folders of a study with several models: an ordinary study for each, listed in models.json."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hookscope.core.errors import HookscopeError, listing
from hookscope.model import compat
from hookscope.store.files import PARTIAL, DamagedFile, make_folder, names_in, read_json, write_json
from hookscope.store.manifest import NAME, read_manifest
from hookscope.store.names import LOCK, OWN
from hookscope.store.writer import START_ANEW, RunWriter
from hookscope.study.studies import MODELS, ModelList


def name_and_revision(model: Any) -> tuple[Any, str | None]:
    """From NAME@REVISION, unless that is a folder's name."""
    if isinstance(model, str) and "@" in model and not Path(model).expanduser().exists():
        name, _, revision = model.partition("@")
        return name, revision
    return model, None


class ModelFolders:
    def __init__(self, run: Path) -> None:
        self.run = run
        self._listed = ModelList("", {})

    @property
    def exist(self) -> bool:
        return MODELS in names_in(self.run)

    def plan(self, models: Sequence[Any], design_sha256: str, overwrite: bool) -> dict[str, Path]:
        """Each model's name and folder. Models that were studied here before stay listed, unless `overwrite`."""
        names, present = _names(models), names_in(self.run)
        others = [name for name in present if name != ".DS_Store" and not PARTIAL.fullmatch(name)]
        if others and MODELS not in present and NAME not in present:
            raise HookscopeError(
                f"{self.run} holds something other than a run ({listing(others, 3)}). Choose a new folder."
            )
        self._listed = ModelList(design_sha256, {})
        if MODELS in present and not overwrite:
            with suppress(DamagedFile):  # each model's folder still knows what it holds
                self._listed = read_json(self.run / MODELS, ModelList)
            if self._listed.design_sha256 != design_sha256 and self._listed.models:
                raise HookscopeError(f"{self.run} holds a study of other tasks or conditions. {START_ANEW}")
            self._listed.design_sha256 = design_sha256

        folders = dict(self._listed.models)
        for name in names:
            if name not in folders:
                folders[name] = _unused(
                    re.sub(r"[^\w.@-]+", "-", Path(name).name).strip(".-") or "model", folders.values()
                )
        if NAME in present:
            self._move_single_study(folders, design_sha256, overwrite)
        make_folder(self.run)
        write_json(self.run / MODELS, msgspec.to_builtins(self._listed))
        return {name: self.run / folders[name] for name in names}

    def add(self, name: str, folder: Path) -> None:
        """This model's study is finished."""
        self._listed.models[name] = folder.name
        write_json(self.run / MODELS, msgspec.to_builtins(self._listed))

    def _move_single_study(self, folders: dict[str, str], design_sha256: str, overwrite: bool) -> None:
        """A study of one model gets company. It moves into its own folder, the manifest last."""
        manifest = read_manifest(self.run)
        stored = Path(manifest["model"]["name"])
        own = [folder for name, folder in folders.items() if Path(name_and_revision(name)[0]).expanduser() == stored]
        if not overwrite and (not own or manifest.get("options", {}).get("design_sha256") != design_sha256):
            raise HookscopeError(f"{self.run} holds a run of another model or of other tasks. {START_ANEW}")
        with RunWriter(self.run) as writer:
            writer.lock()
            for name in [*filter(OWN.fullmatch, names_in(self.run)), NAME]:
                if overwrite:
                    (self.run / name).unlink()
                else:
                    make_folder(self.run / own[0])
                    (self.run / name).replace(self.run / own[0] / name)
        for name in filter(LOCK.fullmatch, names_in(self.run)):
            (self.run / name).unlink(missing_ok=True)


def _names(models: Sequence[Any]) -> list[str]:
    """Loaded models may have the same name, and are then numbered."""
    names: list[str] = []
    for model in models:
        if not isinstance(model, str | Path):
            names.append(_unused(compat.name_or_path(getattr(model, "config", None)) or type(model).__name__, names))
        elif str(model) in names:
            raise HookscopeError(f"The model {str(model)!r} is given twice. Name each once.")
        else:
            names.append(str(model))
    return names


def _unused(name: str, taken: Any) -> str:
    folded = {other.casefold() for other in taken} | {MODELS, "models.csv", "report.html"}
    candidates = [name, *(f"{name}-{n}" for n in range(2, len(folded) + 2))]
    return next(candidate for candidate in candidates if candidate.casefold() not in folded)
