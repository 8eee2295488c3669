"""`probe`: fit a linear readout of a column at each layer, and keep the best."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from hookscope.analysis.distances import scale_of
from hookscope.analysis.drift import groups_of
from hookscope.analysis.fitted_rows import half_of, hashes_of_run
from hookscope.analysis.folds import related_rows
from hookscope.analysis.labels import Label, as_targets, labelled_rows, refuse_watched, watched_class
from hookscope.analysis.linear_models import class_means, in_fitting_precision, linear_model, nearest_mean
from hookscope.analysis.probes import Probe
from hookscope.analysis.stretch_fitting import StretchFit
from hookscope.analysis.stretches import STRETCH, RunPassages
from hookscope.analysis.validation import CannotProbe, CrossValidation
from hookscope.core.errors import HookscopeError
from hookscope.core.identity import identity_of
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layers
from hookscope.core.progress import bar
from hookscope.store.activations import Activations, holds_gradients
from hookscope.store.opening import concat
from hookscope.store.vectors import read_vectors

_SHUFFLES = 3


@public
def probe(
    acts: Activations,
    label: Label,
    group: str | None = None,
    *,
    harmless: Activations | None = None,
    method: str = "logistic",
    watch: Any = None,
    numeric: bool | None = None,
    layers: Layers = None,
    site: str | None = None,
    seed: int = 0,
    test: Activations | None = None,
    progress: bool = False,
) -> Probe:
    """Fit a linear probe at each layer, cross-validated, and keep the best.

        probe = hookscope.probe(acts, "mood", group="subject")

    `label` is a column, or a value for each row; rows without one are left out. Rows with the same `group` stay in
    one fold; without one, so do rows with the same input, and those of one `item`. A label is a number, not a class,
    where it has fractions or more than ten different numbers; `numeric` overrules that, and must say which if they
    count up from 0 or 1, as class ids do. Of layers that tie, the one nearest the middle is kept. Its score is a little
    too high, for being the best of many. With `test`, each layer's probe is also evaluated on that run, in the columns
    `test_...` of `scores`; the best is chosen without.

    Where rows have several vectors, the probe looks for the class `watch` (of two, by default the second) in each
    row's best stretch. That class becomes the second of `classes`, and all others together the first.
    `method="mean"` takes the difference of the classes' means in place of a logistic regression.

    `harmless` is a run of your usual rows, without labels. A seeded half of them joins the class that is not watched.
    `scan` leaves those out of its harmless rows, so the same file serves both.
    """
    fitting = ProbeFitting(acts, label, group, method, watch, numeric, seed, harmless)
    found, tested = fitting.best(layers, site, [] if test is None else [test], progress)
    found.scores = pd.concat([found.scores, *tested], axis=1)
    return found


class ProbeFitting:
    """A run's labelled rows and their folds, which all sites and layers share."""

    def __init__(
        self,
        acts: Activations,
        label: Label,
        group: str | None,
        method: str,
        watch: Any,
        numeric: bool | None,
        seed: int,
        harmless: Activations | None = None,
    ) -> None:
        if method not in ("logistic", "mean"):
            raise HookscopeError(f"method is 'logistic' or 'mean', not {method!r}.")
        self._acts, self._label, self._by_means, self._seed = acts, label, method == "mean", seed
        self._name, self._rows, values = labelled_rows(acts, label)
        labelled = len(acts)
        self._chat = bool(np.all(acts.manifest.get("options", {}).get("chat")))  # joined runs may have a list
        if harmless is not None:
            self._acts = acts = _joined(acts, half_of(harmless, acts.select(self._rows), seed))
        self._passages = RunPassages(acts) if acts.manifest["ragged"] else None
        watches = self._passages is not None or watch is not None or harmless is not None
        labels, self._numeric = as_targets(values, self._name, numeric)
        if self._numeric and (watches or self._by_means):
            raise HookscopeError(
                f"{self._name!r} is a quantity, and stretches, watch=, harmless= and method='mean' are for classes. "
                "Turn it into classes, or say that it is with numeric=False (--no-numeric)."
            )
        if self._passages:
            scored = self._passages.scored[self._rows]
            self._rows, labels = self._rows[scored], labels[scored]
        self._classes, self._others = None if self._numeric else np.unique(labels).tolist(), list[Any]()
        if self._classes and len(self._classes) > 1 and watches:
            n = watched_class(self._classes, watch, "Name the class to look for with watch= (--watch)")
            watched, rest = self._classes.pop(n), self._classes
            self._others = rest if len(rest) > 1 else []
            self._classes = [f"not {watched}", watched] if self._others else [*rest, watched]
            labels = np.where(labels == watched, 1, 0)
        groups = None if group is None else groups_of(acts, group, self._rows)
        if harmless is not None:
            if self._classes is None or len(self._classes) < 2:
                raise HookscopeError(f"All rows have the same {self._name!r}. Add some of the other class.")
            for row in harmless.rows:
                refuse_watched(row, self._name, [*self._classes, *self._others], self._classes[1])
            added = np.arange(labelled, len(acts))
            added = added[self._passages.scored[added]] if self._passages else added
            self._rows, labels = np.append(self._rows, added), np.append(labels, np.zeros(len(added), int))
            if groups is not None:  # each harmless row is a group of its own
                groups = np.append(np.unique(groups, return_inverse=True)[1], -1 - np.arange(len(added)))
        groups = related_rows(acts, self._rows, self._name) if groups is None else groups
        hashes = hashes_of_run(acts)
        self._fitted_on = None if hashes is None else np.unique(hashes[self._rows])
        try:
            self._validation = CrossValidation(labels, groups, _SHUFFLES, seed, None, self._numeric, self._classes)
        except CannotProbe as reason:
            remedy = "Choose another column, or add rows."
            if group is None and (count := len(set(groups))) < len(groups):
                remedy = (
                    f"Rows with the same input or `item` stay together, and these {len(groups):,} make {count:,} such "
                    "groups. Add other rows, or name the groups yourself with group= (--group)."
                )
            raise HookscopeError(f"Cannot probe {self._name!r}: {reason}. {remedy}") from None

    def best(
        self, layers: Layers, site: str | None, tests: Sequence[Activations], progress: bool
    ) -> tuple[Probe, list[pd.DataFrame]]:
        """The best layer's probe, and for each of `tests` a table with a row for each layer."""
        if tests and not isinstance(self._label, str):
            raise HookscopeError("With test=, the label is the name of a column that both runs have.")
        site, depth = site or self._acts.main_site, self._acts.manifest["model"]["depth"]
        held = self._acts.layers_of(site)
        if not (chosen := [layer for layer in resolve_layers(layers, depth) if layer in held]):
            raise HookscopeError(f"None of these layers was captured. This run has {format_layers(held)}.")
        probes, lines, tested = list[Probe](), [], [list[dict[str, float]]() for _ in tests]
        with bar(progress, "Probing", len(chosen), "layers") as advance:
            for layer in chosen:
                found, predicted = self._at(site, layer)
                probes.append(found)
                lines.append({"layer": layer, **self._scores(predicted)})
                for test, results in zip(tests, tested):
                    results.append(_tested(found, test))
                advance(1)
        scores = pd.DataFrame(lines)
        tied = [one for one, score in zip(probes, scores.score) if score >= scores.score.max() - 1e-9]
        best = min(tied, key=lambda one: abs(one.layer - depth / 2))  # the ends know mostly words
        layer_means = np.stack([one.means for one in probes])
        return replace(best, scores=scores, layer_means=layer_means), list(map(pd.DataFrame, tested))

    def _at(self, site: str, layer: int) -> tuple[Probe, np.ndarray]:
        """The probe of all rows, and each row's held-out predictions."""
        key, validation, manifest = (site, layer), self._validation, self._acts.manifest
        if self._passages:
            fit = StretchFit(self._passages, key, self._rows, validation, self._seed)
            predicted, weight, bias, means = fit.run(self._by_means)
        else:
            states = read_vectors(self._acts, key, self._rows)
            predicted = validation.predictions(states, self._by_means)
            weight, bias, means = self._on_one_vector(in_fitting_precision(states), validation.targets[:, 0])
        return Probe(
            self._name,
            site,
            layer,
            pd.DataFrame(),
            self._classes,
            identity_of(manifest),
            weight,
            bias,
            means,
            tokens=manifest["tokens"],
            reads_gradients=holds_gradients(self._acts),
            stretch=STRETCH if self._passages else None,
            others=self._others,
            fitted_on=self._fitted_on,
            chat=self._chat,
        ), predicted

    def _on_one_vector(self, states: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weight and bias with the standardising folded in, and the means. `states` are used up."""
        if self._by_means:
            return *nearest_mean(states, targets), class_means(states, targets)
        mean, spread = scale_of(states)
        states -= mean
        if self._numeric:
            means = np.einsum("r,rw->w", targets - targets.mean(), states)[None] / (targets.var() * len(targets))
        else:
            means = class_means(states, targets) + mean
        states /= spread
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = linear_model(self._numeric).fit(states, targets)
        weight = np.atleast_2d(model.coef_) / spread
        return weight, np.atleast_1d(model.intercept_) - weight @ mean, means

    def _scores(self, predicted: np.ndarray) -> dict[str, Any]:
        score, *shuffled = self._validation.scores_of(predicted)
        low, high = self._validation.interval(predicted[:, 0], self._seed)
        return {"score": score, "low": low, "high": high, "shuffled": np.mean(shuffled), "n": len(predicted)}


def _joined(acts: Activations, harmless: Activations) -> Activations:
    try:
        both = concat([acts, harmless])
    except HookscopeError as error:
        raise HookscopeError(
            f"The harmless rows (run 1) need the model, layers and tokens of the labelled ones. {error}"
        ) from None
    both.rows = [*acts.rows, *harmless.rows]  # which may have columns that are not stored
    return both


def _tested(fitted: Probe, test: Activations) -> dict[str, float]:
    try:
        return fitted.evaluate(test).add_prefix("test_").to_dict()
    except HookscopeError as error:
        raise HookscopeError(f"The test run does not fit. {error}") from None
