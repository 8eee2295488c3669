"""Threads take turns on a model."""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hookscope.model.blocks import Stack

_turns: weakref.WeakKeyDictionary[nn.Module, "Turns"] = weakref.WeakKeyDictionary()


class Turns:
    """One for each model, for as long as it lives. Whoever runs it through hookscope, or hooks it, takes a turn."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()

    @staticmethod
    def at(stack: Stack) -> "Turns":
        """Wrappers of a model share its blocks."""
        return _turns.setdefault(stack.blocks[0], Turns())

    @contextmanager
    def turn(self) -> Iterator[None]:
        try:
            self._waiting.add(threading.get_ident())
            with self._lock:
                self._waiting.discard(threading.get_ident())
                yield
        finally:
            self._waiting.discard(threading.get_ident())

    def wait_for_earlier_passes(self, stack: Stack) -> None:
        """A pass that began before the model was wrapped has taken no turn, and shows only in its thread's stack."""
        modules = {id(module) for module in stack.ancestors}
        while any(
            frame.f_code.co_name in ("_call_impl", "forward") and id(frame.f_locals.get("self")) in modules
            for thread, innermost in sys._current_frames().items()
            if thread != threading.get_ident() and thread not in self._waiting
            for frame, _ in traceback.walk_stack(innermost)
        ):
            time.sleep(0.001)
