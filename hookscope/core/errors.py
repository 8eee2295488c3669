"""What hookscope raises and warns."""

from collections.abc import Iterable


class HookscopeError(Exception):
    """Something that the user can mend. The message gives the cause, the place and the remedy."""


class HookscopeWarning(UserWarning):
    """The result is right but took a slower way, or is that of a pass which the caller ran, with a flaw of its own."""


class OutOfStep(HookscopeError):
    """One process of a split model has failed in the middle of their work. It can tell no other, and has to exit."""


class Disproved(Exception):
    """The block-wise plan has given a wrong number, so all that it gave before is in doubt. The message says how."""


class DisprovedWarning(HookscopeWarning):
    """The block-wise plan has failed on real work, and the call starts again on the padded plan."""


def listing(items: Iterable[object], most: int = 20) -> str:
    """Items for a message, cut short where there are many."""
    shown = [repr(item)[:80] for item in items]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


class Unsupported(Exception):
    """The model does something that a plan cannot follow. The message is the reason."""


class DeviceFull(HookscopeError):
    """Even the smallest batch does not fit."""
