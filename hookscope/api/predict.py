"""`predict`: what a model expects at each token, and where another model or an edit expects otherwise."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from hookscope.analysis.lines import UNKNOWN, Lines
from hookscope.analysis.predictions import Predictions
from hookscope.api.extraction import check_token_choice
from hookscope.api.opened import OpenModel
from hookscope.api.variants import Variants
from hookscope.core.edit_scope import ModelEdit
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.memory import require_room
from hookscope.core.options import Options, Reading, check_count
from hookscope.core.positions import READABLE, Span, Tokens
from hookscope.core.progress import Advance, bar
from hookscope.core.rows import Row, vector_offsets
from hookscope.data.reading import read_prompts
from hookscope.engine.head_readers import Predicted, Versus
from hookscope.engine.logprobs import not_finite
from hookscope.model.head import head_weights_held
from hookscope.model.loading import Model

_SHARE_OF_HEAD = 0.25  # of the time, for the bar


@public
def predict(
    model: Model,
    data: Any,
    tokens: str | int = "all",
    top: int = 5,
    versus: ModelEdit | Model | None = None,
    *,
    tokenizer: Any = None,
    chat: bool = False,
    spans: Iterable[Span] | None = None,
    **options: Reading,
) -> Predictions:
    """How well the model foresaw each token, and what it expected most.

        found = hookscope.predict(model, ["The capital of France is Paris."])
        found.frame(), found.loss, found.plot()

    A line is about the prediction of its token, from the state before it, so a row's first token has none, nor have
    an image's. With `tokens="all"`, a last line without a token says what would come next; "next" gives that line
    alone. The other choices are those of `extract`, but for "last" and means. So are `data` and the `options`.

    `versus` is an edit of this model, or another model with the same vocabulary. Each line then also has that one's
    log-probability and top token, and KL(this model ‖ that). The work before an edit is done once.
    """
    check_count("top", top)
    settings = Options(chat=chat, tokens=_token_choice(tokens), **options)
    check_token_choice(settings, spans is not None or settings.span_column is not None)
    opened = OpenModel(model, tokenizer, settings, needs_head=True)
    edit = _edit_of(opened, versus)
    other = None if versus is None or edit else _other_model(opened, versus)
    prompts = (replace(prompt, goes_on=True) for prompt in read_prompts(data, settings, spans=spans))
    also = edit.interventions if edit else other.edits if other else ()
    rows = opened.rows(prompts, also, takes_images=True, names_roles=True)
    for row in rows:
        if tokens != "next":
            is_text = row.ids[row.wanted_tokens] != (opened.image_token if row.images else UNKNOWN)
            before = row.wanted_positions[(row.wanted_positions > 0) & is_text] - 1
            row.want(np.append(before, len(row.ids) - 1) if tokens == "all" else before)
        if other and row.images and other.image_token != opened.image_token:
            raise HookscopeError(
                f"Row {row.number} has an image, which the model of versus= does not take as this one does."
            )
        if other and len(row.ids) > (other.spec.context_length or len(row.ids)):
            raise HookscopeError(
                f"Row {row.number} has {len(row.ids):,} tokens, and the model of versus= takes "
                f"{other.spec.context_length:,}. Give that as max_length=, with truncate=."
            )
    top, count = min(top, opened.spec.vocabulary or top), int(vector_offsets(rows)[-1])
    if not count:
        raise HookscopeError(
            "No row has a chosen token but its first and those of images, which nothing predicts. Choose others."
        )
    remedy = "Give a smaller top=, fewer rows, or fewer tokens, as with tokens='assistant'."
    require_room(count * (12 * top + 80), f"The top {top:,} predictions at {count:,} tokens", remedy)
    lines = Lines.of_rows(rows, opened.tokenizer_if_any, ahead=1)

    def compute() -> Predictions:
        opened.load()  # before the other, which ends first: each engine restores the gradient mode that it found
        with ExitStack() as held:
            if other:
                held.enter_context(other.running())
                other.load()
            advance = held.enter_context(
                bar(settings.progress, "Predicting", sum(len(row.ids) for row in rows), "tokens")
            )
            values = _values(opened, edit, other, rows, lines, top, advance)
            return _predictions(values, rows, lines, opened.engine.plan)

    with edit or ExitStack():  # so that the engine knows of it. `opened.edits` stay those of the calling code
        return opened.attempt(compute, frugal=False)  # the head's slices take as much as larger chunks do


def _token_choice(tokens: str | int) -> str | int:
    if tokens == "last":
        raise HookscopeError(
            "For predict, tokens='last' could mean two things. tokens='next' says what comes after a row, and "
            "tokens='last:1' how well its last token was foreseen."
        )
    choices = (
        "next",
        *(name for name in READABLE if name not in ("last", "image", "generated") and "mean" not in name),
    )
    if str(tokens).endswith(("mean", "turns")):
        raise HookscopeError(
            f"predict has a line for each token, and no means as with tokens={tokens!r}. `loss` has each row's mean, "
            "and frame().groupby(['row', 'message']) gives each message's."
        )
    return "last" if Tokens.parse(tokens, choices).name == "next" else tokens


def _edit_of(opened: OpenModel, versus: Any) -> ModelEdit | None:
    if not isinstance(versus, ModelEdit):
        return None
    if versus.model != opened.outline.key:
        raise HookscopeError(
            "The edit in versus= is of another model. Give predict the loaded model that it was made for."
        )
    return versus


def _other_model(opened: OpenModel, versus: Any) -> OpenModel:
    if not isinstance(versus, nn.Module | str | Path):
        raise HookscopeError(f"versus= is an edit, such as steer(...) gives, or another model, not {versus!r:.60}.")
    options = replace(opened.options, revision=None, blocks=None)
    if isinstance(versus, nn.Module):
        options = replace(options, dtype=None, device=None, stream_weights=False, tensor_parallel=None)
    other, remedy = OpenModel(versus, None, options, needs_head=True), "Call predict for each, and compare their loss."
    if (sizes := (opened.spec.vocabulary, other.spec.vocabulary))[0] != sizes[1]:
        raise HookscopeError(f"The two models differ in their vocabulary: {sizes[0]} and {sizes[1]} tokens. {remedy}")
    if opened.tokenizer_if_any is not None and other.tokenizer_if_any is not None:
        first, second = ({id: token for token, id in one.tokenizer.get_vocab().items()} for one in (opened, other))
        if differing := [id for id in sorted(first.keys() & second.keys()) if first[id] != second[id]]:
            id = differing[0]
            raise HookscopeError(
                f"The two models differ in their vocabulary: token {id} is {first[id]!r} to one and {second[id]!r} to "
                f"the other. {remedy}"
            )
    return other


def _values(
    opened: OpenModel,
    edit: ModelEdit | None,
    other: OpenModel | None,
    rows: list[Row],
    lines: Lines,
    top: int,
    advance: Advance,
) -> list[np.ndarray]:
    """Compute a group of rows' last states on each side, and put them through the heads."""
    variants = Variants(opened, len(rows), [edit.interventions] if edit else [])
    rows, values = [row for row in rows if row.vectors(pooled=False)], list[np.ndarray]()
    opened.engine.model.require_same_rows([], top)

    def through_blocks(tokens: float) -> None:
        advance(tokens * (1 - _SHARE_OF_HEAD) / (2 if other else 1))

    of_other = Variants(other, lines.rows).last_states(rows, through_blocks) if other else None
    for group, states, (places, *others) in variants.last_states(rows, through_blocks):
        numbers = np.concatenate([np.arange(*lines.offsets[row.number :][:2]) for row in group])
        versus = Versus(opened.engine, states) if edit else None
        if other and of_other:
            _, other_states, (other_places,) = next(of_other)
            versus, others = Versus(other.engine, other_states), [other_places]
        share = _SHARE_OF_HEAD * sum(len(row.ids) for row in group) / len(numbers)
        with head_weights_held(other.stack) if other else ExitStack():
            found = Predicted(opened.engine, top, versus).read_all(
                states,
                places,
                np.column_stack([lines.token_id[numbers], *others]),
                lambda done, share=share: advance(share * done),  # type: ignore[misc]
            )
        values = values or [np.empty((len(lines), kind.shape[1]), kind.dtype) for kind in found]
        for whole, kind in zip(values, found):
            whole[numbers] = kind
    return values


def _predictions(values: list[np.ndarray], rows: list[Row], lines: Lines, plan: str) -> Predictions:
    top_ids, top_logprobs, *single = values
    logprob, rank, *versus, entropy = (kind[:, 0] for kind in single)
    if (undefined := np.isnan(versus[-1] if versus else logprob)).any():
        raise not_finite(int(lines.row[undefined.argmax()]))
    at_end = lines.token_id == UNKNOWN
    logprob[at_end], rank[at_end] = np.nan, 0
    found = Predictions(top_ids, top_logprobs, logprob, rank, entropy, [row.record for row in rows], plan, lines)
    if versus:
        found.top_ids_versus, found.logprob_versus, found.kl = versus
        versus[1][at_end] = np.nan
    return found
