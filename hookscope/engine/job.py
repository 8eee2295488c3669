"""What both plans need: the work on some rows, and a way to call any model on token ids."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hookscope.engine.prompts import Row
from hookscope.hooks.blocks import Stack
from hookscope.hooks.edits import Edit
from hookscope.hooks.recorder import Sink
from hookscope.hooks.stream import Touches
from hookscope.hooks.tokens import Pick


class Stop(Exception):
    """Ends a forward pass as soon as it has given all that is wanted."""


def stop() -> None:
    raise Stop


@dataclass
class Job:
    rows: list[Row]
    slots: np.ndarray  # where each row's first vector goes
    pooled: bool
    sink: Sink
    edits: list[Edit] = field(default_factory=list)
    advance: Callable[[float], None] = lambda _: None  # by tokens of the rows

    def only(self, chosen: list[int]) -> "Job":
        return Job([self.rows[n] for n in chosen], self.slots[chosen], self.pooled, self.sink, self.edits, self.advance)

    def pick(self, paths: list[np.ndarray]) -> Pick:
        return Pick.of([path[slice(*row.wanted)] for path, row in zip(paths, self.rows)], self.slots, self.pooled)

    def touches(self, paths: list[np.ndarray]) -> Touches:
        anchors, numbers = [row.anchor for row in self.rows], [row.number for row in self.rows]
        return [(edit, edit.locate(paths, anchors, numbers)) for edit in self.edits]


def input_device(stack: Stack) -> torch.device:
    """Where the first weights are. accelerate moves the input on where they are offloaded."""
    device = next(stack.model.parameters(), torch.empty(0)).device
    return torch.device("cpu") if device.type == "meta" else device


def run_model(stack: Stack, ids: np.ndarray, mask: np.ndarray, positions: np.ndarray | None = None) -> None:
    """One forward pass on [batch, tokens], with those arguments that the model takes, until `Stop`."""
    device = input_device(stack)
    arrays = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    given: dict[str, Any] = {
        k: torch.tensor(v, dtype=torch.long, device=device) for k, v in arrays.items() if v is not None
    }
    given["use_cache"] = False
    taken = inspect.signature(stack.model.forward).parameters
    first = [] if "input_ids" in taken or not taken or stack.config else [given.pop("input_ids")]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        given = {name: value for name, value in given.items() if name in taken}
    with suppress(Stop):
        stack.model(*first, **given)
