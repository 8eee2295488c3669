"""The files that a path, a folder, a glob or a URL stands for."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import FORMATS

_SUFFIXES = {"text": "txt", "ndjson": "jsonl", "json5": "json", "tab": "tsv", "pq": "parquet", "feather": "arrow"}
_PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_URL = re.compile(r"(\w+)://\S*")
_NO_DATA = re.compile(r"(?i)[._~].*|(readme|licen[cs]e)\b.*|(dataset_infos?|dataset_dict|state)\.json")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")


@dataclass
class File:
    name: str  # for messages
    path: str
    system: Any = None  # of fsspec; None for standard input

    @property
    def format(self) -> str:
        """By its suffix, which may be none of `FORMATS`."""
        path = PurePosixPath(self.path.lower())
        suffix = (path.with_suffix("") if path.suffix in _PACKED else path).suffix.lstrip(".")
        return _SUFFIXES.get(suffix, suffix)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        packing = _PACKED.get(PurePosixPath(self.path.lower()).suffix)
        with ExitStack() as files:
            if self.system is None:
                yield files.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: PTH123
            elif packing == "zstd":  # for which fsspec needs another package
                import pyarrow

                yield files.enter_context(
                    pyarrow.input_stream(files.enter_context(self.system.open(self.path)), packing)
                )
            else:
                raw = files.enter_context(self.system.open(self.path))
                yield files.enter_context(fsspec.compression.compr[packing](raw, mode="rb")) if packing else raw


def is_url(text: str) -> bool:
    found = _URL.fullmatch(text)
    return found is not None and found[1] in fsspec.available_protocols()


def names_data(text: str) -> bool:
    """Whether a bare string is meant as a place to read from, and not as a prompt."""
    if is_url(text):
        return True
    try:
        return File(text, text or ".").format in FORMATS and Path(text).expanduser().is_file()
    except (OSError, ValueError, RuntimeError):  # too long for a name, or no user's home
        return False


def files_of(where: str | Path) -> list[File]:
    """In natural order, so that part-2 comes before part-10. "-" is standard input."""
    name = str(where)
    if name == "-":
        return [File("standard input", name)]
    try:
        local = fsspec.filesystem("file"), Path(name).expanduser().absolute().as_posix()
        system, path = fsspec.url_to_fs(name) if is_url(name) else local
        is_glob = not system.exists(path) and re.search(r"[*?[]", path)
        if not is_glob and not system.isdir(path):
            return [File(name, path, system)]
        root = re.split(r"[*?[]", path)[0].rpartition("/")[0] if is_glob else path.rstrip("/")
        matches = system.glob(path) if is_glob else [path]
        inner = {found[len(root) + 1 :]: found for match in matches for found in system.find(match)}
    except ImportError as error:
        raise HookscopeError(f"Cannot read {name} without another package: {first_line(error)}") from error
    prefix = re.split(r"[*?[]", name)[0].rpartition("/")[0] if is_glob else name.rstrip("/")
    files = {
        own: File(f"{prefix}/{own}" if prefix else own, inner[own], system)
        for own in sorted(
            inner, key=lambda own: [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", own)]
        )
        if not any(map(_NO_DATA.fullmatch, own.split("/"))) and not PurePosixPath(own).name.startswith("cache-")
    }
    return _one_table(name, files if is_glob else {own: file for own, file in files.items() if file.format in FORMATS})


def _one_table(name: str, files: dict[str, File]) -> list[File]:
    if not files:
        raise HookscopeError(f"{name} has no file of the kinds {listing(FORMATS)}. Check the path.")
    splits = {found[1].lower(): own for own in reversed(files) if (found := _SPLIT.search(own))}
    if len(splits) > 1:
        raise several_splits(
            name, sorted(splits), f"by its path or a glob, such as one for {files[min(splits.values())].name}"
        )
    if len(formats := {file.format for file in files.values()}) > 1:
        raise HookscopeError(f"{name} has files of the kinds {listing(sorted(formats))}. Choose one kind with a glob.")
    return list(files.values())


def several_splits(name: str, splits: list[str], how: str) -> HookscopeError:
    return HookscopeError(f"{name} has the splits {listing(splits)}. Name one {how}.")


def are_splits(names: Any) -> bool:
    return len(names) > 1 and all(isinstance(name, str) and _SPLIT.search(name) for name in names)
