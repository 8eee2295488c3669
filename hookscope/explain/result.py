"""What `attribute` gives: its numbers, as text, tables and a figure."""

from typing import TYPE_CHECKING

import numpy as np

from hookscope.core.html import render
from hookscope.explain import views
from hookscope.explain.source_scores import SourceScores

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_PLOTTED = 12  # sources


class Attribution(SourceScores):
    """Which sources an answer rests on. A score is in nats of the answer's log-probability, lost without the source.

    found.sentences, found.citations    # for each sentence of the answer, the sources that it rests on, best first
    found.by_sentence                   # [sentences, sources]
    found.sources, found.roles, found.places, found.messages
    found.scores, found.ranking, found.measured, found.used     # for the whole answer
    found.together                      # sources that matter only together, and `together_score` for all at once
    found.by_layer, found.control       # the control is a source in `by_layer` that does not matter
    """

    @property
    def remarks(self) -> list[str]:
        """What the result says of itself, in sentences."""
        return views.remarks(self) + self.notes

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return render("notebook.html", found=self, views=views)

    def frame(self) -> "pd.DataFrame":
        """A row for each source, in their order: source, text, score, measured, and rank from 1."""
        import pandas as pd

        columns = {"text": self.sources, "score": self.scores, "measured": self.measured}
        return pd.DataFrame({"source": range(len(self.sources)), **columns, "rank": self.ranking.argsort() + 1})

    def sentence_frame(self) -> "pd.DataFrame":
        """A row for each citation, or for a sentence without: sentence, source, role, text, score, measured."""
        import pandas as pd

        rows, roles = list[tuple](), self.roles
        for sentence, (cited, scores) in enumerate(zip(self.citations, self.by_sentence)):
            own: list[tuple] = [(sentence, n, roles[n], self.sources[n], scores[n], self.measured[n]) for n in cited]
            rows += own or [(sentence, None, None, None, np.nan, None)]
        frame = pd.DataFrame(rows, columns=["sentence", "source", "role", "text", "score", "measured"])
        return frame.astype({"source": "Int64", "measured": "boolean"})

    def plot(self) -> "Figure":
        """The best sources' scores and, where it was computed, `by_layer` under them."""
        from hookscope.explain.figures import plot_attribution

        return plot_attribution(self, sorted(self.ranking[:_PLOTTED].tolist()))
