"""Find the first vector that holds a NaN or an infinity, and say where it is."""

import math

import numpy as np
import torch
from torch import Tensor

from hookscope.core.layers import Key


def first_non_finite(key: Key, values: Tensor, slots: np.ndarray, offsets: np.ndarray, first_row: int) -> str | None:
    """A message about the first NaN or infinity in `values`, whose rows are the output's `slots`."""
    if not values.numel() or all(math.isfinite(end) for end in values.aminmax()):
        return None
    slot = slots[int((~values.isfinite().all(1)).nonzero()[0])]
    row = first_row + int(np.searchsorted(offsets, slot, side="right")) - 1
    remedy = "float16 overflows on large activations: use bfloat16 or float32."
    return f"Row {row} is not finite (NaN or infinity) at layer {key[1]} of {key[0]!r}. " + (
        remedy if values.dtype == torch.float16 else "Check the model's weights, its dtype and any edit."
    )
