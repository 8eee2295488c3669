"""What quantised layers do that plain ones do not. They are told by how they behave, whichever package made them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.overrides import hooked, replaced
from hookscope.model.blocks import Stack, first_argument, with_stream_in
from hookscope.model.calls import run_model
from hookscope.model.compat import other_apis, torch_api

_TRIAL_TOKENS = 32


def is_quantised(module: nn.Module) -> bool:
    """Whether this is a linear layer that holds whole numbers or floats of one byte, or is marked as quantised."""
    if not hasattr(module, "in_features"):
        return False
    held = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    parts = (part for whole in held for part in torch_api.plain_parts(whole))
    marked = any(hasattr(module, name) for name in ("quantization_scheme", "quant_state", "_packed_params"))
    return marked or any(part.itemsize == 1 or not part.is_floating_point() for part in parts)


def has_quantised_blocks(stack: Stack) -> bool:
    return any(_quantised_layers(stack))


def settle(stack: Stack) -> None:
    """Some quantisers repack their weights when they first run. Have that done before the weights are hashed."""
    other_apis.decompress(stack.ancestors)
    for layer in _quantised_layers(stack):
        if any(type(weight) is not nn.Parameter for weight in layer.parameters()):
            _output(layer, _trial_input(stack, layer)[:, :1])


def couples_tokens(stack: Stack) -> bool:
    """Whether a token's result in a linear layer depends on the other tokens of the call.

    That is so where outlier columns or a scale are chosen over all of them, as in bitsandbytes' 8 bits.
    """
    for layer in _one_of_each_kind(stack):
        calm = _trial_input(stack, layer)
        loud = torch.cat([calm[:, :-1], 37 * calm[:, -1:]], 1)
        first, again, beside_loud = (_output(layer, given)[0, :-1].float() for given in (calm, calm, loud))
        if (beside_loud - first).norm() > 3 * (again - first).norm() + 1e-3 * first.norm():
            return True
    return False


def passes_gradients(stack: Stack, ids: np.ndarray) -> bool:
    """A layer that rounds its input, or whose kernel has no backward pass, gives a wrong gradient without an error."""
    return _linear_layers_pass_gradients(stack) and _branches_pass_gradients(stack, ids)


def _branches_pass_gradients(stack: Stack, ids: np.ndarray) -> bool:
    """Fused experts are no linear layers. So one module of each kind runs again on what it gets in a pass on `ids`."""
    inner = [module for block in reversed(stack.blocks) for module in block.modules() if module is not block]
    untried = set({(type(module), "forward" in vars(module)): module for module in inner}.values())
    failed = []

    def try_module(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        def run(state: Tensor) -> Any:
            own_args, own_kwargs = with_stream_in(args, kwargs, state.clone())
            found = module.forward(*own_args, **own_kwargs)
            return found[0] if isinstance(found, tuple | list) else found

        if module in untried:
            untried.remove(module)
            given, found = first_argument(args, kwargs), output[0] if isinstance(output, tuple | list) else output
            keeps_shape = all(isinstance(one, Tensor) and one.is_floating_point() for one in (given, found))
            if keeps_shape and given.numel() == found.numel() and not _has_gradient(run, given):
                failed.append(module)

    with ExitStack() as hooks:
        for module in untried:
            hooks.enter_context(hooked(module.register_forward_hook(try_module, with_kwargs=True)))
        run_model(stack, ids)
    return not failed


def _has_gradient(run: Callable[[Tensor], Tensor], given: Tensor) -> bool:
    """Or else needs none, since its output does not depend on `given`."""
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
        output = run(leaf := given.detach().requires_grad_())
        weights = torch.linspace(1, 2, output.numel(), device=output.device).view(output.shape).to(output)
        if torch.autograd.grad(output, leaf, weights)[0].any():
            return True
    return torch.equal(run(given), run(2 * given + 1))


def _linear_layers_pass_gradients(stack: Stack) -> bool:
    """For a linear map y = Wx, the gradient of y·y/2, times x, is y·y."""
    for layer in _one_of_each_kind(stack):
        with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            given = _trial_input(stack, layer).requires_grad_()
            at_zero = _output(layer, torch.zeros_like(given)).nan_to_num()
            try:
                with torch.enable_grad(), replaced(layer, "training", False):
                    output = layer.forward(given) - at_zero
                (gradient,) = torch.autograd.grad(output, given, output)
            except RuntimeError:
                return False
        if not 0.8 < (gradient.float() * given).sum() / output.float().square().sum() < 1.25:
            return False
    return True


def _one_of_each_kind(stack: Stack) -> Iterable[nn.Module]:
    return {(type(layer), *map(type, layer.parameters())): layer for layer in _quantised_layers(stack)}.values()


def _quantised_layers(stack: Stack) -> Iterator[nn.Module]:
    return (module for block in stack.blocks for module in block.modules() if is_quantised(module))


def _trial_input(stack: Stack, layer: Any) -> Tensor:
    devices = [tensor.device for tensor in (*layer.parameters(), *layer.buffers()) if not tensor.is_meta]
    dtype = next((weight.dtype for weight in stack.model.parameters() if weight.is_floating_point()), None)
    values = torch.randn(1, _TRIAL_TOKENS, layer.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(devices[0] if devices else "cpu", dtype)


def _output(layer: nn.Module, given: Tensor) -> Tensor:
    """Without the layer's hooks, so that nobody takes this for a pass."""
    with torch.no_grad(), replaced(layer, "training", False):
        return layer.forward(given)
