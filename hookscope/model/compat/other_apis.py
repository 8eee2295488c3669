"""The private APIs of PEFT, compressed-tensors and numba that hookscope uses."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from hookscope.core.overrides import replaced

# PEFT


@contextmanager
def adapter_reports() -> Iterator[list[Any]]:
    """Collect the `missing_keys` and `unexpected_keys` of adapters that are loaded within, of which PEFT only warns."""
    from peft import peft_model

    load, reports = peft_model.set_peft_model_state_dict, []

    def recorded(*args: Any, **kwargs: Any) -> Any:
        reports.append(load(*args, **kwargs))
        return reports[-1]

    with replaced(peft_model, "set_peft_model_state_dict", recorded):
        yield reports


# compressed-tensors


def decompress(outer_modules: Sequence[nn.Module]) -> None:
    """Run the hook that unpacks the weights at the first forward pass, and then removes itself."""
    for module in outer_modules:
        handle = vars(module).get("ct_decompress_hook")
        if handle is not None and handle.id in module._forward_pre_hooks:
            with torch.no_grad():
                module._forward_pre_hooks[handle.id](module, ())


# numba


def kernels_compiled_on_use() -> AbstractContextManager[None]:
    """Importing UMAP compiles every kernel that declares its types, for a minute, and a report calls few of them.

    What is imported meanwhile stays that way, so this is for the command line, which has the process to itself.
    """
    import numba

    compiler: Any = numba.njit

    def without_types(*args: Any, **options: Any) -> Any:
        return compiler(*filter(inspect.isfunction, args), **options)

    return replaced(numba, "njit", without_types)
