"""`probe`: a linear readout of a column from each layer, which can be used again on other runs."""

import json
import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
import torch
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning

from hookscope.analysis import stats
from hookscope.analysis.distances import scale_of
from hookscope.analysis.drift import groups_of
from hookscope.analysis.plots import literal, plot_curves
from hookscope.analysis.validation import CannotProbe, CrossValidation, linear_model
from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layers
from hookscope.core.progress import bar
from hookscope.store.activations import Activations, one_vector_a_row, read_vectors
from hookscope.store.columns import as_text, column_name
from hookscope.store.files import write_bytes

_SHUFFLES = 3
_MOST_CLASSES = 10  # a column of more different numbers than this is a quantity
_SAME_MODEL = ("type", "depth", "revision", "weights_xxh3", "adapter_sha256")


class _About(msgspec.Struct):
    label: str
    site: str
    layer: int
    classes: list[Any] | None
    model: dict[str, Any]
    scores: dict[str, list[float | None]]


@dataclass(repr=False)
class Probe:
    """A linear model on the layer where it scored best.

    probe.scores    # DataFrame: layer, score, low, high, shuffled, n
    probe.predict(other), probe.direction(), probe.plot(), probe.save("p.safetensors")
    """

    label: str
    site: str
    layer: int
    scores: pd.DataFrame  # balanced accuracy or, for numbers, R², on rows that the model was not fitted on
    classes: list[Any] | None  # None for numbers
    model: dict[str, Any]  # as the run's manifest has it
    weight: np.ndarray  # [outputs, width], on the states as they are; one output for two classes or numbers
    bias: np.ndarray
    means: np.ndarray  # [classes, width]; for numbers, one row: how the state moves as the number grows by 1

    def __repr__(self) -> str:
        best = self.scores.set_index("layer").loc[self.layer]
        interval = f" ({best.low:.2f} to {best.high:.2f})" if np.isfinite(best.low) else ""
        return (
            f"<Probe for {self.label!r}: {self._measure} {best.score:.2f}{interval} at layer {self.layer}, "
            f"shuffled {best.shuffled:.2f}, {best.n:.0f} rows>"
        )

    def predict(self, acts: Activations) -> np.ndarray:
        """A class or a number for each vector of a run of the same model."""
        if change := _other_model(self.model, dict(acts.manifest["model"])):
            raise HookscopeError(f"This probe was fitted on another model: {change}. Fit one on this model's states.")
        outputs = acts.layer(self.layer, self.site).numpy() @ self.weight.T + self.bias
        if self.classes is None:
            return outputs[:, 0]
        return np.array(self.classes)[(outputs[:, 0] > 0).astype(int) if len(self.classes) == 2 else outputs.argmax(1)]

    def direction(self, toward: Any = None) -> torch.Tensor:
        """A vector for `steer` at `layer`: from the mean state of the other classes to that of `toward`.

        For two classes the default is the second of `classes`. For numbers it is the step that goes with 1 more.
        The probe's own weights would not do: they lean on dimensions that hardly vary, and so hardly steer.
        """
        if self.classes is None:
            return torch.tensor(self.means[0], dtype=torch.float32)
        toward = self.classes[1] if toward is None and len(self.classes) == 2 else toward
        if toward not in self.classes:
            raise HookscopeError(f"Name the class to steer toward: one of {listing(self.classes)}.")
        n = self.classes.index(toward)
        return torch.tensor(self.means[n] - np.delete(self.means, n, 0).mean(0), dtype=torch.float32)

    def plot(self) -> Figure:
        """The score by layer, beside that of shuffled labels."""
        figure = plot_curves(self.scores, "layer", "score", f"{literal(self.label)}: {self._measure}")
        figure.axes[0].plot(self.scores.layer, self.scores.shuffled, ".:", color="0.5", label="shuffled labels")
        figure.axes[0].legend(frameon=False)
        return figure

    def save(self, path: str | Path) -> None:
        """Write a safetensors file that `hookscope.load_probe` opens."""
        about = _About(self.label, self.site, self.layer, self.classes, self.model, self.scores.to_dict("list"))
        tensors = {name: np.ascontiguousarray(getattr(self, name)) for name in ("weight", "bias", "means")}
        metadata = {"hookscope_probe": msgspec.json.encode(about).decode()}
        write_bytes(Path(path).expanduser(), safetensors.numpy.save(tensors, metadata))

    @property
    def _measure(self) -> str:
        return "R²" if self.classes is None else "balanced accuracy"


