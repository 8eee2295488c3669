"""From a call's data and options to its prompts: choose or fill each row's prompt, with what goes beside it."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from hookscope.chats.chat_apis import role_of
from hookscope.chats.conversations import COLUMNS, REQUEST_COLUMN, column_of_log, is_conversation, with_surroundings
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.options import Options
from hookscope.core.records import Record, check_columns
from hookscope.core.values import as_list, parsed, plain
from hookscope.data.locations import names_data
from hookscope.data.prompts import Prompt
from hookscope.data.records import messages_in, missing_column, read_records, rows_in, value_at
from hookscope.data.templates import Template, checked_template, fields_of, fill

IDS, MASK = "input_ids", "attention_mask"
USUAL_COLUMNS = ("prompt", "text", *COLUMNS, IDS)
_BESIDE = {"spans": "span_column", "answers": "answer_column", "against": "against_column"}
_MESSAGES_AS_JSON = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ENDED = object()


def read_prompts(data: Any, options: Options, stores: bool = False, **beside: Iterable[Any] | None) -> Iterator[Prompt]:
    """`beside` may have `spans`, `records`, `answers` and `against`, each with an entry for every row of `data`.

    One text, or one span, serves all rows. A call that `stores` its rows has their columns checked.
    """
    lists = {name: values for name, values in beside.items() if values is not None}
    columns = {name: column for name, option in _BESIDE.items() if (column := getattr(options, option))}
    for name in lists.keys() & columns.keys():
        raise HookscopeError(f"Give either {name} or {_BESIDE[name]}=, and not both.")
    for_all = {name: lists.pop(name) for name in list(lists) if _serves_all_rows(name, lists[name])}
    chooser, in_files = _Chooser(options), isinstance(data, Path) or (isinstance(data, str) and names_data(data))
    if not in_files and (options.format or options.encoding or options.quoting):
        raise HookscopeError("format=, encoding= and quoting= are for files. Give a pathlib.Path, or leave them out.")
    folders: list[Path | None] = [None]  # the last is that of the file being read
    rows = read_records(
        [data] if isinstance(data, str) and not in_files else data,
        chooser.needed,
        list(columns.values()),
        options.format,
        encoding=options.encoding,
        quoting=options.quoting,
        on_file=lambda file: folders.append(
            Path(file.path).parent if "local" in getattr(file.system, "protocol", ()) else None
        ),
    )
    entries = [rows_in(one, name) if name == "records" else _entries(one, name) for name, one in lists.items()]
    zipped = itertools.zip_longest(rows, *entries, fillvalue=_ENDED)
    for number, (placed, *others) in enumerate(itertools.islice(zipped, options.limit)):
        given: dict[str, Any] = dict(zip(lists, others))
        if placed is _ENDED or (others and any(entry is _ENDED for entry in others)):
            ended = [name for name, entry in (("prompts", placed), *given.items()) if entry is _ENDED]
            longer = next(name for name in ("prompts", *given) if name not in ended)
            raise HookscopeError(
                f"Row {number}: {ended[0]} ends after {number} rows, and {longer} goes on. Give lists of one length."
            )
        place, row = placed  # type: ignore[misc]
        given |= for_all
        settings = row if isinstance(row, Mapping) else {}
        for name, column in columns.items():
            given[name] = _beside(settings, name, column, place)
        answer = "" if given.get("answers", "") is None else given.get("answers")  # which is refused as empty
        rival = "" if given.get("against", "") is None else given.get("against")
        added = check_columns(given["records"], place) if "records" in given else {}
        if chooser.has_variants and added.keys() & {"variant", "item"}:
            raise HookscopeError(f"{place}: variants have the columns 'variant' and 'item'. Rename yours in records=.")
        for value, record, where in chooser.prompts_of(row, place, number, in_files):
            yield Prompt(
                value,
                where,
                check_columns(record, place) | added if stores else record,
                given.get("spans"),
                answer,
                False,
                rival,
                settings,
                folders[-1],
            )


def _serves_all_rows(name: str, value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and [isinstance(one, Integral) for one in value] == [True, True]
    return name != "records" and isinstance(value, str) or name == "spans" and is_pair


def _entries(values: Any, name: str) -> Iterable[Any]:
    if not isinstance(values, Iterable) or hasattr(values, "columns"):
        raise HookscopeError(f"{name} is a list with an entry for each row, not {values!r:.60}.")
    return [values] if isinstance(values, Mapping) else values


def _beside(row: Mapping[str, Any], name: str, column: str, place: str) -> Any:
    value = _cell(row, column, place, f"--{_BESIDE[name].replace('_', '-')} ({_BESIDE[name]}=)")
    return str(value) if name != "spans" and isinstance(value, int | float) else value


def _cell(row: Mapping[str, Any], column: str, place: str, flag: str) -> Any:
    try:
        return plain(value_at(row, column))
    except LookupError:
        raise missing_column(place, [column], list(row), flag) from None


class _Chooser:
    """Gives a row's prompt, or one for each variant."""

    def __init__(self, options: Options) -> None:
        columns, templates = options.text_column, options.prompt_template
        if columns is not None and templates is not None:
            raise HookscopeError("Give either text_column (--text-column) or prompt_template (--prompt-template).")
        self._columns: list[str] = list(dict.fromkeys(as_list(columns)))
        if columns is not None and not (self._columns and all(isinstance(one, str) and one for one in self._columns)):
            raise HookscopeError(f"text_column is a column's name, or a list of those, not {columns!r:.60}.")
        named = (
            templates if isinstance(templates, Mapping) and templates else {} if templates is None else {"": templates}
        )
        self._templates: dict[str, Template] = {
            str(name): checked_template(one, f"The template {name!r}" if name else "prompt_template")
            for name, one in named.items()
        }
        self.has_variants = isinstance(templates, Mapping) or len(self._columns) > 1
        fields = [field for template in self._templates.values() for field in fields_of(template)]
        if self._templates and not fields:
            raise HookscopeError("The template names no column. Write {column} where a row's value goes.")
        self.needed = self._columns or list(dict.fromkeys(fields)) or list(USUAL_COLUMNS)
        self._found: str | None = None  # the usual column that the first row has

    def prompts_of(self, row: Any, place: str, number: int, in_files: bool) -> Iterator[tuple[Any, Record, str]]:
        """Each with its columns and its place."""
        if not isinstance(row, Mapping):
            if self._columns or (self._templates and not isinstance(row, str)):
                raise HookscopeError(f"{place} is {row!r:.60}, which has no columns. Give a table, or dicts.")
            if not self._templates:
                own = {"messages": as_list(row)} if is_conversation(plain(row)) else {}
                yield row, {"prompt": row} if isinstance(row, str) else own, place
                return
            row = {"prompt": row}
        if not self._columns and not self._templates:
            yield self._usual(row, place, in_files), dict(row), place
        for name in self._columns or self._templates:
            record, where = dict(row), f"{place}, variant {name!r}" if self.has_variants else place
            if self._templates:
                value = fill(self._templates[name], row, place, f"the template {name!r}" if name else "the template")
                record |= {f"input_{own}": record.pop(own) for own in ("prompt", "messages") if own in row}
                record["prompt" if isinstance(value, str) else "messages"] = value
            else:
                value = _prompt_in(row, name, place)
            if self.has_variants:
                record |= {f"input_{own}": row[own] for own in ("variant", "item") if own in row}
                record |= {"variant": name, "item": number}
            yield value, record, where

    def _usual(self, row: Mapping[str, Any], place: str, in_files: bool) -> Any:
        """A table keeps to the column of its first row. In a list, each dict may be a conversation of its own kind."""
        if self._found is None or not in_files:
            found = [name for name in ("prompt", "text", "messages") if row.get(name) is not None]
            found = found or [name for name in USUAL_COLUMNS if name in row][:1]
            if column := column_of_log(row) or (
                REQUEST_COLUMN if not in_files and row.keys() == {REQUEST_COLUMN} else None
            ):
                found = [column]
            if len(found) > 1 and (in_files or "messages" not in found):
                raise HookscopeError(
                    f"{place} has the columns {listing(found)}. Choose one with --text-column (text_column=)."
                )
            if not found:
                raise missing_column(
                    place, USUAL_COLUMNS[:5], list(row), "--text-column (text_column=); several give variants"
                )
            self._found = found[-1]
        return row if self._found == REQUEST_COLUMN in row else _prompt_in(row, self._found, place)


