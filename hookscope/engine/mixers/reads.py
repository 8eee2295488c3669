"""The site `attention`: each head's share for a span, or some heads' whole patterns."""

import itertools

import numpy as np
import torch
from torch import Tensor

from hookscope.core.positions import Indices, Pick
from hookscope.core.sites import ATTENTION
from hookscope.engine.job import HookedModel, Job
from hookscope.hooks.attention_call import AttentionCall
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.sight import SightOf, patterns


class AttentionReads:
    """Of a job's wanted tokens, which `pick` pairs with their slots."""

    def __init__(self, model: HookedModel, job: Job, pick: Pick) -> None:
        self._model, self._readout, self._pick = model, job.readout, pick
        rows = np.searchsorted(np.sort(job.slots), pick.slots, "right") - 1
        self._spans = Indices(np.array([job.rows[n].span or (0, 0) for n in np.argsort(job.slots)])[rows])

    def read(
        self, layer: int, call: AttentionCall, edits: LayerEdits, query: Tensor, keys: Tensor, low: int, sight: SightOf
    ) -> None:
        """`query`, [heads, tokens, width], is of the tree's tokens from `low` on."""
        pairs = slice(*np.searchsorted(self._pick.index, [low, low + query.shape[1]]))
        places, slots, wanted = self._pick.index[pairs] - low, self._pick.slots[pairs], self._readout.patterns
        if not len(places):
            return
        own = range(len(query))
        heads = [head for head in own if not wanted or call.first_head + head in wanted.places[layer]]
        found = patterns(call, edits, query, [keys], sight, places, heads)
        if wanted:  # of one row, so a key's place is its position
            for rows, _, sharing, weights in found:
                for head, values in zip(sharing, weights.cpu()):
                    wanted.weights[wanted.places[layer][call.first_head + head], slots[rows], : keys.shape[1]] = (
                        values.float()
                    )
            return
        positions, spans = (
            sight(Indices(places[:1]).on(query.device)).key_positions,
            self._spans.on(query.device)[pairs],
        )
        shares = []
        for rows, parts in itertools.groupby(found, lambda part: part[0]):
            inside = (positions >= spans[rows, :1]) & (positions < spans[rows, 1:])
            shares.append(torch.cat([(weights * inside).sum(-1) for *_, weights in parts]).T)
        joined = self._model.all_heads(torch.cat(shares).to(query.dtype), 1)
        self._readout.sink.put((ATTENTION, layer), Pick(np.arange(len(slots)), slots), joined)
