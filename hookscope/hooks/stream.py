"""The one set of hooks on a model's blocks, shared by every capture, edit and extraction under way."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hookscope.errors import HookscopeError
from hookscope.hooks.blocks import Stack, stream_in, stream_out, with_stream_in, with_stream_out
from hookscope.hooks.edits import Edit
from hookscope.hooks.passes import Generation, Pass, read_pass
from hookscope.hooks.recorder import Recorder
from hookscope.hooks.tokens import Pick

Touches = list[tuple[Edit, Pick]]


class Listener(Protocol):
    recorder: Recorder

    def pass_began(self, found: Pass) -> None: ...
    def pass_ended(self, found: Pass) -> None: ...
    def generation_ended(self, generation: Generation, output: Any) -> None: ...


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on an instance, then restore what the instance itself had (accelerate sets `forward`)."""
    had, before = name in vars(owner), vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if had:
            vars(owner)[name] = before
        else:
            vars(owner).pop(name, None)


class Stream:
    """At each layer: apply the edits in the order they were entered, then let the recorders read.

    It follows the caller's passes by wrapping `forward` and `generate` on the modules around the blocks. Hooks
    would not do there: PEFT and some heads call an inner `forward` directly. While the engine drives the model,
    the engine says which tokens are where.
    """

    _open: dict[tuple[int, ...], "Stream"] = {}
    _registry_lock = threading.Lock()

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.edits: list[Edit] = []
        self.listeners: list[Listener] = []
        self.touches: Touches = []
        self._recorders: list[Recorder] = []
        self._lock = threading.RLock()  # one pass at a time
        self._users = 0
        self._undo = ExitStack()
        self._wrapped: set[nn.Module] = set()
        self._driven = False
        self._frames: list[dict[str, Any]] = []
        self._pass: Pass | None = None
        self._pass_frame: dict[str, Any] | None = None
        self._generation: Generation | None = None
        self._caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @classmethod
    @contextmanager
    def of(cls, stack: Stack) -> Iterator["Stream"]:
        key = tuple(map(id, stack.blocks))
        with cls._registry_lock:
            stream = cls._open.setdefault(key, cls(stack))
            stream._users += 1
        try:
            with stream._lock:
                stream._attach(stack)
            yield stream
        finally:
            with cls._registry_lock:
                stream._users -= 1
                if not stream._users:
                    del cls._open[key]
                    stream._undo.close()

    @contextmanager
    def driven(self, recorder: Recorder) -> Iterator[None]:
        """Stop following passes: the engine sets `touches` and the recorder's `take` itself."""
        with (
            self._lock,
            replaced(self, "_driven", True),
            replaced(self, "touches", []),
            replaced(self, "_recorders", [recorder]),
        ):
            yield

    def _attach(self, stack: Stack) -> None:
        if not self._wrapped:
            self._undo.enter_context(stack.blocks[0].register_forward_pre_hook(self._on_input, with_kwargs=True))
            for layer, block in enumerate(stack.blocks, 1):
                self._undo.enter_context(block.register_forward_hook(functools.partial(self._on_output, layer)))
        for module in stack.ancestors:
            if module not in self._wrapped:
                self._wrapped.add(module)
                for name, around in (("forward", self._forward), ("generate", self._generate)):
                    if callable(getattr(module, name, None)):
                        self._undo.enter_context(replaced(module, name, self._wrap(module, name, around)))

    def _wrap(self, module: nn.Module, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
        method = getattr(module, name)
        parameters = inspect.signature(method).parameters
        positional = [n for n, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        # Around the decoder of an encoder-decoder model, `attention_mask` is the encoder's.
        two_masks = "decoder_attention_mask" in parameters and "decoder" in self.stack.names[0]

        @torch.compiler.disable
        def call(args: tuple, kwargs: dict[str, Any]) -> Any:
            with self._lock:
                if self._driven or not self._users:
                    return method(*args, **kwargs)
                arguments = {**dict(zip(positional or ["inputs"], args)), **kwargs}
                if two_masks:
                    arguments = {"attention_mask": arguments.get("decoder_attention_mask")}
                return around(module, arguments, lambda: method(*args, **kwargs))

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(args, kwargs)

        return wrapper

    def _generate(self, module: nn.Module, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if self._generation is not None:  # a wrapper's generate calls the model's
            return run()
        generation = Generation(arguments, getattr(module, "generation_config", None))
        with replaced(self, "_generation", generation):
            output = run()
        for listener in self.listeners:
            listener.generation_ended(generation, output)
        return output

    def _forward(self, _module: nn.Module, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        self._frames.append(arguments)
        try:
            output = run()
            if len(self._frames) == 1:
                if self._pass is None and (self.listeners or self.edits):
                    raise HookscopeError(
                        "The model ran, but the hook on its first block never fired. If it was compiled "
                        "earlier, call torch.compiler.reset() first; else check blocks=."
                    )
                self._end_pass()
            return output
        finally:
            self._frames.pop()
            if not self._frames:
                self._reset()

    def _begin_pass(self, state: Tensor, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._pass_frame is self._frames[-1]:
            raise HookscopeError("The first block runs more than once in a pass, so its layers are ambiguous.")
        self._end_pass()
        if any(getattr(module, "batch_first", True) is False for module in self.stack.blocks[0].modules()):
            raise HookscopeError("These blocks take [tokens, batch, hidden]. Build them with batch_first=True.")
        cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)
        past, continued = 0, False
        if cache is not None:
            continued = id(cache) in self._caches
            self._caches[id(cache)] = cache
            with suppress(ValueError):  # a cache of recurrent state has no length
                past = int(cache.get_seq_length())
                continued = continued and past > 0
        found = read_pass([*self._frames, kwargs], (state.shape[0], state.shape[1]), past, continued, self._generation)
        self._pass, self._pass_frame = found, self._frames[-1]
        rows = [row // found.repeats for row in range(len(state))]
        for edit in self.edits:
            edit.check_rows(rows[-1] + 1)
            self.touches.append((edit, edit.locate(found.paths, found.anchors, rows)))
        for listener in self.listeners:
            self._recorders.append(listener.recorder)
            listener.pass_began(found)

    def _end_pass(self) -> None:
        if self._pass is not None:
            for listener in self.listeners:
                listener.pass_ended(self._pass)
        self._reset()

    def _reset(self) -> None:
        for recorder in self._recorders:
            recorder.take = None
        self._pass, self._pass_frame, self._recorders, self.touches = None, None, [], []

    def arrive(self, layer: int, state: Tensor) -> Tensor:
        """The stream has reached `layer`: edit it, record it and hand it on."""
        for edit, pick in self.touches:
            if edit.layer == layer:
                state = edit.apply(state, pick)
        for recorder in self._recorders:
            recorder.record(("resid", layer), state)
        return state

    @torch.compiler.disable
    def _on_input(self, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if not self._driven:
            if not self._frames:
                return self._outside_pass(0)
            self._begin_pass(stream_in(args, kwargs), args, kwargs)
        state = stream_in(args, kwargs)
        edited = self.arrive(0, state)
        return None if edited is state else with_stream_in(args, kwargs, edited)

    @torch.compiler.disable
    def _on_output(self, layer: int, _block: nn.Module, _args: tuple, output: Any) -> Any:
        if not self._driven and self._pass is None:
            return self._outside_pass(layer)
        state = stream_out(output)
        for recorder in self._recorders:
            recorder.block_done(layer, state)
        edited = self.arrive(layer, state)
        return None if edited is state else with_stream_out(output, edited)

    def _outside_pass(self, layer: int) -> Any:
        """Gradient checkpointing runs blocks again. That adds no row, but an edit would be missing."""
        if any(edit.layer == layer for edit in self.edits):
            raise HookscopeError(
                "An edited block ran outside the model's forward, so its tokens are unknown. "
                "Call the model itself, and turn gradient checkpointing off."
            )
