"""Edit the bare prompt at each layer, and measure how much of the context's effect comes back."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hookscope.api.opened import OpenModel
from hookscope.apps.study.stored import Effects
from hookscope.core.positions import Tokens
from hookscope.core.rows import Row
from hookscope.engine.logprobs import distributions
from hookscope.hooks.edits import StateEdit

EDITS = ("own", "context mean", "control mean", "random")


class CausalTest:
    """`rows` has every task, with its answer, under the conditions bare, context and control."""

    def __init__(
        self, opened: OpenModel, rows: dict[str, list[Row]], clusters: Sequence[int], layers: Sequence[int], seed: int
    ) -> None:
        opened.engine.require_head_on_stream()
        self._opened, self._rows, self._layers, self._seed = opened, rows["bare"], layers, seed
        self._bare, self._context, control = (self._last_states(rows[name]) for name in ("bare", "context", "control"))
        self._clusters = torch.from_numpy(np.unique(clusters, return_inverse=True)[1]).long()
        self._sizes = self._clusters.bincount()
        self._shifts = [self._sums(states - self._bare) for states in (self._context, control)]

    def effects(self, n: int, scored: bool) -> Effects:
        """For task n: the KL from the with-context next token and, if `scored`, the gold answer's log-probability."""
        edited, edits = self._edited_states(n), list(self._opened.edits)
        for place, layer in enumerate(self._layers):  # row 0 stays bare
            served = range(1 + place * len(EDITS), 1 + (place + 1) * len(EDITS))
            edits.append(
                StateEdit(
                    layer=layer,
                    operation="replace",
                    values=edited[layer],
                    tokens=Tokens("last"),
                    per_row=True,
                    rows=served,
                )
            )
        row = self._rows[n]
        variants = [row.variant(number) for number in range(1 + len(self._layers) * len(EDITS))]
        states = self._opened.engine.last_states(variants, edits)
        on_host = partial(distributions, self._opened.engine, read=lambda logprobs, _: logprobs.cpu())
        target = next(on_host(self._context[n, -1:].to(states.dtype)))[0].double()

        kl, logprob = np.zeros(len(variants)), np.zeros(len(variants))
        found = (one for part in on_host(states) for one in part)
        for (variant, step), distribution in zip(np.ndindex(len(variants), len(row.answer)), found):
            if step == 0:
                kl[variant] = max(0.0, float((target.exp() * (target - distribution)).nan_to_num(0).sum()))
            logprob[variant] += float(distribution[row.answer[step]])
        shape = len(self._layers), len(EDITS)
        return Effects(
            float(kl[0]), kl[1:].reshape(shape).tolist(), logprob[1:].reshape(shape).tolist() if scored else None
        )

    def _edited_states(self, n: int) -> Tensor:
        """[layers, edits, hidden]. The means never take in the task's own passage."""
        cluster = self._clusters[n]
        others = len(self._clusters) - self._sizes[cluster]
        toward, unrelated = ((total - by_cluster[cluster]).float() / others for total, by_cluster in self._shifts)
        noise = torch.from_numpy(np.random.default_rng([self._seed, n]).standard_normal(tuple(toward.shape))).float()
        noise *= toward.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
        bare = self._bare[n]
        return torch.stack([self._context[n], bare + toward, bare + unrelated, bare + noise], 1)

    def _sums(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        by_cluster = shifts.new_zeros(len(self._sizes), *shifts.shape[1:]).index_add_(0, self._clusters, shifts)
        return by_cluster.sum(0, dtype=torch.float64), by_cluster

    def _last_states(self, rows: list[Row]) -> Tensor:
        """Of the token before each answer, [tasks, layers, hidden]."""
        prompts = [
            replace(row, ids=row.ids[: row.prompt_length], wanted=(row.prompt_length - 1, row.prompt_length))
            for row in rows
        ]
        sites = self._opened.sites()
        states = self._opened.states(prompts, sites)
        return torch.stack([states[key] for key in sites.keys], 1).float()
