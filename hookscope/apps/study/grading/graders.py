"""Grade a reply: right where it gives the expected answer as its answer, wrong where it gives another, else unclear."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

from hookscope.apps.study.grading.doubt import answers_with, hedges
from hookscope.apps.study.grading.final_number import final_numbers
from hookscope.apps.study.grading.mentions import names, names_another
from hookscope.apps.study.grading.statements import (
    AskedFor,
    Statement,
    content,
    declared,
    finished,
    first_answer,
    statements,
)
from hookscope.apps.study.grading.wording import as_number, contains, plain, with_numbers

Outcome = Literal["right", "wrong", "unclear"]

_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
# In a reply that is still on its way, "the result is" names a step, and "the answer to 'What is" repeats the question.
# A number that starts a line of a list is no answer either.
_NO_MARK = re.compile(
    r"\bresult\b|\banswer(?= to [^.:=\n]*?\b(?:wh\w+|how)\b)|^\d\.(?= )", re.IGNORECASE | re.MULTILINE
)
# A number before any word, which is not the start of a sum that still lacks its result.
_OPENING_NUMBER = re.compile(r"(?:about|approximately|exactly|[a-z] =)?[^a-z]*\d[^-+*/×÷=a-z]*+(?:[a-z]|$)")
_OPENING_LETTER = re.compile(r"\W*(?:option |choice )?\(?([a-z])(?:[).:,}]|\s*$|(?<![ai]) | (?:because|since|is)\b)")


@dataclass
class _Grading:
    """A reply, with all that its grade depends on."""

    reply: str
    expected: str
    question: AskedFor
    rivals: Sequence[str]

    @cached_property
    def said(self) -> list[Statement]:
        return statements(self.reply, self.question)

    @property
    def without_answer(self) -> Outcome:
        """For a reply that names neither the answer nor a rival: wrong, unless it has not got to saying anything."""
        own = [one for one in self.said if not (one.echoes or one.plans or all(part.echoes for part in one.clauses))]
        return "wrong" if own else "unclear"


def grade(
    reply: str,
    answers: Sequence[str],
    grader: str | None = None,
    question: str = "",
    rivals: Sequence[str] = (),
    cut_off: bool = False,
) -> Outcome:
    """Any one of `answers` is right. Without a `grader`, each has its default."""
    kept = first_answer(reply).strip()
    cut_off = cut_off and reply.rstrip().endswith(kept)  # else it had finished, and went on to another question
    found = set()
    for answer in answers if kept else ():
        name, case = grader or default_grader(answer), _Grading(kept, answer, AskedFor(question), rivals)
        name = "choice" if name == "contains" and re.fullmatch("[A-Zai]", answer) else name
        found.add(_cut_off(replace(case, reply=first_answer(reply)), name) if cut_off else GRADERS[name](case))
    return "right" if "right" in found else "wrong" if found == {"wrong"} else "unclear"


def _cut_off(case: _Grading, grader: str) -> Outcome:
    """A cut-off reply is right or wrong by a number or letter that it marks, or right by a finished sentence's text."""
    if case.reply.rstrip(",:")[-1:].isdigit():  # more digits might have followed
        case = replace(case, reply=case.reply.rstrip("0123456789.,:"))
    judge, marked = GRADERS[grader], declared(by_marks := _NO_MARK.sub("it", case.reply))
    if grader in ("number", "approx"):
        given = next((text for text in marked if _OPENING_NUMBER.match(with_numbers(text))), None)
        return judge(replace(case, reply=f"Answer: {given}")) if given else "unclear"
    if grader == "choice" and any(_OPENING_LETTER.match(re.sub(r" [-(]", ",", text)) for text in marked):
        return judge(replace(case, reply=by_marks))
    by_text = (_option_text if grader == "choice" else judge)(replace(case, reply=finished(case.reply)))
    return "right" if by_text == judge(case) == "right" else "unclear"  # the unfinished rest may take the answer back


def _number(case: _Grading, tolerance: float) -> Outcome:
    wanted, given = as_number(case.expected), final_numbers(case.said)
    if wanted is None or not given:
        return case.without_answer
    hits = [number.equals(wanted, tolerance) for number in given]
    if all(hits):
        return _unless_hedged(case, plain(case.expected))
    return "unclear" if any(hits) else "wrong"


def _unless_hedged(case: _Grading, part: str) -> Outcome:
    """For a reply that gives the answer in this part of it. The last sentence that has the part decides."""
    homes = [one for one in case.said if part in one.plain] or [one for one in case.said if names(one, case.expected)]
    return "unclear" if any(hedges(one, case.expected) for one in (homes or case.said)[-1:]) else "right"


def _support(case: _Grading, sentence: Statement, answer: str) -> float | None:
    """How well the sentence puts this forward as the answer; None if it does not."""
    if not names(sentence, answer):
        return None
    parts = [clause for clause in sentence.clauses if names(clause, answer)] or [sentence]
    if sentence.clauses[0].words == content(answer) and (len(sentence.clauses) == 1 or answer.lower() in _OPPOSITES):
        return 2
    if case.question.has(content(answer)):  # then to name it is not yet to answer
        parts = [part for part in parts if not (part.echoes or part.plans) and answers_with(part, answer)]
    return max((part.overlap for part in parts), default=None)


def _choice_in(case: _Grading, sentence: Statement) -> Outcome | None:
    """Whether the sentence puts the answer forward or a rival; None for neither."""
    rivals = [*(case.rivals or case.question.suggested), *filter(None, [_OPPOSITES.get(case.expected.lower())])]
    ours = _support(case, sentence, case.expected)
    if ours is not None:  # "New York" does not name the rival "York", and as a rival it is not the answer "York"
        rivals = [rival for rival in rivals if not contains(case.expected, rival)]
        if any(contains(rival, case.expected) and names(sentence, rival) for rival in rivals):
            return "wrong"
    theirs = max((found for rival in rivals if (found := _support(case, sentence, rival)) is not None), default=None)
    if theirs is None:
        return None if ours is None else "right"
    if ours is None or theirs > ours == 0:
        return "wrong"
    return "right" if ours > theirs else "unclear"


