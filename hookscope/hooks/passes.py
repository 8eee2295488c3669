"""Work out, from the arguments of a caller's forward pass, which tokens are real."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.errors import HookscopeError
from hookscope.hooks.blocks import Stack


@dataclass
class Generation:
    """One call of `generate`."""

    arguments: dict[str, Any]
    defaults: Any  # the model's generation config
    steps: int = 0
    anchors: list[int] = field(default_factory=list)  # each row's last prompt token, among its real ones

    def option(self, name: str) -> Any:
        given = self.arguments.get(name, getattr(self.arguments.get("generation_config"), name, None))
        return getattr(self.defaults, name, None) if given is None else given

    @property
    def prompt(self) -> Tensor | None:
        found = (self.arguments.get(name) for name in ("inputs_embeds", "inputs", "input_ids"))
        return next((value for value in found if isinstance(value, Tensor)), None)

    @property
    def drafts(self) -> bool:
        """Whether guessed tokens follow the prompt in the first pass."""
        return any(self.option(name) for name in ("assistant_model", "prompt_lookup_num_tokens"))

    def new_tokens(self, output: Any) -> list[int]:
        """How many tokens each sequence got, up to and including its end token."""
        sequences = getattr(output, "sequences", output).cpu().numpy()
        given = self.arguments.get("inputs", self.arguments.get("input_ids"))
        start = sequences.shape[1] - self.steps
        if isinstance(given, Tensor) and not given.is_floating_point():
            start = max(start, given.shape[1]) if given.shape[1] < sequences.shape[1] else start
        ends, pad = self.option("eos_token_id"), self.option("pad_token_id")
        ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        counts = []
        for new in sequences[:, max(start, 0) :]:
            ended, unpadded = np.flatnonzero(np.isin(new, ends)), np.flatnonzero(new != pad)
            counts.append(int(ended[0] if len(ended) else unpadded[-1] if len(unpadded) else 0) + 1)
        return counts


@dataclass
class Pass:
    """One trip through the blocks."""

    real: np.ndarray  # [batch, tokens], true at real tokens
    positions: np.ndarray | None  # [batch, tokens], where the model was given or made them
    ids: np.ndarray | None  # [batch, tokens], where the model was given them
    past: int  # tokens already in the cache
    continued: bool  # it extends a cache that an earlier watched pass filled
    generation: Generation | None
    step: int = 0  # within the generation
    repeats: int = 1  # batch rows for each prompt: beams, or several return sequences

    @property
    def shape(self) -> tuple[int, int]:
        return self.real.shape[0], self.real.shape[1]

    @property
    def paths(self) -> list[np.ndarray]:
        """Each batch row's real tokens, as indices into the flattened batch."""
        return [row * self.shape[1] + np.flatnonzero(real) for row, real in enumerate(self.real)]

    @property
    def anchors(self) -> list[int | None]:
        """Where in each path the prompt's last token is, if this pass has it."""
        if self.generation is not None and (not self.step or (self.shape[1] > 1 and not self.past)):
            return list(self.generation.anchors)
        if self.step or self.continued:
            return [None] * len(self.real)
        return [int(count) - 1 for count in self.real.sum(1)]


