"""Rows as a prefix tree, laid out depth first.

The rows "a b c", "a b d e" and "a f" give:

    index      0  1  2  3  4  5         a - b - c
    ids        a  b  c  d  e  f         |   |
    positions  0  1  2  2  3  1         |   d - e
    end        6  5  3  5  5  6         f

Token i attends to token j exactly when `j <= i < end[j]`. A fork makes a row branch off although its ids are the same.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hookscope.core.rows import Row
from hookscope.hooks.interventions import Fork

# A row's ids as bytes, cut at its forks. Each piece comes with the number of the fork that it starts with.
SortKey = tuple[tuple[int, bytes], ...]
_ID = np.dtype(">i4")  # big-endian, so that bytes sort as the ids do
# Ends a piece that a fork follows. It sorts after any id, so a prompt comes whole before its variants.
_BEFORE_FORK = b"\xff"


@dataclass(frozen=True)
class TreePath:
    """A row's tokens in the tree. They lie in a few stretches, so a thousand variants of a long prompt stay small."""

    stretches: tuple[tuple[int, int, int], ...] = ()  # the first position, the position after the last, the first index

    def __len__(self) -> int:
        return self.stretches[-1][1] if self.stretches else 0

    def __getitem__(self, positions: slice) -> np.ndarray:
        start, stop, _ = positions.indices(len(self))
        parts = [
            np.arange(max(start, first), min(stop, after), dtype=np.int64) + (index - first)
            for first, after, index in self.stretches
            if first < stop and after > start
        ]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def branch(self, shared: int, length: int, index: int) -> "TreePath":
        """The path that follows this one for `shared` tokens, and then goes on from `index` up to `length` tokens."""
        kept = tuple((first, min(after, shared), at) for first, after, at in self.stretches if first < shared)
        return TreePath((*kept, (shared, length, index)) if length > shared else kept)


@dataclass
class Tree:
    ids: np.ndarray
    positions: np.ndarray
    end: np.ndarray  # the index after each token's last descendant
    paths: list[TreePath]  # of each row
    first_own: list[int]  # for each row, the position from which it added tokens to the tree

    @classmethod
    def of(cls, rows: Sequence[Row], forks: Sequence[Sequence[Fork]] | None = None, starts: Sequence[int] = ()) -> Self:
        """With `starts`, each row's tokens before its own are left out. They are those of one row that is known."""
        keys, starts = sort_keys(rows, forks), starts or [0] * len(rows)
        paths, first_own = [TreePath()] * len(rows), [0] * len(rows)
        ids, positions, finished = [], [], []
        previous: SortKey = ()
        path, size, start = TreePath(), 0, -1
        for n in sorted(range(len(rows)), key=lambda n: (-starts[n], keys[n])):
            shared = shared_tokens(previous, keys[n]) if starts[n] == start else starts[n]
            length, start = len(rows[n].ids), starts[n]
            if shared < len(path):
                finished.append((path[shared:], size))
            path = paths[n] = path.branch(shared, length, size)
            if shared < length:
                ids.append(rows[n].ids[shared:])
                positions.append(np.arange(shared, length, dtype=np.int64))
            first_own[n], previous, size = shared, keys[n], size + length - shared
        end = np.full(size, size, np.int64)
        for tokens, stop in finished:
            end[tokens] = stop
        return cls(np.concatenate(ids), np.concatenate(positions), end, paths, first_own)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def branch_starts(self) -> np.ndarray:
        """The tokens that do not follow the one before them."""
        return np.flatnonzero(np.diff(self.positions) != 1) + 1

    def origins(self, coarser: "Tree") -> np.ndarray:
        """For each token, its index in a tree of the same rows with fewer forks."""
        origins = np.empty(len(self), np.int64)
        for path, before, first in zip(self.paths, coarser.paths, self.first_own):
            if first < len(path):
                origins[path[first:]] = before[first:]
        return origins


def sort_keys(rows: Sequence[Row], forks: Sequence[Sequence[Fork]] | None = None) -> list[SortKey]:
    """Keys by which rows sort depth first."""
    numbers: dict[frozenset[Hashable], int] = {frozenset(): 0}
    pieces: dict[bytes, bytes] = {}  # equal pieces are kept once

    def key(row: Row, own: Sequence[Fork]) -> SortKey:
        found = []
        for start, stop in itertools.pairwise([*sorted({0, *(fork.token for fork in own)}), len(row.ids)]):
            causes = frozenset(fork.cause for fork in own if fork.token == start)
            piece = row.ids[start:stop].astype(_ID).tobytes() + (_BEFORE_FORK if stop < len(row.ids) else b"")
            found.append((numbers.setdefault(causes, len(numbers)), pieces.setdefault(piece, piece)))
        return tuple(found)

    return [key(row, own) for row, own in zip(rows, forks or itertools.repeat(()))]


def shared_tokens(first: SortKey, second: SortKey) -> int:
    shared = 0
    for (fork, ids), (other_fork, other_ids) in zip(first, second):
        if fork != other_fork:
            break
        length = min(len(ids), len(other_ids)) // _ID.itemsize
        if ids != other_ids:
            differs = np.frombuffer(ids, _ID, length) != np.frombuffer(other_ids, _ID, length)
            return shared + (int(differs.argmax()) if differs.any() else length)
        shared += length
    return shared


def split_by_size(
    rows: Sequence[Row], forks: Sequence[Sequence[Fork]], tokens: int, most_rows: int | None = None
) -> list[list[int]]:
    """The rows' places in groups whose trees are at most `tokens` larger than the longest row.

    Rows that share a prefix go into the same group.
    """
    keys, longest = sort_keys(rows, forks), max(len(row.ids) for row in rows)
    limit = longest + max(tokens, longest)
    groups: list[list[int]] = []
    size = 0
    for n in sorted(range(len(rows)), key=keys.__getitem__):
        added = len(rows[n].ids) - (shared_tokens(keys[groups[-1][-1]], keys[n]) if groups else 0)
        if not groups or size + added > limit or len(groups[-1]) == most_rows:
            groups.append([])
            size, added = 0, len(rows[n].ids)
        groups[-1].append(n)
        size += added
    return groups
