"""Refuse rows of ids that were padded and came without their mask."""

from functools import cached_property

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.data.reading import MASK
from hookscope.model.loading import ModelSource


class PaddingCheck:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._lengths: set[int] = set()
        self._suspect: str | None = None  # the place of the first row that looks padded
        self._is_sure = False  # a single row may well have its start or its end token twice

    def note(self, ids: np.ndarray, place: str) -> None:
        self._lengths.add(len(ids))
        if self._suspect is None and _ends_in(self._pads, 2, ids):
            self._suspect = place
        self._is_sure = self._is_sure or _ends_in({self._pad}, 2, ids) or _ends_in(self._pads, 3, ids)

    def refuse_if_padded(self, rows: int) -> None:
        if self._suspect and len(self._lengths) == 1 and (self._is_sure or rows > 1):
            raise HookscopeError(
                f"{self._suspect}: all rows of ids have one length, and this one starts or ends with several pads. "
                f"Give the tokenizer's whole batch, with its {MASK!r}, or tokenise without padding."
            )

    @cached_property
    def _pad(self) -> int | None:
        return getattr(self._source.outline.config, "pad_token_id", None)

    @cached_property
    def _pads(self) -> set[int | None]:
        """Many tokenizers are told to pad with their end token."""
        return {self._pad, *self._source.known_special_ids}


def _ends_in(tokens: set[int | None], times: int, ids: np.ndarray) -> bool:
    """Whether one of them stands that many times at either end."""
    ends = (ids[:times], ids[-times:]) if len(ids) > times else ()
    return any(end[0] in tokens and bool((end == end[0]).all()) for end in ends)