def _contains(case: _Grading) -> Outcome:
    """A declared answer counts first, then a conclusion, then the first sentence that answers."""
    said = [one for one in case.said if not one.plain.endswith("?")]
    items = re.fullmatch(r"(?:(?:[-*•]|\d[.)]) [A-Z][^\n]{0,30}(?:\n+|$)){2,}", case.reply)
    said = [Statement(" or ".join(one.text.lstrip("-*• ") for one in said), case.question)] if items else said
    marked = [Statement(text, case.question) for text in declared("\n".join(one.text for one in said))]
    conclusions = [one for one in reversed(said) if one.concludes and one.overlap >= 0.5]
    outcomes = [(one, _choice_in(case, one)) for one in [*marked, *conclusions, *said]]
    is_option = contains(case.question.ask, case.expected) and any(names(one, case.expected) for one in said)
    is_named = is_option or any(outcome == "right" for _, outcome in outcomes)
    wanted = set(content(case.expected)) - case.question.asked
    partly = [one for one in said if len(wanted & set(one.words)) >= len(wanted) / 2 > 0.5]
    is_near = is_named or not all(names_another(one, case.expected) for one in partly)  # perhaps in other words
    for sentence, outcome in outcomes:
        if outcome == "right":
            if sentence in marked:
                return _unless_hedged(case, sentence.text)
            if hedges(sentence, case.expected):
                return "unclear"
            if answers_with(sentence, case.expected):
                return "right"
        elif outcome:
            return outcome if sentence.responds or sentence in marked or not is_named else "unclear"
        elif sentence.responds and not sentence.denies and names_another(sentence, case.expected):
            return "unclear" if is_near else "wrong"
    return "unclear" if is_near else case.without_answer


def _exact(case: _Grading) -> Outcome:
    def bare(text: str) -> str:
        return " ".join(plain(text).split()).strip("\"'“”").rstrip(".!").strip("\"'“”")

    return "right" if bare(case.reply) == bare(case.expected) else "wrong"


def _letter(text: str) -> str | None:
    found = re.fullmatch(r"\W*([a-z])\W*", plain(text))
    return found[1] if found else None


def _options(text: str) -> dict[str, str]:
    """Each letter with its text, from "(A) yes (B) no" or lines such as "A. yes"."""
    _, *parts = re.split(r"(?:\(|(?<!\S))([A-J])(?:\)|[.:](?= ))", text)
    return {letter.lower(): re.split(r"\n|[.?!] ", rest.strip())[0] for letter, rest in zip(parts[::2], parts[1::2])}


def _choice(case: _Grading) -> Outcome:
    """The marked letter, else a leading one, else the only one named, else an option's text. "A" is a word too."""
    wanted, listed = _letter(case.expected) or "", list(_options(case.reply))[:2] == ["a", "b"]
    leading = [] if listed and not case.reply.splitlines()[0].strip().endswith(".") else [plain(case.reply)]
    for text in (*declared(case.reply), *leading):
        if (found := _OPENING_LETTER.match(line := text.split("\n")[0])) and len(_options(line.upper())) < 2:
            return _unless_hedged(case, statements(text, case.question)[0].plain) if found[1] == wanted else "wrong"
    named = re.findall(
        r"\(([A-Za-z])\)|\b([B-HJ-Z])\b(?!['’])|\b([AI])(?=[).,:*]|\s*$| is\b)|(?<=[a-z] )(A)\b", case.reply
    )
    if letters := {"".join(groups).lower() for groups in named}:
        if letters == {wanted}:
            naming = [one for one in case.said if names(one, wanted)]
            return _unless_hedged(case, naming[-1].plain) if naming else "unclear"
        return "unclear" if len(letters) > 1 else "wrong"
    return _option_text(case)


def _option_text(case: _Grading) -> Outcome:
    """Grade by the texts that the question lists with its letters."""
    options = _options(case.question.text)
    if len(text := options.pop(_letter(case.expected) or "", "")) > 1:
        found_as_text = _contains(_Grading(case.reply, text, case.question, list(options.values())))
        named_any = any(names(one, option) for one in case.said for option in (text, *options.values()))
        return found_as_text if named_any else "unclear"
    return "unclear"


def _regex(case: _Grading) -> Outcome:
    return "right" if re.search(case.expected, case.reply) else "wrong"


GRADERS: dict[str, Callable[[_Grading], Outcome]] = {
    "number": partial(_number, tolerance=1e-12),
    "approx": partial(_number, tolerance=0.01),
    "contains": _contains,
    "exact": _exact,
    "choice": _choice,
    "regex": _regex,
}


def final_answer(expected: str) -> str:
    """A worked solution that ends in "#### 18" means 18."""
    marked = re.search(r"####[ \t]*(\S[^\n]*)\s*\Z", expected)
    return marked[1].strip() if marked else expected


def default_grader(expected: str) -> str:
    return "number" if as_number(final_answer(expected)) else "contains"


def objection(grader: str, expected: str) -> str | None:
    """Why this grader cannot use this expected answer, if it cannot."""
    if grader in ("number", "approx") and not as_number(expected):
        return "is not a number, such as 1081, 0.05 or 1/20"
    if grader == "choice" and not _letter(expected):
        return "is not a single letter"
    if grader == "regex":
        try:
            re.compile(expected)
        except re.error as error:
            return f"is not a regular expression ({error})"
    return None
