"""Work out, from the arguments of a caller's forward pass, which tokens are real."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Placement, RowInfo


@dataclass
class History:
    """The tokens that a batch has seen so far."""

    real: np.ndarray  # [batch, tokens], true at real tokens
    prompt_lengths: list[int]  # in real tokens

    def continued_to(self, width: int) -> np.ndarray:
        """`real` for a cache of this length: cut where it was cropped, and with generated tokens being real."""
        return np.pad(self.real, ((0, 0), (0, max(0, width - self.real.shape[1]))), constant_values=True)[:, :width]


@dataclass
class Generation:
    """One call of `generate`."""

    arguments: dict[str, Any]
    defaults: Any  # the model's generation config
    steps: int = 0
    prompts: History | None = None  # from the first pass on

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
        return self.counted(sequences[:, max(start, 0) :])

    def counted(self, made: np.ndarray) -> list[int]:
        """The same from the new tokens alone, [batch, steps], in which a finished sequence is padded."""
        ends, pad = self.option("eos_token_id"), self.option("pad_token_id")
        ends = [] if ends is None else torch.as_tensor(ends, device="cpu").flatten().tolist()
        counts = []
        for new in made:
            ended, unpadded = np.flatnonzero(np.isin(new, ends)), np.flatnonzero(new != pad)
            counts.append(int(ended[0] if len(ended) else unpadded[-1] if len(unpadded) else 0) + 1)
        return counts


@dataclass
class Pass:
    """One trip through the blocks."""

    history: History  # the cached tokens, and then this pass's
    cached: int
    positions: np.ndarray | None  # [batch, tokens], where the model was given or made them
    ids: np.ndarray | None  # [batch, tokens], where the model was given them
    continued: bool  # it extends a cache that an earlier watched pass filled
    generation: Generation | None
    step: int = 0  # within the generation
    repeats: int = 1  # batch rows for each prompt: beams, or several return sequences
    gradients: bool = False
    inputs: np.ndarray | None = None  # [batch, tokens]: for a capture, numbers that are equal where the input is

    @property
    def real(self) -> np.ndarray:
        """[batch, tokens], true at this pass's real tokens."""
        return self.history.real[:, self.cached :]

    @property
    def placements(self) -> list[Placement]:
        """Of each row of the batch."""
        real, earlier = self.real, self.history.real[:, : self.cached].sum(1)
        return [
            Placement(
                RowInfo(number=n // self.repeats, prompt_length=length),
                n * real.shape[1] + np.flatnonzero(real[n]),
                int(earlier[n]),
            )
            for n, length in enumerate(self.history.prompt_lengths)
        ]


def read_pass(
    frames: list[dict[str, Any]],
    shape: tuple[int, int],
    cached: int,
    history: History | None,
    generation: Generation | None,
) -> Pass:
    """`frames` has the named arguments of the calls under way, outermost first and the first block's last.

    `history` is that of the earlier watched passes on the same cache, if there were any.
    """
    if generation and generation.option("prefill_chunk_size"):
        raise HookscopeError("Chunked prefill splits a prompt over several passes. Leave out prefill_chunk_size.")
    positions, ids = _per_token(frames, "position_ids", shape), _per_token(frames, "input_ids", shape)
    if generation and generation.prompts:
        if not cached and shape[1] == 1:  # a model that keeps its state in something other than a cache
            cached = generation.prompts.real.shape[1] + generation.steps - 1
        seen = History(generation.prompts.continued_to(cached + shape[1]), generation.prompts.prompt_lengths)
        if len(seen.real) != shape[0]:  # an extra pass, as for guidance
            seen = History(np.ones((shape[0], cached + shape[1]), bool), seen.prompt_lengths[:1] * shape[0])
        found = Pass(seen, cached, positions, ids, history is not None, generation, generation.steps)
    else:
        seen = _first_history(frames[:-1], shape, cached, history, generation)
        found = Pass(seen, cached, positions, ids, history is not None, generation)
        _refuse_packing(frames, found)
    if generation:
        generation.steps += 1
        generation.prompts = generation.prompts or seen
        if generation.prompt is not None:
            found.repeats = max(1, shape[0] // len(generation.prompt))
    return found


def token_inputs(found: Pass, arguments: dict[str, Any], stream: Tensor) -> np.ndarray:
    """The ids. Where the call has embeddings or pixels, a sum of the bits of what each token brings to the blocks."""
    tensors = [one for name, one in arguments.items() if isinstance(one, Tensor) and name != "attention_mask"]
    if found.ids is not None and not any(one.is_floating_point() for one in tensors):
        return found.ids
    return stream.detach().contiguous().view(torch.int16).sum(-1, dtype=torch.int32).cpu().numpy()


def _first_history(
    frames: list[dict[str, Any]],
    shape: tuple[int, int],
    cached: int,
    history: History | None,
    generation: Generation | None,
) -> History:
    """For a plain call, or the first pass of a generation."""
    real = _real_tokens(frames, shape, cached)
    empty = np.flatnonzero(~real[:, -shape[1] :].any(1))
    if len(empty):
        raise HookscopeError(f"Row {empty[0]} of the batch has no real token: its attention mask is all 0.")
    if history is not None and len(history.real) != shape[0]:
        history = None
    if real.shape[1] < cached + shape[1]:
        earlier = history.continued_to(cached) if history else np.ones((shape[0], cached), bool)
        real = np.concatenate([earlier, real], 1)
    if history is not None and generation is None:
        return History(real, history.prompt_lengths)
    drafted = generation and generation.drafts and generation.prompt is not None
    prompt_width = generation.prompt.shape[1] if drafted else None  # type: ignore[union-attr]
    return History(real, real[:, :prompt_width].sum(1).tolist())


def _real_tokens(frames: list[dict[str, Any]], shape: tuple[int, int], cached: int) -> np.ndarray:
    """[batch, tokens]; with the cached tokens before them, where the mask has those."""
    masks = [frame["attention_mask"] for frame in reversed(frames) if frame.get("attention_mask") is not None]
    flat = [mask for mask in masks if isinstance(mask, Tensor) and mask.ndim == 2]
    for mask in flat:
        if mask.shape[0] == shape[0] and mask.shape[1] in (shape[1], cached + shape[1]):
            values = mask.detach().float().cpu().numpy()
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
        return _from_square_mask(masks[-1], shape, cached)
    for name, value in (item for frame in frames for item in frame.items()):
        if not masks and name.endswith("mask") and isinstance(value, Tensor) and value.shape == shape:
            raise HookscopeError(
                f"The argument {name!r} looks like a padding mask, but not whether 1 means real or padding. "
                "Name it attention_mask, with 1 at real tokens."
            )
    return np.ones(shape, bool)


def _from_square_mask(mask: Any, shape: tuple[int, int], cached: int) -> np.ndarray:
    """A [batch, heads, queries, keys] mask is understood when it is causal with some keys left out."""
    mask = mask.get("full_attention", next(iter(mask.values()))) if isinstance(mask, dict) else mask
    if mask is None:
        return np.ones(shape, bool)
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == shape[1] and mask.shape[3] >= cached + shape[1]:
        square = mask[:, 0, :, cached : cached + shape[1]]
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
