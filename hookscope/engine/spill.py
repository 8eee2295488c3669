"""Tensors that are needed again later."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from typing import IO, Self

import torch
from torch import Tensor

from hookscope.core.devices import free_bytes
from hookscope.core.errors import HookscopeError

_ON_CPU = 48 << 20  # on an accelerator the budget is a quarter of what is free


class Spill:
    """They stay where they are while they fit a budget of bytes, and go to a temporary file beyond it.

    with Spill() as spill:
        spill.put("stream", stream)    # a copy
        spill.get("stream")
    """

    def __init__(self, budget: int | None = None) -> None:
        self._budget, self._used = budget, 0
        self._held: dict[Hashable, Tensor] = {}
        self._filed: dict[Hashable, tuple[int, torch.Size, torch.dtype, torch.device]] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # places in the file, by their size
        self._file: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        if self._file:
            self._file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._filed

    def put(self, key: Hashable, tensor: Tensor) -> None:
        if self._budget is None:
            self._budget = _ON_CPU if tensor.is_cpu else free_bytes(tensor.device) // 4
        if self._used + tensor.nbytes <= self._budget:
            self._held[key], self._used = tensor.detach().clone(), self._used + tensor.nbytes
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="hookscope-")  # noqa: SIM115
            start = self._file.seek(free.pop()) if (free := self._free[tensor.nbytes]) else self._file.seek(0, 2)
            self._filed[key] = start, tensor.shape, tensor.dtype, tensor.device
            self._file.write(_bytes(tensor.detach().cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise HookscopeError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error

    def get(self, key: Hashable) -> Tensor:
        """Not to be written into."""
        if key in self._held:
            return self._held[key]
        start, shape, dtype, device = self._filed[key]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        assert self._file
        self._file.seek(start)
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor.to(device)

    def pop(self, key: Hashable) -> Tensor:
        tensor = self.get(key)
        if key in self._held:
            self._used -= self._held.pop(key).nbytes
        else:
            self._free[tensor.nbytes].append(self._filed.pop(key)[0])
        return tensor


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
