"""A study's numbers, computed from its run. The report and the tables only show them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from hookscope.analysis import distances, significance, stats
from hookscope.analysis.auroc import probe_evidence
from hookscope.apps.study import stored
from hookscope.apps.study.curves import AUROC, CORRELATION, DISTANCES, MEAN_COSINE, NATS, SHARE, Curve, Point, Reading
from hookscope.apps.study.design import context_in
from hookscope.apps.study.replies import Change, Replies
from hookscope.core.layers import Key
from hookscope.core.records import Record
from hookscope.store.activations import Activations, check_whole
from hookscope.store.files import read_json, reading
from hookscope.store.shards import widths
from hookscope.store.vectors import read_vectors

LEAST_OF_EACH = 5  # groups with a right reply, and with a wrong one, for a figure on being right


def main_points(acts: Activations) -> list[Key]:
    """The layers of `resid`, or of the first site, and then `final`."""
    return [(name, layer) for name in dict.fromkeys([acts.main_site, "final"]) for layer in acts.sites.get(name, [])]


def with_answers(acts: Activations, run: Path) -> list[Record]:
    """The run's rows; for a study, each with its answer. An unclear reply's `correct` is None, so probes skip it."""
    if not stored.holds_study(run):
        return acts.rows
    answers = {(row.task, row.condition): _fields(row) for row in stored.read_answers(run).rows}
    joined = []
    for row in acts.rows:
        answer = answers.get((row.get("task"), row.get("condition")), {})  # type: ignore[arg-type]
        hidden = {f"task_{column}": row[column] for column in answer if column in row and row[column] != answer[column]}
        joined.append(row | hidden | answer)
    return joined


def _fields(answer: stored.Answer) -> Record:
    """A row without the field `outcome` has only `correct`, and keeps that mark."""
    outcome = answer.outcome or {True: "right", False: "wrong", None: None}[answer.correct]
    correct = None if outcome == "unclear" else answer.correct
    return msgspec.structs.asdict(answer) | {"outcome": outcome, "correct": correct}


@dataclass
class CausalResult:
    restored: dict[str, dict[str, Curve]]  # for "kl" and "logprob", the share that each edit restores
    advantage: Curve  # what the context's mean shift takes off the KL, less what the control's does
    counts: dict[str, int]  # of the tasks in each of `restored`


@dataclass
class Probes:
    """How well right replies are told from wrong ones."""

    context: Curve  # by the state with the context
    bare: Curve  # by the state of the question alone, which knows how hard that is; it may have no points
    lengths: Reading  # by those of question, context and expected answer
    replies: int


@dataclass
class Relation:
    """Of the context's drift with something that each task has."""

    correlation: Curve
    tasks: int


