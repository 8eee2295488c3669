"""The one set of hooks on a model, shared by every capture, intervention and engine at work on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from hookscope.core.overrides import Ledger, replaced, swept
from hookscope.hooks.following import Follower
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.taps import Taps
from hookscope.hooks.turns import Turns
from hookscope.model.blocks import Stack

_open: dict[tuple[int, ...], "Harness"] = {}  # an entry changes only during a turn on its model


class Harness:
    """Steps come from the follower, for the caller's own passes, or from whoever is `driving`."""

    taps: Taps

    def __init__(self, stack: Stack) -> None:
        self._changes, self._users = Ledger(), set[object]()
        self.turns = Turns.at(stack)
        self.follower = Follower(stack, self.turns, self._changes)

    @classmethod
    @contextmanager
    def on(cls, stack: Stack) -> Iterator["Harness"]:
        """The hooks go when the last user leaves."""
        user = object()
        try:
            try:
                yield cls._join(stack, user)
            finally:
                cls._leave(stack, user)
        finally:  # again, in case that was interrupted
            cls._leave(stack, user)

    @classmethod
    def _join(cls, stack: Stack, user: object) -> "Harness":
        """Hooks come last: a pass that is under way must not meet some of them."""
        with Turns.at(stack).turn():
            first = _key(stack) not in _open
            harness = _open[_key(stack)] = cls(stack) if first else _open[_key(stack)]
            harness._users.add(user)
            if harness.follower.wrap(stack.ancestors):
                harness.turns.wait_for_earlier_passes(stack)
            if first:
                harness.taps = Taps(stack, harness._changes)
                harness.follower.follow(harness.taps)
            return harness

    @staticmethod
    def _leave(stack: Stack, user: object) -> None:
        harness = _open.get(_key(stack))
        if harness is not None and user in harness._users:
            with harness.turns.turn():
                if harness._users == {user}:
                    harness._changes.close()
                    del _open[_key(stack)]
                harness._users.remove(user)

    @contextmanager
    def driving(self, stack: Stack) -> Iterator[None]:
        """Take the model for this thread, without dropout or gradients, and give it back as it came."""
        with self.turns.turn(), swept(), self.follower.paused(), torch.no_grad(), ExitStack() as undo:
            for module in stack.model.modules():
                if module.training:
                    undo.enter_context(replaced(module, "training", False))
            yield


def active_interventions(stack: Stack) -> list[Intervention]:
    """Those of the blocks, such as `steer`, that the calling code is in."""
    harness = _open.get(_key(stack))
    return harness.follower.interventions.own if harness else []


def _key(stack: Stack) -> tuple[int, ...]:
    return tuple(map(id, stack.blocks))
