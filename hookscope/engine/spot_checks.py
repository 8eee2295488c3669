"""The proof sees only small shapes, and an accelerator picks its kernels by shape. So there, a few rows of the real
work also run through the plain forward, and must come out the same.
"""

import random
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import Disproved
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.rows import vector_offsets
from hookscope.engine.job import HookedModel, Job
from hookscope.engine.mixers import kernels
from hookscope.engine.proof import plain_states
from hookscope.hooks.step import Buffers, Sink
from hookscope.model.calls import input_device
from hookscope.model.comparison import distance
from hookscope.model.compat import torch_api

_SHARE_OF_TIME = 0.05
_PROVEN_TOKENS = 32  # a job of this size has no shape that the proof lacks
_SHORT_TOKENS = 1024
_MOST_VECTORS = 1024  # of a row, since they are held twice


class SpotChecks:
    """Of one model. Its first job is checked, as a part of its proof. Later ones are as far as their time allows."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._credit = 0.0  # the seconds that checks may still take
        self._check_seconds: float | None = None  # of the latest check
        self._token_seconds = 0.0  # in the latest job

    def run(self, model: HookedModel, job: Job, run: Callable[[Job], None]) -> None:
        """Run the job, whose rows are in the order of their tree. Raises `Disproved`."""
        tokens = sum(len(row.ids) for row in job.rows)
        if (
            kernels.on_cpu(torch.empty(0, device=input_device(model.stack)))
            or tokens <= _PROVEN_TOKENS
            or job.readout.patterns
        ):
            return run(job)
        sample = job.only(model.team.agreed(self._chosen(job)))
        copies, start = _Copies(sample), time.perf_counter()
        run(replace(job, readout=replace(job.readout, sink=copies)) if sample.rows else job)
        seconds = time.perf_counter() - start
        self._credit += _SHARE_OF_TIME * seconds
        self._token_seconds = seconds / tokens
        if sample.rows and not any(one.is_random for one in job.interventions):
            self._check(model, sample, copies.buffers.drain())

    def _chosen(self, job: Job) -> list[int]:
        """The tree's last row is in the ragged end of a tile, where kernels go wrong. The other is drawn."""

        def affordable(n: int) -> bool:
            row = job.rows[n]
            if not job.readout.pooled and row.wanted[1] - row.wanted[0] > _MOST_VECTORS:
                return False
            if self._check_seconds is None and len(row.ids) <= _SHORT_TOKENS:
                return True
            return 0 < (self._check_seconds or 0) + 4 * self._token_seconds * len(row.ids) <= self._credit

        places = list(filter(affordable, range(len(job.rows))))
        return sorted({places[-1], self._random.choice(places)}) if places else []

    def _check(self, model: HookedModel, sample: Job, found: dict[Key, Tensor]) -> None:
        start, readout = time.perf_counter(), sample.readout
        try:
            apart = distance(
                model.stack,
                found,
                lambda: plain_states(model, sample.rows, readout.sites, sample.interventions, readout.pooled),
            )
        except RuntimeError as error:  # the plain forward needs more memory than the work
            if not torch_api.is_out_of_memory(error) or model.team.groups:
                raise
            apart = None
        self._check_seconds = time.perf_counter() - start
        self._credit -= self._check_seconds
        if apart and apart.is_wrong:
            raise Disproved(f"a row of the real work differed from the plain forward by {apart.error:.1e}")


class _Copies:
    """A sink that hands everything on, and keeps the vectors of the sample's rows."""

    def __init__(self, sample: Job) -> None:
        self._sink: Sink = sample.readout.sink
        self._firsts = sample.slots
        self._offsets = vector_offsets(sample.rows, sample.readout.pooled)
        self._own: weakref.WeakKeyDictionary[Pick, Pick] = weakref.WeakKeyDictionary()
        self.buffers = Buffers(int(self._offsets[-1]))

    def put(self, key: Key, pick: Pick, flat: Tensor) -> None:
        self._sink.put(key, pick, flat)
        if pick not in self._own:
            places = pick.slots[:, None] - self._firsts
            pairs, rows = np.nonzero((places >= 0) & (places < np.diff(self._offsets)))
            weights = None if pick.weights is None else pick.weights[pairs]
            self._own[pick] = Pick(pick.index[pairs], self._offsets[rows] + places[pairs, rows], weights)
        if len(self._own[pick]):
            self.buffers.put(key, self._own[pick], flat)

    def clear(self) -> None:
        self._sink.clear()
        self.buffers.clear()
