"""One opened model, on which the public calls and the applications stand."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from hookscope.api.replies import Reply, end_tokens, reply_to
from hookscope.api.windows import tokens_in, windows
from hookscope.core import edit_scope
from hookscope.core.errors import Disproved, DisprovedWarning, HookscopeError
from hookscope.core.grouping import in_groups
from hookscope.core.hashing import value_hash
from hookscope.core.layers import Key, Layers
from hookscope.core.options import Options
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row, vector_offsets
from hookscope.core.sites import RESID, SiteNames
from hookscope.data.prompts import Prompt
from hookscope.engine.engine import Engine
from hookscope.engine.job import Readout
from hookscope.engine.logprobs import Scores, score_rows
from hookscope.hooks.harness import active_interventions
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.model_lock import ModelLock
from hookscope.hooks.readers import Reader, ReadValues
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Sink
from hookscope.model import fingerprints, streaming
from hookscope.model.calls import input_device
from hookscope.model.comparison import tolerance
from hookscope.model.head import require_head
from hookscope.model.loading import Model, ModelSource
from hookscope.model.room import advice_where_full
from hookscope.store.distributed import Processes
from hookscope.store.folder import RunFolder
from hookscope.store.manifest import Signature
from hookscope.text.encoding import Encoder

T = TypeVar("T")
Folder = TypeVar("Folder", bound=RunFolder)


class OpenModel(ModelSource):
    """A model for one call: its weights and tokenizer, the edits that are active on it, its engine and its run.

        opened = OpenModel(model, tokenizer, options, needs_head=True)
        rows = opened.rows(prompts)  # checks the input, without the weights
        scores = opened.attempt(lambda: opened.score(rows))

    The weights are loaded on the first use of `engine`, which lasts as long as `running` or `attempt` does.
    """

    def __init__(self, model: Model, tokenizer: Any, options: Options, needs_head: bool = False) -> None:
        if isinstance(model, str | Path):
            _refuse_edited(model)
        super().__init__(model, tokenizer, options)
        if needs_head:
            require_head(self.outline)
        self.date: datetime | None = None  # that chat templates get in a stored run
        self._is_stored, self._plan = False, options.plan

    @cached_property
    def edits(self) -> Sequence[Intervention]:
        """The interventions that the calling code has entered. All that this object computes is under them."""
        return active_interventions(self.outline)

    def sites(self, names: SiteNames = RESID, layers: Layers = None) -> Sites:
        """Find sites in the model, or refuse them. This loads no weights."""
        return Sites(vars(self).get("stack", self.outline), names, layers)

    def rows(self, prompts: Iterable[Prompt], also: Sequence[Intervention] = (), **how: Any) -> list[Row]:
        """Encode the prompts, and check them against the edits and `also`. `how` has further keywords of `Encoder`."""
        return Encoder(self, self.options, [*self.edits, *also], self.date, **how).rows(prompts)

    @property
    def tokenizer_if_any(self) -> Any:
        """The tokenizer, or None for a model that has none and so works on ids alone."""
        with suppress(HookscopeError):
            return self.tokenizer
        return None

    @property
    def end_tokens(self) -> list[int]:
        return end_tokens(self.outline.model, self.tokenizer)

    # A stored run

    @contextmanager
    def open_run(self, kind: type[Folder], out: str | Path | None, processes: Processes) -> Iterator[Folder | Any]:
        """Open the folder of a run that can be resumed, or give None where `out` is None. Nothing is written yet.

        A folder that holds another model's run, or one in doubt, is refused. From here on this model takes the run's
        date and its plan.
        """
        self.team.require_same(lambda: out is None, "values of out=")
        if out is None:
            yield None
            return
        if kind.HAS_PARTS or processes.size > 1:
            processes = processes.with_team(self.team)
        with kind(out, overwrite=self.options.overwrite, resume=True, processes=processes) as folder:
            self._is_stored = True
            self.date = folder.date({"model": self.description})
            self._plan = folder.failed_checks.plan_to_take(self.options.plan)
            yield folder

    @property
    def description(self) -> dict[str, Any]:
        """The model as a result names it. For a stored run, that takes a hash of every weight."""
        # While another thread runs the model, it is not as it came.
        with ModelLock.of(self.outline).held(), advice_where_full(self.outline):
            return self.exact_about if self._is_stored else self.about

    @property
    def edits_digest(self) -> str | None:
        """A hash of the edits, by which a resumed run notices others. A user's function may hold gigabytes."""
        return value_hash([edit.settings for edit in self.edits]) if self.edits else None

    @property
    def autocast(self) -> str | None:
        return fingerprints.autocast_dtype(input_device(self.stack))

    def signature(self, layer: int) -> Signature:
        """Run a fixed input up to `layer`. By the result, a resumed run notices that a loaded model has changed."""
        return {"values": self.engine.signature(layer, self.edits), "tolerance": 10 * tolerance(self.stack)}

    # The engine

    @contextmanager
    def running(self, frugal: bool = True) -> Iterator[None]:
        """Let `engine` be used within. `frugal` gives a few long rows small chunks, which save memory and cost time."""
        self._frugal = frugal
        with ExitStack() as self._held:
            self._held.callback(vars(self).pop, "engine", None)
            yield

    def attempt(self, work: Callable[[], T], frugal: bool = True) -> T:
        """Do `work` within `running`. If the block-wise plan fails a check, do it again on the padded plan.

        So `work` keeps nothing from an earlier try. A stored run's pieces never get here, since their run stops.
        """
        try:
            with self.running(frugal):
                return work()
        except Disproved as failure:
            message = (
                f"On this device {failure}, so hookscope does all of this call's work again on the padded plan, and "
                "keeps to that. Please run `hookscope check`, and report what it prints."
            )
        warnings.warn(message, DisprovedWarning, stacklevel=2)
        with self.running(frugal):
            return work()

    @cached_property
    def engine(self) -> Engine:
        return self._held.enter_context(Engine.on(self.stack, self._plan, self.options.chunk_tokens, self._frugal))

    def load(self) -> Engine:
        """Open the engine now, as before a progress bar, which is not to time the loading."""
        return self.engine

    @property
    def tokens_at_once(self) -> int:
        """How many tokens should go to the engine together, so that streamed weights are read once. Else 0."""
        if self.came_loaded or "stack" in vars(self):
            return streaming.tokens_at_once(self.stack)
        return streaming.TOKENS_AT_ONCE if self.options.stream_weights else 0

    def states(self, rows: list[Row], sites: Sites) -> dict[Key, Tensor]:
        """Compute the wanted tokens of one row after another, [vectors, width] for each site and layer."""
        return self.engine.states(rows, sites, self.edits)

    def run(self, work: Sequence[tuple[list[Row], Sink]], sites: Sites, advance: Advance, pooled: bool = False) -> None:
        """Compute several lists of rows, and hand each one's wanted tokens to its sink."""
        if jobs := [(rows, Readout(sites, sink, pooled)) for rows, sink in work if rows]:
            self.engine.run_all(jobs, self.edits, advance)

    def values(
        self, lists: list[list[Row]], sites: Sites, reader: Reader, advance: Advance
    ) -> list[dict[Key, list[np.ndarray]]]:
        """Compute `states` for several lists of rows, and keep only what `reader` makes of them on their device."""
        sinks = [ReadValues(vector_offsets(rows)[-1], reader) for rows in lists]
        self.run(list(zip(lists, sinks)), sites, advance)
        return [sink.drain() for sink in sinks]

    def in_windows(self, rows: Iterable[Row], vector_bytes: int, pooled: bool = False) -> Iterator[list[list[Row]]]:
        """Cut rows into windows, and give as many of those at a time as should go to `run` together.

        A row without wanted tokens is left out.
        """
        wanted = (row for row in rows if row.vectors(pooled))
        lists = (rows for window in windows(wanted, None, vector_bytes, pooled) for rows in window)
        return in_groups(lists, lambda rows: tokens_in([rows]), self.tokens_at_once)

    def score(self, rows: list[Row], more_edits: Sequence[Intervention] = (), advance: Advance = no_progress) -> Scores:
        return score_rows(self.engine, rows, [*self.edits, *more_edits], advance)

    def generate(self, rows: list[Row], new_tokens: int, **how: Any) -> list[Reply]:
        """Reply to each row, by default greedily. `how` has further keywords of `reply_to`."""
        return reply_to(self.engine, self.tokenizer_if_any, rows, new_tokens, self.edits, **how)


def _refuse_edited(name: str | Path) -> None:
    """An edit acts on one loaded model, and a name loads another."""
    path = Path(name).expanduser().resolve()
    if any(edited and Path(edited).resolve() == path for edited in edit_scope.edited_names()):
        raise HookscopeError(
            f"An edit is active on the model that was loaded from {name}, and this call would load it again, without "
            "the edit. Pass the model itself in place of its name, or make this call outside the edit's block."
        )
