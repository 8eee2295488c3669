"""The probes, callback and captures that `generate` runs at each token."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from hookscope.analysis.stretches import stretch_means
from hookscope.api.capture import Recorder
from hookscope.core import edit_scope
from hookscope.core.errors import HookscopeError
from hookscope.core.identity import architecture_difference
from hookscope.core.layers import Key
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION
from hookscope.engine.watched import States, Watched
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.sites import Sites
from hookscope.model.loading import ModelSource

if TYPE_CHECKING:
    from hookscope.analysis.probes import Probe

OnToken = Callable[[int, int, dict[str, np.ndarray]], Any]


class Watchers:
    """Checked before the weights load. Then it sees each step's states, and `made` gets each token that they gave."""

    def __init__(self, source: ModelSource, probes: Mapping[str, "Probe"] | None, on_token: OnToken | None) -> None:
        if on_token is not None and not callable(on_token):
            raise HookscopeError(f"on_token= is a function of (row, token_id, readings), not {on_token!r:.60}.")
        self.probes = {} if probes is None else _checked(probes, source)
        self._source, self._on_token = source, on_token
        self._targets = {key: name for probe in self.probes.values() for key, name in _target(probe, source).items()}
        self._has_called_back = False
        self._recorders: list[Recorder] = []
        self._latest: dict[int, dict[str, np.ndarray]] = {}  # by row
        self._readings: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        self._stretches: dict[tuple[int, str], deque[np.ndarray]] = {}  # logits

    @contextmanager
    def watching(self, rows: list[Row]) -> Iterator[Watched]:
        if self._has_called_back:
            raise HookscopeError(
                "The block-wise plan proved wrong on this device after on_token had got tokens from it. Discard those, "
                "and call generate again: it now takes the padded plan."
            )
        if self.probes:
            from hookscope.analysis.probes import require_fit

            identity = self._source.identity
            for probe in self.probes.values():
                require_fit(probe, identity, "last")
        targets = dict(self._targets)
        self._recorders.clear()
        self._readings.clear()
        self._stretches.clear()
        with ExitStack() as recording:
            for recorder in edit_scope.own(self._source.stack.key, is_edit=False):
                if sites := recording.enter_context(recorder.generating(rows)):
                    # A capture follows one generation at a time, so no other thread may get in between the steps.
                    recording.enter_context(ModelLock.of(self._source.stack).held())
                    self._recorders.append(recorder)
                    targets |= sites.targets
            yield Watched(Sites.of(self._source.stack, targets) if targets else None, self._saw, bool(self._on_token))

    def made(self, row: Row, token: int) -> bool:
        """Whether the row is to end. Only a truth value says so, and not the count that a file's `write` gives."""
        readings = self._latest.get(row.number, {})
        for name, values in readings.items():
            self._readings[row.number, name].append(values.copy())
        self._has_called_back = self._on_token is not None
        said: Any = self._on_token(row.number, token, readings) if self._on_token else None
        return (said.item() if getattr(said, "shape", None) in ((), (1,)) else said) is True

    def readings_of(self, row: Row) -> dict[str, np.ndarray]:
        return {
            name: np.reshape(self._readings[row.number, name], (-1, len(probe.classes or [None])))
            for name, probe in self.probes.items()
        }

    def _saw(self, rows: list[Row], inputs: np.ndarray, states: States) -> None:
        numbers = [row.number for row in rows]
        for recorder in self._recorders:
            recorder.stepped(np.array(numbers), inputs, states)
        logits = {name: probe.logits(states[probe.site, probe.layer]) for name, probe in self.probes.items()}
        self._latest = {
            row: {name: self._reading(row, name, values[n]) for name, values in logits.items()}
            for n, row in enumerate(numbers)
        }

    def _reading(self, row: int, name: str, logits: np.ndarray) -> np.ndarray:
        """A probe on stretches reads the row's latest states together."""
        probe = self.probes[name]
        stretch = self._stretches.setdefault((row, name), deque(maxlen=probe.stretch or 1))
        stretch.append(logits)
        if probe.stretch:
            logits = stretch_means(sum(stretch), len(stretch), probe.stretch, probe.logits(probe.means[0]))
        return logits if probe.classes is None else softmax(logits)


def _checked(probes: Any, source: ModelSource) -> dict[str, "Probe"]:
    from hookscope.analysis.probes import Probe, require_fit  # scikit-learn takes a second to import

    if not isinstance(probes, Mapping) or not all(isinstance(probe, Probe) for probe in probes.values()):
        raise HookscopeError(
            f"probes= is a dict of names and probes, such as {{'mood': load_probe(path)}}, not {probes!r:.60}."
        )
    for probe in probes.values():
        require_fit(probe, source.architecture, "last", compare=architecture_difference)
    return dict(probes)


def _target(probe: "Probe", source: ModelSource) -> dict[Key, str | None]:
    if probe.site == ATTENTION:
        raise HookscopeError("A probe on the site 'attention' needs a span, so it cannot watch generate. Use resid.")
    return Sites(source.outline, probe.site, [probe.layer]).targets
