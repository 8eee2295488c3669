"""`top_examples`: the texts on which each unit is highest, in memory that does not grow with the data."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from hookscope.analysis.examples import AFTER, BEFORE, Examples
from hookscope.api.best_rows import BestRows
from hookscope.api.extraction import check_token_choice
from hookscope.api.features import FeatureReader
from hookscope.api.offers import ChosenUnits, FeatureOffers, Offers
from hookscope.api.opened import OpenModel
from hookscope.api.readers import reader_of
from hookscope.api.spool import Spool
from hookscope.api.unit_readers import UnitReader
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.memory import release_freed, require_room
from hookscope.core.options import Options, Reading, check_count
from hookscope.core.positions import Span, Tokens
from hookscope.core.progress import bar
from hookscope.core.rows import Row
from hookscope.data.reading import read_prompts
from hookscope.model.loading import Model
from hookscope.text.encoding import Encoder

_MEASURED_TOKENS = 1024  # of an autoencoder's fit, which here only shows a wrong place


@public
def top_examples(
    model: Model,
    data: Any,
    reader: Any,
    k: int = 10,
    units: Iterable[Any] | None = None,
    *,
    tokens: str | int = "all",
    site: str | None = None,
    layer: Layers = None,
    tokenizer: Any = None,
    chat: bool = False,
    spans: Iterable[Span] | None = None,
    **options: Reading,
) -> Examples:
    """For each unit of a reader, the tokens at which it is highest, from `k` different rows.

        top = hookscope.top_examples(model, texts, sae, units=[123, 456])
        top.frame(), top.density

    `reader` and all but `units` are as for `read`. `units` are named as in its frame, and are by default all. A row's
    first token and special tokens are left out, and so is a feature where it is zero. Of equal values the earlier row
    and token are taken. Memory depends on the units and `k`, and not on the rows.
    """
    settings = Options(chat=chat, tokens=tokens, **options)
    opened = OpenModel(model, tokenizer, settings)
    search = Search(opened, reader_of(opened, reader, site, layer), k, units)
    with closing(search.checked(data, spans)) as rows:
        return opened.attempt(lambda: search.examples(rows))


class Search:
    """One search for examples. `columns` are the places of the chosen units among the reader's, once it has run."""

    def __init__(self, opened: OpenModel, reader: UnitReader, k: int, units: Any) -> None:
        check_count("k", k)
        self._opened, self.reader, self._k = opened, reader, k
        units = units.tolist() if hasattr(units, "tolist") else units
        is_one = isinstance(units, str) or not isinstance(units, Iterable)
        self._named = None if units is None else [units] if is_one else list(units)
        if isinstance(reader, FeatureReader):
            reader.to_measure = _MEASURED_TOKENS
        if reader.units:
            self._choose_units()

    def checked(self, data: Any, spans: Iterable[Span] | None = None) -> Spool:
        opened, options = self._opened, self._opened.options
        check_token_choice(options, spans is not None or options.span_column is not None)
        if Tokens.parse(options.tokens).pooled:
            raise HookscopeError(f"An example is one token, so tokens={options.tokens!r} has none. Use read for means.")
        encoder = Encoder(opened, options, opened.edits, takes_images=True, names_roles=True)
        prompts = (replace(prompt, record={}) for prompt in read_prompts(data, options, spans=spans))
        return Spool(prompts, encoder, options.progress, None)

    def examples(self, rows: Spool) -> Examples:
        opened, reader, tokenizer = self._opened, self.reader, self._opened.tokenizer_if_any
        opened.load()
        reader.prepare()
        self._choose_units()
        special = opened.known_special_ids
        best, chosen = BestRows(len(self.columns), self._k, reader.is_sparse), ChosenUnits(reader, self.columns)
        sink_for = FeatureOffers if isinstance(reader, FeatureReader) else Offers
        with bar(opened.options.progress, "Searching", rows.tokens, "tokens") as advance:
            for windows in opened.in_windows((_without_outliers(row, special) for row in rows), 0):
                sinks = [sink_for(reader, window, chosen, best) for window in windows]
                reader.run(windows, [*sinks], False, advance)
                release_freed()  # or the slices of one window after another would scatter over the heap
                for sink in sinks:
                    sink.finish()
                release_freed()
                if isinstance(reader, FeatureReader):
                    reader.require_fit()
        if not best.tokens:
            raise HookscopeError("No row has a chosen token besides its first and the special ones. Give longer texts.")
        values, numbers, positions, about = best.ranked()
        layers, names = (column[self.columns] for column in reader.columns)
        density = best.above_zero / best.tokens
        return Examples(names, layers, density, values, numbers, positions, best.tokens, rows.count, about, tokenizer)

    def _choose_units(self) -> None:
        names = self.reader.columns[1]
        self.columns = np.arange(len(names))
        if self._named is not None:
            known, wanted = names.astype(str), [str(one.item() if hasattr(one, "item") else one) for one in self._named]
            if not wanted:
                raise HookscopeError("The list of units is empty. Name at least one, or leave it out to get all.")
            if not np.isin(wanted, known).all():
                unknown = listing([name for name, given in zip(self._named, wanted) if given not in known], 3)
                raise HookscopeError(
                    f"This reader has no unit {unknown}. "
                    f"It has {len(names):,}: {listing(dict.fromkeys(names.tolist()), 3)}."
                )
            self.columns = np.flatnonzero(np.isin(known, wanted))
        size = len(self.columns) * self._k * 2 * (16 + 4 * (BEFORE + AFTER + 3))
        require_room(size, f"{self._k:,} examples for each of {len(self.columns):,} units", "Lower k=, or name units=.")


def _without_outliers(row: Row, special_ids: list[int]) -> Row:
    row.want(row.wanted_positions[row.ordinary_tokens(special_ids)[row.wanted_tokens]])
    return row
