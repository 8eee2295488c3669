"""The options of an extraction, declared once for Python and the command line."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hookscope.errors import HookscopeError, listing

DTYPES = ("float32", "bfloat16", "float16", "float64")


def _option(default: Any, help: str, **flag: Any) -> Any:
    """`flag` has what argparse needs beyond the help."""
    return field(default=default, metadata={"help": help, **flag})


@dataclass
class Options:
    out: str | Path | None = None
    progress: bool = False
    layers: Any = _option(None, "such as 0,8-12,-1; layer k follows k blocks (default: all)")
    sites: Any = _option(("resid",), "resid, attn, mlp, final or module globs, with commas (default: resid)")
    tokens: str | int = _option("last", "last, mean, last:N, all, span, span-last or span-mean (default: last)")
    chat: bool = _option(False, "put each text into the chat template, as a user's message", action="store_true")
    generation_prompt: bool | None = _option(
        None, "end a chat with the assistant's header (default: unless the assistant spoke last)", action="both"
    )
    max_length: int | None = _option(None, "most tokens in a row (default: the model's context)", type=int)
    truncate: str | None = _option(
        None, "cut longer rows on this side, in place of an error", choices=("left", "right")
    )
    blocks: Any = _option(None, "glob for the blocks, where they cannot be found")
    dtype: Any = _option(None, "default: float32 on a CPU, else the checkpoint's", choices=("auto", *DTYPES))
    device: Any = _option(None, "cpu, cuda:0, mps, ... (default: spread over the accelerators)")
    revision: str | None = _option(None, "the model's branch, tag or commit on the hub")
    trust_remote_code: bool = _option(False, "run the Python code that comes with the model", action="store_true")
    stream_weights: bool = _option(False, "read each block's weights when its turn comes", action="store_true")
    plan: str = _option("auto", "default: block-wise where it proves exact", choices=("auto", "block-wise", "padded"))
    chunk_tokens: int | None = _option(None, "tokens in one call of a block", type=int)
    shard_rows: int | None = _option(None, "rows in a window, and so in a shard (default: up to 512)", type=int)
    overwrite: bool = _option(False, "start anew where the folder holds a run", action="store_true")

    def __post_init__(self) -> None:
        if self.dtype is not None:
            self.dtype = str(self.dtype).removeprefix("torch.")
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if value is not None and choices and value not in choices:
                raise HookscopeError(f"{option.name} is one of {listing(choices)}, not {value!r}.")
            if value is not None and option.metadata.get("type") is int:
                check_count(option.name, value)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise HookscopeError(f"{name} (--{name.replace('_', '-')}) is a whole number from {least} on, not {value!r}.")
