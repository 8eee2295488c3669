"""The peers, each used as its own documentation advises for low memory. Imported in the peers' environment.

Each takes one batch. Padding on the right needs no mask.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from baselines import pad
from transformers import AttentionInterface, AutoTokenizer

Way = Callable[[list[list[int]]], torch.Tensor]
LONG = 8192  # tokens, in the benchmark of one long prompt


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


def openvino(model: Any) -> Way:
    """The blocks as one compiled graph that gives only the last tokens, in float32.

    Attention is written in the form that OpenVINO fuses into one kernel. With grouped keys it would hold all scores,
    and its kernel for models with a cache is several times slower. The long prompt gets a graph of a fixed shape,
    which is faster and smaller.
    """
    import openvino as ov

    def attend(module: Any, query: torch.Tensor, *own: torch.Tensor, scaling: float, **_: Any) -> tuple[Any, None]:
        keys, values = (one.repeat_interleave(module.num_key_value_groups, 1) for one in own[:2])
        places = torch.arange(query.shape[2])
        scores = query * scaling @ keys.transpose(2, 3) + torch.where(places[:, None] < places, -1e30, 0.0)[None, None]
        return (scores.softmax(-1) @ values).transpose(1, 2), None

    class LastTokens(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = model.base_model

        def forward(self, ids: torch.Tensor, rows: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
            stream = self.body.embed_tokens(ids)
            rotation = self.body.rotary_emb(stream, torch.arange(ids.shape[1])[None])
            states = [stream[rows, last]]
            for block in self.body.layers:
                stream = block(stream, position_embeddings=rotation)
                states.append(stream[rows, last])
            return torch.stack(states, 1)

    def inputs(prompts: list[list[int]]) -> tuple[torch.Tensor, ...]:
        return pad(prompts)["input_ids"], *last_tokens(prompts)

    AttentionInterface.register("fusable", attend)
    model.config._attn_implementation, settings = "fusable", {"INFERENCE_PRECISION_HINT": "f32"}
    graph = ov.convert_model(LastTokens().eval(), example_input=inputs([[1, 2, 3], [4, 5]]))
    any_shape = ov.compile_model(graph, "CPU", settings)
    graph.reshape({0: [1, LONG], 1: [1], 2: [1]})
    fixed = ov.compile_model(graph, "CPU", settings)

    def way(prompts: list[list[int]]) -> torch.Tensor:
        given = [one.numpy() for one in inputs(prompts)]
        return torch.tensor((fixed if given[0].shape == (1, LONG) else any_shape)(given)[0])

    return way
