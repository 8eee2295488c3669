"""A job's tree, cut into chunks and ready for the blocks.

Variants share the blocks before their edit, so the tree may grow on the way up. A stage is the stretch of layers over
which it stays the same. Without interventions there is one.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from hookscope.core.positions import Indices, Pick, Range
from hookscope.engine.bypass import BlockArguments
from hookscope.engine.job import Job
from hookscope.engine.tree import Tree
from hookscope.hooks.interventions import place_all
from hookscope.hooks.placed import PlacedEdit

LEAST_CHUNK = 16  # tokens. Where memory runs out, a chunk is halved down to this
_LONG_ROW = 512  # tokens. Shorter rows need so little memory that small chunks would only cost time


@dataclass
class Sizes:
    """In tokens."""

    chunk: int  # for many short rows, where speed is at stake
    narrow: int  # the chunk for a few long rows, where memory is
    tile: int  # of attention among branches


@dataclass
class Chunk:
    """The tokens of one call of a block."""

    tokens: Indices  # of the tree, ascending
    arguments: list[BlockArguments]  # for each block
    pick: Pick
    edits: list[PlacedEdit]

    @property
    def start(self) -> int:
        return int(self.tokens.values[0])

    def __len__(self) -> int:
        return len(self.tokens.values)


class Stage:
    def __init__(self, job: Job, tree: Tree, layers: range, sizes: Sizes) -> None:
        self.tree, self.layers = tree, layers
        self.few_long_rows = tree.positions.max() >= max(_LONG_ROW, len(tree) / 4)
        self.chunk_tokens = min(sizes.chunk, sizes.narrow) if self.few_long_rows else sizes.chunk
        self.ranges = even_ranges(len(tree), self.chunk_tokens)
        self.pick = job.pick(tree.paths)
        self.wanted = np.unique(self.pick.index)

        acting = [one for one in job.interventions if one.acts_in(layers)]
        self.edits, self.attention_edits = place_all(acting, job.placements(tree.paths) if acting else [], len(tree))

    def chunk(self, tokens: np.ndarray, arguments: list[BlockArguments]) -> Chunk:
        picks = {pick: pick.within(tokens) for pick in {placed.pick for placed in self.edits}}  # edits may share one
        edits = [replace(placed, pick=picks[placed.pick]) for placed in self.edits]
        return Chunk(Indices(tokens), arguments, self.pick.within(tokens), [one for one in edits if len(one.pick)])


def growing_trees(job: Job, at_once: bool) -> list[tuple[Tree, range]]:
    """Each stage's tree and layers. With `at_once`, every fork is there from the start."""
    forks, deepest = job.forks(), job.readout.sites.deepest
    starts = job.past.starts(job.rows, forks) if job.past else ()
    if at_once:
        return [(Tree.of(job.rows, forks, starts), range(deepest + 1))]
    trees: dict[int, Tree] = {}
    size = 0
    for first in sorted({0, *(fork.block for own in forks for fork in own if fork.block <= deepest)}):
        tree = Tree.of(job.rows, [[fork for fork in own if fork.block <= first] for own in forks], starts)
        if len(tree) > size:
            trees[first], size = tree, len(tree)
    return [(trees[first], range(first, stop)) for first, stop in itertools.pairwise([*trees, deepest + 1])]


def even_ranges(tokens: int, most: int) -> list[Range]:
    """As few as can be and of about one size, since a small last chunk would cost a whole reading of the weights."""
    size = math.ceil(tokens / math.ceil(tokens / most))
    size = min(most, 16 * math.ceil(size / 16))
    return list(itertools.pairwise([*range(0, tokens, size), tokens]))
