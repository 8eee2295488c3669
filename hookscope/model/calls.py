"""Call any model on token ids, and reach into the arguments of its modules."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hookscope.core.devices import uploaded
from hookscope.core.images import Images
from hookscope.model.blocks import Stack
from hookscope.model.compat import accelerate_api


class Stop(Exception):
    """Ends a forward pass as soon as it has given all that is wanted."""


def input_device(stack: Stack) -> torch.device:
    """The device on which the model starts to compute. Offloaded weights are brought to it when their turn comes."""
    device = next(stack.model.parameters(), torch.empty(0, device="cpu")).device
    return accelerate_api.execution_device(stack.model) if device.type == "meta" else device


def run_model(
    stack: Stack,
    ids: np.ndarray,
    mask: np.ndarray | None = None,
    positions: np.ndarray | None = None,
    images: Images | None = None,
    **more: Any,
) -> Any:
    """One forward pass on [batch, tokens], with those arguments that the model takes. None if `Stop` ended it."""
    device = input_device(stack)
    arrays = {"input_ids": ids, "attention_mask": np.ones(ids.shape) if mask is None else mask}
    if positions is not None:
        arrays["position_ids"] = positions
    given: dict[str, Any] = {name: uploaded(array.astype(np.int64), device) for name, array in arrays.items()}
    for name, value in images.arguments(ids[0]).items() if images else ():
        floats = isinstance(value, torch.Tensor) and value.is_floating_point()
        given[name] = (
            value.to(device, getattr(stack.model, "dtype", None) if floats else None) if hasattr(value, "to") else value
        )
    given |= {"use_cache": False, **more}

    parameters = inspect.signature(stack.model.forward).parameters
    takes_ids_by_name = "input_ids" in parameters or not parameters or stack.config is not None
    positional = [] if takes_ids_by_name else [given.pop("input_ids")]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    with suppress(Stop):
        return stack.model(*positional, **given)
    return None


def logits_in(output: Any) -> torch.Tensor | None:
    """The [batch, tokens, vocabulary] in what a model returned."""
    if isinstance(output, tuple) and output:
        output = output[0]
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, torch.Tensor) and logits.ndim == 3 else None


class Argument:
    """One argument of a function, whether it is passed by position or under one of several names."""

    def __init__(self, function: Callable[..., Any], names: Iterable[str]) -> None:
        parameters = inspect.signature(function).parameters
        self._names = list(names)
        self._declared = next((name for name in self._names if name in parameters), None)
        positional = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
        self._position = positional.index(self._declared) if self._declared in positional else None

    @property
    def exists(self) -> bool:
        return self._declared is not None

    def get(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._position is not None and self._position < len(args):
            return args[self._position]
        return next((kwargs[name] for name in self._names if name in kwargs), None)

    def put(self, args: tuple, kwargs: dict[str, Any], value: Any) -> tuple[tuple, dict[str, Any]]:
        """New arguments, with `value` in this one's place."""
        if self._position is not None and self._position < len(args):
            return (*args[: self._position], value, *args[self._position + 1 :]), kwargs
        name = next((name for name in self._names if name in kwargs), self._declared or self._names[0])
        return args, {**kwargs, name: value}
