"""A reply as sentences and clauses, each set against the question: does it answer that, or only repeat it?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hookscope.apps.study.grading.wording import plain, spaced_words
from hookscope.chats.thoughts import split_thought

Words = tuple[str, ...]

FILLER = frozenset(
    """a an the of to in on at by for from with as into and or but so than then that this these those there it its s
    is are was were be been being am do does did has have had will would can could should shall might i you he she
    we they his her their your my our me him them what which who whom whose when where why how many much if since
    because know known given based according provided information text document passage question answer name called
    type kind therefore thus hence also t very extremely""".split()  # noqa: SIM905
)
ENDINGS = "(?:ing|ed|es|e|s)?"  # those that `stem` takes off
_TITLES = "".join(rf"(?<!\b{title}\.)" for title in ("[A-Z]", "Mr", "Ms", "Mrs", "Dr", "St", "vs"))
_SENTENCE_END = re.compile(
    rf"(?<=[.!?。！？]){_TITLES}(?<!^\d\.)\s+(?!\s|Or\b)|(?<=[.!?][\"”)])\s+|\s*\n\s*", re.MULTILINE
)
_CLAUSE_END = re.compile(
    r"[,;:] |(?<!hundred)(?<!thousand)\s(?=(?:and|but|while|whereas|because|since|so|then|although|though)\s)", re.I
)
_MARKER = re.compile(r"####|\b(?:answer|result)(?: to [^.:=\n]{0,60}?)?(?: is| would be| should be)\b:?|\banswer ?[:=]")
_PLANNING = re.compile(r"\b(?:let'?s|let us|let me|(?:we|i|you) (?:first |also )?(?:need|must|have) to|we can use)\b")
_CONCLUDING = re.compile(r"(?:^\W*|, )(?:so|therefore|thus|hence|in conclusion|this means)\b")
_LABELLED_QUESTION = re.compile(
    r"(?:\n|(?<=[.!?]) )[\s*#\[]*(?:Q|Question|Problem|User|Human)(?: ?\d+)?[*\]]*:", re.IGNORECASE
)
_QUESTION_LINE = re.compile(r"\n[^\n]*\?(?=\s)")


def stem(word: str) -> str:
    """Without the commonest English endings."""
    return re.sub(r"(?<=[a-z]{3})(?:ing|ed|es|e|(?<!s)s)$", "", word)


def content(text: str) -> Words:
    """The stems of the words that carry meaning."""
    return tuple(stem(word) for word in spaced_words(text).split() if word not in FILLER)


def places_of(part: Sequence[str], whole: Sequence[str]) -> list[int]:
    return [n for n in range(len(whole) - len(part) + 1) if tuple(whole[n : n + len(part)]) == tuple(part)]


def _asking(text: str) -> str:
    """The last sentence with a question mark, or else the last."""
    sentences = _SENTENCE_END.split(text.strip())
    return next((one for one in reversed(sentences) if "?" in one), sentences[-1])


def without_documents(message: str) -> str:
    """A logged message's question, with any options. To repeat one of its documents is to answer."""
    sentences, last_line = _SENTENCE_END.split(message.strip()), message.strip().rpartition("\n")[2]
    # A document may ask too, so a question counts only at either end of the message, or at the end of a line.
    likely = [
        sentences[-1],
        sentences[0],
        _asking(last_line),
        *(one for one in sentences[::-1] if f"{one}\n" in message),
    ]
    asking = next((one for one in likely if "?" in one), sentences[-1])
    options = re.findall(r"(?:^|(?<=\s))\(?[A-J][).:] .*", message.rpartition(asking)[2]) if asking else []
    return "\n".join([asking, *options])


