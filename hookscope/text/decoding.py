"""From token ids back to text, and each token's characters in it."""

import os
from collections.abc import Sequence
from typing import Any

from hookscope.core.positions import Range

_BYTES_OF_A_CHARACTER = 4


def decoded(tokenizer: Any, ids: Sequence[int], skip_special: bool = True, after_text: bool = False) -> str:
    """SentencePiece drops the space that a text starts with. Ids that come `after_text` keep theirs."""
    settings = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    before = tokenizer.encode("a", add_special_tokens=False) if after_text else []
    return tokenizer.decode([*before, *ids], **settings).removeprefix(tokenizer.decode(before, **settings))


def token_ranges(
    tokenizer: Any, ids: Sequence[int], skip_special: bool = True, after_text: bool = False
) -> tuple[str, list[Range]]:
    """The decoded text, and each token's characters in it. Tokens that share a character all have it."""
    whole, ranges = decoded(tokenizer, ids, skip_special, after_text), list[Range]()
    first = start = done = 0  # the first token after the last whole character, where its text starts, and what is done
    for count in range(1, len(ids) + 1):
        text = decoded(tokenizer, ids[first:count], skip_special, after_text or start > 0)
        end = max(done, start + len(os.path.commonprefix([text, whole[start : start + len(text)]])))
        is_broken = text[end - start :].startswith("\ufffd")
        ranges.append((done, min(len(whole), end + is_broken)))
        done = end
        if not text.endswith("\ufffd") or (not is_broken and count - first >= _BYTES_OF_A_CHARACTER):
            first, start = count, end
    return whole, ranges


def token_labels(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as text. One that holds a part of a character shows that character."""
    text, ranges = token_ranges(tokenizer, ids, skip_special=False)
    return [text[start:stop] for start, stop in ranges]


def token_pieces(text: str, ranges: Sequence[Range]) -> list[str]:
    """The text cut into what each token adds. A character of several tokens goes to the last of them."""
    starts = [start for start, _ in ranges]
    return [text[start:stop] for start, stop in zip(starts, [*starts[1:], len(text)])]
