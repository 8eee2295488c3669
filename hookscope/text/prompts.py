"""A prompt as a caller gives it, with all that goes with it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hookscope.core.errors import HookscopeError
from hookscope.core.rows import Record, check_columns
from hookscope.text.conversations import is_conversation
from hookscope.text.message_formats import as_list, plain


@dataclass
class Prompt:
    value: Any  # text, a conversation or token ids
    place: str  # for messages
    record: Record = field(default_factory=dict)
    span: Any = None  # text, or a pair of token positions
    answer: Any = None  # text or token ids, to be scored
    assembled: bool = False  # a plain text that hookscope made of messages, whose control tokens stay text
    rival: Any = None  # another answer, which `answer` is held against
    settings: Record = field(default_factory=dict)  # the columns that may give a conversation its system and tools


def zip_prompts(prompts: Iterable[Any] | str, **beside: Iterable[Any] | None) -> Iterator[Prompt]:
    """`beside` may have `spans`, `records`, `answers` and `against`, each with an entry for every prompt."""
    given = {"prompts": prompts, **{name: values for name, values in beside.items() if values is not None}}
    if hasattr(given.get("records"), "columns"):  # a DataFrame would give its columns' names
        given["records"] = given["records"].to_dict("records")  # type: ignore[union-attr]
    for name, values in given.items():
        if not isinstance(values, Iterable):
            raise HookscopeError(f"{name} is a list with an entry for each row, not {values!r:.60}.")
    columns, missing = (
        [[values] if isinstance(values, str | Mapping) else values for values in given.values()],
        object(),
    )
    for number, entries in enumerate(itertools.zip_longest(*columns, fillvalue=missing)):
        row = dict(zip(given, entries))
        if ended := [name for name, entry in row.items() if entry is missing]:
            longer = next(name for name in row if name not in ended)
            raise HookscopeError(
                f"Row {number}: {ended[0]} ends after {number} rows, and {longer} goes on. Give lists of one length."
            )
        value = row["prompts"]
        record: Record = {"prompt": value} if isinstance(value, str) else {}
        if is_conversation(plain(value)):
            record = dict(value) if isinstance(value, Mapping) else {"messages": as_list(value)}
        place = f"Row {number}"
        record |= check_columns(row.get("records", {}), place)
        answer, rival = ("" if name in row and row[name] is None else row.get(name) for name in ("answers", "against"))
        yield Prompt(value, place, record, row.get("spans"), answer, rival=rival)
