"""The words and the numbers of a text, whatever their case, accents and decoration."""

import math
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from text_to_num import alpha2digit

_SCALES = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(
    rf"""(?<![\w.])
    (?P<sign>(?<!\))-)? [$€£]?
    (?P<digits>(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|\.\d+) (?P<power>e[-+]?\d+)?
    (?:/(?P<under>[1-9]\d*)(?!\.?\d))?
    (?P<scale>(?:\ (?:{"|".join(_SCALES)})\b)*)
    (?P<hundredths>\ ?(?:%|¢|per\ ?cent\b|cents?\b))?""",
    re.VERBOSE,
)
_DENIED = re.compile(r"(?:\bnot|n't|than|instead of)(?: be| equal(?: to)?)? ?$")
_ACCENT = re.compile("(?<=[a-z\u03b1-\u03c9])[\u0300-\u036f]+")  # in other scripts a mark makes another letter


@dataclass(frozen=True)
class Number:
    value: float
    hundredths: bool  # "5 cents" and "5%" stand for 5 or for 0.05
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


def in_digits(text: str) -> str:
    """A `plain` text with "two hundred fifty" as "250". Ordinals and "hundreds" are no numbers, and stay."""
    parts = re.split(r"(\b\w+(?:s|th)\b|\b(?:first|second|third)\b|\d [a-z]+)", text)
    parts[::2] = [alpha2digit(part, "en", 0) for part in parts[::2]]
    return "".join(parts)


def numbers_in(text: str) -> list[Number]:
    """Of a `plain` text, without those that it denies."""
    found = []
    for match in _NUMBER.finditer(text):
        if not _DENIED.search(text[max(0, match.start() - 20) : match.start()]):
            value = float(match["digits"].replace(",", "") + (match["power"] or "")) / float(match["under"] or 1)
            value *= math.prod(_SCALES[word] for word in match["scale"].split()) * (-1 if match["sign"] else 1)
            found.append(Number(value, bool(match["hundredths"]), *match.span()))
    return found


def with_numbers(text: str) -> str:
    """Numbers in words count only where a text has none in digits."""
    return text if numbers_in(text) else in_digits(text)


def as_number(text: str) -> Number | None:
    """If the text is one number and nothing else."""
    text = with_numbers(plain(text).strip())
    return numbers_in(text)[0] if _NUMBER.fullmatch(text) else None


@lru_cache(4096)
def spaced_words(text: str) -> str:
    """Words and whole numbers, each between spaces. Scripts without spaces are taken a character at a time."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", in_digits(plain(text)))
    text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", text)))
    text = text.translate(str.maketrans("øłđı", "oldi"))
    words = re.findall(r"\d+(?:\.\d+)+|[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+", text)
    return f" {' '.join(words)} "


def contains(text: str, expected: str) -> bool:
    """Whether the text has the expected words, whole and in a row. Each word of a spelled number counts by itself."""
    words, wanted = (spaced_words(re.sub(r"(?<=[a-z])[ -]", "; ", one)) for one in (text, expected))
    wanted = re.sub(r"^ (?:the|an?)(?= \S)", "", wanted)
    return wanted in words if wanted.strip() else expected.strip() in text
