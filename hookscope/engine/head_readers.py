"""The model's head as a reader: what it predicts from a state, and how far that is from another prediction."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.layers import Key
from hookscope.core.memory import release_freed
from hookscope.core.positions import Pick
from hookscope.core.progress import Advance
from hookscope.engine.engine import Engine
from hookscope.engine.linear import fastest_linear
from hookscope.engine.metrics import log_probabilities
from hookscope.hooks.readers import Reader, ReadValues, Values
from hookscope.model.head import head_weights_held

OWN_TOP = -1  # as the token to follow: whichever is the likeliest


@dataclass
class Versus:
    """Another model's last states, or this one's under an edit."""

    engine: Engine
    states: Tensor


@dataclass
class HeadReader(Reader):
    """The logits are the model's own, and are made a slice at a time. A subclass says what is kept of them."""

    engine: Engine

    @abstractmethod
    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        """Give the values of some tokens' logits, [tokens, vocabulary]."""

    def tokens_at_once(self, states: Tensor) -> int:
        return 8 * self.engine.head.rows_at_once

    def read(self, key: Key, states: Tensor, given: np.ndarray | None = None) -> Values:
        assert given is not None
        slices = self.engine.head.in_slices(states, lambda logits, place: self.of_logits(logits, given[place]))
        return [torch.cat(kind) for kind in zip(*slices)]

    def read_all(self, states: Tensor, places: np.ndarray, given: np.ndarray, advance: Advance) -> list[np.ndarray]:
        """Read the states at these places, each with its line of `given`, and give the values on the host."""
        key, sink = ("logits", 0), ReadValues(len(places), self, given, advance)
        release_freed()  # so that the logits do not come on top of what the blocks have left
        with head_weights_held(self.engine.model.stack), fastest_linear(states.device):
            sink.put(key, Pick(places, np.arange(len(places))), states)
        return sink.drain()[key]


@dataclass
class Ranks(HeadReader):
    """Gives the top tokens and their log-probabilities, then a given token's and its rank, and maybe the logits."""

    top: int
    keeps_logits: bool = False

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        kept = [logits.float().cpu()] if self.keeps_logits else []
        return [*_ranked(log_probabilities(logits), self.top, given[:, 0]), *kept]


@dataclass
class Predicted(HeadReader):
    """Gives what `Ranks` does, and the entropy. With `versus`, also its top token, the given token's log-probability
    there, and the divergence. The second given number is then the place of the other state.
    """

    top: int
    versus: Versus | None = None

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        logprobs = log_probabilities(logits)
        found, shares = _ranked(logprobs, self.top, given[:, 0]), logprobs.exp()
        found.append(-(shares * logprobs).nansum(1, keepdim=True))
        if self.versus:
            other = _logprobs_at(self.versus, given[:, 1]).to(logprobs)
            found += [other.argmax(1, keepdim=True), other.gather(1, _column(given[:, 0].clip(0), other))]
            found.append(_divergence(logprobs, shares, other))
        return found


@dataclass
class Divergences(HeadReader):
    """Gives KL(this ‖ that) for several others, whose places among `versus.states` are the given numbers."""

    versus: Versus

    def of_logits(self, logits: Tensor, given: np.ndarray) -> Values:
        logprobs = log_probabilities(logits)
        shares = logprobs.exp()
        return [torch.cat([_divergence(logprobs, shares, _logprobs_at(self.versus, at)) for at in given.T], 1)]


def _ranked(logprobs: Tensor, top: int, followed: np.ndarray) -> list[Tensor]:
    best, tokens = logprobs.topk(min(top, logprobs.shape[1])), _column(followed, logprobs)
    logprob = logprobs.gather(1, torch.where(tokens == OWN_TOP, best.indices[:, :1], tokens))
    likelier = torch.gt(logprobs, logprob, out=torch.empty_like(logprobs))  # as floats, which are far quicker to sum
    return [best.indices, best.values, logprob, 1 + likelier.sum(1, keepdim=True).long()]


def _column(numbers: Sequence[int] | np.ndarray, beside: Tensor) -> Tensor:
    return uploaded(np.array(numbers, np.int64)[:, None], beside.device)


def _logprobs_at(versus: Versus, places: np.ndarray) -> Tensor:
    return log_probabilities(versus.engine.head.logits(versus.states[_column(places, versus.states)[:, 0]]))


def _divergence(logprobs: Tensor, shares: Tensor, other: Tensor) -> Tensor:
    """`other` is used up. A token that neither side can give adds nothing, and NaN in a side gives NaN."""
    undefined = (logprobs[:, :1] + other[:, :1]).isnan()
    terms = torch.sub(logprobs, other, out=other).mul_(shares)
    return terms.nansum(1, keepdim=True).clamp(min=0).masked_fill(undefined, torch.nan)
