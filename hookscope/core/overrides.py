"""Change an object for a while, and undo that even if the clean-up itself is interrupted."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

Undo = Callable[[], object]  # does no harm if it is called twice


class Ledger:
    """What is still to be undone. An entry goes only once it has run to its end."""

    def __init__(self) -> None:
        self._pending: dict[Undo, None] = {}

    def add(self, undo: Undo) -> None:
        self._pending[undo] = None

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.add(_restorer(owner, name))
        vars(owner)[name] = value

    def settle(self, undo: Undo) -> None:
        if undo in self._pending:
            undo()
            self._pending.pop(undo, None)

    def close(self) -> None:
        """Latest first. An interrupt waits until the rest is done."""
        interrupt = None
        for undo in [*reversed(self._pending)] * 2:
            try:
                self.settle(undo)
            except KeyboardInterrupt as caught:
                interrupt = caught
        if interrupt:
            raise interrupt


_ledger: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def swept() -> Iterator[None]:
    """At its end, undo all within it whose own clean-up was cut short."""
    ledger, outer = Ledger(), _ledger.get()
    try:
        try:
            _ledger.set(ledger)
            yield
        finally:
            ledger.close()
    finally:
        ledger.close()
        _ledger.set(outer)


@contextmanager
def undone_by(undo: Undo) -> Iterator[None]:
    ledger = _ledger.get() or Ledger()
    ledger.add(undo)
    try:
        yield
    finally:
        ledger.settle(undo)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on an instance, then restore what the instance itself had (accelerate sets `forward`)."""
    with undone_by(_restorer(owner, name)):
        vars(owner)[name] = value
        yield


def for_all_threads(change: Callable[[], AbstractContextManager]) -> Callable[[], AbstractContextManager[None]]:
    """Share a change to the whole process among threads: the first to come makes it, and the last to go undoes it."""
    lock, users, made = threading.Lock(), set[object](), ExitStack()

    def leave(user: object) -> None:
        with lock:
            users.discard(user)
            if not users:
                made.close()

    @contextmanager
    def changed() -> Iterator[None]:
        with undone_by(partial(leave, user := object())):
            with lock:
                if not users:
                    made.enter_context(change())
                users.add(user)
            yield

    return changed


def hooked(handle: Any) -> AbstractContextManager[None]:
    """For what one of torch's `register_..._hook` gave."""
    return undone_by(handle.remove)


def _restorer(owner: Any, name: str) -> Undo:
    if name not in vars(owner):
        return lambda: vars(owner).pop(name, None)
    before = {name: vars(owner)[name]}
    return lambda: vars(owner).update(before)
