"""Follow the passes that a caller runs, and build a step for each."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from hookscope.core import edit_scope
from hookscope.core.errors import HookscopeError
from hookscope.core.overrides import replaced
from hookscope.hooks.changes import ModelChanges
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.passes import Generation, History, Pass, read_pass, token_inputs
from hookscope.hooks.step import Read, Step
from hookscope.hooks.taps import Taps
from hookscope.model.blocks import Stack, stream_in
from hookscope.model.compat import transformers_api

Frame = dict[str, Any]  # the named arguments of a call under way


class Listener(Protocol):
    def generation_began(self) -> None: ...
    def pass_began(self, found: Pass) -> Read | None: ...
    def pass_ended(self) -> None: ...
    def generation_ended(self, generation: Generation, output: Any) -> None: ...


@dataclass
class _OpenPass:
    frame: Frame  # of the call that ran the first block
    step: Step
    readers: list[Listener]
    undo: ExitStack


class Follower:
    """Wraps `forward` and `generate` on the modules around the blocks, to see their arguments.

    Hooks would not do there: PEFT and some heads call an inner `forward` directly.
    """

    def __init__(self, stack: Stack, lock: ModelLock, changes: ModelChanges) -> None:
        self._stack, self._lock, self._changes = stack, lock, changes
        self._key: Hashable = stack.key
        self._wrapped: set[nn.Module] = set()
        self._guarded: set[nn.Module] = set()
        self._paused = False
        self._frames: list[Frame] = []
        self._listeners: list[Listener] = []  # those of the call under way
        self._interventions: list[Intervention] = []
        self._gradients = False  # whether the caller has them on; checkpointing turns them off further in
        self._open: _OpenPass | None = None
        self._generation: Generation | None = None
        self._histories: dict[int, tuple[weakref.ref, History]] = {}  # by the id of a cache
        # For each capture: whether its first pass was its own code's.
        self._served_own: weakref.WeakKeyDictionary[Listener, bool] = weakref.WeakKeyDictionary()
        changes.add(lambda: setattr(self, "_paused", True))  # somebody may have kept a wrapper

    def follow(self, taps: Taps) -> None:
        self._taps = taps
        self._changes.before(self._stack.blocks[0], self._on_first_block, prepend=True)

    def paused(self) -> AbstractContextManager[None]:
        return replaced(self, "_paused", True)

    def wrap(self, modules: Iterable[nn.Module]) -> bool:
        """Whether any was new."""
        new = [module for module in modules if module not in self._wrapped]
        for module in new:
            self._wrapped.add(module)
            for name, around in (("forward", self._forward), ("generate", self._generate)):
                if callable(getattr(module, name, None)):
                    self._changes.wrap(module, name, self._wrapper(module, name, around))
        return bool(new)

    def refuse_stray_calls(self, block: nn.Module) -> None:
        """For an intervened block, which gradient checkpointing would run again unchanged, maybe in another thread."""

        def refuse(*_: object) -> None:
            if self._paused:
                return
            if self._frames:
                stray = self._interventions and self._gradients and transformers_api.is_checkpointed(block)
            else:
                stray = edit_scope.everyones(self._key, is_edit=True)
            if stray:
                raise HookscopeError(
                    "An edited block cannot run outside the model's forward, where its tokens are unknown. "
                    "Call the model itself, and turn gradient checkpointing off."
                )

        if block not in self._guarded:
            self._guarded.add(block)
            self._changes.before(block, refuse)

    def _listening(self) -> list[Listener]:
        """The calling code's own captures. Code without any may be the worker of a capture that runs nothing itself."""
        own = edit_scope.own(self._key, is_edit=False)
        chosen = own or [one for one in edit_scope.everyones(self._key, is_edit=False) if not self._served_own.get(one)]
        if any(self._served_own.setdefault(listener, bool(own)) != bool(own) for listener in chosen):
            raise HookscopeError(
                "This capture holds rows from another thread's calls, and would mix them with yours. Use "
                "hookscope.extract on a model that threads share."
            )
        return chosen

    def _wrapper(self, module: nn.Module, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
        method = getattr(module, name)
        parameters = inspect.signature(method).parameters
        positional = [n for n, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        # Around the decoder of an encoder-decoder model, `attention_mask` is the encoder's.
        two_masks = "decoder_attention_mask" in parameters and "decoder" in self._stack.names[0]
        # Blocks that share keys and values drop all other tokens when they are told which logits are wanted.
        # The module with the head makes that choice again, so those inside it need not know.
        headless = name == "forward" and _is_headless(module) and module is not self._stack.model

        @torch.compiler.disable
        def call(args: tuple, kwargs: dict[str, Any]) -> Any:
            if headless and isinstance(kwargs.get("logits_to_keep"), int):
                kwargs["logits_to_keep"] = 0
            with edit_scope.one_call(), self._lock.held():
                if self._paused:
                    return method(*args, **kwargs)
                arguments = {**dict(zip(positional or ["inputs"], args)), **kwargs}
                if two_masks:
                    arguments = {"attention_mask": arguments.get("decoder_attention_mask")}
                return around(module, arguments, lambda: method(*args, **kwargs))

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(args, kwargs)

        return wrapper

    def _generate(self, module: nn.Module, arguments: Frame, run: Callable[[], Any]) -> Any:
        if self._generation is not None:  # a wrapper's generate calls the model's
            return run()
        generation = Generation(arguments, getattr(module, "generation_config", None))
        self._listeners = self._listening()
        for listener in self._listeners:
            listener.generation_began()
        with replaced(self, "_generation", generation):
            output = run()
        for listener in self._listeners:
            listener.generation_ended(generation, output)
        return output

    def _forward(self, _module: nn.Module, arguments: Frame, run: Callable[[], Any]) -> Any:
        outermost = not self._frames
        if outermost:
            self._gradients = torch.is_grad_enabled()
            self._listeners = self._listeners if self._generation else self._listening()
            self._interventions = edit_scope.own(self._key, is_edit=True)
        self._frames.append(arguments)
        try:
            output = run()
            if outermost:
                if self._open is None and (self._listeners or self._interventions):
                    raise HookscopeError(
                        "The model ran, but the hook on its first block never fired. If it was compiled "
                        "earlier, call torch.compiler.reset() first; else check blocks=."
                    )
                self._end_pass()
            return output
        finally:
            self._frames.pop()
            if outermost:
                self._close_pass()

    def _on_first_block(self, block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._paused or not self._frames or not (self._listeners or self._interventions):
            return
        if self._open is not None and self._open.frame is self._frames[-1]:
            raise HookscopeError("The first block runs more than once in a pass, so its layers are ambiguous.")
        self._end_pass()
        if any(getattr(module, "batch_first", True) is False for module in block.modules()):
            raise HookscopeError("These blocks take [tokens, batch, hidden]. Build them with batch_first=True.")
        self._begin_pass(self._read_pass(args, kwargs))

    def _read_pass(self, args: tuple, kwargs: dict[str, Any]) -> Pass:
        batch, tokens, _ = stream_in(args, kwargs).shape
        cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)
        cached, history = 0, None
        if cache is not None:
            same_cache, history = self._histories.get(id(cache), (lambda: None, None))
            if same_cache() is not cache:
                history = None
            cached = history.real.shape[1] if history else 0
            with suppress(ValueError):  # a cache of recurrent state has no length
                cached = int(cache.get_seq_length())
        found = read_pass(
            [*self._frames, kwargs], (batch, tokens), cached, history if cached else None, self._generation
        )
        found.gradients = self._gradients
        if self._listeners and not cached:
            found.inputs = token_inputs(found, self._frames[0], stream_in(args, kwargs))
        if cache is not None:
            self._histories = {key: entry for key, entry in self._histories.items() if entry[0]() is not None}
            self._histories[id(cache)] = weakref.ref(cache), found.history
        return found

    def _begin_pass(self, found: Pass) -> None:
        placements = found.placements if self._interventions else []
        for intervention in self._interventions:
            intervention.check_count(placements[-1].row.number + 1)
            if not (found.step or found.continued):
                for placement in placements:
                    row = placement.row
                    intervention.check_row(row, row.prompt_length, f"Row {row.number}")
        reads = {listener: read for listener in self._listeners if (read := listener.pass_began(found))}
        history = found.history.real
        step = Step.over_batch(history, found.cached, placements, self._interventions, list(reads.values()))
        self._open = _OpenPass(self._frames[-1], step, list(reads), ExitStack())
        self._open.undo.enter_context(self._taps.during(step))

    def _end_pass(self) -> None:
        if self._open is not None:
            self._open.step.require_filled(whole_pass=True)
            for listener in self._open.readers:
                listener.pass_ended()
        self._close_pass()

    def _close_pass(self) -> None:
        if self._open is not None:
            self._open.undo.close()
            self._open = None


def _is_headless(module: Any) -> bool:
    return hasattr(module, "can_generate") and not module.can_generate()
