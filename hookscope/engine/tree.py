"""A window's prompts as a prefix tree, laid out depth first, and the bounds of a window."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hookscope.engine.prompts import Row
from hookscope.hooks.edits import Edit
from hookscope.store.shards import SHARD_BYTES, SHARD_ROWS

WINDOW_TOKENS, WINDOW_PATH_TOKENS = 16384, 1 << 20  # distinct ones; with repeats


@dataclass
class Tree:
    """Token i attends to token j exactly when `j <= i < end[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    end: np.ndarray  # the index after each token's last descendant
    paths: list[np.ndarray]  # each row's tokens

    @classmethod
    def of(cls, rows: Sequence[Row], edits: Sequence[Edit] = ()) -> Self:
        keys = [_key(row, edits) for row in rows]
        paths, ids, positions, ends = [np.empty(0, np.int64)] * len(rows), [], [], []
        previous, path, size = b"", np.empty(0, np.int64), 0
        for n in sorted(range(len(rows)), key=keys.__getitem__):
            shared, length = _shared(previous, keys[n]), len(rows[n].ids)
            ends.append((path[shared:], size))
            path = paths[n] = np.concatenate([path[:shared], np.arange(size, size + length - shared)])
            ids.append(rows[n].ids[shared:])
            positions.append(np.arange(shared, length))
            previous, size = keys[n], size + length - shared
        end = np.full(size, size)
        for finished, stop in ends:
            end[finished] = stop
        return cls(np.concatenate(ids), np.concatenate(positions), end, paths)

    def __len__(self) -> int:
        return len(self.ids)


def windows(rows: Iterable[Row], shard_rows: int | None, vector_bytes: int, pooled: bool) -> Iterator[list[list[Row]]]:
    """Each shard's rows, in parts that are computed at once. This depends on the input and the options alone."""
    if shard_rows is None:
        yield from ([part] for part in _bounded(rows, vector_bytes, pooled))
        return
    rows = iter(rows)
    while window := list(itertools.islice(rows, shard_rows)):
        yield list(_bounded(window, vector_bytes, pooled))


def _bounded(rows: Iterable[Row], vector_bytes: int, pooled: bool) -> Iterator[list[Row]]:
    part: list[Row] = []
    keys: list[bytes] = []
    distinct = total = size = 0
    for row in rows:
        key, length = _key(row, ()), len(row.ids)
        at = bisect.bisect(keys, key)
        new = length - max((_shared(key, other) for other in keys[max(at - 1, 0) : at + 1]), default=0)
        output = vector_bytes * (1 if pooled else row.wanted[1] - row.wanted[0])
        # Questions on one long document stay together, since each adds little to it.
        full = distinct + new > max(WINDOW_TOKENS, length + WINDOW_TOKENS // 4) or total + length > WINDOW_PATH_TOKENS
        if part and (full or len(part) == SHARD_ROWS or size + output > SHARD_BYTES):
            yield part
            part, keys, at, new, distinct, total, size = [], [], 0, length, 0, 0, 0
        part.append(row)
        keys.insert(at, key)
        distinct, total, size = distinct + new, total + length, size + output
    if part:
        yield part


def _key(row: Row, edits: Sequence[Edit]) -> bytes:
    """Bytes that sort as the ids do. From a row's first token with an edit of its own, it shares nothing."""
    key = row.ids.astype(">i8")
    own = [edit for edit in edits if edit.scale and edit.covers(row.number) and (edit.per_row or not edit.everywhere)]
    if own:
        key[min(0 if edit.everywhere else row.anchor for edit in own)] += (row.number + 1) << 32
    return key.tobytes()


def _shared(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second)) // 8
    differs = np.frombuffer(first, ">i8", length) != np.frombuffer(second, ">i8", length)
    return int(differs.argmax()) if differs.any() else length
