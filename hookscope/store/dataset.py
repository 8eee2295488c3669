"""A run as a Hugging Face `Dataset`, written a shard at a time."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.records import Record
from hookscope.store.manifest import Manifest
from hookscope.store.parts import Part, in_shards
from hookscope.store.shards import tensor_name, widths


def to_dataset(parts: Sequence[Part], manifest: Manifest, rows: list[Record]) -> Any:
    import pyarrow

    try:
        from datasets import Dataset
    except ImportError:
        raise HookscopeError("to_dataset needs the extra 'datasets'. Run: pip install 'hookscope[datasets]'") from None
    names = dict.fromkeys(name for row in rows for name in row)
    if taken := names.keys() & map(tensor_name, widths(manifest)):
        raise HookscopeError(f"The rows have a column {listing(taken)}, as a tensor's would be called. Rename it.")
    columns = {name: _column([row.get(name) for row in rows]) for name in names}
    folder = tempfile.mkdtemp(prefix="hookscope-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # what is derived from the data set reads it too
    path, first, writer = str(Path(folder, "run.arrow")), 0, None
    for part in in_shards(parts, manifest):
        part.storage.check_whole()
        own = {name: values[first : first + len(part)] for name, values in columns.items()}
        for key, width in widths(manifest).items():
            vectors = pyarrow.FixedSizeListArray.from_arrays(part.storage.read(key).float().numpy().ravel(), width)
            ragged = manifest["ragged"]
            own[tensor_name(key)] = pyarrow.ListArray.from_arrays(part.offsets(), vectors) if ragged else vectors
        table, first = pyarrow.table(own), first + len(part)
        writer = writer or pyarrow.ipc.new_stream(path, table.schema)
        writer.write_table(table)
    assert writer
    writer.close()
    return Dataset.from_file(path)


def _column(values: list[Any]) -> Any:
    """Values of several types become text, since an Arrow column has one."""
    import pyarrow

    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        texts = [one if one is None or isinstance(one, str) else json.dumps(one) for one in values]
        return pyarrow.array([one and one.encode(errors="backslashreplace").decode() for one in texts])
