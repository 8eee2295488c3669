"""Which tokens of a row are meant, and where they lie in a tensor. Reads and interventions share this."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError

Range = tuple[int, int]  # start and stop, among a row's real tokens
Span = Range | str

OPEN_END = 1 << 62  # the stop of a range that takes in all later tokens, generated ones too
NO_TOKENS = np.empty(0, np.int32)  # one for all rows, which makes them quicker to build and to spool
ROLES = ("system", "user", "assistant", "tool", "thought", "call")
READABLE: tuple[str, ...] = (
    "last",
    "mean",
    "all",
    "after-first",
    "after-first-mean",
    "span",
    "span-last",
    "span-mean",
    "image",
)
READABLE += ("generated", *ROLES)
EDITABLE = ("all", "after-first", "last", "span", "span-last", "from-last", *ROLES)


class RoleText(NamedTuple):
    """One text of a conversation, among a row's tokens."""

    role: str
    tokens: Range
    message: int  # its place in the conversation, from 0


@dataclass(frozen=True)
class Tokens:
    """A token choice: one range of a row's real tokens, or the texts of some roles. They are kept or averaged."""

    name: str

    @classmethod
    def parse(cls, tokens: str | int, choices: Collection[str] = READABLE) -> Self:
        found = cls(f"last:{tokens}" if str(tokens).isdigit() else str(tokens))
        by_role = found.roles and ROLES[0] in choices and ("mean" in choices or not found.pooled)
        if not by_role and found.name not in choices and not re.fullmatch(r"last:[1-9]\d*", found.name):
            endings = "-last, -mean or -turns" if "mean" in choices else "-last"
            roles = f" Roles may be joined, as in user,tool, and may end in {endings}." if ROLES[0] in choices else ""
            raise HookscopeError(f"Unknown token choice {tokens!r}. Choose from last:N, {', '.join(choices)}.{roles}")
        return found

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """None for a choice by position."""
        names = tuple(name.strip() for name in re.sub("-(last|mean|turns)$", "", self.name).split(","))
        return names if set(names) <= set(ROLES) else ()

    @property
    def pooled(self) -> bool:
        return self.name.endswith(("mean", "turns"))

    @property
    def by_turns(self) -> bool:
        """Whether each message has a mean of its own."""
        return self.name.endswith("turns")

    @property
    def whole_row(self) -> bool:
        """Whether every token is taken, whoever wrote it, with or without the row's first."""
        return self.name in ("all", "after-first")

    @property
    def skips_first(self) -> bool:
        return self.name.startswith("after-first")

    @property
    def ragged(self) -> bool:
        """Whether a row may have several vectors."""
        return not self.name.endswith(("last", "mean"))

    @property
    def token_by_token(self) -> bool:
        """Whether a row may have several vectors, each of which stands at one token."""
        return self.ragged and not self.pooled

    @property
    def needs_span(self) -> bool:
        return self.name.startswith("span")

    def check_spans(self, given: bool) -> None:
        if given != self.needs_span:
            raise HookscopeError(
                "The token choices span, span-last and span-mean go together with a span for each row: "
                "spans= (--span-column). Give both or neither."
            )

    def range(self, prompt_length: int, span: Range | None = None) -> Range:
        """The tokens that are meant. A range that goes on past the prompt stops at OPEN_END."""
        if span is not None and self.needs_span:
            return (span[1] - 1, span[1]) if self.name == "span-last" else span
        if self.name.startswith("last:"):
            return max(0, prompt_length - int(self.name.removeprefix("last:"))), prompt_length
        if self.name in ("last", "generated"):
            return prompt_length - 1, prompt_length
        return prompt_length - 1 if self.name == "from-last" else int(self.skips_first), OPEN_END

    def range_in_prompt(self, length: int, span: Range | None = None) -> Range:
        start, stop = self.range(length, span)
        return start, min(stop, length)

    def edited(self, row: "RowInfo", span: Range | None = None) -> list[Range]:
        """The tokens that an edit changes, in their order. New tokens are the assistant's."""
        if not self.roles:
            return [self.range(row.prompt_length, span)]
        return self.of_roles(row) + [(row.prompt_length, OPEN_END)] * ("assistant" in self.roles and self.ragged)

    def of_roles(self, row: "RowInfo") -> list[Range]:
        """For a choice by role: the tokens of each text in the prompt, in their order."""
        if row.roles is None:
            raise HookscopeError(
                f"Row {row.number}: tokens={self.name!r} needs the conversation, and here hookscope sees only its "
                "tokens. Use hookscope's extract, score or generate, or choose tokens by position."
            )
        ranges = [text.tokens for text in row.roles if text.role in self.roles]
        return [(stop - 1, stop) for _, stop in ranges[-1:]] if self.name.endswith("-last") else ranges


def is_pair(span: object) -> bool:
    values = span.tolist() if isinstance(span, np.ndarray | Tensor) else span
    return (
        isinstance(values, tuple | list) and len(values) == 2 and all(isinstance(n, int | np.integer) for n in values)
    )


def checked_span(span: object, length: int, place: str) -> Range:
    if is_pair(span):
        start, stop = map(int, span)  # type: ignore[call-overload]
        if 0 <= start < stop <= length:
            return start, stop
    raise HookscopeError(
        f"{place}: the span {span!r} is not in this row. Give (start, stop) within its {length} tokens."
    )


