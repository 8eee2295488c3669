"""Read the final answer out of a model's reply, and compare it with the expected one."""

import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from hookscope.text.thoughts import split_thought

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: n for n, word in enumerate([*_UNITS.split(), "seventeen", "eighteen", "nineteen"])}
_TENS = {word: 10 * n for n, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split(), 2)}  # noqa: SIM905
_SCALES = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(
    rf"""(?<![\w.])
    (?: (?P<sign>(?<!\))-)? [$€£]?
        (?P<digits>(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+) (?P<power>e[-+]?\d+)?
        (?:/(?P<under>[1-9]\d*)(?!\.?\d))?
      | (?P<words>(?:{"|".join(_TENS)})(?:[-\ ](?:{"|".join(list(_WORDS)[1:10])}))?|{"|".join(_WORDS)})\b )
    (?P<scale>(?:\ (?:{"|".join(_SCALES)})\b)*)
    (?P<hundredths>\ ?(?:%|¢|per\ ?cent\b|cents?\b))?""",
    re.VERBOSE,
)
_MARKER = re.compile(r"####|\b(?:answer|result)(?: to [^.:=\n]{0,60}?)?(?: is| would be| should be)\b:?|\banswer ?[:=]")
_DENIED = re.compile(r"(?:\bnot|n't|rather than|instead of)(?: be| equal(?: to)?)? ?$")
_LABELLED_QUESTION = re.compile(
    r"(?:\n|(?<=[.!?]) )[\s*#\[]*(?:Q|Question|Problem|User|Human)(?: ?\d+)?[*\]]*:", re.IGNORECASE
)
_QUESTION_LINE = re.compile(r"\n[^\n]*\?(?=\s)")
_ACCENT = re.compile("(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+")  # in other scripts a mark makes another letter
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")


@dataclass
class _Number:
    value: float
    hundredths: bool  # "5 cents" and "5%" stand for 5 or for 0.05
    spelled: bool
    start: int

    @property
    def readings(self) -> tuple[float, ...]:
        return (self.value, self.value / 100) if self.hundredths else (self.value,)


def _plain(text: str) -> str:
    """Lower case, without Markdown's and LaTeX's decoration."""
    text = unicodedata.normalize("NFKC", re.sub("[²³]", "", text)).casefold()
    text = text.translate(str.maketrans("−⁄’", "-/'"))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("{,}", ","))
    text = re.sub(r"\\(?:text|mathbf)\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\*\*|`|\\[][()!,]|\\(?=[$%])", "", text)


def _numbers(text: str) -> list[_Number]:
    found = []
    for match in _NUMBER.finditer(text):
        if _DENIED.search(text[max(0, match.start() - 20) : match.start()]):
            continue
        if match["words"]:
            value = float(sum((_WORDS | _TENS)[word] for word in re.split("[- ]", match["words"])))
        else:
            value = float(match["digits"].replace(",", "") + (match["power"] or "")) / float(match["under"] or 1)
        value *= math.prod(_SCALES[word] for word in match["scale"].split()) * (-1 if match["sign"] else 1)
        found.append(_Number(value, bool(match["hundredths"]), bool(match["words"]), match.start()))
    return [number for number in found if not number.spelled] or found


def _declared(text: str) -> list[str]:
    """What the reply itself marks as its answer, the latest first."""
    marked = [_SENTENCE_END.split(text[found.end() :].strip())[0] for found in _MARKER.finditer(text)]
    return [*marked, *re.findall(r"\\boxed\{([^{}]*)\}", text)][::-1]


def _conclusion(sentence: str, first: bool) -> _Number | None:
    """The number after the last "=" or "is"; without those, the sentence's first or last."""
    sentence = re.split(r"\b(?:because|since)\b", sentence)[0] or sentence
    numbers = _numbers(re.sub(r"\([^()]*[a-z][^()]*\)", lambda aside: " " * len(aside[0]), sentence))
    numbers = numbers or _numbers(sentence)
    links = "=|≈" if first else r"=|≈|\b(?:is|are|equals?|gives?|costs?|be|get)\b"
    for link in reversed(list(re.finditer(links, sentence))):
        if following := [number for number in numbers if number.start >= link.end()]:
            return following[0]
    return numbers[0 if first else -1] if numbers else None


