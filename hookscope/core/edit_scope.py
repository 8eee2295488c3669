"""Whose calls a `with` block, such as `steer` or `capture`, acts on.

It acts on the code inside it, and on the threads, pool jobs and asyncio tasks that this code starts. To see those
start, `Thread.start`, `ThreadPoolExecutor.submit` and the event loop's `create_task` are wrapped while a block is in
use. Where such work outlives an edit's block, the call that it has begun, or else its first, is still edited. A later
call from it is refused.
"""

import asyncio
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

from hookscope.core.errors import HookscopeError


@dataclass(eq=False)
class Scope:
    """One `with` block."""

    model: Hashable
    things: Sequence[Any]
    is_edit: bool  # a capture ends with its block, whatever work goes on
    hooks: ExitStack  # closed when the block and all its work have ended
    is_open: bool = True
    holders: set[object] = field(default_factory=set)
    order: int = field(default_factory=itertools.count().__next__)


class _ThreadState(threading.local):
    work: "_Work | None" = None
    call: set[Scope] | None = None  # those that act on the call under way


_entered: ContextVar[frozenset[Scope]] = ContextVar("entered", default=frozenset())
_thread = _ThreadState()
_tasks: weakref.WeakKeyDictionary[asyncio.Task, "_Work"] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_in_use: set[Scope] = set()
_wrappers: dict[tuple[type, str], tuple[Any, Any]] = {}  # each with the method that it stands in for


@contextmanager
def entered(model: Hashable, things: Sequence[Any], hooks: ExitStack, is_edit: bool) -> Iterator[None]:
    """`things` act on `model` within. The scope takes over `hooks`, and closes them once nothing needs them."""
    scope = Scope(model, things, is_edit, hooks.pop_all())
    try:
        _hold(scope, scope)
        _entered.set(_entered.get() | {scope})
        yield
    finally:
        scope.is_open, left_elsewhere = False, scope not in _entered.get()
        _entered.set(_entered.get() - {scope})
        _let_go(scope, scope)
    if left_elsewhere and is_edit:
        raise HookscopeError(
            "This block was entered in one thread or task and left in another, so the calls in between may have run "
            "without its edit. Put the `with` around the calls themselves."
        )


@contextmanager
def one_call() -> Iterator[None]:
    """All within counts as one call: an edit that acts on its start acts on it to its end."""
    outer = _thread.call
    try:
        _thread.call = {scope for scope in _inherited() if scope.is_open} if outer is None else outer
        yield
    finally:
        _thread.call = outer


def own(model: Hashable, is_edit: bool) -> list[Any]:
    """The edits, or the captures, that act on the calling code, in the order in which they were entered."""
    work, call, found = _current_work(), _thread.call, list[Any]()
    for scope in sorted(_inherited(), key=lambda scope: scope.order):
        if (scope.model, scope.is_edit) != (model, is_edit):
            continue
        acts = scope.is_open or (is_edit and scope in (call or ()))
        if is_edit and work and scope in work.scopes:
            if not acts and scope in work.called:
                raise HookscopeError(
                    "This thread or task was started inside an edit's block, which has ended, and has already called "
                    "the model. Wait for it inside the block, or start it before the block if it is not to be edited."
                )
            acts = True
            work.called.add(scope)
            if call is not None:
                call.add(scope)
        found += scope.things if acts else []
    return found


def everyones(model: Hashable, is_edit: bool) -> list[Any]:
    """The same of all blocks that are open, whoever entered them."""
    with _lock:
        scopes = [scope for scope in _in_use if scope.is_open and (scope.model, scope.is_edit) == (model, is_edit)]
    return [thing for scope in sorted(scopes, key=lambda scope: scope.order) for thing in scope.things]


