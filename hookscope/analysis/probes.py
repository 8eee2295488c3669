"""`probe`: a linear readout of a column from each layer, which can be used again on other runs."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
import torch
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score, roc_auc_score

from hookscope.analysis.distances import scale_of
from hookscope.analysis.drift import groups_of
from hookscope.analysis.labels import Label, as_targets, class_numbers, labelled_rows
from hookscope.analysis.plots import literal, plot_curves
from hookscope.analysis.validation import CannotProbe, CrossValidation, linear_model
from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.identity import Identity, difference, identity_of
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layers
from hookscope.core.positions import Tokens
from hookscope.core.progress import bar
from hookscope.store.activations import Activations, held_layer, holds_gradients, read_vectors, require_run
from hookscope.store.files import write_bytes

_SHUFFLES = 3

States = Activations | torch.Tensor | np.ndarray


class _About(msgspec.Struct):
    label: str
    site: str
    layer: int
    classes: list[Any] | None
    model: dict[str, Any]
    scores: dict[str, list[float | None]]
    tokens: str | None = None
    reads_gradients: bool = False


@dataclass(repr=False)
class Probe:
    """A linear model on the layer where it scored best.

    probe.scores    # DataFrame: layer, score, low, high, shuffled, n
    probe.probabilities(other), probe.evaluate(other, "mood"), probe.direction(), probe.save("p.safetensors")
    """

    label: str
    site: str
    layer: int
    scores: pd.DataFrame  # balanced accuracy or, for numbers, R², on rows that the model was not fitted on
    classes: list[Any] | None  # None for numbers
    model: dict[str, Any]  # as the run's manifest has it, with samples of its weights
    weight: np.ndarray  # [outputs, width], on the states as they are; one output for two classes or numbers
    bias: np.ndarray
    means: np.ndarray  # [classes, width]; for numbers, one row: how the state moves as the number grows by 1
    tokens: str | None = None  # the token choice of the run that it was fitted on; None in files that do not say
    reads_gradients: bool = False

    def __repr__(self) -> str:
        best = self.scores.set_index("layer").loc[self.layer]
        interval = f" ({best.low:.2f} to {best.high:.2f})" if np.isfinite(best.low) else ""
        return (
            f"<Probe for {self.label!r}: {self._measure} {best.score:.2f}{interval} at layer {self.layer}, "
            f"shuffled {best.shuffled:.2f}, {best.n:.0f} rows>"
        )

    def probabilities(self, x: States) -> np.ndarray:
        """[..., classes], in the order of `classes`: for a run of the same model, or for states, [..., hidden]."""
        if self.classes is None:
            raise HookscopeError(f"The probe for {self.label!r} gives numbers, not classes. Use predict.")
        return softmax(self._logits(self._states(x)), axis=-1)

    def predict(self, acts: States) -> np.ndarray:
        """A class or a number for each vector of a run of the same model, or for each of some states."""
        logits = self._logits(self._states(acts))
        return logits[..., 0] if self.classes is None else np.array(self.classes)[logits.argmax(-1)]

    def evaluate(self, acts: Activations, label: Label | None = None) -> pd.Series:
        """How well it does on another run: `balanced_accuracy`, `auroc` and `n`; for numbers, `r2` and `n`.

        `label` is a column (default: the one that it was fitted on), or a value for each row.
        """
        name, kept, values = labelled_rows(acts, self.label if label is None else label)
        logits = self._logits(self._states(acts, kept))
        if self.classes is None:
            return pd.Series({"r2": r2_score(as_targets(values, name, True)[0], logits[:, 0]), "n": len(kept)})
        truth = class_numbers(values, self.classes)
        present = np.unique(truth)
        recalls = [np.mean(logits[truth == n].argmax(1) == n) for n in present]
        # Odds keep the rows in order where probabilities have all rounded to 0 or 1, as on unfamiliar text.
        odds = {n: logits[:, n] - logsumexp(np.delete(logits, n, 1), axis=1) for n in present}
        auroc = np.mean([roc_auc_score(truth == n, odds[n]) for n in present]) if len(present) > 1 else np.nan
        return pd.Series({"balanced_accuracy": np.mean(recalls), "auroc": auroc, "n": len(kept)})

    def direction(self, toward: Any = None) -> torch.Tensor:
        """A vector for `steer` at `layer`: from the mean state of the other classes to that of `toward`.

        For two classes the default is the second of `classes`. For numbers it is the step that goes with 1 more.
        The probe's own weights would not do: they lean on dimensions that hardly vary, and so hardly steer.
        """
        if self.classes is None:
            return torch.tensor(self.means[0], dtype=torch.float32)
        toward = self.classes[1] if toward is None and len(self.classes) == 2 else toward
        try:
            (n,) = class_numbers([toward], self.classes)
        except HookscopeError:
            raise HookscopeError(f"Name the class to steer toward: one of {listing(self.classes)}.") from None
        return torch.tensor(self.means[n] - np.delete(self.means, n, 0).mean(0), dtype=torch.float32)

    def plot(self) -> Figure:
        """The score by layer, beside that of shuffled labels."""
        figure = plot_curves(self.scores, "layer", "score", f"{literal(self.label)}: {self._measure}")
        figure.axes[0].plot(self.scores.layer, self.scores.shuffled, ".:", color="0.5", label="shuffled labels")
        for column in self.scores.columns.intersection(["test_balanced_accuracy", "test_r2"]):
            figure.axes[0].plot(self.scores.layer, self.scores[column], ".--", color="C1", label="test run")
        figure.axes[0].legend(frameon=False)
        return figure

    def save(self, path: str | Path) -> None:
        """Write a safetensors file that `hookscope.load_probe` opens."""
        scores = self.scores.to_dict("list")
        about = _About(
            self.label, self.site, self.layer, self.classes, self.model, scores, self.tokens, self.reads_gradients
        )
        tensors = {name: np.ascontiguousarray(getattr(self, name)) for name in ("weight", "bias", "means")}
        metadata = {"hookscope_probe": msgspec.json.encode(about).decode()}
        write_bytes(Path(path).expanduser(), safetensors.numpy.save(tensors, metadata))

    @property
    def _measure(self) -> str:
        return "R²" if self.classes is None else "balanced accuracy"

    def _states(self, x: States, chosen: np.ndarray | None = None) -> np.ndarray:
        if isinstance(x, Activations):
            require_fit(self, identity_of(x.manifest), x.manifest["tokens"], holds_gradients(x))
            return read_vectors(x, (self.site, held_layer(x, self.layer, self.site)), chosen)
        if isinstance(x, list) and any(isinstance(one, Activations) for one in x):
            require_run(x, "A probe")
        if not isinstance(x, torch.Tensor | np.ndarray | list):
            raise HookscopeError(f"A probe reads Activations or a tensor of states, not {type(x).__name__}.")
        states = x.detach().cpu().double().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)
        width = self.weight.shape[1]
        if self.site == "heads" and states.shape[-1:] != (width,) and math.prod(states.shape[-2:]) == width:
            states = states.reshape(*states.shape[:-2], width)
        if states.shape[-1:] != (width,):
            raise HookscopeError(
                f"This probe reads vectors of {width} numbers, and these states are {list(states.shape)}. "
                f"Give layer {self.layer} of {self.site!r} from {self.model['name']}, as [..., {width}]."
            )
        return states

    def _logits(self, states: np.ndarray) -> np.ndarray:
        """[..., classes], or [..., 1] for numbers."""
        outputs = np.einsum("...w,ow->...o", states, self.weight) + self.bias  # BLAS's threads would fight torch's
        two = self.classes is not None and len(self.classes) == 2
        return np.concatenate([np.zeros_like(outputs), outputs], -1) if two else outputs


@public
def probe(
    acts: Activations,
    label: Label,
    group: str | None = None,
    *,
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
    one fold. A label is a number, not a class, where it has fractions or more than ten different numbers; `numeric`
    overrules that, and must say which if they count up from 0 or 1, as class ids do. Of layers that tie, the one
    nearest the middle is kept. Its score is a little too high, for being the best of many. With `test`, each layer's
    probe is also evaluated on that run, in the columns `test_...` of `scores`; the best is chosen without.
    """
    found, tested = probe_and_test(
        acts, label, group, numeric, layers, site, seed, [] if test is None else [test], progress
    )
    found.scores = pd.concat([found.scores, *tested], axis=1)
    return found


