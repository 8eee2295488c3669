"""Find a model's blocks by structure, and the residual stream in what they take and return."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from hookscope.core.errors import HookscopeError, listing
from hookscope.model.compat import torch_api

Blocks = str | Iterable[str | nn.Module] | None
_DEPTH_FIELDS = ("num_hidden_layers", "num_layers", "decoder_layers", "num_decoder_layers", "encoder_layers", "depth")


@dataclass
class Stack:
    """A model and the blocks that its residual stream passes through, in order."""

    model: nn.Module
    names: list[str]
    blocks: list[nn.Module]

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def key(self) -> tuple[int, ...]:
        """Equal for a model and its wrappers."""
        return tuple(map(id, self.blocks))

    @property
    def ancestors(self) -> list[nn.Module]:
        """The modules around the blocks, outermost first."""
        return _ancestors(self.model, self.names[0])

    @property
    def config(self) -> Any:
        """The transformers config nearest to the blocks, or None."""
        return _nearest_config(self.model, self.names[0])

    def layer_of(self, module: str) -> int | None:
        """The layer that the named module helps to make, or None outside the blocks."""
        return next((n for n, name in enumerate(self.names, 1) if f"{module}.".startswith(f"{name}.")), None)


def find_stack(model: nn.Module, blocks: Blocks = None) -> Stack:
    if not isinstance(model, nn.Module):
        raise HookscopeError(f"Expected a loaded model (a torch.nn.Module), not {type(model).__name__}.")
    model = torch_api.uncompiled(model)
    names = _named(model, blocks) if blocks is not None else _children(model, _find_list(model))
    stack = Stack(model, names, [model.get_submodule(name) for name in names])
    if len({id(block) for block in stack.blocks}) < stack.depth:
        raise HookscopeError("The same module serves as several blocks, so its layers cannot be told apart.")
    return stack


def match_modules(model: nn.Module, glob: str) -> list[str]:
    """Names of the outermost modules that match. A glob may leave out the start of a name."""
    names = [name for name, _ in model.named_modules() if name]
    found = [name for name in names if fnmatchcase(name, glob)]
    found = found or [name for name in names if fnmatchcase(name, f"*.{glob}")]
    if not found:
        shapes = {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names}
        parts = glob.count(".") + 1

        def likeness(name: str) -> float:
            return difflib.SequenceMatcher(None, glob, ".".join(name.split(".")[-parts:])).ratio()

        near = sorted(sorted(shapes), key=likeness, reverse=True)[:5]
        raise HookscopeError(f"No module matches {glob!r}. Near names: {listing(near)}.")
    return _outermost(found)


def stream_in(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """The residual stream among a block's arguments."""
    return _checked(first_argument(args, kwargs))


def first_argument(args: tuple, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get(_stream_keyword(kwargs))


def with_stream_in(args: tuple, kwargs: dict[str, Any], state: Tensor | None) -> tuple[tuple, dict[str, Any]]:
    return ((state, *args[1:]), kwargs) if args else (args, {**kwargs, _stream_keyword(kwargs): state})


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def stream_out(output: Any) -> Tensor:
    """The residual stream in a block's output."""
    if not isinstance(output, tuple | list):
        return _checked(output)
    state = _checked(output[0] if output else None)
    if any(isinstance(other, Tensor) and other is not state and other.shape == state.shape for other in output[1:]):
        raise HookscopeError(
            "A block returns several tensors shaped like the residual stream, and hookscope cannot tell which is "
            "the stream. Name modules that return it alone with blocks=."
        )
    return state


def with_stream_out(output: Any, state: Tensor) -> Any:
    if not isinstance(output, tuple | list):
        return state
    return torch_api.like_sequence(output, [state, *output[1:]])


def _stream_keyword(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs), "")


def _checked(state: Any) -> Tensor:
    if isinstance(state, Tensor) and state.ndim == 3 and state.is_floating_point():
        return state
    found = f"a tensor of shape {list(state.shape)}" if isinstance(state, Tensor) else type(state).__name__
    raise HookscopeError(
        f"A block must take and return one residual stream, [batch, tokens, hidden], but here it is {found}. "
        "Models with several streams are not supported; if these are the wrong modules, name others with blocks=."
    )


def _ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:n])) for n in range(len(parts))]


def _nearest_config(model: nn.Module, name: str) -> Any:
    configs = [vars(module).get("config") for module in _ancestors(model, name)]
    return next((config for config in reversed(configs) if hasattr(config, "get_text_config")), None)


def _outermost(names: list[str]) -> list[str]:
    kept: list[str] = []
    for name in names:
        if not kept or not name.startswith(f"{kept[-1]}."):
            kept.append(name)
    return kept


def _children(model: nn.Module, name: str) -> list[str]:
    return [f"{name}.{child}".lstrip(".") for child in torch_api.child_names(model.get_submodule(name))]


def _named(model: nn.Module, blocks: str | Iterable[str | nn.Module]) -> list[str]:
    name_of = {id(module): name for name, module in model.named_modules()}
    names = []
    for block in [blocks] if isinstance(blocks, str) else blocks:
        if isinstance(block, str):
            names += match_modules(model, block)
        elif id(block) in name_of:
            names.append(name_of[id(block)])
        else:
            raise HookscopeError(f"blocks= holds a {type(block).__name__} that is not a module of this model.")
    if len(names) == 1 and isinstance(model.get_submodule(names[0]), nn.ModuleList):
        names = _children(model, names[0])
    if not names:
        raise HookscopeError("blocks= is empty. Give a glob such as 'layers.*', or a list of modules.")
    return names


def _outermost_lists(module: nn.Module, name: str, seen: set[nn.Module]) -> Iterator[str]:
    """The names of those that could hold blocks."""
    seen.add(module)
    alike = isinstance(module, nn.Sequential) and len({type(child) for child in module}) == 1
    is_list = alike or isinstance(module, nn.ModuleList)
    if is_list and any(next(child.children(), None) is not None for child in module.children()):
        yield name
        return
    for part, child in module.named_children():
        if child not in seen:
            yield from _outermost_lists(child, f"{name}.{part}".lstrip("."), seen)


def _find_list(model: nn.Module) -> str:
    """The module list as long as the model is deep. Beside a vision or audio tower, the text decoder's."""
    lists = list(_outermost_lists(model, "", set()))
    configs = {name: _nearest_config(model, f"{name}.0") for name in lists}
    top = getattr(model, "config", None)

    def as_deep(name: str) -> bool:
        return len(_children(model, name)) in [getattr(configs[name], field, None) for field in _DEPTH_FIELDS]

    def is_text(name: str) -> bool:
        return top is not None and hasattr(top, "get_text_config") and configs[name] is top.get_text_config()

    lists = [name for name in lists if as_deep(name)] or lists
    if len(lists) > 1 and getattr(top, "is_encoder_decoder", False):
        stacks = listing(f"{name}.*" for name in lists)
        raise HookscopeError(f"This is an encoder-decoder model. Choose a stack with blocks= (--blocks): {stacks}.")
    lists = [name for name in lists if is_text(name)] or lists
    if len(lists) != 1:
        raise HookscopeError(
            f"Cannot tell which modules of {type(model).__name__} are its blocks (candidates: "
            f"{listing(f'{name}.*' for name in lists)}). Name them with blocks= (--blocks): a glob such as "
            "'layers.*', or a list of modules."
        )
    return lists[0]
