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
from hookscope.pages.shading import Panel, Shaded, notebook_view, tint
from hookscope.text.replies import ReplyReader


def _for_each_token(empty: Any) -> Any:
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
    # Of each of `ids`, as the model gives it under any edit, before a temperature, `top_k` or `top_p`.
    logprobs: np.ndarray = _for_each_token(lambda: np.empty(0))
    readings: dict[str, np.ndarray] = _for_each_token(dict)  # by a reader's name, [ids, classes or units]
    classes: dict[str, list[Any] | None] = _for_each_token(dict)  # by a probe's name, what its readings' columns are
    tokens: list[str] = _for_each_token(list)  # with probes, the text of each of `ids`

    def _repr_html_(self) -> str | None:
        return notebook_view("", list(map(self._panel, self.readings))) if self.readings and self.ids else None

    def _panel(self, name: str) -> Panel:
        readings = self.readings[name]
        if classes := self.classes[name]:
            sureness = (readings.max(1) - 1 / len(classes)) / (1 - 1 / len(classes))
            legend = [piece for n, one in enumerate(classes) for piece in (Shaded(str(one), tint(1, n)), Shaded(" "))]
            legend.append(Shaded("The surer the probe, the deeper the colour."))
            colours = list(map(tint, sureness, readings.argmax(1)))
            notes = [", ".join(f"{one}: {share:.2f}" for one, share in zip(classes, line)) for line in readings]
        else:
            values = readings[:, column := int(np.ptp(readings, 0).argmax())]
            low, high, which = (
                values.min(),
                values.max(),
                f"column {column}, which varies most, " * (readings.shape[1] > 1),
            )
            legend = [Shaded(f"{which}from {low:.3g} to "), Shaded(f"{high:.3g}", tint(1))]
            colours, notes = (
                [tint((one - low) / ((high - low) or 1)) for one in values],
                [f"{one:.3g}" for one in values],
            )
        return Panel(name, legend, list(map(Shaded, self.tokens, colours, notes)))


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
        replies.append(Reply(*said, found.plan, found.decoder, row.as_text, np.array(found.logprobs)))
    return replies


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    config = getattr(model, "generation_config", None) or getattr(model, "config", None)
    named = [getattr(owner, "eos_token_id", None) for owner in (config, tokenizer)]
    return sorted({int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)})
