"""Every use of a private or changing API of torch, transformers and other libraries. After an upgrade, look here."""

import copy
import inspect
import math
import threading
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from hookscope.core.overrides import for_all_threads, replaced
from hookscope.model import dtensors

# The names under which models take and return their cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "past_key_value", "state")
_MAC_OUT_OF_MEMORY = ("MPS backend out of memory", "Invalid buffer size")
_KNOWN_PACKAGES = ("hookscope", "transformers", "accelerate")
_CLOCK_LOCK = threading.RLock()  # there is one clock for the process


# torch


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def child_names(module: nn.Module) -> list[str]:
    """Unlike `named_children`, with a name for each place of a module that is used twice."""
    return list(module._modules)


def like_sequence(sample: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the sample's type."""
    return getattr(sample, "_make", type(sample))(items)


def without_hooks(state: dict[str, Any], ids: Collection[int]) -> dict[str, Any]:
    """A module's attributes, without the forward hooks whose handles have these ids."""
    tables = [name for name in state if name.startswith("_forward_") and "hooks" in name]
    return state | {name: OrderedDict(item for item in state[name].items() if item[0] not in ids) for name in tables}


def foreign_hooks(model: nn.Module) -> list[Callable[..., Any]]:
    """Forward hooks, global ones too, other than ours and the idle ones that transformers leaves behind."""
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [hook for hook in hooks if _is_foreign(unwrapped(hook)) and not dtensors.is_fsdp_hook(hook)]


def patched_forwards(model: nn.Module) -> list[Callable[..., Any]]:
    """What somebody else has put in the place of a module's own `forward`."""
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
    """In one operation."""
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
    """If the innermost `TorchFunctionMode` is of this kind. A mode adds some microseconds to every operation."""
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
    """On a Mac it is a plain RuntimeError, with other words where a single tensor is too large."""
    on_mac = isinstance(error, RuntimeError) and any(words in str(error) for words in _MAC_OUT_OF_MEMORY)
    return on_mac or isinstance(error, torch.OutOfMemoryError)


# transformers


def name_or_path(config: Any) -> str:
    return str(getattr(config, "_name_or_path", "") or "")


def commit_hash(config: Any) -> str | None:
    """Version 4 of transformers keeps it, and the latest of version 5 do not."""
    return getattr(config, "_commit_hash", None)


def run_recorders_last(module: nn.Module) -> Callable[[], None]:
    """Move the hooks behind `output_hidden_states` after all others. The function that it returns moves them back."""
    hooks: Any = module._forward_hooks
    before = list(hooks)
    for key in before:
        if getattr(hooks[key], "__name__", None) == "output_capturing_hook":
            hooks.move_to_end(key)

    def undo() -> None:
        for key in reversed(before):
            if key in hooks:
                hooks.move_to_end(key, last=False)

    return undo if list(hooks) != before else lambda: None


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def attention_function(name: str | None) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS[name]


def attention_replaced(config: Any, name: str | None) -> AbstractContextManager[None]:
    """For this config alone: the public setter also changes those inside it, such as a vision tower's."""
    return replaced(config, "_attn_implementation_internal", name)


def attention_with_masks(config: Any, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """In place of flash or flex attention, one that takes a mask with an entry for each pair of tokens."""
    if attention_implementation(config) in (None, "sdpa", "eager"):
        return nullcontext()
    has_sdpa = all(getattr(module, "_supports_sdpa", True) for module in modules)
    caps = getattr(config, "attn_logit_softcapping", None)
    return attention_replaced(config, "sdpa" if has_sdpa and not caps else "eager")


def index_mask(config: Any, states: Tensor, cache: Any, layer: int) -> Tensor:
    """What indexed attention takes in a mask's place, for `states` that follow those in the cache."""
    from transformers.masking_utils import create_compression_mask

    return create_compression_mask(config, states, None, cache, layer)


@contextmanager
def template_clock(now: Callable[[], Any]) -> Iterator[None]:
    """Chat templates take the time from `now`. A function cannot be passed to one as a variable."""
    from transformers.utils import chat_template_utils

    with _CLOCK_LOCK, replaced(chat_template_utils, "datetime", SimpleNamespace(now=now)):
        yield


def has_loaded_adapter(model: nn.Module) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def is_stateful(module: nn.Module) -> bool:
    return getattr(module, "_is_stateful", False)


def is_checkpointed(block: nn.Module) -> bool:
    """Whether the backward pass will run this block again."""
    return block.training and getattr(block, "gradient_checkpointing", False)


def build_from_config(model_class: Any, config: Any, trust_remote_code: bool) -> nn.Module:
    if hasattr(model_class, "from_config"):
        return model_class.from_config(config, trust_remote_code=trust_remote_code)
    return model_class._from_config(config)


def checkpoints_unmapped() -> AbstractContextManager[None]:
    """transformers converts even the weights that stay on disk, and a mapped file would stay resident to the end."""
    from transformers import modeling_utils

    def opened(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = "pread"
        return safe_open(*args, **kwargs)

    return replaced(modeling_utils, "safe_open", opened)


@contextmanager
def scan_fitted(module: nn.Module, states: Tensor) -> Iterator[dict[str, int]]:
    """Recurrences on a CPU pad their tokens to a multiple of `chunk_size`, 64 or more. Make that fit short `states`.

    It is an attribute of the module, or else among the keywords that this gives, which the module hands on.
    """
    fitting = 16 * math.ceil(states.shape[1] / 16)
    if states.is_cpu and isinstance(vars(module).get("chunk_size"), int):
        with replaced(module, "chunk_size", min(fitting, vars(module)["chunk_size"])):
            yield {}
    else:
        hands_on = inspect.unwrap(type(module).forward).__code__.co_flags & inspect.CO_VARKEYWORDS
        yield {"chunk_size": fitting} if states.is_cpu and hands_on and states.shape[1] > 1 and fitting < 64 else {}


class RecurrentState:
    """A transformers cache in which one module keeps its past: a convolution's window, a state, or indexed keys."""

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self._layer = cache, layer

    @staticmethod
    def supported() -> bool:
        from transformers import DynamicCache

        return hasattr(DynamicCache, "get_recurrent_state")

    @classmethod
    def empty(cls, config: Any, layer: int) -> "RecurrentState":
        from transformers import DynamicCache

        return cls(DynamicCache(config=config), layer)

    @classmethod
    def joined(cls, states: Sequence["RecurrentState"]) -> "RecurrentState":
        """A batch with a row for each of the states."""
        joined = states[0].copy()
        for kind, held in joined._tensors().items():
            for number, tensor in held.items():
                if tensor is not None:
                    held[number] = torch.cat([state._tensors()[kind][number] for state in states])
        return joined

    @property
    def has_room(self) -> bool:
        """Whether the config made this layer of the cache one for more than keys and values."""
        layer = self.cache.layers[self._layer] if self._layer < len(self.cache.layers) else None
        return hasattr(layer, "conv_states") or hasattr(layer, "compressed_states")

    def copy(self) -> "RecurrentState":
        cache = copy.copy(self.cache)
        cache.layers = list(cache.layers)
        cache.layers[self._layer] = copy.deepcopy(cache.layers[self._layer])
        return RecurrentState(cache, self._layer)

    def keep_rows(self, rows: Sequence[int]) -> None:
        for held in self._tensors().values():
            held.update({number: tensor[list(rows)] for number, tensor in held.items() if tensor is not None})

    def recurrent_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors()["recurrent"].values() if tensor is not None]

    def _tensors(self) -> dict[str, dict[int, Any]]:
        layer = self.cache.layers[self._layer]
        return {"convolution": getattr(layer, "conv_states", {}), "recurrent": getattr(layer, "recurrent_states", {})}


# accelerate


def is_offloaded(module: nn.Module) -> bool:
    """Whether some of its weights are read or gathered only for as long as they are needed."""
    return any(weight.is_meta for weight in module.parameters()) or any(map(dtensors.is_fsdp, module.modules()))


def execution_device(model: nn.Module) -> torch.device:
    """The device to which accelerate brings a model's first offloaded weights. A model without any has the CPU."""
    return next((torch.device(wrapper.execution_device) for _, wrapper in _offloading(model)), torch.device("cpu"))


@for_all_threads
def allocator_cache_kept() -> AbstractContextManager[None]:
    """accelerate empties torch's cache after each weight that it brings to a device, which waits for the device."""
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


# kernels, which transformers uses to swap in code from the hub


def hub_kernels(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The modules that run a kernel from the hub, each with the attribute that holds it. Some stand for a function."""
    modules = [one for module in model.modules() for one in (module, *vars(module).get("_kernel_funcs", {}).values())]
    places = [(module, "_old_forward" if "_old_forward" in vars(module) else "forward") for module in modules]
    return [(module, name) for module, name in places if _is_hub_kernel(module, unwrapped(vars(module).get(name)))]


def _is_hub_kernel(module: nn.Module, function: Any) -> bool:
    """A kernel is the `forward` of another class, and keeps no state."""
    return "_kernel_repo" in vars(module) and getattr(function, "__qualname__", "").endswith(".forward")


@contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """Have each module run its own code in torch. A kernel may lack a backward pass, and then gives no error."""
    with ExitStack() as undo:
        for module, name in hub_kernels(model):
            undo.enter_context(replaced(module, name, MethodType(type(module).forward, module)))
        yield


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


# Qwen-VL


@contextmanager
def position_shift(outer_modules: Sequence[nn.Module]) -> Iterator[Callable[[], int]]:
    """An image may take fewer positions than tokens. The model keeps the difference from one pass to the next.

    Within, it starts with none, and the function gives that of the last pass. Afterwards it is as it was.
    """
    keepers: list[Any] = [module for module in outer_modules if "rope_deltas" in vars(module)]
    with ExitStack() as undo:
        for keeper in keepers:
            undo.enter_context(replaced(keeper, "rope_deltas", None))
        yield lambda: sum(int(keeper.rope_deltas.max()) for keeper in keepers if keeper.rope_deltas is not None)
