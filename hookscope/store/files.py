"""Files that appear whole or not at all, and reading from a folder that may be a stranger's."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hookscope.errors import HookscopeError, first_line

PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial")


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write under a hidden name, sync, then rename. A link at `path` is replaced, never followed."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        if os.name == "posix":  # elsewhere a folder cannot be opened
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise HookscopeError(
            f"Cannot write {path}: {error.strerror or error}. Finished files are kept; mend that and run it again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HookscopeError(f"Cannot make the folder {path}: {error.strerror}. Choose another.") from error


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return {**json.loads(path.read_bytes())}


def plain_file(path: Path) -> Path:
    """`path`, if it is a file of the run itself and no link to somewhere else."""
    if path.is_symlink():
        raise HookscopeError(f"{path} is a link, and a run is read from its own folder only. Copy the file in.")
    if not path.is_file():
        raise HookscopeError(f"{path} is missing. Restore it, or run the command that made the run again.")
    return path


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Whatever goes wrong with the content of a run's file becomes one error that names it."""
    try:
        yield plain_file(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise HookscopeError(f"{path} is damaged ({first_line(error)}). Restore it, or make the run again.") from error