def probe_and_test(
    acts: Activations,
    label: Label,
    group: str | None,
    numeric: bool | None,
    layers: Layers,
    site: str | None,
    seed: int,
    tests: Sequence[Activations],
    progress: bool,
) -> tuple[Probe, list[pd.DataFrame]]:
    """The best probe, and for each of `tests` a table with a row for each layer."""
    name, kept, values = labelled_rows(acts, label)
    labels, numeric = as_targets(values, name, numeric)
    if tests and not isinstance(label, str):
        raise HookscopeError("With test=, the label is the name of a column that both runs have.")
    try:
        validation = CrossValidation(labels, groups_of(acts, group, kept), _SHUFFLES, seed, numeric=numeric)
    except CannotProbe as reason:
        raise HookscopeError(f"Cannot probe {name!r}: {reason}. Choose another column, or add rows.") from None

    site, rows = site or acts.main_site, list[dict[str, Any]]()
    wanted = resolve_layers(layers, acts.manifest["model"]["depth"])
    chosen = [layer for layer in acts.layers_of(site) if layer in wanted]
    if not chosen:
        raise HookscopeError(f"None of these layers was captured. This run has {format_layers(acts.layers_of(site))}.")
    classes, model = None if numeric else validation.classes.tolist(), identity_of(acts.manifest)
    tested: list[list[dict[str, float]]] = [[] for _ in tests]

    def fitted(layer: int) -> Probe:
        weights = _fit(read_vectors(acts, (site, layer), kept).astype(float), validation.targets[:, 0], numeric)
        return Probe(
            name,
            site,
            layer,
            pd.DataFrame(rows),
            classes,
            model,
            *weights,
            acts.manifest["tokens"],
            holds_gradients(acts),
        )

    with bar(progress, "Probing", len(chosen), "layers") as advance:
        for layer in chosen:
            of_layer = fitted(layer) if tests else None
            for test, results in zip(tests, tested):
                results.append(_tested(cast(Probe, of_layer), test))
            rows.append({"layer": layer, **_scores(validation, read_vectors(acts, (site, layer), kept), seed)})
            advance(1)
    scores = pd.DataFrame(rows).score
    tied = [layer for layer, score in zip(chosen, scores) if score >= scores.max() - 1e-9]
    best = min(tied, key=lambda layer: abs(layer - model["depth"] / 2))  # the ends know mostly words
    return fitted(best), list(map(pd.DataFrame, tested))


