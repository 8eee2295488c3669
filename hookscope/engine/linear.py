"""Linear layers through oneDNN, on the CPUs where torch's default, MKL, is slower."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from hookscope.model.compat import torch_api


def fastest_linear(device: torch.device) -> AbstractContextManager:
    """The choice depends on the hardware, never on a timing, so that a resumed run gives the same bits."""
    plain_cpu = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return _OneDNN() if plain_cpu and torch.backends.mkldnn.enabled and _suits_cpu() else nullcontext()


def without_linear_layers() -> AbstractContextManager:
    """Within `fastest_linear`, for code that has none and makes many small calls."""
    return torch_api.function_mode_paused(_OneDNN)


@cache
def _suits_cpu() -> bool:
    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


class _OneDNN(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and args[1].ndim == 2 and all(map(_plain, args)):
            return _linear(*args)
        return function(*args, **(kwargs or {}))


def _plain(x: Any) -> bool:
    if type(x) not in (Tensor, nn.Parameter):
        return x is None
    return x.dtype == torch.float32 and x.is_cpu and x.layout == torch.strided and x.is_contiguous() and x.numel() > 0


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so the rows are rounded up to keep the shapes few."""
    count = x.numel() // x.shape[-1]
    missing = -count % (16 if count > 32 else 4 if count > 4 else 1)
    if not missing:
        return torch_api.onednn_linear(x, weight, bias)
    output = torch_api.onednn_linear(pad(x.view(count, -1), (0, 0, 0, missing)), weight, bias)
    return output[:count].view(*x.shape[:-1], -1)
