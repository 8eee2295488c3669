"""A model whose weights are split over processes, by tensor parallelism or FSDP2.

Those processes are a team. They run the same work in step, so whatever may differ between them is settled together.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError
from hookscope.core.overrides import replaced
from hookscope.model.blocks import Stack, stream_out
from hookscope.model.compat import accelerate_api, dtensors

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Without groups, it is one process with a whole model, and nothing is sent."""

    groups: tuple[Any, ...] = ()  # a process group for each axis along which weights are split
    tensor_group: Any = None  # that of tensor parallelism, whose processes each compute a part of every block

    def by_rank(self, value: T) -> dict[int, T]:
        """Every member's value, in the order of their ranks."""
        known = {dist.get_rank() if self.groups else 0: value}
        for group in self.groups:
            theirs: list[Any] = [None] * dist.get_world_size(group)
            with torch.inference_mode(False):
                dist.all_gather_object(theirs, known, group)
            known = {rank: one for part in theirs for rank, one in part.items()}
        return dict(sorted(known.items()))

    def gathered(self, value: T) -> list[T]:
        return list(self.by_rank(value).values())

    def agreed(self, value: T) -> T:
        """The first member's."""
        return self.gathered(value)[0]

    def agreed_tensor(self, tensor: Tensor) -> Tensor:
        """The same for a tensor, which stays on its device. A gradient passes as through the member's own."""
        if not self.groups:
            return tensor
        first = tensor.detach().clone(memory_format=torch.contiguous_format)
        for group in self.groups:
            dist.broadcast(first, dist.get_global_rank(group, 0), group)
        return first + (tensor - tensor.detach()) if tensor.requires_grad else first

    def require_same(self, digest: Callable[[], Any], what: str) -> None:
        if self.groups and len(set(self.gathered(digest()))) > 1:
            raise HookscopeError(
                f"The processes that hold this model were given different {what}, and they can only work in step. "
                "Give all the same; seed whatever is random."
            )

    @property
    def tensor_parallel(self) -> "Team":
        """Those whose results would be wrong, and not merely different, if their work differed."""
        return Team() if self.tensor_group is None else Team((self.tensor_group,), self.tensor_group)

    def first_head(self, own: int, heads: int) -> int:
        """The number of the first of this process's `own` heads, among the model's `heads`."""
        return 0 if self.tensor_group is None or own == heads else own * dist.get_rank(self.tensor_group)

    def all_heads(self, values: Tensor, axis: int, heads: int) -> Tensor:
        """From the values of this process's heads, those of all the model's `heads`."""
        if self.tensor_group is None or values.shape[axis] == heads:
            return values
        parts = [
            torch.empty_like(values, memory_format=torch.contiguous_format) for _ in range(self.tensor_group.size())
        ]
        if values.shape[axis] * len(parts) != heads:
            raise HookscopeError("This model's heads are not split evenly. Split it over a divisor of their number.")
        dist.all_gather(parts, values.contiguous(), self.tensor_group)
        return torch.cat(parts, axis)


def team_of(stack: Stack) -> Team:
    if not (dist.is_available() and dist.is_initialized()):
        return Team()
    pipelined = getattr(getattr(stack.config, "distributed_config", None), "pp_size", 1) not in (1, None)
    if pipelined or any(type(module).__name__ == "FullyShardedDataParallel" for module in stack.model.modules()):
        raise HookscopeError(
            "hookscope cannot follow a model under pipeline parallelism or the first FSDP. Split it with tensor "
            "parallelism, or with FSDP2 (fully_shard)."
        )
    of_fsdp = [group for module in stack.model.modules() for group in dtensors.fsdp_process_groups(module)]
    groups = {tuple(dist.get_process_group_ranks(group)): group for group in of_fsdp if group.size() > 1}
    others = {
        ranks: group
        for group in dict.fromkeys(one for weight in stack.model.parameters() for one in dtensors.groups_of(weight))
        if (ranks := tuple(dist.get_process_group_ranks(group))) not in groups and len(ranks) > 1
    }
    return Team((*groups.values(), *others.values()), others[max(others, key=len)] if others else None)


@contextmanager
def fsdp_taken_over(stack: Stack) -> Iterator[None]:
    """FSDP's hooks expect whole passes. Within, a block's weights are gathered as offloaded ones are read.

    So `weights_held` keeps them for many calls. The few weights outside the blocks stay gathered throughout.
    """
    sharded = [module for module in stack.model.modules() if dtensors.is_fsdp(module)]
    if not sharded or dtensors.is_taken_over(sharded[0]):
        yield
        return

    def forward(block: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
        by_others = dtensors.is_gathered(block)
        with accelerate_api.weights_held(block):
            output = own(*args, **kwargs)
            if stream_out(output).requires_grad and not by_others:  # the backward pass will need them
                held.enter_context(accelerate_api.weights_held(block))
        return output

    with ExitStack() as held:
        inside = {module for block in stack.blocks for module in block.modules()}
        for module in sharded:
            held.enter_context(dtensors.taken_over(module))
        for module in sharded:
            if module not in inside:
                held.enter_context(dtensors.gathered(module))
        for block in stack.blocks:
            held.enter_context(replaced(block, "forward", partial(forward, block, block.forward)))
        yield


def refuse_mixed_precision(stack: Stack) -> None:
    if any(map(dtensors.casts_weights, stack.model.modules())):
        raise HookscopeError(
            "This model is under FSDP's mixed precision, which hookscope does not follow. Load it in the dtype that "
            "it is to compute in, or run it yourself under hookscope.capture."
        )


def split_settings(size: int) -> dict[str, Any]:
    """For `from_pretrained`: each `size` processes of the launch hold one copy of the model."""
    import transformers.distributed

    processes = launched_rank()[1]
    if processes % size:
        raise HookscopeError(
            f"--tensor-parallel {size} needs a multiple of {size} processes, and there "
            f"{'is one' if processes == 1 else f'are {processes}'}. Start it with: torchrun --nproc-per-node {size}"
        )
    config: Any = transformers.distributed.DistributedConfig
    if not hasattr(config, "dp_replicate_size"):
        raise HookscopeError("--tensor-parallel needs a later transformers. Run: pip install -U transformers")
    return {"distributed_config": config(tp_size=size, dp_replicate_size=processes // size)}


def launched_rank() -> tuple[int, int]:
    """This process's number, and how many a launcher has started. WORLD_SIZE alone is only left over from one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) else (0, 1)
