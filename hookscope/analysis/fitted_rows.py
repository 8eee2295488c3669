"""Know the rows that a probe was fitted on, by hashes, and choose harmless rows for its fit."""

import numpy as np
import xxhash

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Tokens
from hookscope.core.rows import Row
from hookscope.store.activations import Activations
from hookscope.store.vectors import input_hashes, require_run


def hashes_of_run(acts: Activations) -> np.ndarray | None:
    """Hash each row, or give None for a run that does not know its inputs. A truncated row counts as its whole."""
    if _by_texts(acts.manifest["tokens"]) and acts.token_ids is not None:
        hashes = list(map(_hash_of_ids, np.split(acts.token_ids.numpy(), acts.offsets.numpy()[1:-1])))
    elif inputs := input_hashes(acts):
        hashes = [int(digest, 16) for digest in inputs]
    else:
        return None
    wholes = input_hashes(acts, uncut=True) or [""] * len(hashes)
    return np.array([int(whole, 16) if whole else read for read, whole in zip(hashes, wholes)], np.uint64)


def hash_of_row(row: Row, tokens: str | None) -> int:
    """Hash a row as `hashes_of_run` would, in a run of these tokens."""
    if tokens and _by_texts(tokens):
        ranges = Tokens(tokens).of_roles(row) if row.roles else []
        return _hash_of_ids(np.concatenate([row.ids[:0], *(row.ids[slice(*text)] for text in ranges)]))
    return int(row.input_hash(), 16)


def half_of(harmless: Activations, labelled: Activations, seed: int) -> Activations:
    """Draw half of the different harmless rows. One that is among the labelled rows keeps its label there."""
    require_run(harmless, "harmless=")
    if (hashes := hashes_of_run(harmless)) is None:
        raise HookscopeError("The harmless run does not know its inputs, so no scan could leave them out. Extract it.")
    distinct, places = np.unique(hashes, return_index=True)
    known = hashes_of_run(labelled)
    places = places if known is None else places[~np.isin(distinct, known)]
    if len(places) < 2:
        raise HookscopeError("harmless= needs at least two different rows that are not among the labelled ones.")
    return harmless.select(np.sort(np.random.default_rng(seed).permutation(places)[: len(places) // 2]))


def _by_texts(tokens: str) -> bool:
    """Where roles are read, only their tokens are hashed. A template may put the day's date into the rest."""
    return bool(Tokens(tokens).roles) and Tokens(tokens).token_by_token


def _hash_of_ids(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<i4").tobytes())
