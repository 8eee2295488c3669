"""A context as a list of sources, and its text with some of them left out."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import sentencex

from hookscope.core.errors import HookscopeError

BLANK_LINE = "\n\n"


@dataclass
class Sources:
    """The context is `gaps[0] + texts[0] + gaps[1] + ... + texts[-1] + gaps[-1]`, and the gaps are white space."""

    texts: list[str]
    gaps: list[str]

    @classmethod
    def of(cls, context: str | Sequence[str]) -> Self:
        """The sentences of a text, or the documents of a list."""
        documents = [context] if isinstance(context, str) else context
        if not isinstance(documents, list | tuple) or not all(isinstance(text, str) for text in documents):
            raise HookscopeError(f"The context is {context!r:.60}. Give a text, or a list of texts.")
        if not any(text.strip() for text in documents):
            raise HookscopeError("The context is empty, so there is nothing to attribute the answer to. Give a text.")
        if isinstance(context, str):
            return cls(*split_sentences(context))
        for number, text in enumerate(documents):
            if not text.strip():
                raise HookscopeError(f"Source {number} of the context is empty. Fill it in, or remove it.")
        return cls(list(documents), ["", *[BLANK_LINE] * (len(documents) - 1), ""])

    def __len__(self) -> int:
        return len(self.texts)

    def text(self, without: Collection[int] = ()) -> str:
        """Where sources are left out, the widest gap around them stays, so that paragraphs remain paragraphs."""
        kept = [n for n in range(len(self)) if n not in without]
        if not kept:
            return ""
        parts = [self.gaps[0], self.texts[kept[0]]]
        for before, after in itertools.pairwise(kept):
            gap = max(self.gaps[before + 1 : after + 1], key=lambda gap: (gap.count("\n"), len(gap)))
            parts += [gap, self.texts[after]]
        return "".join([*parts, self.gaps[-1]])


def split_sentences(text: str) -> tuple[list[str], list[str]]:
    """The sentences, and the white space before each and after the last."""
    sentences, gaps, done = [], [], 0
    # Full stops of other scripts are known under any language; English adds its abbreviations.
    for piece in sentencex.segment("en", text):
        if sentence := piece.strip():
            start = text.index(sentence, done)
            sentences.append(sentence)
            gaps.append(text[done:start])
            done = start + len(sentence)
    return sentences, [*gaps, text[done:]]
