"""What a study's replies and scores come to: by condition, and by kind of task."""

from dataclasses import dataclass

import numpy as np

from hookscope.analysis import power, stats
from hookscope.apps.study.curves import NATS, POINTS, SHARE, Reading
from hookscope.store.shards import Record


@dataclass(frozen=True)
class Tally:
    right: int
    wrong: int
    unclear: int

    @property
    def graded(self) -> int:
        return self.right + self.wrong + self.unclear

    def __str__(self) -> str:
        return f"{self.right} of {self.graded}"


@dataclass(frozen=True)
class Change:
    """Some tasks under one condition, against the same under another. None is for what none of them has."""

    tasks: int
    before: Tally
    after: Tally
    accuracy: Reading | None  # the share of right replies among all graded ones, unclear ones included
    accuracy_change: Reading | None
    logprob_change: Reading | None
    margin_change: Reading | None


class Replies:
    """Each dict has, for each condition, an array over the tasks, with NaN for what a task lacks."""

    def __init__(self, rows: dict[str, list[Record]], clusters: np.ndarray, seed: int) -> None:
        def column(name: str, kind: type) -> dict[str, np.ndarray]:
            """Empty where there is no answer yet, even if the file has a column of that name."""
            return {
                condition: np.array([row.get(name) if "still_thinking" in row else None for row in own], kind)
                for condition, own in rows.items()
            }

        self._clusters, self._seed = clusters, seed
        self.outcome = column("outcome", object)
        self.logprob, self.margin = column("logprob", float), column("margin", float)
        self.right_or_wrong = column("correct", float)  # unclear replies are NaN here, and 0 in `correct`
        self.correct = {name: np.where(self.outcome[name] == "unclear", 0, self.right_or_wrong[name]) for name in rows}

    @property
    def gain(self) -> np.ndarray:
        """In the expected answer's log-probability, from the context."""
        return self.logprob["context"] - self.logprob["bare"]

    def change(self, condition: str, against: str = "bare", among: np.ndarray | None = None) -> Change:
        """`among` chooses tasks, as a mask."""
        among = np.ones(len(self._clusters), bool) if among is None else among

        def tally(name: str) -> Tally:
            return Tally(*(int((self.outcome[name][among] == one).sum()) for one in ("right", "wrong", "unclear")))

        def known(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
            chosen = among & np.isfinite(values)
            return (values[chosen], self._clusters[chosen]) if chosen.any() else None

        def nats(scores: dict[str, np.ndarray]) -> Reading | None:
            if (found := known(scores[condition] - scores[against])) is None:
                return None
            estimate = stats.estimate(found[0][:, None], found[1], self._seed)
            return Reading.of(NATS, estimate, power=power.of_mean(*found))

        def points(*found: np.ndarray) -> Reading:
            return Reading.of(POINTS, stats.proportion_change(*found), power=power.of_proportion_change(*found))

        hits, changes = known(self.correct[condition]), known(self.correct[condition] - self.correct[against])
        return Change(
            tasks=int(among.sum()),
            before=tally(against),
            after=tally(condition),
            accuracy=Reading.of(SHARE, stats.proportion(*hits)) if hits else None,
            accuracy_change=points(*changes) if changes else None,
            logprob_change=nats(self.logprob),
            margin_change=nats(self.margin),
        )
