"""The readers, callback and captures that `generate` runs at each token."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import softmax

from hookscope.analysis.stretches import stretch_means
from hookscope.api.capture import Recorder
from hookscope.api.opened import OpenModel
from hookscope.core import edit_scope
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.rows import Row
from hookscope.engine.watched import States, Watched
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.sites import Sites

if TYPE_CHECKING:
    from hookscope.api.unit_readers import UnitReader

OnToken = Callable[[int, int, dict[str, np.ndarray]], Any]


class Watchers:
    """Checked before the weights load. Then it sees each step's states, and `made` gets each token that they gave."""

    def __init__(self, opened: OpenModel, probes: Mapping[str, Any] | None, on_token: OnToken | None) -> None:
        if on_token is not None and not callable(on_token):
            raise HookscopeError(f"on_token= is a function of (row, token_id, readings), not {on_token!r:.60}.")
        self.readers = {} if probes is None else _readers(opened, probes)
        self._source, self._on_token = opened, on_token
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
        targets: dict[Key, str | None] = {}
        for reader in self.readers.values():
            reader.prepare()
            targets |= reader.sites.targets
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
            name: np.reshape(self._readings[row.number, name], (-1, len(reader.classes or reader.columns[0])))
            for name, reader in self.readers.items()
        }

    def _saw(self, rows: list[Row], inputs: np.ndarray, states: States) -> None:
        numbers = [row.number for row in rows]
        for recorder in self._recorders:
            recorder.stepped(np.array(numbers), inputs, states)
        values = {name: reader.of_step(states) for name, reader in self.readers.items()}
        self._latest = {
            row: {name: self._reading(row, name, found[n]) for name, found in values.items()}
            for n, row in enumerate(numbers)
        }

    def _reading(self, row: int, name: str, values: np.ndarray) -> np.ndarray:
        """A probe for classes gives their probabilities. One on stretches reads the row's latest states together."""
        reader = self.readers[name]
        if reader.probe is None or reader.classes is None:
            return values
        if stretch := reader.probe.stretch:
            latest = self._stretches.setdefault((row, name), deque(maxlen=stretch))
            latest.append(values)
            values = stretch_means(sum(latest), len(latest), stretch, reader.probe.logits(reader.probe.means[0]))
        return softmax(values)


def _readers(opened: OpenModel, probes: Any) -> dict[str, "UnitReader"]:
    from hookscope.analysis.probes import require_tokens  # scikit-learn takes a second to import
    from hookscope.api.readers import reader_of

    if not isinstance(probes, Mapping) or hasattr(probes, "site"):
        raise HookscopeError(
            f"probes= is a dict of names and probes, such as {{'mood': load_probe(path)}}, not {probes!r:.60}."
        )
    readers = {name: reader_of(opened, thing) for name, thing in probes.items()}
    for reader in readers.values():
        if reader.probe:
            require_tokens(reader.probe, "last")
    return readers
