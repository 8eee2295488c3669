"""The processes that `accelerate launch` or `torchrun` started for one command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta


@dataclass
class Team:
    rank: int = 0
    size: int = 1
    device: str | None = None
    wait: Callable[[], None] = lambda: None


@contextmanager
def launched_team(device: str | None) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device=device)
        return
    import torch
    from accelerate import PartialState

    # Processes meet only at the start and the end, which may be days apart.
    state = PartialState(cpu=device == "cpu" or not torch.accelerator.is_available(), timeout=timedelta(days=14))
    own = "cpu" if state.device.type == "cpu" else str(state.device)
    yield Team(state.process_index, state.num_processes, own, state.wait_for_everyone)
    state.destroy_process_group()
