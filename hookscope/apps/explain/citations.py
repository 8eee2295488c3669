"""When a sentence of a reply rests on a source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEW = 3  # the most sources that a sentence cites, or that are ranked by what they do together
# In nats: what a sentence must lose. Any deletion moves a long sentence more than an answer of a few tokens.
MATTERS, MATTERS_TO_A_FEW, _FEW_TOKENS = 3.0, 1.5, 8
NO_EFFECT = 1.0  # nats: a control must move the whole answer by less, however it is taken away
_BESIDE_THE_BEST = 0.25  # the share of its score that a further citation needs


@dataclass
class Group:
    """Sources that matter only together, as two copies of a fact do."""

    sources: list[int]
    per_token: np.ndarray  # the nats that the answer loses without all of them


def matters(losses: np.ndarray) -> np.ndarray:
    """[...], from the nats that a sentence's tokens lose, [..., tokens]."""
    total, is_short = losses.sum(-1), losses.shape[-1] <= _FEW_TOKENS
    return (total >= MATTERS) | (is_short & (np.minimum(total, losses.max(-1, initial=0)) >= MATTERS_TO_A_FEW))


def has_no_effect(*losses: float | np.ndarray) -> bool:
    """Whether a source with these losses of the whole answer can serve as a control."""
    return all(np.abs(loss).max() < NO_EFFECT for loss in losses)


def singly(per_token: np.ndarray, tokens: np.ndarray) -> list[int]:
    """The sources that these tokens rest on, best first."""
    scores = per_token[:, tokens].sum(1)
    cited = sorted(np.flatnonzero(matters(per_token[:, tokens])).tolist(), key=lambda source: -scores[source])
    return [source for source in cited[:FEW] if scores[source] >= _BESIDE_THE_BEST * scores[cited[0]]]


def jointly(per_token: np.ndarray, tokens: np.ndarray, groups: Sequence[Group]) -> Group | None:
    """The group that these tokens rest on, if it takes far more from them than its members or any other source do."""
    scores = per_token[:, tokens].sum(1)

    def counts(group: Group) -> bool:
        loss = group.per_token[tokens]
        return bool(matters(loss) and loss.sum() >= max(2 * scores[group.sources].clip(0).sum(), scores.max()))

    return max(filter(counts, groups), key=lambda group: group.per_token[tokens].sum(), default=None)
