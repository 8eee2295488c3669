"""The hooks and wrappers that stay on a model between calls, and that a copy of it must not get."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from hookscope.core.overrides import Ledger
from hookscope.model.compat import torch_api, transformers_api


class ModelChanges(Ledger):
    """`close` undoes all. Until then, `copy.deepcopy` and `pickle` see each module as it came."""

    def __init__(self) -> None:
        super().__init__()
        self._hook_ids: set[int] = set()
        self._originals: dict[nn.Module, dict[str, Any]] = {}  # None where the instance had no such attribute

    def before(self, module: nn.Module, hook: Callable[..., Any], prepend: bool = False) -> None:
        """`hook` gets the module, its arguments and its keywords."""
        wrapped = partial(_uncompiled, hook)
        self._hooked(module, module.register_forward_pre_hook(wrapped, with_kwargs=True, prepend=prepend))

    def after(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        """`hook` gets the module, its arguments and its output. transformers records the output that it returns."""
        self._hooked(module, module.register_forward_hook(partial(_uncompiled, hook)))
        self.add(transformers_api.run_recorders_last(module))

    def wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        self._originals_of(module)[name] = vars(module).get(name)
        self.replace(module, name, wrapper)

    def _hooked(self, module: nn.Module, handle: Any) -> None:
        self.add(handle.remove)
        self._hook_ids.add(handle.id)
        self._originals_of(module)

    def _originals_of(self, module: nn.Module) -> dict[str, Any]:
        if module not in self._originals:
            self._originals[module] = {}
            self.wrap(module, "__getstate__", partial(self._state_as_it_came, module))
        return self._originals[module]

    def _state_as_it_came(self, module: nn.Module) -> dict[str, Any]:
        state = dict(type(module).__getstate__(module))
        for name, original in self._originals[module].items():
            state.pop(name, None) if original is None else state.update({name: original})
        return torch_api.without_hooks(state, self._hook_ids)


@torch.compiler.disable
def _uncompiled(hook: Callable[..., Any], *args: Any) -> Any:
    return hook(*args)
