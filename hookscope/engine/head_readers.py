"""The model's head as a reader: what it predicts from a state, and how far that is from another prediction."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.layers import Key
from hookscope.core.memory import Heap, release_freed
from hookscope.core.positions import Pick
from hookscope.core.progress import Advance
from hookscope.engine.engine import Engine
from hookscope.engine.linear import fastest_linear
from hookscope.engine.mixers.kernels import widened
from hookscope.hooks.readers import Reader, ReadValues, Values
from hookscope.model.head import head_weights_held

OWN_TOP = -1  # as the token to follow: whichever is the likeliest


@dataclass
class Versus:
    """Another model's last states, or this one's under an edit."""

    engine: Engine
    states: Tensor


class HeadReader(Reader):
    """The logits are the model's own, and are made a slice at a time. A subclass says what is kept of them."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._heap = engine, Heap()
        self._buffers: dict[str, Tensor] = {}

    @abstractmethod
    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        """Give the values of some tokens' logits, [tokens, vocabulary]."""

    def tokens_at_once(self, states: Tensor) -> int:
        return self._engine.head.rows_at_once

    def read(self, key: Key, states: Tensor, given: np.ndarray | None = None) -> Values:
        assert given is not None
        slices = self._engine.head.in_slices(states, lambda logits, place: self.of_logits(logits, given[place]))
        return [torch.cat(kind) for kind in zip(*slices)]

    def read_all(self, states: Tensor, places: np.ndarray, given: np.ndarray, advance: Advance) -> list[np.ndarray]:
        """Read the states at these places, each with its line of `given`, and give the values on the host."""
        key, sink = ("logits", 0), ReadValues(len(places), self, given, advance)
        release_freed()  # so that the logits do not come on top of what the blocks have left
        with head_weights_held(self._engine.model.stack), fastest_linear(states.device):
            sink.put(key, Pick(places, np.arange(len(places))), states)
        return sink.drain()[key]

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        """Give a tensor that all slices reuse. Fresh ones of this size would scatter over a CPU's heap."""
        if name not in self._buffers or len(self._buffers[name]) < len(like):
            self._buffers[name] = torch.empty_like(like, memory_format=torch.contiguous_format)
        return self._buffers[name][: len(like)]

    def _logprobs(self, logits: Tensor, name: str = "logprobs") -> Tensor:
        if logits.is_cpu:
            self._heap.after_step(logits.nbytes)
        logits = widened(logits)
        return torch.log_softmax(logits, 1, out=self._buffer(name, logits))

    def _ranked(self, logprobs: Tensor, top: int, followed: np.ndarray) -> list[Tensor]:
        best, tokens = logprobs.topk(min(top, logprobs.shape[1])), _column(followed, logprobs)
        logprob = logprobs.gather(1, torch.where(tokens == OWN_TOP, best.indices[:, :1], tokens))
        likelier = torch.gt(logprobs, logprob, out=self._buffer("spare", logprobs))  # as floats, which sum far quicker
        return [best.indices, best.values, logprob, 1 + likelier.sum(1, keepdim=True).long()]

    def _shares(self, logprobs: Tensor) -> Tensor:
        return torch.exp(logprobs, out=self._buffer("spare", logprobs))

    def _logprobs_of(self, versus: Versus, places: np.ndarray, like: Tensor) -> Tensor:
        states = versus.states[_column(places, versus.states)[:, 0]]
        return self._logprobs(versus.engine.head.logits(states).to(like), "versus")


class Ranks(HeadReader):
    """Gives the top tokens and their log-probabilities, then a given token's and its rank, and maybe the logits."""

    def __init__(self, engine: Engine, top: int, keeps_logits: bool) -> None:
        super().__init__(engine)
        self._top, self._keeps_logits = top, keeps_logits

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        kept = [logits.float().cpu()] if self._keeps_logits else []
        return [*self._ranked(self._logprobs(logits), self._top, given[:, 0]), *kept]


class Predicted(HeadReader):
    """Gives what `Ranks` does, and with `versus` its top token, the given token's log-probability there and the
    divergence, and last the entropy. The second given number is the place of the other state.
    """

    def __init__(self, engine: Engine, top: int, versus: Versus | None) -> None:
        super().__init__(engine)
        self._top, self._versus = top, versus

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        logprobs = self._logprobs(logits)
        found, shares = self._ranked(logprobs, self._top, given[:, 0]), self._shares(logprobs)
        if self._versus:
            other = self._logprobs_of(self._versus, given[:, 1], logprobs)
            found += [other.argmax(1, keepdim=True), other.gather(1, _column(given[:, 0].clip(0), other))]
            found.append(_divergence(logprobs, shares, other))
        return [*found, -shares.mul_(logprobs).nansum(1, keepdim=True)]


class Divergences(HeadReader):
    """Gives KL(this ‖ that) for several others, whose places among `versus.states` are the given numbers."""

    def __init__(self, engine: Engine, versus: Versus) -> None:
        super().__init__(engine)
        self._versus = versus

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        logprobs = self._logprobs(logits)
        shares, others = self._shares(logprobs), (self._logprobs_of(self._versus, at, logprobs) for at in given.T)
        return [torch.cat([_divergence(logprobs, shares, other) for other in others], 1)]


def _column(numbers: np.ndarray, beside: Tensor) -> Tensor:
    return uploaded(np.array(numbers, np.int64)[:, None], beside.device)


def _divergence(logprobs: Tensor, shares: Tensor, other: Tensor) -> Tensor:
    """`other` is used up. A token that neither side can give adds nothing, and NaN in a side gives NaN."""
    undefined = (logprobs[:, :1] + other[:, :1]).isnan()
    terms = torch.sub(logprobs, other, out=other).mul_(shares)
    return terms.nansum(1, keepdim=True).clamp(min=0).masked_fill(undefined, torch.nan)
