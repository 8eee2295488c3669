"""Changes to a model's computation: what each does, to which tokens, and from where on a row differs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from hookscope.core.errors import HookscopeError
from hookscope.core.hashing import value_hash
from hookscope.core.layers import Key
from hookscope.core.positions import Placement, Range, RowInfo, Span, checked_span
from hookscope.hooks.placed import Placed
from hookscope.model.split import Team


class IsRandom(Exception):
    """An edit has turned out to draw at random, and from now on keeps its rows apart. The work must start again."""


@dataclass(frozen=True)
class Fork:
    """From this token and this block on, a row is computed apart from all rows that lack the same fork."""

    token: int
    block: int  # counted from 0
    cause: Hashable


@dataclass(eq=False, kw_only=True)
class Intervention(ABC):
    """A list in any field has an entry for each row that is served; anything else serves all alike."""

    spans: Span | list[Span] | None = None
    rows: range | None = None  # the rows that it serves; None for all

    @property
    @abstractmethod
    def name(self) -> str:
        """For messages."""

    @property
    def description(self) -> str:
        """What it does and where, in a few words, as a run's manifest lists it."""
        return self.name

    @property
    @abstractmethod
    def first_block(self) -> int:
        """The first whose input or work it changes, counted from 0."""

    @abstractmethod
    def place(self, placements: Sequence[Placement], size: int) -> Placed:
        """What is to be done in a call of `size` tokens that holds these rows."""

    @abstractmethod
    def fork(self, row: RowInfo) -> Fork | None:
        """Where a row that it serves first differs, if that can set it apart from another."""

    @property
    def settings(self) -> list[Any]:
        """All that says what it does, by which a resumed run notices another edit."""
        return [type(self), {name: value for name, value in vars(self).items() if not name.startswith("_")}]

    @property
    def digest(self) -> str:
        """For processes to compare. Their own functions may differ in what they hold, so those do not count."""
        return value_hash([{name: one for name, one in self.settings[1].items() if not callable(one)}])

    @property
    def is_random(self) -> bool:
        """As far as is known so far."""
        return False

    @property
    def targets(self) -> dict[Key, str | None]:
        """Where it places edits, so that hooks are there. Each key that came from a glob has its module's name."""
        return {}

    @property
    def serves_any_prompt(self) -> bool:
        """Whether it needs to know nothing of the rows beforehand."""
        return self.spans is None and not self.counts() and not self.needs_roles

    @property
    def needs_roles(self) -> bool:
        """Whether a row has to say which of its tokens are whose."""
        return False

    def acts_in(self, blocks: Sequence[int]) -> bool:
        """False only saves the work of placing it."""
        return True

    def for_gradients(self, passes_through: bool) -> "Intervention":
        """As the backward pass is to get it. `passes_through` says whether a gradient before it is wanted."""
        return self

    def for_one_call(self, team: Team) -> "Intervention":
        """As the engine is to get it. One that learns something during a call gives a copy."""
        return self

    def stand_in(self) -> "Intervention | None":
        """Where it runs the user's code, which may read what no hash sees: the same edit of every token."""
        return None

    def serves(self, number: int) -> bool:
        return self.rows is None or number in self.rows

    def entry(self, number: int) -> int:
        return number - (self.rows.start if self.rows else 0)

    def given_span(self, number: int) -> Span | None:
        """None for a row past the list, which `check_count` reports once the rows are counted."""
        if not isinstance(self.spans, list):
            return self.spans
        return self.spans[self.entry(number)] if self.entry(number) < len(self.spans) else None

    def span(self, row: RowInfo) -> Range | None:
        given = self.given_span(row.number)
        if given in row.located_spans:
            return row.located_spans[given]
        if isinstance(given, str):
            raise HookscopeError(
                f"Row {row.number}: hookscope does not see the text of your own calls, so it cannot find the span "
                f"{given!r:.80}. Give (start, stop) of real tokens."
            )
        return given

    def counts(self) -> dict[str, int]:
        """The length of each list that needs an entry a row."""
        return {"spans": len(self.spans)} if isinstance(self.spans, list) else {}

    def has_entries_for(self, number: int) -> bool:
        return all(self.entry(number) < count for count in self.counts().values())

    def check_count(self, rows: int) -> None:
        for what, count in self.counts().items():
            if self.rows is None and count != rows:
                raise HookscopeError(
                    f"{self.name} has {count} {what}, but there are {rows} rows, so row {min(count, rows)} has no "
                    "match. Give one for each row."
                )

    def check_row(self, row: RowInfo, length: int, place: str) -> None:
        """`length` counts the tokens that are known: the prompt's, and those of an answer to score."""
        if (span := self.span(row)) is not None:
            checked_span(span, length, place)


def place_all(interventions: Sequence[Intervention], placements: Sequence[Placement], size: int) -> Placed:
    each = [one.place(placements, size) for one in interventions]
    return Placed(
        [edit for one in each for edit in one.edits], [closed for one in each for closed in one.attention_edits]
    )
