"""How any run is identified, locked, shared out among processes and resumed."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout

from hookscope.core.errors import Disproved, HookscopeError, listing
from hookscope.core.hashing import UNHASHABLE
from hookscope.core.progress import Advance, bar
from hookscope.store.distributed import Processes
from hookscope.store.files import PARTIAL, DamagedFile, names_in, read_json, starts_with_mark, write_json

START_ANEW = "Choose another folder, or start anew with --overwrite (overwrite=True)."
LOCK = re.compile(r"\.lock-\d+")
# Each says how the block-wise plan has failed: the first until its results are dropped, the second from then on.
IN_DOUBT, DISPROVED = "in-doubt.json", "disproved.json"

Setup = Mapping[str, Any]  # as JSON holds it
Changes = dict[str, str]  # each setting that differs, with its old and new value if those say anything


@dataclass
class Piece:
    """Work that is stored at once."""

    size: int  # in the unit of the progress bar
    is_done: Callable[[], bool]
    compute: Callable[[Advance], None]  # and store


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
        self._held, self._locked = ExitStack(), False
        self._disproof: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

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

    def refuse(self, changes: Changes) -> None:
        if changes:
            values = "; ".join(f"{name} {values}" for name, values in changes.items() if values)
            what = f"{', '.join(changes)} changed" + (f" ({values})" if values else "")
            raise HookscopeError(f"{self.folder} holds a different run: {what}. {START_ANEW}")

    def date(self, wanted: Setup) -> datetime:
        """The date that chat templates get, in all processes: that of the run to go on with, else now."""
        stored = self.check(wanted) if self.processes.leads else None
        date = stored and self._date_in(stored)
        return self.processes.agreed(datetime.fromisoformat(date) if date else datetime.now().replace(microsecond=0))

    def start(self, wanted: Any) -> Any:
        """Take the folder, keeping the pieces of the same run if it has any. Gives the setup that now stands."""
        if self.processes.leads:
            self.check(wanted)
            self.lock()
            setup = self._begin(wanted)
        self.processes.wait()
        if not self.processes.leads:
            self.lock()
            self._overwrite = False
            if (setup := self.check(wanted)) is None:
                raise HookscopeError(
                    f"Process {self.processes.rank} does not see the run in {self.folder}. Use a folder that all share."
                )
        return setup

    def work(self, pieces: Iterable[Piece], size: int, progress: bool, title: str, unit: str) -> int:
        """Compute the unfinished pieces that fall to this process, and wait for the others. Counts all pieces.

        `size` is that of all. If any process meets `Disproved`, all raise it, and the next `start` drops the pieces.
        """
        processes, count, disproof = self.processes, 0, None
        with bar(progress and processes.leads, title, size, unit) as advance:

            def advance_all(amount: float) -> None:
                advance(amount * processes.size)

            try:
                for count, piece in enumerate(pieces, 1):
                    if processes.takes(count - 1):
                        if piece.is_done():
                            advance_all(piece.size)
                        else:
                            piece.compute(advance_all)
            except Disproved as failure:
                write_json(self.folder / IN_DOUBT, disproof := str(failure))
        if disproof := processes.first(disproof):
            self._disproof = disproof
            raise Disproved(disproof)
        return count

    @property
    def disproof(self) -> str | None:
        """How the block-wise plan has failed in this run, if it has. The run then keeps to the padded one."""
        names = [] if self._overwrite else [name for name in (IN_DOUBT, DISPROVED) if name in names_in(self.folder)]
        return self._disproof or next((read_json(self.folder / name, str) for name in names), None)

    def lock(self) -> None:
        """Each process holds its own lock. The first also makes sure that none of an earlier command lives on."""
        if self._locked:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            others = self._files(LOCK) if self.processes.leads else []
            own = self.folder / f".lock-{self.processes.rank}"
            for path in dict.fromkeys([own, *others]):
                if path.is_symlink() or (path.exists() and not path.is_file()):
                    raise HookscopeError(f"{path} is a link or a folder, not a lock file. Remove it.")
                lock = FileLock(path, blocking=False)
                lock.acquire()
                if path == own:
                    self._held.callback(lock.release)
                    self._locked = True
                else:
                    lock.release()
        except Timeout as taken:
            raise HookscopeError(
                f"Another command is writing to {self.folder}. Wait for it, or stop it. If none is running, this "
                f"file system has kept a dead one's lock: remove {taken.lock_file}."
            ) from None
        except OSError as error:
            raise HookscopeError(f"Cannot write to {self.folder}: {error.strerror}. Choose another folder.") from error

    def _begin(self, wanted: Any) -> Any:
        """With the lock held."""
        stored = self.check(wanted)  # again: another command may have been first
        if stored is None and not self._overwrite and self._has_pieces_of_another(wanted):
            raise HookscopeError(
                f"{self.folder} has lost its {self.SETUP}, and its other files do not show that this command made "
                f"them. {START_ANEW}"
            )
        in_doubt = (self.folder / IN_DOUBT).exists()
        for path in self._files(PARTIAL) + (self.own_files() if self._overwrite or in_doubt else []):
            path.unlink()
        setup = self._to_store(None if in_doubt else stored, wanted)
        if setup != stored:
            write_json(self.folder / self.SETUP, setup)
        if in_doubt:
            (self.folder / IN_DOUBT).replace(self.folder / DISPROVED)
        if self._overwrite and not self._disproof:
            (self.folder / DISPROVED).unlink(missing_ok=True)
        return setup

    def own_files(self) -> list[Path]:
        """A page counts only if it is hookscope's."""
        page = self.folder / "report.html"
        return [path for path in self._files(self.OWN) if path != page or starts_with_mark(page, b"<title>hookscope")]

    def _occupied(self) -> HookscopeError:
        return HookscopeError(f"{self.folder} already holds a run. {START_ANEW}")

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder) if pattern.fullmatch(name)]


def require_trusted(folder: Path) -> None:
    if IN_DOUBT in names_in(folder):
        raise HookscopeError(
            f"The block-wise plan proved wrong while {folder} was written, so its numbers are in doubt. Run its "
            "command again, which computes them anew."
        )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changes(stored: Setup, wanted: Setup, may_be_unknown: Collection[str] = ()) -> Changes:
    """The settings in `wanted` that `stored` has otherwise. Those in `may_be_unknown` may be missing."""
    found: Changes = {}
    for path, then, now in _settings(stored, json.loads(json.dumps(wanted, default=str)), ""):
        if then != now and not (then is None and path in may_be_unknown):
            name = re.sub(r"^options |[ _](sha256|xxh3)$", "", path)
            if str(now).startswith(UNHASHABLE):
                found[name] = "hold something that cannot be compared, such as an open file or a lock"
                continue
            found[name] = "" if path.endswith(("sha256", "xxh3")) else f"was {then!r:.200}, now {now!r:.200}"
    return found


def _settings(stored: Any, wanted: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Dicts are groups of settings, but for those whose keys the user chooses."""
    if isinstance(stored, dict) and isinstance(wanted, dict) and not path.endswith(("sites", "template_args")):
        for name, value in wanted.items():
            yield from _settings(stored.get(name), value, f"{path} {name}".strip())
    else:
        yield path, stored, wanted
