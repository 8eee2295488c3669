"""A tiny model with random weights for any model type, made by shrinking its default config's fields by name.

It keeps every kind of block that the config has, and windows and budgets become small enough to matter.
"""

import copy
import re
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from hookscope.core.errors import first_line

VOCABULARY = 300
_SIZES = {
    r"(max_|n_).*|.*max_position.*": None,  # lengths stay
    r".*vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|(word_)?embed(ding|_proj)?_(dim|size)|emb_dim|dim": 64,
    r"(attention_hidden|input_embedding|output_embedding)_size|lru_width": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|d_ff|dff|dim_ff).*": 128,
    r"(num_|encoder_|decoder_)(attention_|key_value_|kv_|encoder_attention_|decoder_attention_)?heads": 4,
    r"(global_|v_|attention_|swa_)?head_(dim|size)|d_head|dim_head|d_kv|kv_channels|.*lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(moe_)?num_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"sliding_window(_size)?|window_size|attention_window_size|attention_chunk_size": 16,
    r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 16,
    r"index(er)?_(topk|budget)": 32,
    r"topk_group|first_k_dense_replace": 1,
}
_ALSO = {"n_embd": 64, "n_embed": 64, "n_head": 4, "n_heads": 4, "n_routed_experts": 8, "n_group": 1, "n_groups": 1}
_DEPTH = r"(num_hidden_|num_|n_|encoder_|decoder_|num_decoder_|num_encoder_)layers?"

_SIX = {"num_hidden_layers": 6}
_CONVOLUTIONS = _SIX | {"layer_types": ["conv", "conv", "full_attention"] * 2}
_SHARED_KEYS = _SIX | {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
# Where a type's default config lacks a kind of block that its published models have.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS,
    "granitemoehybrid": _SIX | {"layer_types": ["mamba", "mamba", "attention"] * 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
}


def default_config(model_type: str) -> Any:
    config = CONFIG_MAPPING[model_type](**_PUBLISHED.get(model_type, {}))
    if (text := getattr(config, "text_config", None)) and text.model_type in _PUBLISHED:
        config.text_config = default_config(text.model_type)
    return config


def kept_blocks(config: Any, depth: int) -> list[int]:
    """The first block of each kind, and the earliest others."""
    count = getattr(config, "num_hidden_layers", 0) or 0
    lists = [value for name, value in vars(config).items() if "type" in name and isinstance(value, list)]
    kinds = list(zip(*(value for value in lists if len(value) == count)))
    return sorted(list(dict.fromkeys([*map(kinds.index, kinds), *range(count)]))[:depth])


def shrunk(config: Any, depth: int | None, more: dict[str, Any]) -> Any:
    fields = {}
    for name, value in vars(config).items():
        if hasattr(value, "to_dict"):
            value = shrunk(value, depth, more)
        elif name in more:
            value = more[name]
        elif isinstance(value, dict) and name.startswith("rope"):
            value = copy.deepcopy(value)
        elif re.fullmatch("initializer_range|init_std", name):
            value = 0.1  # with less, attention hardly matters and a wrong mask would pass
        elif value is None and re.fullmatch("n_(routed|shared)_experts|num_experts_per_tok", name):
            value = 2
        elif name == "is_decoder":
            value = True
        elif re.fullmatch("(pad|bos|eos)_token_id", name):
            value = None if value is None else 1
        elif type(value) is int and value > 0:
            if re.fullmatch(_DEPTH, name):
                value = min(value, depth or value)
            else:
                size = _ALSO.get(name) or next(
                    (n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None
                )
                value = min(value, size or value)
        elif isinstance(value, list) and depth and len(value) == getattr(config, "num_hidden_layers", None):
            value = [value[n] for n in kept_blocks(config, depth)]
        fields[name] = value
    return type(config)(**{name: value for name, value in fields.items() if not name.startswith(("_", "ignore_keys"))})


def build(model_type: str) -> Any:
    """Several guesses at sizes that fit together are tried. Raises ValueError where none runs."""
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_n_groups": 1, "n_mamba_heads": 2}
    guesses = [
        {},
        {"head_dim": 8, "qk_head_dim": 16},
        mamba,
        {"num_heads": 8},
        {"num_key_value_heads": 4, "head_dim": 16},
    ]
    guesses += [{"head_dim": 8, "qk_head_dim": 16, "n_group": 1, "topk_group": 1}, {"num_key_value_heads": 2}]
    reasons, most_parameters = [], 2e8
    for depth in (6, None):
        for more in guesses:
            try:
                config = shrunk(default_config(model_type), depth, more)
                with torch.device("meta"):
                    parameters = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
                if parameters > most_parameters:
                    raise ValueError("it stays too large")
                if parameters > 3e7:  # slow to build, so it gets one try
                    most_parameters = 3e7
                torch.manual_seed(0)
                model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
                if not model(input_ids=torch.arange(4, 44)[None], use_cache=False).logits.isfinite().all():
                    raise ValueError("its logits are not finite")
                return model
            except Exception as error:
                reasons.append(first_line(error))
    raise ValueError(reasons[0])
