"""Open a stored run, or join several runs into one."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hookscope.core.errors import HookscopeError
from hookscope.core.identity import difference, identity_of
from hookscope.core.keywords import public
from hookscope.store.activations import (
    Activations,
)
from hookscope.store.failed_checks import require_trusted
from hookscope.store.files import RUN_AGAIN, DamagedFile
from hookscope.store.manifest import NAME, joined_settings, read_manifest, without_input
from hookscope.store.parts import (
    InShard,
    Part,
)
from hookscope.store.setups import changes
from hookscope.store.shards import Shard


@public
def load(folder: str | Path, *, partial: bool = False) -> Activations:
    """Open a saved run. Only its manifest and its shards' headers are read until more is asked for.

    An unfinished run is refused, unless `partial` asks for its finished rows, up to the first gap.
    """
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    require_trusted(folder)
    folder = folder.resolve()
    if manifest["complete"]:
        entries = manifest["shards"]
    elif partial:
        shards = (Shard(folder, number) for number in itertools.count())
        entries = [shard.describe() for shard in itertools.takewhile(lambda shard: shard.path.exists(), shards)]
    else:
        raise HookscopeError(
            f"The run in {folder} is unfinished. Run its command again to go on, or open the finished part "
            "with load(..., partial=True)."
        )
    parts = [InShard(Shard(folder, number), entry, manifest) for number, entry in enumerate(entries)]
    rows = 0
    for part in parts:
        part.check_header(rows)
        rows += len(part)
    stated = {manifest.get("rows"), manifest.get("input", {}).get("rows", rows)}
    if manifest["complete"] and stated != {rows}:
        raise DamagedFile(f"{folder / NAME} is damaged: its shards have {rows:,} rows, which is not all. {RUN_AGAIN}")
    return Activations(manifest, list(map(Part, parts)))


@public
def concat(runs: Iterable[Activations]) -> Activations:
    """The rows of several runs as one, still unread. They have one model, and the same sites, layers and tokens."""
    runs = list(runs) if isinstance(runs, Iterable) else []
    if not runs or not all(isinstance(run, Activations) for run in runs):
        raise HookscopeError("concat takes a list of what extract or load gave, as in concat([first, second]).")
    first = runs[0].manifest
    for n, run in enumerate(runs):
        change = difference(identity_of(first), identity_of(run.manifest))
        change = change or "; ".join(
            f"{name} {how}" for name, how in changes(_contents(runs[0]), _contents(run)).items()
        )
        if change:
            raise HookscopeError(f"Run {n} does not fit run 0: {change}. Extract both in the same way.")
    manifest = without_input(first)
    manifest["special_ids"] = sorted({token for run in runs for token in run.manifest.get("special_ids", ())})
    manifest |= joined_settings([run.manifest | {"rows": len(run)} for run in runs])
    return Activations(manifest | {"rows": sum(map(len, runs))}, [part for run in runs for part in run._parts])


def _contents(acts: Activations) -> dict[str, Any]:
    """What the vectors of a run are."""
    shape = {name: acts.manifest.get(name) for name in ("sites", "tokens", "dtype")}
    return shape | {"gradient_of": acts.manifest.get("options", {}).get("gradient_of")}
