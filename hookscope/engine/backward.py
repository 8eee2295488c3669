"""The backward pass, a block at a time.

The way up keeps only each block's input. The way down runs one block on one chunk again, now under autograd, so no
larger graph than that ever exists. Gradients are asked for states alone, so no weight's `.grad` is touched.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.memory import release_freed
from hookscope.core.positions import Pick, Range
from hookscope.core.sites import FINAL, RESID
from hookscope.engine.bypass import Bypass
from hookscope.engine.differences import agrees_with_differences
from hookscope.engine.engine import Engine
from hookscope.engine.linear import fastest_linear
from hookscope.engine.metrics import Metric
from hookscope.engine.mixers.routing import attention_routed, handled_by, positions_as_cache
from hookscope.engine.proof import BLOCK_WISE, sample_rows
from hookscope.engine.spill import Spill
from hookscope.hooks.attention_call import AttentionCall
from hookscope.hooks.placed import PlacedEdit
from hookscope.hooks.step import Read, Step
from hookscope.model import quantisers
from hookscope.model.blocks import stream_out, with_stream_in
from hookscope.model.compat import accelerate_api, foreign_code
from hookscope.model.head import head_weights_held

# From a block's number, the number of its call, the chunk's first token and the call: [tokens, heads, width].
Attend = Callable[[int, int, int, AttentionCall], Tensor]
_LOGIT_ROWS = 32  # on a CPU


def passes_gradients(engine: Engine) -> bool:
    """Whether autograd is right on this model. A kernel without a backward pass makes it wrong in silence."""
    model, ids = engine.model, sample_rows(engine.model)[0].ids

    def find_out() -> bool:
        return quantisers.passes_gradients(model.stack, ids[None]) and agrees_with_differences(model, ids)

    with differentiating(engine):
        return engine.remembered("passes gradients", find_out)


def obstacle(engine: Engine) -> str | None:
    """Why a model's blocks cannot be differentiated one at a time."""
    proof = engine.proof(engine.last_layer)
    if not passes_gradients(engine):
        return "some of its layers pass no gradient, or a wrong one"
    if proof.plan != BLOCK_WISE:
        return proof.reason
    if engine.model.spec.recurrent or engine.model.spec.indexed_blocks:
        return "its blocks also mix tokens through a state"
    if proof.traits.hand_on or engine.head.entry is not engine.model.stack.blocks[-1]:
        return "its blocks hand on more than the stream"
    return None


def gradient_not_finite(other_method: str) -> HookscopeError:
    return HookscopeError(
        f"A gradient is not finite (NaN or infinity). Check the model's weights and any edit; float16 overflows on "
        f"large values. {other_method} needs no gradient."
    )


@contextmanager
def differentiating(engine: Engine) -> Iterator[None]:
    """Whatever the caller has turned off. Tensors that are made within can join a graph, once that is enabled."""
    with torch.inference_mode(False), torch.no_grad(), foreign_code.without_hub_kernels(engine.model.stack.model):
        yield


