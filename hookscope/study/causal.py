"""Edit the bare prompt at each layer, and measure how much of the context's effect comes back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.hooks.edits import Edit
from hookscope.study.scoring import Query, Scorer

EDITS = ("own", "context mean", "control mean", "random")


def causal_effects(
    scorer: Scorer,
    queries: dict[str, list[Query]],
    clusters: Sequence[int],
    layers: Sequence[int],
    todo: Sequence[int],
    seed: int,
) -> Iterator[tuple[int, dict[str, Any]]]:
    """For each task in `todo`: the KL from the with-context next token, and the gold answer's log-probability.

    Both come for the bare prompt, and as [layers, edits]. `queries` has every task under each condition.
    """
    bare, context, control = (scorer.last_states(queries[name]) for name in ("bare", "context", "control"))
    shifts = context - bare, control - bare
    for n in todo:
        others = torch.tensor([cluster != clusters[n] for cluster in clusters])  # never this task's own passage
        toward, unrelated = (shift[others].mean(0) for shift in shifts)
        noise = torch.from_numpy(np.random.default_rng([seed, n]).standard_normal(tuple(toward.shape))).float()
        noise *= toward.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
        states = torch.stack([context[n], bare[n] + toward, bare[n] + unrelated, bare[n] + noise], 1)
        yield n, _measure(scorer, queries["bare"][n], context[n, -1], states, layers)


def _measure(scorer: Scorer, query: Query, target: Tensor, states: Tensor, layers: Sequence[int]) -> dict[str, Any]:
    """Row 0 is the bare prompt, row 1 gets the target's next token, and then each layer has a row for each edit."""
    edits = [Edit(scorer.stack.depth, target[None], True, False, first_row=1)]
    edits += [Edit(layer, states[layer], True, False, first_row=2 + n * len(EDITS)) for n, layer in enumerate(layers)]
    found: list[Tensor] = []
    logprob = scorer.score([query] * (2 + len(layers) * len(EDITS)), edits, lambda _, row: found.append(row))
    wanted = found[1].double()
    kl = np.array([float((wanted.exp() * (wanted - row)).nan_to_num(0).sum()) for row in found]).clip(0)
    return {
        "bare_kl": kl[0],
        "kl": kl[2:].reshape(len(layers), -1).tolist(),
        "logprob": logprob[2:].reshape(len(layers), -1).tolist() if query.gold else None,
    }
