"""Read a run's vectors for an analysis, and refuse a run that does not suit it."""

from typing import Any

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.identity import Identity, difference, identity_of
from hookscope.core.layers import Key
from hookscope.store.activations import Activations, holds_gradients
from hookscope.store.finite import first_non_finite
from hookscope.store.parts import join_notes, join_offsets, own_vectors, select_rows
from hookscope.store.shards import INPUTS, SHARD_BYTES


def require_run(acts: Any, what: str) -> None:
    if not isinstance(acts, Activations):
        several = isinstance(acts, list | tuple) and all(isinstance(one, Activations) for one in acts)
        remedy = "Join them with hookscope.concat(runs)." if several else "Give what extract or load gave."
        raise HookscopeError(f"{what} takes one run, not a {type(acts).__name__}. {remedy}")


def require_states(acts: Activations, model: Identity, what: str) -> None:
    """Refuse gradients, and the states of any other model."""
    if holds_gradients(acts):
        raise HookscopeError(f"{what} takes states, and this run holds gradients. Give what extract gave.")
    if change := difference(identity_of(acts.manifest), model):
        raise HookscopeError(f"These states are from another model: {change}. Extract them from this one.")


def one_vector_a_row(acts: Activations, what: str) -> None:
    require_run(acts, what)
    if acts.manifest["ragged"]:
        raise HookscopeError(
            f"{what} needs one vector a row, and this run has several. Capture with tokens last or mean."
        )


def read_vectors(acts: Activations, key: Key, rows: np.ndarray | None = None) -> np.ndarray:
    """Copy one layer, or some rows' vectors in it, as float32. A value that is not finite is an error."""
    parts = acts._parts if rows is None else select_rows(acts._parts, rows)
    result = own_vectors(parts, acts.manifest, [key])[key].float()
    if first_non_finite(key, result, np.arange(len(result)), join_offsets(parts), 0):
        numbers = np.repeat(np.arange(len(acts)) if rows is None else rows, np.diff(join_offsets(parts)))
        raise HookscopeError(str(first_non_finite(key, result, numbers, np.arange(len(acts) + 1), 0)))
    return result.numpy()


def input_hashes(acts: Activations, uncut: bool = False) -> list[str] | None:
    """Give a hash of each row's input and of the tokens that were read, or None where the run does not know all.

    With `uncut`, give that of a truncated row's whole prompt, and an empty text for any other row.
    """
    hashes = join_notes([part.notes() for part in acts._parts]).get(INPUTS)
    return hashes and [both[16:] if uncut else both[:16] for both in hashes]


def last_vectors(acts: Activations, key: Key, rows: np.ndarray | None = None) -> np.ndarray:
    """Read each row's last vector in one layer, as float32. About a shard is held at a time."""
    rows = np.arange(len(acts)) if rows is None else rows
    sizes = np.diff(join_offsets(acts._parts))[rows]
    shards = sizes.cumsum() * 4 * acts.manifest["sites"][key[0]]["width"] // SHARD_BYTES
    parts = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(shards)) + 1)
    return np.concatenate([read_vectors(acts, key, rows[own])[sizes[own].cumsum() - 1] for own in parts])