class Zeros:
    """Adds zeros to sites' values at some tokens. The gradient at those zeros is that at the states."""

    def __init__(self, keys: Collection[Key], pick: Pick) -> None:
        self.tokens = np.unique(pick.index)
        self.zeros: dict[Key, Tensor] = {}
        whole = Pick(self.tokens, self.tokens)
        self.edits = [PlacedEdit(key, whole, lambda states, _, key=key: self._tapped(key, states)) for key in keys]  # type: ignore[misc]

    def _tapped(self, key: Key, states: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # nothing before the first tap needs a graph
        self.zeros[key] = torch.zeros_like(states, requires_grad=True)
        return states + self.zeros[key]


class Backward:
    """Some tokens' way up through the blocks, and a gradient's way down, for a model without an `obstacle`.

    with differentiating(engine), Spill() as spill:
        backward = Backward(engine, ids, positions, chunks, attend, spill)
        backward.down(backward.from_head(tokens, metric), read)

    `attend` gets the chunks of each block in order on the way up, and in reverse on the way down.
    """

    def __init__(
        self,
        engine: Engine,
        ids: np.ndarray,
        positions: np.ndarray,
        chunks: Sequence[Range],
        attend: Attend,
        spill: Spill,
        edits: Sequence[PlacedEdit] = (),
        advance: Callable[[float], None] = lambda _share: None,
    ) -> None:
        """Runs the way up. `advance` gets shares of the whole work."""
        self._engine, self._model, self._spill, self._attend = engine, engine.model, spill, attend
        self._positions, self._chunks, self._advance = positions, chunks, advance
        self._edits = edits
        self._edits_of = [[edit.within(np.arange(*chunk)) for edit in edits] for chunk in chunks]
        stack, traits = engine.model.stack, engine.proof(engine.last_layer).traits
        with attention_routed(self._model):
            with Bypass(stack, traits.block_returns, stack.depth).installed() as bypass:
                found = [bypass.run(ids[start:stop], positions[start:stop]) for start, stop in chunks]
            self._arguments = [arguments for _, arguments in found]
            stream = torch.cat([embedded for embedded, _ in found])
            del found
            for n, block in enumerate(stack.blocks):
                spill.put(n, stream)
                with accelerate_api.weights_held(block):
                    for c, (start, stop) in enumerate(chunks):
                        output = self._through(n, c, stream[start:stop])
                        stream = stream.to(output)  # blocks may differ in device or dtype
                        stream[start:stop] = output
                        advance(0.25 * (stop - start) / len(ids) / stack.depth)
        self._last = stream

    def from_head(self, tokens: np.ndarray, metric: Metric, read: Read | None = None) -> Tensor:
        """The metric's gradient at the last block's output, [all tokens, hidden]. It concerns `tokens` alone.

        `read` gets those gradients that lie after that: the last layer's, and that of the site `final`.
        """
        depth = self._model.stack.depth
        last, final = (RESID, depth), (FINAL, depth)
        wanted: list[Key] = [key for key in (last, final) if read and key in read.keys]
        gradients = {key: torch.zeros_like(self._last) for key in (None, *wanted)}
        edits = [edit for edit in self._edits if edit.key == last]
        step = _LOGIT_ROWS
        if self._model.on_accelerator:  # no more than a chunk, so that halving the chunk also makes room here
            step = min(self._engine.head.rows_at_once, max(stop - start for start, stop in self._chunks))
        with head_weights_held(self._model.stack), torch.enable_grad():
            for places in np.split(np.arange(len(tokens)), range(step, len(tokens), step)):
                own, everyone = tokens[places], np.arange(len(places))
                states, taps = self._last[own].requires_grad_(), Zeros(wanted, Pick(everyone, everyone))
                before = Step((len(own), 1), edits=[*(edit.within(own) for edit in edits), *taps.edits])
                edited = before.visit([last], states)
                with self._model.taps.during(Step(before.shape, edits=[e for e in taps.edits if e.key == final])):
                    terms = metric(self._engine.head.logits(edited), places)
                found = torch.autograd.grad(terms.sum(), [states, *taps.zeros.values()])
                for key, gradient in zip((None, *taps.zeros), found):
                    gradients[key][own] = gradient.to(gradients[key])
        for key in wanted if read else ():
            read.sink.put(key, read.pick, gradients[key])  # type: ignore[union-attr]
        return gradients[None]

    def down(self, gradient: Tensor, read: Read | None = None) -> None:
        """Take `gradient`, which is used up, down to the lowest site that `read` wants; without one, all the way."""
        stack = self._model.stack
        by_block: dict[int, list[Key]] = {}
        for key in read.keys if read else ():
            if key[0] != FINAL:
                by_block.setdefault(key[1] if key[0] == RESID else key[1] - 1, []).append(key)
        blocks = range(min(by_block, default=stack.depth) if read else 0, stack.depth)
        with attention_routed(self._model), torch.enable_grad():
            for n in reversed(blocks):
                inputs = self._spill.get(n)
                with accelerate_api.weights_held(stack.blocks[n]):
                    for c, (start, stop) in reversed(list(enumerate(self._chunks))):
                        own = slice(start, stop)
                        gradient[own] = self._back_through(n, c, inputs[own], gradient[own], by_block.get(n, []), read)
                        self._advance(0.75 * (stop - start) / len(gradient) / len(blocks))
                del inputs
                if len(self._chunks) > 1 or next(stack.blocks[n].parameters()).is_meta:
                    release_freed()
        self._advance(0 if blocks else 0.75)

    def _back_through(self, n: int, c: int, state: Tensor, above: Tensor, keys: list[Key], read: Read | None) -> Tensor:
        pick = read.pick.within(np.arange(*self._chunks[c])) if read else Pick(np.empty(0), np.empty(0))
        state, taps = state.detach().requires_grad_(), Zeros(keys, pick)
        output = self._through(n, c, state, taps.edits)
        below, *found = torch.autograd.grad(
            output, [state, *taps.zeros.values()], above.to(output), materialize_grads=True
        )
        for key, gradient in zip(taps.zeros, found):
            read.sink.put(key, pick.within(taps.tokens), gradient)  # type: ignore[union-attr]
        return below

    def _through(self, n: int, c: int, state: Tensor, taps: Sequence[PlacedEdit] = ()) -> Tensor:
        """Block n on chunk c, with the edits of its input and of what is inside it."""
        model, block, (start, stop) = self._model, self._model.stack.blocks[n], self._chunks[c]
        edits, calls = [*self._edits_of[c], *taps], iter(range(1 << 16))
        state = Step((1, len(state)), edits=edits).visit([(RESID, n)], state[None].clone())  # a block may write into it
        args, kwargs = with_stream_in(*self._arguments[c][n], state)
        with (
            model.taps.during(Step((1, stop - start), edits=[edit for edit in edits if edit.key[0] != RESID])),
            handled_by(model, lambda call: self._attend(n, next(calls), start, call)),
            positions_as_cache(model, [block], self._positions[start:stop]),
            nullcontext() if torch.is_grad_enabled() else fastest_linear(state.device),  # which has no gradient
        ):
            return stream_out(block(*args, **kwargs))[0]
