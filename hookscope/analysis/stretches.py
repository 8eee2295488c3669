"""Stretches: a few neighbouring tokens of one text. A row with many vectors scores as its best stretch does."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Range, Tokens
from hookscope.core.records import PASSAGES, PREFIX, Record
from hookscope.store.activations import Activations
from hookscope.store.vectors import read_vectors

STRETCH = 12  # tokens
# A mean of fewer varies so much that any "OK" would stand out. So a shorter text is filled up with ordinary tokens.
SHORTEST = 8
BATCH_BYTES = 96 << 20  # of float32 vectors that are held at once


def scored_passages(record: Record, tokens: str, ids: np.ndarray, special_ids: Collection[int]) -> np.ndarray:
    """The starts and stops among a row's vectors within which a stretch may lie, [passages, 2]. `ids` are their tokens.

    A template's frame is in none. Nor are a row's first token and special ones, whose states dwarf all others.
    """
    if PASSAGES in record:
        return np.array(record[PASSAGES], np.int64).reshape(-1, 2)
    scored = ~np.isin(ids, list(special_ids)) if Tokens(tokens).whole_row else np.ones(len(ids), bool)
    if tokens == "all" or len(ids) == record.get(f"{PREFIX}tokens"):
        scored[:1] = False
    return np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)


def stretches_in(passages: np.ndarray, length: int) -> np.ndarray:
    """The start and stop of each, [stretches, 2]. A passage that is shorter than `length` is one."""
    sizes = np.minimum(passages[:, 1] - passages[:, 0], length)
    counts = passages[:, 1] - passages[:, 0] - sizes + 1
    starts = np.repeat(passages[:, 0] - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    return np.column_stack([starts, starts + np.repeat(sizes, counts)])


def stretch_means(sums: Any, sizes: Any, length: int, ordinary: Any) -> Any:
    """From stretches' sums of readings. `ordinary` is the mean reading in rows of the class that is not watched."""
    counted = np.maximum(sizes, min(length, SHORTEST))
    return (sums + (counted - sizes) * ordinary) / counted


def best_stretch(readings: np.ndarray, passages: np.ndarray, length: int, ordinary: float) -> tuple[float, Range]:
    """The highest mean of a row's readings, and where it is. NaN for a row without passages."""
    if not len(passages):
        return np.nan, (0, 0)
    starts, stops = stretches_in(passages, length).T
    sums = np.append(0, readings.cumsum(dtype=float))
    means = stretch_means(sums[stops] - sums[starts], stops - starts, length, ordinary)
    return float(means.max()), (int(starts[means.argmax()]), int(stops[means.argmax()]))


class RunPassages:
    """The scored passages of each row of a run."""

    def __init__(self, acts: Activations) -> None:
        if Tokens(acts.manifest["tokens"]).by_turns:
            raise HookscopeError(
                "A label is a row's, and this run has a vector for each message. Fit the probe on a run of the same "
                "role with -mean. It then reads each turn, in read and scan."
            )
        self.acts, offsets = acts, acts.offsets.numpy()
        self.sizes = np.diff(offsets)
        ids = np.full(offsets[-1], -1, np.int8) if acts.token_ids is None else acts.token_ids.numpy()
        tokens, special = acts.manifest["tokens"], acts.manifest.get("special_ids", ())
        self.of_row = [
            scored_passages(record, tokens, own, special) if acts.manifest["ragged"] else np.array([[0, 1]])
            for record, own in zip(acts.rows, np.split(ids, offsets[1:-1]))
        ]

    @cached_property
    def scored(self) -> np.ndarray:
        """True for the rows that have one."""
        return np.array([len(passages) > 0 for passages in self.of_row])

    def batches(self, rows: np.ndarray, site: str) -> Iterator[np.ndarray]:
        """Places in `rows`, in about equal parts whose vectors fit into memory."""
        ends = self.sizes[rows].cumsum() * 4 * self.acts.manifest["sites"][site]["width"]
        cuts = np.linspace(0, ends[-1], -(-ends[-1] // BATCH_BYTES) + 1)[1:-1]
        return filter(len, np.split(np.arange(len(rows)), np.searchsorted(ends, cuts, "right")))

    def scores(self, key: Key, weight: np.ndarray, length: int, ordinary: float) -> np.ndarray:
        """Each row's best stretch along a vector."""
        found = []
        for rows in self.batches(np.arange(len(self.sizes)), key[0]):
            readings = np.einsum("vw,w->v", read_vectors(self.acts, key, rows), weight)
            for row, own in zip(rows, np.split(readings, self.sizes[rows].cumsum()[:-1])):
                found.append(best_stretch(own, self.of_row[row], length, ordinary)[0])
        return np.array(found)
