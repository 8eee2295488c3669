import json
import random
import textwrap

import pytest

from hookscope import HookscopeError
from hookscope.apps.explain.sentences import split

PROSE = [
    "The mill on the east bank was built by Dr. Ada Voss in 1840, and it ground corn for the whole valley.",
    "It had three faults: the wheel leaked, the roof sagged, and the dam - which was older - gave way on May 12.",
    "Nobody was hurt!",
    "The New York Times wrote about it twice, at a time when 1,200 people lived in the town of Ash.",
]
LINES = {
    "table": ["| Tool | Price |", "|---|---|", "| Saw | 12.50 |", "| Axe. Blunt. | 9 |"],
    "tabs": ["tool\tprice", "Saw\t12", "Axe\t9"],
    "csv": ["tool,price,note", "Saw,12,Sharp. Very.", "Axe,9,blunt"],
    "bullets": ["Bring these:", "- a rope", "- Dry socks. Two pairs.", "  - wool", "* a lamp"],
    "numbers": ["1. Open the lid.", "2. Wait", "3) Close it"],
    "bare list": ["rope", "dry socks", "a lamp with a red shade"],
    "steps": ["Ada asked for help", "Tom opened a ticket", "It was closed at noon."],
    "log": [
        "2031-04-02 10:00:01 INFO Started. Listening on port 80.",
        "2031-04-02 10:00:07 ERROR the disk is full and nothing more can be written",
        "2031-04-02 10:00:09 WARN retrying",
    ],
    "code": ["import sys", "def f(x):", "    y = x + 1", "    return y", "print(f(2))"],
    "fenced": ["```", "say this. Then that", "and more words in a line that is just as long", "```"],
    "json": ["{", '  "name": "Ada. Voss",', '  "tags": ["a", "b"],', '  "age": 41', "}"],
    "json lines": ['{"a": 1, "b": 2}', '{"a": 3, "b": 4}'],
    "fields": ["Name: Ada Voss", "Order number: 12", "Note: She left early."],
    "heading": ["The Old Mill", "It ground corn."],
}


def pieces(text, language=None):
    return [text[start:stop] for start, stop in split(text, language)]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("kind", LINES)
def test_lines_are_pieces(kind, end):
    assert pieces(end.join(LINES[kind])) == LINES[kind]
    assert pieces(f"Look here. It follows.{end * 2}{end.join(LINES[kind])}{end * 2}That is all.")[2:-1] == LINES[kind]


@pytest.mark.parametrize("width", [*range(24, 100, 3), 1000])
def test_wrapping_changes_nothing(width):
    assert [" ".join(piece.split()) for piece in pieces(textwrap.fill(" ".join(PROSE), width))] == PROSE


def test_a_wrapped_item_is_one_and_a_numbered_document_has_sentences():
    assert pieces("- a rope that is long enough\n  for the cliff\n- socks") == [
        "- a rope that is long enough\n  for the cliff",
        "- socks",
    ]
    assert pieces("Read:\n[1] Saws cut. They rust.\n[2] Axes split.") == [
        "Read:",
        "[1] Saws cut.",
        "They rust.",
        "[2] Axes split.",
    ]


def test_json_on_one_line_is_cut_into_items():
    assert pieces('{"a": "x, y", "b": [1, 2], "c": {"d": 1, "e": null}}') == [
        '{"a": "x, y",',
        '"b": [1, 2],',
        '"c": {"d": 1,',
        '"e": null}}',
    ]
    assert pieces('Found: [{"a":1,"b":2},{"a":3,"b":4}]') == ['Found: [{"a":1,"b":2},', '{"a":3,"b":4}]']
    assert pieces('I ran it. It gave {"a": 1, "b": 2}') == ["I ran it.", 'It gave {"a": 1,', '"b": 2}']
    assert pieces(json.dumps({"n": 1, "text": " ".join(PROSE)}))[2:4] == PROSE[1:3]


def test_inches_are_no_quotes():
    sentences = ['A 2" nail bends.', "It is cheap.", 'A 3" one holds.', 'She said "take 4".', "We did."]
    assert pieces(" ".join(sentences)) == sentences


def test_the_language_reaches_the_splitter():
    sentences = ["Am 2. Juni kommen ca. 40 Gäste.", "Es regnet."]
    assert pieces(" ".join(sentences), "de-AT") == sentences != pieces(" ".join(sentences))
    with pytest.raises(HookscopeError, match="a code such as 'de'"):
        split("Ja.", "German")


def test_only_white_space_is_ever_lost():
    rng = random.Random(0)
    parts = [*" \n\n\t\r.,:\"'{}[]|-#1é。\x0b\x85\u2028", "word ", "Word. ", "```", '{"a": ', "[1] ", "\\n", "x" * 90]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randint(0, 40)))
        found = pieces(text)
        assert all(map(str.strip, found)) and "".join("".join(found).split()) == "".join(text.split())
