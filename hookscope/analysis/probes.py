"""A fitted probe: a linear readout of one layer, which can be saved and used on other states."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
import torch
from matplotlib.figure import Figure
from scipy.special import logsumexp, softmax
from sklearn.metrics import r2_score, roc_auc_score

from hookscope.analysis.directions import Direction, contrast, warn_of_first_tokens
from hookscope.analysis.labels import Label, as_targets, class_numbers, labelled_rows, watched_class
from hookscope.analysis.plots import literal, plot_curves
from hookscope.analysis.stretches import RunPassages
from hookscope.core.errors import HookscopeError, first_line
from hookscope.core.identity import Identity, difference, identity_of
from hookscope.core.keywords import public
from hookscope.core.positions import Tokens
from hookscope.store.activations import Activations, held_layer, holds_gradients
from hookscope.store.files import write_bytes
from hookscope.store.vectors import one_vector_a_row, read_vectors, require_run

_OPTIONAL_TENSORS = ("layer_means", "fitted_on")
_TENSORS = ("weight", "bias", "means", *_OPTIONAL_TENSORS)
_BLANK = "0" * 64
_OTHER_FORMATS = (".gguf", ".pt", ".pth", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".onnx", ".json", ".csv")

States = Activations | torch.Tensor | np.ndarray


class _About(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A probe file's metadata. Damage to a field's name makes it unknown, and so cannot hide the checksum."""

    sha256: str | None = None  # of the file, with zeros in this place; files from before 0.3.0 have none
    label: str
    site: str
    layer: int
    classes: list[Any] | None
    model: dict[str, Any]
    scores: dict[str, list[float | None]]
    tokens: str | None = None
    reads_gradients: bool = False
    stretch: int | None = None
    others: list[Any] = []
    chat: bool = False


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
    stretch: int | None = None  # tokens, where a row had several vectors and scores as its best stretch does
    others: list[Any] = field(default_factory=list)  # the labels that the first class stands for, if it has several
    chat: bool = False  # whether its texts were made users' messages
    layer_means: np.ndarray | None = None  # `means` for each line of `scores`; None in files that do not say
    fitted_on: np.ndarray | None = None  # a hash of each row of its fit, where those are known

    def __repr__(self) -> str:
        best = self.scores.set_index("layer").loc[self.layer]
        interval = f" ({best.low:.2f} to {best.high:.2f})" if np.isfinite(best.low) else ""
        watched = f" = {self.classes[1]!r} in stretches" if self.stretch and self.classes else ""
        return (
            f"<Probe for {self.label!r}{watched}: {self._measure} {best.score:.2f}{interval} at layer {self.layer}, "
            f"shuffled {best.shuffled:.2f}, {best.n:.0f} rows>"
        )

    def probabilities(self, x: States) -> np.ndarray:
        """[..., classes], in the order of `classes`: for a run of the same model, or for states, [..., hidden].

        A probe on stretches gives a run's rows those of their best stretches, and NaN to a row without one.
        """
        if self.classes is None:
            raise HookscopeError(f"The probe for {self.label!r} gives numbers, not classes. Use predict.")
        return softmax(self.logits(x), axis=-1)

    def predict(self, acts: States) -> np.ndarray:
        """A class or a number wherever `probabilities` has a line."""
        logits = self.logits(acts)
        if self.stretch and isinstance(acts, Activations) and np.isnan(logits).any():
            raise HookscopeError(f"Row {np.isnan(logits[:, 1]).argmax()} has no token to score. Leave it out.")
        return logits[..., 0] if self.classes is None else np.array(self.classes)[logits.argmax(-1)]

    def logits(self, x: States) -> np.ndarray:
        """What `probabilities` is the softmax of. For two classes the first is 0, and so the second is its log-odds."""
        if isinstance(x, Activations):
            require_model(self, identity_of(x.manifest), holds_gradients(x))
            require_tokens(self, x.manifest["tokens"])
            key = self.site, held_layer(x, self.layer, self.site)
            if self.stretch:
                scores = RunPassages(x).scores(key, self.weight[0], self.stretch, self.means[0] @ self.weight[0])
                return logits_of(self, scores[:, None])
        states = read_vectors(x, key) if isinstance(x, Activations) else self._states(x)
        return logits_of(self, np.einsum("...w,ow->...o", states, self.weight))  # BLAS's threads would fight torch's

    def evaluate(self, acts: Activations, label: Label | None = None) -> pd.Series:
        """How well it does on another run: `balanced_accuracy`, `auroc` and `n`; for numbers, `r2` and `n`.

        `label` is a column (default: the one that it was fitted on), or a value for each row.
        """
        name, kept, values = labelled_rows(acts, self.label if label is None else label)
        if not self.stretch:
            one_vector_a_row(acts, "This probe")
        logits = self.logits(acts.select(kept))
        if self.classes is None:
            return pd.Series({"r2": r2_score(as_targets(values, name, True)[0], logits[:, 0]), "n": len(kept)})
        scored = ~np.isnan(logits[:, 1])
        truth, logits = self.class_numbers(values)[scored], logits[scored]
        present = np.unique(truth)
        recalls = [np.mean(logits[truth == n].argmax(1) == n) for n in present]
        # Odds keep the rows in order where probabilities have all rounded to 0 or 1, as on unfamiliar text.
        aurocs = [roc_auc_score(truth == n, log_odds(logits, n)) for n in present] if len(present) > 1 else [np.nan]
        return pd.Series({"balanced_accuracy": np.mean(recalls), "auroc": np.mean(aurocs), "n": len(truth)})

    def class_numbers(self, labels: Sequence[Any]) -> np.ndarray:
        """Each label's place in `classes`, however it is spelt."""
        classes = self.classes or []
        numbers = class_numbers(labels, [*classes, *self.others])
        return np.where(numbers < len(classes), numbers, 0)

    def direction(self, toward: Any = None) -> torch.Tensor:
        """A vector for `steer` at `layer`: from the mean state of the other classes to that of `toward`.

        For two classes the default is the second of `classes`. For numbers it is the step that goes with 1 more.
        The probe's own weights would not do: they lean on dimensions that hardly vary, and so hardly steer.
        """
        return self._directions({self.layer: self.means}, toward)[self.layer]

    def directions(self, toward: Any = None) -> Direction:
        """The same for each layer that was tried, as a `Direction`."""
        means = {self.layer: self.means} if self.layer_means is None else dict(zip(self.scores.layer, self.layer_means))
        return Direction(self._directions(means, toward), self.site, self.model["depth"], self.model.get("type"))

    def _directions(self, means: dict[int, np.ndarray], toward: Any) -> dict[int, torch.Tensor]:
        if self.tokens == "mean" and not self.reads_gradients:
            warn_of_first_tokens(stacklevel=3)
        if self.classes is None:
            return {layer: torch.tensor(own[0], dtype=torch.float32) for layer, own in means.items()}
        chosen = watched_class(self.classes, toward, "Name the class to steer toward")
        return {layer: contrast(own, chosen) for layer, own in means.items()}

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
        path = Path(path).expanduser()
        if path.suffix.lower() in _OTHER_FORMATS:
            other = " For llama.cpp, save its directions()." * (path.suffix.lower() == ".gguf")
            raise HookscopeError(
                f"A probe is not saved as {path.suffix}. Name it {path.with_suffix('.safetensors')}.{other}"
            )
        known: dict[str, Any] = vars(self) | {"scores": self.scores.to_dict("list"), "sha256": _BLANK}
        about = _About(**{name: known[name] for name in _About.__struct_fields__})
        tensors = {name: np.ascontiguousarray(known[name]) for name in _TENSORS if known[name] is not None}
        metadata = {"hookscope_probe": msgspec.json.encode(about).decode()}
        data = safetensors.numpy.save(tensors, metadata)
        write_bytes(path, data.replace(_BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1))

    @property
    def _measure(self) -> str:
        return "R²" if self.classes is None else "balanced accuracy"

    def _states(self, x: States) -> np.ndarray:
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