def read_pass(
    frames: list[dict[str, Any]], shape: tuple[int, int], past: int, continued: bool, generation: Generation | None
) -> Pass:
    """`frames` has the named arguments of the calls under way, outermost first and the first block's last."""
    step = generation.steps if generation else 0
    if generation and generation.option("prefill_chunk_size"):
        raise HookscopeError("Chunked prefill splits a prompt over several passes. Leave out prefill_chunk_size.")
    real = np.ones(shape, bool) if step and (past or shape[1] == 1) else _real_tokens(frames[:-1], shape, past)
    for row in np.flatnonzero(~real.any(1)):
        raise HookscopeError(f"Row {row} of the batch has no real token: its attention mask is all 0.")
    positions, ids = (_per_token(frames, name, shape) for name in ("position_ids", "input_ids"))
    found = Pass(real, positions, ids, past, continued, generation, step)
    if not step:
        _refuse_packing(frames, found)
    if generation:
        generation.steps += 1
        prompt = generation.prompt
        found.repeats = max(1, shape[0] // len(prompt)) if prompt is not None else 1
        if not step:
            end = prompt.shape[1] - past if generation.drafts and prompt is not None else None
            generation.anchors = (real[:, :end].sum(1) - 1).tolist()
    return found


def _real_tokens(frames: list[dict[str, Any]], shape: tuple[int, int], past: int) -> np.ndarray:
    masks = [frame["attention_mask"] for frame in reversed(frames) if frame.get("attention_mask") is not None]
    flat = [mask for mask in masks if isinstance(mask, Tensor) and mask.ndim == 2]
    for mask in flat:
        if mask.shape[0] == shape[0] and mask.shape[1] in (shape[1], past + shape[1]):
            values = mask[:, -shape[1] :].detach().float().cpu().numpy()
            if not np.isin(values, (0, 1)).all():
                raise HookscopeError(
                    "The attention mask has values other than 0 and 1, as packed sequences do. "
                    "Put one prompt in each row, with 1 at its real tokens."
                )
            return values == 1
    if flat and not all(bool((mask == 1).all()) for mask in flat):
        raise HookscopeError(
            f"The attention mask is {list(flat[0].shape)}, but the blocks see [batch, tokens] = {list(shape)}, "
            "so the real tokens cannot be found. Run the prompts without padding."
        )
    if masks and not flat:
        return _from_square_mask(masks[-1], shape, past)
    for name, value in (item for frame in frames for item in frame.items()):
        if not masks and name.endswith("mask") and isinstance(value, Tensor) and value.shape == shape:
            raise HookscopeError(
                f"The argument {name!r} looks like a padding mask, but not whether 1 means real or padding. "
                "Name it attention_mask, with 1 at real tokens."
            )
    return np.ones(shape, bool)


def _from_square_mask(mask: Any, shape: tuple[int, int], past: int) -> np.ndarray:
    """A [batch, heads, queries, keys] mask is understood when it is causal with some keys left out."""
    mask = mask.get("full_attention", next(iter(mask.values()))) if isinstance(mask, dict) else mask
    if mask is None:
        return np.ones(shape, bool)
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == shape[1] and mask.shape[3] >= past + shape[1]:
        square = mask[:, 0, :, past : past + shape[1]]
        allowed = (square == 0 if square.is_floating_point() else square.bool()).expand(shape[0], -1, -1)
        real = allowed[:, -1]
        if bool(((allowed == (real[:, None, :] & torch.ones_like(allowed[0]).tril())) | ~real[:, :, None]).all()):
            return real.cpu().numpy()
    raise HookscopeError(
        "This attention mask is not a causal mask with padding: it may pack several prompts into a row. "
        "Pass a [batch, tokens] mask, with one prompt a row."
    )


def _per_token(frames: list[dict[str, Any]], name: str, shape: tuple[int, int]) -> np.ndarray | None:
    for frame in reversed(frames):
        given = frame.get(name)
        if isinstance(given, Tensor) and given.shape in (shape, (1, shape[1])):
            return given.expand(shape).cpu().numpy()
    return None


def _refuse_packing(frames: list[dict[str, Any]], found: Pass) -> None:
    bounds = [frame["cu_seq_lens_q"] for frame in frames if frame.get("cu_seq_lens_q") is not None]
    restarts = found.positions is not None and any(
        (np.diff(positions[real]) < 0).any() for positions, real in zip(found.positions, found.real)
    )
    if restarts or any(len(starts) - 1 > len(found.real) for starts in bounds):
        raise HookscopeError(
            "This batch packs several prompts into one row (its positions start again). Put one prompt in each row."
        )


def rope_threshold(config: Any) -> int | None:
    """The length past which `dynamic` or `longrope` rotary tables depend on the longest prompt in a call."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = []
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        name = kind.get("rope_type") or kind.get("type") or ""
        if "dynamic" in name:
            limits.append(config.max_position_embeddings)
        elif name == "longrope" or "long_mscale" in kind:
            original = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
            limits.append(kind.get("original_max_position_embeddings", original))
    return min(limits, default=None)


def has_recurrence(stack: Stack) -> bool:
    """Whether tokens also mix outside attention, through a convolution or a state."""
    inner = (module for block in stack.blocks for module in block.modules())
    return any(getattr(outer, "_is_stateful", False) for outer in stack.ancestors) or any(
        isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) for module in inner
    )


def padding_effect(stack: Stack, found: Pass) -> str | None:
    """Why this batch's padding makes the model's states differ from those of each prompt alone, if it does."""
    threshold = rope_threshold(stack.config)
    if found.real.all():
        return None
    if threshold and found.past + found.shape[1] > threshold:
        return f"this model's rotary tables depend on the longest prompt once a batch passes {threshold} tokens"
    if (np.diff(found.real.astype(int)) <= 0).all():  # padded on the right
        return None
    if has_recurrence(stack):
        return "left padding can leak into this model's recurrent or convolutional state"
    if found.positions is not None and all(
        (positions[real] == np.arange(real.sum())).all() for positions, real in zip(found.positions, found.real)
    ):
        return None
    settings = [name for name, value in vars(stack.config or object).items() if value]
    parts = [type(module).__name__ for module in stack.model.modules()] + settings
    parts += [name for outer in stack.ancestors for name in vars(type(outer))]
    if any(re.search("rotary|rope|alibi|relative", part, re.IGNORECASE) for part in parts):
        return None  # only the distance between tokens counts
    return "left padding shifts this model's positions, and no position_ids make up for it"