def _prompt_in(row: Mapping[str, Any], column: str, place: str) -> Any:
    value = _cell(row, column, place, "--text-column (text_column=)")
    path, _, name = ("", "", column) if column in row else column.rpartition(".")
    holder = parsed(plain(value_at(row, path))) if path else row
    if isinstance(holder, Mapping) and name == column_of_log(holder) and is_conversation(parsed(value)):
        return holder
    is_json = column not in ("prompt", "text") and isinstance(value, str) and _MESSAGES_AS_JSON.match(value)
    value = messages_in(value, place) if is_json or column in (*COLUMNS, IDS) else value
    if isinstance(value, list) and is_conversation(value) and column != "prompt":
        value = _question_for(value, row, place) + value if column not in COLUMNS else value
        return with_surroundings(value, row, holder) if path and isinstance(holder, Mapping) else value
    are_ids = isinstance(value, list) and value and type(value[0]) is int
    if are_ids and (mask := plain(messages_in(row.get(MASK), place))) is not None:
        if not isinstance(mask, list) or not isinstance(value, list) or len(mask) != len(value):
            raise HookscopeError(
                f"{place}: {MASK!r} is not a list as long as {column!r}. Give both as the tokenizer did."
            )
        return [id for id, real in zip(value, mask) if real]
    return value


def _question_for(messages: list[Any], row: Mapping[str, Any], place: str) -> list[Any]:
    """TRL keeps a prompt apart from its replies. Messages that do not start with the assistant have their own."""
    first, prompt = plain(messages[0]), plain(row.get("prompt"))
    if not prompt or not isinstance(first, Mapping) or role_of(first) != "assistant":
        return []
    prompt = messages_in(prompt, place) if isinstance(prompt, str) and _MESSAGES_AS_JSON.match(prompt) else prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_list(prompt)
