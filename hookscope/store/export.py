"""Join a run's shards into one safetensors file."""

import json
from pathlib import Path

from hookscope.core.errors import HookscopeError
from hookscope.store.activations import Activations
from hookscope.store.copying import copy_tensors, join_ids
from hookscope.store.files import atomic, make_folder
from hookscope.store.manifest import NAME
from hookscope.store.parts import join_offsets
from hookscope.store.shards import TensorFile, encode_rows


def export(acts: Activations, path: Path, overwrite: bool) -> Path:
    """Join the shards into one file, a tensor at a time. Returns the file of rows written beside it."""
    if path.suffix != ".safetensors" or (path.name.startswith("shard-") and (path.parent / NAME).exists()):
        raise HookscopeError(f"Cannot export to {path}. Give a name that ends in .safetensors and is no shard's.")
    rows_path = path.with_suffix(".rows.jsonl")
    taken = [one for one in (path, rows_path) if one.exists()]
    if taken and not overwrite:
        raise HookscopeError(f"{taken[0]} exists. Choose another name, or replace it with --overwrite.")
    make_folder(path.parent)
    about = {name: value for name, value in acts.manifest.items() if name != "shards"}
    with atomic(path) as file, atomic(rows_path) as rows:
        ids = join_ids([part.token_ids() for part in acts._parts])
        tensors = TensorFile(file, acts.manifest, join_offsets(acts._parts), ids, {"manifest": json.dumps(about)})
        copy_tensors(acts._parts, tensors, acts.manifest)
        tensors.seal()
        for part in acts._parts:
            rows.write(encode_rows(part.rows()))
    return rows_path
