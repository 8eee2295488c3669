"""Shuffled batches from a run of any size, in bounded memory.

Reading single vectors at random would be slow, and shuffling a shard at a time would not mix the run. So the rows are
cut into short pieces. Pieces from all over the run fill a buffer, and the batches are drawn from that.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Tokens
from hookscope.core.records import PREFIX
from hookscope.store.manifest import Manifest
from hookscope.store.parts import Part, Storage

PIECE_BYTES, BUFFER_BYTES = 128 << 10, 128 << 20


def epoch(
    parts: Sequence[Part],
    manifest: Manifest,
    key: Key,
    size: int,
    skip_first: int | None,
    rng: np.random.Generator | None,
) -> Iterator[Tensor]:
    """Every vector once but those that `_kept` leaves out, as float32. Without `rng`, in their order."""
    sources, pieces = _pieces(parts, manifest, skip_first, max(1, PIECE_BYTES // _vector_bytes(manifest, key)))
    if not len(pieces):
        raise HookscopeError("No row has a vector left once its first are left out. Skip fewer, as with skip_first=0.")
    return _batches(sources, pieces, manifest, key, size, rng)


def _vector_bytes(manifest: Manifest, key: Key) -> int:
    return manifest["sites"][key[0]]["width"] * getattr(torch, manifest["dtype"]).itemsize


def _batches(
    sources: list[Storage], pieces: np.ndarray, manifest: Manifest, key: Key, size: int, rng: np.random.Generator | None
) -> Iterator[Tensor]:
    dtype, vector_bytes = getattr(torch, manifest["dtype"]), _vector_bytes(manifest, key)
    for source in sources:
        source.check(key)
    if rng:
        pieces = pieces[rng.permutation(len(pieces))]
    fillings = _fillings(pieces, max(1, BUFFER_BYTES // vector_bytes))
    buffer = np.empty((max(filling[:, 2].sum() for filling in fillings), vector_bytes), np.uint8)

    def orders() -> Iterator[np.ndarray]:
        for filling in fillings:
            count = _fill(buffer, sources, key, filling)
            yield rng.permutation(count) if rng else np.arange(count)

    for drawn in _drawn(buffer, orders(), int(pieces[:, 2].sum()), size):
        batch = torch.from_numpy(drawn).view(dtype)
        yield batch if dtype == torch.float32 else torch.from_numpy(np.empty(batch.shape, np.float32)).copy_(batch)


def _kept(source: Storage, manifest: Manifest, skip_first: int | None) -> np.ndarray:
    """A mask of its vectors. A chat's special tokens stay, since its template put them where the model expects them."""
    offsets, by_default = source.offsets, skip_first is None and Tokens(manifest["tokens"]).whole_row
    skipped = int(manifest["tokens"] == "all") if by_default else (skip_first or 0) if manifest["ragged"] else 0
    kept = np.arange(source.vectors) - np.repeat(offsets[:-1], np.diff(offsets)) >= skipped
    if by_default and (ids := source.token_ids()) is not None:
        special = kept & np.isin(ids, manifest.get("special_ids", []))
        if special.any():
            kept &= ~special | np.repeat([f"{PREFIX}chat" in row for row in source.rows()], np.diff(offsets))
    return kept


def _pieces(
    parts: Sequence[Part], manifest: Manifest, skip_first: int | None, longest: int
) -> tuple[list[Storage], np.ndarray]:
    """What holds the vectors; and each piece's source, first vector there and length, [pieces, 3]."""
    sources: dict[int, tuple[int, Storage, np.ndarray]] = {}
    pieces = [np.empty((0, 3), np.int32)]
    for part in parts:
        if id(part.storage) not in sources:
            sources[id(part.storage)] = len(sources), part.storage, _kept(part.storage, manifest, skip_first)
        number, _, kept = sources[id(part.storage)]
        vectors = np.flatnonzero(kept) if part.chosen is None else part.vector_numbers[part.own(kept)]
        if not len(vectors):
            continue
        apart = np.diff(vectors) != 1  # vectors that follow each other are read as one
        starts, stops = vectors[np.append(True, apart)], vectors[np.append(apart, True)] + 1
        counts = -((starts - stops) // longest)
        firsts = np.repeat(starts - (counts.cumsum() - counts) * longest, counts) + np.arange(counts.sum()) * longest
        lengths = np.minimum(longest, np.repeat(stops, counts) - firsts)
        pieces.append(np.column_stack([np.full(len(firsts), number), firsts, lengths]).astype(np.int32))
    return [source for _, source, *_ in sources.values()], np.concatenate(pieces)


def _fillings(pieces: np.ndarray, capacity: int) -> list[np.ndarray]:
    """The pieces for each filling of the buffer. All are about equally full, so the last mixes as well as the first."""
    ends, total = pieces[:, 2].cumsum(), pieces[:, 2].sum()
    return np.split(pieces, np.searchsorted(ends, np.linspace(0, total, -(-total // capacity) + 1)[1:-1], "right"))


def _fill(buffer: np.ndarray, sources: list[Storage], key: Key, pieces: np.ndarray) -> int:
    """Put the pieces into the buffer in their order, reading each source from front to back. Counts the vectors."""
    numbers, firsts, lengths = pieces.T
    places, order = lengths.cumsum() - lengths, np.lexsort((firsts, numbers))
    for own in filter(len, np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)):
        moves = np.column_stack([firsts[own], lengths[own], places[own]])
        sources[numbers[own[0]]].copy_to(buffer, key, moves.tolist())
    return int(lengths.sum())


def _drawn(buffer: np.ndarray, orders: Iterator[np.ndarray], total: int, size: int) -> Iterator[np.ndarray]:
    """Batches out of the buffer, which has new content for each of `orders`. A batch may span several.

    NumPy allocates them. With torch's aligned blocks the heap keeps taking fresh pages, at several times the cost.
    """
    order = np.empty(0, np.int64)
    for done in range(0, total, size):
        batch, filled = np.empty((min(size, total - done), buffer.shape[1]), np.uint8), 0
        while filled < len(batch):
            chosen, order = np.split(order if len(order) else next(orders), [len(batch) - filled])
            buffer.take(chosen, 0, batch[filled : filled + len(chosen)], mode="clip")  # any other mode copies twice
            filled += len(chosen)
        yield batch
