"""The words and the numbers of a text, whatever their case, accents and decoration."""

import math
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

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
_DENIED = re.compile(r"(?:\bnot|n't|rather than|instead of)(?: be| equal(?: to)?)? ?$")
_ACCENT = re.compile("(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+")  # in other scripts a mark makes another letter


@dataclass(frozen=True)
class Number:
    value: float
    hundredths: bool  # "5 cents" and "5%" stand for 5 or for 0.05
    spelled: bool
    start: int
    stop: int

    def equals(self, wanted: "Number", tolerance: float) -> bool:
        ours = (self.value,) if self.hundredths and wanted.hundredths else self._readings
        return any(math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12) for a in ours for b in wanted._readings)

    @property
    def _readings(self) -> tuple[float, ...]:
        return (self.value, self.value / 100) if self.hundredths else (self.value,)


def plain(text: str) -> str:
    """Lower case, without Markdown's and LaTeX's decoration."""
    text = unicodedata.normalize("NFKC", re.sub("[²³]", "", text)).casefold()
    text = text.translate(str.maketrans("−⁄’", "-/'"))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("{,}", ","))
    text = re.sub(r"\\(?:text|mathbf)\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\*\*|`|\\[][()!,]|\\(?=[$%])", "", text)


def numbers_in(text: str) -> list[Number]:
    """Of a `plain` text, without those that it denies. Numbers in words count only where it has none in digits."""
    found = []
    for match in _NUMBER.finditer(text):
        if _DENIED.search(text[max(0, match.start() - 20) : match.start()]):
            continue
        if match["words"]:
            value = float(sum((_WORDS | _TENS)[word] for word in re.split("[- ]", match["words"])))
        else:
            value = float(match["digits"].replace(",", "") + (match["power"] or "")) / float(match["under"] or 1)
        value *= math.prod(_SCALES[word] for word in match["scale"].split()) * (-1 if match["sign"] else 1)
        found.append(Number(value, bool(match["hundredths"]), bool(match["words"]), *match.span()))
    return [number for number in found if not number.spelled] or found


def as_number(text: str) -> Number | None:
    """If the text is one number and nothing else."""
    text = plain(text).strip()
    return numbers_in(text)[0] if _NUMBER.fullmatch(text) else None


@lru_cache(4096)
def spaced_words(text: str) -> str:
    """Words and whole numbers, each between spaces. Scripts without spaces are taken a character at a time."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", plain(text))
    text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", text)))
    text = text.translate(str.maketrans("øłđı", "oldi"))
    words = re.findall(r"\d+(?:\.\d+)+|[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+", text)
    return f" {' '.join(str(_WORDS.get(word, word)) for word in words)} "


def contains(text: str, expected: str) -> bool:
    """Whether the text has the expected words, whole and in a row."""
    wanted = re.sub(r"^ (?:the|an?)(?= \S)", "", spaced_words(expected))
    return wanted in spaced_words(text) if wanted.strip() else expected.strip() in text
