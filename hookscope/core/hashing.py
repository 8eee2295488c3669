"""A hash of any value with all that it holds, so that a resumed run notices another function or setting.

A library's functions, classes and modules count by their names. The user's own count by their code, and by every
value that the code can reach.
"""

import copyreg
import dis
import logging
import secrets
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

UNHASHABLE = "unhashable"
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# The instructions that name a global, a module to import, and an attribute.
_NAMED_BY = ("LOAD_GLOBAL", "LOAD_NAME"), ("IMPORT_NAME",), ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def value_hash(value: Any) -> str:
    """Where a part cannot be read, such as an open file, it is UNHASHABLE and a random mark, so it equals no other."""
    try:
        return _Hasher().digest(value).hex()
    except Exception:  # any object's own code may run, and fail in its own way
        return f"{UNHASHABLE} {secrets.token_hex(8)}"


class _Hasher:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # holds each value, so that its id stays its own

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return xxhash.xxh3_128_digest(ascii(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"a cycle"
            found = xxhash.xxh3_128(type(value).__qualname__.encode())
            for part in self._parts(value):
                found.update(part if isinstance(part, memoryview) else self.digest(part))
            self._known[id(value)] = value, found.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Sequence[Any]:
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, types.MappingProxyType):
            return [part for item in value.items() for part in item]
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, torch.Tensor):
            return _tensor_parts(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, memoryview(value.tobytes())
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, types.FunctionType):
            return _function_parts(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.ModuleType | logging.Logger):
            return [getattr(value, "__name__", None)]
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
            return [value.__wrapped__]
        return _pickled_parts(value)


def _tensor_parts(tensor: torch.Tensor) -> Sequence[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised one, by torch's protocol for subclasses
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    data = b"" if tensor.is_meta else tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return str(tensor.dtype), tuple(tensor.shape), memoryview(data)  # type: ignore[arg-type]


def _function_parts(function: types.FunctionType) -> Sequence[Any]:
    """A library's decorator holds the user's function in its closure."""
    held = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    if _is_library(function.__globals__):
        return function.__module__, function.__qualname__, held
    global_names, imported, attributes = (_names_in(function.__code__, kind) for kind in _NAMED_BY)
    reached = [*held, *(function.__globals__[name] for name in global_names if name in function.__globals__)]
    reached += [sys.modules[name] for name in imported if name in sys.modules]
    modules: list[types.ModuleType] = []
    for value in reached:  # which grows, by what the code may read from the user's own modules
        if isinstance(value, types.ModuleType) and value not in modules and not _is_library(vars(value)):
            modules.append(value)
            reached += [vars(value)[name] for name in attributes if name in vars(value)]
    reached = [
        value for value in reached if not isinstance(value, types.ModuleType) or any(value is one for one in held)
    ]
    return function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), reached


def _class_parts(kind: type) -> Sequence[Any]:
    """Python's own bookkeeping, under names with underscores, is left out but for the methods."""
    if kind.__module__ in sys.modules and _is_library(vars(sys.modules[kind.__module__])):
        return kind.__module__, kind.__qualname__
    members = {
        name: member
        for name, member in vars(kind).items()
        if not isinstance(member, _DESCRIPTORS)
        and (
            isinstance(member, types.FunctionType)
            or not (name.startswith(("__", "_abc_")) or name[0] == name[-1] == "_")
        )
    }
    return kind.__qualname__, kind.__bases__, members


def _pickled_parts(value: Any) -> Sequence[Any]:
    """What `pickle` would store, which raises for what has no lasting value."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names_in(code: types.CodeType, instructions: Collection[str]) -> list[str]:
    """The names that these instructions use, in the code and in the functions within it."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in instructions}
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return sorted(names.union(*(_names_in(one, instructions) for one in inner)))


def _is_library(namespace: dict[str, Any]) -> bool:
    if namespace.get("__name__") == "__main__":
        return False
    if not (file := namespace.get("__file__")):
        return namespace.get("__name__") in sys.stdlib_module_names or str(namespace.get("__name__")).startswith(
            "torch"
        )
    return any(map(Path(file).is_relative_to, _LIBRARIES))
