"""The lock by which threads take turns on a model."""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from hookscope.core.errors import HookscopeError
from hookscope.model.blocks import Stack

PATIENCE = 10.0  # seconds for which the holder may wait for another thread, before that counts as a deadlock
_locks: weakref.WeakKeyDictionary[nn.Module, "ModelLock"] = weakref.WeakKeyDictionary()


class ModelLock:
    """One for each model, for as long as it lives. Whoever runs it through hookscope, or hooks it, holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder = 0  # the thread that took it last
        self._waiting: set[int] = set()

    @staticmethod
    def of(stack: Stack) -> "ModelLock":
        """Wrappers of a model share its blocks."""
        return _locks.setdefault(stack.blocks[0], ModelLock())

    @contextmanager
    def held(self, may_refuse: bool = True) -> Iterator[None]:
        """A clean-up is never refused: it waits for as long as it takes."""
        try:
            self._waiting.add(threading.get_ident())
            if may_refuse:
                self._wait_until_free()
            with self._lock:
                self._holder = threading.get_ident()
                self._waiting.discard(self._holder)
                yield
        finally:
            self._waiting.discard(threading.get_ident())

    def wait_for_earlier_passes(self, stack: Stack) -> None:
        """A pass that began before the model was wrapped holds no lock, and shows only in its thread's stack."""
        modules = {id(module) for module in stack.ancestors}
        while any(
            frame.f_code.co_name in ("_call_impl", "forward") and id(frame.f_locals.get("self")) in modules
            for thread, innermost in sys._current_frames().items()
            if thread != threading.get_ident() and thread not in self._waiting
            for frame, _ in traceback.walk_stack(innermost)
        ):
            time.sleep(0.001)

    def _wait_until_free(self) -> None:
        """Raises if the holder stands in one `wait` or `join` all the while: it may well be waiting for this thread."""
        blocked_in = None
        while not self._lock.acquire(timeout=PATIENCE / 2):
            frame = sys._current_frames().get(self._holder)
            if frame is not None and frame is blocked_in:
                raise HookscopeError(
                    "Another thread holds this model in the middle of a call, and is itself waiting for a thread, so "
                    "this call might never start. Do not wait for other calls on the model inside an edit's function, "
                    "a streamer or a logits processor."
                )
            blocked_in = frame if frame and frame.f_globals["__name__"] == "threading" else None
        self._lock.release()
