"""How the folder of any run is identified, locked and started or resumed."""

import re
from abc import ABC, abstractmethod
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self

from hookscope.core.errors import HookscopeError, listing
from hookscope.store.distributed import Processes, errors_shared
from hookscope.store.failed_checks import FailedChecks
from hookscope.store.files import (
    PARTIAL,
    DamagedFile,
    names_in,
    starts_with_mark,
    write_json,
)
from hookscope.store.locks import LOCK, OF_PARTS, OF_PROCESSES, FolderLocks
from hookscope.store.setups import Changes, Setup

START_ANEW = "Choose another folder, or start anew with --overwrite (overwrite=True)."


class RunFolder(ABC):
    """Holds a folder for one run: a setup file, which says all that changes the results, and pieces of finished work.

    with SomeKind(path, resume=True) as run:
        run.start(setup)                # refuses another run, takes the lock, writes the setup
        compute_missing(run, pieces)    # computes what is missing, shared out among the processes
    """

    WHAT: ClassVar[str]  # for messages
    SETUP: ClassVar[str]  # the file's name
    HAS_PARTS: ClassVar[bool] = True  # whether processes that never meet can share the run
    OWN: ClassVar[re.Pattern[str]]  # all else that is ever written. `--overwrite` removes these files and no others.

    def __init__(
        self, folder: str | Path, *, overwrite: bool = False, resume: bool = False, processes: Processes | None = None
    ) -> None:
        self.folder, self.processes = Path(folder).expanduser(), processes or Processes()
        self._overwrite, self._resume = overwrite, resume
        self.locks = FolderLocks(self.folder)
        self.failed_checks = FailedChecks(self.folder, discarded=overwrite)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.locks.release()

    @abstractmethod
    def _read(self) -> Any:
        """Read the stored setup, or raise DamagedFile."""

    @abstractmethod
    def _changes(self, stored: Any, wanted: Setup) -> Changes:
        """List how the stored setup differs from the wanted one. Early on, `wanted` has only some of its fields."""

    @abstractmethod
    def _has_remains(self) -> bool:
        """Tell whether a folder without a readable setup has held a run of this kind."""

    def _has_pieces_of_another(self, wanted: Any) -> bool:
        """Tell whether the pieces in a folder without a readable setup come from another run than the wanted one."""
        return False

    def _date_in(self, stored: Any) -> str | None:
        return None

    def _to_store(self, stored: Any, wanted: Any) -> Any:
        """The setup with which the run goes on. `stored` is None at its first start."""
        return wanted

    def check(self, wanted: Setup) -> Any:
        """Refuse, touching nothing, a folder that holds something else. Gives the setup to go on with, or None."""
        names = [name for name in names_in(self.folder) if not LOCK.fullmatch(name) and not PARTIAL.fullmatch(name)]
        if not names and self.folder.exists() and not self.folder.is_dir():
            raise HookscopeError(f"{self.folder} is a file, and a run is a folder. Choose another name.")
        if names in ([], [".DS_Store"]):
            return None
        stored = None
        with suppress(DamagedFile):
            stored = self._read() if self.SETUP in names else None
        if stored is None and not self._has_remains():
            raise HookscopeError(
                f"{self.folder} holds something other than {self.WHAT} ({listing(names, 3)}). Choose a new folder."
            )
        if self._overwrite:
            return None
        if not self._resume:
            raise self._occupied()
        if stored is not None:
            self.refuse(self._changes(stored, wanted))
        return stored

    def checked(self, wanted: Setup) -> Any:
        """Have the leading process run `check`, and give its result to all."""
        return self.processes.led(lambda: self.check(wanted))

    def refuse(self, changes: Changes) -> None:
        if changes:
            values = "; ".join(f"{name} {values}" for name, values in changes.items() if values)
            what = f"{', '.join(changes)} changed" + (f" ({values})" if values else "")
            raise HookscopeError(f"{self.folder} holds a different run: {what}. {START_ANEW}")

    def date(self, wanted: Setup) -> datetime:
        """The date that chat templates get, in all processes: that of the run to go on with, else now.

        Parts may start at once, before there is a run. They agree on the day's start.
        """
        stored = self.checked(wanted)
        if self._overwrite and self.processes.part:  # or a part on the next day would take the others' for an old run
            stored = self.processes.led(self._readable)
        date, now = stored and self._date_in(stored), datetime.now().replace(microsecond=0)
        now = datetime.combine(now, datetime.min.time()) if self.processes.part else now
        return self.processes.led(lambda: datetime.fromisoformat(date) if date else now)

    def start(self, wanted: Any) -> Any:
        """Take the folder, keeping the pieces of the same run if it has any. Gives the setup that now stands."""

        def begin() -> Any:
            self.check(wanted)
            with self.locks.setting_up() if self.processes.part else nullcontext():
                self.lock()
                return self._begin(wanted)

        setup = self.processes.led(begin)
        with errors_shared(self.processes.gathered):
            if not self.processes.leads:
                self._join(wanted)
        return setup

    def _join(self, wanted: Any) -> None:
        """Enter the run that the leading process has begun."""
        self.lock()
        self._overwrite = self.failed_checks.discarded = False
        if self.check(wanted) is None:
            raise HookscopeError(
                f"Process {self.processes.rank} does not see the run in {self.folder}. Use a folder that all share."
            )

    def remove_half_written(self) -> None:
        """Delete the .partial files that killed processes left, unless another part is still running."""
        if self.locks.are_free(OF_PARTS):
            for path in self._files(PARTIAL):
                path.unlink(missing_ok=True)

    @property
    def starts_anew(self) -> bool:
        """Whether `start` will drop the pieces that the folder has."""
        return self._overwrite or self.failed_checks.drop_the_pieces

    def lock(self) -> None:
        """Take the lock of this process, or of its part. The leader also checks that no other command is running."""
        processes = self.processes
        if processes.part and processes.leads:
            self.locks.take(f"part-{processes.part.number}", waits=processes.helps)
            self.locks.require_free(OF_PROCESSES)
        elif not processes.part:
            self.locks.take(str(processes.rank))
            if processes.leads:
                self.locks.require_free(LOCK)

    def _begin(self, wanted: Any) -> Any:
        """Drop what may not stay, and write the setup. The caller holds the lock."""
        if self._overwrite and self.processes.part:  # what another part has begun is no old run
            self._overwrite = not self._holds(wanted)
            if self._overwrite:
                self.locks.require_free(OF_PARTS)
        stored = self.check(wanted)  # again: another command may have been first
        if stored is None and not self._overwrite and self._has_pieces_of_another(wanted):
            raise HookscopeError(
                f"{self.folder} has lost its {self.SETUP}, and its other files do not show that this command made "
                f"them. {START_ANEW}"
            )
        self.failed_checks.discarded = self._overwrite
        anew, overruled = self.starts_anew, self.failed_checks.before_start()
        self.remove_half_written()
        for path in self.own_files() if anew else []:
            path.unlink(missing_ok=True)
        setup = self._to_store(None if anew else stored, wanted)
        if overruled:
            setup = setup | {"plan": setup.get("plan", {}) | {"failed_check": overruled["failure"]}}
        if setup != stored:
            write_json(self.folder / self.SETUP, setup)
        self.failed_checks.after_start()
        return setup

    def _readable(self) -> Any:
        with suppress(HookscopeError):
            return self._read()
        return None

    def _holds(self, wanted: Setup) -> bool:
        """Whether the folder has this very run, in the same pieces."""
        stored = self._readable()
        with suppress(HookscopeError):
            return bool(stored) and stored.get("grown") == wanted.get("grown") and not self._changes(stored, wanted)
        return False

    def own_files(self) -> list[Path]:
        """List the files that this run has written. A page counts only if it is hookscope's."""
        page = self.folder / "report.html"
        return [path for path in self._files(self.OWN) if path != page or starts_with_mark(page, b"<title>hookscope")]

    def _occupied(self) -> HookscopeError:
        return HookscopeError(f"{self.folder} already holds a run. {START_ANEW}")

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder) if pattern.fullmatch(name)]
