"""The edit that runs the user's own function, and the checks that keep the engine's short cuts exact under it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Pick, Placement, Tokens
from hookscope.hooks.edits import Edit
from hookscope.hooks.interventions import IsRandom
from hookscope.hooks.placed import Placed, PlacedEdit
from hookscope.model.split import Team

_SHARED = -1


@dataclass(eq=False, kw_only=True)
class FunctionEdit(Edit):
    """Replace a site's value by what the user's function makes of it."""

    function: Callable[[Tensor], Any]
    head_size: int | None = None  # where the function gets [tokens, heads, head size]
    _team: Team = field(default_factory=Team)  # which takes one member's results, since the function may draw at random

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
        return self._team.agreed_tensor(torch.as_tensor(result, dtype=states.dtype, device=states.device).flatten(1))

    def for_one_call(self, team: Team) -> "FunctionEdit":
        return CheckedFunctionEdit(**vars(replace(self, _team=team)), _unchecked=self)


@dataclass(eq=False, kw_only=True)
class CheckedFunctionEdit(FunctionEdit):
    """As the engine runs it. The engine computes a token once for all rows that share it, cuts rows into chunks, and
    differentiates. So it has to know if the function draws at random, mixes tokens, or leaves torch.
    """

    _unchecked: FunctionEdit
    _tried_tokens: int = 1  # the most on which it was seen to treat each token by itself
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
        """A token's slot is its row, or `_SHARED`."""
        own = [self.tokens_and_slots([placement])[0] for placement in placements]
        tokens, firsts, sharers = np.unique(np.concatenate(own), return_index=True, return_counts=True)
        rows = np.where(sharers > 1, _SHARED, np.repeat(np.arange(len(own)), list(map(len, own)))[firsts])
        self._reuses_tokens = self._recomputed or bool((sharers > 1).any())
        return Placed([PlacedEdit(self.key, Pick(tokens, rows), self.changed)])

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        """The function's first call is the one that counts. Trials come after it."""
        if not self.per_row:
            given = states.detach().clone()
            result = self._applied(states)
            self.per_row = self._draws_at_random(given, slots)
            if self.per_row and self._reuses_tokens:
                raise IsRandom
            if not self.per_row or bool((slots == slots[0]).all()):
                return result
            states = given if not states.requires_grad else states
        # A call for each row, since the function may draw once for all the tokens that it gets.
        order, counts = slots.argsort(stable=True), slots.unique(return_counts=True)[1]
        return torch.cat([self._applied(states[own]) for own in order.split(counts.tolist())])[order.argsort()]

    def _applied(self, states: Tensor) -> Tensor:
        if not (self._differentiated and states.requires_grad):
            return super().changed(states.detach(), torch.empty(0))
        given, states = states.detach().clone(), states.clone()
        with _RefuseNumPy(states, self._no_gradient):
            result = super().changed(states, torch.empty(0))
        # A constant has no gradient, and `states.detach()` says that none is wanted.
        if not (result.requires_grad or _same(result, given) or _same(result, self._tried(2 * given + 1))):
            raise self._no_gradient()
        return result

    def _draws_at_random(self, states: Tensor, rows: Tensor) -> bool:
        """Tried wherever a result serves twice. On more tokens than before, it is also refused if it mixes them."""
        is_trial = len(states) > self._tried_tokens
        chosen = (
            states if is_trial or self._recomputed else states[rows == _SHARED] if self._reuses_tokens else states[:0]
        )
        if not len(chosen):
            return False
        if is_trial and not _same(states[1:], states[:-1]):  # equal states would hide a mean
            self._tried_tokens = len(states)
        result = self._tried(chosen)
        if not _same(result, self._tried(chosen)):
            return True
        if not is_trial or treats_tokens_apart(self._tried, states, result, result.dtype):
            return False
        if not all(_same(result, self._tried(states)) for _ in range(8)):  # a coin may have fallen alike twice
            return True
        raise HookscopeError(
            f"{self.name} has a function whose result for a token depends on the other tokens that it gets, or on "
            "their order. One call may hold tokens of many rows, or a part of one. Treat each token by itself, and "
            "choose tokens with tokens=."
        )

    def _tried(self, states: Tensor) -> Tensor:
        with torch.no_grad():
            return super().changed(states.clone(), torch.empty(0)).clone()

    def _no_gradient(self) -> HookscopeError:
        return HookscopeError(
            f"{self.name} has a function through which no gradient passes, since it leaves torch or turns gradients "
            "off. Write it in torch, or ask only for gradients after it."
        )


def treats_tokens_apart(
    function: Callable[[Tensor], Tensor], states: Tensor, result: Tensor, dtype: torch.dtype
) -> bool:
    """Every token must come out the same one place further on, and the last and the second without the others.

    Rounding in `dtype` depends on a call's size and may tip a threshold, so those two get a second try in a call that
    copies of the second fill up.
    """
    last = len(states) - 1
    subsets = ([last, 1], [last, *[1] * last]) if last > 1 else ([last],)
    return _is_near(function(states.roll(1, 0)), result.roll(1, 0), dtype) and any(
        _is_near(function(states[chosen])[:2], result[chosen[:2]], dtype) for chosen in subsets
    )


class _RefuseNumPy(TorchFunctionMode):
    """For numbers that were computed from the states. Constants and indices may leave torch."""

    def __init__(self, states: Tensor, refusal: Callable[[], HookscopeError]) -> None:
        super().__init__()
        self._refusal, self._derived = refusal, WeakTensorKeyDictionary({states: True})

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        derived = any(isinstance(one, Tensor) and one in self._derived for one in args)
        if derived and function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise self._refusal()
        result = function(*args, **keywords or {})
        if isinstance(result, Tensor) and result.is_floating_point() and (derived or result.requires_grad):
            self._derived[result] = True
        return result


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def _is_near(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether each token's two results differ by rounding alone, against the size of an average one."""
    rounding = max(1e-4, 2 * torch.finfo(dtype).eps)
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    sizes = expected.norm(dim=1)
    return bool(((found - expected).norm(dim=1) <= rounding * sizes.clamp(min=sizes.mean())).all())
