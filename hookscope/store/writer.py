"""Write a run of hidden states so that nothing is lost at whatever moment the process dies."""

import hashlib
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.records import Record
from hookscope.store.files import atomic, names_in, starts_with_mark, write_bytes, write_json
from hookscope.store.folder import RunFolder
from hookscope.store.manifest import NAME, Manifest, differences, identity_digest, read_manifest
from hookscope.store.setups import Changes, Setup
from hookscope.store.shards import Notes, Shard, TensorFile, encode_rows, shards_in

_MANIFEST_START = b'{\n "format_version": '
_OF_PROBES = re.compile(r"probe(-test)?\.csv|probe\.png")
_PIECE_NUMBER = re.compile(r"-\d{6,}(?=\.json$)")


class RunWriter(RunFolder):
    """A run whose setup is a manifest, and whose pieces are shards.

    with RunWriter(folder) as writer:
        writer.start(manifest)
        with writer.shard(0, 0, rows, offsets, ids, ids_sha256, notes) as file: ...
        writer.finish(1)
    """

    WHAT, SETUP = "a run", NAME
    OWN = re.compile(r"shard-\d{6,}\.safetensors|rows-\d{6,}\.jsonl|report\.html")
    manifest: Manifest  # known from `start` on

    def own_files(self) -> list[Path]:
        """Add the tables of probes, and the files that an application keeps beside the states.

        The manifest names the latter, so that they go when any other run takes the folder. A saved probe stays.
        """
        files = super().own_files()
        if starts_with_mark(self.folder / "probe.csv", b"label,site,layer,score,shuffled,n"):
            files += self._files(_OF_PROBES)
        named = [*self._files_beside(), *(self._readable() or {}).get("files_beside", ())]
        beside = {name for name in named if name.endswith((".json", ".csv")) and name != NAME}
        return files + [self.folder / name for name in names_in(self.folder) if _PIECE_NUMBER.sub("-N", name) in beside]

    def _files_beside(self) -> Sequence[str]:
        """Name the files that this kind of run keeps beside its states. "a-N.json" stands for "a-000001.json" too."""
        return ()

    def _read(self) -> Manifest:
        return read_manifest(self.folder)

    def _changes(self, stored: Manifest, wanted: Setup) -> Changes:
        if "input" not in stored:  # the caller's own passes made it
            raise self._occupied()
        return differences(stored, wanted)

    def _has_remains(self) -> bool:
        with suppress(OSError), (self.folder / NAME).open("rb") as file:
            start = file.read(len(_MANIFEST_START))
            if start == _MANIFEST_START or (_MANIFEST_START.startswith(start) and (self.folder / ".lock-0").exists()):
                return True
        return bool(self._shard_identities())

    def _has_pieces_of_another(self, wanted: Manifest) -> bool:
        return bool(self._shard_identities() - {identity_digest(wanted)})

    def _shard_identities(self) -> set[str | None]:
        identities = set()
        for shard in shards_in(self.folder):
            with suppress(HookscopeError):
                identities.add(shard.header().run_sha256)
        return identities

    def _date_in(self, stored: Manifest) -> str | None:
        return stored.get("options", {}).get("date")

    def _to_store(self, stored: Manifest | None, wanted: Manifest) -> Manifest:
        if stored is None and not self._shard_identities():  # nothing shows which run the other files are of
            for path in self.own_files():
                path.unlink()
        goes_on = stored is not None and stored.get("grown") == wanted.get("grown")
        manifest: Manifest = {**wanted, "complete": False}
        manifest.pop("files_beside", None)  # which a copy of another run's states would bring along
        if beside := self._files_beside():
            manifest["files_beside"] = list(beside)
        return stored if stored and goes_on else manifest

    def start(self, wanted: Manifest, size: int = 0) -> Manifest:
        """For a run of `size` bytes."""

        def require_room() -> None:
            self.check(wanted)
            existing = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
            free = shutil.disk_usage(existing).free
            for path in self.own_files():
                with suppress(FileNotFoundError):  # which another part has replaced
                    free += path.lstat().st_size
            if size > free:
                raise HookscopeError(
                    f"This run needs {size / 2**30:,.2f} GiB, and the disk of {self.folder} has {free / 2**30:,.2f} "
                    "GiB free. Choose fewer layers, sites or tokens, or another disk."
                )

        self.processes.led(require_room)
        self.manifest = super().start(wanted)
        return self.manifest

    def has(self, number: int, first_row: int, rows: list[Record]) -> bool:
        """Whether this shard is there already, whole and unaltered."""
        shard = Shard(self.folder, number)
        try:
            header, stored_rows = shard.header(verify=True), shard.rows_checksum()
        except HookscopeError:
            return False
        of_this_run = header.run_sha256 in (
            self._identity,
            *(step["run_sha256"] for step in self.manifest.get("grown", ())),
        )
        in_its_place = (header.first_row, header.rows) == (first_row, len(rows))
        return of_this_run and in_its_place and stored_rows == hashlib.sha256(encode_rows(rows)).hexdigest()

    @property
    def _identity(self) -> str:
        return identity_digest(self.manifest)

    @contextmanager
    def shard(
        self,
        number: int,
        first_row: int,
        rows: list[Record],
        offsets: np.ndarray,
        ids: np.ndarray | None,
        ids_sha256: str,
        notes: Notes,
    ) -> Iterator[TensorFile]:
        """The shard appears last, so it never exists without its rows."""
        shard = Shard(self.folder, number)
        counts = {"first_row": str(first_row), "rows": str(len(rows)), "vectors": str(offsets[-1])}
        sums = {"ids_sha256": ids_sha256, "run_sha256": self._identity}
        sums |= {name: " ".join(words) for name, words in notes.items()}
        with atomic(shard.path) as file:
            tensors = TensorFile(file, self.manifest, offsets, ids, counts | sums)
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
