"""Write a run folder so that nothing is lost at whatever moment the process dies."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.rows import Record
from hookscope.store.files import PARTIAL, DamagedFile, atomic, names_in, write_bytes, write_json
from hookscope.store.manifest import NAME, Manifest, differences, identity_digest, read_manifest
from hookscope.store.names import LOCK, OWN
from hookscope.store.shards import Shard, TensorFile, encode_rows, shards_in

START_ANEW = "Choose another folder, or start anew with --overwrite (overwrite=True)."
_MANIFEST_START = b'{\n "format_version": '


class RunWriter:
    """Holds a run folder against other commands and fills it.

    with RunWriter(folder) as writer:
        writer.start(manifest)
        with writer.shard(0, 0, rows, offsets, ids_sha256) as file: ...
        writer.finish(1)
    """

    def __init__(self, folder: str | Path, *, overwrite: bool = False, resume: bool = False) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest: Manifest  # known from `start` or `join` on
        self._overwrite, self._resume = overwrite, resume
        self._held = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def check(self, wanted: Mapping[str, Any]) -> Manifest | None:
        """Refuse, touching nothing, a folder that holds something else. Returns the run to go on with, if known."""
        names = [name for name in names_in(self.folder) if not LOCK.fullmatch(name) and not PARTIAL.fullmatch(name)]
        if not names and self.folder.exists() and not self.folder.is_dir():
            raise HookscopeError(f"{self.folder} is a file, and a run is a folder. Choose another name.")
        if names in ([], [".DS_Store"]):
            return None
        stored = None
        with suppress(DamagedFile):
            stored = read_manifest(self.folder) if NAME in names else None
        if stored is None and not self._was_a_run():
            raise HookscopeError(
                f"{self.folder} holds something other than a run ({listing(names, 3)}). Choose a new folder."
            )
        if self._overwrite:
            return None
        if not self._resume or (stored is not None and "input" not in stored):
            raise HookscopeError(f"{self.folder} already holds a run. {START_ANEW}")
        if stored is not None and (changed := differences(stored, wanted)):
            raise HookscopeError(f"{self.folder} holds a different run: {'; '.join(changed)}. {START_ANEW}")
        return stored

    def _was_a_run(self) -> bool:
        """For a folder without a readable manifest: whether a shard, or what is left of the manifest, is ours."""
        with suppress(OSError), (self.folder / NAME).open("rb") as file:
            start = file.read(len(_MANIFEST_START))
            if start == _MANIFEST_START or (_MANIFEST_START.startswith(start) and (self.folder / ".lock-0").exists()):
                return True
        return bool(self._shard_identities())

    def _shard_identities(self) -> set[str | None]:
        identities = set()
        for shard in shards_in(self.folder):
            with suppress(HookscopeError):
                identities.add(shard.header().run_sha256)
        return identities

    def lock(self, rank: int = 0) -> None:
        """Each process holds its own lock. The first also makes sure that none of an earlier command lives on."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            others = [path for path in self._files() if LOCK.fullmatch(path.name)] if rank == 0 else []
            own = self.folder / f".lock-{rank}"
            for path in dict.fromkeys([own, *others]):
                if path.is_symlink() or (path.exists() and not path.is_file()):
                    raise HookscopeError(f"{path} is a link or a folder, not a lock file. Remove it.")
                lock = FileLock(path, blocking=False)
                lock.acquire()
                if path == own:
                    self._held.callback(lock.release)
                else:
                    lock.release()
        except Timeout as taken:
            raise HookscopeError(
                f"Another command is writing to {self.folder}. Wait for it, or stop it. If none is running, this "
                f"file system has kept a dead one's lock: remove {taken.lock_file}."
            ) from None
        except OSError as error:
            raise HookscopeError(f"Cannot write to {self.folder}: {error.strerror}. Choose another folder.") from error

    def start(self, manifest: Manifest, size: int = 0) -> None:
        """Take the folder for a run of `size` bytes, keeping the shards of the same run if there is one."""
        self.check(manifest)
        own = [path for path in self._files() if OWN.fullmatch(path.name)]
        existing = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        free = shutil.disk_usage(existing).free + sum(path.lstat().st_size for path in own)
        if size > free:
            raise HookscopeError(
                f"This run needs {size / 2**30:,.2f} GiB, and the disk of {self.folder} has {free / 2**30:,.2f} GiB "
                "free. Choose fewer layers, sites or tokens, or another disk."
            )
        self.lock()
        stored = self.check(manifest)  # again: another command may have been first
        identities = set() if stored or self._overwrite else self._shard_identities()
        if identities - {identity_digest(manifest)}:
            raise HookscopeError(
                f"{self.folder} has lost its manifest, and its shards do not show that this command made them. "
                f"{START_ANEW}"
            )
        keep = stored is not None or bool(identities)
        for path in self._files():
            if PARTIAL.fullmatch(path.name) or (not keep and OWN.fullmatch(path.name)):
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
            header, stored_rows = shard.header(verify=True), shard.rows_checksum()
        except HookscopeError:
            return False
        listed = self.manifest.get("shards", [])[number : number + 1]
        of_this_run = header.run_sha256 == self._identity
        if header.run_sha256 is None:  # from the first release
            of_this_run = not listed or listed[0]["sha256"] == header.sha256
        in_its_place = (header.first_row, header.rows) == (first_row, len(rows))
        return of_this_run and in_its_place and stored_rows == hashlib.sha256(encode_rows(rows)).hexdigest()

    @property
    def _identity(self) -> str:
        return identity_digest(self.manifest)

    @contextmanager
    def shard(
        self, number: int, first_row: int, rows: list[Record], offsets: np.ndarray, ids_sha256: str
    ) -> Iterator[TensorFile]:
        """The shard appears last, so it never exists without its rows."""
        shard = Shard(self.folder, number)
        counts = {"first_row": str(first_row), "rows": str(len(rows)), "vectors": str(offsets[-1])}
        sums = {"ids_sha256": ids_sha256, "run_sha256": self._identity}
        with atomic(shard.path) as file:
            tensors = TensorFile(file, self.manifest, offsets, counts | sums)
            yield tensors
            tensors.seal()
            write_bytes(shard.rows_path, encode_rows(rows))

    def finish(self, shards: int) -> None:
        entries = [Shard(self.folder, number).describe() for number in range(shards)]
        done: Manifest = {
            **self.manifest,
            "complete": True,
            "rows": sum(entry["rows"] for entry in entries),
            "shards": entries,
        }
        if done != self.manifest:
            write_json(self.folder / NAME, done)
            self.manifest = done

    def _files(self) -> list[Path]:
        return [self.folder / name for name in names_in(self.folder)]
