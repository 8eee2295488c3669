"""Turn the tokens that a model generates into replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row
from hookscope.engine.engine import Engine
from hookscope.engine.generation import Choose, generate_rows, greedy
from hookscope.engine.watched import Watched
from hookscope.hooks.interventions import Intervention
from hookscope.pages.html import render
from hookscope.text.replies import ReplyReader


def _of_probes(empty: Any) -> Any:
    return field(default_factory=empty, compare=False, repr=False)


@dataclass
class Reply:
    """What `hookscope.generate` gives for one prompt."""

    text: str  # without the thought, and up to a stop string; empty where there is no tokenizer
    ids: list[int]  # all that was generated, but for the end token
    cut_off: bool  # by `max_new_tokens`, or by the model's limit
    thought: str = ""
    still_thinking: bool = False  # it ended inside its thought, and so has no answer
    plan: str = field(default="", compare=False)  # that the prompt took: "block-wise" or "padded"
    decoder: str = field(default="", compare=False)  # from the fastest: "tree", "cache", "cache-alone" or "rerun"
    as_text: tuple[str, ...] = field(default=(), compare=False)  # what the prompt's template had no place for
    readings: dict[str, np.ndarray] = _of_probes(dict)  # by a probe's name, [ids, classes]; for a number, [ids, 1]
    classes: dict[str, list[Any] | None] = _of_probes(dict)  # by a probe's name, what its readings' columns are
    tokens: list[str] = _of_probes(list)  # with probes, the text of each of `ids`

    def _repr_html_(self) -> str | None:
        return render("api/reply.html", reply=self) if self.readings and self.ids else None


def reply_to(
    engine: Engine,
    tokenizer: Any,
    rows: list[Row],
    new_tokens: int,
    interventions: Sequence[Intervention] = (),
    stops: Sequence[str] = (),
    choose: Choose = greedy,
    advance: Advance = no_progress,
    watched: Watched | None = None,
    ends_on: Callable[[Row, int], bool] = lambda _row, _token: False,
    batch_size: int | None = None,
) -> list[Reply]:
    readers = {id(row): ReplyReader(tokenizer, row) for row in rows}

    def has_stopped(row: Row, ids: list[int]) -> bool:
        return ends_on(row, ids[-1]) or (bool(stops) and readers[id(row)].has_reached(stops, ids))

    ends, replies = end_tokens(engine.model.stack.model, tokenizer), []
    made = generate_rows(
        engine, rows, new_tokens, ends, interventions, choose, has_stopped, advance, watched, batch_size
    )
    for row, found in zip(rows, made):
        split = readers[id(row)].read(found.ids)
        end = min((split.answer.index(stop) for stop in stops if stop in split.answer), default=None)
        said = split.answer[:end], found.ids, found.cut_off, split.thought, split.unfinished
        replies.append(Reply(*said, found.plan, found.decoder, row.as_text))
    return replies


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    config = getattr(model, "generation_config", None) or getattr(model, "config", None)
    named = [getattr(owner, "eos_token_id", None) for owner in (config, tokenizer)]
    return sorted({int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)})
