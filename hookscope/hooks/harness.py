"""The one set of hooks on a model, shared by every capture, intervention and engine at work on it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from hookscope.core.overrides import replaced
from hookscope.hooks.following import Follower
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.taps import Taps
from hookscope.model.blocks import Stack

_open: dict[tuple[int, ...], "Harness"] = {}
_registry_lock = threading.Lock()


class Harness:
    """Steps come from the follower, for the caller's own passes, or from whoever is `driving`."""

    def __init__(self, stack: Stack) -> None:
        self._stack, self._undo, self._users = stack, ExitStack(), 0
        self.interventions: list[Intervention] = []  # in the order entered
        self.taps = Taps(stack, self._undo)
        self.follower = Follower(stack, self.taps, self.interventions, self._undo)

    @classmethod
    @contextmanager
    def on(cls, stack: Stack) -> Iterator["Harness"]:
        """The hooks go when the last user leaves."""
        key = _key(stack)
        with _registry_lock:
            if key not in _open:
                _open[key] = cls(stack)
            harness = _open[key]
            harness._users += 1
        try:
            harness.follower.wrap(stack.ancestors)
            yield harness
        finally:
            with _registry_lock:
                harness._users -= 1
                if not harness._users:
                    del _open[key]
                    harness._undo.close()

    @contextmanager
    def driving(self, stack: Stack) -> Iterator[None]:
        """Take the model for this thread, without dropout or gradients, and give it back as it came."""
        with self.follower.paused(), torch.no_grad(), ExitStack() as undo:
            for module in stack.model.modules():
                if module.training:
                    undo.enter_context(replaced(module, "training", False))
            yield


def active_interventions(stack: Stack) -> list[Intervention]:
    """Those of the `steer`, `patch` and `knock_out` blocks that the caller is in."""
    harness = _open.get(_key(stack))
    return list(harness.interventions) if harness else []


def _key(stack: Stack) -> tuple[int, ...]:
    return tuple(map(id, stack.blocks))
