"""A study's numbers, computed from its run. The report and the tables only show them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from hookscope.analysis import distances, stats
from hookscope.analysis.validation import CannotProbe, CrossValidation
from hookscope.core.layers import Key
from hookscope.core.rows import Record
from hookscope.store.activations import Activations, check_whole, read_vectors
from hookscope.store.files import read_json, reading
from hookscope.store.shards import widths
from hookscope.study import stored

_SHUFFLES = 19  # beating all of them, each at its best layer, is p = 0.05


def main_points(acts: Activations) -> list[Key]:
    """The layers of `resid`, or of the first site, and then `final`."""
    return [(name, layer) for name in dict.fromkeys([acts.main_site, "final"]) for layer in acts.sites.get(name, [])]


def with_answers(acts: Activations, run: Path) -> list[Record]:
    """The run's rows; for a study, each with its answer."""
    answers = {(row.task, row.condition): msgspec.structs.asdict(row) for row in stored.read_answers(run).rows}
    if not answers:
        return acts.rows
    joined = []
    for row in acts.rows:
        answer = answers.get((row.get("task"), row.get("condition")), {})  # type: ignore[arg-type]
        hidden = {f"task_{column}": row[column] for column in answer if column in row and row[column] != answer[column]}
        joined.append(row | hidden | answer)
    return joined


@dataclass
class CausalResult:
    layers: list[int]
    edits: list[str]
    done: list[int]  # the tasks that were edited
    kl: np.ndarray  # [tasks, layers, edits]: what each edit takes off the KL
    restored: dict[str, list[stats.Estimate]]  # for "kl" and "logprob", an estimate for each edit
    counts: dict[str, int]


@dataclass
class Outcome:
    """One condition's results, and their change from another's. Each estimate has one value."""

    accuracy: stats.Estimate | None
    accuracy_change: stats.Estimate | None
    logprob_change: stats.Estimate | None


