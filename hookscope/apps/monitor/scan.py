"""`scan`: a probe over transcripts, to a table and a page."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hookscope.analysis.probes import Probe, load_probe
from hookscope.api.opened import OpenModel
from hookscope.apps.monitor.report import write_scan
from hookscope.apps.monitor.result import Scan, load_scan
from hookscope.apps.monitor.scanning import Scanner, check_probe, tokens_to_read
from hookscope.apps.monitor.stored import ScanFolder
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import Options, Scanning
from hookscope.core.records import Record
from hookscope.data.locations import names_data
from hookscope.data.reading import read_prompts
from hookscope.model.loading import Model
from hookscope.store.distributed import Processes
from hookscope.store.files import write_json
from hookscope.store.pieces import whole


@public
def scan(
    model: Model,
    transcripts: Any,
    probe: Probe | str | Path,
    harmless: Any = None,
    false_alarms: float | None = None,
    *,
    out: str | Path | None = None,
    watch: Any = None,
    description: str | None = None,
    tokenizer: Any = None,
    tokens: str | int | None = None,
    chat: bool | None = None,
    records: Iterable[Record] | None = None,
    **options: Scanning,
) -> Scan:
    """Run a probe over rows of any length, and find each one's most suspect stretch.

        found = hookscope.scan(model, transcripts, probe, harmless=usual, false_alarms=0.01)
        found.frame().query("alarm")

    `harmless` is a sample of ordinary rows like the transcripts; those that the probe was fitted on are left out. A
    row's `p` is the chance that such a row of its length scores as high, and it raises an alarm where that is below
    `false_alarms` (default 0.01). Without `harmless` there are only scores. `description` tells the page's reader
    what is looked for.

    `tokens` and `chat` are by default those that the probe was fitted with. `watch` names the class to look for, where
    the probe has several. A row with more than `max_length` tokens is read in overlapping sections. With `out`, the
    scan is stored with `scan.csv` and a page, and the same call resumes it, also once the transcripts have grown.
    `model`, `transcripts` and the `options` are as for `extract`.
    """
    return whole(
        run_scan(
            model,
            transcripts,
            probe,
            harmless,
            Options(out=out, **options),
            Processes(),
            tokenizer=tokenizer,
            false_alarms=false_alarms,
            watch=watch,
            tokens=tokens,
            chat=chat,
            description=description,
            records=records,
        )
    )


def run_scan(
    model: Model,
    transcripts: Any,
    probe: Probe | str | Path,
    harmless: Any,
    options: Options,
    processes: Processes,
    *,
    tokenizer: Any,
    false_alarms: float | None,
    watch: Any,
    tokens: str | int | None,
    chat: bool | None,
    description: str | None,
    records: Iterable[Record] | None = None,
) -> Scan | None:
    """None while other parts have work."""
    probe = load_probe(probe) if isinstance(probe, str | Path) else probe
    if not isinstance(probe, Probe):
        raise HookscopeError(f"scan takes what hookscope.probe gave, or its file, not {probe!r:.60}.")
    tokens = tokens_to_read(probe, tokens, options.span_column is not None)
    options = replace(options, tokens=tokens, chat=probe.chat if chat is None else chat)
    harmless = Path(harmless) if isinstance(harmless, str) and not names_data(harmless) else harmless  # never one row
    in_files = isinstance(harmless, str | Path)
    for_harmless = options if in_files else replace(options, format=None, encoding=None, quoting=None)
    for_harmless = replace(for_harmless, limit=None)
    if description is not None and not isinstance(description, str):
        raise HookscopeError(f"description is a text, not {description!r:.60}.")
    about = {"description": description, "file": _file_name(transcripts)}
    opened = OpenModel(model, tokenizer, options)
    watched = check_probe(opened, probe, watch)
    with opened.open_run(ScanFolder, options.out, processes) as folder, ExitStack() as held:
        found = Scanner(opened, probe, watched, folder, held).run(
            read_prompts(transcripts, options, stores=True, records=records),
            None if harmless is None else read_prompts(harmless, for_harmless, stores=True),
            false_alarms,
            {name: text for name, text in about.items() if text},
        )
        if folder and found is not None:
            folder.processes.led(partial(write_scan, found, folder.folder))
    return found


def _file_name(data: Any) -> str | None:
    """Name the data's file without its folders, or a URL's query, since the page may be handed on."""
    is_file = isinstance(data, Path) or (isinstance(data, str) and names_data(data))
    return (
        Path(str(data).partition("?")[0] if isinstance(data, str) else data).name
        if is_file and str(data) != "-"
        else None
    )


def report_scan(run: Path, false_alarms: float | None) -> Scan:
    """Write a stored scan's table and page again. Another rate becomes the scan's own."""
    with ScanFolder(run) as folder:
        folder.lock()
        found = load_scan(run)
        if false_alarms is not None:
            found = found.at_rate(false_alarms)
            write_json(folder.folder / folder.SETUP, found.setup)
        write_scan(found, folder.folder)
    return found
