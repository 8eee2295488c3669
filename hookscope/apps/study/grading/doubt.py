"""What keeps a sentence that names the answer from being right beyond doubt."""

import re
from functools import lru_cache

from hookscope.apps.study.grading.mentions import mentions, names
from hookscope.apps.study.grading.statements import Statement, Words, content
from hookscope.apps.study.grading.wording import in_digits

_HEDGES = re.compile(
    r"(?<!no )(?<!without )(?<!without a )(?<!beyond )\bdoubt|\b(?:unlikely|unsure|not sure|maybe|perhaps|possibly)\b"
    r"|\b(?:may|might|could) be\b"
)
_NEGATION = re.compile(r"(?:\b(?:not|cannot|never|neither|wrong)|n't)\b")
_NAME = r"(?:the )?(?:[A-Z][\w'-]*|\d(?:[\d.,]*\d)?)(?: [A-Z][\w'-]*){0,5}"  # or a number
_LIST = re.compile(
    rf"\b(?:{_NAME}(?:(?:, {_NAME}){{1,9}},?)?(?: and|[,.]? [Oo]r) {_NAME}|^{_NAME}(?:, {_NAME}){{2}}"
    r"|\d+ to \d+|\w+ or (?:an? |the )?\w+)"
)


def hedges(sentence: Statement, answer: str) -> bool:
    """Whether it doubts the answer, negates its clause, or offers it as one of several."""
    ours, given = set(content(answer)), f"{sentence.question.ask} {answer.lower()}"
    for text in _LIST.findall(in_digits(sentence.text)):
        is_quoted = sentence.question.has(listed := content(text)) and " or " not in text
        if ours.intersection(listed) and not ours.issuperset(listed) and not is_quoted:
            return True
    return _negates(sentence, answer, given) or any(hedge not in given for hedge in _HEDGES.findall(sentence.plain))


def _negates(sentence: Statement, answer: str, given: str) -> bool:
    """Whether the first clause that names the answer is negative, where question and answer, `given`, are not."""
    if len(answer) == 1 and answer.isalpha():  # an option's own text may be negative, so only its letter counts
        letter = answer.upper()
        return bool(re.search(rf"\bnot \(?{letter}\b|\b{letter}\)? is(?: not|n't| wrong)", sentence.text))
    clause = next((one for one in sentence.clauses if names(one, answer)), None)
    return bool(clause and _NEGATION.search(clause.plain)) and not _NEGATION.search(given)


def answers_with(sentence: Statement, answer: str) -> bool:
    """Whether it gives the answer with at most one other word, or sets it among half of the question's words."""
    if content(answer) in (sentence.clauses[0].words, content(re.sub(r"\(.*\)", "", sentence.clauses[-1].text))):
        return True
    asked = sentence.question.asked.difference(content(answer))
    may_be_premise = sentence.question.has(content(answer))  # which has some of the question's words anyway
    needed, between = len(asked) // 2 + 1 if may_be_premise else len(asked) / 2, max(2, len(asked) - 1)
    for before, after in mentions(sentence, answer)[:3]:
        left, right = _reached(content(before)[::-1], asked), _reached(content(after), asked)
        if len(left[1:] + right[1:]) <= (not may_be_premise):
            return True
        is_among = any(len(one | right[: between + 1 - n][-1]) >= needed for n, one in enumerate(left[: between + 1]))
        if is_among and not _follows_another(sentence, answer, before):
            return True
    return False


def _follows_another(sentence: Statement, answer: str, before: str) -> bool:
    """Whether a number comes after another new one, or a person after a subject. The last two words may be its own."""
    kind = r"\b\d+" if answer[0].isdigit() else r"^[A-Z]\w+" if re.search(r"\bwho\b", sentence.question.ask) else ""
    known = content(f"{sentence.question.text} {answer}")
    others = set(content(" ".join(re.findall(kind, sentence.text)))).difference(known)
    return bool(others.intersection(content(" ".join(before.split()[:-2]))))


def _reached(words: Words, asked: frozenset[str]) -> list[set[str]]:
    """The asked words that come before the first other word, before the second, and so on."""
    reached: list[set[str]] = [set()]
    for word in words:
        if alike := {one for one in asked if _alike(one, word)}:
            reached[-1] |= alike
        else:
            reached.append(set(reached[-1]))
    return reached


@lru_cache(4096)
def _alike(asked: str, said: str) -> bool:
    """Stems of one word mostly differ in their vowels or by an ending: "wrote" and "written", "won" and "winner"."""
    ours, theirs = (re.sub(r"(?<=[a-z])[aeiou]|([a-z])(?=\1)", "", one) for one in (asked, said))
    short, long = sorted((ours, theirs), key=len)
    return said in (asked, f"{asked}d") or bool(
        re.fullmatch("[a-z]{2,}", short) and re.fullmatch(f"{short}[nrl]?|{short}tn", long)
    )
