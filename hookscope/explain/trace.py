"""`trace`: patch one state at a time from one prompt into another, and see what the answer gains."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.options import Options, Running
from hookscope.core.positions import Range, Span, Tokens, is_pair
from hookscope.core.progress import bar
from hookscope.core.rows import Row
from hookscope.core.sites import BRANCHES
from hookscope.engine.engine import Engine
from hookscope.engine.logprobs import score_rows
from hookscope.hooks.edits import StateEdit
from hookscope.hooks.harness import active_interventions
from hookscope.hooks.sites import Sites
from hookscope.model.head import require_head
from hookscope.model.loading import Model, Source
from hookscope.text.encoding import Encoder
from hookscope.text.prompts import Prompt
from hookscope.text.texts import common_start, token_labels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Trace:
    """What `trace` gives. `logprob`, [layers, tokens], is the answer's after the target with that one state patched."""

    logprob: np.ndarray
    layers: list[int]
    positions: list[int]  # of the patched tokens in the target
    tokens: list[str]  # the same as text
    source_logprob: float  # of the answer after each prompt as it is
    target_logprob: float
    site: str
    plan: str = ""  # that ran, as in `Scores`

    @property
    def restored(self) -> np.ndarray:
        """[layers, tokens]: 0 is the target's log-probability and 1 the source's."""
        return (self.logprob - self.target_logprob) / ((self.source_logprob - self.target_logprob) or np.nan)

    def __repr__(self) -> str:
        layer, token = np.unravel_index(np.abs(self.logprob - self.target_logprob).argmax(), self.logprob.shape)
        return (
            f"<Trace of {self.site}: {len(self.layers)} layers × {len(self.tokens)} tokens; source "
            f"{self.source_logprob:.2f}, target {self.target_logprob:.2f}, at most {self.logprob[layer, token]:.2f} "
            f"with {self.tokens[token]!r} patched at layer {self.layers[layer]}>"
        )

    def frame(self) -> "pd.DataFrame":
        """A row for each layer and token: layer, position, token, logprob, restored."""
        import pandas as pd

        cells = [(layer, *token) for layer in self.layers for token in zip(self.positions, self.tokens)]
        table = pd.DataFrame(cells, columns=["layer", "position", "token"])
        return table.assign(logprob=self.logprob.ravel(), restored=self.restored.ravel())

    def plot(self) -> "Figure":
        """A heat map of tokens by layers."""
        from hookscope.analysis.plots import heat_map, literal, new_axes

        axes = new_axes(7, min(12, 1.6 + 0.2 * len(self.tokens)))
        heat_map(axes, (self.logprob - self.target_logprob).T, "Nats that the answer gains")
        rows, columns = range(0, len(self.tokens), len(self.tokens) // 60 + 1), range(len(self.layers))
        axes.set_yticks(rows, [literal(repr(self.tokens[n]), 24) for n in rows], size=8)
        axes.set_xticks(shown := columns[:: len(columns) // 12 + 1], [self.layers[n] for n in shown])
        axes.set_xlabel(f"Layer at which {self.site} is patched")
        return axes.figure


@public
def trace(
    model: Model,
    source: Any,
    target: Any,
    answer: Any,
    tokens: str = "all",
    site: str = "resid",
    *,
    spans: Span | Sequence[Span] | None = None,
    layers: Layers = None,
    tokenizer: Any = None,
    chat: bool = False,
    **options: Unpack[Running],
) -> Trace:
    """Activation patching: the answer's log-probability after `target`, with one state at a time from `source`.

        traced = hookscope.trace(model, "Paris is in", "Madrid is in", " France")
        traced.logprob, traced.plot()

    `tokens` is "all", for prompts of equal length; "last" or "last:N"; or "span" or "span-last", with `spans`: one
    for both prompts, or the source's and the target's. `site` is "resid", or "attn" or "mlp", which start at layer 1.
    `model`, the prompts and the `options` that apply are as for `extract`.
    """
    choice = Tokens.parse(tokens, ("all", "last", "span", "span-last"))
    choice.check_spans(spans is not None)
    if site not in ("resid", *BRANCHES):
        raise HookscopeError(f"trace patches the site 'resid', 'attn' or 'mlp', not {site!r}.")
    settings = Options(chat=chat, tokens=choice.name, **options)
    opened = Source(model, tokenizer, settings)
    require_head(opened.outline)
    Sites(opened.outline, site, layers)
    if active_interventions(opened.outline):
        raise HookscopeError("trace makes edits of its own. Call it outside steer, patch and knock_out.")
    prompts = zip((source, target), ("The source", "The target"), _two_spans(spans))
    answer = "" if answer is None else answer
    donor, row = Encoder(opened, settings).rows(Prompt(text, place, {}, span, answer) for text, place, span in prompts)
    taken, patched = _paired_tokens(choice, donor, row)

    with Engine.on(opened.stack, settings.plan, settings.chunk_tokens, frugal=False) as engine:
        sites = Sites(opened.stack, site, layers)
        states = engine.states([replace(donor, wanted=taken)], sites)
        # Before the prompts first differ, their states are the same and a patch changes nothing.
        unchanged = common_start(donor.ids, row.ids) if taken == patched else 0
        cells, edits = _edits(states, patched, unchanged, row, opened.stack.depth)
        rows = [row.variant(n) for n in range(len(cells) + 1)] + [donor.variant(len(cells) + 1)]
        with bar(settings.progress, "Patching", sum(len(one.ids) for one in rows), "tokens") as advance:
            *found, plain, donors = score_rows(engine, rows, edits, advance).logprob.tolist()
    held = [layer for _, layer in sites.keys]
    logprob = np.full((len(held), patched[1] - patched[0]), plain)
    for (layer, position), value in zip(cells, found):
        logprob[held.index(layer), position - patched[0]] = value
    ids = row.ids[slice(*patched)].tolist()
    texts = list(map(str, ids))
    with suppress(HookscopeError):  # ids need no tokenizer
        texts = token_labels(opened.tokenizer, ids)
    return Trace(logprob, held, list(range(*patched)), texts, donors, plain, site, engine.plan)


def _two_spans(spans: Any) -> Sequence[Any]:
    if spans is None or isinstance(spans, str) or is_pair(spans):
        return [spans, spans]
    if not isinstance(spans, Sequence) or len(spans) != 2:
        raise HookscopeError(
            f"spans= is one span for both prompts, or the source's and the target's, not {spans!r:.60}."
        )
    return spans


def _paired_tokens(choice: Tokens, donor: Row, row: Row) -> tuple[Range, Range]:
    taken, patched = (choice.range_in_prompt(one.prompt_length, one.span) for one in (donor, row))
    counts = [stop - start for start, stop in (taken, patched)]
    if counts[0] != counts[1] or min(counts) < 1:
        what = "prompts" if choice.name == "all" else "spans" if choice.needs_span else "choices"
        raise HookscopeError(
            f"tokens={choice.name!r} pairs the tokens in order, so it needs {what} of equal length, but the source "
            f"has {counts[0]} tokens and the target {counts[1]}. Use tokens='last', or 'span-last' with spans=."
        )
    return taken, patched


def _edits(
    states: dict[tuple[str, int], torch.Tensor], patched: Range, unchanged: int, row: Row, depth: int
) -> tuple[list[tuple[int, int]], list[StateEdit]]:
    """The layer and position of each patch that can change the answer, and an edit for each layer's patches."""
    cells, edits = list[tuple[int, int]](), []
    for (site, layer), values in states.items():
        # After the last block's attention, no token reads an earlier one.
        first = max(patched[0], unchanged, row.prompt_length - 1 if layer == depth else 0)
        if positions := range(first, patched[1]):
            edit = StateEdit(
                layer=layer,
                site=site,
                operation="replace",
                values=values[first - patched[0] :],
                tokens=Tokens("span"),
                spans=[(position, position + 1) for position in positions],
                per_row=True,
                rows=range(len(cells), len(cells) + len(positions)),
            )
            edits.append(edit)
            cells += [(layer, position) for position in positions]
    return cells, edits
