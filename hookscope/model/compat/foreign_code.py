"""Find the code that others have put on a model: hooks, patched forwards and kernels from the hub."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import nn

from hookscope.core.overrides import replaced
from hookscope.model.compat import dtensors


def hub_kernels(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The modules that run a kernel from the hub, each with the attribute that holds it. Some stand for a function."""
    modules = [one for module in model.modules() for one in (module, *vars(module).get("_kernel_funcs", {}).values())]
    places = [(module, "_old_forward" if "_old_forward" in vars(module) else "forward") for module in modules]
    return [(module, name) for module, name in places if _is_hub_kernel(module, unwrapped(vars(module).get(name)))]


def _is_hub_kernel(module: nn.Module, function: Any) -> bool:
    """Whether the function is a kernel from the hub: the `forward` of another class, with no state."""
    return "_kernel_repo" in vars(module) and getattr(function, "__qualname__", "").endswith(".forward")


@contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """Have each module run its own code in torch. A kernel may lack a backward pass, and then gives no error."""
    with ExitStack() as undo:
        for module, name in hub_kernels(model):
            undo.enter_context(replaced(module, name, MethodType(type(module).forward, module)))
        yield


_KNOWN_PACKAGES = ("hookscope", "transformers", "accelerate")


def foreign_hooks(model: nn.Module) -> list[Callable[..., Any]]:
    """List the model's forward hooks and the global ones, but for ours and transformers' idle ones."""
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [hook for hook in hooks if _is_foreign(unwrapped(hook)) and not dtensors.is_fsdp_hook(hook)]


def patched_forwards(model: nn.Module) -> list[Callable[..., Any]]:
    """List the functions that somebody else has put in the place of a module's own `forward`."""
    patches = []
    for module in model.modules():
        for name in ("forward", "_old_forward"):  # accelerate keeps the one that it wraps under the second
            if name in vars(module):
                function = unwrapped(vars(module)[name])
                is_own = function is unwrapped(type(module).forward) or _is_hub_kernel(module, function)
                if not is_own and _is_foreign(function):
                    patches.append(function)
    return patches


def unwrapped(function: Any) -> Any:
    """The function inside partials, methods and our own wrappers. Somebody else's wrapper may change the result."""
    while True:
        code = getattr(function, "__globals__", {}).get("__name__", "torch")
        inner = getattr(function, "func", None) or getattr(function, "__func__", None)
        if inner is None and code.split(".")[0] in (*_KNOWN_PACKAGES, "torch"):
            inner = getattr(function, "__wrapped__", None)
        if inner is None:
            return function
        function = inner


def _is_foreign(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
    return home.split(".")[0] not in _KNOWN_PACKAGES
