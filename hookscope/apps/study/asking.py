"""Put a question to a model as the study and attribution do: as a chat where it has a template, else as plain text."""

from typing import Any

from hookscope.chats.messages import Messages
from hookscope.data.prompts import Prompt


def ask(messages: Messages, chat: bool, place: str, answer: Any = None) -> Prompt:
    """In plain text, a space comes between the prompt and an answer unless one of them brings its own."""
    if chat:
        return Prompt(messages, place, answer=answer)
    text = "\n\n".join(turn["content"] for turn in messages)
    if isinstance(answer, str) and answer and not text[-1:].isspace() and not answer[0].isspace():
        answer = f" {answer}"
    return Prompt(text, place, answer=answer, assembled=True, goes_on=True)
