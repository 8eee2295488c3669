"""Gather neighbours into groups of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_groups(items: Iterable[T], size: Callable[[T], int], most: int, most_items: int = 1 << 62) -> Iterator[list[T]]:
    """A group's sizes add up to `most` or less, unless it has one item. A full one is given before more are taken."""
    group, total = list[T](), 0
    for item in items:
        if group and total + size(item) > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
        if total >= most or len(group) == most_items:
            yield group
            group, total = [], 0
    if group:
        yield group
