"""An attribution in words and shades, for the terminal, the notebook and the page. All have one fixed scale."""

import bisect
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.cells import cell_len

from hookscope.apps.explain import citations
from hookscope.apps.explain.source_scores import SourceScores
from hookscope.pages.html import one_line
from hookscope.pages.shading import Shaded

FAINTEST, DARKEST = 0.5, 50.0  # nats
_STEPS, _GLYPHS = (FAINTEST, 1.5, 3.0, 6.0), " ░▒▓█"
_WIDTH = 100  # of a printed line
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # Chinese and Japanese, where each character counts as a word
_WORD = re.compile(rf"\s+|[{_UNSPACED}]|[^\s{_UNSPACED}]+")
CUT_OFF = {
    "limit": "The reply was cut off by the limit on new tokens. Raise --max-new-tokens (max_new_tokens=).",
    "window": "The reply was cut off because the window was full (the model's, or --max-length). Shorten the prompt.",
}


@dataclass
class Sentence:
    """One of the reply's, as it is shown."""

    words: list[tuple[str, float]]  # with the white space between them; each with its gain from the first citation
    cited: list[int]
    scores: np.ndarray  # [sources]
    joint: float | None  # what it loses without all of `cited`, where they matter only together

    @property
    def best(self) -> int:
        return int(self.scores.argmax())


def sentences(found: SourceScores) -> Iterator[Sentence]:
    text, last_characters = "".join(found.tokens), np.array([stop - 1 for _, stop in found.token_ranges])
    parts = zip(found.sentence_ranges, found.sentence_tokens, found.citations, found.by_sentence, found.sentence_groups)
    for (start, stop), tokens, cited, scores, group in parts:
        gains = np.zeros(len(tokens))
        if cited:
            gains = (group.per_token if group else found.per_token[cited[0]])[tokens]
        words = list(_WORD.finditer(text, start, stop))
        homes = np.searchsorted([word.end() for word in words[:-1]], last_characters[tokens], side="right")
        homes += np.array([bool(words) and words[home][0].isspace() for home in homes], int)  # for the word after it
        sums = np.bincount(homes, gains, len(words)).tolist()
        yield Sentence(list(zip((word[0] for word in words), sums)), cited, scores, gains.sum() if group else None)


def tint(nats: float) -> str:
    """A CSS colour: blue for what the reply gains from, and orange for what works against it."""
    if not abs(nats) >= FAINTEST:
        return "transparent"
    strength = 0.7 * min(1, math.log1p(abs(nats)) / math.log1p(DARKEST))
    return f"rgba({'40, 140, 220' if nats > 0 else '230, 120, 20'}, {strength:.2f})"


def shaded_words(sentence: Sentence) -> list[Shaded]:
    return [Shaded(word, tint(gain) * (gain >= FAINTEST), f"gains {gain:.1f} nats") for word, gain in sentence.words]


def figure(found: SourceScores, source: int, nats: float, digits: int = 1, about: str = "≈") -> str:
    return f"{'' if found.measured[source] else about}{nats:z.{digits}f}"


def shading(found: SourceScores, sentence: Sentence | None = None) -> dict[int, tuple[str, str]]:
    """The colour and figure of each source that has one, for a sentence or the whole answer. No citation, no colour."""
    scores = sentence.scores if sentence else found.scores
    cited = sentence.cited if sentence else [source for own in found.citations for source in own]
    shown = [*cited, *np.flatnonzero(np.abs(scores) >= FAINTEST).tolist(), int(scores.argmax())]
    marks = {n: (tint(scores[n] if cited else 0), figure(found, n, scores[n])) for n in shown}
    if sentence and sentence.joint is not None:
        marks |= dict.fromkeys(cited, (tint(sentence.joint), f"together {sentence.joint:.1f}"))
    return marks


def turns(found: SourceScores) -> Iterator[tuple[str, list[tuple[int | None, str]], list[str]]]:
    """Each message's role, its text in pieces with the number of each that is a source, and its tool calls."""
    own: dict[int, list[tuple[int, int, int]]] = {}
    for source, (number, start, stop) in enumerate(found.places):
        own.setdefault(number, []).append((start, stop, source))
    for number, message in enumerate(found.messages):
        text, pieces, done = message["content"], list[tuple[int | None, str]](), 0
        for start, stop, source in sorted(own.get(number, ())):
            pieces += [(None, text[done:start]), (source, text[start:stop])]
            done = stop
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [f"{one['name']}({json.dumps(one['arguments'], ensure_ascii=False, default=str)})" for one in functions]
        yield message["role"], [piece for piece in (*pieces, (None, text[done:])) if piece[1]], calls


