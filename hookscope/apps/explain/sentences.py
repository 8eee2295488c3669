"""Cut a text as its reader would: prose into sentences, and tables, lists, logs, code and JSON into lines or items."""

import itertools
import re
from collections.abc import Iterator
from enum import Enum

import sentencex

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range

_SHORT = 200  # characters: up to here a list's item is one piece, and beyond it its sentences are
_RECORD = 120  # the same for an object in a JSON list
_BULLET = re.compile(r"\s*(?:[-*+•‣▪–]|\(?\d{1,3}[.)]|\(?[a-z]\))\s+")
_LABEL = re.compile(r"\s*(?:\[\w{1,12}\]:?|(?:[A-Z][\w-]*(?: [\w-]+){0,2}|[\w.-]+):)\s+")  # "[1] ", "Order number: "
_RIGID = re.compile(
    r"""
    ^\s*(?: [|{}\]] | \[\s*(?:[\[{"']|$) | \#{1,6}\s | // | </?\w+.*>\s*$ | [-=_*~+]{3} | "[^"]*"\s*: )  # markup
    | ^\s*\[?(?: \d{4}[-/]\d\d[-/]\d\d | (?:[A-Z][a-z]{2}\s+\d+\s)?\d\d:\d\d:\d\d | \d{1,3}(?:\.\d{1,3}){3}\s
                 | (?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|FATAL|CRITICAL)\b )  # logs
    | ^\s*(?:\w+\s+)?[\w.\[\]]+\s*[-+:]?=\s*\S | ^\s*(?:def|class)\s+\w+[(:] | ^\s*[\w.]+\(.*\);?\s*$ | \{\s*$  # code
    | \S\t+\S | \s\|\s | \w\ {3,}\S | [^\s\d][,;][^\s"'”’)\]] | \d[,;][^\W\d]  # columns
    """,
    re.VERBOSE,
)
_STOP = r"""(?:[.!?…]["'”’)\]]*(?=\s|$)|[。！？।؟])"""
_JSON_START = re.compile(r"""\{\s*["'][^"']*["']\s*:|\[\s*[{"']|^\s*\[(?=-?[\d.]+,|\[)""")
_JSON_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\[\]{},]""")


class _LineKind(Enum):
    PROSE = "may go on from the line before"
    ITEM = "starts with a bullet or a label, and may go on in the next line"
    RIGID = "stands by itself"


def checked_language(language: str | None) -> str:
    """Full stops of other scripts are known under any language, which adds its abbreviations."""
    code = re.fullmatch(r"([a-z]{2,3})([-_]\w+)*", str(language or "en").strip().lower())
    if not code:
        raise HookscopeError(f"language (--language) is a code such as 'de' or 'fr', not {language!r:.40}.")
    return code[1]


def split(text: str, language: str | None = None) -> list[Range]:
    """The pieces' characters, in order. Only white space lies between them."""
    language, pieces = checked_language(language), list[Range]()
    for lines, fenced in _paragraphs(text):
        texts = [text[start:stop] for start, stop in lines]
        kinds = [_LineKind.RIGID] * len(lines) if fenced else _kinds(texts)
        has_several = kinds.count(_LineKind.RIGID) > 1
        for first, after in _runs(texts, kinds):
            start, stop = lines[first][0], lines[after - 1][1]
            among_its_like = has_several and stop - start <= 2 * _SHORT
            found = _cut(text[start:stop], kinds[first], among_its_like, language)
            pieces += [(start + low, start + high) for low, high in found]
    return pieces


def _paragraphs(text: str) -> Iterator[tuple[list[Range], bool]]:
    """Lines that no blank one parts, without the white space at their ends, and whether they are fenced as code."""
    lines, fenced = list[Range](), False
    for found in re.finditer(r"^.*$", text, re.MULTILINE):
        line = found[0].rstrip()
        is_fence = line.lstrip().startswith("```") and line.count("```") == 1
        if lines and (not line or is_fence):
            yield lines, fenced
            lines = []
        if is_fence:
            yield [(found.start(), found.start() + len(line))], True
            fenced = not fenced
        elif line:
            lines.append((found.start(), found.start() + len(line)))
    if lines:
        yield lines, fenced


def _kinds(lines: list[str]) -> list[_LineKind]:
    kinds = [
        _LineKind.RIGID
        if _RIGID.search(line) and not _is_wordy(line)
        else _LineKind.ITEM
        if _marker(line)
        else _LineKind.PROSE
        for line in lines
    ]
    # Wrapping may leave a number, a date or a dash at the start of a line, in the middle of a sentence.
    width = max(map(len, lines))
    if 3 * sum(kind is not _LineKind.PROSE for kind in kinds[1:]) <= max(len(lines), 3):
        for n in range(1, len(lines)):
            wrapped = _is_full(lines[n - 1], lines[n], width) and not re.search(rf"(:|{_STOP})$", lines[n - 1])
            if wrapped and kinds[n - 1] is _LineKind.PROSE and re.search(rf"{_STOP}$", lines[-1]):
                kinds[n] = _LineKind.PROSE
    return kinds


