"""Write a run folder so that nothing is lost at whatever moment the process dies."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from hookscope.errors import HookscopeError, listing
from hookscope.store.files import PARTIAL, atomic, write_bytes, write_json
from hookscope.store.manifest import NAME, Manifest, differences, read_manifest
from hookscope.store.shards import Record, Shard, TensorFile, encode_rows

_LOCK = re.compile(r"\.lock-\d+")
# All that hookscope ever writes into a run, but for the manifest. `--overwrite` removes these and nothing else.
_OWN = re.compile(
    r"shard-\d{6,}\.safetensors|rows-\d{6,}\.jsonl|(study|answers|causal)\.json"
    r"|(drift|answers|causal|probe)\.csv|probe\.png|report\.html"
)
_IDENTITY = ("model", "dtype", "sites", "tokens", "input", "options")


class RunWriter:
    """Holds a run folder against other commands and fills it.

    with RunWriter(folder) as writer:
        writer.start(manifest)
        with writer.shard(0, 0, rows, offsets, ids_sha256) as file: ...
        writer.finish(1)
    """

    def __init__(self, folder: str | Path, *, overwrite: bool = False, resume: bool = False) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest: Manifest = {}
        self._overwrite, self._resume = overwrite, resume
        self._held = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def check(self, wanted: dict[str, Any]) -> Manifest | None:
        """Refuse, touching nothing, a folder that holds something else. Returns the run to go on with."""
        if self.folder.exists() and not self.folder.is_dir():
            raise HookscopeError(f"{self.folder} is a file, and a run is a folder. Choose another name.")
        names = [
            path.name for path in self._files() if not (_LOCK.fullmatch(path.name) or PARTIAL.fullmatch(path.name))
        ]
        if NAME not in names:
            if others := [name for name in names if name != ".DS_Store"]:
                raise HookscopeError(
                    f"{self.folder} holds something other than a run ({listing(others, 3)}). Choose a new folder."
                )
            return None
        stored = read_manifest(self.folder)
        if self._overwrite:
            return None
        remedy = "Choose another folder, or start anew with --overwrite (overwrite=True)."
        if not self._resume or "input" not in stored:
            raise HookscopeError(f"{self.folder} already holds a run. {remedy}")
        wanted = json.loads(json.dumps({name: wanted[name] for name in _IDENTITY if name in wanted}))
        if changed := list(differences(stored, wanted)):
            raise HookscopeError(f"{self.folder} holds a different run: {'; '.join(changed)}. {remedy}")
        return stored

    def lock(self, rank: int = 0) -> None:
        """Each process holds its own lock. The first also makes sure that none of an earlier command lives on."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            others = [path for path in self._files() if _LOCK.fullmatch(path.name)] if rank == 0 else []
            own = self.folder / f".lock-{rank}"
            for path in dict.fromkeys([own, *others]):
                if path.is_symlink() or (path.exists() and not path.is_file()):
                    raise HookscopeError(f"{path} is a link or a folder, not a lock file. Remove it.")
                lock = FileLock(path, blocking=False)
                lock.acquire()
                self._held.callback(lock.release) if path == own else lock.release()
        except Timeout:
            raise HookscopeError(f"Another command is writing to {self.folder}. Wait for it, or stop it.") from None
        except OSError as error:
            raise HookscopeError(f"Cannot write to {self.folder}: {error.strerror}. Choose another folder.") from error

    def start(self, manifest: Manifest, size: int = 0) -> None:
        """Take the folder for a run of `size` bytes, keeping the shards of the same run if there is one."""
        self.check(manifest)
        own = [path for path in self._files() if _OWN.fullmatch(path.name)]
        existing = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        free = shutil.disk_usage(existing).free + sum(path.lstat().st_size for path in own)
        if size > free:
            raise HookscopeError(
                f"This run needs {size / 2**30:,.2f} GiB, and the disk of {self.folder} has {free / 2**30:,.2f} GiB "
                "free. Choose fewer layers, sites or tokens, or another disk."
            )
        self.lock()
        stored = self.check(manifest)  # again: another command may have been first
        for path in self._files():
            if PARTIAL.fullmatch(path.name) or (stored is None and _OWN.fullmatch(path.name)):
                path.unlink()
        self.manifest = stored or {**manifest, "complete": False}
        if stored is None:
            write_json(self.folder / NAME, self.manifest)

    def join(self, manifest: Manifest, rank: int) -> None:
        """Work beside the process that called `start`."""
        self.lock(rank)
        self._overwrite = False
        if (stored := self.check(manifest)) is None:
            raise HookscopeError(f"Process {rank} does not see the run in {self.folder}. Use a folder that all share.")
        self.manifest = stored

    def has(self, number: int, first_row: int, rows: list[Record]) -> bool:
        """Whether this shard is there already, whole and unaltered."""
        shard = Shard(self.folder, number)
        try:
            entry = shard.describe(verify=True)
        except HookscopeError:
            return False
        return (entry["first_row"], entry["rows"]) == (first_row, len(rows)) and (
            shard.rows_path.read_bytes() == encode_rows(rows)
        )

    @contextmanager
    def shard(
        self, number: int, first_row: int, rows: list[Record], offsets: np.ndarray, ids_sha256: str
    ) -> Iterator[TensorFile]:
        """The shard appears last, so it never exists without its rows."""
        shard = Shard(self.folder, number)
        counts = {"first_row": str(first_row), "rows": str(len(rows)), "vectors": str(offsets[-1])}
        with atomic(shard.path) as file:
            tensors = TensorFile(file, self.manifest, offsets, counts | {"ids_sha256": ids_sha256})
            yield tensors
            tensors.seal()
            write_bytes(shard.rows_path, encode_rows(rows))

    def finish(self, shards: int) -> None:
        entries = [Shard(self.folder, number).describe() for number in range(shards)]
        done = {**self.manifest, "complete": True, "rows": sum(entry["rows"] for entry in entries), "shards": entries}
        if done != self.manifest:
            write_json(self.folder / NAME, done)
            self.manifest = done

    def _files(self) -> list[Path]:
        return sorted(self.folder.iterdir()) if self.folder.is_dir() else []
