"""Find a block's heads and neurons: the inputs of the projections that end its attention and its MLP.

Structure says which module is the attention and which the MLP. A pass says which of its projections runs last, and
checks that this one's output is the module's.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.overrides import hooked
from hookscope.core.sites import HEADS, find_unit, unit_name
from hookscope.model.blocks import Stack, first_output
from hookscope.model.compat import dtensors
from hookscope.model.spec import holds_recurrence
from hookscope.model.split import team_of


def holder(stack: Stack, key: Key) -> nn.Module | str:
    """The module that has a site's projection, or the reason why there is none. The weights need not be loaded."""
    block, place = stack.blocks[key[1] - 1], f"block {key[1] - 1} (layer {key[1]})"
    children = {f"{name} {type(child).__name__}": child for name, child in block.named_children()}
    mixing = [name for name in children if re.search("attn|attention", name, re.IGNORECASE)]
    compound = {name: one for name, one in children.items() if _projections(one) and not holds_recurrence(one)}
    if key[0] == HEADS:
        found = next((one for name, one in compound.items() if name in mixing), None)
        return f"{place} has no attention" if found is None else found
    found = next((one for name, one in compound.items() if name not in mixing), None)
    inside = (block if found is None else found).named_modules()
    if any("expert" in f"{name}{type(one).__name__}".lower() for name, one in inside):
        return f"{place} has a mixture of experts, whose neurons differ from token to token"
    if found is None and sum(map(_is_projection, children.values())) >= 2:  # an MLP without a module of its own
        return block
    return f"{place} has no MLP" if found is None else found


def named_heads(stack: Stack, names: Any) -> dict[int, Sequence[int] | None]:
    """By layer, from names such as "9.6". Without names, all heads of each block that has attention."""
    if names is None:
        layers = [layer for layer in range(1, stack.depth + 1) if not isinstance(holder(stack, (HEADS, layer)), str)]
        if not layers:
            raise HookscopeError(f"No block of {type(stack.model).__name__} has attention.")
        return dict.fromkeys(layers)
    found: dict[int, list[int]] = {}
    for layer, index in head_list(stack, names):
        found.setdefault(layer, []).append(index)
    return {layer: sorted(own) for layer, own in sorted(found.items())}


def head_list(stack: Stack, names: Any) -> list[tuple[int, int]]:
    """The layer and index of each, in their order."""
    names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not (found := list(dict.fromkeys(find_unit(name, stack.depth) for name in names))):
        raise HookscopeError("The list of heads is empty. Name at least one, or leave it out to get all.")
    for layer, index in found:
        if isinstance(reason := holder(stack, (HEADS, layer)), str):
            raise HookscopeError(f"There is no head {unit_name(layer, index)!r}: {reason}.")
    return found


def require_heads(heads: Mapping[int, Sequence[int] | None], counts: Mapping[int, int]) -> None:
    for layer, own in heads.items():
        if own and max(own) >= counts[layer]:
            raise HookscopeError(
                f"There is no head {unit_name(layer, max(own))!r}: that block's count from 0 to {counts[layer] - 1}."
            )


def head_size(stack: Stack, layer: int) -> int:
    """Of a head's output."""
    attention, config = holder(stack, (HEADS, layer)), stack.config
    stated = [
        getattr(one, name, None) for one in (attention, config) for name in ("v_head_dim", "head_dim", "head_size")
    ]
    if getattr(config, "num_attention_heads", None):
        stated.append(config.hidden_size // config.num_attention_heads)
    if not (size := next((size for size in stated if isinstance(size, int)), None)):
        raise HookscopeError(f"{type(attention).__name__} does not say how large its heads are. Name a module by glob.")
    return size


@contextmanager
def last_projections(stack: Stack, keys: Sequence[Key]) -> Iterator[dict[Key, str]]:
    """Run a pass within. It gives each key's projection, by its name in the `holder`, where the numbers bear it out."""
    found: dict[Key, str] = {}
    latest: dict[Key, tuple[str, Tensor]] = {}

    def note(key: Key, name: str, _module: nn.Module, _args: tuple, output: Any) -> None:
        latest[key] = name, first_output(output).clone()

    def check(key: Key, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if key in latest:
            (name, projected), whole = latest[key], first_output(output)
            if projected.numel() == whole.numel():
                projected = projected.view_as(whole)
                # Some modules add the stream themselves. A block that holds the projection always does.
                streams = [one for one in (*args, *kwargs.values()) if getattr(one, "shape", None) == whole.shape]
                if module in stack.blocks or any(torch.equal(projected + one, whole) for one in (0, *streams)):
                    found[key] = name

    with ExitStack() as hooks:
        for key in keys:
            module: Any = holder(stack, key)
            hooks.enter_context(
                hooked(module.register_forward_hook(partial(check, key), with_kwargs=True, prepend=True))
            )
            for name, projection in _projections(module).items():
                hooks.enter_context(hooked(projection.register_forward_hook(partial(note, key, name))))
        yield found


def hides_split(stack: Stack, module: nn.Module) -> bool:
    """Whether tensor parallelism may leave this module only a share of each vector, without a weight to say which."""
    if team_of(stack).tensor_group is None or dtensors.is_split(getattr(module, "weight", None)):
        return False
    parts = (child for block in stack.blocks for child in block.children())
    return any(
        module in part.modules() and module is not part and any(map(dtensors.is_split, part.parameters()))
        for part in parts
    )


def split_site(site: str) -> HookscopeError:
    return HookscopeError(
        f"Under tensor parallelism, each process has only a part of the site {site!r}, which hookscope cannot put "
        "together. Use 'heads', 'neurons', or a side of a projection such as '*.up_proj'."
    )


def _is_projection(module: nn.Module) -> bool:
    """nn.Linear and all that stands in for it, and gpt2's Conv1D."""
    return hasattr(module, "in_features") or hasattr(module, "nf")


def _projections(module: nn.Module) -> dict[str, nn.Module]:
    """The outermost ones inside it, since an adapter's holds several."""
    found: dict[str, nn.Module] = {}
    for name, child in () if _is_projection(module) else module.named_children():
        inner = {"": child} if _is_projection(child) else _projections(child)
        found |= {f"{name}.{rest}".rstrip("."): one for rest, one in inner.items()}
    return found
