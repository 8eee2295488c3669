"""Cut the input into windows, each of which becomes a shard. That depends on the input and the options alone."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from hookscope.core.rows import Row
from hookscope.engine.tree import SortKey, shared_tokens, sort_keys
from hookscope.store.manifest import Growth
from hookscope.store.shards import SHARD_BYTES, SHARD_ROWS

_DISTINCT_TOKENS, _ALL_TOKENS = 16384, 1 << 20

Window = list[list[Row]]  # in parts that are computed at once


def tokens_in(window: Window) -> int:
    return sum(len(row.ids) for part in window for row in part)


def windows_of_grown(
    rows: Iterable[Row], grown: Sequence[Growth], shard_rows: int | None, vector_bytes: int, pooled: bool
) -> Iterator[Window]:
    """A window ends wherever the input once did, so that the earlier ones stay as they are."""
    rows, ends = iter(rows), [0, *(step["rows"] for step in grown)]
    for count in [*(stop - start for start, stop in itertools.pairwise(ends)), None]:
        yield from windows(itertools.islice(rows, count), shard_rows, vector_bytes, pooled)


def windows(rows: Iterable[Row], shard_rows: int | None, vector_bytes: int, pooled: bool) -> Iterator[Window]:
    """Each shard's rows, in parts that are computed at once."""
    if shard_rows is None:
        yield from ([part] for part in _bounded(rows, vector_bytes, pooled))
        return
    rows = iter(rows)
    while window := list(itertools.islice(rows, shard_rows)):
        yield list(_bounded(window, vector_bytes, pooled))


class _OpenPart:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._keys: list[SortKey] = []  # sorted
        self._distinct = self._tokens = self._bytes = 0

    def add(self, row: Row, output_bytes: int) -> bool:
        """False, and nothing added, if the row does not fit."""
        (key,), length = sort_keys([row]), len(row.ids)
        at = bisect.bisect(self._keys, key)
        new = length - max((shared_tokens(key, other) for other in self._keys[max(at - 1, 0) : at + 1]), default=0)
        # Questions on one long document stay together, since each adds little to it.
        fits = (
            self._distinct + new <= max(_DISTINCT_TOKENS, length + _DISTINCT_TOKENS // 4)
            and self._tokens + length <= _ALL_TOKENS
            and self._bytes + output_bytes <= SHARD_BYTES
            and len(self.rows) < SHARD_ROWS
        )
        if self.rows and not fits:
            return False
        self.rows.append(row)
        self._keys.insert(at, key)
        self._distinct += new
        self._tokens += length
        self._bytes += output_bytes
        return True


def _bounded(rows: Iterable[Row], vector_bytes: int, pooled: bool) -> Iterator[list[Row]]:
    part = _OpenPart()
    for row in rows:
        output_bytes = vector_bytes * row.vectors(pooled)
        output_bytes += row.images.size if row.images else 0  # which a window holds too
        if not part.add(row, output_bytes):
            yield part.rows
            part = _OpenPart()
            part.add(row, output_bytes)
    if part.rows:
        yield part.rows
