"""The numbers of an attribution. `result.py` adds the ways to show them."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hookscope.apps.explain import citations
from hookscope.apps.explain.citations import Group
from hookscope.apps.explain.sentences import split
from hookscope.apps.explain.sources import BLANK_LINE
from hookscope.chats.messages import Messages
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range, Span, checked_span
from hookscope.text.chat_templates import Place

_ARRAYS = {"per_token": float, "measured": bool, "ranking": int, "by_layer": float, "without_system": float}


@dataclass(repr=False, eq=False)
class SourceScores:
    question: str
    answer: str
    sources: list[str]
    gaps: list[str]  # what stands before each source in its message, back to the source before; and after the last
    tokens: list[str]  # of the answer
    logprob: float  # of the answer, with the whole prompt
    per_token: np.ndarray  # [sources, tokens]
    measured: np.ndarray  # [sources], bool: from a real deletion, or an estimate?
    ranking: np.ndarray  # best first; the first few are those that matter most together
    used: bool  # does any sentence have a citation?
    together: list[int]
    together_score: float | None
    by_layer: np.ndarray  # [sources, blocks]: the loss with a source hidden from that block on; NaN if not computed
    control: int | None
    method: str
    notes: list[str] = field(default_factory=list)
    plan: str = ""  # that ran, as in `Scores`
    messages: Messages = field(default_factory=list)  # the prompt, in the shape that the chat template got
    places: list[Place] = field(default_factory=list)  # a source is messages[message]["content"][start:stop]
    token_ranges: list[Range] = field(default_factory=list)  # each token's characters in "".join(tokens)
    sentence_ranges: list[Range] = field(default_factory=list)  # each sentence's
    groups: list[Group] = field(default_factory=list)  # that matter only together, to the answer or to a sentence
    without_system: np.ndarray | None = None  # [tokens]: the loss without a system message that is no source
    cut_off: str | None = None  # why the model's own reply ended early: "limit" (of new tokens) or "window"

    def __post_init__(self) -> None:
        """Fill in the places and ranges where a stored result lacks them, and drop a control that has an effect."""
        if self.control is not None and not citations.has_no_effect(
            self.scores[self.control], self.by_layer[self.control]
        ):
            self.control = None  # version 0.2.0 stored controls that it had not checked
        if not self.places:
            ends = np.cumsum([len(gap + text) for gap, text in zip(self.gaps, self.sources)]).tolist()
            context = "".join(gap + text for gap, text in zip(self.gaps, [*self.sources, ""]))
            self.messages = [{"role": "user", "content": f"{context}{BLANK_LINE}{self.question}"}]
            self.places = [(0, end - len(text), end) for end, text in zip(ends, self.sources)]
        if not self.token_ranges:
            pairs = itertools.pairwise([0, *itertools.accumulate(map(len, self.tokens))])
            self.token_ranges = [(start, max(stop, start + 1)) for start, stop in pairs]
        self.sentence_ranges = self.sentence_ranges or sentence_ranges("".join(self.tokens), self.token_ranges, None)

    def to_json(self) -> dict[str, Any]:
        def plain(array: np.ndarray | None) -> Any:
            return None if array is None else np.where(array == array, array, None).tolist()  # type: ignore[call-overload]

        groups = [(group.sources, group.per_token.tolist()) for group in self.groups]
        return vars(self) | {name: plain(getattr(self, name)) for name in _ARRAYS} | {"groups": groups}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        changed: dict[str, Any] = {
            name: np.array(saved[name], to) for name, to in _ARRAYS.items() if saved.get(name) is not None
        }
        changed["groups"] = [Group(sources, np.array(losses)) for sources, losses in saved.get("groups", ())]
        for name in ("places", "token_ranges", "sentence_ranges"):
            changed[name] = list(map(tuple, saved.get(name, ())))
        found = cls(**saved | changed)
        if not len(found.sources) == len(found.per_token) == len(found.measured) == len(found.ranking):
            raise ValueError("a source lacks its score")
        return found

    @property
    def scores(self) -> np.ndarray:
        """[sources]."""
        return self.per_token.sum(1)

    @property
    def roles(self) -> list[str]:
        """Of each source's message."""
        return [self.messages[message]["role"] for message, _, _ in self.places]

    @property
    def sentences(self) -> list[str]:
        """Those of the answer."""
        text = "".join(self.tokens)
        return [text[start:stop] or self.answer for start, stop in self.sentence_ranges]

    @property
    def sentence_tokens(self) -> list[np.ndarray]:
        """The numbers of each sentence's tokens. Each token counts for one sentence."""
        return tokens_within(self.sentence_ranges, self.token_ranges)

    @property
    def by_sentence(self) -> np.ndarray:
        """[sentences, sources]. They add up to `scores`."""
        return np.stack([self.per_token[:, tokens].sum(1) for tokens in self.sentence_tokens])

    @property
    def citations(self) -> list[list[int]]:
        """For each sentence, the sources that it rests on, best first. Empty where it rests on none."""
        found = []
        for tokens, scores, group in zip(self.sentence_tokens, self.by_sentence, self.sentence_groups):
            joint = group and sorted(group.sources, key=lambda source: -scores[source])
            found.append(joint or (citations.singly(self.per_token, tokens) if self.used else []))
        return found

    @property
    def sentence_groups(self) -> list[Group | None]:
        """For each sentence, its citations' group if it rests on them only together."""
        return [citations.jointly(self.per_token, tokens, self.groups) for tokens in self.sentence_tokens]

    def scores_for(self, span: Span) -> np.ndarray:
        """[sources], for a part of the answer: a piece of its text, or (start, stop) among `tokens`."""
        if not isinstance(span, str):
            return self.per_token[:, slice(*checked_span(span, len(self.tokens), "The answer"))].sum(1)
        first, (starts, stops) = "".join(self.tokens).rfind(span.strip()), np.array(self.token_ranges).T
        if first < 0 or not span.strip():
            raise HookscopeError(f"The span {span!r:.80} is not in the answer. Copy it exactly.")
        return self.per_token[:, (starts < first + len(span.strip())) & (stops > first)].sum(1)

    def read_in(self, source: int) -> tuple[int, int] | None:
        """The first and last block, from 0, in which hiding the source goes from 3/4 of its largest effect to 1/4.

        None where hiding it has no clear effect: that takes 1.5 nats of a cited source, and 3 of another.
        """
        losses = self.by_layer[source]
        if np.isnan(losses).all() or not self.used:
            return None
        is_cited = any(source in cited for cited in self.citations)
        if losses.max() < (citations.MATTERS_TO_A_FEW if is_cited else citations.MATTERS):
            return None
        first, last = (int(np.flatnonzero(losses >= share * losses.max())[-1]) for share in (0.75, 0.25))
        return first, last

    @property
    def layered(self) -> list[int]:
        """The sources that have `by_layer`, best first and the control last."""
        known = [int(source) for source in self.ranking if not np.isnan(self.by_layer[source]).all()]
        return sorted(known, key=lambda source: source == self.control)


def sentence_ranges(text: str, token_ranges: list[Range], language: str | None) -> list[Range]:
    """A sentence in which no token starts, as the end of a code block may be, joins the one before it."""
    ranges = split(text, language) or [(0, len(text))]
    joined: list[Range] = []
    for (start, stop), tokens in zip(ranges, tokens_within(ranges, token_ranges)):
        joined.append((start if len(tokens) or not joined else joined.pop()[0], stop))
    return joined


def tokens_within(ranges: list[Range], token_ranges: list[Range]) -> list[np.ndarray]:
    homes = np.searchsorted([stop for _, stop in ranges[:-1]], [start for start, _ in token_ranges], side="right")
    return [np.flatnonzero(homes == n) for n in range(len(ranges))]
