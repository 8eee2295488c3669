"""What `attribute` gives, and its views: text, a table, a figure and a notebook's."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.html import render
from hookscope.core.positions import Span, checked_span
from hookscope.text.sources import split_sentences

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_LISTED, _PLOTTED = 3, 12  # sources


@dataclass(repr=False, eq=False)
class Attribution:
    """Which sources an answer rests on. A score is in nats of the answer's log-probability, lost without the source.

    found.answer, found.sources, found.scores, found.ranking, found.measured, found.used, found.by_layer
    found.together          # sources that matter only together, and `together_score` for all of them at once
    found.control           # the source in `by_layer` that does not matter
    found.by_sentence       # [sentences of the answer, sources], beside `found.sentences`
    """

    question: str
    answer: str
    sources: list[str]
    gaps: list[str]  # the white space before each source, and after the last
    tokens: list[str]  # of the answer
    logprob: float  # of the answer, with the whole context
    per_token: np.ndarray  # [sources, tokens]
    measured: np.ndarray  # [sources], bool: from a real deletion, or an estimate?
    ranking: np.ndarray  # best first; the first few are those that matter most together
    used: bool
    together: list[int]
    together_score: float | None
    by_layer: np.ndarray  # [sources, blocks]: the loss with a source hidden from that block on; NaN if not computed
    control: int | None
    method: str
    notes: list[str] = field(default_factory=list)
    plan: str = ""  # that ran, as in `Scores`

    @property
    def scores(self) -> np.ndarray:
        """[sources]."""
        return self.per_token.sum(1)

    @property
    def sentences(self) -> list[str]:
        """Those of the answer."""
        return split_sentences("".join(self.tokens))[0] or [self.answer]

    @property
    def by_sentence(self) -> np.ndarray:
        """[sentences, sources]. Each token counts for one sentence, so they add up to `scores`."""
        sentences, gaps = split_sentences("".join(self.tokens))
        ends = np.cumsum([len(gap) + len(sentence) for gap, sentence in zip(gaps, sentences)])
        homes = np.searchsorted(ends[:-1], self._token_starts()[:-1], side="right")
        return np.stack([self.per_token[:, homes == n].sum(1) for n in range(max(1, len(sentences)))])

    def scores_for(self, span: Span) -> np.ndarray:
        """[sources], for a part of the answer: a piece of its text, or (start, stop) among `tokens`."""
        if not isinstance(span, str):
            return self.per_token[:, slice(*checked_span(span, len(self.tokens), "The answer"))].sum(1)
        first, starts = "".join(self.tokens).rfind(span.strip()), self._token_starts()
        if first < 0 or not span.strip():
            raise HookscopeError(f"The span {span!r:.80} is not in the answer. Copy it exactly.")
        stops = np.maximum(starts[1:], starts[:-1] + 1)  # a token may be a part of a character
        return self.per_token[:, (starts[:-1] < first + len(span.strip())) & (stops > first)].sum(1)

    def read_in(self, source: int) -> tuple[int, int] | None:
        """The first and last block, from 0, in which hiding the source goes from 3/4 of its effect to 1/4."""
        losses = np.append(self.by_layer[source], 0)
        if not losses[0] > 0:
            return None
        first, last = (int(np.flatnonzero(losses >= share * losses[0])[-1]) for share in (0.75, 0.25))
        return first, last

    @property
    def remarks(self) -> list[str]:
        """What the result says of itself, in sentences."""
        remarks, best = [], int(self.ranking[0])
        if not self.used:
            remarks.append("No source matters much: the answer does not rest on this context.")
        if self.together:
            names = f"{', '.join(map(str, self.together[:-1]))} and {self.together[-1]}"
            remarks.append(
                f"Sources {names} matter only together: without all of them the answer loses "
                f"{self.together_score:.1f} nats."
            )
        elif self.used and (blocks := self.read_in(best)):
            where = f"block {blocks[0]}" if blocks[0] == blocks[1] else f"blocks {blocks[0]} to {blocks[1]}"
            remarks.append(f"Source {best} is read mostly in {where} of {self.by_layer.shape[1]}, counted from 0.")
        return remarks + self.notes

    def __repr__(self) -> str:
        lines, listed = [f"Answer: {_one_line(self.answer, 200)}"], self.ranking[:_LISTED]
        for source in listed:
            score = f"{'' if self.measured[source] else '~'}{self.scores[source]:.2f}"
            lines.append(f"{score:>8}  [{source}] {_one_line(self.sources[source], 100)}")
        estimates = "" if self.measured[listed].all() else " ~ marks an estimate."
        return "\n".join([*lines, f"Nats lost without each source, of {len(self.sources)}.{estimates}", *self.remarks])

    def _repr_html_(self) -> str:
        return render("notebook.html", found=self)

    def frame(self) -> "pd.DataFrame":
        """A row for each source, in the context's order: source, text, score, measured, and rank from 1."""
        import pandas as pd

        columns = {"text": self.sources, "score": self.scores, "measured": self.measured}
        return pd.DataFrame({"source": range(len(self.sources)), **columns, "rank": self.ranking.argsort() + 1})

    def plot(self) -> "Figure":
        """The best sources' scores and, where it was computed, `by_layer` under them."""
        from hookscope.explain.figures import plot_attribution

        return plot_attribution(self, sorted(self.ranking[:_PLOTTED].tolist()))

    @property
    def layered(self) -> list[int]:
        """The sources that have `by_layer`, best first and the control last."""
        known = [int(source) for source in self.ranking if not np.isnan(self.by_layer[source]).all()]
        return sorted(known, key=lambda source: source == self.control)

    def _token_starts(self) -> np.ndarray:
        return np.array([0, *itertools.accumulate(map(len, self.tokens))])


def _one_line(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"
