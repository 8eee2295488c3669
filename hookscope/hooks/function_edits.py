"""The edit that runs the user's own function, and the checks that keep the engine's short cuts exact under it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Pick, Placement, Tokens
from hookscope.hooks.edits import Edit
from hookscope.hooks.interventions import IsRandom
from hookscope.hooks.placed import Placed, PlacedEdit


@dataclass(eq=False, kw_only=True)
class FunctionEdit(Edit):
    """Replace a site's value by what the user's function makes of it."""

    function: Callable[[Tensor], Any]
    head_size: int | None = None  # where the function gets [tokens, heads, head size]

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        states = states.unflatten(1, (-1, self.head_size)) if self.head_size else states
        shape = states.shape
        result = self.function(states)
        if not isinstance(result, Tensor | np.ndarray) or result.shape != shape:
            found = f"the shape {list(result.shape)}" if hasattr(result, "shape") else f"{result!r:.40}"
            raise HookscopeError(
                f"{self.name} gave its function states of the shape {list(shape)}, and got back {found}. Return a "
                "replacement for each token."
            )
        return torch.as_tensor(result, dtype=states.dtype, device=states.device).flatten(1)

    def for_one_call(self) -> "FunctionEdit":
        return CheckedFunctionEdit(**vars(self), _unchecked=self)


@dataclass(eq=False, kw_only=True)
class CheckedFunctionEdit(FunctionEdit):
    """As the engine runs it. The engine computes a token once for all rows that share it, cuts rows into chunks, and
    differentiates. So it has to know if the function draws at random, mixes tokens, or leaves torch.
    """

    _unchecked: FunctionEdit
    _tried_tokens_apart: bool = False
    _reuses_tokens: bool = False  # in the work that was placed last
    _recomputed: bool = False  # every token runs twice, as in the backward pass
    _differentiated: bool = False  # a gradient has to pass through

    @property
    def is_random(self) -> bool:
        return self.per_row

    def stand_in(self) -> FunctionEdit:
        return replace(self._unchecked, tokens=Tokens("all"), spans=None)

    def for_gradients(self, passes_through: bool) -> Self:
        return replace(self, _recomputed=True, _differentiated=passes_through)

    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        """A token's slot is the number of rows that share it."""
        tokens, sharers = np.unique(self.tokens_and_slots(placements)[0], return_counts=True)
        self._reuses_tokens = self._recomputed or bool((sharers > 1).any())
        return Placed([PlacedEdit(self.key, Pick(tokens, sharers), self.changed)])

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        if not self.per_row:
            self.per_row = self._draws_at_random(states.detach(), slots)
            if self.per_row and self._reuses_tokens:
                raise IsRandom
        if not (self._differentiated and states.requires_grad):
            return super().changed(states.detach(), slots)
        given = states.detach().clone()
        with _RefuseNumPy(self._no_gradient):
            result = super().changed(states, slots)
        # A constant has no gradient, and `states.detach()` says that none is wanted.
        if not (result.requires_grad or _same(result, given) or _same(result, self._tried(2 * given + 1))):
            raise self._no_gradient()
        return result

    def _draws_at_random(self, states: Tensor, sharers: Tensor) -> bool:
        """Tried wherever a result serves twice. On its first tokens it is also refused if it mixes them."""
        is_first = not self._tried_tokens_apart and not _same(states[0], states[-1])
        chosen = states if is_first or self._recomputed else states[sharers > 1] if self._reuses_tokens else states[:0]
        if not len(chosen):
            return False
        self._tried_tokens_apart |= is_first
        result = self._tried(chosen)
        if not _same(result, self._tried(chosen)):
            return True
        if not is_first or self._treats_tokens_apart(states, result):
            return False
        if not all(_same(result, self._tried(states)) for _ in range(8)):  # a coin may have fallen alike twice
            return True
        raise HookscopeError(
            f"{self.name} has a function whose result for a token depends on the other tokens that it gets, or on "
            "their order. One call may hold tokens of many rows, or a part of one. Treat each token by itself, and "
            "choose tokens with tokens=."
        )

    def _treats_tokens_apart(self, states: Tensor, result: Tensor) -> bool:
        """The last and the second token must come out the same without the others. Rounding depends on a call's size
        and may tip a threshold, so they get a second try in a call that copies of the second fill up.
        """
        last, rounding = len(states) - 1, max(1e-4, 2 * torch.finfo(states.dtype).eps)
        for chosen in ([last, 1], [last, *[1] * last]) if last > 1 else ([last],):
            found, expected = (one[:2].float().nan_to_num() for one in (self._tried(states[chosen]), result[chosen]))
            if (found - expected).norm() <= rounding * expected.norm():
                return True
        return False

    def _tried(self, states: Tensor) -> Tensor:
        with torch.no_grad():
            return super().changed(states.clone(), torch.empty(0)).clone()

    def _no_gradient(self) -> HookscopeError:
        return HookscopeError(
            f"{self.name} has a function through which no gradient passes, since it leaves torch or turns gradients "
            "off. Write it in torch, or ask only for gradients after it."
        )


class _RefuseNumPy(TorchFunctionMode):
    def __init__(self, refusal: Callable[[], HookscopeError]) -> None:
        super().__init__()
        self._refusal = refusal

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise self._refusal()
        return function(*args, **keywords or {})


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())
