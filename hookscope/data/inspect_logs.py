"""Read Inspect's logs, .eval and .json, with its own reader. Each sample is a row."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from hookscope.chats.inspect_ai import as_row
from hookscope.core.errors import HookscopeError, first_line
from hookscope.data.limits import check_row
from hookscope.data.locations import File

JSON_START = re.compile(r'\s*\{\s*"version":\s*\d+,\s*"status":\s*"\w+",\s*"eval":')
_SAMPLES_AT_ONCE = 64  # for each such batch, the reader goes through the archive's whole directory


def read_eval(file: File) -> Iterator[tuple[str, Any]]:
    """Only a batch of samples is held at a time. A log that is unfinished gives those that it has."""
    if file.system is None or file.packing:
        raise HookscopeError(f"Inspect reads a log only from its own .eval file. Save {file.name} as one.")
    path = file.path if "local" in file.system.protocol else file.system.unstrip_protocol(file.path)
    with _reader(file.name) as logs:
        keys = {(sample.id, sample.epoch) for sample in logs.read_eval_log_sample_summaries(path, format="eval")}
    ordered = sorted(keys, key=lambda key: (key[1], str(key[0]).zfill(20)))
    for start in range(0, len(ordered), _SAMPLES_AT_ONCE):
        with _reader(file.name) as logs:
            batch = ordered[start : start + _SAMPLES_AT_ONCE]
            samples = logs.read_eval_log_samples_by_id(path, batch, resolve_attachments=True, format="eval")
        yield from _rows(samples, file.name)


def read_json(text: str, name: str) -> Iterator[tuple[str, Any]]:
    with _reader(name) as logs:
        samples = logs.read_eval_log(io.BytesIO(text.encode()), resolve_attachments=True, format="json").samples
    return _rows(samples or (), name)


def _rows(samples: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    for sample in samples:
        place, row = f"sample {sample.id}, epoch {sample.epoch}", as_row(sample, PurePath(name.partition("?")[0]).name)
        check_row(row, f"{name}, {place}")
        yield place, row


@contextmanager
def _reader(name: str) -> Iterator[Any]:
    try:
        from inspect_ai import log
    except ImportError:
        raise HookscopeError(f"{name} is a log of Inspect. Run: pip install 'hookscope[inspect]'") from None
    try:
        yield log
    except Exception as error:  # zip, JSON and pydantic each have their own kinds
        raise HookscopeError(f"Inspect cannot read {name} ({first_line(error)}). Copy it again.") from error
