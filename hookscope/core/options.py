"""The options of a run, declared once for Python and the command line."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from enum import Flag
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any

from hookscope.core.errors import HookscopeError, listing

DTYPES = ("float32", "bfloat16", "float16", "float64")
FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "xlsx", "eval")
MAX_NEW_TOKENS = 96
FALSE_ALARMS = 0.01
UNCHECKED = "block-wise, unchecked"  # the plan of a run that its user lets go on after a failed check of real work
METHODS = ("auto", "delete", "estimate", "knock-out")  # of attribution


class Topic(Flag):
    """What an option is about. A call takes those about some of these things."""

    MODEL, BLOCKS, PROGRESS, TEMPLATE, LENGTH, CHAT_END, FOLDER, LAYERS = (1 << n for n in range(8))
    ENCODING, DATA, SPANS, ANSWERS, TRUNCATION, SKIPPING = (1 << n for n in range(8, 14))


# What a call annotates its `**options` with. `public` spells them out in its signature, and the parser as flags.
_ASKING = Topic.MODEL | Topic.BLOCKS | Topic.PROGRESS | Topic.TEMPLATE | Topic.LENGTH | Topic.TRUNCATION
Opening = Annotated[Any, Topic.MODEL | Topic.BLOCKS]
Attributing = Annotated[Any, _ASKING]
_RUNNING = _ASKING | Topic.CHAT_END | Topic.ENCODING | Topic.DATA
Tracing = Annotated[Any, _ASKING | Topic.CHAT_END]
Running = Annotated[Any, _RUNNING]
Reading = Annotated[Any, _RUNNING | Topic.SPANS | Topic.SKIPPING]
Scoring = Annotated[Any, _RUNNING | Topic.ANSWERS]
Extracting = Annotated[Any, _RUNNING | Topic.FOLDER | Topic.SPANS | Topic.SKIPPING]
Scanning = Annotated[Any, _RUNNING | Topic.FOLDER | Topic.SPANS]
Differentiating = Annotated[Any, _RUNNING | Topic.FOLDER | Topic.SPANS | Topic.ANSWERS]
Studying = Annotated[Any, Topic.MODEL | Topic.TEMPLATE | Topic.FOLDER | Topic.LAYERS | Topic.ENCODING]


def _option(default: Any, about: Topic | None, help: str | None = None, **flag: Any) -> Any:
    """One with a `help` is also a flag, and `flag` has what argparse needs beyond that."""
    return field(default=default, metadata={"about": about, "flag": help and {"help": help, **flag}})


def options_of(call: Any) -> list[Field]:
    """`call` is one of the annotations above."""
    (taken,) = call.__metadata__
    return [option for option in fields(Options) if (option.metadata.get("about") or Topic(0)) & taken]


@dataclass
class Options:
    out: str | Path | None = None
    progress: bool = _option(False, Topic.PROGRESS)
    gradients: bool = False  # of the answers' metric are read, in place of the states
    small_effects: bool = False  # are to be measured, so an accelerator gets float32 by default too
    text_column: Any = _option(
        None,
        Topic.DATA,
        "the prompts' column (default: prompt, text or messages); repeat for variants",
        action="append",
        metavar="C",
    )
    prompt_template: Any = _option(
        None,
        Topic.DATA,
        "a text, or a JSON list of messages, with {column}; repeat as NAME=TEMPLATE for variants",
        action="append",
        metavar="T",
    )
    span_column: str | None = _option(None, Topic.SPANS, "the column with each row's span of text", metavar="C")
    answer_column: str | None = _option(None, Topic.ANSWERS)
    against_column: str | None = _option(None, Topic.ANSWERS)
    limit: int | None = _option(None, Topic.DATA, "only the first N rows", type=int)
    format: str | None = _option(None, Topic.DATA, "default: by the file's suffix", choices=FORMATS)
    encoding: str | None = _option(None, Topic.ENCODING, "of a file, such as cp1252 or utf-16 (default: UTF-8)")
    quoting: str | None = _option(
        None,
        Topic.ENCODING,
        "of a table: csv if quotes enclose cells, none if every quote is text (default: as the file shows)",
        choices=("csv", "none"),
    )
    layers: Any = _option(None, Topic.LAYERS, "such as 0,8-12,-1; layer k follows k blocks (default: all)")
    sites: Any = _option(
        ("resid",), None, "resid (default), attn, mlp, heads, neurons, final, attention or module globs, with commas"
    )
    tokens: str | int = _option(
        "last",
        None,
        "last (default), mean, last:N, all, after-first, image, span, or a role: system, user, assistant, tool, "
        "thought, call; span and roles also with -last or -mean, after-first with -mean, and roles with -turns",
    )
    skip_empty: bool = _option(
        False, Topic.SKIPPING, "leave out and count the rows that lack the chosen tokens", action="store_true"
    )
    chat: bool = _option(False, None, "put each text into the chat template, as a user's message", action="store_true")
    generation_prompt: bool | None = _option(
        None,
        Topic.CHAT_END,
        "end a chat with the assistant's header (default: unless the assistant spoke last)",
        action="both",
    )
    continue_message: bool = _option(False, Topic.CHAT_END, "leave a last assistant message open", action="store_true")
    template_args: dict[str, Any] | None = _option(
        None,
        Topic.TEMPLATE,
        "a variable for the chat template, such as enable_thinking=false",
        action="pairs",
        flag="--template-arg",
    )
    control_tokens: bool = _option(
        False,
        Topic.TEMPLATE,
        "read a special token that a message spells out as that token, not as text",
        action="store_true",
    )
    max_length: int | None = _option(
        None, Topic.LENGTH, "most tokens in a row (default: the model's context)", type=int
    )
    truncate: str | None = _option(
        None, Topic.TRUNCATION, "cut longer rows on this side, in place of an error", choices=("left", "right")
    )
    blocks: Any = _option(None, Topic.BLOCKS, "glob for the blocks, where they cannot be found")
    dtype: Any = _option(
        None,
        Topic.MODEL,
        "default: float32 on a CPU and in a study; otherwise, and for quantised models, the checkpoint's",
        choices=("auto", *DTYPES),
    )
    device: Any = _option(None, Topic.MODEL, "cpu, cuda:0, mps, ... (default: spread over the accelerators)")
    revision: str | None = _option(None, Topic.MODEL, "the model's branch, tag or commit on the hub")
    trust_remote_code: bool = _option(
        False, Topic.MODEL, "run the Python code that comes with the model", action="store_true"
    )
    stream_weights: bool = _option(
        False, Topic.MODEL, "read each block's weights when its turn comes", action="store_true"
    )
    tensor_parallel: int | None = _option(
        None, Topic.MODEL, "split the model over each N processes of a launch", type=int
    )
    plan: str = _option(
        "auto", Topic.MODEL, "default: block-wise where it proves exact", choices=("auto", "block-wise", "padded")
    )
    chunk_tokens: int | None = _option(None, Topic.MODEL, "tokens in one call of a block", type=int)
    shard_rows: int | None = _option(
        None, Topic.FOLDER, "rows in a window, and so in a shard (default: up to 512)", type=int
    )
    overwrite: bool = _option(False, Topic.FOLDER, "start anew where the folder holds a run", action="store_true")

    def __post_init__(self) -> None:
        if not isinstance(self.sites, str):
            self.sites = tuple(self.sites)
        if self.template_args is not None and not isinstance(self.template_args, Mapping):
            raise HookscopeError(f"template_args is a dict of names and values, not {self.template_args!r:.60}.")
        if self.continue_message and self.generation_prompt:
            raise HookscopeError("continue_message leaves a message open and generation_prompt starts one. Choose one.")
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
        for option in fields(self):
            flag = option.metadata.get("flag") or {}
            value, choices = getattr(self, option.name), flag.get("choices")
            if value is not None and choices and value not in choices:
                raise HookscopeError(f"{option.name} is one of {listing(choices)}, not {value!r}.")
            if value is not None and flag.get("type") is int:
                check_count(option.name, value)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise HookscopeError(f"{name} (--{name.replace('_', '-')}) is a whole number from {least} on, not {value!r}.")
