"""Whose calls a `with` block, such as `steer` or `capture`, acts on.

A block is noted in the current `contextvars` context, and acts on all code that runs in that context or a copy of it.
So a job that brings its own context, as those of anyio and `asyncio.to_thread` do, gets that context's blocks alone,
whichever thread runs it. Threads and the jobs of the standard library's two pools bring none. While a block is in use,
the methods that start them are wrapped, and give them the blocks of the code that starts them.

Where a thread, job or task outlives an edit's block, the call that it has begun, or else its first, is still edited. A
later call from it is refused.
"""

import asyncio
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from multiprocessing.pool import ThreadPool
from types import MethodType
from typing import Any

from hookscope.core.errors import HookscopeError

_THREAD_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


@dataclass(eq=False, repr=False)
class ModelEdit(ContextDecorator):
    """What `steer` and the other edits return. It may be entered any number of times, also by threads at once."""

    model: Hashable
    model_name: str  # the name or folder that the model was loaded from, if any
    interventions: Sequence[Any]
    hooked: Callable[[], AbstractContextManager]  # within it, the model has the hooks that the interventions need
    _entries: list[tuple["Scope", ExitStack]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Edit: {'; '.join(one.description for one in self.interventions)}>"

    def __enter__(self) -> None:
        with ExitStack() as leaving:
            scope = leaving.enter_context(entered(self.model, self.interventions, self))
            self._entries.append((scope, leaving.pop_all()))

    def __exit__(self, *error: Any) -> None:
        with _lock:
            entered_here = [entry for entry in self._entries if entry[0] in _scopes.get()]
            self._entries.remove(entry := (entered_here or self._entries)[-1])
        entry[1].__exit__(*error)


@dataclass(eq=False)
class Scope:
    """One `with` block."""

    model: Hashable
    things: Sequence[Any]
    edit: ModelEdit | None  # None for a capture, which ends with its block, whatever work goes on
    hooks: ExitStack  # closed when the block and all its work have ended
    is_open: bool = True
    holders: set[object] = field(default_factory=set)
    order: int = field(default_factory=itertools.count().__next__)

    def is_on(self, model: Hashable, is_edit: bool) -> bool:
        return (self.model, self.edit is not None) == (model, is_edit)


class _ThreadState(threading.local):
    work: "_Work | None" = None  # as `_work`, but still known where the job goes on in a context of its own
    call: set[Scope] | None = None  # the scopes that act on the call under way


_scopes: ContextVar[frozenset[Scope]] = ContextVar("scopes", default=frozenset())
_work: ContextVar["_Work | None"] = ContextVar("work", default=None)
_thread = _ThreadState()
_lock = threading.RLock()
_in_use: set[Scope] = set()
_wrappers: dict[tuple[type, str], tuple[Any, Any]] = {}  # each with what its class had before, if it had its own


@contextmanager
def entered(model: Hashable, things: Sequence[Any], edit: ModelEdit | None = None) -> Iterator[Scope]:
    """Make `things` act on `model` within. An edit's hooks stay until the block and all its work have ended."""
    with ExitStack() as hooks:
        hooks.enter_context(edit.hooked() if edit else nullcontext())
        scope = Scope(model, things, edit, hooks.pop_all())
    try:
        _hold(scope, scope)
        _scopes.set(_scopes.get() | {scope})
        yield scope
    finally:
        scope.is_open, left_elsewhere = False, scope not in _scopes.get()
        _scopes.set(_scopes.get() - {scope})
        _let_go(scope, scope)
    if left_elsewhere and edit:
        raise HookscopeError(
            "This block was entered in one thread or task and left in another, so the calls in between may have run "
            "without its edit. Put the `with` around the calls themselves."
        )


@contextmanager
def one_call() -> Iterator[None]:
    """All within counts as one call: an edit that acts on its start acts on it to its end."""
    outer = _thread.call
    try:
        _thread.call = {scope for scope in _scopes.get() if scope.is_open} if outer is None else outer
        yield
    finally:
        _thread.call = outer


def own(model: Hashable, is_edit: bool) -> list[Any]:
    """The edits, or the captures, that act on the calling code, in the order in which they were entered."""
    scopes = sorted((scope for scope in _scopes.get() if scope.is_on(model, is_edit)), key=lambda scope: scope.order)
    return [thing for scope in scopes if (_edits_call(scope) if is_edit else scope.is_open) for thing in scope.things]


def everyones(model: Hashable, is_edit: bool) -> list[Any]:
    """The edits, or the captures, of all blocks that are open, whoever entered them."""
    with _lock:
        scopes = [scope for scope in _in_use if scope.is_open and scope.is_on(model, is_edit)]
    return [thing for scope in sorted(scopes, key=lambda scope: scope.order) for thing in scope.things]


def edited_names() -> list[str]:
    """The names or folders of the models that are edited for the calling code."""
    return [scope.edit.model_name for scope in _scopes.get() if scope.edit and (scope.is_open or _holding(scope))]


def _edits_call(scope: Scope) -> bool:
    """Whether the edit acts on the call under way. Work that has outlived the block may make only one."""
    works, acts = _holding(scope), scope.is_open or scope in (_thread.call or ())
    if works and not acts and all(scope in work.called for work in works):
        raise HookscopeError(
            "This thread or task was started inside an edit's block, which has ended, and has already called "
            "the model. Wait for it inside the block, or start it before the block if it is not to be edited."
        )
    for work in works:
        work.called.add(scope)
    if works and _thread.call is not None:
        _thread.call.add(scope)
    return acts or bool(works)


def _holding(scope: Scope) -> list["_Work"]:
    """The threads, jobs or tasks that the calling code belongs to, and that keep this scope in use."""
    return [work for work in (_work.get(), _thread.work) if work and work in scope.holders]


def _handed_on(scopes: frozenset[Scope]) -> dict[Scope, bool]:
    """The scopes that new work gets from the calling code, each with whether its one late call is used up."""
    handed_on = {}
    for scope in scopes:
        if scope.is_open:
            handed_on[scope] = False
        elif scope.edit and (works := _holding(scope)):
            within_call = scope in (_thread.call or ())
            handed_on[scope] = not within_call and all(scope in work.called for work in works)
            for work in works:
                work.called.add(scope)
    return handed_on


class _Work:
    """A thread, pool job or task. Until it ends, it keeps the hooks of its scopes on their models."""

    def __init__(self, handed_on: Mapping[Scope, bool]) -> None:
        self.scopes = frozenset(handed_on)
        self.called = {scope for scope, used_up in handed_on.items() if used_up}  # it has begun a call under these
        for scope in self.scopes:
            _hold(scope, self)

    @classmethod
    def started_under(cls, scopes: frozenset[Scope]) -> "_Work":
        with _lock:
            return cls(_handed_on(scopes))

    @contextmanager
    def running(self, function: Any) -> Iterator[None]:
        """Give the thread this work's scopes for as long as `function` runs in it.

        A `model.generate` that was looked up before the block has no wrapper, which would make its passes one call.
        """
        generates = getattr(getattr(function, "func", function), "__name__", None) == "generate"
        try:
            _thread.work = self
            with _holds(_scopes, self.scopes), _holds(_work, self), one_call() if generates else nullcontext():
                yield
        finally:
            _thread.work = None
            self.end()

    def end(self, *_: object) -> None:
        for scope in self.scopes:
            _let_go(scope, self)


@contextmanager
def _holds(variable: ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _without_scopes(owner: Any, method: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a method that starts a pool's workers. They serve everybody, and only happen to start here."""
    with _holds(_scopes, frozenset()):
        return method(owner, *args, **keywords)


def _start(thread: threading.Thread, start: Callable[..., None]) -> None:
    """tqdm's monitor is left out: it calls no model and never ends, so it would keep the hooks on for ever."""
    if type(thread).__module__.startswith("tqdm") or not (work := _Work.started_under(_scopes.get())).scopes:
        return start(thread)
    run, target = thread.run, getattr(thread, "_target", None)

    def run_as_work(_: threading.Thread) -> None:
        vars(thread).pop("run", None)
        with work.running(target):
            run()

    try:
        thread.run = MethodType(run_as_work, thread)  # type: ignore[method-assign]  # Sentry's wrapper takes a method
        start(thread)
    except RuntimeError:  # it did not start
        vars(thread).pop("run", None)
        work.end()
        raise


def _submit(
    pool: ThreadPoolExecutor, submit: Callable[..., Future], job: Any, /, *args: Any, **keywords: Any
) -> Future:
    if not (work := _Work.started_under(_scopes.get())).scopes:
        return submit(pool, job, *args, **keywords)

    def run_as_work() -> Any:
        with work.running(job):
            return job(*args, **keywords)

    try:
        future = _without_scopes(pool, submit, run_as_work)
    except RuntimeError:  # the pool is shut down
        work.end()
        raise
    future.add_done_callback(work.end)  # for a job that is cancelled
    return future


def _give_jobs(pool: ThreadPool, method: Callable[..., Any], /, func: Any, *args: Any, **keywords: Any) -> Any:
    """This pool does not tell when it drops a job. So none holds the hooks while it waits: a late one renews them."""
    handed_on = _handed_on(_scopes.get())

    def run_as_work(*job_args: Any, **job_keywords: Any) -> Any:
        with _Work(handed_on).running(func), ExitStack() as hooks:
            for edit in (scope.edit for scope in handed_on if scope.edit and not scope.is_open):
                hooks.enter_context(edit.hooked())
            return func(*job_args, **job_keywords)

    return method(pool, run_as_work if handed_on else func, *args, **keywords)


def _create_task(loop: Any, create_task: Callable[..., asyncio.Task], /, *args: Any, **keywords: Any) -> asyncio.Task:
    """A task runs in a copy of the current context, or in the one that it is given.

    A loop that is not running yet is about to be run by the calling code, as by `asyncio.Runner`, so its task is that
    code's own work, whatever its context.
    """
    given, scopes = keywords.get("context"), _scopes.get()
    if given is not None:
        scopes = given.get(_scopes, frozenset()) | (frozenset() if loop.is_running() else scopes)
    if not (work := _Work.started_under(scopes)).scopes:
        return create_task(loop, *args, **keywords)
    try:
        if given is not None:
            loop.call_soon(lambda: (_scopes.set(work.scopes), _work.set(work)), context=given)
        with _holds(_work, work):
            task = create_task(loop, *args, **keywords)
    except (RuntimeError, TypeError):  # the loop is closed, or this is no coroutine
        work.end()
        raise
    task.add_done_callback(work.end)
    return task


def _starters() -> dict[tuple[type, str], Callable[..., Any]]:
    """The methods that start work, each with its wrapper."""
    loops = [asyncio.BaseEventLoop, *([sys.modules["uvloop"].Loop] if "uvloop" in sys.modules else [])]
    return {
        (threading.Thread, "start"): _start,
        (ThreadPoolExecutor, "submit"): _submit,
        (ThreadPool, "__init__"): _without_scopes,
        **{(ThreadPool, name): _give_jobs for name in _THREAD_POOL_METHODS},
        **{(loop, "create_task"): _create_task for loop in loops},
    }


def _around(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda owner, /, *args, **keywords: wrapper(owner, method, *args, **keywords))


def _hold(scope: Scope, holder: object) -> None:
    with _lock:
        scope.holders.add(holder)
        _in_use.add(scope)
        for (owner, name), wrapper in _starters().items():
            if (owner, name) not in _wrappers or vars(owner).get(name) is not _wrappers[owner, name][0]:
                _wrappers[owner, name] = _around(getattr(owner, name), wrapper), vars(owner).get(name)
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
            if vars(owner).get(name) is wrapper:  # else another library has wrapped it since, and it stays
                setattr(owner, name, method) if method else delattr(owner, name)
            del _wrappers[owner, name]
        hooks = scope.hooks.pop_all()
    hooks.close()
