"""The peers, each used as its own documentation advises for low memory. Imported in the peers' environment.

Each takes one batch. Padding on the right needs no mask.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from baselines import pad
from transformers import AutoTokenizer

Way = Callable[[list[list[int]]], torch.Tensor]


def last_tokens(prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.arange(len(prompts)), torch.tensor([len(ids) - 1 for ids in prompts])


def nnsight(model: Any) -> Way:
    """Trace the model without head or cache, and save only a copy of the last token."""
    from nnsight import NNsight

    traced = NNsight(model.base_model)

    def way(prompts: list[list[int]]) -> torch.Tensor:
        states: list[torch.Tensor] = []
        last = last_tokens(prompts)
        with traced.trace(pad(prompts)["input_ids"], use_cache=False):
            states.append(traced.layers[0].input[last])
            for block in traced.layers:
                states.append(block.output[last])
        return torch.stack(states, 1)

    return way


def transformer_lens(model: Any) -> Way:
    """Cache only the residual stream's last position, and stop before the head."""
    from transformer_lens.model_bridge import TransformerBridge

    name, depth = model.config._name_or_path, model.config.num_hidden_layers
    bridge = TransformerBridge.boot_transformers(name, hf_model=model, tokenizer=AutoTokenizer.from_pretrained(name))
    names = ["blocks.0.hook_in", *(f"blocks.{n}.hook_out" for n in range(depth))]
    gc.collect()

    def way(prompts: list[list[int]]) -> torch.Tensor:
        states, last = [], last_tokens(prompts)

        def keep(value: torch.Tensor, hook: Any) -> None:
            states.append(value[last])

        bridge.run_with_hooks(
            pad(prompts)["input_ids"], fwd_hooks=[(name, keep) for name in names], return_type=None, stop_at_layer=depth
        )
        return torch.stack(states, 1)

    return way
