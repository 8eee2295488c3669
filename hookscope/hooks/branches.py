"""Find, by the numbers, the two modules whose outputs a block adds to the stream: the sites `attn` and `mlp`."""

import itertools
import re
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError


class NoBranches(HookscopeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Name a module by glob instead.")
        self.cause = cause


@dataclass
class BranchSearch:
    """One run of a block, watched. All tensors are [tokens, hidden]."""

    block: nn.Module
    block_input: Tensor
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)  # of the block's children

    def note(self, module: nn.Module, output: Tensor | None) -> None:
        if output is not None and output.shape == self.block_input.shape and module in self.block.children():
            self.outputs[module] = output.clone()

    def finish(self, layer: int, block_output: Tensor, sample: list[int]) -> tuple[nn.Module, nn.Module]:
        """The two children whose outputs, added to the input, give the output at the sampled tokens.

        Going by the numbers finds the norm where a family norms a branch, and nothing where it scales one.
        """
        device = block_output.device
        start, end = self.block_input[sample].to(device), block_output[sample]
        parts = {child: value[sample].to(device) for child, value in self.outputs.items()}
        errors = {
            (a, b): float(((start + parts[a] + parts[b]) - end).float().norm())
            for a, b in itertools.combinations(parts, 2)
        }
        best = min(errors, key=errors.__getitem__, default=None)
        rounding = 2 * torch.finfo(end.dtype).eps * float(end.float().norm())
        if best is None or errors[best] > rounding:
            raise NoBranches(
                f"Block {layer - 1} ({type(self.block).__name__}) does not add two of its modules' outputs to the "
                "stream as they are, so it has no sites 'attn' and 'mlp'"
            )
        (first, second), names = best, {child: name for name, child in self.block.named_children()}
        mlp_ran_first = "mlp" in names[first] and re.search("attn|attention", names[second])
        return (second, first) if mlp_ran_first else best
