"""Turn the values that tables, logs and API clients hold into plain Python ones."""

import dataclasses
import json
from contextlib import suppress
from typing import Any

from hookscope.core.surrogates import without_escaped_halves


def parsed(value: Any) -> Any:
    """Logs hold arguments and tools as JSON in a text. Any other text stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(without_escaped_halves(value))
    return value


def as_list(value: Any) -> list[Any]:
    value = plain(value)
    return [] if value is None else list(map(plain, value)) if isinstance(value, list | tuple) else [value]


def plain(value: Any) -> Any:
    """pandas has arrays for lists and NaN for nothing, and the APIs' clients have objects for messages."""
    if type(value) in (str, dict, list):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else value
