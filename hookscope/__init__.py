"""Exact hidden states from any language model, in a fraction of the usual memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hookscope.errors import HookscopeError, HookscopeWarning

if TYPE_CHECKING:
    from hookscope.capturing import capture
    from hookscope.engine.extraction import extract
    from hookscope.hooks.editing import patch, steer
    from hookscope.store.activations import Activations, load
    from hookscope.study.experiment import run_study

__version__ = "0.1.0"
__all__ = [
    "Activations",
    "HookscopeError",
    "HookscopeWarning",
    "capture",
    "extract",
    "load",
    "patch",
    "run_study",
    "steer",
]

# Imported on first use, so that `import hookscope` and `--help` do not wait for torch.
_HOMES = {
    "Activations": "store.activations",
    "capture": "capturing",
    "extract": "engine.extraction",
    "load": "store.activations",
    "patch": "hooks.editing",
    "run_study": "study.experiment",
    "steer": "hooks.editing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hookscope' has no attribute {name!r}")
    return getattr(import_module(f"hookscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
