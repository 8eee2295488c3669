"""What a block asks of attention, and the scores that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hookscope.core.errors import Unsupported
from hookscope.model.compat import torch_api

SCORES_AT_ONCE = 1 << 22  # where they have to be held in memory


class _MaskWasRead(Unsupported, AttributeError):
    def __init__(self) -> None:
        super().__init__("its attention reads the mask itself, without transformers' attention interface")


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a mask. It is causal, and may also keep a token to a sliding window or to its own chunk."""

    window: int | None = None
    chunk: int | None = None

    def first_visible(self, positions: Any) -> Any:
        """The earliest position that a token attends to, for a number or a tensor of them. It may be negative."""
        if self.window:
            return positions - self.window + 1
        return positions - positions % self.chunk if self.chunk else positions * 0

    def _refuse(self, *_: Any) -> NoReturn:
        raise _MaskWasRead

    def __getitem__(self, index: Any) -> "MaskRule":
        """Only slices that leave the mask whole."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise _MaskWasRead
        return self

    __getattr__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = __lt__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _MaskWasRead


@dataclass
class AttentionCall:
    """What a block asks of attention. `query` is [heads, tokens, width]; `key` and `value` may have fewer heads."""

    given: tuple[Tensor, Tensor, Tensor]  # those three as a batch of one, for a caller who counts its operations
    rule: MaskRule
    scale: float
    cap: float | None  # scores become cap * tanh(scores / cap)
    sinks: Tensor | None  # for each head, the score of a key that has no value
    first_head: int = 0  # its number in the whole model, where this process holds only some

    @cached_property
    def query(self) -> Tensor:
        return self.given[0][0]

    @cached_property
    def key(self) -> Tensor:
        return self.given[1][0]

    @cached_property
    def value(self) -> Tensor:
        return self.given[2][0]


def configs_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Each of those by which these modules choose their attention."""
    return list(
        {id(config): config for one in modules if hasattr(config := vars(one).get("config"), "to_dict")}.values()
    )


def scores(call: AttentionCall, query: Tensor, keys: Tensor) -> Tensor:
    """[..., queries, keys], in float32 or better: in half precision the products overflow, or lose their digits."""
    with torch_api.autocast_off(query.device):
        found = grouped_product(widened(query), widened(keys).mT).mul_(call.scale)
    if call.cap and found.requires_grad:
        return (found / call.cap).tanh() * call.cap
    return found.div_(call.cap).tanh_().mul_(call.cap) if call.cap else found


def probabilities(masked_scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of [..., queries, keys]. With a sink for each of the first axes' heads, it sums to less than 1."""
    if sinks is None:
        return masked_scores.softmax(-1)
    total = torch.logaddexp(masked_scores.logsumexp(-1), sinks.view(*masked_scores.shape[:-2], 1))
    return (masked_scores - total[..., None]).exp()


def grouped_product(by_head: Tensor, shared: Tensor) -> Tensor:
    """Of [key heads, group, ...] and [key heads, 1, ...]. Broadcasting would copy the second for each of a group."""
    if shared.ndim < 4 or shared.shape[1] > 1:
        return by_head @ shared
    return (by_head.flatten(1, 2) @ shared[:, 0]).unflatten(1, by_head.shape[1:3])


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def scores_at_once(like: Tensor) -> int:
    return SCORES_AT_ONCE if like.is_cpu else 16 * SCORES_AT_ONCE


def query_slices(queries: int, scores_of_one: int, like: Tensor) -> list[slice]:
    step = max(1, scores_at_once(like) // scores_of_one)
    return [slice(start, start + step) for start in range(0, queries, step)]