@public
def probe(
    acts: Activations,
    label: str | Sequence[Any],
    group: str | None = None,
    *,
    numeric: bool | None = None,
    layers: Layers = None,
    site: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Probe:
    """Fit a linear probe at each layer, cross-validated, and keep the best.

        probe = hookscope.probe(acts, "mood", group="subject")

    `label` is a column, or a value for each row; rows without one are left out. Rows with the same `group` stay in
    one fold. A label is taken for a number, not a class, where it has fractions or more than ten different numbers;
    `numeric` overrules that. The best layer's score is a little too high, for being the best of many.
    """
    one_vector_a_row(acts, "A probe")
    name = column_name(acts.rows, label) if isinstance(label, str) else "label"
    values = [row.get(name) for row in acts.rows] if isinstance(label, str) else pd.Series(label).tolist()
    if len(values) != len(acts):
        raise HookscopeError(f"There are {len(values)} labels for {len(acts)} rows. Give one for each.")
    kept = np.flatnonzero([value is not pd.NA and as_text(value) is not None for value in values])
    labels, numeric = _labels([values[n] for n in kept], name, numeric)
    try:
        validation = CrossValidation(labels, groups_of(acts, group, kept), _SHUFFLES, seed, numeric=numeric)
    except CannotProbe as reason:
        raise HookscopeError(f"Cannot probe {name!r}: {reason}. Choose another column, or add rows.") from None

    site, rows = site or acts.main_site, []
    wanted = resolve_layers(layers, acts.manifest["model"]["depth"])
    chosen = [layer for layer in acts.layers_of(site) if layer in wanted]
    if not chosen:
        raise HookscopeError(f"None of these layers was captured. This run has {format_layers(acts.layers_of(site))}.")
    with bar(progress, "Probing", len(chosen), "layers") as advance:
        for layer in chosen:
            rows.append({"layer": layer, **_scores(validation, read_vectors(acts, (site, layer), kept), seed)})
            advance(1)
    scores = pd.DataFrame(rows)
    layer = int(scores.layer[scores.score.idxmax()])
    fitted = _fit(read_vectors(acts, (site, layer), kept).astype(float), validation.targets[:, 0], numeric)
    return Probe(
        name,
        site,
        layer,
        scores,
        None if numeric else validation.classes.tolist(),
        dict(acts.manifest["model"]),
        *fitted,
    )


@public
def load_probe(path: str | Path) -> Probe:
    """Open what `Probe.save` wrote."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "np") as file:
            about = msgspec.convert(json.loads(file.metadata()["hookscope_probe"]), _About)
            tensors = [file.get_tensor(name) for name in ("weight", "bias", "means")]
        scores = pd.DataFrame(about.scores, dtype=float).astype({"layer": int, "n": int})
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise HookscopeError(
            f"{path} is not a probe ({first_line(error)}). Give a file that Probe.save wrote."
        ) from error
    return Probe(about.label, about.site, about.layer, scores, about.classes, about.model, *tensors)


def _labels(values: list[Any], name: str, numeric: bool | None) -> tuple[np.ndarray, bool]:
    """Classes keep their type where all have one. A table's numbers come as text."""
    plain = all(isinstance(value, numbers.Number | str) and not isinstance(value, bool) for value in values)
    quantities = pd.to_numeric(pd.Series(values if plain else [None], dtype=object), errors="coerce").to_numpy(float)
    are_numbers = bool(np.isfinite(quantities).all())
    if numeric is None:
        numeric = are_numbers and (len(set(quantities)) > _MOST_CLASSES or bool((quantities % 1).any()))
    if numeric and not are_numbers:
        raise HookscopeError(f"Cannot probe {name!r} as a number: some of its values are none.")
    if numeric:
        return quantities, True
    one_type = len(set(map(type, values))) == 1 and isinstance(values[0], numbers.Number)
    return np.array(values if one_type else [as_text(value) for value in values]), False


def _scores(validation: CrossValidation, states: np.ndarray, seed: int) -> dict[str, Any]:
    predicted, everyone = validation.predictions(states).T, np.ones((1, len(states)))
    score, *shuffled = (validation.score(*pair, everyone)[0] for pair in zip(validation.targets.T, predicted))
    groups, low, high = validation.groups.max() + 1, np.nan, np.nan
    if groups >= stats.MIN_CLUSTERS:  # whole groups are resampled, a few hundred draws at a time
        draws = np.array_split(stats.resampled(groups, seed), 10)
        found = [validation.score(validation.targets[:, 0], predicted[0], part[:, validation.groups]) for part in draws]
        low, high = np.nanquantile(np.concatenate(found), [0.025, 0.975])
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


def _other_model(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """What tells two manifests' models apart. A loaded model and a named one are hashed in different ways."""
    both_loaded_or_not = ("settings_sha256" in then) == ("settings_sha256" in now)
    hashed = ("weights_sha256", "settings_sha256", *_SAME_MODEL) if both_loaded_or_not else _SAME_MODEL[:3]
    comparable = [key for key in hashed if then.get(key) is not None and now.get(key) is not None]
    if changed := [key for key in comparable if then[key] != now[key]]:
        return f"{then['name']} and {now['name']} differ in their {changed[0].split('_')[0]}"
    if then.get("adapter_sha256") != now.get("adapter_sha256"):
        return "only one of them has an adapter"
    vouched = {"weights_sha256", "revision"}.intersection(comparable) or Path(then["name"]) == Path(now["name"])
    return None if vouched else f"{then['name']}, and this is {now['name']}"