def _final_number(reply: str) -> _Number | None:
    text = _plain(reply)
    sentences = [s for s in reversed(_SENTENCE_END.split(text)) if not re.fullmatch(r"\s*\d+\.", s) or s == text]
    found = [_conclusion(sentence, True) for sentence in _declared(text)]
    last = [number for sentence in sentences or [text] if (number := _conclusion(sentence, False))]
    found += [number for number in last if not (number.spelled and number.value == 1)] + last  # "one" is a pronoun too
    return next(filter(None, found), None)


def _expected_number(expected: str) -> _Number | None:
    text = _plain(expected).strip()
    return _numbers(text)[0] if _NUMBER.fullmatch(text) else None


def _close(reply: str, expected: str, tolerance: float) -> bool:
    found, wanted = _final_number(reply), _expected_number(expected)
    if found is None or wanted is None:
        return False
    readings = (found.value,) if found.hundredths and wanted.hundredths else found.readings
    return any(math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12) for a in readings for b in wanted.readings)


@lru_cache(4096)
def _words(text: str) -> str:
    """Words and whole numbers, each between spaces. Scripts without spaces are taken a character at a time."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", _plain(text))
    text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", text)))
    text = text.translate(str.maketrans("øłđı", "oldi"))
    words = re.findall(r"\d+(?:\.\d+)+|[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+", text)
    return f" {' '.join(str(_WORDS.get(word, word)) for word in words)} "


def contains(reply: str, expected: str) -> bool:
    wanted = re.sub(r"^ (?:the|an?)(?= \S)", "", _words(expected))
    return wanted in _words(reply) if wanted.strip() else expected.strip() in reply


def _exact(reply: str, expected: str) -> bool:
    def bare(text: str) -> str:
        return " ".join(_plain(text).split()).strip("\"'“”").rstrip(".!").strip("\"'“”")

    return bare(reply) == bare(expected)


def _letter(text: str) -> str | None:
    found = re.fullmatch(r"\W*([a-z])\W*", _plain(text))
    return found[1] if found else None


def _choice(reply: str, expected: str) -> bool:
    """The marked letter, else a leading one, else the only one named. "A" and "I" are words too."""
    alone = r"\W*(?:option |choice )?\(?([a-z])(?:[).:,}]|\s*$|(?<![ai]) )"
    for text in (*_declared(_plain(reply)), _plain(reply)):
        if found := re.match(alone, text.split("\n")[0]):
            return found[1] == _letter(expected)
    named = re.findall(r"\(([A-Za-z])\)|\b([B-HJ-Z])\b(?!['’])|\b([AI])(?=[).,:*]|\s*$| is\b)", reply)
    return {"".join(groups).lower() for groups in named} == {_letter(expected)}


def first_answer(reply: str) -> str:
    """A reply without its thought, and without the questions that it goes on to ask itself."""
    if split := split_thought(reply):
        reply = split.answer
    reply = reply.lstrip()
    if labelled := _LABELLED_QUESTION.search(reply):
        reply = reply[: labelled.start()]
    # A question without a label may be a step of the reasoning, unless an answer was declared before it.
    for question in _QUESTION_LINE.finditer(reply):
        if any(_declared(_plain(reply[: question.start()]))):
            return reply[: question.start()]
    return reply


def final_answer(expected: str) -> str:
    """A worked solution that ends in "#### 18" means 18."""
    marked = re.search(r"####[ \t]*(\S[^\n]*)\s*\Z", expected)
    return marked[1].strip() if marked else expected


def _on_final_answers(compare: Callable[[str, str], bool]) -> Callable[[str, str], bool]:
    return lambda reply, expected: compare(first_answer(reply), final_answer(expected))


GRADERS: dict[str, Callable[[str, str], bool]] = {
    "number": _on_final_answers(lambda reply, expected: _close(reply, expected, 1e-12)),
    "approx": _on_final_answers(lambda reply, expected: _close(reply, expected, 0.01)),
    "contains": _on_final_answers(contains),
    "exact": _on_final_answers(_exact),
    "choice": _on_final_answers(_choice),
    "regex": lambda reply, expected: bool(re.search(expected, first_answer(reply))),
}


def default_grader(expected: str) -> str:
    return "number" if _expected_number(final_answer(expected)) else "contains"


def objection(grader: str, expected: str) -> str | None:
    """Why this grader cannot use this expected answer, if it cannot."""
    if grader in ("number", "approx") and not _expected_number(expected):
        return "is not a number, such as 1081, 0.05 or 1/20"
    if grader == "choice" and not _letter(expected):
        return "is not a single letter"
    if grader == "regex":
        try:
            re.compile(expected)
        except re.error as error:
            return f"is not a regular expression ({error})"
    return None
