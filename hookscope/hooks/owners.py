"""What a `with` block enters belongs to the code inside it: its thread, or its asyncio task and that one's own."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from hookscope.core.errors import HookscopeWarning

T = TypeVar("T")
PASS_IT_ON = "To pass it on to a thread, give that contextvars.copy_context().run as its target."
_own: ContextVar[frozenset[object]] = ContextVar("entered", default=frozenset())


@dataclass(eq=False)
class Entry(Generic[T]):
    thing: T
    mark: object = field(default_factory=object)
    earlier_threads: list[threading.Thread] = field(default_factory=threading.enumerate)

    @property
    def is_own(self) -> bool:
        return self.mark in _own.get()

    @property
    def may_have_started_this_thread(self) -> bool:
        return threading.current_thread() not in self.earlier_threads


class Entered(Generic[T]):
    """All that is entered on one model, by anybody, in the order entered."""

    def __init__(self) -> None:
        self._entries: dict[Entry[T], None] = {}

    @property
    def entries(self) -> list[Entry[T]]:
        return list(self._entries)

    @property
    def own(self) -> list[T]:
        return [entry.thing for entry in self.entries if entry.is_own]

    @contextmanager
    def holding(self, thing: T) -> Iterator[None]:
        entry = Entry(thing)
        try:
            self._entries[entry] = None
            _own.set(_own.get() | {entry.mark})
            yield
        finally:
            self._entries.pop(entry, None)
            left_elsewhere = not entry.is_own
            _own.set(_own.get() - {entry.mark})
        if left_elsewhere:
            warnings.warn(
                "This block was entered in one thread or task and left in another. It acted only where it was "
                "entered. Put the `with` around the calls themselves.",
                HookscopeWarning,
                stacklevel=2,
            )
