"""A direction's two kinds of file: safetensors, and llama.cpp's control vector. Neither can hold code."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from hookscope.core.errors import HookscopeError, first_line
from hookscope.core.layers import format_layers
from hookscope.core.sites import RESID
from hookscope.store.files import write_bytes

_KEY, _ARCHITECTURE, _DEPTH = "hookscope_direction", "controlvector", "hookscope.depth"
_REMEDY = "Give a file that Direction.save wrote, or a GGUF control vector."


@dataclass
class StoredDirection:
    vectors: dict[int, np.ndarray]
    site: str
    depth: int | None
    model_type: str | None

    @property
    def checksum(self) -> str:
        vectors = [f"{layer}:".encode() + self.vectors[layer].tobytes() for layer in sorted(self.vectors)]
        return xxhash.xxh3_64_hexdigest(b"".join([f"{self.site} {self.depth}".encode(), *vectors]))


class _About(msgspec.Struct):
    site: str
    depth: int | None
    model_type: str | None
    xxh3: str


def write_direction(path: Path, direction: StoredDirection) -> None:
    if path.suffix.lower() == ".gguf":
        return write_bytes(path, _as_gguf(direction))
    if path.suffix.lower() != ".safetensors":
        raise HookscopeError(
            f"A direction is saved as .safetensors, or as .gguf for llama.cpp, and not as {path.name}."
        )
    about = _About(direction.site, direction.depth, direction.model_type, direction.checksum)
    tensors = {f"layer.{layer}": vector for layer, vector in direction.vectors.items()}
    write_bytes(path, safetensors.numpy.save(tensors, {_KEY: msgspec.json.encode(about).decode()}))


def read_direction(path: Path) -> StoredDirection:
    if not path.is_file():
        raise HookscopeError(
            f"{path} is not a direction: it is {'a folder' if path.exists() else 'not there'}. {_REMEDY}"
        )
    try:
        return _from_gguf(path) if path.suffix.lower() == ".gguf" else _from_safetensors(path)
    except OSError as error:
        raise HookscopeError(f"Cannot read {path}: {first_line(error)}.") from error
    except (safetensors.SafetensorError, msgspec.MsgspecError, LookupError, TypeError, ValueError) as error:
        raise HookscopeError(f"{path} is not a direction: it is of another format, or damaged. {_REMEDY}") from error


def holds_direction(path: Path) -> bool:
    """Tell a direction's file from others by its suffix or its header."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return path.suffix.lower() == ".gguf"


def _from_safetensors(path: Path) -> StoredDirection:
    with safetensors.safe_open(path, "np") as file:
        if _KEY not in (metadata := file.metadata() or {}):
            probe = " For a probe's, use load_probe(path).directions()." * ("hookscope_probe" in metadata)
            raise HookscopeError(f"{path} is not a direction: it holds other tensors. {_REMEDY}{probe}")
        about, names = msgspec.json.decode(metadata[_KEY], type=_About), file.keys()
        vectors = {int(name.removeprefix("layer.")): file.get_tensor(name) for name in names}
    direction = StoredDirection(vectors, about.site, about.depth, about.model_type)
    if direction.checksum != about.xxh3:
        raise HookscopeError(f"{path} is damaged: it does not match its checksum. Copy it again.")
    return direction


def _as_gguf(direction: StoredDirection) -> bytes:
    """llama.cpp adds `direction.N` after block N, counted from 0, which makes layer N + 1. It skips `direction.0`."""
    import gguf

    if direction.site != RESID:
        raise HookscopeError(f"llama.cpp steers only the site 'resid', and this direction is of {direction.site!r}.")
    if early := sorted(layer for layer in direction.vectors if layer < 2):
        raise HookscopeError(
            f"llama.cpp has no place for layers 0 and 1, and this direction has {format_layers(early)}. Save only the "
            "layers that are to be steered, as in d.at([12]).save(path)."
        )
    with tempfile.TemporaryDirectory(prefix="hookscope-") as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "direction.gguf", _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", direction.model_type or "unknown")
        writer.add_int32(f"{_ARCHITECTURE}.layer_count", len(direction.vectors))
        if direction.depth is not None:  # which `layer_count`, a count of vectors, does not tell
            writer.add_uint32(_DEPTH, direction.depth)
        for layer, vector in direction.vectors.items():
            writer.add_tensor(f"direction.{layer - 1}", vector)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _from_gguf(path: Path) -> StoredDirection:
    import gguf

    reader = gguf.GGUFReader(path)
    names = "general.architecture", f"{_ARCHITECTURE}.model_hint", _DEPTH
    architecture, hint, depth = (reader.fields[name].contents() if name in reader.fields else None for name in names)
    blocks = [re.fullmatch(r"direction\.(\d+)", tensor.name) for tensor in reader.tensors]
    if architecture != _ARCHITECTURE or not blocks or not all(blocks):
        raise HookscopeError(
            f"{path} is not a direction: it is a GGUF file of {architecture!r}, with other tensors. {_REMEDY}"
        )
    vectors = {
        int(block[1]) + 1: np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        for block, tensor in zip(blocks, reader.tensors)
        if block
    }
    return StoredDirection(vectors, RESID, depth, None if hint == "unknown" else hint)
