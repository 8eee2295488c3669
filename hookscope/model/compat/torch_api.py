"""The private or changing APIs of torch that hookscope uses."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.core.overrides import for_all_threads
from hookscope.model.compat import dtensors

_MAC_OUT_OF_MEMORY = ("MPS backend out of memory", "Invalid buffer size")


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def child_names(module: nn.Module) -> list[str]:
    """The names of a module's children. Unlike in `named_children`, a child that is used twice has both names."""
    return list(module._modules)


def like_sequence(sample: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the sample's type."""
    return getattr(sample, "_make", type(sample))(items)


def without_hooks(state: dict[str, Any], ids: Collection[int]) -> dict[str, Any]:
    """A module's attributes, without the forward hooks whose handles have these ids."""
    tables = [name for name in state if name.startswith("_forward_") and "hooks" in name]
    return state | {name: OrderedDict(item for item in state[name].items() if item[0] not in ids) for name in tables}


def cpu_flash_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention` on a CPU, which also gives the scores' log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, keys, values, 0.0, causal, attn_mask=mask, scale=scale)


def causal_to_the_end(queries: int, keys: int) -> Tensor:
    """torch's `causal_lower_right`, which by accident reserves 8 bytes for each pair of a query and a key."""
    from torch.nn.attention.bias import CausalBias, CausalVariant
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():  # a mode, such as a FLOP counter, would make it a plain tensor
        bias = Tensor.__new__(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


@for_all_threads
@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch from cuDNN's attention, which it prefers on an H100 or B200.

    That plans each new shape for up to half a second, and under a mask it gives NaN gradients at 64 keys modulo 128
    (pytorch#196678).
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one operation."""
    torch._foreach_copy_(list(targets), list(sources))


def autocast_off(device: torch.device) -> AbstractContextManager:
    on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if on else nullcontext()


def plain_parts(weight: Tensor) -> list[Tensor]:
    """The weight itself, the ordinary tensors inside one that torchao or quanto has made, or a split one's share."""
    if not hasattr(weight := dtensors.own_share(weight), "__tensor_flatten__"):
        return [weight]
    return [part for name in weight.__tensor_flatten__()[0] for part in plain_parts(getattr(weight, name))]


def function_mode_paused(kind: type) -> AbstractContextManager:
    """Pause the innermost `TorchFunctionMode` if it is of this kind. A mode slows every operation a little."""
    innermost = torch.overrides._get_current_function_mode()
    return torch.overrides._pop_mode_temporarily() if isinstance(innermost, kind) else nullcontext()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def rounds_float32_products(device: torch.device) -> bool:
    """Whether TF32 is on. Once it was set through `fp32_precision`, the older getter raises."""
    if device.type != "cuda":
        return False
    if hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        return torch.backends.cuda.matmul.fp32_precision not in ("ieee", "none")
    return torch.get_float32_matmul_precision() != "highest"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that a device is full. On a Mac that is a plain RuntimeError."""
    on_mac = isinstance(error, RuntimeError) and any(words in str(error) for words in _MAC_OUT_OF_MEMORY)
    return on_mac or isinstance(error, torch.OutOfMemoryError)
