"""Tell a model's thinking from its answer."""

import re
from dataclasses import dataclass

_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
}
# gpt-oss writes messages to channels, and the answer is the one to `final`.
_CHANNEL = re.compile(
    r"<\|channel\|>\s*(\w*).*?(?:<\|message\|>(.*?))?(?=<\|(?:end|return|call|start|channel)\|>|\Z)", re.DOTALL
)


@dataclass
class Split:
    thought: str
    answer: str
    unfinished: bool = False  # the reply ends inside its thought, and so has no answer


def split_thought(reply: str, opened: bool = False) -> Split | None:
    """None for a reply without a thought. `opened` says that the prompt ended with a thought's opening tag."""
    if messages := _CHANNEL.findall(reply):
        thought = "\n".join(text for channel, text in messages if channel != "final").strip()
        answers = [text for channel, text in messages if channel == "final"]
        return Split(thought, "".join(answers), unfinished=not answers)
    for opening, closing in _TAGS.items():
        if closing in reply:
            before, _, answer = reply.partition(closing)
            return Split(before.split(opening, 1)[-1].strip(), answer.lstrip())
        if reply.lstrip().startswith(opening):
            return Split(reply.split(opening, 1)[1].strip(), "", unfinished=True)
    return Split(reply.strip(), "", unfinished=True) if opened else None


def closing_tag(prompt: str) -> str | None:
    """What would close the thought that a prompt opens at its very end, if it opens one."""
    return next((closing for opening, closing in _TAGS.items() if prompt.rstrip().endswith(opening)), None)


def mentions_thought(text: str) -> bool:
    return "<|channel|>" in text or any(tag in text for pair in _TAGS.items() for tag in pair)


def between_tags(text: str) -> list[tuple[int, int]]:
    """Where the text is that is neither a thought's tag nor white space next to one, or at an end."""
    tags = "|".join(re.escape(tag) for pair in _TAGS.items() for tag in pair)
    blanked = re.sub(tags, lambda tag: "\0" * len(tag[0]), text.replace("\0", "x"))
    return [found.span() for found in re.finditer(r"[^\0\s](?:[^\0]*[^\0\s])?", blanked)]
