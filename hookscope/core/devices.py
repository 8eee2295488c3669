"""Copy to a device without making the host wait, and ask how much room the device has."""

import numpy as np
import torch
from torch import Tensor


def uploaded(values: np.ndarray | Tensor | list, device: torch.device) -> Tensor:
    """Put values from the host on the device. A plain copy would wait until the device has done all its queued work.

    A Mac's GPU has no pinned memory, and may read a source that has been freed unless the copy waits.
    """
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    if device.type in ("cpu", "mps") or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class Copies:
    """A constant, copied once to each device and dtype that it is needed in."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        """Leave the copies out of a pickle, and so out of the hash by which a resumed run knows its edits."""
        return Copies, (self.values,)

    def on(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """It is cast before it moves, since a Mac's GPU has no float64."""
        kind = device, dtype or self.values.dtype
        if kind not in self._copies:
            with torch.inference_mode(False):  # a later call may need it in a graph
                self._copies[kind] = uploaded(self.values.to(kind[1]), device)
        return self._copies[kind]

    def like(self, other: Tensor) -> Tensor:
        return self.on(other.device, other.dtype)


def free_bytes(device: torch.device) -> int:
    """The bytes that tensors can still take on an accelerator, with those that torch's allocator keeps for reuse."""
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    backend = getattr(torch, device.type)
    free = (getattr(backend, "mem_get_info", None) or torch.accelerator.get_memory_info)(device)[0]
    if hasattr(backend, "memory_reserved"):
        free += backend.memory_reserved(device) - backend.memory_allocated(device)
    return free
