"""How any run is identified, locked, shared out among processes and resumed."""

import itertools
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, TypeVar

from hookscope.core.errors import Disproved, HookscopeError, listing
from hookscope.core.grouping import in_groups
from hookscope.core.options import UNCHECKED
from hookscope.core.progress import Advance, bar
from hookscope.store.distributed import Processes, Share, each_of
from hookscope.store.files import (
    PARTIAL,
    DamagedFile,
    names_in,
    read_json,
    starts_with_mark,
    write_json,
    writes_discarded,
)
from hookscope.store.locks import LOCK, OF_PARTS, OF_PROCESSES, FolderLocks
from hookscope.store.setups import Changes, Setup

START_ANEW = "Choose another folder, or start anew with --overwrite (overwrite=True)."
# Each says how the block-wise plan has failed a check. With the first the run stops, until its user chooses a plan. It
# then becomes the second where the run starts anew on the padded plan, and the third where it goes on as it is.
IN_DOUBT, DISPROVED, OVERRULED = "in-doubt.json", "disproved.json", "overruled.json"
_PIECES_AT_ONCE = 200  # each may have a file open
_GRACE = 10.0  # seconds for which a part waits for another to show up, before it does that one's work

T = TypeVar("T")


class Doubt(TypedDict):
    """How the block-wise plan failed a check of real work, and which plan that command had asked for."""

    failure: str
    plan: str


@dataclass
class Piece:
    """Work that is stored at once."""

    size: int  # in the unit of the progress bar
    is_done: Callable[[], bool]
    job: Any  # what `RunFolder.work` hands to its `compute`


def one_by_one(jobs: list[Callable[[Advance], None]], advance: Advance) -> None:
    for job in jobs:
        job(advance)


