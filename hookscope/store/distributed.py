"""The processes that work on one run: those that meet, since one launcher started them, and parts that never do."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

from hookscope.core.errors import HookscopeError, OutOfStep
from hookscope.model.split import Team, launched_rank

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """Every `count`-th piece of the work, from the piece `number` on."""

    number: int = 0
    count: int = 1


@dataclass
class Processes:
    """The processes of one launch. Each `team` of them holds a copy of the model, and does a share of the work."""

    rank: int = 0
    size: int = 1
    device: str | None = None
    gathered: Callable[[Any], list[Any]] = lambda value: [value]  # waits for all, and gives each one's value
    team: Team = field(default_factory=Team)
    leads_team: bool = True
    copy: Share = Share()
    part: Share | None = None  # with `--part I/N`, the share that these processes do. Other jobs do the rest
    helps: bool = False  # whether they then wait for the other parts, and do those that nobody else has done

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def takes(self, number: int, part: Share) -> bool:
        """Whether this piece of the work falls to this process, while they all work on `part`."""
        return number % part.count == part.number and number // part.count % self.copy.count == self.copy.number

    def led(self, work: Callable[[], T]) -> T:
        """Have the leading process do the work. All get its result, or its error."""
        with errors_shared(self.gathered):
            result = work() if self.leads else None
        return self.gathered(result)[0]

    def with_team(self, team: Team) -> "Processes":
        """For a model that this team holds. In Python under a launcher, each team is a part that helps the others.

        A part needs no meeting, so a call that only one process makes does not hang.
        """
        ranks, (rank, size) = list(team.by_rank(None)), launched_rank()
        own = replace(self, team=team, leads_team=not team.groups or rank == ranks[0])
        if self.size > 1:
            leaders = self.gathered(ranks[0] if team.groups else rank)
            return replace(own, copy=Share(sorted(set(leaders)).index(leaders[rank]), len(set(leaders))))
        if team.groups:
            own = replace(own, rank=ranks.index(rank), size=len(ranks), gathered=team.gathered)
        if size == len(ranks) or self.part:
            return own
        neighbours = ranks[-1] - ranks[0] == len(ranks) - 1
        return replace(own, part=Share(rank // len(ranks) if neighbours else ranks[0], size // len(ranks)), helps=True)


@contextmanager
def errors_shared(gathered: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Wait for the other processes at the end of the block. If any of them has met an error in it, all raise that."""
    try:
        yield
    except OutOfStep:
        raise
    except HookscopeError as error:
        gathered(str(error))
        raise
    if errors := list(filter(None, gathered(None))):
        raise HookscopeError(errors[0])


@contextmanager
def launched_processes(
    device: str | None, input_file: str | None, numbers: tuple[int, int] | None = None, ends_group: bool = True
) -> Iterator[Processes]:
    """Join the processes of `accelerate launch` or `torchrun`, if there are any. `numbers` are those of --part."""
    part = numbers and Share(*numbers)
    if launched_rank()[1] == 1:
        yield Processes(device=device, part=part)
        return
    if input_file == "-":
        raise HookscopeError("Several processes cannot share standard input. Save it to a file first.")
    import torch
    from accelerate import PartialState
    from accelerate.utils import gather_object

    ours = not torch.distributed.is_initialized()
    if ours and (missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]):
        raise HookscopeError(
            f"RANK and WORLD_SIZE say that this is one of several processes, but without {' and '.join(missing)} they "
            "cannot meet. Start it with torchrun, or unset those two; --part I/N shares out work without a launcher."
        )
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    # accelerate has no process group for a Mac's GPU, and would call every process rank 0. They meet over the CPU.
    on_mac = accelerator is not None and accelerator.type == "mps"
    # Processes meet only between the phases of the work, which may be days apart.
    state = PartialState(cpu=device == "cpu" or accelerator is None or on_mac, timeout=timedelta(days=14))
    own = device if on_mac else "cpu" if state.device.type == "cpu" else str(state.device)
    rank, size = state.process_index, state.num_processes
    if (rank, size) != launched_rank():  # without LOCAL_RANK, accelerate takes a process on an accelerator to be alone
        raise HookscopeError(
            "RANK and WORLD_SIZE say that this is one of several processes, but no LOCAL_RANK says which device is its "
            "own. Set that too, as torchrun does; or unset those two, and share out the work with --part I/N."
        )
    yield Processes(rank, size, own, lambda value: gather_object([value]), copy=Share(rank, size), part=part)
    if ours and ends_group:
        state.destroy_process_group()
