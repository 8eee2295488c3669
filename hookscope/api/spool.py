"""A whole input, checked and kept in a private temporary file, so that memory does not grow with it."""

import hashlib
import json
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.progress import bar
from hookscope.core.rows import Row
from hookscope.data.prompts import Prompt
from hookscope.store.shards import as_stored, encode_rows
from hookscope.text.encoding import Encoder


class Spool:
    """Rows as they will be stored: each `record` has hookscope's columns too."""

    def __init__(
        self,
        prompts: Iterable[Prompt],
        encoder: Encoder,
        progress: bool,
        long_from: int | None,
        start: int = 0,
        why_left_out: Callable[[Row], str | None] | None = None,
    ) -> None:
        """`long` counts the rows with more than `long_from` tokens. `start_sha256` is of the first `start` rows.

        A row is left out where `why_left_out` has a remark on it. `remarks` counts those, and the other rows' own.
        """
        self.remarks = Counter[str]()
        self._file, self._encoder = tempfile.SpooledTemporaryFile(1 << 20), encoder  # noqa: SIM115
        self.count = self.tokens = self.vectors = self.long = self.with_images = self._batches = 0
        self.as_text: dict[str, None] = {}  # all that some row has as plain text
        self.start_sha256: str | None = None
        digest = hashlib.sha256()
        with bar(progress, "Checking", None, "rows") as advance:
            for rows in encoder.batches(prompts):
                if why_left_out and not (rows := self._kept(rows, why_left_out)):
                    continue
                self.remarks.update(remark for row in rows for remark in row.remarks)
                for row, record in zip(rows, as_stored([row.record for row in rows])):
                    row.record, row.added_columns = record | row.added_columns, {}
                lengths = [len(row.ids) for row in rows]
                self.as_text |= dict.fromkeys(what for row in rows for what in row.as_text)
                self.tokens += sum(lengths)
                self.vectors += sum(row.vectors(encoder.tokens.pooled) for row in rows)
                self.long += sum(length > long_from for length in lengths) if long_from else 0
                self.with_images += sum(row.images is not None for row in rows)
                if self.count < start <= self.count + len(rows):
                    (shorter := digest.copy()).update(self.hashed(rows[: start - self.count]))
                    self.start_sha256 = shorter.hexdigest()
                digest.update(self.hashed(rows))
                self._write(rows)
                advance(len(rows))
        self.sha256 = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for _ in range(self._batches):
            for row in pickle.load(self._file):
                if row.images:
                    row.images.processor = self._encoder.processor
                yield row

    def hashed(self, rows: list[Row]) -> bytes:
        """All that the rows' results depend on."""
        parts = [encode_rows(row.record for row in rows), ids_digest(rows).encode()]
        parts.append(np.array([row.wanted for row in rows], "<i8").tobytes())
        parts += [row.scattered.astype("<i4").tobytes() for row in rows if row.scattered is not None]
        if answers := [side.answer.tolist() for row in rows for side, _ in row.sides if len(side.answer)]:
            parts.append(json.dumps(answers).encode())
        if not self._encoder.tokens.needs_span:
            parts.append(np.array([row.span for row in rows if row.span], "<i8").tobytes())
        return b"".join([*parts, *(row.images.digest.encode() for row in rows if row.images)])

    def close(self) -> None:
        self._file.close()

    def _kept(self, rows: list[Row], why_left_out: Callable[[Row], str | None]) -> list[Row]:
        """Number the rows that stay without gaps. Their column `hookscope_row` keeps their place in the input."""
        kept = list[Row]()
        for row in rows:
            if remark := why_left_out(row):
                self.remarks[remark] += 1
            else:
                row.number = self.count + len(kept)
                kept.append(row)
        return kept

    def _write(self, rows: list[Row]) -> None:
        try:
            pickle.dump(rows, self._file)
        except OSError as error:
            raise HookscopeError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error
        self.count += len(rows)
        self._batches += 1


def ids_digest(rows: list[Row]) -> str:
    lengths = np.array([len(row.ids) for row in rows])
    return hashlib.sha256(np.concatenate([lengths, *(row.ids for row in rows)]).astype("<i4").tobytes()).hexdigest()
