"""`logit_lens`: what a model would say from each layer's states."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.directions import Direction, placed, without_zeros
from hookscope.analysis.lenses import Lens
from hookscope.analysis.lines import Lines
from hookscope.api.extraction import check_token_choice
from hookscope.api.opened import OpenModel
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.keywords import public
from hookscope.core.layers import Layers, format_layers, resolve_layers
from hookscope.core.memory import require_room
from hookscope.core.options import Options, Reading, check_count
from hookscope.core.positions import Span, Tokens
from hookscope.core.progress import Advance, bar, no_progress
from hookscope.core.rows import vector_offsets
from hookscope.core.sites import RESID, Site
from hookscope.data.reading import read_prompts
from hookscope.engine.head_readers import OWN_TOP, Ranks
from hookscope.engine.held_states import HeldStates
from hookscope.engine.logprobs import not_finite
from hookscope.engine.spill import Spill
from hookscope.model.loading import Model
from hookscope.store.activations import Activations
from hookscope.store.manifest import NAME
from hookscope.store.shards import SHARD_BYTES
from hookscope.store.vectors import read_vectors, require_run, require_states

_BLOCKS_IN_HEADS = 4  # about as long as all blocks take, for the bar
StatesAt = Callable[[int], tuple[Tensor, np.ndarray]]  # a layer's states, and the place of each line's among them


@public
def logit_lens(
    model: Model,
    acts: Any,
    answers: Iterable[Any] | None = None,
    *,
    tokens: str | int | None = None,
    layers: Layers = None,
    tokenizer: Any = None,
    top: int = 5,
    keep_logits: bool = False,
    chat: bool = False,
    spans: Iterable[Span] | None = None,
    **options: Reading,
) -> Lens:
    """Put each layer's states through the model's own final norm, head, scale and cap.

        lens = hookscope.logit_lens(model, ["The capital of France is"])
        lens.rank, lens.frame(), lens.plot()

    `acts` is prompts, as for `extract`, of which by default all tokens are read. Or it is a run, of which by default
    each row's last vector is read; `tokens` may then be "all", "after-first" or "last:N". Or it is a `Direction`, for
    the tokens that it promotes.

    Each row's answer is followed through the layers. It is text, whose first token counts (mind a leading space), or a
    token id; the default is each state's top token at the deepest layer. `keep_logits` keeps tokens × layers ×
    vocabulary numbers, so choose few.
    """
    check_count("top", top)
    if isinstance(acts, list | tuple) and any(isinstance(one, Activations) for one in acts):
        require_run(acts, "The lens")
    if isinstance(acts, str | Path) and os.path.isfile(Path(acts) / NAME):  # noqa: PTH113 (which takes any text)
        raise HookscopeError(f"The lens takes a run, and not its folder. Give it hookscope.load({str(acts)!r}).")
    settings = Options(chat=chat, tokens="all" if tokens is None else tokens, **options)
    lens = _Looking(OpenModel(model, tokenizer, settings, needs_head=True), answers, top, keep_logits)
    if isinstance(acts, Activations):
        return lens.at_run(acts, layers, Tokens.parse("last" if tokens is None else tokens))
    if isinstance(acts, Direction):
        return lens.at_direction(acts, layers)
    if isinstance(acts, Tensor) and acts.is_floating_point():
        raise HookscopeError("The lens takes a vector as a direction: hookscope.Direction({layer: vector}).")
    check_token_choice(settings, spans is not None or settings.span_column is not None)
    return lens.at_prompts(acts, layers, spans)


class _Looking:
    """One call. Its lines go through the head some at a time, from the deepest layer, whose top token is followed."""

    def __init__(self, opened: OpenModel, answers: Iterable[Any] | None, top: int, keeps_logits: bool) -> None:
        self._opened, self._answers, self._keeps_logits = opened, answers, keeps_logits
        self._top, self._arrays = min(top, opened.spec.vocabulary or top), list[np.ndarray]()

    def at_prompts(self, data: Any, layers: Layers, spans: Iterable[Span] | None) -> Lens:
        opened, choice = self._opened, Tokens.parse(self._opened.options.tokens)
        if choice.pooled:
            raise HookscopeError(
                f"The lens reads single tokens. For tokens={choice.name!r}, give it what extract gave."
            )
        rows = opened.rows(read_prompts(data, opened.options, spans=spans), takes_images=True, names_roles=True)
        if not (offsets := vector_offsets(rows))[-1]:
            raise HookscopeError(f"No row has tokens={choice.name!r}. Choose other tokens.")
        self._start(resolve_layers(layers, opened.outline.depth), offsets)

        def compute() -> None:
            opened.engine.require_head_on_stream()
            sites, lines, tokens = (
                opened.sites(RESID, self._layers),
                int(offsets[-1]),
                sum(len(row.ids) for row in rows),
            )
            total = lines * len(self._layers) + _BLOCKS_IN_HEADS * tokens
            with bar(opened.options.progress, "Reading", total, "states") as advance:
                for windows in opened.in_windows(rows, 0):
                    with Spill() as spill:
                        held = [HeldStates(spill) for _ in windows]
                        opened.run(list(zip(windows, held)), sites, lambda done: advance(_BLOCKS_IN_HEADS * done))
                        for window, states in zip(windows, held):
                            own = slice(offsets[window[0].number], offsets[window[-1].number + 1])
                            self._read(own, partial(_popped, states), advance)

        opened.attempt(compute)
        return self._lens(
            Lines.of_rows(rows, opened.tokenizer_if_any) if choice.ragged or offsets[-1] < len(rows) else None
        )

    def at_run(self, acts: Activations, layers: Layers, choice: Tokens) -> Lens:
        opened = self._opened
        if RESID not in acts.sites:
            raise HookscopeError(
                f"The lens reads the site 'resid', and these states have only {listing(acts.sites)}. "
                "Extract them again with sites='resid'."
            )
        wanted, held = resolve_layers(layers, acts.manifest["model"]["depth"]), acts.layers_of(RESID)
        if not set(wanted) & set(held):
            raise HookscopeError(f"None of these layers was captured. This run has {format_layers(held)}.")
        chosen, stored, width = (
            _chosen_vectors(acts, choice),
            acts.offsets.numpy(),
            acts.manifest["sites"][RESID]["width"],
        )
        offsets = np.searchsorted(chosen, stored)
        self._start([layer for layer in held if layer in wanted], offsets)
        require_states(acts, opened.identity, "The lens")
        shards = stored[1:] * 4 * width // SHARD_BYTES  # about one is held at a time
        with opened.running():
            dtype = self._dtype_of_stream(width, f"These states are from {acts.manifest['model']['name']}. Give that.")

            def states_at(rows: np.ndarray, places: np.ndarray, layer: int) -> tuple[Tensor, np.ndarray]:
                states = torch.from_numpy(read_vectors(acts, (RESID, layer), rows)).to(dtype)
                opened.engine.model.require_same_rows([], states)
                return states, places

            with bar(opened.options.progress, "Reading", len(chosen) * len(self._layers), "states") as advance:
                for rows in np.split(np.arange(len(acts)), np.flatnonzero(np.diff(shards)) + 1):
                    own = slice(offsets[rows[0]], offsets[rows[-1] + 1])
                    self._read(own, partial(states_at, rows, chosen[own] - stored[rows[0]]), advance)
        has_several = acts.manifest["ragged"] and choice.ragged
        lens = self._lens(Lines.of_run(acts, chosen, opened.tokenizer_if_any) if has_several else None)
        lens.left_out = int(stored[-1]) - len(chosen)
        return lens

    def at_direction(self, direction: Direction, layers: Layers) -> Lens:
        opened = self._opened
        direction = without_zeros(placed(direction, opened.outline.depth).at(layers))
        if not Site(direction.site).may_be_in_stream:
            raise HookscopeError(f"The lens reads what is in the stream, and this direction is of {direction.site!r}.")
        self._start(list(direction), np.arange(2))
        with opened.running():
            for vector in direction.values():
                dtype = self._dtype_of_stream(len(vector), "Find the direction in this one.")
            states = {layer: vector.detach().cpu().to(dtype)[None] for layer, vector in direction.items()}
            opened.engine.model.require_same_rows([], states)
            self._read(slice(0, 1), lambda layer: (states[layer], np.arange(1)), no_progress)
        return replace(self._lens(None), _of_direction=True)

    def _dtype_of_stream(self, width: int, otherwise: str) -> torch.dtype:
        engine = self._opened.engine
        engine.require_head_on_stream()
        proof = engine.proof(engine.last_layer)
        if width not in proof.widths.values():
            raise HookscopeError(f"The width {width} is that of another model. {otherwise}")
        return proof.dtype

    def _start(self, layers: Sequence[int], offsets: np.ndarray) -> None:
        """Check the answers and the room, which needs no weights."""
        self._layers, self._offsets, rows = list(layers), offsets, len(offsets) - 1
        firsts = np.full(rows, OWN_TOP) if self._answers is None else _first_tokens(self._opened, self._answers, rows)
        self._given = np.repeat(firsts, np.diff(offsets))
        size = 12 * self._top + 12 + 4 * (self._opened.spec.vocabulary or 0) * self._keeps_logits
        what, less = ("logits", "leave out keep_logits") if self._keeps_logits else ("top tokens", "lower top=")
        require_room(
            size * len(self._given) * len(layers),
            f"The {what} of {len(self._given):,} states at {len(layers)} layers",
            f"Choose fewer with tokens= or layers=, or {less}.",
        )

    def _read(self, lines: slice, states_at: StatesAt, advance: Advance) -> None:
        engine, followed = self._opened.engine, self._given[lines]
        for place, layer in reversed(list(enumerate(self._layers))) if len(followed) else ():
            states, places = states_at(layer)
            engine.model.require_same_rows([], places, followed, self._top, self._keeps_logits, layer)
            values = Ranks(engine, self._top, self._keeps_logits).read_all(states, places, followed[:, None], advance)
            top_ids, _, logprob, *_ = values
            if (undefined := np.isnan(logprob[:, 0])).any():
                raise not_finite(int(np.searchsorted(self._offsets, lines.start + undefined.argmax(), "right")) - 1)
            followed = np.where(followed == OWN_TOP, top_ids[:, 0], followed)
            shape = len(self._given), len(self._layers)
            self._arrays = self._arrays or [np.empty((*shape, kind.shape[1]), kind.dtype) for kind in values]
            for whole, kind in zip(self._arrays, values):
                whole[lines, place] = kind

    def _lens(self, lines: Lines | None) -> Lens:
        top_ids, top_logprobs, logprob, rank, *logits = self._arrays
        answers = np.where(self._given == OWN_TOP, top_ids[:, -1, 0], self._given)
        tokenizer, kept = self._opened.tokenizer_if_any, torch.from_numpy(logits[0]) if logits else None
        return Lens(
            self._layers, top_ids, top_logprobs, answers, logprob[..., 0], rank[..., 0], tokenizer, kept, 0, lines
        )


def _popped(held: HeldStates, layer: int) -> tuple[Tensor, np.ndarray]:
    return held.pop((RESID, layer))


def _chosen_vectors(acts: Activations, choice: Tokens) -> np.ndarray:
    offsets = acts.offsets.numpy()
    chosen = np.arange(offsets[-1])
    if choice.name.startswith("last"):
        firsts = [start + choice.range(stop - start)[0] for start, stop in zip(offsets, offsets[1:])]
        chosen = chosen[chosen >= np.repeat(firsts, np.diff(offsets))]
    elif choice.name == "after-first" and "position" in (known := acts.vectors()):
        chosen = chosen[known["position"] > 0]
    elif not choice.whole_row and choice.name != acts.manifest["tokens"]:
        raise HookscopeError(
            f"Of a run, the lens reads the tokens all, after-first, last or last:N. For {choice.name!r}, extract "
            "with that choice."
        )
    if not len(chosen):
        raise HookscopeError("This run holds only its rows' first tokens. Choose tokens='all'.")
    return chosen


def _first_tokens(opened: OpenModel, answers: Iterable[Any], rows: int) -> np.ndarray:
    answers = [answers] * rows if isinstance(answers, str | int) else list(answers)
    if len(answers) != rows:
        raise HookscopeError(f"There are {len(answers)} answers for {rows} rows. Give one for each.")
    firsts = []
    for row, answer in enumerate(answers):
        ids = np.ravel(_tokens_of(opened.tokenizer, answer, row) if isinstance(answer, str) else answer)
        if not len(ids) or ids.dtype.kind not in "iu" or not 0 <= ids[0] < (opened.spec.vocabulary or np.inf):
            raise HookscopeError(f"Row {row}: the answer {answer!r:.60} is empty, or neither text nor a token's id.")
        firsts.append(int(ids[0]))
    return np.array(firsts, np.int64)


def _tokens_of(tokenizer: Any, answer: str, row: int) -> list[int]:
    """As within a text: at its start, a SentencePiece tokenizer would add a space."""
    before, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", f"\n{answer}"))
    ids = both[len(before) :] if both[: len(before)] == before else tokenizer.encode(answer, add_special_tokens=False)
    if answer.strip() and ids and not tokenizer.decode(ids[:1]).strip():
        raise HookscopeError(
            f"Row {row}: the first token of the answer {answer!r:.60} is only its space, which says nothing of it. "
            "End the prompt with the space and leave it off the answer, or give a token's id."
        )
    return ids
