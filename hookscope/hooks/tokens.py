"""Which tokens of a row are wanted, and where they lie in a tensor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hookscope.errors import HookscopeError

_NAMES = ("last", "mean", "all", "span", "span-last", "span-mean", "generated")


@dataclass(frozen=True)
class Tokens:
    """A token choice. Each is one range of a row's real tokens, kept whole or averaged."""

    name: str

    @classmethod
    def parse(cls, tokens: str | int) -> Self:
        name = f"last:{tokens}" if str(tokens).isdigit() else str(tokens)
        if name not in _NAMES and not re.fullmatch(r"last:[1-9]\d*", name):
            raise HookscopeError(f"Unknown token choice {tokens!r}. Choose from last:N, {', '.join(_NAMES)}.")
        return cls(name)

    @property
    def pooled(self) -> bool:
        return self.name.endswith("mean")

    @property
    def ragged(self) -> bool:
        """Whether a row may have several vectors."""
        return not self.name.endswith(("last", "mean"))

    @property
    def needs_span(self) -> bool:
        return self.name.startswith("span")

    def check_spans(self, given: bool) -> None:
        if given != self.needs_span:
            raise HookscopeError(
                "The token choices span, span-last and span-mean go together with a span for each row: "
                "spans= (--span-column). Give both or neither."
            )

    def range(self, length: int, span: Sequence[int] | None, place: str) -> tuple[int, int]:
        """The wanted tokens of a row of `length` real tokens. `span` is a pair of token positions."""
        start, stop = 0, length
        if self.needs_span:
            if not (is_pair(span) and span is not None and 0 <= span[0] < span[1] <= length):
                raise HookscopeError(
                    f"{place}: the span {span!r} is not in this row. Give (start, stop) within its {length} tokens."
                )
            start, stop = span
        if self.name.startswith("last:"):
            return max(0, stop - int(self.name[5:])), stop
        return (stop - 1, stop) if self.name.endswith(("last", "generated")) else (start, stop)


def is_pair(span: object) -> bool:
    return isinstance(span, tuple | list) and len(span) == 2 and all(isinstance(n, int | np.integer) for n in span)


class Pick:
    """Pairs of a token (an index into a flattened [batch, tokens]) and a slot (a row of some other tensor).

    With `weights`, a slot gets the weighted sum of its tokens.
    """

    def __init__(self, index: np.ndarray, slots: np.ndarray, weights: np.ndarray | None = None) -> None:
        order = np.argsort(index, kind="stable")
        self.index, self.slots = index[order], slots[order]
        self.weights = None if weights is None else weights[order]
        self._tensors: dict[torch.device, list[Tensor]] = {}

    @classmethod
    def of(cls, wanted: Sequence[np.ndarray], first_slots: Sequence[int] | np.ndarray, pooled: bool) -> Self:
        """From each row's wanted tokens and its first slot."""
        counts = np.array([len(tokens) for tokens in wanted])
        index, slots = np.concatenate(wanted), np.repeat(first_slots, counts)
        if pooled:
            return cls(index, slots, np.repeat(1 / counts, counts).astype(np.float32))
        return cls(index, slots + np.arange(len(index)) - np.repeat(counts.cumsum() - counts, counts))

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
                arrays = [self.index[order], slots, starts, self.weights[order]]
            self._tensors[device] = [torch.as_tensor(array, device=device) for array in arrays]
        return self._tensors[device]

    def gather(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Slots, and a copy of their values out of `flat`, [tokens, width]."""
        index, slots, *bags = self.on(flat.device)
        if not bags:
            return slots, flat.index_select(0, index)
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        starts, weights = bags[0], bags[1].to(flat.dtype)
        return slots, torch.nn.functional.embedding_bag(index, flat, starts, mode="sum", per_sample_weights=weights)


def slot_offsets(ranges: Sequence[tuple[int, int]], pooled: bool) -> np.ndarray:
    """Where each row's vectors start in the output, [rows + 1]."""
    return np.cumsum([0] + [1 if pooled else stop - start for start, stop in ranges])
