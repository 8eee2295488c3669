"""Get the next token's logits for a batch of growing rows. These two ways are surer and slower than `TreeDecoder`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import Unsupported
from hookscope.core.positions import Placement
from hookscope.core.rows import Row
from hookscope.engine.engine import Engine
from hookscope.engine.watched import Watched
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.step import Step
from hookscope.model.calls import Argument, logits_in, run_model
from hookscope.model.compat import transformers_api
from hookscope.model.head import no_head


class Decoder(Protocol):
    def start(self) -> Tensor:
        """The logits after each prompt, [rows, vocabulary]."""

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        """The same after one more token for each of the `kept` rows, which become the batch.

        A row keeps its place, or comes from beyond the new batch's end.
        """


class CacheDecoder:
    """The model's own forward with its own cache, padded on the left."""

    def __init__(
        self, engine: Engine, rows: list[Row], interventions: Sequence[Intervention], watched: Watched
    ) -> None:
        self._engine, self._rows, self._interventions, self._watched = engine, rows, interventions, watched
        width = max(len(row.ids) for row in rows)
        self._ids = np.stack([np.pad(row.ids, (width - len(row.ids), 0), "edge") for row in rows])
        self._real = np.stack([np.arange(width) >= width - len(row.ids) for row in rows])
        self._cache: dict[str, Any] = {}
        self._shift = 0  # of the positions after a row's images

    def start(self) -> Tensor:
        self._engine.reset_rope()
        self._cache = {}
        return self._run(cached=0)

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        if not self._cache:
            raise Unsupported("it returns no cache")
        if len(kept) < len(self._rows):
            for cache in self._cache.values():
                cache.reorder_cache(torch.tensor(kept, device="cpu"))
        self._rows, cached = [self._rows[n] for n in kept], self._ids.shape[1]
        self._ids = np.column_stack([self._ids[kept], tokens])
        self._real = np.column_stack([self._real[kept], np.ones(len(kept), bool)])
        spec = self._engine.model.spec
        return self.start() if spec.rope_switches and cached == spec.rope_threshold else self._run(cached)

    def _run(self, cached: int) -> Tensor:
        model, real = self._engine.model, self._real[:, cached:]
        placements = [
            Placement(row, n * real.shape[1] + np.flatnonzero(real[n]), int(self._real[n, :cached].sum()))
            for n, row in enumerate(self._rows)
        ]
        positions = None if self._real.all() else (self._real.cumsum(1) - 1).clip(0)[:, cached:]
        images = None if cached else self._rows[0].images  # such a row is alone
        if cached and self._rows[0].images:
            positions = np.array([[cached + self._shift]])
        can_trim = Argument(model.stack.model.forward, ["logits_to_keep"]).exists and not self._watched.outside_blocks
        more = {"logits_to_keep": 1} if can_trim and not self._engine.edits_after_blocks else {}
        step = Step.over_batch(self._real, cached, placements, self._interventions)
        with model.taps.during(step), self._watched.reading(step, np.arange(1, len(real) + 1) * real.shape[1] - 1):
            ids = self._ids[:, cached:]
            with transformers_api.position_shift(model.stack.ancestors) as shift:
                output = run_model(
                    model.stack, ids, self._real, positions, images, use_cache=True, **self._cache, **more
                )
                self._shift = self._shift if cached else shift()
        returned = output if isinstance(output, dict) else {}
        self._cache = dict([(name, returned[name]) for name in transformers_api.CACHE_NAMES if name in returned][:1])
        return logits_of(self._engine, output)[:, -1]


class RerunDecoder:
    """Runs the whole of each row again for every token."""

    def __init__(
        self, engine: Engine, rows: list[Row], interventions: Sequence[Intervention], watched: Watched
    ) -> None:
        self._engine, self._rows, self._interventions, self._watched = engine, rows, interventions, watched

    def start(self) -> Tensor:
        engine, watched = self._engine, self._watched
        watched.states = engine.states(self._rows, engine.with_last_layer(watched.sites), self._interventions)
        return engine.head.logits(watched.states[engine.last_layer.keys[0]])

    def advance(self, kept: list[int], tokens: np.ndarray) -> Tensor:
        rows = [self._rows[n] for n in kept]
        self._rows = [
            replace(row, ids=np.append(row.ids, token), wanted=(len(row.ids), len(row.ids) + 1))
            for row, token in zip(rows, tokens)
        ]
        return self.start()


def logits_of(engine: Engine, output: Any) -> Tensor:
    logits = logits_in(output)
    if logits is None:
        raise no_head(engine.model.stack)
    return logits
