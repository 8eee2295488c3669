"""What hookscope raises and warns."""

from collections.abc import Iterable


class HookscopeError(Exception):
    """Something that the user can mend. The message gives the cause, the place and the remedy."""


class HookscopeWarning(UserWarning):
    """The result is what the model computed, but may not be what the user meant."""


def listing(items: Iterable[object], most: int = 20) -> str:
    """Items for a message, cut short where there are many."""
    shown = [repr(item)[:80] for item in items]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
