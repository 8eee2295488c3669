"""The rows of a generation under way, which get a vector at each step."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.store.copying import join_ids


@dataclass
class Vectors:
    """Of some rows, one row's after another."""

    tensors: dict[Key, Tensor]
    offsets: np.ndarray
    ids: np.ndarray | None  # each vector's token


@dataclass
class GenerationBuffer:
    rows: list[np.ndarray] = field(default_factory=list)  # for each step, the rows that took part
    steps: list[Vectors] = field(default_factory=list)  # and a vector for each of those

    def add(self, rows: np.ndarray, step: Vectors) -> None:
        self.rows.append(rows)
        self.steps.append(step)

    def joined(self, limits: np.ndarray | None = None) -> tuple[np.ndarray, Vectors]:
        """The rows that have begun, in their order, and their vectors: at most as many as `limits` has for each."""
        owners = np.concatenate(self.rows)
        rows, counts = np.unique(owners, return_counts=True)
        kept = counts if limits is None else np.minimum(counts, limits)
        by_row = np.split(np.argsort(owners, kind="stable"), counts.cumsum()[:-1])
        order = np.concatenate([own[:count] for own, count in zip(by_row, kept)])
        tensors = {key: torch.cat([step.tensors[key] for step in self.steps])[order] for key in self.steps[0].tensors}
        ids = join_ids([step.ids for step in self.steps])
        return rows, Vectors(tensors, np.cumsum([0, *kept]), None if ids is None else ids[order])
