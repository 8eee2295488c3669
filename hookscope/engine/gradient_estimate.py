"""Estimate what each token of an answer would lose without each span of its prompt, from one backward pass.

Each span has a gate, which is added to the attention scores from the answer's tokens to it. Only those tokens run, on
the prompt's kept keys and values, so the cost does not grow with the spans. A plain gradient at the gates fails where
it is needed most, and two corrections mend that:

- Where a head looks at nothing but one span, a small change of its gate does nothing. Closing the gate moves the head's
  output by exactly 1 / (1 - the span's share) times its slope. So each head's gradient is scaled by that.
- The log-probability of a token that is all but certain has no slope, and its log-odds do. So those are differentiated,
  and the caller turns their estimated change back into nats of log-probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookscope.core.positions import Placement
from hookscope.core.rows import Row
from hookscope.engine import backward
from hookscope.engine.backward import Backward, differentiating
from hookscope.engine.engine import Engine
from hookscope.engine.kv_cache import KVCache
from hookscope.engine.mixers.differentiable import plain_attention
from hookscope.engine.mixers.gated import GatedAttention, Record
from hookscope.engine.mixers.routing import attention_routed, handled_by
from hookscope.engine.proof import attempt, sample_rows
from hookscope.engine.spill import Spill
from hookscope.engine.stages import even_ranges
from hookscope.hooks.attention_call import AttentionCall, widened
from hookscope.hooks.interventions import Intervention, place_all
from hookscope.hooks.placed import LayerEdits
from hookscope.hooks.sight import Sight
from hookscope.model.calls import logits_in, run_model
from hookscope.model.comparison import gradient_distance
from hookscope.model.compat import accelerate_api

_CHUNK = 128  # of the answer's tokens. A gradient does not pass from one chunk to those before it.
_LEAST_REST = 0.05  # of a head's attention, which bounds the first correction


@dataclass
class GradientEstimate:
    """For each variant of the gates."""

    odds: np.ndarray  # [variants, tokens]: the log-odds of each of the answer's tokens
    drops: np.ndarray  # [variants, spans, tokens]: how far they would fall with a span's gate closed


def estimate(
    engine: Engine, past: KVCache, spans: np.ndarray, gates: np.ndarray, interventions: Sequence[Intervention] = ()
) -> GradientEstimate:
    """For `past.row`, with `spans`, [spans, 2], in its prompt. `gates` is [variants, the answer's tokens, spans]."""
    drops: dict[torch.device, Tensor] = {}

    def record(variant: int, tokens: slice, gradient: Tensor, share: Tensor) -> None:
        if gradient.device not in drops:
            drops[gradient.device] = gradient.new_zeros(gates.shape)
        by_head = engine.model.all_heads(gradient / (1 - share).clamp_(min=_LEAST_REST), 0)
        drops[gradient.device][variant, tokens] += by_head.sum(0)

    odds = _up_and_down(engine, past, spans, gates, record, interventions)
    total = np.sum([own.cpu().double().numpy() for own in drops.values()], 0).swapaxes(1, 2)
    if np.isnan(odds).any() or not np.isfinite(total).all():
        raise backward.gradient_not_finite("method='delete' (--method delete)")
    return GradientEstimate(odds, total)


def obstacle(engine: Engine, interventions: Sequence[Intervention]) -> str | None:
    """Why the model cannot be screened."""
    if any(weight.is_inference() for weight in engine.model.stack.model.parameters()):
        return "it was loaded under torch.inference_mode()"
    if any(one.stand_in() for one in interventions):
        return "an edit's function may have none"
    return backward.obstacle(engine) or engine.remembered("screen", lambda: attempt(lambda: _against_autograd(engine)))


def log_odds(logits: Tensor, targets: np.ndarray) -> Tensor:
    logits, own = widened(logits), torch.as_tensor(targets[:, None].astype(np.int64), device=logits.device)
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(1)


def _up_and_down(
    engine: Engine,
    past: KVCache,
    spans: np.ndarray,
    gates: np.ndarray,
    record: Record,
    interventions: Sequence[Intervention] = (),
) -> np.ndarray:
    """Gives the log-odds. All variants of a chunk go through a block at once, so its weights are read once."""
    row, (variants, count, _) = past.row, gates.shape
    ranges, first = even_ranges(count, _CHUNK), row.wanted[0]
    tokens = np.concatenate([np.tile(np.arange(*own), variants) for own in ranges])
    variant = np.concatenate([np.repeat(np.arange(variants), stop - start) for start, stop in ranges])
    placements = [Placement(row, np.flatnonzero(variant == n), first) for n in range(variants)]
    edits, odds = place_all(interventions, placements, len(tokens)).edits, np.empty((variants, count))

    def metric(logits: Tensor, places: np.ndarray) -> Tensor:
        terms = log_odds(logits, row.answer[tokens[places]])
        odds[variant[places], tokens[places]] = terms.detach().cpu().numpy()
        return terms

    with differentiating(engine), Spill() as spill:
        attend, chunks = GatedAttention(past, spans, gates, first, record), np.multiply(ranges, variants).tolist()
        way = Backward(engine, row.ids[first + tokens], first + tokens, chunks, attend, spill, edits)
        way.down(way.from_head(np.arange(len(tokens)), metric))
    return odds


def _against_autograd(engine: Engine) -> str | None:
    return gradient_distance(engine.model.stack, *beside_autograd(engine)).objection


def beside_autograd(engine: Engine) -> tuple[Tensor, Tensor]:
    """The gradient at one gate, both ways. Autograd would hold all streamed weights, so there two blocks must do."""
    model, ids = engine.model, sample_rows(engine.model)[0].ids
    row, found, gates = Row.of(0, ids[:-3], ids[-3:]), list[Tensor](), list[Tensor]()
    span = slice(max(1, row.wanted[0] - 3), row.wanted[0])
    with engine.keeping(row) as past:
        engine.last_states([row])
        spans, closed = np.array([[span.start, span.stop]]), np.full((1, 3, 1), -0.5)
        _up_and_down(engine, past, spans, closed, lambda _variant, _tokens, by_head, _: found.append(by_head.sum(0)))
    count = 2 if accelerate_api.is_offloaded(model.stack.model) else len(found)

    def attend(call: AttentionCall) -> Tensor:
        torch.set_grad_enabled(len(gates) >= len(found) - count)
        positions = torch.arange(len(row.ids), device=call.query.device)
        mask = Sight(positions, positions, positions).mask(call.rule, LayerEdits(), call.query)
        gates.append(mask.new_full((3, 1), -0.5, requires_grad=True))
        mask[-3:, span] += gates[-1]
        if torch.is_grad_enabled() and not call.query.requires_grad:  # CUDA's kernel refuses a mask that alone has one
            call.query = call.query.detach().requires_grad_()
        return plain_attention(call, call.key, call.value, mask)

    with differentiating(engine), attention_routed(model), handled_by(model, attend):
        logits = logits_in(run_model(model.stack, row.ids[None], positions=np.arange(len(row.ids))[None]))
        assert logits is not None
        expected = torch.autograd.grad(log_odds(logits[0, -3:], row.answer).sum(), gates[::-1][:count])
    ours, theirs = (torch.cat([one.cpu().double().flatten() for one in own]) for own in (found[:count], expected))
    return ours, theirs