def remarks(found: SourceScores) -> list[str]:
    said = []
    best = next((n for n in found.layered if any(n in cited for cited in found.citations)), None)
    if found.cut_off:
        said.append(CUT_OFF[found.cut_off])
    if about_system := _about_system(found):
        said.append(about_system)
    if not found.used:
        said.append("No source matters much by itself: the answer rests on none of them.")
    if found.together:
        said.append(
            f"Sources {listed(found.together)} matter far more together: without all of them the whole answer loses "
            f"{found.together_score:.1f} nats."
        )
    elif best is not None and (blocks := found.read_in(best)):
        depth = found.by_layer.shape[1]
        where = f"block {blocks[0]}" if blocks[0] == blocks[1] else f"blocks {blocks[0]} to {blocks[1]}"
        said.append(f"For the whole reply, source {best} is read mostly in {where} of {depth}, counted from 0.")
    return said


def listed(numbers: list[int]) -> str:
    return " and ".join(filter(None, [", ".join(map(str, numbers[:-1])), str(numbers[-1])]))


def as_text(found: SourceScores) -> str:
    lines, roles, shown = [], found.roles, list(sentences(found))

    def line(lead: str, sentence: Sentence, source: int) -> str:
        role = f"{roles[source]}: " if len(found.messages) > 1 else ""
        start = f"  {lead:<10}{figure(found, source, sentence.scores[source], 2, '~'):>7}  [{source}] {role}"
        return start + one_line(found.sources[source], _WIDTH - len(start))

    for sentence in shown:
        lines += _shaded(sentence.words)
        lines += [line("and on" if n else "rests on", sentence, source) for n, source in enumerate(sentence.cited)]
        if sentence.joint is not None:
            lines.append(f"  {'together':<10}{sentence.joint:7.2f}  Each stands in for the other.")
        if not sentence.cited:
            lines += ["  rests on no source", line("nearest", sentence, sentence.best)]
        lines.append("")
    key = f"A number is the nats that the sentence loses without that source. Sources in all: {len(found.sources)}."
    if not all(found.measured[sentence.cited or sentence.best].all() for sentence in shown):
        key += " ~ marks an estimate."
    if any(sentence.cited for sentence in shown):
        scale = "  ".join(map("{} {:g}".format, _GLYPHS[1:], _STEPS))
        key += f"\nWhat a word gains from the first source: {scale} nats or more."
    return "\n".join([*lines, key, *remarks(found) + found.notes])


def _shaded(words: list[tuple[str, float]]) -> list[str]:
    """Lines of words, each with a line of shades under it."""
    lines = [["", ""]]
    for word, gain in words:
        word = " " if word.isspace() else word
        if word != " " and lines[-1][0] and cell_len(lines[-1][0] + word) > _WIDTH:
            lines.append(["", ""])
        lines[-1][0] += word
        lines[-1][1] += _GLYPHS[bisect.bisect_right(_STEPS, gain)] * cell_len(word)
    return [line.rstrip() for pair in lines for line in pair if line.strip()]


def _about_system(found: SourceScores) -> str | None:
    """Names the part of the answer for which the system message most outweighs the best source."""
    if (losses := found.without_system) is None:
        return None
    parts = [("the answer", np.arange(len(losses)))]
    if len(found.sentences) > 1:
        parts += [(f"“{one_line(text, 50)}”", own) for text, own in zip(found.sentences, found.sentence_tokens)]
    rivals = [
        (name, losses[own].sum(), found.per_token[:, own].sum(1).max())
        for name, own in parts
        if citations.matters(losses[own])
    ]
    name, loss, best = max(rivals, key=lambda rival: rival[1] - rival[2], default=("", 0, 0))
    if loss <= best:
        return None
    return (
        f"The system message matters more than the best source: without it, {name} loses {loss:.1f} nats, against "
        f"{best:z.1f}. Give the whole conversation, without a context, to make its sentences sources too."
    )