class Result:
    """Arrays over tasks are in the task file's order. A `metric` is "cosine" or "standardised"."""

    def __init__(self, acts: Activations, run: Path) -> None:
        check_whole(acts)
        self.acts, self.keys = acts, list(widths(acts.manifest))
        self.main = [self.keys.index(key) for key in main_points(acts)]
        self.blocks = acts.manifest["model"]["depth"]
        self.points = [Point(*self.keys[n], self.blocks) for n in self.main]
        self.setup = setup = read_json(run / "study.json", stored.Setup)
        self.tasks, self.seed = setup.tasks, abs(setup.seed)
        self.conditions = [name for name in setup.conditions if name != "control2"]
        answers = stored.read_answers(run)
        self.max_new_tokens = answers.max_new_tokens
        self.two_way_marks = sum(row.correct is not None and row.outcome is None for row in answers.rows)
        self.graders = sorted({row.graded_by or "rule" for row in answers.rows if row.correct is not None})
        records = with_answers(acts, run)
        with reading(run / "study.json"):
            numbers = {(row["task"], row["condition"]): n for n, row in enumerate(records)}
            self.numbers = {name: np.array([numbers[task, name] for task in self.tasks]) for name in setup.conditions}
            self.rows = {name: [records[n] for n in self.numbers[name]] for name in self.conditions}
            self.kind_names = [kind or "no kind" for kind in setup.kinds or [None] * len(self.tasks)]
            _, self.kinds = np.unique(self.kind_names, return_inverse=True)
            self.clusters = np.array([row["cluster"] for row in self.rows["bare"]], int)
            self.replies = Replies(self.rows, self.clusters, self.seed)
            # Tasks that were given one text, and so the same controls, are one draw of texts however many they are.
            given = [row["text"].removesuffix(row["prompt"]) for row in self.rows["context"]]
            numbered = {text: n for n, text in enumerate(dict.fromkeys(given))}
            self.draws = np.array([numbered[text] for text in given])
        self._measure()
        self.estimates = {name: stats.estimate(values, self.clusters, self.seed) for name, values in self.drift.items()}
        self.causal = self._causal(run)

    def curve(self, condition: str, metric: str = "cosine", keys: list[int] | None = None) -> Curve:
        """The mean drift at `points`, or at these of `keys`."""
        whole, keys = self.estimates[condition, metric], keys or self.main
        points = [Point(*self.keys[n], self.blocks) for n in keys]
        return Curve(DISTANCES[metric], points, stats.Estimate(whole.mean[keys], whole.low[keys], whole.high[keys]))

    @cached_property
    def sites(self) -> dict[str, list[int]]:
        """Each site's places in `keys`. The main site comes first, and ends in the final norm."""
        sites = {self.points[0].site: self.main}
        for n, (site, _) in enumerate(self.keys):
            if n not in self.main:
                sites.setdefault(site, []).append(n)
        return sites

    def oddness(self, metric: str = "cosine") -> Curve:
        """How much further the context's state lies from the two controls' than those lie from each other."""
        evidence = significance.odd_one_out(*self._sides[metric], self.draws, self.seed)  # type: ignore[call-arg]
        return Curve.tested(DISTANCES[metric], self.points, evidence)

    def direction(self, condition: str, metric: str = "cosine") -> Curve:
        """The mean cosine between two tasks' shifts from their bare states."""
        return Curve(MEAN_COSINE, self.points, stats.joined(self._shared[condition, metric]))

    @cached_property
    def by_kind(self) -> dict[str, Change]:
        """The context against the bare prompt, for each kind of task. Empty where there is only one."""
        names = dict.fromkeys(self.kind_names) if self.kinds.any() else {}
        return {name: self.replies.change("context", among=np.array(self.kind_names) == name) for name in names}

    @property
    def outcomes(self) -> dict[str, np.ndarray]:
        """What drift is related to, for each task."""
        replies = self.replies
        return {"right": replies.right_or_wrong["context"], "margin": replies.margin["context"], "gain": replies.gain}

    def relation(self, outcome: str, metric: str = "cosine") -> Relation | None:
        """With one of `outcomes`, within kinds of task. None where the tasks are too few, or all drift alike."""
        if not self.testable(outcome):
            return None
        known = self.comparable(outcome)
        drift, values = self.drift["context", metric][known][:, self.main], self.outcomes[outcome][known]
        evidence = significance.association(drift, values, self.clusters[known], self.seed, self.kinds[known])
        correlation = Curve.tested(CORRELATION, self.points, evidence)
        return Relation(correlation, len(values)) if correlation.points else None

    def comparable(self, outcome: str) -> np.ndarray:
        """A mask of the tasks that have this outcome, in the kinds within which it varies."""
        known = np.isfinite(values := self.outcomes[outcome])
        varying = [kind for kind in set(self.kinds[known]) if np.ptp(values[known & (self.kinds == kind)])]
        return known & np.isin(self.kinds, varying)

    def testable(self, outcome: str) -> bool:
        known = self.comparable(outcome)
        clusters, values = self.clusters[known], self.outcomes[outcome][known]
        if outcome == "right" and min(len(set(clusters[values == value])) for value in (0, 1)) < LEAST_OF_EACH:
            return False
        return len(set(clusters)) >= stats.MIN_CLUSTERS

    @cached_property
    def probes(self) -> Probes | None:
        """For the replies with the context, within kinds of task. All three meet the same folds."""
        if not self.testable("right"):
            return None
        known = self.comparable("right")
        design = self.outcomes["right"][known], self.clusters[known], self.kinds[known], self.seed

        def on_states(condition: str) -> Curve:
            layers = (read_vectors(self.acts, self.keys[n], self.numbers[condition][known]) for n in self.main)
            return Curve.tested(AUROC, self.points, probe_evidence(layers, *design))

        if not (with_context := on_states("context")).points:
            return None
        texts = [(row["prompt"], context_in(row, self.setup.system), row["expected"]) for row in self.rows["context"]]
        lengths = np.log1p([[len(text or "") for text in own] for own in texts])[known]
        (by_lengths,) = Curve.tested(
            AUROC, self.points[:1], replace(probe_evidence([lengths], *design), blank=None)
        ).readings
        return Probes(with_context, on_states("bare"), replace(by_lengths, point=None), len(lengths))

    def _measure(self) -> None:
        """One layer at a time."""
        found = defaultdict(list)
        sides: dict[str, dict[int, list[np.ndarray]]] = defaultdict(dict)
        shared: dict[tuple[str, str], dict[int, stats.Estimate]] = defaultdict(dict)
        for n, key in enumerate(self.keys):
            layer = read_vectors(self.acts, key)
            states = {name: layer[numbers] for name, numbers in self.numbers.items()}
            population = np.concatenate([states[name] for name in ("bare", "context", "control")])
            for name in self.conditions[1:]:
                for metric, values in distances.distances(states["bare"], states[name], population).items():
                    found[name, metric].append(values)
            if n not in self.main:
                continue
            # Both controls count in the scale, or the three texts could not change places in the test.
            mean, spread = distances.scale_of(np.concatenate([population, states["control2"]]))
            standardised = {name: (one - mean) / spread for name, one in states.items()}
            for metric, own in ("cosine", states), ("standardised", standardised):
                pairs = ("context", "control"), ("context", "control2"), ("control", "control2")
                sides[metric][n] = [distances.cosine_distance(own[a], own[b]) for a, b in pairs]
                for name in self.conditions[1:]:
                    shared[name, metric][n] = distances.shared_direction(own[name] - own["bare"], self.clusters)
        self.drift = {name: np.stack(values, 1) for name, values in found.items()}  # [tasks, keys]
        self._shared = {name: [values[n] for n in self.main] for name, values in shared.items()}
        self._sides = {metric: np.stack([values[n] for n in self.main], 2) for metric, values in sides.items()}

    def _causal(self, run: Path) -> CausalResult | None:
        found = stored.read_causal(run)
        done = [n for n, task in enumerate(self.tasks) if found and task in found.tasks]
        if found is None or not done:
            return None
        entries, clusters = [found.tasks[self.tasks[n]] for n in done], self.clusters[done]
        whole = np.array([entry.bare_kl for entry in entries])
        kl = whole[:, None, None] - np.array([entry.kl for entry in entries])  # [tasks, layers, edits]
        measures = {"kl": (kl, whole, clusters)}
        bare, gain = self.replies.logprob["bare"][done], self.replies.gain[done]
        known = np.isfinite(gain) & np.array([entry.logprob is not None for entry in entries])
        if known.any():
            edited = np.array([entry.logprob for entry, has in zip(entries, known) if has])
            measures["logprob"] = (edited - bare[known, None, None], gain[known], clusters[known])
        points = [Point("resid", layer, self.blocks) for layer in found.layers]
        restored = {
            name: {
                edit: Curve(SHARE, points, stats.estimate(values[..., n], groups, self.seed, over))
                for n, edit in enumerate(found.edits)
            }
            for name, (values, over, groups) in measures.items()
        }
        lead, draws = kl[..., 1] - kl[..., 2], self.draws[done]
        advantage = Curve.tested(NATS, points, significance.paired(lead, draws, self.seed))
        return CausalResult(restored, advantage, {name: len(over) for name, (_, over, _) in measures.items()})
