"""Check autograd against a finite difference, since it cannot vouch for itself."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from hookscope.core.positions import Pick
from hookscope.core.sites import RESID
from hookscope.engine.job import HookedModel
from hookscope.hooks.attention_call import widened
from hookscope.hooks.placed import PlacedEdit
from hookscope.hooks.step import Step
from hookscope.model.calls import Stop, run_model
from hookscope.model.comparison import EXACT, tolerance
from hookscope.model.compat import accelerate_api

_BLOCKS, _BLOCKS_IF_STREAMED = 4, 2  # four reach each kind of block in a hybrid. Autograd holds streamed weights
_LEAST_ERROR, _TIMES_THE_DOUBT = 2e-3, 3


def agrees_with_differences(model: HookedModel, ids: np.ndarray) -> bool:
    """Move the first block's input in a random direction, and see whether the stream moves as autograd says.

    The two are compared along that movement itself, where a missing path adds up and rounding does not. A step and its
    half differ by what rounding and curvature do, so an error counts only beyond some times that. In half precision,
    only a large one can show.
    """
    stack = model.stack
    layer = min(stack.depth, _BLOCKS_IF_STREAMED if accelerate_api.is_offloaded(stack.model) else _BLOCKS)
    step = 0.01 if tolerance(stack) == EXACT else 0.1

    def moved(distance: Tensor) -> Tensor:
        """The stream at `layer`, with each token's first state moved by about this share of its length."""
        found, everyone = list[Tensor](), Pick(np.arange(len(ids)), np.arange(len(ids)))

        def move(states: Tensor, _slots: Tensor) -> Tensor:
            direction = torch.from_numpy(np.random.default_rng(0).standard_normal(states.shape, np.float32))
            torch.set_grad_enabled(distance.requires_grad)
            size = widened(states).square().mean(1, keepdim=True).sqrt()
            return states + (distance * direction).to(states.device) * size

        def keep(states: Tensor, _slots: Tensor) -> Tensor:
            found.append(states.cpu().double())
            raise Stop

        edits = [PlacedEdit((RESID, 0), everyone, move), PlacedEdit((RESID, layer), everyone, keep)]
        with torch.no_grad(), model.taps.during(Step((1, len(ids)), edits=edits)), suppress(Stop):
            run_model(stack, ids[None])
        return found[0]

    coarse, fine = (
        (moved(torch.tensor(size, device="cpu")) - moved(torch.tensor(-size, device="cpu"))) / (2 * size)
        for size in (step, step / 2)
    )
    at_rest = moved(distance := torch.zeros((), device="cpu", requires_grad=True))
    scale = coarse.abs().max()  # without which the backward pass overflows in float16
    (by_autograd,) = torch.autograd.grad(at_rest, distance, coarse / scale)
    error = (by_autograd * scale - (coarse * fine).sum()).abs() / coarse.square().sum()
    doubt = (coarse - fine).norm() / coarse.norm()
    return model.team.agreed(not error > max(_LEAST_ERROR, _TIMES_THE_DOUBT * doubt))
