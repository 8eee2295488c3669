"""`load_model`: a model to keep, for edits and for many calls."""

from pathlib import Path
from typing import Any

import torch

from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import Options
from hookscope.model.blocks import Blocks
from hookscope.model.loading import ModelSource


@public
def load_model(
    name: str | Path,
    device: Any = None,
    dtype: Any = None,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    stream_weights: bool = False,
    tensor_parallel: int | None = None,
    blocks: Blocks = None,
) -> Any:
    """Load the plain transformers model, just as the other calls load one by name.

        model = hookscope.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        with hookscope.steer(model, layer=12, vector=vector):
            replies = hookscope.generate(model, prompts)

    `name` is a hub name, a folder, an adapter's folder or a GGUF file. hookscope remembers its tokenizer, so no call
    needs `tokenizer=`. By default the model is spread over the accelerators in its checkpoint's dtype, or else is on
    the CPU in float32. The other options are those of `extract` for loading. A model that needs `blocks` needs
    it in each later call too.
    """
    if not isinstance(name, str | Path):
        raise HookscopeError(f"load_model takes a hub name or a path, not a {type(name).__name__}.")
    options = Options(
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
        stream_weights=stream_weights,
        tensor_parallel=tensor_parallel,
        blocks=blocks,
    )
    with torch.inference_mode(False):  # weights that were loaded under it could not join a graph
        source = ModelSource(name, None, options)
        source.remember(name)
    return source.stack.model
