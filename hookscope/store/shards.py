"""One shard: a safetensors file of activations, and the file of its rows beside it."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hookscope.errors import HookscopeError
from hookscope.layers import Key
from hookscope.store.files import reading

PREFIX = "hookscope_"  # of the columns that hookscope adds to a row
DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}
SHARD_ROWS, SHARD_BYTES = 512, 256 << 20  # where a shard ends, unless the user says otherwise
_BLANK = b"0" * 64

Record = dict[str, Any]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_name(key: Key) -> str:
    return f"{key[0]}.{key[1]}"


def widths(manifest: dict[str, Any]) -> dict[Key, int]:
    return {(site, layer): held["width"] for site, held in manifest["sites"].items() for layer in held["layers"]}


def vector_bytes(manifest: dict[str, Any]) -> int:
    """What one token takes, over all sites and layers."""
    return sum(widths(manifest).values()) * getattr(torch, manifest["dtype"]).itemsize


def encode_rows(rows: Iterable[Record]) -> bytes:
    """JSON Lines. Arrays become lists; dates and other values that JSON lacks become text."""
    encoder = json.JSONEncoder(default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return "".join(encoder.encode(row) + "\n" for row in rows).encode()


def check_columns(record: Any, place: str) -> Record:
    if not isinstance(record, dict) or not all(isinstance(column, str) for column in record):
        raise HookscopeError(f"{place}: a row's columns must be a dict with text keys, not {record!r:.80}.")
    for column in (column for column in record if column.startswith(PREFIX)):
        raise HookscopeError(f"{place}: the column {column!r} starts with {PREFIX!r}, which is reserved. Rename it.")
    return record


class TensorFile:
    """Writes safetensors piece by piece, which the library cannot: it needs every tensor in memory at once."""

    def __init__(
        self, file: IO[bytes], manifest: dict[str, Any], offsets: np.ndarray, metadata: dict[str, str]
    ) -> None:
        self._file, self._dtype = file, getattr(torch, manifest["dtype"])
        shapes = {"offsets": ("int64", [len(offsets)])} if manifest["ragged"] else {}
        shapes |= {tensor_name(key): (manifest["dtype"], [int(offsets[-1]), n]) for key, n in widths(manifest).items()}
        header: dict[str, Any] = {"__metadata__": {"sha256": _BLANK.decode(), "format": "pt", **metadata}}
        self._starts, size = {}, 0
        for name, (dtype, shape) in shapes.items():
            self._starts[name], size = size, size + math.prod(shape) * getattr(torch, dtype).itemsize
            header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [self._starts[name], size]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        file.write(self._header)
        if manifest["ragged"]:
            file.write(offsets.astype("<i8").tobytes())

    def write(self, key: Key, first: int, values: Tensor) -> None:
        """Put `values`, [n, width], at the tensor's rows from `first` on."""
        data = values.to("cpu", self._dtype).contiguous().view(torch.uint8).numpy()
        self._file.seek(len(self._header) + self._starts[tensor_name(key)] + first * data.shape[1])
        self._file.write(data.data)

    def seal(self) -> None:
        """Put the file's checksum into its header."""
        self._file.seek(0)
        checksum = hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]
        self._file.seek(self._header.index(_BLANK))
        self._file.write(checksum.encode())


@dataclass
class Shard:
    folder: Path
    number: int

    @property
    def path(self) -> Path:
        return self.folder / f"shard-{self.number:06d}.safetensors"

    @property
    def rows_path(self) -> Path:
        return self.folder / f"rows-{self.number:06d}.jsonl"

    def read(self, name: str) -> Tensor:
        with reading(self.path) as path:
            try:
                with safe_open(path, "pt") as file:
                    return file.get_tensor(name)
            except SafetensorError as error:
                raise ValueError(error) from error

    def rows(self) -> list[Record]:
        with reading(self.rows_path) as path, path.open("rb") as lines:
            return [{**json.loads(line)} for line in lines]

    def rows_checksum(self) -> str:
        with reading(self.rows_path) as path, path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def describe(self, verify: bool = False) -> dict[str, Any]:
        """The shard's entry in the manifest. With `verify`, every byte is checked against its checksum."""
        with reading(self.path) as path, path.open("rb") as file:
            size = file.read(8)
            if int.from_bytes(size, "little") > min(path.stat().st_size, 100_000_000):
                raise ValueError("its header is cut short")
            header = file.read(int.from_bytes(size, "little"))
            held = json.loads(header)["__metadata__"]
            if verify:
                start = hashlib.sha256(size + header.replace(held["sha256"].encode(), _BLANK, 1))
                if hashlib.file_digest(file, lambda: start).hexdigest() != held["sha256"]:
                    raise ValueError("it was cut or altered: the checksum does not match")
            counts = {name: int(held[name]) for name in ("first_row", "rows", "vectors")}
            return (
                counts | {name: held[name] for name in ("sha256", "ids_sha256")} | {"rows_sha256": self.rows_checksum()}
            )