class Result:
    """Arrays over tasks are in the task file's order."""

    def __init__(self, acts: Activations, run: Path) -> None:
        check_whole(acts)
        self.acts, self.keys, self.points = acts, list(widths(acts.manifest)), main_points(acts)
        self.main = [self.keys.index(point) for point in self.points]
        self.setup = setup = read_json(run / "study.json", stored.Setup)
        self.tasks, self.seed = setup.tasks, abs(setup.seed)
        self.conditions = [name for name in setup.conditions if name != "control2"]
        self.max_new_tokens = stored.read_answers(run).max_new_tokens
        records = with_answers(acts, run)
        with reading(run / "study.json"):
            numbers = {(row["task"], row["condition"]): n for n, row in enumerate(records)}
            self.numbers = {name: np.array([numbers[task, name] for task in self.tasks]) for name in setup.conditions}
            self.rows = {name: [records[n] for n in self.numbers[name]] for name in self.conditions}
            kinds = [kind or "" for kind in setup.kinds or [""] * len(self.tasks)]
            _, self.kinds = np.unique(kinds, return_inverse=True)
            self.clusters = np.array([row["cluster"] for row in self.rows["bare"]], int)
            self.correct, self.logprob = self._by_condition("correct"), self._by_condition("logprob")
            # Tasks that were given one text, and so the same controls, are one draw of texts however many they are.
            given = [row["text"].removesuffix(row["prompt"]) for row in self.rows["context"]]
            numbered = {text: n for n, text in enumerate(dict.fromkeys(given))}
            self.draws = np.array([numbered[text] for text in given])
        self._measure()
        self.curves = {name: stats.estimate(values, self.clusters, self.seed) for name, values in self.drift.items()}
        self.causal = self._causal(run)

    @property
    def gain(self) -> np.ndarray:
        """In the gold answer's log-probability, from the context."""
        return self.logprob["context"] - self.logprob["bare"]

    def curve(self, condition: str, metric: str = "cosine") -> stats.Estimate:
        """Over `points`."""
        whole = self.curves[condition, metric]
        return stats.Estimate(whole.mean[self.main], whole.low[self.main], whole.high[self.main])

    def average(self, values: np.ndarray) -> stats.Estimate | None:
        known = np.isfinite(values)
        return stats.estimate(values[known, None], self.clusters[known], self.seed) if known.any() else None

    def outcome(self, condition: str, against: str = "bare") -> Outcome:
        return Outcome(
            self.average(self.correct[condition]),
            self.average(self.correct[condition] - self.correct[against]),
            self.average(self.logprob[condition] - self.logprob[against]),
        )

    def against(self, outcome: np.ndarray) -> stats.Evidence | None:
        """The context's drift against an outcome, within kinds of task, where the outcome is known and varies."""
        known = np.isfinite(outcome)
        if len(np.unique(outcome[known])) < 2:
            return None
        values = self.drift["context", "cosine"][known][:, self.main]
        return stats.association(values, outcome[known], self.clusters[known], self.seed, self.kinds[known])

    def drift_by_outcome(self) -> dict[str, stats.Estimate]:
        drift, correct = self.drift["context", "cosine"][:, self.main], self.correct["context"]
        outcomes = {"right": correct == 1, "wrong": correct == 0}
        return {
            name: stats.estimate(drift[chosen], self.clusters[chosen], self.seed)
            for name, chosen in outcomes.items()
            if chosen.any()
        }

    @cached_property
    def probe(self) -> np.ndarray | None:
        """[points, 1 + shuffles]: how well the with-context state predicts being right, within kinds of task."""
        known = np.isfinite(self.correct["context"])
        labels, clusters = self.correct["context"][known], self.clusters[known]
        if min(len(set(clusters[labels == value])) for value in (0, 1)) < stats.MIN_CLUSTERS / 2:
            return None
        try:
            validation = CrossValidation(labels, clusters, _SHUFFLES, self.seed, self.kinds[known])
        except CannotProbe:
            return None
        rows = self.numbers["context"][known]
        return np.stack([validation.scores(read_vectors(self.acts, key, rows)) for key in self.points])

    def _by_condition(self, column: str) -> dict[str, np.ndarray]:
        """NaN where there is no answer yet, even if the file has a column of that name."""
        return {
            name: np.array([row.get(column) if "still_thinking" in row else None for row in rows], float)
            for name, rows in self.rows.items()
        }

    def _measure(self) -> None:
        """One layer at a time."""
        found, sides, shared = defaultdict(list), [], defaultdict(list)
        for key in self.keys:
            layer = read_vectors(self.acts, key)
            states = {name: layer[numbers] for name, numbers in self.numbers.items()}
            population = np.concatenate([states[name] for name in ("bare", "context", "control")])
            for name in self.conditions[1:]:
                for metric, values in distances.distances(states["bare"], states[name], population).items():
                    found[name, metric].append(values)
                shared[name].append(distances.shared_direction(states[name] - states["bare"], self.clusters))
            pairs = ("context", "control"), ("context", "control2"), ("control", "control2")
            sides.append([distances.cosine_distance(states[a], states[b]) for a, b in pairs])
        self.drift = {name: np.stack(values, 1) for name, values in found.items()}  # [tasks, keys]
        self.shared = {name: np.array(values)[self.main] for name, values in shared.items()}
        to_first, to_second, between = np.array(sides)[self.main].transpose(1, 2, 0)
        self.odd = stats.odd_one_out(to_first, to_second, between, self.draws, self.seed)
        self.oddness = stats.estimate((to_first + to_second) / 2 - between, self.draws, self.seed)

    def _causal(self, run: Path) -> CausalResult | None:
        found = stored.read_causal(run)
        done = [n for n, task in enumerate(self.tasks) if found and task in found.tasks]
        if found is None or not done:
            return None
        entries, clusters = [found.tasks[self.tasks[n]] for n in done], self.clusters[done]
        whole = np.array([entry.bare_kl for entry in entries])
        kl = whole[:, None, None] - np.array([entry.kl for entry in entries])
        measures = {"kl": (kl, whole, clusters)}
        bare, gain = self.logprob["bare"][done], self.gain[done]
        known = np.isfinite(gain) & np.array([entry.logprob is not None for entry in entries])
        if known.any():
            edited = np.array([entry.logprob for entry, has in zip(entries, known) if has])
            measures["logprob"] = (edited - bare[known, None, None], gain[known], clusters[known])
        restored = {
            name: [stats.estimate(edit, groups, self.seed, over) for edit in values.transpose(2, 0, 1)]
            for name, (values, over, groups) in measures.items()
        }
        counts = {name: len(over) for name, (_, over, _) in measures.items()}
        return CausalResult(found.layers, found.edits, done, kl, restored, counts)
