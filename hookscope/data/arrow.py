"""Read Parquet and Arrow, a few rows at a time."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from hookscope.core.errors import HookscopeError, first_line
from hookscope.data.limits import MAX_ARROW_ROW, check_row

_ROWS = 64  # that are decoded at once, unless they are large


def read_arrow(raw: Any, name: str, format: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give each row's place and cells. `format` is "parquet" or "arrow"."""
    import pyarrow.parquet

    try:
        if format == "parquet":
            batches = _parquet_batches(pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False), name)
        elif raw.read(6) == b"ARROW1":  # else a stream, as `datasets` writes
            reader = pyarrow.ipc.open_file(raw)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            raw.seek(0)
            batches = pyarrow.ipc.open_stream(raw)
        number = 0
        for rows in _slices(batches):
            if len(rows) == 1 and rows.nbytes > MAX_ARROW_ROW:
                raise _too_large(f"{name}, row {number + 1}")
            for record in rows.to_pylist():
                number += 1
                check_row(record, f"{name}, row {number}")
                yield f"row {number}", record
    except MemoryError:  # Arrow's is an ArrowException too, but the file is not damaged
        raise
    except (pyarrow.ArrowException, io.UnsupportedOperation) as error:
        raise HookscopeError(f"{name} cannot be read as {format.title()} ({first_line(error)}).") from error


def rows_of_batches(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (row for rows in _slices(batches) for row in rows.to_pylist())


def _slices(batches: Iterable[Any]) -> Iterator[Any]:
    """Cut batches into slices that are small enough to become Python's objects, or else are single rows."""
    for batch in batches:
        for start in range(0, len(batch), _ROWS):
            rows = batch.slice(start, _ROWS)
            yield from [rows] if rows.nbytes <= MAX_ARROW_ROW else (rows.slice(n, 1) for n in range(len(rows)))


def _parquet_batches(file: Any, name: str) -> Iterator[Any]:
    """A value that repeats is stored once, so each row may be as large as its whole group. Batches allow for that."""
    first = 1
    for n in range(file.num_row_groups):
        group = file.metadata.row_group(n)
        columns = map(group.column, range(group.num_columns))
        size = sum(max(column.total_uncompressed_size, 8 * column.num_values) for column in columns)
        if size > MAX_ARROW_ROW * group.num_rows > 0:
            raise _too_large(f"{name}: one of the rows {first} to {first + group.num_rows - 1}")
        rows = min(_ROWS, 4 * MAX_ARROW_ROW // (size + 1) + 1)
        yield from file.iter_batches(batch_size=rows, row_groups=[n], use_threads=False)
        first += group.num_rows


def _too_large(place: str) -> HookscopeError:
    return HookscopeError(f"{place} unpacks to more than the limit of {MAX_ARROW_ROW:,} bytes. Split it.")