@public
def load_probe(path: str | Path) -> Probe:
    """Open what `Probe.save` wrote."""
    path, remedy = Path(path).expanduser(), "Give a file that Probe.save or `hookscope probe` wrote."
    if not path.is_file():
        raise HookscopeError(f"{path} is not a probe: it is {'a folder' if path.exists() else 'not there'}. {remedy}")
    try:
        with safetensors.safe_open(path, "np") as file:
            if "hookscope_probe" not in (file.metadata() or {}):
                raise HookscopeError(f"{path} is not a probe: it holds other tensors, such as states. {remedy}")
            about = msgspec.structs.asdict(msgspec.convert(json.loads(file.metadata()["hookscope_probe"]), _About))
            held = file.keys()
            tensors = {
                name: file.get_tensor(name) for name in _TENSORS if name not in _OPTIONAL_TENSORS or name in held
            }
        scores = pd.DataFrame(about["scores"], dtype=float).astype({"layer": int, "n": int})
        stated, data = about.pop("sha256"), path.read_bytes()
    except OSError as error:
        raise HookscopeError(f"Cannot read {path}: {first_line(error)}.") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise HookscopeError(f"{path} is not a probe: it is of another format, or damaged. {remedy}") from error
    if stated is not None and hashlib.sha256(data.replace(stated.encode(), _BLANK.encode(), 1)).hexdigest() != stated:
        raise HookscopeError(f"{path} is damaged: it does not match its checksum. Copy it again, or fit it again.")
    return Probe(**about | tensors | {"scores": scores})


def logits_of(probe: Probe, products: np.ndarray) -> np.ndarray:
    """From states' products with its weights: [..., classes], or [..., 1] for numbers."""
    outputs, two = products + probe.bias, len(probe.classes or ()) == 2
    return np.concatenate([np.zeros_like(outputs), outputs], -1) if two else outputs


def log_odds(logits: np.ndarray, number: int) -> np.ndarray:
    """Of one class against the rest."""
    return logits[..., number] - logsumexp(np.delete(logits, number, -1), axis=-1)


def require_model(
    probe: Probe,
    model: Identity,
    gradients: bool = False,
    compare: Callable[[Identity, Identity], str | None] = difference,
) -> None:
    """Refuse another model's vectors, and gradients in the place of states or the reverse."""
    if change := compare(probe.model, model):
        raise HookscopeError(f"This probe was fitted on another model: {change}. Fit one on this model's states.")
    if gradients != probe.reads_gradients:
        fitted, given = ("states", "gradients") if gradients else ("gradients", "states")
        raise HookscopeError(f"This probe was fitted on {fitted}, and these are {given}. Fit one on {given}.")


def require_tokens(probe: Probe, tokens: str) -> None:
    """Refuse a mean in the place of single tokens, or the reverse."""
    if probe.tokens is not None and Tokens(probe.tokens).pooled != Tokens(tokens).pooled:
        raise HookscopeError(
            f"The probe for {probe.label!r} was fitted on tokens={probe.tokens!r} and would read tokens={tokens!r}. A "
            "mean varies far less than one token's state, so its probabilities would be wrong. Fit it on the same "
            "kind. To read them all the same, give predict or probabilities the tensor, acts.layer(probe.layer)."
        )
