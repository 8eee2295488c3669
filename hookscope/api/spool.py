"""A whole input, checked and kept in a private temporary file, so that memory does not grow with it."""

import hashlib
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.progress import bar
from hookscope.core.rows import Row, check_columns
from hookscope.store.shards import encode_rows
from hookscope.text.encoding import Encoder
from hookscope.text.prompts import Prompt


class Spool:
    """Rows as they will be stored: each `record` has hookscope's columns too."""

    def __init__(self, prompts: Iterable[Prompt], encoder: Encoder, progress: bool, long_from: int | None) -> None:
        """`long` will count the rows with more than `long_from` tokens."""
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self.count = self.tokens = self.vectors = self.long = self._batches = 0
        self.as_text: dict[str, None] = {}  # all that some row has as plain text
        digest = hashlib.sha256()
        with bar(progress, "Reading", None, "rows") as advance:
            for rows in encoder.batches(map(_as_stored, prompts)):
                for row in rows:
                    row.record = row.record | row.added_columns
                    self.as_text |= dict.fromkeys(row.as_text)
                    self.tokens += len(row.ids)
                    self.vectors += 1 if encoder.tokens.pooled else row.wanted[1] - row.wanted[0]
                    self.long += long_from is not None and len(row.ids) > long_from
                digest.update(encode_rows(row.record for row in rows) + ids_digest(rows).encode())
                digest.update(np.array([row.wanted for row in rows], "<i8").tobytes())
                answers = [side.answer.tolist() for row in rows for side, _ in row.sides if len(side.answer)]
                digest.update(json.dumps(answers).encode() if answers else b"")
                if not encoder.tokens.needs_span:
                    digest.update(np.array([row.span for row in rows if row.span], "<i8").tobytes())
                self._write(rows)
                advance(len(rows))
        self.sha256 = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

    def _write(self, rows: list[Row]) -> None:
        try:
            pickle.dump(rows, self._file)
        except OSError as error:
            raise HookscopeError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error
        self.count += len(rows)
        self._batches += 1


def _as_stored(prompt: Prompt) -> Prompt:
    return replace(prompt, record=json.loads(encode_rows([check_columns(prompt.record, prompt.place)])))


def ids_digest(rows: list[Row]) -> str:
    lengths = np.array([len(row.ids) for row in rows])
    return hashlib.sha256(np.concatenate([lengths, *(row.ids for row in rows)]).astype("<i4").tobytes()).hexdigest()
