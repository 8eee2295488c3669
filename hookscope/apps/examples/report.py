"""Search for each unit's examples, and write them as a table and a page."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.analysis.autoencoders.loading import FILE_NAMES, load_autoencoder
from hookscope.analysis.directions import load_direction
from hookscope.analysis.examples import AFTER, BEFORE, Examples
from hookscope.analysis.lines import pieces_of
from hookscope.analysis.probes import load_probe
from hookscope.api.features import FeatureReader
from hookscope.api.offers import ChosenUnits
from hookscope.api.opened import OpenModel
from hookscope.api.spool import Spool
from hookscope.api.top_examples import Search
from hookscope.apps.examples.promoted import promoted_tokens
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Pick
from hookscope.core.progress import bar
from hookscope.core.rows import Row, vector_offsets
from hookscope.hooks.readers import ReadValues, Values
from hookscope.pages.files import write_page
from hookscope.pages.shading import Shaded, signed_tint
from hookscope.pages.sheets import write_table
from hookscope.store.direction_files import holds_direction
from hookscope.store.files import make_folder

TABLE, PAGE = "examples.csv", "examples.html"
_MOST_UNITS, _MOST_EXAMPLES, _MOST_OF_ONE = 300, 3000, 50  # on the page
_FAINTEST = 0.02  # of a unit's highest value


@dataclass
class ShownUnit:
    name: str
    anchor: str
    layer: int
    density: float
    promoted: list[str]
    examples: list[tuple[float, int, list[Shaded]] | None] = field(default_factory=list)  # value, row and text


def reader_in(path: str, **placing: Any) -> Any:
    """Open a probe, a direction or an autoencoder, whichever is there. `placing` is for an autoencoder."""
    file = Path(path).expanduser()
    if not file.is_file() or file.name in FILE_NAMES:
        return load_autoencoder(path, **placing)
    is_direction = holds_direction(file)
    layer = placing.pop("layer") if is_direction else None
    if given := [name for name, value in placing.items() if value is not None]:
        raise HookscopeError(f"--{given[0]} is for an autoencoder, and {path} is none. Leave it out.")
    return load_direction(file).at(layer) if is_direction else load_probe(file)


def require_free(folder: Path, overwrite: bool) -> None:
    if not overwrite and (taken := [name for name in (TABLE, PAGE) if (folder / name).exists()]):
        raise HookscopeError(f"{folder / taken[0]} exists. Choose another folder, or replace it with --overwrite.")


def write_examples(opened: OpenModel, search: Search, data: Any, folder: Path, of: str) -> Examples:
    """`of` names the reader for the page."""
    with closing(search.checked(data)) as rows:
        make_folder(folder)

        def compute() -> tuple[Examples, list[ShownUnit]]:
            top = search.examples(rows)
            return top, _shown_units(opened, search, top, rows)

        top, shown = opened.attempt(compute)
    table = top.frame()
    write_table(folder / TABLE, table.assign(density=top.density.repeat((top.rows >= 0).sum(1))))
    fit = search.reader.fit if isinstance(search.reader, FeatureReader) else None
    about = {"of": of, "model": opened.about["name"], "site": search.reader.keys[0][0], "fit": fit, "table": TABLE}
    with_examples = int((top.rows[:, 0] >= 0).sum())
    write_page(folder / PAGE, "apps/examples/examples.html", top=top, shown=shown, with_examples=with_examples, **about)
    return top


def _shown_units(opened: OpenModel, search: Search, top: Examples, rows: Spool) -> list[ShownUnit]:
    """Choose the first units that have examples, and read those examples' rows again for the tokens around them."""
    reader, ranks = search.reader, min(top.rows.shape[1], _MOST_OF_ONE)
    places = np.flatnonzero(top.rows[:, 0] >= 0)[: min(_MOST_UNITS, _MOST_EXAMPLES // ranks)]
    columns, promoted, first = search.columns[places], list[list[str]](), 0
    for key in reader.keys:
        within = [column - first for column in columns.tolist() if 0 <= column - first < len(reader.units[key])]
        promoted += promoted_tokens(opened, reader, key, within)
        first += len(reader.units[key])
    by_layer = len(set(top.units.tolist())) < len(top.units)  # as a direction has one unit at each
    shown = [
        ShownUnit(
            f"Layer {top.layers[n]}" if by_layer else f"Unit {top.units[n]}",
            f"layer-{top.layers[n]}" if by_layer else f"unit-{top.units[n]}",
            int(top.layers[n]),
            float(top.density[n]),
            tokens,
            [None] * int((top.rows[n, :ranks] >= 0).sum()),
        )
        for n, tokens in zip(places, promoted)
    ]
    numbers, positions = top.rows[places, :ranks], top.positions[places, :ranks]
    tokenizer, special = opened.tokenizer_if_any, opened.known_special_ids
    for row, values in _values_around(opened, search, columns, rows, numbers, positions):
        for unit, rank in np.argwhere(numbers == row.number):
            start, stop = max(0, positions[unit, rank] - BEFORE), positions[unit, rank] + AFTER + 1
            own = values[np.searchsorted(row.wanted_positions, start) :, unit][: len(row.ids[start:stop])]
            counts, deepest = (
                row.ordinary_tokens(special)[start:stop],
                np.nanmax(np.abs(top.values[places[unit]])),
            )
            texts = [text.replace("\n", "↵") for text in pieces_of(tokenizer, row.ids[start:stop], start > 0)]
            pieces = [
                Shaded(
                    text,
                    signed_tint(value, deepest) * bool(counted and abs(value) >= _FAINTEST * deepest),
                    f"{value:.3g}",
                )
                for text, value, counted in zip(texts, own, counts)
            ]
            shown[unit].examples[rank] = float(top.values[places[unit], rank]), row.number, pieces
    return shown


def _values_around(
    opened: OpenModel, search: Search, columns: np.ndarray, rows: Spool, numbers: np.ndarray, positions: np.ndarray
) -> Iterator[tuple[Row, np.ndarray]]:
    """Give each row that has an example, and its values at the tokens around those, [wanted tokens, columns]."""
    reader, wanted = search.reader, set(numbers[numbers >= 0].tolist())
    chosen = ChosenUnits(reader, columns)
    if isinstance(reader, FeatureReader):
        reader.to_measure = 0

    def narrowed(row: Row) -> Row:
        tokens = np.unique(positions[numbers == row.number][:, None] + np.arange(-BEFORE, AFTER + 1))
        row.want(tokens := tokens[(tokens >= 0) & (tokens < len(row.ids))])
        # What comes later changes nothing before it, unless the rotary tables depend on the length.
        keeps_length = row.images or opened.spec.past_rope_threshold(len(row.ids))
        return row if keeps_length else replace(row, ids=row.ids[: tokens[-1] + 1])

    class Chosen(ReadValues):
        def take(self, key: Key, pick: Pick, values: Values) -> None:
            super().take(key, pick, [chosen.of(key, values)])

    with bar(opened.options.progress, "Shading", len(wanted), "rows") as advance:
        for windows in opened.in_windows((narrowed(row) for row in rows if row.number in wanted), 4 * len(columns)):
            sinks = [Chosen(vector_offsets(window)[-1], reader) for window in windows]
            reader.run(windows, [*sinks], False, lambda _: None)
            for window, by_key in zip(windows, (sink.drain() for sink in sinks)):
                values = np.hstack([by_key[key][0] for key in reader.keys])
                yield from (
                    (row, values[slice(*own)]) for row, own in zip(window, itertools.pairwise(vector_offsets(window)))
                )
                advance(len(window))
