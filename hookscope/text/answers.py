"""The tokens of an answer that is to be scored: those that it has after its prompt."""

import re
import unicodedata
from typing import Any

from hookscope.chats import thoughts
from hookscope.core.errors import HookscopeError
from hookscope.text.texts import Ids, Text, common_start
from hookscope.text.tokenizing import checked_text


def joined_tokens(text: Text, ids: list[int], answer: str, place: str) -> tuple[list[int], list[int]]:
    """The prompt's tokens and the answer's, as they are in the two texts joined. `ids` are the prompt's by itself."""
    prompt, tokenizer = text.text, text.tokenizer
    if text.escaped:
        pieces = enumerate(thoughts.cut_at_channels(answer))
        answer = "".join(piece if n % 2 else tokenizer.escaped(piece, place) for n, piece in pieces)
    else:
        checked_text(answer, place)
    ends_as_written = text.chat is None or text.chat[0].leaves_open(text.chat[1])
    if ends_as_written:
        before = text.encode(prompt.rstrip())
    else:
        lead, answer = _as_a_message(text, answer)
        prompt += lead
        ids = before = text.encode(prompt) if lead else ids
    joined = text.encode(prompt + answer)
    shared = common_start(before, joined)
    if 0 < shared < len(joined):
        return joined[:shared], joined[shared:]
    return ids, tokenizer.encode([answer], framed=False, escaped=text.escaped)[0].ids


def tokens_after_ids(tokenizer: Any, prompt: Ids, answer: str) -> list[int]:
    """The prompt's ids stand, and their end only shows the tokenizer what the answer follows."""
    if prompt.chat is None or prompt.chat[0].leaves_open(prompt.chat[1]):
        ending = tokenizer.decode(prompt.ids[-8:].tolist())
        before, joined = (tokenizer.encode(one, add_special_tokens=False) for one in (ending, ending + answer))
        if joined[: len(before)] == before and len(joined) > len(before):
            return joined[len(before) :]
    return tokenizer.encode(answer, add_special_tokens=False)


def _as_a_message(text: Text, answer: str) -> tuple[str, str]:
    """What the template adds to the prompt before this answer; and the answer, with any space that belongs to it."""
    assert text.chat
    lead, opening = text.chat[0].lead_to_answer(text.chat[1]), text.chat[0].opening
    opened = opening if thoughts.CLOSING.search(answer) and thoughts.closing_tag(text.text) else ""
    if thoughts.split_thought(answer, opened):  # it brings its own
        for tag in thoughts.TAGS:
            if text.text.rstrip().endswith(tag) and answer.lstrip().startswith(tag):
                answer = answer.lstrip().removeprefix(tag).removeprefix(text.text.rpartition(tag)[2])
        lead = thoughts.before_tags(lead)
    if lead.endswith(" "):
        return lead[:-1], f" {answer.removeprefix(' ')}"
    return lead, answer


def refuse_missing_space(text: Text, answer: str, place: str) -> None:
    """An answer that follows a letter with a letter may go on with that word, or have lost its space.

    It goes on where the two make one token. It has lost its space if it starts with a capital, or takes no more tokens
    with one. Chinese, Japanese and Thai put no space between words, and a number may go on.
    """
    if text.chat and not text.chat[0].leaves_open(text.chat[1]):
        return
    prompt, tokenizer = text.tokenizer.unescaped(text.text[-80:]), text.tokenizer.inner
    join = prompt[-1:] + answer[:1]
    unspaced = any(unicodedata.east_asian_width(one) == "W" or "\u0e00" <= one <= "\u109f" for one in join)
    if (
        not join.isalnum()
        or unspaced
        or join[0].isdigit()
        and (join[1].isdigit() or re.match(r"(st|nd|rd|th|s)\b", answer))
    ):
        return
    last, first = prompt.split()[-1][-20:], re.split(r"\W", answer)[0][:20]
    alone, joined, spaced = (
        tokenizer.encode(f" {last}{rest}", add_special_tokens=False) for rest in ("", first, f" {first}")
    )
    if joined[: len(alone)] == alone and (len(spaced) <= len(joined) or (join[0].islower() and join[1].isupper())):
        raise HookscopeError(
            f"{place}: the answer joins the prompt's last word, as {last + first!r}. If it is a word of its own, start "
            f"it with a space: {' ' + answer[:20]!r}. If you mean the join, give the answer as token ids."
        )
