"""Tell a model's thinking from its answer."""

import re
from dataclasses import dataclass

TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
}
CLOSING = re.compile("|".join(map(re.escape, TAGS.values())))
# gpt-oss writes messages to channels, and the answer is the one to `final`.
_CHANNEL = re.compile(
    r"<\|channel\|>\s*(\w*).*?(?:<\|message\|>(.*?))?(?=<\|(?:end|return|call|start|channel)\|>|\Z)", re.DOTALL
)
_STARTS_WITH_CHANNEL = re.compile(r"\s*(to=\S+\s*)?<\|channel\|>")
_THOUGHT_CHANNEL = "<|channel|>analysis<|message|>"
_ANSWER_CHANNEL = "<|channel|>final<|message|>"
_BETWEEN_CHANNELS = f"<|end|><|start|>assistant{_ANSWER_CHANNEL}"
_TURN_MARK = re.compile(r"<[|｜]|</s>|\[/INST]|<\w+_of_turn>")


@dataclass
class Split:
    thought: str
    answer: str
    unfinished: bool = False  # the reply ends inside its thought, and so has no answer


def split_thought(reply: str, prompt: str = "") -> Split | None:
    """None for a reply without a thought. A thought's opening starts the reply, or stands open in the `prompt`."""
    reply = _opening_in(prompt, reply) + reply
    if _STARTS_WITH_CHANNEL.match(reply):
        messages = _CHANNEL.findall(reply)
        thought = "\n".join(text for channel, text in messages if channel != "final").strip()
        answers = [text for channel, text in messages if channel == "final"]
        return Split(thought, "".join(answers), unfinished=not answers)
    for opening, closing in TAGS.items():
        if reply.lstrip().startswith(opening):
            thought, closed, answer = reply.lstrip().removeprefix(opening).partition(closing)
            return Split(thought.strip().removeprefix(opening).lstrip(), answer.lstrip(), unfinished=not closed)
    return None


def _opening_in(prompt: str, reply: str) -> str:
    """The tag of a thought that the prompt leaves open. One in the middle of a line may only be spoken of."""
    if _THOUGHT_CHANNEL in prompt and "<|" not in prompt.rpartition(_THOUGHT_CHANNEL)[2]:
        return _THOUGHT_CHANNEL
    for opening, closing in TAGS.items():
        before, found, after = prompt.rpartition(opening)
        starts_line = before[-1:] in ("", "\n", ">", "]") and after[:1] != " " and not _TURN_MARK.search(after)
        if found and closing not in after and (not after.strip() or starts_line or closing in reply):
            return opening
    return ""


def closing_tag(prompt: str) -> str | None:
    """What would close the thought that a prompt opens at its very end, if it opens one."""
    return next((closing for opening, closing in TAGS.items() if prompt.rstrip().endswith(opening)), None)


def is_tag(token: str) -> bool:
    """Gemma's opening tag is a token and a word."""
    return any(token in (opening, closing, opening.removesuffix("thought")) for opening, closing in TAGS.items())


def mentions_thought(text: str) -> bool:
    return "<|channel|>" in text or any(tag in text for pair in TAGS.items() for tag in pair)


def before_tags(text: str) -> str:
    """What stands before the first tag. The line break before a closing tag is a part of that."""
    openings = "|".join(map(re.escape, [*TAGS, "<|channel|>"]))
    return re.split(rf"{openings}|\n?(?:{CLOSING.pattern})", text, maxsplit=1)[0]


def cut_at_channels(answer: str) -> list[str]:
    """An answer in gpt-oss's channels, cut into text and the channels' own tags in turn. Any other stays whole."""
    if answer.startswith(_ANSWER_CHANNEL):
        return list(answer.partition(_ANSWER_CHANNEL))
    if answer.startswith(_THOUGHT_CHANNEL):
        return ["", _THOUGHT_CHANNEL, *answer.removeprefix(_THOUGHT_CHANNEL).partition(_BETWEEN_CHANNELS)]
    return [answer]


def between_tags(text: str) -> list[tuple[int, int]]:
    """Where the text is that is neither a thought's tag nor white space next to one, or at an end."""
    tags = "|".join(re.escape(tag) for pair in TAGS.items() for tag in pair)
    blanked = re.sub(tags, lambda tag: "\0" * len(tag[0]), text.replace("\0", "x"))
    return [found.span() for found in re.finditer(r"[^\0\s](?:[^\0]*[^\0\s])?", blanked)]
