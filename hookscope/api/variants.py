"""Run rows plainly and under each of some edits, so that the work before an edit is done once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from hookscope.api.opened import OpenModel
from hookscope.api.windows import tokens_in
from hookscope.core.grouping import in_groups
from hookscope.core.progress import Advance
from hookscope.core.rows import Row
from hookscope.engine.engine import TREE_TOKENS
from hookscope.engine.held_states import HeldStates
from hookscope.engine.job import Readout
from hookscope.engine.spill import Spill
from hookscope.engine.tree import shared_tokens, sort_keys
from hookscope.hooks.interventions import Intervention

_MOST_ROWS = 512  # in a group


class Variants:
    """Each of `count` rows has a plain copy, and one for each setting. All are under the calling code's edits too."""

    def __init__(self, opened: OpenModel, count: int, settings: Sequence[Sequence[Intervention]] = ()) -> None:
        self._opened, self._count, self.copies = opened, count, 1 + len(settings)
        numbers = [range(copy * count, (copy + 1) * count) for copy in range(self.copies)]
        self.edits: list[Intervention] = []
        for edit in opened.edits:
            self.edits += [replace(edit, rows=rows) for rows in numbers] if edit.counts() else [edit]
        for rows, setting in zip(numbers[1:], settings):
            self.edits += [replace(edit, rows=rows).for_one_call(opened.team) for edit in setting]

    def groups(self, rows: list[Row]) -> Iterator[list[int]]:
        """Give the rows' places in groups whose copies fit into one tree, with those that share text together."""
        keys, room = sort_keys(rows), TREE_TOKENS // self.copies
        group, size = list[int](), 0
        for place in sorted(range(len(rows)), key=keys.__getitem__):
            length = len(rows[place].ids)
            added = length - (shared_tokens(keys[group[-1]], keys[place]) if group else 0)
            # Questions on one long document stay together, since each adds little to it.
            if group and (size + added > max(room, length + room // 4) or len(group) == _MOST_ROWS):
                yield group
                group, size, added = [], 0, length
            group.append(place)
            size += added
        yield group

    def of(self, rows: list[Row]) -> list[Row]:
        """Give all rows' plain copies, then all under the first setting, and so on."""
        return [row.variant(copy * self._count + row.number) for copy in range(self.copies) for row in rows]

    def last_states(self, rows: list[Row], advance: Advance) -> Iterator[tuple[list[Row], Tensor, np.ndarray]]:
        """Give each group of rows, the states that the head takes, and each wanted token's place among them.

        The places are [copies, tokens]. Streamed weights are read once for as many groups as can be.
        """
        engine, groups = self._opened.engine, ([rows[place] for place in places] for places in self.groups(rows))
        for together in in_groups(groups, lambda group: self.copies * tokens_in([group]), self._opened.tokens_at_once):
            with Spill() as spill:
                held = [HeldStates(spill) for _ in together]
                work = [(self.of(group), Readout(engine.last_layer, sink)) for group, sink in zip(together, held)]
                engine.run_all(work, self.edits, lambda done: advance(done / self.copies))
                for group, sink in zip(together, held):
                    states, places = sink.pop(engine.last_layer.keys[0])
                    yield group, states, places.reshape(self.copies, -1)
