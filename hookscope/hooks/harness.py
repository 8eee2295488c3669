"""The one set of hooks on a model, shared by every capture, intervention and engine at work on it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from hookscope.core import edit_scope
from hookscope.core.overrides import replaced, swept
from hookscope.hooks.changes import ModelChanges
from hookscope.hooks.following import Follower
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.taps import Taps
from hookscope.model.blocks import Stack
from hookscope.model.compat import accelerate_api, torch_api
from hookscope.model.room import advice_where_full
from hookscope.model.split import fsdp_taken_over, team_of

_users_lock = threading.Lock()
_open: dict[tuple[int, ...], "Harness"] = {}  # an entry changes only under its model's lock


class Harness:
    """Steps come from the follower, for the caller's own passes, or from whoever is `driving`."""

    taps: Taps

    def __init__(self, stack: Stack) -> None:
        self._changes, self._users = ModelChanges(), set[object]()
        self.lock = ModelLock.of(stack)
        self.follower = Follower(stack, self.lock, self._changes)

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
        with ModelLock.of(stack).held():
            first = stack.key not in _open
            harness = _open[stack.key] = cls(stack) if first else _open[stack.key]
            harness._users.add(user)
            if harness.follower.wrap(stack.ancestors):
                harness.lock.wait_for_earlier_passes(stack)
            if first:
                harness.taps = Taps(stack, harness._changes)
                harness.follower.follow(harness.taps)
            return harness

    @staticmethod
    def _leave(stack: Stack, user: object) -> None:
        harness = _open.get(stack.key)
        if harness is not None and not harness._drops(user):
            with harness.lock.held(may_refuse=False):
                if not harness._drops(user):
                    harness._changes.close()
                    del _open[stack.key]
                    harness._users.clear()

    def _drops(self, user: object) -> bool:
        """Any user but the last leaves without the model's lock, which it may just have been refused."""
        with _users_lock:
            if self._users != {user}:
                self._users.discard(user)
            return user not in self._users

    @contextmanager
    def driving(self, stack: Stack) -> Iterator[None]:
        """Take the model for this thread, without dropout or gradients, and give it back as it came."""
        with self.lock.held(), swept(), self.follower.paused(), torch.no_grad(), ExitStack() as undo:
            for module in stack.model.modules():
                if module.training:
                    undo.enter_context(replaced(module, "training", False))
            undo.enter_context(fsdp_taken_over(stack))
            undo.enter_context(torch_api.without_cudnn_attention())
            undo.enter_context(accelerate_api.allocator_cache_kept())
            undo.enter_context(advice_where_full(stack))
            yield


def active_interventions(stack: Stack) -> list[Intervention]:
    """Those of the blocks, such as `steer`, that act on the calling code. Ask once for each call."""
    own, team = edit_scope.own(stack.key, is_edit=True), team_of(stack)
    team.require_same(lambda: tuple(one.digest for one in own), "edits")
    return [one.for_one_call(team) for one in own]
