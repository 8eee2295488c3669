"""The processes that `accelerate launch` or `torchrun` started for one command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from hookscope.core.errors import HookscopeError


@dataclass
class Processes:
    rank: int = 0
    size: int = 1
    device: str | None = None
    wait: Callable[[], None] = lambda: None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def takes(self, number: int) -> bool:
        """Whether this piece of the work falls to this process."""
        return number % self.size == self.rank

    def first(self, value: Any) -> Any:
        """Wait for all processes, and give the first value of theirs that is not None."""
        from accelerate.utils import gather_object

        return next((one for one in gather_object([value]) if one is not None), None) if self.size > 1 else value

    def agreed(self, value: Any) -> Any:
        """The leading process's value, in all of them."""
        if self.size == 1:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]


@contextmanager
def launched_processes(device: str | None, input_file: str | None) -> Iterator[Processes]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(device=device)
        return
    if input_file == "-":
        raise HookscopeError("Several processes cannot share standard input. Save it to a file first.")
    import torch
    from accelerate import PartialState

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # accelerate has no process group for a Mac's GPU, and would call every process rank 0. They meet over the CPU.
    on_mac = accelerator is not None and accelerator.type == "mps"
    # Processes meet only between the phases of the work, which may be days apart.
    state = PartialState(cpu=device == "cpu" or accelerator is None or on_mac, timeout=timedelta(days=14))
    own = "cpu" if state.device.type == "cpu" else str(state.device)
    yield Processes(state.process_index, state.num_processes, device if on_mac else own, state.wait_for_everyone)
    state.destroy_process_group()
