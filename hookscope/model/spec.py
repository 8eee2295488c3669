"""A model's limits and quirks, read once from its structure and its config."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import nn

from hookscope.core.errors import HookscopeError
from hookscope.model.blocks import Stack
from hookscope.model.compat import transformers_api


@dataclass(frozen=True)
class ModelSpec:
    """None stands for what a model does not have, or does not say."""

    vocabulary: int | None
    context_length: int | None  # the most tokens in a row, with what RoPE scaling adds
    rope_threshold: int | None  # past this length, rotary tables depend on the longest prompt in a call
    rope_switches: bool  # they change there once and for all, which outdates the keys in a cache
    recurrent: bool  # tokens also mix outside attention, through a convolution or a state
    counts_cached_tokens: bool  # attention takes a token's position from the cache's length, not from position_ids
    indexed_blocks: tuple[int, ...]  # whose attention picks its keys by an index that it keeps in the cache
    attention: str | None  # the implementation that the model was loaded with

    @classmethod
    def of(cls, stack: Stack) -> Self:
        config = stack.config
        kinds = getattr(config, "layer_types", None) or []
        return cls(
            vocabulary=_vocabulary(stack.model),
            context_length=_context_length(config, stack),
            rope_threshold=_rope_threshold(config),
            rope_switches="long_factor" in _rope_settings(config),
            recurrent=any(map(transformers_api.is_stateful, stack.ancestors))
            or any(map(holds_recurrence, stack.blocks)),
            counts_cached_tokens=bool(getattr(config, "attn_temperature_tuning", False)),
            indexed_blocks=tuple(n for n, kind in enumerate(kinds) if kind == "indexed_attention"),
            attention=transformers_api.attention_implementation(config),
        )

    @property
    def caps_scores(self) -> bool:
        """Whether the attention in use obeys `softcap`."""
        return self.attention != "sdpa"

    def past_rope_threshold(self, length: int) -> bool:
        return self.rope_threshold is not None and length > self.rope_threshold


def named_special_ids(config: Any) -> list[int]:
    """Those that start and end a text. A config's padding is often an ordinary token."""
    named = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    return sorted({token for tokens in named if tokens is not None for token in np.ravel(tokens).tolist()})


def holds_recurrence(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.Conv1d | nn.RNNBase) for inner in module.modules())


def _vocabulary(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None


def _rope_settings(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _rope_threshold(config: Any) -> int | None:
    rope, limits = _rope_settings(config), []
    per_kind_of_block = [value for value in rope.values() if isinstance(value, dict)]
    for settings in [rope, *per_kind_of_block]:
        name = settings.get("rope_type") or settings.get("type") or ""
        if "dynamic" in name:
            limits.append(config.max_position_embeddings)
        elif name == "longrope" or "long_mscale" in settings:
            original = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
            limits.append(settings.get("original_max_position_embeddings", original))
    return min(limits, default=None)


def _context_length(config: Any, stack: Stack) -> int | None:
    stated = [
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    ]
    length = next((value for value in stated if isinstance(value, int) and value > 0), None)
    for outer in stack.ancestors:  # as in RoBERTa, whose positions count from after the padding's
        table = getattr(getattr(outer, "embeddings", None), "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return table.num_embeddings - table.padding_idx - 1
    rope = _rope_settings(config)
    original = rope.get("original_max_position_embeddings") or _rope_threshold(config)
    if length and original and rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic"):
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def refuse_learnt_tokens(stack: Stack, in_cache_too: bool = False) -> None:
    """PEFT's prompt tuning embeds them before each prompt, and its prefix tuning puts them in the cache."""
    config: Any = getattr(stack.model, "active_peft_config", None)
    if getattr(config, "is_prompt_learning", False) and (in_cache_too or config.peft_type != "PREFIX_TUNING"):
        raise HookscopeError(
            "This PEFT model puts learnt tokens before each prompt (prompt tuning), so no token is where its number "
            "says. Run it yourself under hookscope.capture, without spans, or use an adapter such as LoRA."
        )
