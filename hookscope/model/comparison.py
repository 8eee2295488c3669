"""The one comparison with a model's plain forward, and the one rule for what rounding explains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.devices import uploaded
from hookscope.core.overrides import hooked
from hookscope.model import fingerprints
from hookscope.model.blocks import Stack, stream_in, with_stream_in
from hookscope.model.calls import input_device
from hookscope.model.compat import torch_api
from hookscope.model.split import team_of

EXACT = 1e-4
_HALF_PRECISION = {torch.bfloat16: 0.05, torch.float16: 0.01}
# Where rounding tips a choice, of an expert or of one of few quantised values, the model is this far from itself.
COARSE = 0.25
_TIMES_A_NUDGE = _TIMES_FOR_A_GRADIENT = 5
_NUDGES_OF_EXPERTS = 16

Vectors = Mapping[Any, Tensor]  # each is [vectors, width]


@dataclass(frozen=True)
class Distance:
    """From the plain forward's vectors, relative to their length."""

    error: float
    allowed: float
    where: Any  # the key at which it is largest

    @property
    def is_wrong(self) -> bool:
        return self.error > self.allowed

    @property
    def objection(self) -> str | None:
        place = f" at {self.where[0]}.{self.where[1]}" if isinstance(self.where, tuple) else f" in its {self.where}"
        return f"a test input differed from the plain forward by {self.error:.1e}{place}" if self.is_wrong else None


def tolerance(stack: Stack) -> float:
    """The relative error that rounding explains."""
    return max([EXACT, *(_HALF_PRECISION.get(dtype, 0) for dtype in _dtypes(stack))])


def distance(
    stack: Stack, found: Vectors, plain: Vectors | Callable[[], Vectors], allowed: float | None = None
) -> Distance:
    """The error is that of the worst vector, in any process. `plain` has the plain forward's, or computes them.

    In half precision, batching alone moves single vectors by some percent, and on real work some models make much more
    of it. So where `plain` can run again, it does before a result is called wrong, with the last bit of the embeddings
    changed: an error may be some times what that does. Where it cannot, half precision is held to the mean error.

    In a mixture of experts, rounding may tip the choice of an expert, which can move a vector by any amount. So there
    the bits are changed in several ways, and each vector is compared with the nearest of those results.
    """
    expected, allowed = plain() if callable(plain) else plain, allowed or tolerance(stack)
    summary: Any = Tensor.max if callable(plain) or allowed == EXACT else Tensor.mean

    def errors_of(given: Vectors, wanted: Vectors) -> dict[Any, Tensor]:
        return {key: _errors(given[key], vectors) for key, vectors in wanted.items()}

    def largest(errors: dict[Any, Tensor]) -> tuple[float, Any]:
        where = max(errors, key=lambda key: summary(errors[key]))
        return max(team_of(stack).gathered((float(summary(errors[where])), where)), key=lambda found: found[0])

    def nudge(seed: int, _block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        state = stream_in(args, kwargs)
        step = max(torch.finfo(dtype).eps for dtype in (state.dtype, *_dtypes(stack)) if dtype.itemsize > 1)
        signs = uploaded(np.random.default_rng(seed).choice([-1, 1], state.shape[-1]), state.device)
        return with_stream_in(args, kwargs, state + state * signs * step)

    error, where = largest(errors := errors_of(found, expected))
    if not callable(plain):
        return Distance(error, allowed, where)
    tips = allowed > EXACT and any("expert" in name for block in stack.blocks for name, _ in block.named_modules())
    allowed = COARSE if tips else allowed
    for seed in range(_NUDGES_OF_EXPERTS if tips else 1):
        if error > allowed:
            with hooked(stack.blocks[0].register_forward_pre_hook(partial(nudge, seed), with_kwargs=True)):
                nudged = plain()
            allowed = max(allowed, min(_TIMES_A_NUDGE * largest(errors_of(nudged, expected))[0], 1))
            if tips:
                errors = {key: errors[key].minimum(own) for key, own in errors_of(found, nudged).items()}
                error, where = largest(errors)
    return Distance(error, allowed, where)


def gradient_distance(stack: Stack, found: Tensor, by_autograd: Tensor) -> Distance:
    """A whole gradient counts as one vector, since that of a single token may be next to nothing."""
    ours, theirs = ({"gradient": one.reshape(1, -1)} for one in (found, by_autograd))
    return distance(stack, ours, theirs, _TIMES_FOR_A_GRADIENT * tolerance(stack))


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each vector. Where the plain forward itself is not finite, anything will do."""
    found, expected = found.cpu().double(), expected.cpu().double()
    errors = ((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf, torch.inf)
    return errors.where(expected.isfinite().all(1) & (found != expected).any(1), 0)


def _dtypes(stack: Stack) -> set[torch.dtype]:
    """The floats that the blocks compute in."""
    device = input_device(stack)
    dtypes = {weight.dtype for weight in stack.blocks[0].parameters() if weight.is_floating_point()}
    if autocast := fingerprints.autocast_dtype(device):
        dtypes.add(getattr(torch, autocast))
    if torch_api.rounds_float32_products(device):
        dtypes.add(torch.float16)  # which has as many digits as TF32
    return dtypes
