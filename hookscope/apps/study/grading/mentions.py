"""Whether a statement names an answer, in the answer's words or nearly so."""

import re

from hookscope.apps.study.grading.statements import ENDINGS, FILLER, Statement, content, stem
from hookscope.apps.study.grading.wording import spaced_words

_DENIED_BEFORE = re.compile(
    r" (?:not|never|\w+n t|than|instead of|unlike|besides|(?:aside|apart) from)(?: (?:be|the|an?|in|on|at|by))* $"
)
_DENIED_AFTER = re.compile(r" (?:(?:is|was|are) (?:not|wrong|incorrect)|(?:isn|wasn|aren) t) ")
_SMALL_WORDS = f"(?: (?:{'|'.join(sorted(FILLER))}))*"


def names(statement: Statement, answer: str) -> bool:
    """Whether it has the answer's words, in their order, and does not deny them."""
    return bool(mentions(statement, answer))


def mentions(statement: Statement, answer: str) -> list[tuple[str, str]]:
    """The `spaced_words` before and after each place where it `names` the answer."""
    if not spaced_words(answer).strip() or answer.endswith(("+", "#")):  # the signs are what matters
        before, found, after = statement.text.casefold().partition(answer.casefold())
        return [(spaced_words(before), spaced_words(after))] * bool(found)
    words = spaced_words(statement.text)
    places = (place for pattern in _patterns(statement, answer) for place in re.finditer(f"{pattern}(?= )", words))
    sides = [(words[: place.start() + 1], words[place.end() :]) for place in places]
    return [(a, b) for a, b in sides if not (_DENIED_BEFORE.search(a[-60:]) or _DENIED_AFTER.match(b))]


def names_another(statement: Statement, answer: str) -> bool:
    """Whether it has a capitalised word or a number that is neither asked about nor part of the answer."""
    found = content(" ".join(re.findall(r"\b(?:[A-Z]\w+|\d+)", statement.text)))
    return not statement.question.asked.union(content(answer)).issuperset(found)


def _patterns(statement: Statement, answer: str) -> list[str]:
    """Small words may differ, and so may endings, but for a name's. A long answer may have other words put in."""
    words, is_name = spaced_words(answer).split(), answer != answer.lower()
    meaning = [word for word in words if content(word)]
    if not meaning or (is_name and len(meaning) == 1):  # as in "The Who" or "Will Smith", the small words belong
        return ["".join(f" {word}" for word in words[bool(meaning) and words[0] in ("the", "a", "an") :])]
    forms = [f" {stem(one)}{ENDINGS}" if one[3:].isalpha() and not is_name else f" {re.escape(one)}" for one in meaning]
    between = _SMALL_WORDS + rf"(?: (?!not )\S+{_SMALL_WORDS})?" * (len(words) > 3 and not is_name)
    patterns = [between.join(forms)]
    # The first word may be missing where nothing stands in its place: "Darwin" for "Charles Darwin".
    rest = content(" ".join(meaning[1:]))
    surname = is_name and meaning[-1].isalpha() and meaning[-1].title() in statement.text
    shortened = meaning[0].isalpha() and (surname or len(rest) > 1) and not statement.question.asked.issuperset(rest)
    if shortened and statement.responds and not names_another(statement, answer):
        before = "|".join(sorted(map(re.escape, FILLER.union(spaced_words(statement.question.ask).split()))))
        patterns.append(f"(?:^| (?:{before})){between.join(forms[1:])}")
    return patterns
