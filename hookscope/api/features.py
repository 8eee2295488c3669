"""An autoencoder as a reader, with the check that it sits at the right place."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.autoencoders.autoencoder import Autoencoder
from hookscope.api.opened import OpenModel
from hookscope.api.unit_readers import UnitReader
from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.progress import Advance
from hookscope.core.rows import Row, vector_offsets
from hookscope.engine.linear import fastest_linear
from hookscope.hooks.readers import ReaderSink, Values
from hookscope.hooks.sites import Sites

_ENOUGH_TOKENS = 256  # from which a fit that explains less than nothing is refused


@dataclass
class Fit:
    """Sums over tokens, from which an autoencoder's two figures follow."""

    tokens: int = 0
    sums: Tensor | None = None  # of active features, squared errors and squared targets, and then of the targets

    def add(self, tokens: int, sums: Tensor) -> None:
        self.tokens, self.sums = self.tokens + tokens, sums if self.sums is None else self.sums + sums

    @property
    def l0(self) -> float:
        return np.nan if self.sums is None else float(self.sums[0]) / self.tokens

    @property
    def explained_variance(self) -> float:
        if self.sums is None or self.tokens < 2:
            return np.nan
        _, errors, squares, *targets = self.sums.tolist()
        variance = squares - np.square(targets).sum() / self.tokens
        return float(1 - errors / variance) if variance > 1e-9 * squares else np.nan


class FeatureReader(UnitReader):
    """Gives an autoencoder's features. It also sums its `fit` over all tokens that run, up to about `to_measure`."""

    what, default_top, is_sparse = "Activation", 10, True

    def __init__(self, opened: OpenModel, autoencoder: Autoencoder) -> None:
        super().__init__(opened, autoencoder.site, [autoencoder.layer])
        autoencoder.require_centring_in(opened.outline.blocks[0])
        self.autoencoder, self.fit, self.to_measure = autoencoder, Fit(), math.inf
        self.units = {self.keys[0]: range(autoencoder.features)}
        self.target, *others = opened.sites([autoencoder.output_site or autoencoder.site], [autoencoder.layer]).keys
        if others:
            raise HookscopeError(f"The site {autoencoder.output_site!r} is several modules in this model.")

    @property
    def sites(self) -> Sites:
        autoencoder = self.autoencoder
        return self._opened.sites([autoencoder.site, autoencoder.output_site or autoencoder.site], [autoencoder.layer])

    def prepare(self) -> None:
        self.fit, widths = Fit(), self._widths()
        for key, width in zip((self.keys[0], self.target), self.autoencoder.widths):
            if widths[key] != width:
                raise HookscopeError(
                    f"This autoencoder has the width {width}, and the model's site {key[0]!r} has {widths[key]}. Give "
                    "the model that it was trained on."
                )

    def values(self, key: Key, states: Tensor) -> Tensor:
        with fastest_linear(states.device):
            return self.autoencoder.encode(states)

    def written(self, key: Key, unit: int) -> tuple[str, Tensor]:
        return self.target[0], self.autoencoder.direction(unit)[key[1]]

    def run(self, windows: list[list[Row]], sinks: list[ReaderSink], pooled: bool, advance: Advance) -> None:
        if self.fit.tokens >= self.to_measure:
            work = list(zip(windows, sinks))
            return self._opened.run(work, super().sites, advance, pooled)
        special = self._opened.known_special_ids
        measured = [_Measuring(self, rows, sink, pooled, special) for rows, sink in zip(windows, sinks)]
        self._opened.run([(sink.rows, sink) for sink in measured], self.sites, advance)
        for fit in (sink.fit for sink in measured):
            if fit.sums is not None:
                self.fit.add(fit.tokens, fit.sums.cpu().double())

    def require_fit(self) -> None:
        autoencoder, explained = self.autoencoder, self.fit.explained_variance
        if self.fit.tokens >= _ENOUGH_TOKENS and explained < 0:
            raise HookscopeError(
                f"At layer {autoencoder.layer} of {autoencoder.site!r}, this autoencoder explains less than nothing: "
                f"{explained:.2f} of the variance of {self.fit.tokens:,} tokens. So it belongs to another model or "
                "site, needs centre= or scale= in load_autoencoder, or was trained on texts unlike these. To read it "
                "all the same, give its method `encode` as the reader, with layer=, site= and top=."
            )


