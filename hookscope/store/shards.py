"""One shard: a safetensors file of activations, and the file of its rows beside it."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hookscope.core.layers import Key
from hookscope.core.records import Record
from hookscope.core.values import plain
from hookscope.store.files import names_in, reading
from hookscope.store.manifest import Manifest, ShardEntry

DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}
SHARD_ROWS, SHARD_BYTES = 512, 256 << 20  # where a shard ends, unless the user says otherwise
# A shard's header may have these notes, each with a word for every row: a hash of its input, and where its vectors are.
INPUTS, PLACES = NOTES = "inputs_xxh3", "places"
Notes = dict[str, list[str]]
_BLANK = b"0" * 64
_READ_BYTES = 1 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_name(key: Key) -> str:
    return f"{key[0]}.{key[1]}"


def widths(manifest: Manifest) -> dict[Key, int]:
    return {(site, layer): held["width"] for site, held in manifest["sites"].items() for layer in held["layers"]}


def vector_bytes(manifest: Manifest) -> int:
    """What one token takes, over all sites and layers."""
    return sum(widths(manifest).values()) * getattr(torch, manifest["dtype"]).itemsize


def encode_rows(rows: Iterable[Record]) -> bytes:
    """JSON Lines."""
    return "".join(_ENCODER.encode(row) + "\n" for row in rows).encode()


def as_stored(value: Any) -> Any:
    """What a row, or a list of rows, is once it has been stored and read again."""
    return json.loads(_ENCODER.encode(value))


def _for_json(value: Any) -> Any:
    """Arrays become lists; images and bytes a note with their hash; dates and other values that JSON lacks, text."""
    if isinstance(value, bytes) and len(value) > 256:
        return f"<{len(value)} bytes, xxh3 {xxhash.xxh3_64_hexdigest(value)}>"
    if hasattr(value, "getbands"):
        return f"<image {value.width}x{value.height}, xxh3 {xxhash.xxh3_64_hexdigest(value.tobytes())}>"
    return str(value) if plain(value) is value else plain(value)


_ENCODER = json.JSONEncoder(default=_for_json)


def tensor_sum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.contiguous().view(torch.uint8).numpy().data)


def next_sum(file: Any, size: int) -> str:
    """`tensor_sum` of a file's next `size` bytes."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, _READ_BYTES)))
    for start in range(0, size, _READ_BYTES):
        digest.update(buffer[: file.readinto(buffer[: size - start])])
    return digest.hexdigest()


class TensorFile:
    """Writes safetensors piece by piece, which the library cannot: it needs every tensor in memory at once."""

    def __init__(
        self, file: IO[bytes], manifest: Manifest, offsets: np.ndarray, ids: np.ndarray | None, metadata: dict[str, str]
    ) -> None:
        """Each row's first vector and each vector's token are kept where rows may have several vectors."""
        self._file, self._dtype = file, getattr(torch, manifest["dtype"])
        given = {"offsets": offsets, "token_ids": ids} if manifest["ragged"] else {}
        integers = {name: values for name, values in given.items() if values is not None}
        shapes = {name: ("int64", [len(values)]) for name, values in integers.items()}
        shapes |= {tensor_name(key): (manifest["dtype"], [int(offsets[-1]), n]) for key, n in widths(manifest).items()}
        self._blank_sums = " ".join(["0" * 16] * len(shapes))
        header: dict[str, Any] = {
            "__metadata__": {"sha256": _BLANK.decode(), "tensors_xxh3": self._blank_sums, "format": "pt", **metadata}
        }
        self._starts, self._sizes, size = {}, {}, 0
        for name, (dtype, shape) in shapes.items():
            self._starts[name], self._sizes[name] = size, math.prod(shape) * getattr(torch, dtype).itemsize
            size += self._sizes[name]
            header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": [self._starts[name], size]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        file.write(self._header)
        for values in integers.values():
            file.write(values.astype("<i8").tobytes())

    def write(self, key: Key, first: int, values: Tensor) -> None:
        """Put `values`, [n, width], at the tensor's rows from `first` on."""
        data = values.cpu().to(self._dtype).contiguous().view(torch.uint8).numpy()
        self._file.seek(len(self._header) + self._starts[tensor_name(key)] + first * data.shape[1])
        self._file.write(data.data)

    def seal(self) -> None:
        """Put each tensor's checksum into the header, and then the whole file's."""
        self._file.seek(len(self._header))
        sums = [next_sum(self._file, size) for size in self._sizes.values()]
        self._file.seek(self._header.index(f'"{self._blank_sums}"'.encode()) + 1)
        self._file.write(" ".join(sums).encode())
        self._file.seek(0)
        checksum = hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]
        self._file.seek(self._header.index(_BLANK))
        self._file.write(checksum.encode())


@dataclass
class Header:
    first_row: int
    rows: int
    vectors: int
    sha256: str
    ids_sha256: str
    size: int  # that the file must have
    run_sha256: str | None  # the run's identity; shards of 0.1.0 lack it, and the next too
    tensor_sums: dict[str, str]
    notes: Notes  # shards from before 0.3.0 have none
    extents: dict[str, list[int]]  # where in the file each tensor starts and stops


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

    def header(self, verify: bool = False) -> Header:
        """With `verify`, every byte is checked against the file's checksum."""
        with reading(self.path) as path, path.open("rb") as file:
            start = file.read(8)
            if int.from_bytes(start, "little") > min(path.stat().st_size, 100_000_000):
                raise ValueError("its header is cut short")
            text = file.read(int.from_bytes(start, "little"))
            tensors = json.loads(text)
            about = tensors.pop("__metadata__")
            if verify:
                digest = hashlib.sha256(start + text.replace(about["sha256"].encode(), _BLANK, 1))
                if hashlib.file_digest(file, lambda: digest).hexdigest() != about["sha256"]:
                    raise ValueError("it was cut or altered: the checksum does not match")
            extents = {name: [8 + len(text) + n for n in tensor["data_offsets"]] for name, tensor in tensors.items()}
            return Header(
                first_row=int(about["first_row"]),
                rows=int(about["rows"]),
                vectors=int(about["vectors"]),
                sha256=about["sha256"],
                ids_sha256=about["ids_sha256"],
                size=max(stop for _, stop in extents.values()),
                run_sha256=about.get("run_sha256"),
                tensor_sums=dict(zip(tensors, about.get("tensors_xxh3", "").split())),
                notes={name: about[name].split() for name in NOTES if about.get(name)},
                extents=extents,
            )

    def describe(self, verify: bool = False) -> ShardEntry:
        """The shard's entry in the manifest."""
        header = self.header(verify)
        return {
            "first_row": header.first_row,
            "rows": header.rows,
            "vectors": header.vectors,
            "sha256": header.sha256,
            "ids_sha256": header.ids_sha256,
            "rows_sha256": self.rows_checksum(),
        }


def shards_in(folder: Path) -> list[Shard]:
    found = (re.fullmatch(r"shard-(\d{6,})\.safetensors", name) for name in names_in(folder))
    return [Shard(folder, int(match[1])) for match in found if match]