def _is_wordy(line: str) -> bool:
    """Sentences with a slip, such as a comma without its space, or a formula."""
    sentences = len(re.findall(_STOP, line))
    return (
        line.lstrip()[0].isalpha()
        and not re.match(r"\s*[A-Z]{4}|.*[\t|]", line)
        and line.count(" ") >= 4
        and (sentences > 1 or (sentences == 1 and len(line) > _SHORT))
    )


def _marker(line: str) -> re.Match[str] | None:
    return _BULLET.match(line) or _LABEL.match(line)


def _is_full(line: str, after: str, width: int) -> bool:
    """Whether the next word would hardly have fitted."""
    return width >= 16 and len(line) + 1 + len(after.split()[0]) >= 0.75 * width


def _runs(lines: list[str], kinds: list[_LineKind]) -> Iterator[Range]:
    """The lines that belong together, since only wrapping parts them."""
    width, has_sentences = max(map(len, lines)), re.search(_STOP, "\n".join(lines))
    is_list = (
        len(lines) > 2 and all(line[0].isupper() for line in lines) and not re.search(rf"{_STOP} ", "\n".join(lines))
    )

    def goes_on(n: int) -> bool:
        before, line = lines[n - 1], lines[n]
        if kinds[n] is not _LineKind.PROSE or kinds[n - 1] is _LineKind.RIGID or is_list:
            return False
        full, small, words = _is_full(before, line, width), line.lstrip()[0].islower(), len(before.split())
        if kinds[n - 1] is _LineKind.ITEM and _BULLET.match(before):
            return words > 3 and (small or line[0].isspace())
        if not has_sentences:
            return full and small and words > 7
        if before.endswith(":"):
            return full and small
        unfinished = re.search(_STOP, "\n".join(lines[n : n + 12]))
        is_heading = n == 1 and not small and before.istitle()
        return bool(unfinished) and not is_heading and (full or (small and words > 1))

    return itertools.pairwise([0, *(n for n in range(1, len(lines)) if not goes_on(n)), len(lines)])


def _cut(run: str, kind: _LineKind, among_its_like: bool, language: str) -> list[Range]:
    if not among_its_like and "\n" not in run and run.endswith(("}", "]")) and (found := _JSON_START.search(run)):
        prose = [stop for _, stop in _sentences(run, 0, found.start(), language)[:-1]]
        ends = [0, *prose, *_item_ends(run, found.start()), len(run)]
        items = [_trimmed(run, start, stop) for start, stop in itertools.pairwise(ends) if run[start:stop].strip()]
        return [piece for item in items for piece in _of_value(run, item, language)]
    if (kind is _LineKind.RIGID and len(run) <= 2 * _SHORT) or (_BULLET.match(run) and len(run) <= _SHORT):
        return [(0, len(run))]
    if run.startswith(("  ", "\t")) and "\n" not in run and not re.search(_STOP, run):  # code keeps its indentation
        return [(0, len(run))]
    marker = _marker(run)
    first, *others = _sentences(run, marker.end() if marker else 0, len(run), language)
    return [(_trimmed(run, 0, len(run))[0], first[1]), *others]


def _item_ends(line: str, start: int) -> list[int]:
    """After the commas of JSON on one line. A short record in a list stays whole, and so does a short inner list."""
    ends: list[int] = []
    opened: list[tuple[str, int, int]] = []  # each bracket, its place, and the number of ends before it
    for token in _JSON_TOKEN.finditer(line, start):
        if token[0] in ("[", "{"):
            opened.append((token[0], token.start(), len(ends)))
        elif token[0] in ("]", "}") and opened:
            bracket, place, before = opened.pop()
            is_record = opened and (opened[-1][0] == "[" or (bracket == "[" and "{" not in line[place : token.end()]))
            if is_record and token.end() - place <= _RECORD:
                del ends[before:]
        elif token[0] == "," and opened:
            ends.append(token.end())
    return ends


def _of_value(line: str, item: Range, language: str) -> list[Range]:
    """A long text in JSON is cut at its sentences and its line breaks, which are written as two characters."""
    start, stop = item
    if stop - start <= _SHORT:
        return [item]
    plain = line[start:stop].replace('"', "″")
    ends = [0, *(found.end() for found in re.finditer(r"(?:\\n)+", plain)), len(plain)]
    parts = [_sentences(plain, low, high, language) for low, high in itertools.pairwise(ends)]
    return [(start + low, start + high) for part in parts for low, high in part]


def _sentences(text: str, start: int, stop: int, language: str) -> list[Range]:
    """The splitter never cuts within quotes, so it must not take a mark for inches for one."""
    characters, quoting = list(re.sub(r"[\r\n]", " ", text[start:stop])), False
    for found in re.finditer('"', text[start:stop]):
        if not quoting and found.start() and characters[found.start() - 1] in "0123456789¼½¾":
            characters[found.start()] = "″"
        else:
            quoting = not quoting
    plain, done, ends = "".join(characters), 0, [0]
    for piece in sentencex.segment(language, plain):
        if sentence := piece.strip():
            done = plain.index(sentence, done) + len(sentence)
            ends.append(done)
    pairs = itertools.pairwise([*ends, len(plain)])
    return [_trimmed(text, start + low, start + high) for low, high in pairs if plain[low:high].strip()]


def _trimmed(text: str, start: int, stop: int) -> Range:
    piece = text[start:stop]
    return stop - len(piece.lstrip()), start + len(piece.rstrip())
