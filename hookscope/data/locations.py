"""The files that a path, a folder, a glob or a URL stands for."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import fsspec

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import FORMATS

_SUFFIXES = {"text": "txt", "ndjson": "jsonl", "json5": "json", "tab": "tsv", "pq": "parquet", "feather": "arrow"}
_PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_URL = re.compile(r"(\w+)://(?:\S*|[^\s/]*/[^\n]*\.(\w+))")  # with a space only if it ends as a data file does
_NO_DATA = re.compile(
    r"(?i)[._~].*|(readme|licen[cs]e)(\.\w+)?|cache-.*\.arrow|(dataset_infos?|dataset_dict|state)\.json"
)
_OF_INSPECT = ("logs.json", "listing.json", "eval-set.json")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")


@dataclass
class File:
    name: str  # for messages
    path: str
    system: Any = None  # of fsspec; None for standard input
    columns: dict[str, str] = field(default_factory=dict)  # that its folders name, as in "label=a/"

    @property
    def format(self) -> str:
        """By its suffix, which may be none of `FORMATS`."""
        return self._suffixes()[0]

    @property
    def packing(self) -> str | None:
        """The name of its compression, by its suffix."""
        return self._suffixes()[1]

    def _suffixes(self) -> tuple[str, str | None]:
        """A URL's query is no part of a suffix. A file that wget saved has it in its name too."""
        for name in self.path.partition("?")[0], self.path:
            path = PurePosixPath(name.lower())
            packing = _PACKED.get(path.suffix)
            suffix = (path.with_suffix("") if packing else path).suffix.lstrip(".")
            format = _SUFFIXES.get(suffix, suffix)
            if packing or format in FORMATS:
                break
        return format, packing

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        packing = self.packing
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
    return bool(
        found and found[1] in fsspec.available_protocols() and (not found[2] or File(text, text).format in FORMATS)
    )


def names_data(text: str) -> bool:
    """Whether a bare string is meant as a place to read from, and not as a prompt."""
    if is_url(text):
        return True
    try:
        return File(text, text or ".").format in FORMATS and Path(text).expanduser().is_file()
    except (OSError, ValueError, RuntimeError):  # too long for a name, or no user's home
        return False


def files_of(where: str | Path, format: str | None = None) -> list[File]:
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
    files = {}
    for own in sorted(_as_saved(inner, system, name), key=_natural):
        *folders, last = own.split("/")
        columns = {key: unquote(value) for key, equals, value in (one.partition("=") for one in folders) if equals}
        file = File(f"{prefix}/{own}" if prefix else own, inner[own], system, columns)
        is_data = is_glob or format or file.format in FORMATS or not set(FORMATS).isdisjoint(last.split(".")[1:])
        if is_data and not any(map(_NO_DATA.fullmatch, own.split("/"))):
            files[own] = file
    if any(file.format == "eval" for file in files.values()):  # beside which Inspect lists them
        files = {own: file for own, file in files.items() if PurePosixPath(own).name not in _OF_INSPECT}
    return _one_table(name, files, format)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _as_saved(inner: dict[str, str], system: Any, name: str) -> list[str]:
    """`save_to_disk` lists its splits and its files, and leaves those of an earlier save lying."""
    try:
        splits = json.loads(system.cat(inner["dataset_dict.json"]))["splits"] if "dataset_dict.json" in inner else []
        if len(splits) > 1:
            raise several_splits(name, splits, f"by its path, such as {name}/{splits[0]}")
        start = "".join(f"{split}/" for split in splits)
        listed = json.loads(system.cat(inner[f"{start}state.json"]))["_data_files"]
        own = [start + one["filename"] for one in listed]
    except (KeyError, TypeError, ValueError):
        return list(inner)
    if lost := [one for one in own if one not in inner]:
        raise HookscopeError(f"{name} lacks {lost[0]}, which its state.json lists. Save the data set again.")
    return own


def _one_table(name: str, files: dict[str, File], format: str | None) -> list[File]:
    if not files:
        raise HookscopeError(f"{name} has no file of the kinds {listing(FORMATS)}. Check the path.")
    marks = {own: {word.lower() for word in _SPLIT.findall(own)} for own in files}
    marked = [words for words in marks.values() if words]
    if marked and (splits := set.union(*marked) - set.intersection(*marked)):
        example = next(files[own].name for own in files if marks[own] & splits)
        raise several_splits(name, sorted(splits), f"by its path or a glob, such as one for {example}")
    if not format and len(formats := {file.format for file in files.values()}) > 1:
        raise HookscopeError(f"{name} has files of the kinds {listing(sorted(formats))}. Choose one kind with a glob.")
    return list(files.values())


def several_splits(name: str, splits: list[str], how: str) -> HookscopeError:
    return HookscopeError(f"{name} has the splits {listing(splits)}. Name one {how}.")


def are_splits(names: Any) -> bool:
    return len(names) > 1 and all(isinstance(name, str) and _SPLIT.search(name) for name in names)
