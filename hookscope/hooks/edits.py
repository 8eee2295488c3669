"""A change to the residual stream at one layer, and the tokens that it touches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookscope.errors import HookscopeError
from hookscope.hooks.tokens import Pick


@dataclass(eq=False)
class Edit:
    layer: int
    values: Tensor  # [hidden], or [rows, hidden]
    replace: bool  # else add
    everywhere: bool  # else the prompt's last token alone
    scale: float = 1.0
    first_row: int | None = None  # if set, `values` serves the rows from this one on, and no others

    @property
    def per_row(self) -> bool:
        return self.values.ndim == 2

    def covers(self, row: int) -> bool:
        return self.first_row is None or 0 <= row - self.first_row < len(self.values)

    def check_rows(self, rows: int) -> None:
        if self.per_row and self.first_row is None and len(self.values) != rows:
            raise HookscopeError(
                f"The edit at layer {self.layer} has {len(self.values)} vectors, but there are {rows} rows. "
                "Give one vector, or one for each row."
            )

    def check_width(self, hidden: int) -> None:
        if self.values.shape[-1] != hidden:
            raise HookscopeError(
                f"The vector for layer {self.layer} has width {self.values.shape[-1]}, but the model's residual "
                f"stream has width {hidden}. Take the vector from this model."
            )

    def locate(self, paths: Sequence[np.ndarray], anchors: Sequence[int | None], rows: Sequence[int]) -> Pick:
        """The tokens to change, each with its row of `values`.

        `paths` has each row's real tokens, `anchors` the place in that path of the prompt's last token.
        """
        index, slots = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for path, anchor, row in zip(paths, anchors, rows):
            if self.covers(row) and (self.everywhere or anchor is not None):
                index.append(path if self.everywhere else path[anchor : anchor + 1])  # type: ignore[operator]
                slots.append(np.full(len(index[-1]), row - (self.first_row or 0) if self.per_row else 0))
        tokens, first = np.unique(np.concatenate(index), return_index=True)  # rows may share a token
        return Pick(tokens, np.concatenate(slots)[first])

    def apply(self, state: Tensor, pick: Pick) -> Tensor:
        """A changed copy of `state`, [batch, tokens, hidden]."""
        self.check_width(state.shape[-1])
        if self.scale == 0 or not len(pick):
            return state
        index, slots = pick.on(state.device)
        values = torch.atleast_2d(self.values).to(state.device)[slots]
        flat = state.flatten(0, 1)
        if not self.replace:
            values = flat[index] + self.scale * values
        return flat.index_copy(0, index, values.to(state.dtype)).view_as(state)
