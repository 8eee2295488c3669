"""The number that a reply gives as its answer."""

import re

from hookscope.apps.study.grading.statements import Statement, content, declared
from hookscope.apps.study.grading.wording import Number, numbers_in, plain, with_numbers

_EQUALS = "=|≈"
_LINKS = rf"{_EQUALS}|\b(?:is|are|equals?|gives?|costs?|be|get|so)\b"
_CIRCUMSTANCE = re.compile(r"\b(?:in|over|across|during|after|per) $")  # as the second of "24 points in 3 games"


def final_numbers(said: list[Statement]) -> list[Number]:
    """None where the reply has not got to an answer, and several where it leaves open which one it means."""
    for text in map(with_numbers, declared("\n".join(one.text for one in said))):
        if numbers := numbers_in(_main_part(text)) or numbers_in(text):
            return _after_link(_main_part(text), numbers, _EQUALS) or numbers[:1]
    steps = [one for one in said if not one.plans or (one is said[-1] and "?" not in one.text)]
    offers = [(one, numbers) for one in steps if (numbers := _offered(one))]
    # "One" is a pronoun too.
    offers = [(one, own) for one, own in offers if numbers_in(one.plain) or {n.value for n in own} != {1}] or offers
    if not offers:
        return []
    answers = [numbers for one, numbers in offers if one.responds and one.concludes]
    opens_with_answer = offers[0][0] is said[0] and _answers_at_once(*offers[0])
    last, numbers = offers[-1]
    if last.concludes or last.responds or re.search(_EQUALS, last.plain):
        return numbers
    return answers[-1] if answers else offers[0][1] if opens_with_answer else numbers


def _answers_at_once(first: Statement, numbers: list[Number]) -> bool:
    """Whether a reply's first sentence is its answer, and not a premise that it starts from."""
    if len(first.words) == 1 or (len(first.words) <= 3 and re.match(r"it\b", first.plain)):
        return True
    given = {number.value for number in numbers_in(with_numbers(plain(first.question.text)))}
    is_premise = numbers[0].value in given and (first.overlap < 1 or first.question.has(first.words))
    return first.responds and not is_premise


def _main_part(sentence: str) -> str:
    """Without its reasons, and with its asides blanked."""
    sentence = re.split(r"\b(?:because|since)\b", sentence)[0] or sentence
    return re.sub(r"\([^()]*[a-z][^()]*\)", lambda aside: " " * len(aside[0]), sentence)


def _after_link(text: str, numbers: list[Number], links: str) -> list[Number]:
    """The first number after the last link that has one."""
    for link in reversed(list(re.finditer(links, text))):
        if following := [number for number in numbers if number.start >= link.end()]:
            return following[:1]
    return []


def _offered(sentence: Statement) -> list[Number]:
    """The numbers of a sentence that could be its answer. Each rule narrows them, unless it would leave none."""
    question = sentence.question
    whole = " ".join(clause.plain + "," for clause in sentence.clauses if not clause.echoes)
    text = main_part if numbers_in(main_part := with_numbers(_main_part(whole))) else with_numbers(whole)
    numbers = numbers_in(text)
    if len(numbers) < 2:
        return numbers
    if result := _after_link(text, numbers, _EQUALS):
        return result
    in_question = {number.value for number in numbers_in(with_numbers(question.ask))}
    numbers = [number for number in numbers if number.value not in in_question] or numbers
    if unit := re.search(r"\bhow many (\w+)", question.ask):
        numbers = [n for n in numbers if content(text[n.stop :])[:1] == content(unit[1])] or numbers
    if re.search(r"\b(?:which|what) year\b|^when\b", question.ask):
        numbers = [n for n in numbers if re.fullmatch(r"\d{4}", text[n.start : n.stop])] or numbers

    def fit(number: Number) -> float:
        """Of the clause around the number to the question."""
        clause = text[: number.start].rpartition(", ")[2] + text[number.start :].partition(", ")[0]
        return Statement(clause, question).overlap

    if not sentence.concludes:
        best = max(map(fit, numbers))
        numbers = [number for number in numbers if fit(number) == best]
    main = [number for number in numbers if not _CIRCUMSTANCE.search(text[: number.start][-12:])]
    return _after_link(text, numbers, _LINKS) or main or numbers