@public
def load_probe(path: str | Path) -> Probe:
    """Open what `Probe.save` wrote."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "np") as file:
            about = msgspec.convert(json.loads(file.metadata()["hookscope_probe"]), _About)
            tensors = {name: file.get_tensor(name) for name in ("weight", "bias", "means")}
        scores = pd.DataFrame(about.scores, dtype=float).astype({"layer": int, "n": int})
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise HookscopeError(
            f"{path} is not a probe ({first_line(error)}). Give a file that Probe.save wrote."
        ) from error
    return Probe(**msgspec.structs.asdict(about) | tensors | {"scores": scores})


def require_fit(
    probe: Probe,
    model: Identity,
    tokens: str,
    gradients: bool = False,
    compare: Callable[[Identity, Identity], str | None] = difference,
) -> None:
    """Refuse vectors of another kind than the probe was fitted on."""
    if change := compare(probe.model, model):
        raise HookscopeError(f"This probe was fitted on another model: {change}. Fit one on this model's states.")
    if gradients != probe.reads_gradients:
        fitted, given = ("states", "gradients") if gradients else ("gradients", "states")
        raise HookscopeError(f"This probe was fitted on {fitted}, and these are {given}. Fit one on {given}.")
    if probe.tokens is not None and Tokens(probe.tokens).pooled != Tokens(tokens).pooled:
        raise HookscopeError(
            f"The probe for {probe.label!r} was fitted on tokens={probe.tokens!r} and would read tokens={tokens!r}. A "
            "mean varies far less than one token's state, so its probabilities would be wrong. Fit it on the same "
            "kind. To read them all the same, give predict or probabilities the tensor, acts.layer(probe.layer)."
        )


def _tested(fitted: Probe, test: Activations) -> dict[str, float]:
    try:
        return fitted.evaluate(test).add_prefix("test_").to_dict()
    except HookscopeError as error:
        raise HookscopeError(f"The test run does not fit. {error}") from None


def _scores(validation: CrossValidation, states: np.ndarray, seed: int) -> dict[str, Any]:
    predicted = validation.predictions(states)
    (score, *shuffled), (low, high) = validation.scores_of(predicted), validation.interval(predicted[:, 0], seed)
    return {"score": score, "low": low, "high": high, "shuffled": np.mean(shuffled), "n": len(states)}


def _fit(states: np.ndarray, targets: np.ndarray, numeric: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weight and bias with the standardising folded in, and the means."""
    mean, spread = scale_of(states)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = linear_model(numeric).fit((states - mean) / spread, targets)
    weight = np.atleast_2d(model.coef_) / spread
    if numeric:
        means = ((targets - targets.mean()) @ (states - mean) / (targets.var() * len(targets)))[None]
    else:
        means = np.stack([states[targets == code].mean(0) for code in np.unique(targets)])
    return weight, np.atleast_1d(model.intercept_) - weight @ mean, means