class RunFolder(ABC):
    """Holds a folder for one run: a setup file, which says all that changes the results, and pieces of finished work.

    with SomeKind(path, resume=True) as run:
        run.start(setup)    # refuses another run, takes the lock, writes the setup
        run.work(pieces)    # computes what is missing, shared out among the processes
    """

    WHAT: ClassVar[str]  # for messages
    SETUP: ClassVar[str]  # the file's name
    OWN: ClassVar[re.Pattern[str]]  # all else that is ever written. `--overwrite` removes these files and no others.

    def __init__(
        self, folder: str | Path, *, overwrite: bool = False, resume: bool = False, processes: Processes | None = None
    ) -> None:
        self.folder, self.processes = Path(folder).expanduser(), processes or Processes()
        self._overwrite, self._resume = overwrite, resume
        self._locks = FolderLocks(self.folder)
        self._goes_on_as_it_is, self._asked = False, "auto"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.release()

    @abstractmethod
    def _read(self) -> Any:
        """The stored setup. Raises DamagedFile."""

    @abstractmethod
    def _changes(self, stored: Any, wanted: Setup) -> Changes:
        """`wanted` may be a part of a setup, early on."""

    @abstractmethod
    def _has_remains(self) -> bool:
        """For a folder without a readable setup: whether it held a run of this kind."""

    def _has_pieces_of_another(self, wanted: Any) -> bool:
        """For a folder without a readable setup."""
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
        """`check`, by the leader for all processes."""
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
            with self._locks.setting_up() if self.processes.part else nullcontext():
                self.lock()
                return self._begin(wanted)

        def join() -> None:
            self.lock()
            self._overwrite = False
            if self.check(wanted) is None:
                raise HookscopeError(
                    f"Process {self.processes.rank} does not see the run in {self.folder}. Use a folder that all share."
                )

        setup = self.processes.led(begin)
        self.processes.each(lambda: None if self.processes.leads else join())
        return setup

    def work(
        self,
        pieces: Callable[[], Iterable[Piece]],
        size: int,
        progress: bool,
        title: str,
        unit: str,
        compute: Callable[[list[Any], Advance], None] = one_by_one,
        at_once: int = 0,
    ) -> int | None:
        """Compute and store the unfinished pieces that fall to this process, and wait for the others.

        `size` is that of all pieces, and `compute` gets the jobs of up to `at_once` of it together. Gives the number
        of pieces, or None while other parts have some to do. If any process meets `Disproved`, the run is marked
        as in doubt, and all stop with an error.
        """
        processes, own = self.processes, self.processes.part or Share()
        with bar(progress and processes.leads, title, size, unit) as advance:
            speed = processes.copy.count * own.count
            count = self._work_on(own, pieces(), compute, at_once, lambda amount: advance(amount * speed))
        if processes.part is None:
            return count
        self._locks.release(f"part-{own.number}")
        deadline = time.monotonic() + _GRACE
        for step in range(1, own.count) if processes.helps else ():
            other = Share((own.number + step) % own.count, own.count)
            if processes.led(partial(self._has_taken_over, other, pieces(), deadline)):
                self._work_on(other, pieces(), compute, at_once, lambda _amount: None)
            self._locks.release(f"part-{other.number}")
        return count if processes.led(lambda: self._completes(pieces())) else None

    def _work_on(
        self,
        part: Share,
        pieces: Iterable[Piece],
        compute: Callable[[list[Any], Advance], None],
        at_once: int,
        advance: Advance,
    ) -> int:
        processes, count = self.processes, 0

        def unfinished() -> Iterator[Piece]:
            nonlocal count
            for count, piece in enumerate(pieces, 1):
                if not processes.takes(count - 1, part):
                    continue
                if processes.team.agreed(processes.leads_team and piece.is_done()):
                    advance(piece.size)
                else:
                    yield piece

        def compute_all() -> Doubt | None:
            with writes_discarded(not processes.leads_team):
                try:
                    for group in in_groups(unfinished(), lambda piece: piece.size, at_once, _PIECES_AT_ONCE):
                        each_of(processes.team.gathered, partial(compute, [piece.job for piece in group], advance))
                        if processes.part and (news := processes.team.agreed(self._note(IN_DOUBT))):
                            return news  # which another part has found
                except Disproved as failure:
                    doubt = Doubt(failure=str(failure), plan=self._asked)
                    write_json(self.folder / IN_DOUBT, doubt)
                    return doubt
            return None

        if disproof := next(filter(None, processes.gathered(processes.each(compute_all))), None):
            raise _in_doubt(self.folder, disproof)
        return count

    def _has_taken_over(self, part: Share, pieces: Iterable[Piece], deadline: float) -> bool:
        """Wait for whoever works on that part. True if it still has pieces to do."""
        name, own = f"part-{part.number}", itertools.islice(pieces, part.number, None, part.count)
        if not any(not piece.is_done() for piece in own):
            return False
        while not self._locks.was_taken(name) and time.monotonic() < deadline:
            time.sleep(0.05)
        with self._locks.setting_up():  # so that it is through with its start
            pass
        self._locks.take(name, waits=True)
        return True

    def _completes(self, pieces: Iterable[Piece]) -> bool:
        """Whether all parts are done. This one then holds the folder, to finish the run."""
        if not all(piece.is_done() for piece in pieces) or IN_DOUBT in names_in(self.folder):
            return False
        self._locks.take("setup", waits=True)
        self._remove_half_written()
        return True

    def _remove_half_written(self) -> None:
        """Those of the dead: another part may be writing."""
        if self._locks.are_free(OF_PARTS):
            for path in self._files(PARTIAL):
                path.unlink(missing_ok=True)

    def plan_to_take(self, asked: str) -> str:
        """The plan for this run's engine, from the one that the user asked for. Call it before `start`.

        After a failed check of real work, the user has to name a plan. The run then keeps to the padded one, or goes on
        block-wise without such checks for as long as that is asked for.
        """
        self._asked = asked
        if asked != "padded" and (doubt := self._note(IN_DOUBT)) and asked in ("auto", doubt["plan"]):
            raise _in_doubt(self.folder, doubt)
        other = {"block-wise": DISPROVED, "padded": OVERRULED}.get(asked)
        if other and self._note(other) and not self._note(IN_DOUBT):
            raise HookscopeError(
                f"After a failed check, the run in {self.folder} went on with another plan than {asked}. Leave the "
                "plan out, or start anew with --overwrite (overwrite=True)."
            )
        self._goes_on_as_it_is = asked == "block-wise" and bool(self._note(IN_DOUBT) or self._note(OVERRULED))
        if self._goes_on_as_it_is:
            return UNCHECKED
        return "padded" if asked == "auto" and self._note(DISPROVED) else asked

    @property
    def has_failed_a_check(self) -> bool:
        return any(map(self._note, (IN_DOUBT, DISPROVED, OVERRULED)))

    @property
    def starts_anew(self) -> bool:
        """Whether `start` will drop the pieces that the folder has."""
        return self._overwrite or (not self._goes_on_as_it_is and (self.folder / IN_DOUBT).exists())

    def _note(self, name: str) -> Doubt | None:
        """What one of the files about a failed check says, if the run that goes on has it."""
        with suppress(DamagedFile):  # another part has just renamed it
            if not self._overwrite and name in names_in(self.folder):
                return read_json(self.folder / name, Doubt)
        return None

    def lock(self) -> None:
        """Each process holds its own lock, or each part. The first makes sure that no other command lives on."""
        processes = self.processes
        if processes.part and processes.leads:
            self._locks.take(f"part-{processes.part.number}", waits=processes.helps)
            self._locks.require_free(OF_PROCESSES)
        elif not processes.part:
            self._locks.take(str(processes.rank))
            if processes.leads:
                self._locks.require_free(LOCK)

    def _begin(self, wanted: Any) -> Any:
        """With the lock held."""
        if self._overwrite and self.processes.part:  # what another part has begun is no old run
            self._overwrite = not self._holds(wanted)
            if self._overwrite:
                self._locks.require_free(OF_PARTS)
        stored = self.check(wanted)  # again: another command may have been first
        if stored is None and not self._overwrite and self._has_pieces_of_another(wanted):
            raise HookscopeError(
                f"{self.folder} has lost its {self.SETUP}, and its other files do not show that this command made "
                f"them. {START_ANEW}"
            )
        if self._goes_on_as_it_is and self._note(IN_DOUBT):
            (self.folder / IN_DOUBT).replace(self.folder / OVERRULED)
        anew = self.starts_anew
        self._remove_half_written()
        for path in [*self.own_files(), self.folder / OVERRULED] if anew else []:
            path.unlink(missing_ok=True)
        setup = self._to_store(None if anew else stored, wanted)
        if overruled := self._note(OVERRULED):
            setup = setup | {"plan": setup.get("plan", {}) | {"failed_check": overruled["failure"]}}
        if setup != stored:
            write_json(self.folder / self.SETUP, setup)
        if self._overwrite:
            for name in IN_DOUBT, DISPROVED:
                (self.folder / name).unlink(missing_ok=True)
        elif anew:
            (self.folder / IN_DOUBT).replace(self.folder / DISPROVED)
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
        """A page counts only if it is hookscope's."""
        page = self.folder / "report.html"
        return [path for path in self._files(self.OWN) if path != page or starts_with_mark(page, b"<title>hookscope")]

    def _occupied(self) -> HookscopeError:
        return HookscopeError(f"{self.folder} already holds a run. {START_ANEW}")

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder) if pattern.fullmatch(name)]


def whole(result: T | None) -> T:
    """For a caller who is no part, or one that helps. Only pieces that went meanwhile leave such a run unfinished."""
    if result is None:
        raise HookscopeError("Another process has dropped pieces of this run. Make the same call again.")
    return result


def require_trusted(folder: Path) -> None:
    if IN_DOUBT in names_in(folder):
        raise _in_doubt(folder, read_json(folder / IN_DOUBT, Doubt))


def _in_doubt(folder: Path, doubt: Doubt) -> HookscopeError:
    # A command that is merely repeated, as by a scheduler, must not make the user's decision.
    how = "with --plan block-wise" if doubt["plan"] == "auto" else f"after renaming {IN_DOUBT} to {OVERRULED},"
    return HookscopeError(
        f"The run in {folder} has stopped, and its numbers are in doubt: on the block-wise plan {doubt['failure']}. "
        "Nothing was deleted. Repeat its command with --plan padded (plan='padded') to compute it anew. Or, if "
        f"rounding explains that, {how} to go on as it is, which the run records. `hookscope check` helps to tell."
    )
