"""`read`: a reader's values at every token, without keeping the states."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hookscope.analysis.lines import Lines
from hookscope.analysis.readings import Readings
from hookscope.api.extraction import check_token_choice
from hookscope.api.features import FeatureReader
from hookscope.api.opened import OpenModel
from hookscope.api.readers import reader_of
from hookscope.api.unit_readers import UnitReader
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Key, Layers
from hookscope.core.memory import require_room
from hookscope.core.options import Options, Reading, check_count
from hookscope.core.positions import Pick, Span, Tokens
from hookscope.core.progress import bar
from hookscope.core.rows import Row, vector_offsets
from hookscope.data.reading import read_prompts
from hookscope.hooks.readers import ReadValues, Values
from hookscope.model.loading import Model


@public
def read(
    model: Model,
    data: Any,
    reader: Any,
    tokens: str | int = "all",
    top: int | None = None,
    *,
    site: str | None = None,
    layer: Layers = None,
    tokenizer: Any = None,
    chat: bool = False,
    spans: Iterable[Span] | None = None,
    **options: Reading,
) -> Readings:
    """Read each token's state as it leaves its block, and keep only the values.

        found = hookscope.read(model, texts, probe)
        found = hookscope.read(model, texts, lambda states: states.norm(dim=-1), layer=12)
        found.frame(), found.plot()

    `reader` is a `Probe`, for its log-odds or its quantity; a `Direction`, or a vector with `layer`, for the state's
    component along its unit vector; an `Autoencoder`, for its features; a list of neurons, such as ["3.42"]; or a
    function. That gets the states of `site` at `layer` (default: "resid" at all), as `edit`'s does, and gives [tokens]
    or [tokens, n]. It must treat each token by itself.

    `top` keeps only each token's largest values, by default 10 for an autoencoder. Where `tokens` ends in "mean" or
    "-turns", the values are averaged. `data`, `tokens` and the `options` are as for `extract`.
    """
    if top is not None:
        check_count("top", top)
    settings = Options(chat=chat, tokens=tokens, **options)
    check_token_choice(settings, spans is not None or settings.span_column is not None)
    opened, pooled = OpenModel(model, tokenizer, settings), Tokens.parse(tokens).pooled
    units = reader_of(opened, reader, site, layer)
    top = top or units.default_top
    rows = opened.rows(read_prompts(data, settings, spans=spans), takes_images=True, names_roles=True)
    if not (count := int(vector_offsets(rows, pooled)[-1])):
        raise HookscopeError(f"No row has tokens={tokens!r}. Choose other tokens.")
    _require_room(units, count, top)
    lines = Lines.of_rows(rows, opened.tokenizer_if_any, pooled)

    def compute() -> Readings:
        opened.load()
        units.prepare()
        _require_room(units, count, top)  # again, since only now a function's units are known
        layers, names = units.columns
        values = np.empty((count, min(top or len(names), len(names))), np.float32)
        places, done = np.empty(values.shape, np.int32) if top else None, 0
        held = 4 * len(names) if pooled or not top else 12 * top * len(units.keys)  # bytes for a line
        with bar(settings.progress, "Reading", sum(len(row.ids) for row in rows), "tokens") as advance:
            for windows in opened.in_windows(rows, held, pooled):
                sinks = [_WindowValues(window, units, pooled, top) for window in windows]
                units.run(windows, [*sinks], pooled, advance)
                for found, chosen in (sink.finished() for sink in sinks):
                    values[done : done + len(found)] = found
                    if places is not None and chosen is not None:
                        places[done : done + len(found)] = chosen
                    done += len(found)
        if (undefined := np.isnan(values).any(1)).any():
            raise not_a_number(int(lines.row[undefined.argmax()]))
        records, plan = [row.record for row in rows], opened.engine.plan
        readings = Readings(values, layers, names, places, records, plan, lines, units.what, units.is_sparse)
        if isinstance(units, FeatureReader):
            units.require_fit()
            readings.explained_variance, readings.l0 = units.fit.explained_variance, units.fit.l0
        return readings

    return opened.attempt(compute)


def not_a_number(row: int) -> HookscopeError:
    return HookscopeError(
        f"Row {row} has a value that is not a number. Check the reader, the model's weights and any edit; float16 "
        "overflows on large activations."
    )


def _require_room(reader: UnitReader, lines: int, top: int | None) -> None:
    units = sum(map(len, reader.units.values()))
    each = min(top or units, units)
    remedy = "Keep each token's largest with top=, or read fewer layers, rows or tokens."
    require_room(lines * (each * (8 if top else 4) + 40), f"{each:,} values at each of {lines:,} tokens", remedy)


class _WindowValues(ReadValues):
    """The values of one window's rows. Of a single token's, only the `top` largest are ever kept."""

    def __init__(self, rows: list[Row], reader: UnitReader, pooled: bool, top: int | None) -> None:
        super().__init__(int(vector_offsets(rows, pooled)[-1]), reader)
        self._units, self._top, self._cuts_early = reader, top, top is not None and not pooled

    def take(self, key: Key, pick: Pick, values: Values) -> None:
        if self._top and self._cuts_early:
            values = list(self._units.finished(values[0]).topk(min(self._top, values[0].shape[1])))
        super().take(key, pick, values)

    def finished(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Give the values of all layers side by side, and with `top` the place of each among the reader's units."""
        by_key, keys = self.drain(), self._units.keys
        if not self._cuts_early:
            values = np.hstack([self._units.finished(torch.from_numpy(by_key[key][0])).numpy() for key in keys])
            places = np.broadcast_to(np.arange(values.shape[1]), values.shape)
        else:
            firsts = np.cumsum([0, *(len(self._units.units[key]) for key in keys)])
            values = np.hstack([by_key[key][0] for key in keys])
            places = np.hstack([by_key[key][1] + first for key, first in zip(keys, firsts)])
        if not self._top:
            return values, None
        largest, order = torch.from_numpy(values).topk(min(self._top, values.shape[1]))
        return largest.numpy(), np.take_along_axis(places, order.numpy(), 1)
