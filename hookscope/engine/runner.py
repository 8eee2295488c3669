"""Choose a plan by proving it on the loaded model, then run rows through it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.engine.attention import Rule, Unsupported
from hookscope.engine.blockwise import Blockwise, Sizes
from hookscope.engine.job import Job, input_device
from hookscope.engine.options import Options
from hookscope.engine.padded import run_padded
from hookscope.engine.prompts import Row, context_length, vocabulary_size
from hookscope.errors import HookscopeError, first_line
from hookscope.hooks.blocks import Stack
from hookscope.hooks.passes import has_recurrence, rope_threshold
from hookscope.hooks.recorder import Buffers, Recorder
from hookscope.hooks.stream import Stream, replaced
from hookscope.hooks.tokens import slot_offsets
from hookscope.layers import Key

# In float32 the probe bounds the worst vector's error. In half precision batching alone moves single vectors
# by some percent, so there it bounds the mean.
_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01}
_EXACT = 1e-4


@dataclass
class Proof:
    """What the probe found out about a model."""

    name: str
    reason: str
    batches: bool  # whether padded batches equal single rows
    widths: dict[Key, int]
    dtype: torch.dtype
    returns: list[Any]
    final_norm: nn.Module | None


_proofs: weakref.WeakKeyDictionary[nn.Module, dict[Any, Proof]] = weakref.WeakKeyDictionary()


class Runner:
    def __init__(self, stream: Stream, recorder: Recorder, options: Options) -> None:
        self._stream, self._recorder, self._stack = stream, recorder, recorder.stack
        self._sizes = _sizes(self._stack, options.chunk_tokens)
        self._threshold = rope_threshold(self._stack.config)
        self.proof = self._proven(options.plan)
        if options.plan == "block-wise" != self.proof.name:
            raise HookscopeError(f"This model cannot take the block-wise plan: {self.proof.reason}. Use plan auto.")
        recorder.final_norm = self.proof.final_norm

    @classmethod
    @contextmanager
    def on(cls, stack: Stack, options: Options) -> Iterator["Runner"]:
        """Take the model for this thread, and give it back as it came."""
        recorder = Recorder(stack, options.sites, options.layers)
        with ExitStack() as undo:
            stream = undo.enter_context(Stream.of(stack))
            undo.enter_context(stream.driven(recorder))
            undo.enter_context(recorder.attached())
            for module in stack.model.modules():
                if module.training:
                    undo.enter_context(replaced(module, "training", False))
            undo.enter_context(torch.no_grad())
            yield cls(stream, recorder, options)

    def run(self, job: Callable[[], Job]) -> Job:
        """Run a job. Where device memory runs out, halve the chunk and run a fresh one."""
        while True:
            try:
                self._run(attempt := job())
                return attempt
            except torch.OutOfMemoryError as error:
                if self._sizes.chunk <= 16:
                    raise HookscopeError(
                        "The device ran out of memory even with small chunks. Use --stream-weights, "
                        "fewer --shard-rows or shorter prompts."
                    ) from error
            self._sizes.chunk //= 2

    def _run(self, job: Job) -> None:
        """Past the threshold, rotary tables depend on the call's length and persist. Such rows run alone."""
        long = [n for n, row in enumerate(job.rows) if self._threshold and len(row.ids) > self._threshold]
        for n in long:
            self._reset_rope()
            run_padded(self._stream, self._recorder, job.only([n]), 1)
        self._reset_rope()
        job = job.only([n for n in range(len(job.rows)) if n not in long])
        if job.rows and self.proof.name == "block-wise":
            try:
                Blockwise(self._stream, self._recorder, job, self.proof.returns, self._sizes).run()
            except Unsupported as reason:
                raise HookscopeError(f"On this input {reason}. Use --plan padded (plan='padded').") from None
        elif job.rows:
            run_padded(self._stream, self._recorder, job, self._sizes.chunk if self.proof.batches else 1)

    def _reset_rope(self) -> None:
        if self._threshold:
            row = Row(0, np.zeros(1, np.int32), (0, 1), 0)
            run_padded(self._stream, self._recorder, Job([row], np.zeros(1, np.int64), False, Buffers(1)), 1)

    def _proven(self, plan: str) -> Proof:
        stack = self._stack
        if any(map(_has_foreign_hook, stack.model.modules())):
            return self._probe("somebody else's hooks would see chunks of a tree")
        key = (
            plan == "padded",
            tuple(self._recorder.keys),
            tuple((id(module), type(module)) for module in stack.model.modules()),
            tuple(stack.names),
            frozenset((weight.dtype, weight.device) for weight in stack.model.parameters()),
            getattr(stack.config, "_attn_implementation", None),
            torch.is_autocast_enabled(input_device(stack).type),
        )
        known = _proofs.setdefault(stack.model, {})
        if key not in known:
            known[key] = self._probe("it was asked for" if plan == "padded" else self._obstacle())
        return known[key]

    def _obstacle(self) -> str | None:
        """What rules out the block-wise plan, though a short probe might not show it."""
        if self._stack.config is None:
            return "this is not a transformers model"
        if has_recurrence(self._stack):
            return "its blocks mix tokens through a state or a convolution"
        if getattr(self._stack.config, "attn_temperature_tuning", False):
            return "its attention depends on a token's place in the call"
        if any(self._recorder.layer_of(name) is None for name in self._recorder.modules.values()):
            return "a site lies outside the blocks"
        return None

    def _probe(self, obstacle: str | None) -> Proof:
        """Run a small branching input one row at a time, then by each plan until one agrees."""
        rows, returns = _probe_rows(self._stack, self._threshold), {}
        offsets = slot_offsets([row.wanted for row in rows], False)

        def result(run: Callable[[Job], None]) -> dict[Key, Tensor]:
            run(Job(rows, offsets[:-1], False, buffers := Buffers(int(offsets[-1]))))
            return buffers.drain()

        def note_return(block: nn.Module, _args: tuple, output: Any) -> None:
            if isinstance(output, tuple | list):
                returns[block] = getattr(output, "_make", type(output))([None] * len(output))

        padded = partial(run_padded, self._stream, self._recorder)
        with ExitStack() as hooks:
            for block in self._stack.blocks:
                hooks.enter_context(block.register_forward_hook(note_return, prepend=True))
            try:
                self._reset_rope()
                alone = result(partial(padded, budget=1))
            except (TypeError, ValueError, AttributeError) as error:
                raise HookscopeError(
                    f"{type(self._stack.model).__name__} does not run on token ids alone ({first_line(error)}). "
                    "Call it yourself, under hookscope.capture."
                ) from error
        widths = {key: alone[key].shape[1] for key in self._recorder.keys}
        dtype = reduce(torch.promote_types, (values.dtype for values in alone.values()))
        samples = [returns.get(block) for block in self._stack.blocks]
        proof = Proof("padded", "", True, widths, dtype, samples, self._recorder.final_norm)

        def mismatch(run: Callable[[Job], None]) -> str | None:
            try:
                return self._mismatch(result(run), alone)
            except Unsupported as reason:
                return str(reason)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own code, given what it does not expect
                if repr(Rule.__name__) in str(error):
                    return "its attention reads the mask itself, without transformers' attention interface"
                return f"the probe failed ({first_line(error)})"

        small = Sizes(12, 12, 8)  # so that branches fall inside tiles, and on their edges
        reason = obstacle or mismatch(lambda job: Blockwise(self._stream, self._recorder, job, samples, small).run())
        if reason is None:
            return replace(proof, name="block-wise", reason="it matched the plain forward on a probe")
        if mismatch(partial(padded, budget=1000)):
            return replace(proof, reason=f"{reason}; one row at a time, since batching changes it", batches=False)
        return replace(proof, reason=reason)

    def _mismatch(self, found: dict[Key, Tensor], alone: dict[Key, Tensor]) -> str | None:
        device = input_device(self._stack).type
        dtypes = {weight.dtype for weight in self._stack.blocks[0].parameters()}
        dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        dtypes |= {torch.float16} if device == "cuda" and torch.get_float32_matmul_precision() != "highest" else set()
        loose = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes | {torch.float32})
        for key, expected in alone.items():
            errors = (found[key].double() - expected.double()).norm(dim=1) / expected.double().norm(dim=1)
            errors = errors.nan_to_num(torch.inf).where(expected.isfinite().all(1) & (found[key] != expected).any(1), 0)
            error = float(errors.mean() if loose else errors.max())
            if error > (loose or _EXACT):
                return f"the probe differed from the plain forward by {error:.1e} at {key[0]}.{key[1]}"
        return None


