"""The options of a run, declared once for Python and the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

from hookscope.core.errors import HookscopeError, listing

DTYPES = ("float32", "bfloat16", "float16", "float64")
MAX_NEW_TOKENS = 96
METHODS = ("auto", "delete", "estimate", "knock-out")  # of attribution


class Loading(TypedDict, total=False):
    """The keywords that say how a model is loaded and run. `Options` has their defaults and meanings."""

    dtype: Any
    device: Any
    revision: str | None
    trust_remote_code: bool
    stream_weights: bool
    plan: str
    chunk_tokens: int | None


class Opening(Loading, total=False):
    blocks: Any


class Attributing(Opening, total=False):
    progress: bool
    template_args: dict[str, Any] | None
    control_tokens: bool
    max_length: int | None
    truncate: str | None


class Running(Attributing, total=False):
    """With all that say how a prompt becomes tokens."""

    generation_prompt: bool | None
    continue_message: bool


class Writing(TypedDict, total=False):
    shard_rows: int | None
    overwrite: bool


class Extracting(Running, Writing, total=False):
    pass


class Studying(Loading, Writing, total=False):
    layers: Any
    template_args: dict[str, Any] | None
    control_tokens: bool


def _option(default: Any, help: str, **flag: Any) -> Any:
    """`flag` has what argparse needs beyond the help."""
    return field(default=default, metadata={"help": help, **flag})


@dataclass
class Options:
    out: str | Path | None = None
    progress: bool = False
    gradients: bool = False  # of the answers' metric are read, in place of the states
    small_effects: bool = False  # are to be measured, so an accelerator gets float32 by default too
    layers: Any = _option(None, "such as 0,8-12,-1; layer k follows k blocks (default: all)")
    sites: Any = _option(
        ("resid",), "resid (default), attn, mlp, heads, neurons, final, attention or module globs, with commas"
    )
    tokens: str | int = _option("last", "last, mean, last:N, all, span, span-last or span-mean (default: last)")
    chat: bool = _option(False, "put each text into the chat template, as a user's message", action="store_true")
    generation_prompt: bool | None = _option(
        None, "end a chat with the assistant's header (default: unless the assistant spoke last)", action="both"
    )
    continue_message: bool = _option(False, "leave a last assistant message open", action="store_true")
    template_args: dict[str, Any] | None = _option(
        None, "a variable for the chat template, such as enable_thinking=false", action="pairs", flag="--template-arg"
    )
    control_tokens: bool = _option(
        False, "read a special token that a message spells out as that token, not as text", action="store_true"
    )
    max_length: int | None = _option(None, "most tokens in a row (default: the model's context)", type=int)
    truncate: str | None = _option(
        None, "cut longer rows on this side, in place of an error", choices=("left", "right")
    )
    blocks: Any = _option(None, "glob for the blocks, where they cannot be found")
    dtype: Any = _option(
        None,
        "default: float32 on a CPU and in a study, else or if quantised the checkpoint's",
        choices=("auto", *DTYPES),
    )
    device: Any = _option(None, "cpu, cuda:0, mps, ... (default: spread over the accelerators)")
    revision: str | None = _option(None, "the model's branch, tag or commit on the hub")
    trust_remote_code: bool = _option(False, "run the Python code that comes with the model", action="store_true")
    stream_weights: bool = _option(False, "read each block's weights when its turn comes", action="store_true")
    plan: str = _option("auto", "default: block-wise where it proves exact", choices=("auto", "block-wise", "padded"))
    chunk_tokens: int | None = _option(None, "tokens in one call of a block", type=int)
    shard_rows: int | None = _option(None, "rows in a window, and so in a shard (default: up to 512)", type=int)
    overwrite: bool = _option(False, "start anew where the folder holds a run", action="store_true")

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
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if value is not None and choices and value not in choices:
                raise HookscopeError(f"{option.name} is one of {listing(choices)}, not {value!r}.")
            if value is not None and option.metadata.get("type") is int:
                check_count(option.name, value)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise HookscopeError(f"{name} (--{name.replace('_', '-')}) is a whole number from {least} on, not {value!r}.")
