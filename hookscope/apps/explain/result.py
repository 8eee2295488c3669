"""What `attribute` gives: its numbers, as text, tables and a figure."""

from typing import TYPE_CHECKING

import numpy as np

from hookscope.apps.explain import views
from hookscope.apps.explain.source_scores import SourceScores
from hookscope.pages.html import render

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_PLOTTED = 12  # sources
_BLOCKS = ["first_block", "last_block"]


class Attribution(SourceScores):
    """Which sources an answer rests on. A score is in nats of the answer's log-probability, lost without the source.

    found.sentences, found.citations    # for each sentence of the answer, the sources that it rests on, best first
    found.by_sentence                   # [sentences, sources]
    found.sources, found.roles, found.places, found.messages
    found.scores, found.ranking, found.measured, found.used     # for the whole answer
    found.together                      # sources that matter only together, and `together_score` for all at once

    `messages` is the conversation as the template got it, so an added system message or split tool results shift its
    numbers. `ranking` has the best source, then the two whose deletion costs most after that, and the rest by score;
    under "estimate", or "auto" with three or more cited, all go by score. Sources are in `together` if they lose at
    least 3 nats at one token, and twice the sum of their own scores.

    With `by_layer=True`, `by_layer[i, k]` is the whole reply's loss with source i knocked out from block k on. Once k
    is past the blocks that read the source, the loss falls. `read_in(i)` gives those in which it goes from ¾ of its
    peak to ¼, or None for a peak under 3 nats (1.5 for a cited source). This takes several passes, so it is computed
    for three sources, the cited first, and for a `control`; other rows are NaN. The control moves the reply by less
    than 1 nat, both when it is deleted and when it is hidden from any block on. The three faintest sources are tried,
    and if none passes it is None.
    """

    @property
    def remarks(self) -> list[str]:
        """What the result says of itself, in sentences."""
        return views.remarks(self) + self.notes

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return render("apps/explain/notebook.html", found=self, views=views)

    def frame(self) -> "pd.DataFrame":
        """A row for each source: source, text, score, measured, rank from 1, joint, first_block and last_block.

        `joint` is `together_score` for the sources in `together`. The blocks are those of `read_in`.
        """
        import pandas as pd

        numbers = range(len(self.sources))
        columns = {"source": numbers, "text": self.sources, "score": self.scores, "measured": self.measured}
        joint = [self.together_score if n in self.together else np.nan for n in numbers]
        blocks = pd.DataFrame([self.read_in(n) or (None, None) for n in numbers], columns=_BLOCKS, dtype="Int64")
        return pd.DataFrame(columns | {"rank": self.ranking.argsort() + 1, "joint": joint}).join(blocks)

    def sentence_frame(self) -> "pd.DataFrame":
        """A row for each citation, or for a sentence without: sentence, source, role, text, score, measured, joint,
        first_block and last_block. `joint` is what the sentence loses without all its citations, if it takes all.
        """
        import pandas as pd

        rows, roles = list[tuple](), self.roles
        for number, sentence in enumerate(views.sentences(self)):
            for n in sentence.cited:
                own = n, roles[n], self.sources[n], sentence.scores[n], self.measured[n], sentence.joint
                rows.append((number, *own, *(self.read_in(n) or (None, None))))
            rows += [] if sentence.cited else [(number, *[None] * 8)]
        types = {"source": "Int64", "score": float, "measured": "boolean", "joint": float}
        frame = pd.DataFrame(
            rows, columns=["sentence", "source", "role", "text", "score", "measured", "joint", *_BLOCKS]
        )
        return frame.astype(types | dict.fromkeys(_BLOCKS, "Int64"))

    def plot(self) -> "Figure":
        """The best sources' scores and, where it was computed, `by_layer` under them."""
        from hookscope.apps.explain.figures import plot_attribution

        return plot_attribution(self, sorted(self.ranking[:_PLOTTED].tolist()))
