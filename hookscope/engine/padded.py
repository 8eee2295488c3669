"""The padded plan: batches sorted by length and padded on the right, through the model's own forward."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from hookscope.core.errors import Unsupported
from hookscope.core.overrides import hooked
from hookscope.engine.job import HookedModel, Job
from hookscope.engine.mixers.attention import TreeAttention
from hookscope.engine.mixers.reads import AttentionReads
from hookscope.engine.mixers.routing import attention_routed, handled_by
from hookscope.engine.tree import Tree
from hookscope.hooks.attention_call import AttentionCall
from hookscope.hooks.interventions import place_all
from hookscope.hooks.step import Read, Step
from hookscope.model.calls import Stop, run_model
from hookscope.model.compat import transformers_api


def run_padded(model: HookedModel, job: Job, budget: int) -> None:
    """A batch has at most `budget` tokens with its padding, or a single row."""
    routed = bool(job.readout.sites.attention_layers)
    for chosen in _batches([len(row.ids) for row in job.rows], 1 if routed else budget):
        batch = job.only(chosen)
        if routed:
            _run_with_own_attention(model, batch)
        else:
            _run_batch(model, batch)
        job.advance(sum(len(row.ids) for row in batch.rows))


def _batches(lengths: list[int], budget: int) -> Iterator[list[int]]:
    """Longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
    while order:
        count = max(1, budget // lengths[order[0]])
        yield order[:count]
        order = order[count:]


def _run_batch(model: HookedModel, batch: Job) -> None:
    lengths = np.array([len(row.ids) for row in batch.rows])
    width = int(lengths.max())
    real = np.arange(width) < lengths[:, None]
    ids = np.stack([np.pad(row.ids, (0, width - len(row.ids)), "edge") for row in batch.rows])
    paths = [n * width + np.arange(length) for n, length in enumerate(lengths)]
    read = Read(batch.readout.sites.keys, batch.pick(paths), batch.readout.sink, then_stop=True)
    step = Step.over_batch(real, 0, batch.placements(paths), batch.interventions, [read])
    with model.taps.during(step), transformers_api.position_shift(model.stack.ancestors):
        run_model(model.stack, ids, real, images=batch.rows[0].images)  # such a row runs alone
    step.require_filled()


def _run_with_own_attention(model: HookedModel, job: Job) -> None:
    """One row. The site `attention` needs our attention, since the model's own would hold tokens × tokens."""
    tree, sites, sink = Tree.of(job.rows), job.readout.sites, job.readout.sink
    pick = job.pick(tree.paths)
    edits, attention_edits = place_all(job.interventions, job.placements(tree.paths), len(tree))
    attention = TreeAttention(tree, [(0, len(tree))], len(tree), pick.index)
    reads = AttentionReads(model, job, pick)
    entered: list[int] = []  # the layers whose blocks have started
    attended: list[int] = []

    def attend(call: AttentionCall) -> Tensor:
        layer = entered[-1]
        if layer in attended:
            raise Unsupported("its blocks attend more than once")
        attended.append(layer)
        own = reads if layer in sites.attention_layers else None
        return attention.attend(call, 0, layer=layer, attention_edits=attention_edits, reads=own)

    def on_block(*_: object) -> None:
        if len(entered) == sites.deepest:
            raise Stop
        entered.append(len(entered) + 1)

    step = Step((1, len(tree)), [Read(sites.hooked, pick, sink)], edits)
    with ExitStack() as undo:
        for block in model.stack.blocks:
            undo.enter_context(hooked(block.register_forward_pre_hook(on_block)))
        with attention_routed(model), handled_by(model, attend), model.taps.during(step):
            run_model(model.stack, tree.ids[None], logits_to_keep=1)
    step.require_filled()
