"""Work through a scan's rows and its harmless ones, a window at a time, in memory or into a folder."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from hookscope.analysis.fitted_rows import hash_of_row
from hookscope.analysis.labels import refuse_watched, watched_class
from hookscope.analysis.probes import Probe, require_model, require_tokens
from hookscope.api.opened import OpenModel
from hookscope.api.run_setup import described_input, described_plan
from hookscope.api.spool import Spool, ids_digest
from hookscope.api.windows import Window, tokens_in, windows_of_grown
from hookscope.apps.monitor.alarms import check_rate, require_enough
from hookscope.apps.monitor.reader import RowScorer
from hookscope.apps.monitor.result import Scan, StoredPieces
from hookscope.apps.monitor.rows import ScanEncoder
from hookscope.apps.monitor.stored import (
    HARMLESS,
    SCANNED,
    Readings,
    ScanFolder,
    ScanningProbe,
    ScanSetup,
    piece_path,
    setup_digest,
)
from hookscope.core.errors import HookscopeError
from hookscope.core.grouping import in_groups
from hookscope.core.identity import architecture_difference
from hookscope.core.options import FALSE_ALARMS
from hookscope.core.positions import Tokens
from hookscope.core.progress import Advance, bar
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION
from hookscope.data.prompts import Prompt
from hookscope.hooks.sites import Sites
from hookscope.model.loading import loading_dtype
from hookscope.store.files import write_bytes
from hookscope.store.manifest import growth
from hookscope.store.pieces import Piece, compute_missing
from hookscope.store.setups import digest

_FITTED_ON = "had been in the probe's fit, and did not count"
_Job = tuple[str, int, Window]  # the kind of a piece, its number and its rows


def tokens_to_read(probe: Probe, given: str | int | None, has_spans: bool) -> str:
    tokens = Tokens.parse(given or probe.tokens or "last")
    if tokens.name in ("generated", "image") or (tokens.needs_span and not has_spans):
        raise HookscopeError(
            f"A scan cannot read tokens={tokens.name!r} in these rows. Say which tokens the probe is to read, with "
            "tokens= (--tokens), such as 'all' or 'assistant'."
        )
    tokens.check_spans(has_spans)
    return tokens.name


def _named_harmless(prompts: Iterable[Prompt]) -> Iterator[Prompt]:
    """So that an error says which input it is about."""
    try:
        for prompt in prompts:
            yield replace(prompt, place=f"In the harmless rows: {prompt.place}")
    except HookscopeError as error:
        raise HookscopeError(f"In the harmless rows: {error}") from error


def check_probe(opened: OpenModel, probe: Probe, watch: Any) -> int:
    """Refuse a probe that cannot scan with this model. Gives the place of the watched class among its classes."""
    if probe.classes is None or probe.site == ATTENTION:
        what = "gives a quantity" if probe.classes is None else "reads attention to a span"
        raise HookscopeError(f"The probe for {probe.label!r} {what}. A scan needs one for classes, on states.")
    watched = watched_class(probe.classes, watch, "Name the class to look for with watch= (--watch)")
    if probe.stretch and watched != 1:
        raise HookscopeError(
            f"This probe looks for stretches of {probe.classes[1]!r}. For {watch!r}, fit one with watch={watch!r}."
        )
    require_model(probe, opened.architecture, compare=architecture_difference)
    require_tokens(probe, str(opened.options.tokens))
    opened.sites(probe.site, [probe.layer])
    return watched


class Scanner:
    """Checks every row, and loads the weights only if there is a row to compute. `held` closes its spools."""

    def __init__(
        self, opened: OpenModel, probe: Probe, watched: int, folder: ScanFolder | None, held: ExitStack
    ) -> None:
        self._opened, self._options, self._probe, self._watched = opened, opened.options, probe, watched
        self._folder, self._held = folder, held
        self._encoder = ScanEncoder(opened)
        self._reader = RowScorer(opened, probe, watched, self._encoder)
        self._fitted_on = set() if probe.fitted_on is None else set(probe.fitted_on.tolist())
        self._spools: dict[str, Spool] = {}

    def run(
        self,
        prompts: Iterable[Prompt],
        harmless: Iterable[Prompt] | None,
        false_alarms: float | None,
        about: dict[str, str],
    ) -> Scan | None:
        """A folder's harmless rows and rate stay, unless others are given. None while other parts have work."""
        folder = self._folder
        stored = folder.checked({}) if folder else None
        rate = (stored["false_alarms"] if stored else FALSE_ALARMS) if false_alarms is None else false_alarms
        check_rate(rate)
        usual = stored["harmless_rows"] if stored else 0
        if harmless is not None:
            usual = len(self._distinct(self._spooled(HARMLESS, _named_harmless(harmless), 0)))
        if usual or harmless is not None:
            left_out = self._spools[HARMLESS].remarks[_FITTED_ON] if harmless is not None else 0
            require_enough(usual, rate, left_out)
        rows = self._spooled(SCANNED, prompts, stored["input"]["rows"] if stored else 0)
        setup = self._setup(rows, rate, usual)
        setup["about"] = (stored.get("about", {}) if stored else {}) | about
        counted = {kind: dict(spool.remarks) for kind, spool in self._spools.items()}
        setup["remarks"] = (stored.get("remarks", {}) if stored else {}) | counted
        if stored and (grown := growth(stored, rows.count, rows.start_sha256)):
            setup["grown"] = grown
        if folder:
            folder.checked(setup)
        setup["pieces"][HARMLESS] = stored["pieces"][HARMLESS] if stored else []
        for kind in self._spools:
            setup["pieces"][kind] = [self._digest(kind, window) for window in self._windows(kind, setup)]

        self._opened.team.require_same(lambda: digest(setup["pieces"]), "rows")
        return self._opened.attempt(lambda: self._on_disk(folder, setup, stored) if folder else self._in_memory(setup))

    def _spooled(self, kind: str, prompts: Iterable[Prompt], earlier_rows: int) -> Spool:
        encoder, before = self._encoder, self._encoder.conversations
        why_left_out = self._was_fitted_on if kind == HARMLESS else None
        rows = Spool(
            prompts, encoder, self._options.progress, self._opened.spec.rope_threshold, earlier_rows, why_left_out
        )
        self._held.callback(rows.close)
        if encoder.tokens.roles and encoder.conversations == before:
            raise HookscopeError(
                f"The probe reads tokens={encoder.tokens.name!r}, and no {'harmless ' * (kind == HARMLESS)}row is a "
                "conversation. Give messages, use --chat (chat=True), or read all with --tokens all (tokens='all')."
            )
        return self._spools.setdefault(kind, rows)

    def _was_fitted_on(self, row: Row) -> str | None:
        """Such a row scores too low to set a threshold."""
        return _FITTED_ON if self._fitted_on & {hash_of_row(row, self._probe.tokens), int(row.whole, 16)} else None

    def _distinct(self, harmless: Spool) -> set[str]:
        """Hashes of the rows that will have a score."""
        found, probe = set(), self._described_probe
        for row in harmless:
            refuse_watched(row.record, probe["label"], probe["classes"], probe["watched"])
            if len(self._encoder.scored_passages(row)):
                found.add(ids_digest([row]))
        return found

    @cached_property
    def _described_probe(self) -> ScanningProbe:
        probe, classes = self._probe, self._probe.classes or []
        return {
            "label": probe.label,
            "watched": classes[self._watched],
            "classes": [*classes, *probe.others],
            "site": probe.site,
            "layer": probe.layer,
            "stretch": probe.stretch or 1,
            "sha256": hashlib.sha256(probe.weight.tobytes() + probe.bias.tobytes()).hexdigest(),
        }

    def _setup(self, rows: Spool, rate: float, harmless_rows: int) -> ScanSetup:
        opened = self._opened
        own = {"probe": self._described_probe, "edits_sha256": opened.edits_digest}
        described = described_input(self._options, self._encoder, rows, own | {"blocks": opened.outline.names[0]})
        return {
            "format_version": 1,
            "model": cast(Any, opened.description),
            "dtype": None if opened.came_loaded else loading_dtype(self._options),
            "autocast": opened.autocast if opened.came_loaded else None,
            "tokens": self._encoder.tokens.name,
            "options": described["options"],
            "input": described["input"],
            "plan": {},
            "false_alarms": rate,
            "harmless_rows": harmless_rows,
            "complete": False,
            "pieces": {SCANNED: [], HARMLESS: []},
        }

    @cached_property
    def _sites(self) -> Sites:
        """The probe's site. The weights are loaded for this, and the probe must have been fitted on them."""
        require_model(self._probe, self._opened.identity)
        return self._opened.sites(self._probe.site, [self._probe.layer])

    def _plan(self) -> dict[str, str]:
        sites = self._sites
        proof = self._opened.engine.proof(sites)
        return described_plan(proof, self._spools[SCANNED], self._options)

    def _windows(self, kind: str, setup: ScanSetup) -> Iterator[Window]:
        grown = setup.get("grown", []) if kind == SCANNED else []
        return windows_of_grown(self._spools[kind], grown, self._options.shard_rows, 4, pooled=False)

    def _digest(self, kind: str, window: Window) -> str:
        return hashlib.sha256(self._spools[kind].hashed([row for part in window for row in part])).hexdigest()

    def _jobs(self, setup: ScanSetup) -> Iterator[_Job]:
        kinds = [kind for kind in (SCANNED, HARMLESS) if kind in self._spools]
        return ((kind, n, window) for kind in kinds for n, window in enumerate(self._windows(kind, setup)))

    def _read(self, setup: ScanSetup, jobs: list[_Job], advance: Advance) -> Iterator[Readings]:
        found = self._reader.readings(self._sites, [part for *_, window in jobs for part in window], advance)
        for kind, number, window in jobs:
            hashes, rows = (
                (setup_digest(setup), setup["pieces"][kind][number]),
                [row for part in window for row in part],
            )
            yield self._reader.piece(rows, list(itertools.islice(found, len(rows))), hashes, kind == SCANNED)

    def _in_memory(self, setup: ScanSetup) -> Scan:
        setup, pieces = setup | {"plan": self._plan()}, {SCANNED: list[Readings](), HARMLESS: []}
        with bar(self._options.progress, "Scanning", self._tokens, "tokens") as advance:
            for jobs in in_groups(self._jobs(setup), lambda job: tokens_in(job[2]), self._opened.tokens_at_once):
                for (kind, *_), piece in zip(jobs, self._read(setup, jobs, advance)):
                    pieces[kind].append(piece)
        return Scan(setup | {"complete": True}, dict(pieces))

    def _on_disk(self, folder: ScanFolder, setup: ScanSetup, stored: ScanSetup | None) -> Scan | None:
        if self._opened.came_loaded:
            setup = setup | {"signature": self._opened.signature(self._sites.deepest)}
        started = folder.start(setup | {"plan": stored["plan"] if stored and not folder.starts_anew else self._plan()})
        setup = setup | cast(Any, {name: started[name] for name in ("plan", "signature") if name in started})

        def compute(jobs: list[_Job], advance: Advance) -> None:
            for (kind, number, _), piece in zip(jobs, self._read(setup, jobs, advance)):
                write_bytes(piece_path(folder.folder, setup, kind, number), piece.to_bytes())

        def pieces() -> Iterator[Piece]:
            for kind, number, window in self._jobs(setup):
                path, own = piece_path(folder.folder, setup, kind, number), setup["pieces"][kind][number]
                is_done = partial(folder.has, path, setup_digest(setup), own)
                yield Piece(tokens_in(window), is_done, (kind, number, window))

        if (
            compute_missing(
                folder,
                pieces,
                self._tokens,
                self._options.progress,
                "Scanning",
                "tokens",
                compute,
                self._opened.tokens_at_once,
            )
            is None
        ):
            return None
        setup = setup | {"complete": True}
        found = Scan(setup, {kind: StoredPieces(folder.folder.resolve(), setup, kind) for kind in setup["pieces"]})
        folder.processes.led(partial(folder.finish, setup))
        return found

    @property
    def _tokens(self) -> int:
        return sum(rows.tokens for rows in self._spools.values())
