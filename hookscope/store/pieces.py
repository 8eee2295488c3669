"""Compute the pieces that a run still lacks, shared out among its processes and its parts."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from hookscope.core.errors import Disproved, HookscopeError
from hookscope.core.grouping import in_groups
from hookscope.core.progress import Advance, bar
from hookscope.store.distributed import Share, errors_shared
from hookscope.store.failed_checks import IN_DOUBT
from hookscope.store.files import names_in, writes_discarded
from hookscope.store.folder import RunFolder

T = TypeVar("T")
Compute = Callable[[list[Any], Advance], None]  # computes and stores the pieces whose jobs it gets
_PIECES_AT_ONCE = 200  # each may have a file open
_GRACE = 10.0  # seconds for which a part waits for another to show up, before it does that one's work


@dataclass
class Piece:
    """Work that is stored at once."""

    size: int  # in the unit of the progress bar
    is_done: Callable[[], bool]
    job: Any  # what `Compute` gets for it


def one_by_one(jobs: list[Callable[[Advance], None]], advance: Advance) -> None:
    for job in jobs:
        job(advance)


def compute_missing(
    run: RunFolder,
    pieces: Callable[[], Iterable[Piece]],
    size: int,
    progress: bool,
    title: str,
    unit: str,
    compute: Compute = one_by_one,
    at_once: int = 0,
) -> int | None:
    """Compute and store the unfinished pieces that fall to this process, and wait for the other processes.

    `size` is that of all pieces, and `compute` gets the jobs of up to `at_once` of it together. Gives the number of
    pieces, or None while other parts have some to do.
    """
    processes, own_part = run.processes, run.processes.part or Share()
    with bar(progress and processes.leads, title, size, unit) as advance:
        speed = processes.copy.count * own_part.count
        count = _compute_part(run, own_part, pieces(), compute, at_once, lambda amount: advance(amount * speed))
    if processes.part is None:
        return count
    run.locks.release(f"part-{own_part.number}")
    deadline = time.monotonic() + _GRACE
    for step in range(1, own_part.count) if processes.helps else ():
        other_part = Share((own_part.number + step) % own_part.count, own_part.count)
        if processes.led(partial(_take_over, run, other_part, pieces(), deadline)):
            _compute_part(run, other_part, pieces(), compute, at_once, lambda _amount: None)
        run.locks.release(f"part-{other_part.number}")
    return count if processes.led(lambda: _lock_if_complete(run, pieces())) else None


def whole(result: T | None) -> T:
    """Refuse the None of an unfinished run, for a caller that leaves no work to other parts."""
    if result is None:
        raise HookscopeError("Another process has dropped pieces of this run. Make the same call again.")
    return result


def _compute_part(
    run: RunFolder, part: Share, pieces: Iterable[Piece], compute: Compute, at_once: int, advance: Advance
) -> int:
    """Compute this process's share of one part, and count all pieces. A failed check in any process stops all."""
    processes, team, count, doubt = run.processes, run.processes.team, 0, None

    def unfinished() -> Iterator[Piece]:
        nonlocal count
        for count, piece in enumerate(pieces, 1):
            if not processes.takes(count - 1, part):
                continue
            if team.agreed(processes.leads_team and piece.is_done()):
                advance(piece.size)
            else:
                yield piece

    with errors_shared(processes.gathered), writes_discarded(not processes.leads_team):
        try:
            for group in in_groups(unfinished(), lambda piece: piece.size, at_once, _PIECES_AT_ONCE):
                with errors_shared(team.gathered):
                    compute([piece.job for piece in group], advance)
                if processes.part and (doubt := team.agreed(run.failed_checks.note(IN_DOUBT))):
                    break  # since another part has failed a check
        except Disproved as failure:
            doubt = run.failed_checks.record(str(failure))
    if doubt := next(filter(None, processes.gathered(doubt)), None):
        raise run.failed_checks.error(doubt)
    return count


def _take_over(run: RunFolder, part: Share, pieces: Iterable[Piece], deadline: float) -> bool:
    """Wait for whoever works on another part, and take its lock. Gives False at once if that part is done."""
    lock = f"part-{part.number}"
    if all(piece.is_done() for piece in itertools.islice(pieces, part.number, None, part.count)):
        return False
    while not run.locks.was_taken(lock) and time.monotonic() < deadline:
        time.sleep(0.05)
    with run.locks.setting_up():  # so that the other part is through with its start
        pass
    run.locks.take(lock, waits=True)
    return True


def _lock_if_complete(run: RunFolder, pieces: Iterable[Piece]) -> bool:
    """Tell whether all parts are done. If so, this one takes the folder, to finish the run."""
    if not all(piece.is_done() for piece in pieces) or IN_DOUBT in names_in(run.folder):
        return False
    run.locks.take("setup", waits=True)
    run.remove_half_written()
    return True
