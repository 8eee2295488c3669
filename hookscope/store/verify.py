"""Check every byte of a run against its checksums."""

from pathlib import Path

from hookscope.core.errors import HookscopeError
from hookscope.store.manifest import read_manifest
from hookscope.store.opening import load
from hookscope.store.shards import Shard, shards_in


def verify(folder: Path) -> list[str]:
    """What is wrong with a run's shards: missing, cut or altered."""
    manifest, present = read_manifest(folder), shards_in(folder)
    expected = dict(enumerate(manifest["shards"])) if manifest["complete"] else {one.number: None for one in present}
    faults = [f"{shard.path} is not part of this run." for shard in present if shard.number not in expected]
    for number, entry in expected.items():
        shard = Shard(folder, number)
        try:
            found = shard.describe(verify=True)
        except HookscopeError as error:
            faults.append(str(error))
            continue
        if entry is not None and found != entry:
            path = shard.rows_path if found["rows_sha256"] != entry["rows_sha256"] else shard.path
            faults.append(f"{path} was altered or replaced: it does not match the manifest.")
    if not faults:
        try:
            load(folder, partial=True)
        except HookscopeError as error:
            faults.append(str(error))
    return faults
