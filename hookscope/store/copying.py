"""Copy rows that exist already, in memory or in another run, into a new file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hookscope.store.manifest import Manifest
from hookscope.store.parts import Part
from hookscope.store.shards import TensorFile, widths
from hookscope.store.writer import RunWriter


def write_part(writer: RunWriter, number: int, first_row: int, part: Part) -> None:
    about = part.rows(), part.offsets(), part.token_ids(), part.ids_sha256, part.notes()
    with writer.shard(number, first_row, *about) as file:
        copy_tensors([part], file, writer.manifest)


def join_ids(pieces: Sequence[Any]) -> np.ndarray | None:
    """Join arrays of token ids into one, or give None if any of them is not known."""
    return None if any(ids is None for ids in pieces) else np.concatenate([np.empty(0, np.int64), *pieces])


def copy_tensors(parts: Sequence[Part], file: TensorFile, manifest: Manifest) -> None:
    start = 0
    for part in parts:
        part.storage.check_whole()
        for key in widths(manifest):
            file.write(key, start, part.own(part.storage.read(key)))
        start += part.vectors
