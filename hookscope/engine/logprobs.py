"""The log-probabilities of given answers. The head runs at the answers' tokens only, a slice at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.memory import release_freed
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row
from hookscope.engine.engine import Engine
from hookscope.engine.metrics import log_probabilities
from hookscope.engine.tree import sort_keys
from hookscope.hooks.interventions import Intervention
from hookscope.model.head import head_weights_held

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
_STATES_AT_ONCE = 16384


@dataclass
class Scores:
    """What `hookscope.score` gives, in the order of its rows."""

    logprob: np.ndarray  # [rows]: the answer's log-probability after the prompt
    per_token: list[np.ndarray]  # the same for each of the answer's tokens
    greedy: np.ndarray  # [rows], bool: would greedy decoding have given the answer?
    ids: list[list[int]]  # the answer's tokens
    plan: str = ""  # that ran: "block-wise", "padded", or "block-wise and padded"
    difference: np.ndarray | None = None  # [rows], with rivals: `logprob` less the rival's
    as_text: list[tuple[str, ...]] = field(default_factory=list)  # for each row, what its template had no place for

    def __len__(self) -> int:
        return len(self.logprob)

    def frame(self) -> "pd.DataFrame":
        """A line for each row: row, logprob, tokens (the answer's count), greedy and, with rivals, difference."""
        import pandas as pd

        columns = {"row": range(len(self)), "logprob": self.logprob, "tokens": list(map(len, self.ids))}
        rivals = {} if self.difference is None else {"difference": self.difference}
        return pd.DataFrame(columns | {"greedy": self.greedy} | rivals)


def score_rows(
    engine: Engine, rows: Sequence[Row], interventions: Sequence[Intervention] = (), advance: Advance = no_progress
) -> Scores:
    """A rival that leads through the same tokens, as one of a single token does, is read off the same logits."""
    sides = [*rows, *(row.rival for row in rows if row.rival and not row.rival_rides_along)]
    per_token, greedy = [np.empty(0)] * len(sides), np.zeros(len(sides), bool)
    for group in _groups(sides):
        chosen = [sides[n] for n in group]
        states = engine.last_states(chosen, interventions, advance)
        release_freed()  # so that the logits do not come on top of what the blocks have left
        second = [row.rival if row.rival and row.rival_rides_along else row for row in chosen]
        targets = np.stack([np.concatenate([row.answer for row in side]) for side in (chosen, second)], 1)
        logprobs, best = _at_targets(engine, states, targets)
        cuts = np.cumsum([len(row.answer) for row in chosen])[:-1]
        for n, own_logprobs, own_best in zip(group, np.split(logprobs, cuts), np.split(best, cuts)):
            if np.isnan(own_logprobs).any():
                raise not_finite(sides[n].number)
            per_token[n], greedy[n] = own_logprobs, own_best.all()
    own, apart = [values[:, 0].copy() for values in per_token[: len(rows)]], iter(per_token[len(rows) :])
    totals, answers = np.array([values.sum() for values in own]), [row.answer.tolist() for row in rows]
    scores = Scores(totals, own, greedy[: len(rows)], answers, engine.plan, as_text=[row.as_text for row in rows])
    if rows and all(row.rival for row in rows):
        rivals = [
            (values if row.rival_rides_along else next(apart))[:, 1].sum() for row, values in zip(rows, per_token)
        ]
        scores.difference = totals - rivals
    return scores


def distributions(engine: Engine, states: Tensor, read: Callable[[Tensor, slice], T]) -> Iterator[T]:
    """Give what `read` makes of the next token's log-probabilities after last-layer `states`, a slice at a time."""
    head = engine.head
    with head_weights_held(engine.model.stack):
        yield from head.in_slices(states, lambda logits, rows: read(log_probabilities(logits), rows))


def not_finite(row: int) -> HookscopeError:
    return HookscopeError(
        f"Row {row} has logits that are not finite. Check the model's weights and any edit; float16 overflows "
        "on large activations."
    )


def _at_targets(engine: Engine, states: Tensor, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log-probabilities of `targets`, [states, 2], and whether each state's first is the likeliest token."""

    def read(found: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        wanted = uploaded(targets[rows].astype(np.int64), found.device)
        return found.gather(1, wanted), found.argmax(1) == wanted[:, 0]

    logprobs, best = (torch.cat(parts).cpu() for parts in zip(*distributions(engine, states, read)))
    return logprobs.double().numpy(), best.numpy()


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
