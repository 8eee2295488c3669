"""Files that appear whole or not at all, and reading from a folder that may be a stranger's."""

import errno
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from hookscope.core.errors import HookscopeError, first_line

PARTIAL = re.compile(r"\..*\.[0-9a-f]{8}\.partial")
RUN_AGAIN = "Restore it, or run the command that made the run again: that keeps what is whole."
T = TypeVar("T")
_discarding = ContextVar("discarding", default=False)


class DamagedFile(HookscopeError):
    """A file of a run is missing or is not what was written. Making it again will mend that."""


@contextmanager
def writes_discarded(discarded: bool) -> Iterator[None]:
    """For a process that has to do the same work as the one that stores it."""
    token = _discarding.set(discarded)
    try:
        yield
    finally:
        _discarding.reset(token)


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write under a hidden name, sync, then rename. A link at `path` is replaced, never followed."""
    if _discarding.get():
        with tempfile.TemporaryFile() as nowhere:
            yield nowhere
        return
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise HookscopeError(
            f"Cannot write {path}: {error.strerror or error}. Finished files are kept; mend that and run it again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(path: Path) -> None:
    if os.name != "posix":  # elsewhere a folder cannot be opened
        return
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):  # as shared folders give
            raise
    finally:
        os.close(folder)


def names_in(folder: Path) -> list[str]:
    """Nothing for what is not a folder."""
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise HookscopeError(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from error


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


def read_json(path: Path, shape: type[T]) -> T:
    with reading(path):
        return msgspec.convert(json.loads(path.read_bytes()), shape)


def plain_file(path: Path) -> Path:
    """`path`, if it is a file of the run itself and no link to somewhere else."""
    if path.is_symlink():
        raise HookscopeError(f"{path} is a link, and a run is read from its own folder only. Copy the file in.")
    if not path.is_file():
        raise DamagedFile(f"{path} is missing. {RUN_AGAIN}")
    return path


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Whatever goes wrong with the content of a run's file becomes one error that names it."""
    try:
        yield plain_file(path)
    except PermissionError as error:
        raise HookscopeError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError) as error:
        raise DamagedFile(f"{path} is damaged ({first_line(error)}). {RUN_AGAIN}") from error


def starts_with_mark(path: Path, mark: bytes) -> bool:
    """Whether the file's first lines hold it."""
    with suppress(OSError), path.open("rb") as file:
        return mark in file.read(4096)
    return False
