"""The ways to read the last token's states. Each takes a model and token ids, and gives [rows, layers, hidden]."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import hookscope
from hookscope.engine.linear import fastest_linear
from hookscope.model.blocks import find_stack, stream_in, stream_out

Prompts = list[list[int]]


def _hidden_states(model: Any, prompts: Prompts, **arguments: Any) -> Tensor:
    """The last of `hidden_states` is after the final norm, so a hook takes the last block's own output."""
    rows, last = [], []

    def keep(_block: nn.Module, _args: tuple, output: Any) -> None:
        last.append(stream_out(output)[0, -1].clone())

    with find_stack(model).blocks[-1].register_forward_hook(keep):
        for ids in prompts:
            output = model(torch.tensor([ids], device=model.device), output_hidden_states=True, **arguments)
            rows.append(torch.stack([*(state[0, -1] for state in output.hidden_states[:-1]), last.pop()]))
            del output
    return torch.stack(rows)


def usual(model: Any, prompts: Prompts) -> Tensor:
    return _hidden_states(model, prompts)


def headless(model: Any, prompts: Prompts) -> Tensor:
    return _hidden_states(model.base_model, prompts, use_cache=False)


def hooks(model: Any, prompts: Prompts) -> Tensor:
    blocks, states = find_stack(model).blocks, []

    def before(_block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        states.append(stream_in(args, kwargs)[0, -1].clone())

    def after(_block: nn.Module, _args: tuple, output: Any) -> None:
        states.append(stream_out(output)[0, -1].clone())

    with ExitStack() as handles:
        handles.enter_context(blocks[0].register_forward_pre_hook(before, with_kwargs=True))
        for block in blocks:
            handles.enter_context(block.register_forward_hook(after))
        forward(model, prompts)
    return torch.stack(states).unflatten(0, (len(prompts), -1))


def capture(model: Any, prompts: Prompts) -> Tensor:
    with hookscope.capture(model, rows=len(prompts)) as cap:
        forward(model, prompts)
    return cap.activations.tensor()


def extract(model: Any, prompts: Prompts) -> Tensor:
    return hookscope.extract(model, prompts).tensor()


def forward(model: Any, prompts: Prompts) -> None:
    """The blocks alone, one prompt at a time."""
    for ids in prompts:
        model.base_model(torch.tensor([ids], device=model.device), use_cache=False)


def floor(model: Any, tokens: int) -> None:
    """The floor for time: the linear layers alone, on the kernel that `extract` uses."""
    with fastest_linear(model.device):
        linear_layers(model, tokens)


def linear_layers(model: Any, tokens: int) -> None:
    """The blocks' matrix products over `tokens`, in pieces of a size that suits the device."""
    piece = 1024 if model.device.type == "cpu" else 8192
    inputs: dict[int, Tensor] = {}
    for module in (module for block in find_stack(model).blocks for module in block.modules()):
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's name for it
            width: Any = getattr(module, "in_features", None) or module.nx
            if width not in inputs:
                inputs[width] = torch.ones(min(piece, tokens), width, dtype=model.dtype, device=model.device)
            for start in range(0, tokens, piece):
                module(inputs[width][: tokens - start])


def floor_bytes(model: Any, tokens: int) -> int:
    config = find_stack(model).config
    heads = getattr(config, "num_attention_heads", 0)
    width = getattr(config, "head_dim", None) or config.hidden_size // (heads or 1)
    return (
        tokens
        * (config.hidden_size + 2 * width * (getattr(config, "num_key_value_heads", 0) or heads))
        * model.dtype.itemsize
    )
