"""What hookscope knows of torch's DTensor and FSDP2, with their private parts. Neither is imported unless in use."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.core.overrides import undone_by

# For the state of each module that is taken over, how many need its weights. Modules may share a state.
_holders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def is_split(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole(weight: Any) -> Any:
    """Every process of its team has to ask."""
    if not is_split(weight):
        return weight
    with torch.inference_mode(False), torch.no_grad():
        return nn.Parameter(weight.detach().full_tensor(), requires_grad=False)


def own_share(weight: Any) -> Any:
    return weight.to_local() if is_split(weight) else weight


def groups_of(weight: Any) -> list[Any]:
    """The process groups over which it is split."""
    placements = enumerate(weight.placements if is_split(weight) else ())
    return [weight.device_mesh.get_group(axis) for axis, placement in placements if not placement.is_replicate()]


def split_like(joined: Tensor, model: Any) -> Tensor:
    """A DTensor that is laid out as another, from a tensor that every process has."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(joined, model.device_mesh).redistribute(placements=model.placements)


class Shards:
    """How the vectors at one side of a projection lie over the processes: as its weight's rows or columns do."""

    def __init__(self, weight: Any, width: int) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._mesh, self._width = weight.device_mesh, width
        self._split = [Replicate() if one.is_replicate() else Shard(-1) for one in weight.placements]
        self._whole = [Replicate()] * len(self._split)
        self.in_order = all(type(one) in (Shard, Replicate) for one in weight.placements)

    def joined(self, own: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        like = torch.empty(*own.shape[:-1], self._width, device="meta")
        split = DTensor.from_local(own.contiguous(), self._mesh, self._split, shape=like.shape, stride=like.stride())
        return split.full_tensor()

    def own(self, joined: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(joined, self._mesh, self._whole).redistribute(placements=self._split).to_local()


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _state(module: Any) -> Any:
    return module._get_fsdp_state() if is_fsdp(module) else None


def _parameter_groups(module: Any) -> list[Any]:
    state = _state(module)
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]))


def fsdp_process_groups(module: nn.Module) -> list[Any]:
    """Those over which it gathers its own weights."""
    return list(
        filter(None, (getattr(one.mesh_info, "shard_process_group", None) for one in _parameter_groups(module)))
    )


def casts_weights(module: nn.Module) -> bool:
    return any(
        group.mp_policy.param_dtype not in (None, parameter.sharded_param.dtype)
        for group in _parameter_groups(module)
        for parameter in group.fsdp_params
    )


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(
        ("torch.distributed.fsdp", "torch.distributed._composable")
    )


@contextmanager
def taken_over(module: nn.Module) -> Iterator[None]:
    """FSDP's hooks on it do nothing, and `gathered` does their work."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    theirs = [(table, key, hook) for table in tables for key, hook in table.items() if is_fsdp_hook(hook)]

    def give_back() -> None:
        _holders.pop(_state(module), None)
        for table, key, hook in theirs:
            table[key] = hook

    with undone_by(give_back):
        _holders[_state(module)] = 0
        for table, key, _ in theirs:
            table[key] = lambda *_: None
        yield


def is_taken_over(module: nn.Module) -> bool:
    return is_fsdp(module) and _state(module) in _holders


def is_gathered(module: nn.Module) -> bool:
    return any(_holders[_state(inner)] for inner in filter(is_taken_over, module.modules()))


@contextmanager
def gathered(module: Any) -> Iterator[None]:
    """Of a module that is taken over."""
    _holders[_state(module)] += 1
    try:
        if _holders[_state(module)] == 1:
            with torch.inference_mode(False), torch.no_grad():  # FSDP keeps these tensors, also for training
                module.unshard()
        yield
    finally:
        _holders[_state(module)] -= 1
        if not _holders[_state(module)]:
            module.reshard()