def _sizes(stack: Stack, chunk: int | None) -> Sizes:
    if any(weight.device.type not in ("cpu", "meta") for weight in stack.model.parameters()):
        return Sizes(chunk or 8192, chunk or 4096, 1024)
    # Wider weights do not stay in a CPU's cache, and need more tokens at once to be worth reading.
    narrow = int(np.clip(getattr(stack.config, "hidden_size", 0) // 256 * 64, 128, 512))
    return Sizes(chunk or 1024, chunk or narrow, 128)


def _probe_rows(stack: Stack, threshold: int | None) -> list[Row]:
    """Rows that branch off one another, lie inside one another, or share nothing."""
    vocabulary = vocabulary_size(stack.model) or 2
    ids = np.random.default_rng(0).integers(vocabulary // 8, max(vocabulary // 2, 2), 32).astype(np.int32)
    longest = min(filter(None, (context_length(stack.config), threshold, 99)))
    prompts = [ids[:14], np.concatenate([ids[:7], ids[14:22]]), ids[:10], ids[22:28]]
    prompts = [prompt[:longest] for prompt in prompts]
    return [Row(n, ids, (max(0, len(ids) - 3), len(ids)), len(ids) - 1) for n, ids in enumerate(prompts)]


def _has_foreign_hook(module: nn.Module) -> bool:
    """Ours do not count, nor the idle ones that transformers leaves behind."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        while inner := getattr(hook, "__wrapped__", None) or getattr(hook, "func", None):
            hook = inner
        if (getattr(hook, "__module__", None) or "").split(".")[0] not in ("hookscope", "transformers"):
            return True
    return False
