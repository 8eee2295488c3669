"""Where each line of a result about tokens stands, and the text around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from hookscope.analysis.plots import label_tokens
from hookscope.core.errors import HookscopeError
from hookscope.core.rows import Row
from hookscope.pages.shading import Panel, Shaded, notebook_view
from hookscope.store.activations import Activations
from hookscope.text.decoding import decoded, token_labels, token_pieces, token_ranges

UNKNOWN = -1
MOST_LABELS = 48  # tokens along an axis
_MOST_PANELS, _MOST_TOKENS = 12, 20_000  # in a notebook


@dataclass
class Lines:
    """A line is about one token, or about a mean. Row i has the lines `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray
    position: np.ndarray
    message: np.ndarray
    role: np.ndarray  # of texts, with None outside any message
    token_id: np.ndarray
    texts: list[tuple[np.ndarray, np.ndarray]]  # for each row its tokens, and the line of each
    tokenizer: Any

    @classmethod
    def of_rows(cls, rows: Sequence[Row], tokenizer: Any, pooled: bool = False, ahead: int = 0) -> Self:
        """Make the lines of the rows' wanted tokens, or of the tokens that lie `ahead` of those."""
        columns, texts, first = [], [], 0
        for row in rows:
            positions, lines = row.first_positions(pooled) + ahead, np.full(len(row.ids) + 1, UNKNOWN, np.int32)
            numbers = first + np.arange(len(positions))
            lines[row.wanted_positions + ahead] = numbers.repeat(row.mean_sizes) if pooled else numbers
            roles = np.array([*(text.role for text in row.roles or ()), None], object)[row.texts_at(positions)]
            messages, ids = row.messages_at(positions), np.append(row.ids, UNKNOWN)[positions]
            if pooled and len(positions):  # a mean has a message or a role only where all its tokens have the same
                whole = np.split(row.wanted_positions, np.cumsum(row.mean_sizes)[:-1])
                messages[[len(set(row.messages_at(tokens))) > 1 for tokens in whole]] = UNKNOWN
                roles[[len(_roles_at(row, tokens)) > 1 for tokens in whole]] = None
                positions = ids = np.full(len(positions), UNKNOWN)
            columns.append((positions, messages, roles, ids))
            texts.append((row.ids, lines[:-1]))
            first += len(positions)
        position, message, role, token_id = map(np.concatenate, zip(*columns))
        offsets = np.cumsum([0, *(len(positions) for positions, *_ in columns)])
        return cls(offsets, position, message, role, token_id, texts, tokenizer)

    @classmethod
    def of_run(cls, acts: Activations, chosen: np.ndarray, tokenizer: Any) -> Self:
        """Make the lines of a run's chosen vectors, as far as it knows their places."""
        known = acts.vectors().iloc[chosen].reindex(columns=["row", "position", "message", "token_id"])
        row, position, message, ids = known.astype("Int64").to_numpy(np.int64, na_value=UNKNOWN).T
        offsets = np.searchsorted(row, np.arange(len(acts) + 1))
        lines = np.split(np.arange(len(row)), offsets[1:-1])
        texts = [(ids[own][ids[own] != UNKNOWN], own[ids[own] != UNKNOWN]) for own in lines]
        return cls(offsets, position, message, np.full(len(row), None), ids, texts, tokenizer)

    def __len__(self) -> int:
        return len(self.position)

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def row(self) -> np.ndarray:
        return np.repeat(np.arange(self.rows), np.diff(self.offsets))

    @property
    def one_a_row(self) -> bool:
        """Whether no row has several lines, so that a plot shows all rows."""
        return bool((np.diff(self.offsets) <= 1).all())

    def of_row(self, row: int) -> slice:
        if not isinstance(row, int | np.integer) or not -self.rows <= row < self.rows:
            raise HookscopeError(f"There is no row {row!r}: these count from 0 to {self.rows - 1}.")
        start, stop = self.offsets[row % self.rows :][:2]
        if start == stop:
            raise HookscopeError(f"Row {row} has none of the chosen tokens. Give another as row=.")
        return slice(start, stop)

    def curve_style(self, lines: slice) -> dict[str, Any]:
        """Give the keywords for a curve over these lines. Those of different rows are not joined."""
        few = len(self.position[lines]) <= 200
        return {"marker": "." * (few or self.one_a_row), "linewidth": 0 if self.one_a_row else 1 if few else 0.5}

    def frame(self) -> pd.DataFrame:
        """Give each line's row, position, message, role and token."""
        numbers = {name: getattr(self, name) for name in ("position", "message")}
        known = {name: pd.arrays.IntegerArray(one.astype(np.int64), one == UNKNOWN) for name, one in numbers.items()}
        if (self.position != UNKNOWN).all():
            known["position"] = self.position.astype(np.int64)
        return pd.DataFrame({"row": self.row, **known, "role": self.role, "token": self.tokens})

    @cached_property
    def tokens(self) -> np.ndarray:
        """Each line's token as text. One that holds a part of a character shows that character."""
        names = token_names(self.tokenizer, self.token_id)
        broken = [line for line, name in enumerate(names) if isinstance(name, str) and "\ufffd" in name]
        for ids, lines in (self.texts[row] for row in np.unique(self.row[broken])):
            names[lines[lines >= 0]] = np.array(token_labels(self.tokenizer, ids.tolist()), object)[lines >= 0]
        return names

    def label(self, axes: Any, lines: slice | np.ndarray) -> None:
        """Label the x axis of a plot that has these lines at 0, 1, ..."""
        if (by_row := isinstance(lines, slice) and self.one_a_row) or (self.position[lines] == UNKNOWN).all():
            numbers = (self.row if by_row else self.message)[lines]
            label_tokens(axes.xaxis, [str(number) for number in numbers], numbers, 20)
            axes.set_xlabel("Row" if by_row else "Message")
            return
        positions = self.position[lines]
        texts = [f"({place})" if token is None else str(token) for token, place in zip(self.tokens[lines], positions)]
        label_tokens(axes.xaxis, texts, positions, MOST_LABELS)
        axes.tick_params("x", rotation=90 * (len(texts) <= MOST_LABELS))
        axes.set_xlabel("Token" if len(texts) <= MOST_LABELS else "Position")

    def view(self, intro: str, series: Sequence[tuple[str, Callable[[int], tuple[str, str]]]]) -> str:
        """Show the first rows' texts, once for each of `series`: a name, and what gives a line's colour and note."""
        panels, room, shown = list[Panel](), _MOST_TOKENS, 0
        while shown < self.rows and (not shown or (len(panels) + len(series) <= _MOST_PANELS and room > 0)):
            ids, lines = self.texts[shown]
            start = (
                max(0, min(int((lines >= 0).argmax()) - 200, len(ids) - _MOST_TOKENS // len(series))) if len(ids) else 0
            )
            part = slice(start, start + _MOST_TOKENS // len(series))
            texts = pieces_of(self.tokenizer, ids[part], start > 0)
            cut = f"tokens {start:,} to {start + len(texts) - 1:,} of {len(ids):,}" * (len(texts) < len(ids))
            known = np.where(lines[part] >= 0, self.position[lines[part]], UNKNOWN)
            for gap in np.flatnonzero((known[:-1] >= 0) & (np.diff(known) > 1)):  # a run may hold only some tokens
                texts[gap] += " … "
            for name, shade in series:
                pieces = [Shaded(text, *(shade(line) if line >= 0 else ())) for text, line in zip(texts, lines[part])]
                panels.append(Panel(f"Row {shown}{name and ', '}{name}", [Shaded(cut)] if cut else [], pieces))
            room, shown = room - len(texts) * len(series), shown + 1
        more = f" These are the first {shown} of {self.rows:,} rows; frame() has all." * (shown < self.rows)
        return notebook_view(intro + more, panels)


def pieces_of(tokenizer: Any, ids: np.ndarray, after_text: bool = False) -> list[str]:
    """Cut the text of these tokens into what each adds. Without a tokenizer, that is its id."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    return token_pieces(*token_ranges(tokenizer, ids.tolist(), skip_special=False, after_text=after_text))


def token_names(tokenizer: Any, ids: np.ndarray) -> np.ndarray:
    """Give each token as the text that it adds, or as its id where there is no tokenizer. An unknown one is None."""

    def name(token: int) -> Any:
        if token == UNKNOWN or tokenizer is None:
            return None if token == UNKNOWN else token
        return decoded(tokenizer, [token], skip_special=False, after_text=True)

    distinct, places = np.unique(ids, return_inverse=True)
    return np.array([name(token) for token in distinct.tolist()], object)[places].reshape(ids.shape)


def _roles_at(row: Row, positions: np.ndarray) -> set[str | None]:
    return {row.roles[place].role if row.roles and place >= 0 else None for place in np.unique(row.texts_at(positions))}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
