"""What a probe is to predict: a column or a list, as classes or as numbers."""

import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.records import PREFIX, Record
from hookscope.data.records import value_at
from hookscope.store.activations import Activations
from hookscope.store.columns import as_text, column_name
from hookscope.store.vectors import require_run

Label = str | Sequence[Any]  # a column, or a value for each row
_MOST_CLASSES = 10  # a column of more different numbers than this is a quantity


def labelled_rows(acts: Activations, label: Label) -> tuple[str, np.ndarray, list[Any]]:
    """The label's name, the rows that have one, and their values."""
    require_run(acts, "A probe")
    name, values = label_column(acts.rows, label) if isinstance(label, str) else ("label", pd.Series(label).tolist())
    return name, *with_labels(values, len(acts), name)


def label_column(rows: Sequence[Record], label: str) -> tuple[str, list[Any]]:
    """Give a column's name as the rows spell it, and its values. A dot reaches inside one, as in "metadata.attack"."""
    values = [label_of(row, label) for row in rows]
    if any(value is not None for value in values):
        return label, values
    name = column_name(rows, label)
    return name, [row.get(name) for row in rows]


def label_of(row: Record, label: str) -> Any:
    try:
        return value_at(row, label)
    except LookupError:
        return None


def with_labels(values: list[Any], rows: int, name: str) -> tuple[np.ndarray, list[Any]]:
    """The rows that have a label, and those labels."""
    if len(values) != rows:
        raise HookscopeError(f"There are {len(values)} labels for {rows} rows. Give one for each.")
    kept = np.flatnonzero([value is not pd.NA and _text(value) is not None for value in values])
    if not len(kept):
        raise HookscopeError(f"No row has a value for {name!r}. Choose another column.")
    return kept, [values[n] for n in kept]


def as_targets(values: list[Any], name: str, numeric: bool | None) -> tuple[np.ndarray, bool]:
    """Classes keep their type where all have one. A table's numbers come as text."""
    plain = all(isinstance(value, numbers.Number | str) and not isinstance(value, bool) for value in values)
    quantities = pd.to_numeric(pd.Series(values if plain else [None], dtype=object), errors="coerce").to_numpy(float)
    are_numbers = bool(np.isfinite(quantities).all())
    if numeric is None:
        distinct = np.unique(quantities)
        numeric = are_numbers and (len(distinct) > _MOST_CLASSES or bool((distinct % 1).any()))
        if numeric and distinct[0] in (0, 1) and (np.diff(distinct) == 1).all():
            raise HookscopeError(
                f"{name!r} has every whole number from {distinct[0]:.0f} to {distinct[-1]:.0f}, so it may hold classes "
                "or a quantity. Say which, with numeric=False (--no-numeric) or numeric=True (--numeric)."
            )
    if numeric and not are_numbers:
        raise HookscopeError(f"Cannot probe {name!r} as a number: some of its values are none.")
    if numeric:
        return quantities, True
    one_type = len(set(map(type, values))) == 1 and isinstance(values[0], numbers.Number)
    return np.array(values if one_type else [_text(value) for value in values]), False


def class_numbers(values: Sequence[Any], classes: list[Any]) -> np.ndarray:
    """Each value's place among the classes, however a file spelt it: 1, "1", 1.0, True and "TRUE" are one class."""
    places = {_text(one): n for n, one in enumerate(classes)}
    meanings = list(map(_meaning, classes))
    for value in values:
        if _text(value) not in places:
            if meanings.count(_meaning(value)) != 1:
                raise HookscopeError(
                    f"The label {value!r:.60} is not one of this probe's classes, which are {listing(classes)}. "
                    "Rename it, or leave its rows out with select."
                )
            places[_text(value)] = meanings.index(_meaning(value))
    return np.array([places[_text(value)] for value in values])


def refuse_watched(harmless: Record, label: str, classes: list[Any], watched: Any) -> None:
    """Refuse a harmless row whose own label says that it is what a probe looks for."""
    number = -1
    with suppress(HookscopeError):  # any other value is the data's own business
        (number,) = class_numbers([label_of(harmless, label)], classes)
    if number == classes.index(watched):
        raise HookscopeError(
            f"Harmless row {harmless.get(f'{PREFIX}row')} has {label} = {watched!r}, which is what the probe looks "
            "for. Leave such rows out; or rename the column, if it means something else there."
        )


def watched_class(classes: list[Any], name: Any, request: str) -> int:
    """The place of the class with this name. Of two, the default is the second. `request` asks for a name."""
    if name is None and len(classes) == 2:
        return 1
    try:
        return int(class_numbers([name], classes)[0])
    except HookscopeError:
        raise HookscopeError(f"{request}: one of {listing(classes)}.") from None


def _text(value: Any) -> str | None:
    return as_text(value.tolist() if hasattr(value, "tolist") else value)


def _meaning(value: Any) -> str | float:
    text = (_text(value) or "").casefold()
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text, text))
    return text
