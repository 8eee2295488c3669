"""Who says which tokens of a prompt. A passage is one text of a conversation, without the template's frame."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hookscope.chats import thoughts
from hookscope.chats.conversations import Said
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.text.texts import Text


@dataclass
class Passage:
    text: int  # its number among the conversation's `texts`
    role: str
    source: Range  # its characters in that text
    rendered: Range  # and in the prompt
    tokens: Range
    message: int = 0


def passages_of(prompt: Text) -> list[Passage]:
    """Those that the model sees, in its order. A plain text is one."""
    if prompt.chat is None:
        whole = 0, len(prompt.text)
        return [Passage(0, "text", whole, whole, tokens)] if (tokens := prompt.tokens(*whole)) else []
    template, conversation = prompt.chat
    texts, found = conversation.texts, list[Passage]()
    pieces = [(n, *piece) for n, said in enumerate(texts) for piece in _pieces(said, template.opening)]
    places = template.find(conversation, [(n, *source) for n, _, source in pieces], prompt.text)
    for (n, role, _), rendered in zip(pieces, places):
        if rendered is None and role != "thought" and not texts[n].is_name:  # templates remove earlier thoughts
            raise HookscopeError(
                f"{prompt.place}: the chat template changes the text of message {texts[n].message} so that it cannot "
                "be found in the prompt. Use another template, or give the prompt as plain text."
            )
    for rendered, (n, role, source) in sorted((place, piece) for place, piece in zip(places, pieces) if place):
        start, stop = prompt.tokens(*rendered) or (0, 0)
        start = max(start, found[-1].tokens[1] if found else 0)  # a token that holds two texts goes to the first
        if start < stop:
            found.append(Passage(n, role, source, rendered, (start, stop), texts[n].message))
    return found


def count_thoughts(prompt: Text) -> int:
    """Count the thoughts in a prompt's conversation, with those that the template drops."""
    if prompt.chat is None:
        return 0
    template, conversation = prompt.chat
    return sum(role == "thought" for said in conversation.texts for role, _ in _pieces(said, template.opening))


def _pieces(said: Said, opening: str) -> Iterator[tuple[str, Range]]:
    """The text without its outer white space; or an assistant's thought and answer, without their tags."""
    text, closing, answer = said.text, thoughts.CLOSING.search(said.text), 0
    if said.role == "assistant" and (split := thoughts.split_thought(text, opening if closing else "")):
        answer = closing.end() if closing and not split.unfinished else len(text)
        if inside := thoughts.between_tags(text[:answer]):
            yield "thought", (inside[0][0], inside[-1][1])
    if text[answer:].strip():
        yield said.role, (len(text) - len(text[answer:].lstrip()), len(text.rstrip()))


def source_characters(prompt: Text, passage: Passage, text: str, tokens: Range) -> Range:
    """Where some of a passage's tokens are in its own `text`, without outer white space."""
    (first, last), (low, high) = passage.rendered, passage.source
    start, stop = np.clip(prompt.characters(*tokens), first, last) - first
    if last - first != high - low:
        starts = _starts(text[low:high], prompt.tokenizer.unescaped(prompt.text[first:last]))
        start, stop = np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)
    start, stop = low + int(start), low + int(stop)
    shown = text[start:stop]
    return (stop - len(shown.lstrip()), start + len(shown.rstrip())) if shown.strip() else (start, stop)


def _starts(text: str, rendered: str) -> list[int]:
    """Where each character is once a template has written the text as JSON, or has changed it in another way."""
    starts, done, escapes = [], 0, len(rendered) > len(text)
    for character in text:
        starts.append(done)
        spellings = [json.dumps(character)[1:-1], character] if escapes else [character]
        done += next((len(one) for one in spellings if rendered.startswith(one, done)), 0)
    if done == len(rendered):
        return starts
    pairs = difflib.SequenceMatcher(None, text, rendered, autojunk=False).get_matching_blocks()  # slow, but general
    same = np.array([(pair.a + n, pair.b + n) for pair in pairs for n in range(pair.size or 1)])
    return np.interp(range(len(text)), *same.T).astype(int).tolist()
