"""The log-probabilities of given answers. The head runs at the answers' tokens only, a slice at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.memory import release_freed
from hookscope.core.rows import Row
from hookscope.engine.engine import Engine
from hookscope.engine.job import Advance, no_progress
from hookscope.engine.tree import sort_keys
from hookscope.hooks.interventions import Intervention
from hookscope.model.head import head_weights_held

_STATES_AT_ONCE = 16384


@dataclass
class Scores:
    """What `hookscope.score` gives, in the order of its rows."""

    logprob: np.ndarray  # [rows]: the answer's log-probability after the prompt
    per_token: list[np.ndarray]  # the same for each of the answer's tokens
    greedy: np.ndarray  # [rows], bool: would greedy decoding have given the answer?
    ids: list[list[int]]  # the answer's tokens
    plan: str = ""  # that ran: "block-wise", "padded", or "block-wise and padded"

    def __len__(self) -> int:
        return len(self.logprob)


def score_rows(
    engine: Engine, rows: Sequence[Row], interventions: Sequence[Intervention] = (), advance: Advance = no_progress
) -> Scores:
    per_token, greedy = [np.empty(0)] * len(rows), np.zeros(len(rows), bool)
    for group in _groups(rows):
        chosen = [rows[n] for n in group]
        states = engine.last_states(chosen, interventions, advance)
        release_freed()  # so that the logits do not come on top of what the blocks have left
        logprobs, best = _at_targets(engine, states, np.concatenate([row.answer for row in chosen]))
        cuts = np.cumsum([len(row.answer) for row in chosen])[:-1]
        for n, own_logprobs, own_best in zip(group, np.split(logprobs, cuts), np.split(best, cuts)):
            if np.isnan(own_logprobs).any():
                raise not_finite(rows[n])
            per_token[n], greedy[n] = own_logprobs, own_best.all()
    totals = np.array([values.sum() for values in per_token])
    return Scores(totals, per_token, greedy, [row.answer.tolist() for row in rows], engine.plan)


def distributions(engine: Engine, states: Tensor) -> Iterator[Tensor]:
    """The next token's log-probabilities after each of the last layer's `states`, some rows at a time."""
    head = engine.head
    with head_weights_held(engine.model.stack):
        for logits in head.slices(states):
            yield logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)


def not_finite(row: Row) -> HookscopeError:
    return HookscopeError(
        f"Row {row.number} has logits that are not finite. Check the model's weights and any edit; float16 overflows "
        "on large activations."
    )


def _at_targets(engine: Engine, states: Tensor, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each target's log-probability, and whether it is the likeliest token."""
    logprobs, best, done = [], [], 0
    for found in distributions(engine, states):
        wanted = torch.from_numpy(targets[done : done + len(found)]).to(found.device, torch.long)
        logprobs.append(found.gather(1, wanted[:, None])[:, 0].cpu())
        best.append((found.argmax(1) == wanted).cpu())
        done += len(found)
    return torch.cat(logprobs).double().numpy(), torch.cat(best).numpy()


def _groups(rows: Sequence[Row]) -> Iterator[list[int]]:
    """The rows' places, with those that share text together, in groups whose states are worth holding at once."""
    keys, group, tokens = sort_keys(rows), list[int](), 0
    order = sorted(range(len(rows)), key=keys.__getitem__)
    del keys
    for n in order:
        if group and tokens + len(rows[n].answer) > _STATES_AT_ONCE:
            yield group
            group, tokens = [], 0
        group.append(n)
        tokens += len(rows[n].answer)
    if group:
        yield group
