"""The private or changing APIs of transformers and its models that hookscope uses."""

import copy
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from hookscope.core.overrides import replaced

# The names under which models take and return their cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "past_key_value", "state")
_CLOCK_LOCK = threading.RLock()  # there is one clock for the process


def name_or_path(config: Any) -> str:
    return str(getattr(config, "_name_or_path", "") or "")


def commit_hash(config: Any) -> str | None:
    """The hub commit that a config came from. Version 4 of transformers keeps it, and the latest ones do not."""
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
    """Set this config's attention for a while. The public setter would also change a vision tower's."""
    return replaced(config, "_attn_implementation_internal", name)


def attention_with_masks(config: Any, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Replace flash or flex attention with one that takes a mask with an entry for each pair of tokens."""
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
    """Read checkpoints without mapping them. transformers touches every weight, so a map would stay resident."""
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
