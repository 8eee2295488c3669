"""What in a caller's pass makes the model's states differ from those of each prompt alone."""

import re

import numpy as np
from torch import nn

from hookscope.hooks.passes import Pass
from hookscope.model.blocks import Stack
from hookscope.model.spec import ModelSpec


def padding_effect(stack: Stack, found: Pass) -> str | None:
    """How this batch's padding changes the states, if it does."""
    if found.real.all():
        return None
    spec = ModelSpec.of(stack)
    if spec.past_rope_threshold(found.history.real.shape[1]):
        return (
            f"this model's rotary tables depend on the longest prompt once a batch passes {spec.rope_threshold} tokens"
        )
    padded_on_the_right = (np.diff(found.real.astype(int)) <= 0).all()
    if padded_on_the_right:
        return None
    if spec.recurrent:
        return "left padding can leak into this model's recurrent or convolutional state"
    if _positions_skip_padding(found) or _only_distances_count(stack):
        return None
    return "left padding shifts this model's positions, and no position_ids make up for it"


def drops_out(stack: Stack) -> bool:
    """Whether some module is in training mode and has a rate of dropout."""
    for module in stack.model.modules():
        if module.training:
            rates = [value for name, value in vars(module).items() if "dropout" in name and isinstance(value, float)]
            if any(rates) or (isinstance(module, nn.Dropout) and module.p > 0):
                return True
    return False


def _positions_skip_padding(found: Pass) -> bool:
    if found.positions is None:
        return False
    return all((positions[real] == np.arange(real.sum())).all() for positions, real in zip(found.positions, found.real))


def _only_distances_count(stack: Stack) -> bool:
    names = [type(module).__name__ for module in stack.model.modules()]
    names += [name for name, value in vars(stack.config or object).items() if value]
    names += [name for outer in stack.ancestors for name in vars(type(outer))]
    return any(re.search("rotary|rope|alibi|relative", name, re.IGNORECASE) for name in names)
