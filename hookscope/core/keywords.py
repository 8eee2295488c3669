"""What all public calls do with their arguments."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hookscope.core.edit_scope import one_call
from hookscope.core.errors import HookscopeError
from hookscope.core.options import options_of

Call = TypeVar("Call", bound=Callable[..., Any])


class UnknownKeyword(HookscopeError, TypeError):
    """Also what Python raises for that."""


def public(function: Call) -> Call:
    """Refuse unknown keywords with the nearest name, and take NumPy's scalars as Python's.

    The keywords of `**options` are spelt out in the signature, for `help` and notebooks.
    """
    signature = _spelt_out(inspect.signature(function))

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - signature.parameters.keys():
            nearest = difflib.get_close_matches(name, signature.parameters, 1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(signature.parameters)}."
            raise UnknownKeyword(f"{function.__name__}() got an unexpected keyword argument {name!r}. {remedy}")
        with one_call():
            return function(*map(_plain, args), **{name: _plain(value) for name, value in keywords.items()})

    call.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Call, call)


def _spelt_out(signature: inspect.Signature) -> inspect.Signature:
    *named, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    for option in options_of(last.annotation):
        named.append(inspect.Parameter(option.name, last.KEYWORD_ONLY, default=option.default, annotation=option.type))
    return signature.replace(parameters=named)


def _plain(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value
