"""The folders of a study with several models: an ordinary study for each, listed in models.json."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hookscope.apps.study.design import Design
from hookscope.apps.study.marks import refuse_other_marks
from hookscope.apps.study.measure import Settings, changed_replies
from hookscope.apps.study.stored import StudyFolder
from hookscope.apps.study.studies import MODELS, ModelList
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import format_layers, resolve_layers
from hookscope.core.sites import RESID, site_names
from hookscope.model.compat.transformers_api import name_or_path
from hookscope.model.loading import loading_dtype
from hookscope.store.files import DamagedFile, make_folder, names_in, read_json, write_json
from hookscope.store.folder import START_ANEW, RunFolder
from hookscope.store.manifest import NAME, read_manifest
from hookscope.store.setups import Changes, Setup, changes


def name_and_revision(model: Any) -> tuple[Any, str | None]:
    """From NAME@REVISION, unless that is a folder's name."""
    if isinstance(model, str) and "@" in model and not Path(model).expanduser().exists():
        name, _, revision = model.partition("@")
        return name, revision
    return model, None


class ModelFolders(RunFolder):
    """Its pieces are the models' folders. Those that are listed are finished, and can be compared."""

    WHAT, SETUP = "a run", MODELS
    OWN = re.compile(r"models\.csv|report\.html")
    _listed: ModelList

    @property
    def exist(self) -> bool:
        return MODELS in names_in(self.folder)

    def _read(self) -> dict[str, Any]:
        return msgspec.to_builtins(read_json(self.folder / MODELS, ModelList))

    def _changes(self, stored: dict[str, Any], wanted: Setup) -> Changes:
        if stored["models"] and stored["design_sha256"] != wanted["design_sha256"]:
            raise HookscopeError(
                f"{self.folder} holds a study of other tasks or conditions, or with other rivals. {START_ANEW}"
            )
        return {}

    def _has_remains(self) -> bool:
        """Each model's folder still knows what it holds. A study of one model may get a second."""
        return self.exist or NAME in names_in(self.folder)

    def _to_store(self, stored: dict[str, Any] | None, wanted: dict[str, Any]) -> dict[str, Any]:
        return wanted | {"models": stored["models"] if stored else {}}

    def plan(self, models: Sequence[Any], design: Design, settings: Settings) -> dict[str, Path]:
        """Each model's name and folder. Models that were studied here before stay listed, unless overwritten."""
        names, wanted = _names(models), msgspec.to_builtins(ModelList(design.digest(), {}))
        dtype = loading_dtype(settings.options) if all(isinstance(one, str | Path) for one in models) else "auto"
        self.check(wanted)
        self.lock()
        folders = dict((self.check(wanted) or wanted)["models"])
        for name, folder in folders.items():
            with suppress(DamagedFile):  # it cannot be compared until its own command has mended it
                self.refuse(_unlike(self.folder / folder, design, settings, name in names, dtype))
                if settings.grader is None and set(names) - set(folders):
                    refuse_other_marks(self.folder / folder)
        for name in names:
            if name not in folders:
                folders[name] = _unused(
                    re.sub(r"[^\w.@-]+", "-", Path(name).name).strip(".-") or "model", folders.values()
                )
        if NAME in names_in(self.folder):
            self._move_single_study(folders, design, settings)
        self._listed = msgspec.convert(self._begin(wanted), ModelList)
        return {name: self.folder / folders[name] for name in names}

    def add(self, name: str, folder: Path) -> None:
        """This model's study is finished."""
        self._listed.models[name] = folder.name
        write_json(self.folder / MODELS, msgspec.to_builtins(self._listed))

    def _move_single_study(self, folders: dict[str, str], design: Design, settings: Settings) -> None:
        """Move a one-model study into a subfolder, to make room for a second model. The manifest goes last."""
        manifest = read_manifest(self.folder)
        stored = Path(manifest["model"]["name"])
        own = [folder for name, folder in folders.items() if Path(name_and_revision(name)[0]).expanduser() == stored]
        if not self._overwrite:
            if not own or manifest.get("options", {}).get("design_sha256") != design.digest():
                raise HookscopeError(f"{self.folder} holds a run of another model or of other tasks. {START_ANEW}")
            self.refuse(_unlike(self.folder, design, settings, runs_again=True))
            if settings.grader is None:
                refuse_other_marks(self.folder)
        if not self.exist:  # so that the folder stays one of ours, wherever the moving stops
            write_json(self.folder / MODELS, msgspec.to_builtins(ModelList(design.digest(), {})))
        probes = [] if self._overwrite else sorted(self.folder.glob("probe-*.safetensors"))
        for path in [*StudyFolder(self.folder).own_files(), *probes, self.folder / NAME]:
            if self._overwrite:
                path.unlink()
            else:
                make_folder(self.folder / own[0])
                path.replace(self.folder / own[0] / path.name)


def _unlike(folder: Path, design: Design, settings: Settings, runs_again: bool, dtype: str = "auto") -> Changes:
    """How the study in `folder` was measured otherwise than this command would measure it."""
    manifest, options = read_manifest(folder), settings.options
    then = {"tokens": manifest["tokens"]} | manifest.get("options", {})
    now = {"template_args": options.template_args or None, "control_tokens": options.control_tokens or None}
    found = changes(then, {"tokens": options.tokens, **now})
    if dtype != "auto" and not runs_again:  # or else its own manifest will tell
        found |= changes(manifest, {"dtype": dtype})
    sites = site_names(options.sites)
    if not any(site.glob for site in sites):  # what a glob matches depends on the model
        found |= changes({"sites": sorted(manifest["sites"])}, {"sites": sorted(sites)})
    if RESID in sites and RESID in manifest["sites"]:
        layers = format_layers(resolve_layers(options.layers, manifest["model"]["depth"]))
        found |= changes({"layers": format_layers(manifest["sites"][RESID]["layers"])}, {"layers": layers})
    return found | changed_replies(folder, design, settings, runs_again)


def _names(models: Sequence[Any]) -> list[str]:
    """Loaded models may have the same name, and are then numbered."""
    names: list[str] = []
    for model in models:
        if not isinstance(model, str | Path):
            names.append(_unused(name_or_path(getattr(model, "config", None)) or type(model).__name__, names))
        elif str(model) in names:
            raise HookscopeError(f"The model {str(model)!r} is given twice. Name each once.")
        else:
            names.append(str(model))
    return names


def _unused(name: str, taken: Any) -> str:
    folded = {other.casefold() for other in taken} | {MODELS, "models.csv", "report.html"}
    candidates = [name, *(f"{name}-{n}" for n in range(2, len(folded) + 2))]
    return next(candidate for candidate in candidates if candidate.casefold() not in folded)