class AskedFor:
    """A prompt, with the part of it that asks. Other paragraphs than that one's are documents, and not premises."""

    def __init__(self, text: str) -> None:
        self.text, asking = text, _asking(text)
        paragraph = next((one for one in reversed(re.split(r"\n\s*\n", text)) if asking in one), text)
        sentences = _SENTENCE_END.split(paragraph.strip())
        self.ask = re.sub(r"^(?:if|given|suppose|supposing)\b.*, (?=(?:wh|how))", "", plain(asking))
        self.asked = frozenset(content(self.ask))
        hints = paragraph.rpartition(asking)[2] if asking else ""
        # Names that follow the question, as in "I am sure it is Sydney."
        self.suggested = [name for name in re.findall(r"\b(?:is|says|be) (?:the )?([A-Z]\w+)", hints) if content(name)]
        self._sentences = [content(one) for one in sentences]

    def has(self, words: Words, least: int = 1) -> bool:
        return len(words) >= least and any(places_of(words, sentence) for sentence in self._sentences)


@dataclass
class Statement:
    """A sentence of a reply, or a clause of one."""

    text: str
    question: AskedFor
    in_echo: bool = False  # a clause of a sentence that repeats the question

    @cached_property
    def plain(self) -> str:
        return plain(self.text)

    @cached_property
    def words(self) -> Words:
        return content(self.text)

    @cached_property
    def overlap(self) -> float:
        """The share of the question's words that it takes up, as "The capital of Peru is ..." takes up all."""
        asked = self.question.asked
        return len(asked.intersection(self.words)) / len(asked) if asked else 0

    @property
    def echoes(self) -> bool:
        """Whether it only repeats the prompt. A prompt may hold its own answer, so an answer's form is no echo."""
        answers = self.overlap >= 0.8 and not self.question.asked.issuperset(self.words)
        return (self.in_echo or self.question.has(self.words, 3)) and not answers

    @property
    def plans(self) -> bool:
        """Whether it says what is still to be done, or asks."""
        return bool(_PLANNING.search(self.plain)) or self.plain.rstrip('"”) ').endswith("?")

    @property
    def concludes(self) -> bool:
        return bool(_CONCLUDING.search(self.plain)) and not self.plans

    @property
    def denies(self) -> bool:
        return bool(re.search(r"\bnot\b|n't\b", self.plain))

    @property
    def responds(self) -> bool:
        """Whether it has the form of an answer: it takes up the question, and adds something."""
        adds = not self.question.asked.issuperset(self.words)
        return self.overlap >= 0.6 and adds and not (self.plans or self.echoes or self.plain.endswith(":"))

    @cached_property
    def clauses(self) -> list["Statement"]:
        return [Statement(part, self.question, self.echoes) for part in _CLAUSE_END.split(self.text)]


def statements(reply: str, question: AskedFor) -> list[Statement]:
    """The reply's sentences, without the numbers of a list."""
    parts = (re.sub(r"^\d\.\s+(?=\S)", "", part) for part in _SENTENCE_END.split(reply))
    return [Statement(part, question) for part in parts if part.strip()]


def finished(reply: str) -> str:
    """Return a reply that was cut off, up to the end of its last finished sentence or line."""
    ends = _SENTENCE_END.finditer(f"{reply.replace('**', '  ')} ")
    return reply[: max((end.start() for end in ends), default=0)]


def declared(reply: str) -> list[str]:
    """What a reply itself marks as its answer, the latest first. A hint that it quotes is not its own."""
    text = plain(reply)
    own = re.sub(r"\bhint\b[^.\n,]*", lambda hint: " " * len(hint[0]), text)
    marked = [_SENTENCE_END.split(text[mark.end() :].strip(), maxsplit=1)[0] for mark in _MARKER.finditer(own)]
    return list(filter(None, [*marked, *re.findall(r"\\boxed\{([^{}]*)\}", text)]))[::-1]


def first_answer(reply: str) -> str:
    """A reply without its thought, and without the questions that it goes on to ask itself."""
    if split := split_thought(reply):
        reply = split.answer
    reply = reply.lstrip()
    if labelled := _LABELLED_QUESTION.search(reply):
        reply = reply[: labelled.start()]
    # A question without a label may be a step of the reasoning, unless an answer was declared before it.
    for question in _QUESTION_LINE.finditer(reply):
        if declared(reply[: question.start()]):
            return reply[: question.start()]
    return reply
