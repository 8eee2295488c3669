"""The lock files of a run's folder. A command has the folder to itself, but for the parts of one run."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from hookscope.core.errors import HookscopeError
from hookscope.store.files import names_in

LOCK = re.compile(r"\.lock-(\d+|part-\d+|setup)")
OF_PROCESSES, OF_PARTS = re.compile(r"\.lock-\d+"), re.compile(r"\.lock-part-\d+")


class FolderLocks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, BaseFileLock] = {}

    def take(self, name: str, waits: bool = False) -> None:
        """Hold the file .lock-NAME until it is released."""
        if name not in self._held:
            self._held[name] = self._acquired(f".lock-{name}", waits)

    def release(self, *names: str) -> None:
        """Without names, all."""
        for name in names or list(self._held):
            if name in self._held:
                self._held.pop(name).release()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Parts take turns to change what they share."""
        self.take("setup", waits=True)
        try:
            yield
        finally:
            self.release("setup")

    def require_free(self, pattern: re.Pattern[str]) -> None:
        """Those of others."""
        for name in names_in(self._folder):
            if pattern.fullmatch(name) and name.removeprefix(".lock-") not in self._held:
                self._acquired(name, waits=False).release()

    def are_free(self, pattern: re.Pattern[str]) -> bool:
        try:
            self.require_free(pattern)
        except HookscopeError:
            return False
        return True

    def was_taken(self, name: str) -> bool:
        return (self._folder / f".lock-{name}").exists()

    def _acquired(self, name: str, waits: bool) -> BaseFileLock:
        path = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if path.is_symlink() or (path.exists() and not path.is_file()):
                raise HookscopeError(f"{path} is a link or a folder, not a lock file. Remove it.")
            lock = (FileLock if self._has_locks else SoftFileLock)(path, thread_local=False)
            lock.acquire(blocking=waits)
        except Timeout:
            raise HookscopeError(
                f"Another command is writing to {self._folder}. Wait for it, or stop it. If none is running, this "
                f"file system has kept a dead one's lock: remove {path}."
            ) from None
        except OSError as error:
            raise HookscopeError(f"Cannot write to {self._folder}: {error.strerror}. Choose another folder.") from error
        return lock

    @cached_property
    def _has_locks(self) -> bool:
        """Some network file systems have none. There a lock is a file that exists."""
        if os.name != "posix":
            return True
        import fcntl

        with tempfile.TemporaryFile(dir=self._folder, prefix=".lock.", suffix=".00000000.partial") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
        return True
