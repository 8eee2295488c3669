"""The padded plan: batches sorted by length and padded on the right, through the model's own forward."""

from collections.abc import Iterator

import numpy as np

from hookscope.engine.job import Job, run_model, stop
from hookscope.hooks.recorder import Recorder, Take
from hookscope.hooks.stream import Stream


def run_padded(stream: Stream, recorder: Recorder, job: Job, budget: int) -> None:
    """A batch has at most `budget` tokens with its padding, or a single row."""
    for chosen in _batches([len(row.ids) for row in job.rows], budget):
        batch = job.only(chosen)
        lengths = np.array([len(row.ids) for row in batch.rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.stack([np.pad(row.ids, (0, mask.shape[1] - len(row.ids)), "edge") for row in batch.rows])
        paths = [n * mask.shape[1] + np.arange(length) for n, length in enumerate(lengths)]
        stream.touches = batch.touches(paths)
        take = recorder.take = Take((len(mask), mask.shape[1]), batch.pick(paths), job.sink, when_full=stop)
        try:
            run_model(recorder.stack, ids, mask)
            recorder.require_filled(take.filled)
        finally:
            recorder.take, stream.touches = None, []
        job.advance(int(lengths.sum()))


def _batches(lengths: list[int], budget: int) -> Iterator[list[int]]:
    """Longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
    while order:
        count = max(1, budget // lengths[order[0]])
        yield order[:count]
        order = order[count:]
