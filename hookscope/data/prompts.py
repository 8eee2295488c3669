"""A prompt as a caller gives it, with all that goes with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookscope.core.records import Record


@dataclass
class Prompt:
    value: Any  # text, a conversation or token ids
    place: str  # for messages
    record: Record = field(default_factory=dict)
    span: Any = None  # text, or a pair of token positions
    answer: Any = None  # text or token ids, to be scored
    assembled: bool = False  # a plain text that hookscope made of messages, whose control tokens stay text
    rival: Any = None  # another answer, which `answer` is held against
    settings: Mapping[str, Any] = field(
        default_factory=dict
    )  # the columns that may give a conversation its system and tools
    folder: Path | None = None  # of its file, where an image's path may start
    goes_on: bool = False  # a reply is to follow, so the text gets no end token. With an `answer` it never does