@dataclass(kw_only=True)
class RowInfo:
    """What an intervention needs to know of a row."""

    number: int
    prompt_length: int  # an answer or generated tokens may follow
    # Where the interventions' spans are: pieces of text, and pairs that truncation may have moved.
    located_spans: dict[Span, Range] = field(default_factory=dict)
    cut: np.ndarray = field(default_factory=lambda: NO_TOKENS)  # the positions that truncation removed
    roles: list[RoleText] | None = None  # each text of a conversation, where those are needed

    def after_cut(self, position: int) -> int:
        """Callers count positions in the row as they gave it. For a token that is gone, the next that stays."""
        return position - int(np.searchsorted(self.cut, position))

    def texts_at(self, positions: np.ndarray) -> np.ndarray:
        """Give the place in `roles` of each position's text, or -1 for a token that is in none."""
        bounds = np.ravel([text.tokens for text in self.roles or ()])
        passed = np.searchsorted(bounds, positions, "right")
        return np.where(passed % 2, passed // 2, -1)

    def messages_at(self, positions: np.ndarray) -> np.ndarray:
        """Give the number of each position's message, or -1 for a token that is in none."""
        return np.array([*(text.message for text in self.roles or ()), -1])[self.texts_at(positions)]


class Path(Protocol):
    """For some consecutive tokens of a row, their indices in a flattened [batch, tokens]."""

    def __len__(self) -> int: ...
    def __getitem__(self, positions: slice, /) -> np.ndarray: ...


@dataclass
class Placement:
    """Where a row is in one call of the model."""

    row: RowInfo
    path: Path
    first: int = 0  # the position of the path's first token; those before are in a cache

    def between(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """Those of the positions that this call has: the first of them, and the indices of all."""
        start = max(start, self.first)
        return start, self.path[start - self.first : max(0, min(stop - self.first, len(self.path)))]


class Indices:
    """Whole numbers, copied to each device once."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.int64, copy=False)  # NumPy 1 on Windows makes int32, which torch refuses
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = uploaded(self.values, device)
        return self._copies[device]

    def at(self, index: Any) -> Any:
        """An array for an array, and a tensor for a tensor."""
        return self.on(index.device)[index] if isinstance(index, Tensor) else self.values[index]


class Pick:
    """Pairs of a token (an index into a flattened [batch, tokens]) and a slot (a row of some other tensor).

    With `weights`, a slot gets the weighted sum of its tokens.
    """

    def __init__(self, index: np.ndarray, slots: np.ndarray, weights: np.ndarray | None = None) -> None:
        order = np.argsort(index, kind="stable")
        self.index, self.slots = index[order].astype(np.int64), slots[order].astype(np.int64)
        self.weights = None if weights is None else weights[order]
        self._tensors: dict[torch.device, list[Tensor]] = {}

    @classmethod
    def of(cls, wanted: Sequence[np.ndarray], first_slots: Sequence[int] | np.ndarray, pooled: bool) -> Self:
        """From each row's wanted tokens and its first slot."""
        counts = np.array([len(tokens) for tokens in wanted])
        index, slots = np.concatenate(wanted), np.repeat(first_slots, counts)
        if pooled:
            return cls(index, slots, np.repeat(1 / counts, counts).astype(np.float32))
        place_in_row = np.arange(len(index)) - np.repeat(counts.cumsum() - counts, counts)
        return cls(index, slots + place_in_row)

    def __len__(self) -> int:
        return len(self.index)

    def within(self, tokens: np.ndarray) -> "Pick":
        """The same pairs, for a tensor that holds only `tokens` (ascending)."""
        near = np.arange(*np.searchsorted(self.index, [tokens[0], tokens[-1] + 1]))
        places = np.searchsorted(tokens, self.index[near])
        present = tokens[places] == self.index[near]
        kept = near[present]
        return Pick(places[present], self.slots[kept], None if self.weights is None else self.weights[kept])

    def on(self, device: torch.device) -> list[Tensor]:
        """Index and slots, copied to each device once. With weights: also the bags of `embedding_bag`."""
        if device not in self._tensors:
            arrays = [self.index, self.slots]
            if self.weights is not None:
                order = np.argsort(self.slots, kind="stable")
                slots, starts = np.unique(self.slots[order], return_index=True)
                arrays = [self.index[order], slots, starts.astype(np.int64), self.weights[order]]
            self._tensors[device] = [uploaded(array, device) for array in arrays]
        return self._tensors[device]

    def gather(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Slots, and a copy of their values out of `flat`, [tokens, width]."""
        index, slots, *bags = self.on(flat.device)
        if not bags:
            return slots, flat.index_select(0, index)
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        starts, weights = bags[0], bags[1].to(flat.dtype)
        return slots, torch.nn.functional.embedding_bag(index, flat, starts, mode="sum", per_sample_weights=weights)


def slot_offsets(ranges: Sequence[Range], pooled: bool) -> np.ndarray:
    """Where each row's vectors start in the output, [rows + 1]."""
    return np.cumsum([0] + [1 if pooled else stop - start for start, stop in ranges], dtype=np.int64)
