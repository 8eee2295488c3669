"""What keeps a sentence that names the answer from being right beyond doubt."""

import re

from hookscope.grading.mentions import mentions
from hookscope.grading.statements import Statement, Words, content
from hookscope.grading.wording import in_digits

_HEDGES = re.compile(
    r"(?<!no )(?<!without )(?<!without a )\bdoubt|\b(?:unlikely|unsure|maybe|perhaps|possibly|whether)\b"
    r"|\b(?:may|might|could) (?:be|have)\b|(?:\bnot|n't) (?:sure|certain|think|believe)\b"
)
_NAME = r"(?:the )?(?:[A-Z][\w'-]*|\d(?:[\d.,]*\d)?)(?: [A-Z][\w'-]*)*"  # or a number
_LIST = re.compile(
    rf"\b(?:{_NAME}(?:(?:, {_NAME})+,?)?(?: and|[,.]? [Oo]r) {_NAME}|\d+ to \d+|\w+ or (?:an? |the )?\w+)"
)
_FEW = 2  # other words, which may always stand between those of question and answer


def hedges(sentence: Statement, answer: str) -> bool:
    """Whether it doubts, or offers the answer as one of several."""
    ours, lists = set(content(answer)), _LIST.findall(in_digits(sentence.text))
    if any(ours.intersection(listed) and not ours.issuperset(listed) for listed in map(content, lists)):
        return True
    return any(hedge not in f"{sentence.question.ask} {answer.lower()}" for hedge in _HEDGES.findall(sentence.plain))


def answers_with(sentence: Statement, answer: str) -> bool:
    """Whether it opens with the answer alone, says that something is it, or sets it among half of the question."""
    if sentence.clauses[0].words == content(answer):
        return True
    asked = sentence.question.asked.difference(content(answer))
    needed = len(asked) / 2 + 0.1 * sentence.question.has(content(answer))  # over half, where it may cite a premise
    between = max(_FEW, len(asked) - 1)
    for before, after in mentions(sentence, answer):
        left, right = _reached(content(before)[::-1], asked), _reached(content(after), asked)
        equates = re.search(r" (?:is|was|are|were|s|be|but)(?: an?| the)? $", before) or re.match(
            " (?:is|was) the ", after
        )
        if len(left) + len(right) - 2 <= _FEW * bool(equates):
            return True
        if any(len(one | right[: between + 1 - n][-1]) >= needed for n, one in enumerate(left[: between + 1])):
            return True
    return False


def _reached(words: Words, asked: frozenset[str]) -> list[set[str]]:
    """The asked words that come before the first other word, before the second, and so on."""
    reached: list[set[str]] = [set()]
    for word in words:
        if alike := {one for one in asked if _alike(one, word)}:
            reached[-1] |= alike
        else:
            reached.append(set(reached[-1]))
    return reached


def _alike(*words: str) -> bool:
    """Forms of a word mostly start with the same consonants: "wrote" and "written", "won" and "winner"."""
    short, long = sorted((re.sub(r"(?<=[a-z])[aeiou]|([a-z])(?=\1)", "", one) for one in words), key=len)
    return (
        short == long
        or words[1] == f"{words[0]}d"
        or (short.isalpha() and len(short) > max(1, len(long) - 3) and long.startswith(short))
    )
