"""Everything that a study's report says, computed from its run."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.analysis import drift, stats
from hookscope.analysis.probes import Probe
from hookscope.errors import HookscopeError
from hookscope.layers import Key
from hookscope.report.probing import with_answers
from hookscope.report.sheets import write_csv
from hookscope.store.activations import Activations, read_vectors
from hookscope.store.files import read_json, reading
from hookscope.store.shards import Record, widths

_SHUFFLES = 19  # beating all of them, each at its best layer, is p = 0.05


def main_points(acts: Activations) -> list[Key]:
    """The layers of `resid`, or of the first site, and then `final`."""
    site = "resid" if "resid" in acts.sites else next(iter(acts.sites))
    return [(name, layer) for name in dict.fromkeys([site, "final"]) for layer in acts.sites.get(name, [])]


@dataclass
class Causal:
    layers: list[int]
    edits: list[str]
    clusters: np.ndarray
    kl: np.ndarray  # [tasks, layers, edits]: what each edit takes off the KL
    restored: dict[str, list[stats.Estimate]]  # for "kl" and "logprob", an estimate for each edit
    counts: dict[str, int]


class Tables:
    """Arrays over tasks are in the task file's order."""

    def __init__(self, acts: Activations, run: Path) -> None:
        self.keys, self.points = list(widths(acts.manifest)), main_points(acts)
        self._acts, records = acts, with_answers(acts, run)
        with reading(run / "study.json") as path:
            self.about = about = read_json(path)
            self.tasks, self.seed = about["tasks"], abs(int(about["seed"]))
            self.conditions = [name for name in about["conditions"] if name != "control2"]
            numbers = {(row["task"], row["condition"]): n for n, row in enumerate(records)}
            self.numbers = {c: np.array([numbers[task, c] for task in self.tasks]) for c in about["conditions"]}
            self.rows: dict[str, list[Record]] = {c: [records[n] for n in self.numbers[c]] for c in self.conditions}
            self.clusters = np.array([row["cluster"] for row in self.rows["bare"]], int)
            self.correct, self.logprob = (
                {c: np.array([row.get(name) for row in rows], float) for c, rows in self.rows.items()}
                for name in ("correct", "logprob")
            )
            self._measure()
        self.causal = self._causal(run / "causal.json") if (run / "causal.json").exists() else None
        self.curves = {name: stats.estimate(values, self.clusters, self.seed) for name, values in self.drift.items()}

    def _measure(self) -> None:
        """One layer at a time."""
        found, sides, shared = defaultdict(list), [], defaultdict(list)
        for key in self.keys:
            layer = read_vectors(self._acts, key)
            states = {name: layer[numbers] for name, numbers in self.numbers.items()}
            population = np.concatenate([states[name] for name in ("bare", "context", "control")])
            for name in self.conditions[1:]:
                for metric, values in drift.distances(states["bare"], states[name], population).items():
                    found[name, metric].append(values)
                shared[name].append(drift.shared_direction(states[name] - states["bare"], self.clusters))
            pairs = ("context", "control"), ("context", "control2"), ("control", "control2")
            sides.append([drift.cosine_distance(states[a], states[b]) for a, b in pairs])
        self.drift = {name: np.stack(values, 1) for name, values in found.items()}  # [tasks, keys]
        self.main = [self.keys.index(point) for point in self.points]
        self.shared = {name: np.array(values)[self.main] for name, values in shared.items()}
        to_first, to_second, between = np.array(sides)[self.main].transpose(1, 2, 0)
        self.odd = stats.odd_one_out(to_first, to_second, between, self.clusters, self.seed)
        self.oddness = stats.estimate((to_first + to_second) / 2 - between, self.clusters, self.seed)

    def curve(self, condition: str, metric: str = "cosine") -> stats.Estimate:
        """Over `points`."""
        whole = self.curves[condition, metric]
        return stats.Estimate(whole.mean[self.main], whole.low[self.main], whole.high[self.main])

    def against(self, outcome: np.ndarray) -> stats.Evidence | None:
        """The context's drift against an outcome, where that is known and varies."""
        known = np.isfinite(outcome)
        if len(np.unique(outcome[known])) < 2:
            return None
        values = self.drift["context", "cosine"][known][:, self.main]
        return stats.association(values, outcome[known], self.clusters[known], self.seed)

    def average(self, values: np.ndarray) -> stats.Estimate | None:
        known = np.isfinite(values)
        return stats.estimate(values[known, None], self.clusters[known], self.seed) if known.any() else None

    def probe(self) -> np.ndarray | None:
        """[points, 1 + shuffles]: how well the with-context state predicts being right."""
        known = np.isfinite(self.correct["context"])
        labels, clusters = self.correct["context"][known], self.clusters[known]
        if min(len(set(clusters[labels == value])) for value in (0, 1)) < stats.MIN_CLUSTERS / 2:
            return None
        try:
            probe = Probe(labels, clusters, _SHUFFLES, self.seed)
        except HookscopeError:
            return None
        rows = self.numbers["context"][known]
        return np.stack([probe.scores(read_vectors(self._acts, key)[rows]) for key in self.points])

    def _causal(self, path: Path) -> Causal:
        with reading(path):
            stored = read_json(path)
            done = [n for n, task in enumerate(self.tasks) if task in stored["tasks"]]
            entries, clusters = [stored["tasks"][self.tasks[n]] for n in done], self.clusters[done]
            whole = np.array([entry["bare_kl"] for entry in entries], float)
            kl = whole[:, None, None] - np.array([entry["kl"] for entry in entries], float)
            measures = {"kl": (kl, whole, clusters)}
            bare, gain = self.logprob["bare"][done], (self.logprob["context"] - self.logprob["bare"])[done]
            if (known := np.isfinite(gain)).any():
                edited = np.array([entry["logprob"] for entry, has in zip(entries, known) if has], float)
                measures["logprob"] = (edited - bare[known, None, None], gain[known], clusters[known])
            restored = {
                name: [stats.estimate(edit, groups, self.seed, over) for edit in values.transpose(2, 0, 1)]
                for name, (values, over, groups) in measures.items()
            }
            counts = {name: len(over) for name, (_, over, _) in measures.items()}
            return Causal(stored["layers"], stored["edits"], clusters, kl, restored, counts)

    def write(self, run: Path) -> None:
        def sheet(name: str, columns: str, rows: list[tuple[Any, ...]]) -> None:
            write_csv(run / name, columns.split(), (dict(zip(columns.split(), row)) for row in rows))

        def at(values: stats.Estimate, n: int) -> tuple[float, ...]:
            return float(values.mean[n]), float(values.low[n]), float(values.high[n])

        rows: list[tuple[Any, ...]] = [
            (condition, *key, metric, *at(curve, n), len(self.tasks))
            for (condition, metric), curve in self.curves.items()
            for n, key in enumerate(self.keys)
        ]
        sheet("drift.csv", "condition site layer metric mean low high n", rows)
        columns = "task condition answer expected correct cut_off logprob"
        answers = [self.rows[condition][n] for n in range(len(self.tasks)) for condition in self.conditions]
        sheet("answers.csv", columns, [tuple(map(row.get, columns.split())) for row in answers])
        if causal := self.causal:
            rows = [
                (measure, edit, layer, *at(curve, n), causal.counts[measure])
                for measure, curves in causal.restored.items()
                for edit, curve in zip(causal.edits, curves)
                for n, layer in enumerate(causal.layers)
            ]
            sheet("causal.csv", "measure edit layer restored low high n", rows)
