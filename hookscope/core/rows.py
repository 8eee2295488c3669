"""A row: one prompt as tokens, with its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from hookscope.core.images import Images
from hookscope.core.positions import NO_TOKENS, Range, RowInfo
from hookscope.core.records import Record


@dataclass(kw_only=True)
class Row(RowInfo):
    ids: np.ndarray
    wanted: Range  # the tokens to read
    span: Range | None = None  # that the site `attention` looks at
    answer: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # to score; `ids` has all but its last
    rival: "Row | None" = None  # the same prompt with the answer that this one is held against
    record: Record = field(default_factory=dict)  # the user's columns
    added_columns: Record = field(default_factory=dict)  # ours
    as_text: tuple[str, ...] = ()  # what the chat template had no place for, and so got as plain text
    remarks: tuple[str, ...] = ()  # for a run's summary, which counts them. Each goes on from "3 rows"
    whole: str = ""  # for a truncated or a scanned row, a hash of its prompt as it came
    starts_message: bool = False  # whether what follows the prompt is a new message, and does not go on with its text
    images: Images | None = None
    scattered: np.ndarray | None = None  # the tokens to read, where they lie apart; `wanted` then only counts them
    turns: np.ndarray | None = None  # where each message has a mean of its own: how many tokens each has

    @property
    def wanted_tokens(self) -> Any:
        """An index into the row's tokens."""
        return slice(*self.wanted) if self.scattered is None else self.scattered

    @property
    def wanted_positions(self) -> np.ndarray:
        return np.arange(*self.wanted) if self.scattered is None else self.scattered

    @property
    def mean_sizes(self) -> np.ndarray:
        """Where the wanted tokens are averaged, how many of them go into each mean."""
        count = self.wanted[1] - self.wanted[0]
        return np.array([count] * (count > 0), np.int64) if self.turns is None else self.turns

    def vectors(self, pooled: bool) -> int:
        """Count the vectors that the row gives."""
        return len(self.mean_sizes) if pooled else self.wanted[1] - self.wanted[0]

    def first_positions(self, pooled: bool) -> np.ndarray:
        """Give the token at which each vector stands, or for a mean its first."""
        return self.wanted_positions[np.cumsum(self.mean_sizes) - self.mean_sizes if pooled else slice(None)]

    def ordinary_tokens(self, special_ids: Sequence[int]) -> np.ndarray:
        """Mask all tokens but the first and the special ones, whose states may dwarf all others."""
        return ~np.isin(self.ids, special_ids) & (np.arange(len(self.ids)) > 0)

    def input_hash(self) -> str:
        """Equal for rows that give the model the same input, are read at the same tokens and have the same answers."""
        read = self.wanted if self.scattered is None else self.scattered
        numbers = np.concatenate([self.ids, [-1], read, self.answer, self.rival.answer if self.rival else ()]).astype(
            "<i4"
        )
        return xxhash.xxh3_64_hexdigest(numbers.tobytes() + (self.images.digest.encode() if self.images else b""))

    def want(self, tokens: np.ndarray) -> None:
        """These tokens, in ascending order."""
        together = len(tokens) and tokens[-1] - tokens[0] == len(tokens) - 1
        self.wanted = (int(tokens[0]), int(tokens[-1]) + 1) if together else (0, len(tokens))
        self.scattered = None if together else tokens.astype(np.int32)

    @classmethod
    def of(cls, number: int, prompt: Sequence[int] | np.ndarray, answer: Sequence[int] | np.ndarray = ()) -> "Row":
        """Wanted are the tokens that predict the answer's, or without one the prompt's last."""
        ids = np.concatenate([prompt, answer[:-1]]).astype(np.int32) if len(answer) else np.asarray(prompt, np.int32)
        own = np.array(answer, np.int32) if len(answer) else NO_TOKENS
        return cls(number=number, prompt_length=len(prompt), ids=ids, wanted=(len(prompt) - 1, len(ids)), answer=own)

    def variant(self, number: int) -> "Row":
        """The same tokens as another row, for an intervention to tell apart."""
        return replace(self, number=number, rival=self.rival and self.rival.variant(number))

    @property
    def rival_rides_along(self) -> bool:
        """Whether the rival leads through the same tokens, so that the same logits serve both."""
        rival = self.rival
        return rival is not None and rival.prompt_length == self.prompt_length and np.array_equal(rival.ids, self.ids)

    @property
    def sides(self) -> list[tuple["Row", int]]:
        """The rows whose answers count in this one's metric, each with its sign."""
        return [(self, 1), (self.rival, -1)] if self.rival else [(self, 1)]


def vector_offsets(rows: Sequence[Row], pooled: bool = False) -> np.ndarray:
    """Give the place at which each row's vectors start among those of all, [rows + 1]."""
    return np.cumsum([0, *(row.vectors(pooled) for row in rows)], dtype=np.int64)
