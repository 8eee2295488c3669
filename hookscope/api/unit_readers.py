"""The readers that users bring: a probe, a direction, some neurons, or a function of their own."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.directions import Direction, require_width, without_zeros
from hookscope.analysis.probes import Probe, require_model
from hookscope.api.opened import OpenModel
from hookscope.core.devices import Copies, uploaded
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.identity import architecture_difference
from hookscope.core.layers import Key, Layers
from hookscope.core.positions import Tokens
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION, NEURONS, find_unit, unit_name
from hookscope.engine.job import Readout
from hookscope.engine.proof import sample_rows
from hookscope.hooks.function_edits import treats_tokens_apart
from hookscope.hooks.readers import Reader, ReaderSink, ReadValues, Values
from hookscope.hooks.sites import Sites
from hookscope.model.calls import input_device

_NUMBERS_ON_CPU, _NUMBERS_ON_DEVICE = 7 << 20, 1 << 26  # that one call of a reader makes, or gets


class UnitReader(Reader):
    """A reader with one value for each of its units, at one site and some layers.

    Its constructor refuses what the model's outline shows to be wrong, and `prepare` what only the weights tell.
    """

    what = "Value"  # for a plot's axis
    default_top: int | None = None
    is_sparse = False  # whether a zero means that a unit is off, and so is left out
    probe: Probe | None = None
    classes: list[Any] | None = None  # of a probe

    def __init__(self, opened: OpenModel, site: str, layers: Layers) -> None:
        self._opened, self._site, self._layers = opened, site, layers
        self.keys = opened.sites([site], layers).keys
        if site == ATTENTION:
            raise HookscopeError("The site 'attention' needs a span, so no reader works on it. Use extract.")
        if len(names := list(dict.fromkeys(name for name, _ in self.keys))) > 1:
            raise HookscopeError(
                f"A reader works on one site, and {site!r} is several: {listing(names, 3)}. Give one as site=."
            )
        self.units: dict[Key, Sequence[Any]] = {}  # their names; a function's are known from `prepare` on
        self._devices: dict[Key, torch.device] = {}  # where a function has been given each site's states

    @abstractmethod
    def values(self, key: Key, states: Tensor) -> Tensor:
        """Give [tokens, units]."""

    @property
    def sites(self) -> Sites:
        return self._opened.sites([self._site], self._layers)

    @property
    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The layer and the name of each unit, for one layer after another."""
        layers = np.repeat([layer for _, layer in self.keys], [len(self.units[key]) for key in self.keys])
        return layers, np.concatenate([np.asarray(self.units[key]) for key in self.keys])

    def prepare(self) -> None:
        """Check the reader against the model, whose engine is running."""

    def written(self, key: Key, unit: int) -> tuple[str, Tensor] | None:
        """Give the site and the vector that a unit stands for, if it has one."""
        return None

    def finished(self, values: Tensor) -> Tensor:
        """Give the values their last step, which comes after any averaging."""
        return values

    def read(self, key: Key, states: Tensor, given: np.ndarray | None = None) -> Values:
        with torch.autocast(states.device.type, enabled=False):
            return [self.values(key, states)]

    def tokens_at_once(self, states: Tensor) -> int:
        numbers = max(states.shape[1], *map(len, self.units.values()), 1)
        return max(32, (_NUMBERS_ON_CPU if states.is_cpu else _NUMBERS_ON_DEVICE) // numbers)

    def run(self, windows: list[list[Row]], sinks: list[ReaderSink], pooled: bool, advance: Advance) -> None:
        """Compute these windows of rows, and let each one's sink take the values."""
        self._opened.run(list(zip(windows, sinks)), self.sites, advance, pooled)

    def of_step(self, states: Mapping[Key, Tensor]) -> np.ndarray:
        """Read the states of one step of `generate`, and give [rows, units]. A probe gives its logits."""
        first = input_device(self._opened.stack)
        copies = {key: uploaded(states[key].clone(), self._devices.get(key, first)) for key in self.keys}
        return torch.cat([self.read(key, copy)[0].cpu() for key, copy in copies.items()], 1).numpy()

    def _widths(self) -> dict[Key, int]:
        return self._opened.engine.proof(self.sites).widths


class ProbeReader(UnitReader):
    """Gives a probe's quantity, or log-odds: of the second of two classes, or of each of more against the rest."""

    probe: Probe

    def __init__(self, opened: OpenModel, probe: Probe) -> None:
        require_model(probe, opened.architecture, compare=architecture_difference)
        super().__init__(opened, probe.site, [probe.layer])
        self.probe, classes = probe, probe.classes
        self.classes = classes
        self.what = "Quantity" if classes is None else "Log-odds"
        self.units = {self.keys[0]: [probe.label] if classes is None else classes[-len(probe.weight) :]}
        self._weight, self._bias = (Copies(torch.tensor(one, device="cpu")) for one in (probe.weight, probe.bias))
        # Its logits are linear, so their mean is what the mean state gives, on which such a probe was fitted.
        self._averages_logits = Tokens(probe.tokens or "last").pooled

    def prepare(self) -> None:
        require_model(self.probe, self._opened.identity)

    def values(self, key: Key, states: Tensor) -> Tensor:
        logits = self._logits(states)
        return logits if self._averages_logits else _against_the_rest(logits)

    def finished(self, values: Tensor) -> Tensor:
        return _against_the_rest(values) if self._averages_logits else values

    def written(self, key: Key, unit: int) -> tuple[str, Tensor]:
        return key[0], self.probe.direction(self.classes and self.units[key][unit])

    def of_step(self, states: Mapping[Key, Tensor]) -> np.ndarray:
        logits = self._logits(states[self.keys[0]]).numpy()
        return np.hstack([np.zeros_like(logits), logits]) if len(self.classes or ()) == 2 else logits

    def _logits(self, states: Tensor) -> Tensor:
        """Give the linear outputs. The weights have the states' spread folded in, so large terms cancel in the sum."""
        states = states.to(torch.float32 if states.is_mps else torch.float64)
        return torch.addmm(self._bias.like(states), states, self._weight.like(states).T)


def _against_the_rest(logits: Tensor) -> Tensor:
    if (count := logits.shape[1]) == 1:
        return logits
    rests = [torch.cat([logits[:, :n], logits[:, n + 1 :]], 1).logsumexp(1) for n in range(count)]
    return logits - torch.stack(rests, 1)


class DirectionReader(UnitReader):
    """Gives the state's component along each layer's unit vector."""

    what = "Component"

    def __init__(self, opened: OpenModel, direction: Direction) -> None:
        self.direction = without_zeros(direction)
        super().__init__(opened, direction.site, list(self.direction))
        if lacking := sorted(self.direction.keys() - {layer for _, layer in self.keys}):
            raise HookscopeError(f"The site {direction.site!r} has no layer {listing(lacking)}. Leave that vector out.")
        self.units = dict.fromkeys(self.keys, range(1))
        vectors = {layer: vector.detach().cpu().double() for layer, vector in self.direction.items()}
        self._unit_vectors = {layer: Copies(vector[:, None] / vector.norm()) for layer, vector in vectors.items()}

    def prepare(self) -> None:
        require_width(self.direction, {layer: width for (_, layer), width in self._widths().items()})

    def values(self, key: Key, states: Tensor) -> Tensor:
        return states.float() @ self._unit_vectors[key[1]].on(states.device, torch.float32)

    def written(self, key: Key, unit: int) -> tuple[str, Tensor]:
        return key[0], self.direction[key[1]]


class NeuronReader(UnitReader):
    """Gives the neurons with these names, "block.index"."""

    what = "Activation"

    def __init__(self, opened: OpenModel, names: Iterable[Any]) -> None:
        self._indices: dict[int, list[int]] = {}
        for layer, index in dict.fromkeys(find_unit(name, opened.outline.depth) for name in names):
            self._indices.setdefault(layer, []).append(index)
        if not self._indices:
            raise HookscopeError("The list of neurons is empty. Name at least one, such as '3.42'.")
        super().__init__(opened, NEURONS, list(self._indices))
        self.units = {key: [unit_name(key[1], index) for index in self._indices[key[1]]] for key in self.keys}
        self._on_devices = {layer: Copies(torch.tensor(own, device="cpu")) for layer, own in self._indices.items()}

    def prepare(self) -> None:
        for (_, layer), width in self._widths().items():
            if (last := max(self._indices[layer])) >= width:
                raise HookscopeError(
                    f"There is no neuron {unit_name(layer, last)!r}: those of that block count from 0 to {width - 1}."
                )

    def values(self, key: Key, states: Tensor) -> Tensor:
        return states.index_select(1, self._on_devices[key[1]].on(states.device)).float()

    def written(self, key: Key, unit: int) -> tuple[str, Tensor]:
        return NEURONS, (torch.arange(self._widths()[key], device="cpu") == self._indices[key[1]][unit]).float()


class FunctionReader(UnitReader):
    """Gives what the user's function makes of the states. `prepare` tries it on a few tokens."""

    def __init__(self, opened: OpenModel, function: Callable[[Tensor], Any], site: str, layers: Layers) -> None:
        super().__init__(opened, site, layers)
        self._function, self._head_size = function, self.sites.head_size

    def prepare(self) -> None:
        engine, self.units = self._opened.engine, {}
        (row, _) = sample_rows(engine.model)
        row.wanted = 0, len(row.ids)
        engine.run([row], Readout(self.sites, ReadValues(len(row.ids), self)), (), no_progress)

    def values(self, key: Key, states: Tensor) -> Tensor:
        if key not in self.units:
            result = self._applied(states.clone())
            if not treats_tokens_apart(lambda tried: self._applied(tried.clone()), states, result, states.dtype):
                raise HookscopeError(
                    "The function's result for a token depends on the other tokens that it gets, on their order, or "
                    "on chance. One call may hold tokens of many rows, or a part of one. Treat each token by itself."
                )
            self.units[key], self._devices[key] = range(result.shape[1]), states.device
        return self._applied(states, len(self.units[key]))

    def _applied(self, states: Tensor, count: int | None = None) -> Tensor:
        states = states.unflatten(1, (-1, self._head_size)) if self._head_size else states
        given, result = list(states.shape), self._function(states)
        shape = list(result.shape) if isinstance(result, Tensor | np.ndarray) else []
        units = [*shape, 1][1] if len(shape) in (1, 2) and shape[0] == given[0] else 0
        if not units or units != (count or units):
            found = f"the shape {shape}" if isinstance(result, Tensor | np.ndarray) else f"{result!r:.40}"
            raise HookscopeError(
                f"The function got states of the shape {given}, and gave {found}. Return [tokens] or [tokens, n], "
                "with the same n each time."
            )
        return torch.as_tensor(result, dtype=torch.float32, device=states.device).reshape(given[0], units).detach()
