"""Read a window of rows with a probe. Each state becomes its log-odds as it leaves the block, and is not kept."""

import json
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
import xxhash

from hookscope.analysis.probes import Probe
from hookscope.analysis.stretches import best_stretch
from hookscope.api.opened import OpenModel
from hookscope.api.unit_readers import ProbeReader
from hookscope.api.windows import tokens_in
from hookscope.apps.monitor.rows import ScanEncoder, ScannedRow
from hookscope.apps.monitor.stored import Readings
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.core.progress import Advance
from hookscope.core.records import PASSAGES, PREFIX
from hookscope.core.rows import Row
from hookscope.hooks.sites import Sites


class RowScorer:
    """`watched` is a place in the probe's classes."""

    def __init__(self, opened: OpenModel, probe: Probe, watched: int, encoder: ScanEncoder) -> None:
        self._opened, self._probe, self._watched, self._encoder = opened, probe, watched, encoder
        self._reader = ProbeReader(opened, probe)

    def piece(
        self, given: list[Row], readings: list[np.ndarray], hashes: tuple[str, str], keeps_rows: bool
    ) -> Readings:
        rows = cast(list[ScannedRow], given)
        length, ordinary = self._probe.stretch or 1, self._probe.logits(self._probe.means[0])[1]
        scores, lengths, kept, stretches = [], [], [], []
        for row, own in zip(rows, readings):
            if not np.isfinite(own).all():
                raise HookscopeError(
                    f"{row.place}: a state is not finite (NaN or infinity). Check the model's weights and any edit, "
                    "and use bfloat16 or float32 in place of float16."
                )
            passages = self._encoder.scored_passages(row)
            score, stretch = best_stretch(own, passages, length, ordinary)
            scores.append(score)
            # Any other probe's reading stands for the whole row.
            tokens = row.ids[row.wanted_tokens][slice(*stretch)] if self._probe.stretch else row.ids
            stretches.append(xxhash.xxh3_64_intdigest(tokens.tobytes()))
            lengths.append(max(np.diff(passages).sum(), length))  # even the shortest has one stretch's chance
            if keeps_rows:
                columns = {name: value for name, value in row.record.items() if name not in (PASSAGES, f"{PREFIX}chat")}
                kept.append(self._encoder.read_row(row, columns, self._tokens_of(row, stretch)))
        offsets, as_json = (
            np.cumsum([0, *map(len, readings)]),
            np.frombuffer(json.dumps(kept, default=str).encode(), np.uint8),
        )
        return Readings(
            *hashes,
            np.array(scores),
            np.array(lengths, np.int64),
            offsets,
            np.concatenate(readings),
            as_json,
            np.array(stretches, np.uint64),
        )

    def readings(self, sites: Sites, parts: list[list[Row]], advance: Advance) -> Iterator[np.ndarray]:
        """Give the log-odds at the wanted tokens of one row after another."""
        probe = self._probe
        sections = [[section for row in rows for section in self._encoder.sections(row)] for rows in parts]
        share = tokens_in(parts) / max(1, tokens_in(sections))
        values = self._opened.values(sections, sites, self._reader, lambda done: advance(share * done))
        if not any(sections):
            advance(tokens_in(parts))
        for rows, by_key in zip(parts, values):
            (found,) = by_key.get(sites.keys[0], [np.empty((0, len(probe.weight)))])
            for row, own in zip(rows, np.split(found, np.cumsum([row.vectors(pooled=False) for row in rows])[:-1])):
                if self._encoder.tokens.pooled and len(own):
                    own = np.stack([tokens.mean(0) for tokens in np.split(own, np.cumsum(row.mean_sizes)[:-1])])
                log_odds = self._reader.finished(torch.from_numpy(own)).float().numpy()
                of_two = log_odds.shape[1] == 1  # and so of the second class
                yield (np.hstack([-log_odds, log_odds]) if of_two else log_odds)[:, self._watched]

    def _tokens_of(self, row: Row, stretch: Range) -> Range | None:
        """From places among the row's readings to places among its tokens."""
        if stretch[0] == stretch[1]:
            return None
        places = np.cumsum([0, *row.mean_sizes])[list(stretch)] if self._encoder.tokens.pooled else stretch
        own = row.wanted_positions[slice(*places)]
        return int(own[0]), int(own[-1]) + 1