class _Work:
    """A thread, pool job or task, with the scopes of the code that started it."""

    def __init__(self) -> None:
        parent = _current_work()
        self.scopes: set[Scope] = set()
        self.called: set[Scope] = set()  # those under which it has begun a call
        with _lock:
            for scope in _inherited():
                if scope.is_open or (scope.is_edit and parent and scope in parent.scopes and scope.holders):
                    _hold(scope, self)
                    self.scopes.add(scope)
                    if parent and not scope.is_open and scope not in (_thread.call or ()):
                        self.called |= parent.called & {scope}
                        parent.called.add(scope)  # its one call is handed on

    def run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        try:
            _thread.work = self
            return function(*args, **keywords)
        finally:
            _thread.work = None
            self.end()

    def end(self, *_: object) -> None:
        for scope in self.scopes:
            _let_go(scope, self)


def _current_work() -> _Work | None:
    with suppress(RuntimeError):  # no event loop runs
        if (task := asyncio.current_task()) in _tasks:
            return _tasks[task]  # type: ignore[index]
    return _thread.work


def _inherited() -> frozenset[Scope]:
    work = _current_work()
    return _entered.get() | (work.scopes if work else set())


def _start(thread: threading.Thread, start: Callable[..., None]) -> None:
    """A pool's worker and tqdm's monitor serve everybody, and only happen to start here."""
    target = getattr(thread, "_target", None)
    home = getattr(target, "__module__", None) or type(thread).__module__
    if home.startswith(("concurrent.futures", "tqdm")) or not (work := _Work()).scopes:
        return Context().run(start, thread) if _entered.get() else start(thread)
    run = thread.run

    def run_as_work() -> None:
        del thread.run
        with _as_call_of(target):
            run()

    try:
        thread.run = lambda: work.run(run_as_work)  # type: ignore[method-assign]
        start(thread)
    except RuntimeError:  # it did not start
        vars(thread).pop("run", None)
        work.end()
        raise


def _submit(
    pool: ThreadPoolExecutor, submit: Callable[..., Future], job: Any, /, *args: Any, **keywords: Any
) -> Future:
    if not (work := _Work()).scopes:
        return submit(pool, job, *args, **keywords)

    def run_as_work() -> Any:
        with _as_call_of(job):
            return job(*args, **keywords)

    try:
        future = submit(pool, work.run, run_as_work)
    except RuntimeError:  # the pool is shut down
        work.end()
        raise
    future.add_done_callback(work.end)  # for a job that is cancelled
    return future


def _create_task(loop: Any, create_task: Callable[..., asyncio.Task], /, *args: Any, **keywords: Any) -> asyncio.Task:
    task = create_task(loop, *args, **keywords)
    if (work := _Work()).scopes:
        _tasks[task] = work
        task.add_done_callback(work.end)
    return task


def _as_call_of(function: Any) -> Any:
    """A `model.generate` that was looked up before the block has no wrapper, which would make its passes one call."""
    return one_call() if getattr(getattr(function, "func", function), "__name__", None) == "generate" else nullcontext()


def _hold(scope: Scope, holder: object) -> None:
    with _lock:
        scope.holders.add(holder)
        _in_use.add(scope)
        loops = [asyncio.BaseEventLoop, *([sys.modules["uvloop"].Loop] if "uvloop" in sys.modules else [])]
        starters = {(threading.Thread, "start"): _start, (ThreadPoolExecutor, "submit"): _submit}
        for (owner, name), wrapper in (starters | {(loop, "create_task"): _create_task for loop in loops}).items():
            if (owner, name) not in _wrappers:
                method = getattr(owner, name)
                _wrappers[owner, name] = partialmethod(wrapper, method), method  # type: ignore[arg-type]
                setattr(owner, name, _wrappers[owner, name][0])


def _let_go(scope: Scope, holder: object) -> None:
    with _lock:
        if holder not in scope.holders:
            return
        scope.holders.remove(holder)
        if scope.holders:
            return
        _in_use.remove(scope)
        for (owner, name), (wrapper, method) in [] if _in_use else list(_wrappers.items()):
            if vars(owner)[name] is wrapper:  # else another library has wrapped it since, and it stays
                setattr(owner, name, method)
                del _wrappers[owner, name]
    scope.hooks.close()
