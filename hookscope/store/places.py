"""Where each vector of a run stands: in which row, at which token and in which message."""

from collections.abc import Sequence

import numpy as np

from hookscope.core.positions import Tokens
from hookscope.core.records import PREFIX
from hookscope.core.rows import Row
from hookscope.store.manifest import Manifest
from hookscope.store.parts import Part, join_notes, join_offsets, rows_of
from hookscope.store.shards import PLACES


def counted_from_end(tokens: Tokens) -> bool:
    """Tell whether a row's length says all there is to say of its vectors' places, so that no note is needed."""
    return tokens.name == "mean" or tokens.name.startswith("last")


def noted_places(row: Row, tokens: Tokens) -> str:
    """Write a row's note: "position:count:message" for each stretch of vectors that follow each other in a message.

    A mean has the position of its first token. The message is -1 outside any.
    """
    positions = row.first_positions(tokens.pooled)
    messages = row.messages_at(positions)
    starts = np.flatnonzero(np.append(True, (np.diff(positions) != 1) | (np.diff(messages) != 0)))
    counts = np.diff(starts, append=len(positions))
    return ",".join(map("{}:{}:{}".format, positions[starts], counts, messages[starts]))


def vector_places(parts: Sequence[Part], manifest: Manifest) -> dict[str, np.ndarray]:
    """Give each vector's `row` and, as far as they are known, its `position` and `message`, which is -1 outside any."""
    tokens, offsets = Tokens(manifest["tokens"]), join_offsets(parts)
    counts = np.diff(offsets)
    places = {"row": np.repeat(np.arange(len(counts)), counts)}
    if notes := join_notes([part.notes() for part in parts]).get(PLACES):
        firsts, sizes, messages = np.array([piece.split(":") for note in notes for piece in note.split(",")], int).T
        if not tokens.pooled:
            places["position"] = np.repeat(firsts - sizes.cumsum() + sizes, sizes) + np.arange(offsets[-1])
        if (messages >= 0).any() and (tokens.by_turns or not tokens.pooled):
            places["message"] = np.repeat(messages, sizes)
    elif tokens.whole_row or tokens.name.startswith(("last", "generated")):
        firsts = np.array([tokens.range(row[f"{PREFIX}tokens"])[0] for row in rows_of(parts)], int)
        places["position"] = np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
    return places
