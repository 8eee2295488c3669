"""The private or changing APIs of accelerate, which offloads weights, that hookscope uses."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.core.overrides import for_all_threads, replaced
from hookscope.model.compat import dtensors


def is_offloaded(module: nn.Module) -> bool:
    """Whether some of its weights are read or gathered only for as long as they are needed."""
    return any(weight.is_meta for weight in module.parameters()) or any(map(dtensors.is_fsdp, module.modules()))


def execution_device(model: nn.Module) -> torch.device:
    """The device to which accelerate brings a model's first offloaded weights. A model without any has the CPU."""
    return next((torch.device(wrapper.execution_device) for _, wrapper in _offloading(model)), torch.device("cpu"))


@for_all_threads
def allocator_cache_kept() -> AbstractContextManager[None]:
    """Stop accelerate from emptying torch's cache after each weight that it moves, which waits for the device."""
    from accelerate.utils import modeling

    return replaced(modeling, "clear_device_cache", lambda *_, **__: None)


def _offloading(module: nn.Module | None, recurse: bool = True) -> Iterator[tuple[nn.Module, Any]]:
    for inner in () if module is None else module.modules() if recurse else [module]:
        if getattr(wrapper := getattr(inner, "_hf_hook", None), "offload", False):
            yield inner, wrapper


def offloaded_weights(module: nn.Module) -> list[tuple[nn.Module, str, Mapping[str, Tensor], torch.device]]:
    """Each weight's module and name, the mapping that reads it to the host, and the device that it is for."""
    from accelerate.utils import named_module_tensors

    def on_host(stored: Any) -> Any:
        stored = copy.copy(stored)
        if hasattr(stored, "dataset"):
            stored.dataset = on_host(stored.dataset)
        elif hasattr(stored, "index"):  # which would read straight to the device
            stored.device = None
        return stored

    return [
        (inner, name, on_host(hook.weights_map), torch.device(hook.execution_device))
        for inner, hook in _offloading(module)
        for name, _ in named_module_tensors(inner, hook.offload_buffers, hook.place_submodules, True)
    ]


@contextmanager
def weights_held(
    module: nn.Module | None, *, recurse: bool = True, read: dict[nn.Module, dict[str, Tensor]] | None = None
) -> Iterator[None]:
    """Read or gather a module's weights once for many calls, and drop them after. `read` is used up."""
    with ExitStack() as held:
        for inner in filter(dtensors.is_taken_over, module.modules()) if module is not None and recurse else ():
            held.enter_context(dtensors.gathered(inner))
        for inner, wrapper in _offloading(module, recurse):
            held.callback(wrapper.post_forward, inner, None)
            stored = wrapper.weights_map
            with replaced(wrapper, "weights_map", ChainMap((read or {}).pop(inner, {}), stored)):
                wrapper.pre_forward(inner)
            held.enter_context(replaced(wrapper, "offload", False))
        yield