class _Measuring(ReaderSink):
    """Gets every token of its `rows`. It measures the fit on them, and hands the wanted ones' features to `inner`."""

    def __init__(
        self, reader: FeatureReader, rows: list[Row], inner: ReaderSink, pooled: bool, special: list[int]
    ) -> None:
        super().__init__(reader)
        self._features, self._inner, self.fit = reader, inner, Fit()
        self.rows = [replace(row, wanted=(0, len(row.ids)), scattered=None, turns=None) for row in rows]
        firsts = vector_offsets(self.rows)
        self._ordinary = np.concatenate([row.ordinary_tokens(special) for row in rows])
        sizes = np.concatenate([row.mean_sizes if pooled else np.ones(row.vectors(False), int) for row in rows])
        wanted = np.concatenate([first + row.wanted_positions for first, row in zip(firsts, rows)])
        self._slots = np.full(firsts[-1], -1)  # of `inner`, for each of its own
        self._slots[wanted] = np.repeat(np.arange(len(sizes)), sizes)
        self._weights = (1 / sizes).astype(np.float32) if pooled else None
        self._inputs: Tensor | None = None  # of a transcoder, until its module's output comes

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        reader = self._features
        if key != reader.target:
            self._inputs = flat.clone()
            return
        inputs, self._inputs = flat if self._inputs is None else self._inputs.to(flat.device), None
        if self._has_enough:
            if len(wanted := self._of_inner(pick)):
                self._inner.put(reader.keys[0], wanted, inputs)
            return
        for in_slice, tokens, _ in self.slices(pick, flat):
            states = inputs.index_select(0, tokens)
            values = reader.read(reader.keys[0], states)
            self._measure(in_slice, states, values[0], flat.index_select(0, tokens).float())
            self.take(reader.keys[0], in_slice, values)
            del values  # before the next slice's take as much again

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        if len(wanted := self._of_inner(pick)):
            self._inner.take(key, wanted, values)

    def clear(self) -> None:
        self.fit, self._inputs = Fit(), None
        self._inner.clear()

    @property
    def _has_enough(self) -> bool:
        return self._features.fit.tokens + self.fit.tokens >= self._features.to_measure

    def _of_inner(self, pick: Pick) -> Pick:
        kept = (slots := self._slots[pick.slots]) >= 0
        return Pick(pick.index[kept], slots[kept], None if self._weights is None else self._weights[slots[kept]])

    def _measure(self, pick: Pick, states: Tensor, features: Tensor, targets: Tensor) -> None:
        """A token counts once for each row that has it."""
        autoencoder, counts = self._features.autoencoder, np.bincount(pick.index[self._ordinary[pick.slots]])
        if not counts.any() or self._has_enough:
            return
        errors = (autoencoder.decode(features, states) - targets).square().sum(1)
        if autoencoder.centre and not autoencoder.output_site:  # a state's mean comes back for nothing
            targets = targets - targets.mean(1, keepdim=True)
        dtype, counted = torch.float32 if targets.is_mps else torch.float64, np.flatnonzero(counts)
        active = torch.linalg.vector_norm(features, 0, dim=1)
        targets = targets.to(dtype)
        lines = torch.column_stack([active.to(dtype), errors.to(dtype), targets.square().sum(1), targets])
        weights = uploaded(torch.from_numpy(counts[counted]).to(dtype), lines.device)
        self.fit.add(int(counts.sum()), (weights[:, None] * lines[uploaded(counted, lines.device)]).sum(0))
