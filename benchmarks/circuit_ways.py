"""Patching and gradients without hookscope, as a careful user would write them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

import hookscope

Ids = list[list[int]]
Way = Callable[[Ids], Tensor]
ANSWER = 100  # the token whose log-probability is differentiated


def difference(logits: Tensor, answers: Ids, rivals: Ids) -> Tensor:
    own, theirs = (logits[:, -1].gather(1, torch.tensor(ids)) for ids in (answers, rivals))
    return (own - theirs).mean()


def heads_by_hooks(model: Any, sources: Ids, targets: Ids, answers: Ids, rivals: Ids) -> np.ndarray:
    """For gpt2: a pass for each head, with all pairs in one batch, no cache and the last token's logits alone."""
    projections, donors = [block.attn.c_proj for block in model.transformer.h], {}
    count, size = model.config.n_head, model.config.n_embd // model.config.n_head

    def metric(ids: Ids) -> Tensor:
        return difference(model(torch.tensor(ids), use_cache=False, logits_to_keep=1).logits, answers, rivals)

    with ExitStack() as hooks:
        for module in projections:
            hooks.enter_context(module.register_forward_pre_hook(lambda own, args: donors.update({own: args[0]})))
        metric(sources)
    found = []
    for module in projections:
        for head in range(count):

            def patch(own: Any, args: tuple, part: slice = slice(head * size, (head + 1) * size)) -> None:  # noqa: B008
                args[0][..., part] = donors[own][..., part]

            with module.register_forward_pre_hook(patch):
                found.append(metric(targets))
    return (torch.stack(found) - metric(targets)).view(-1, count).numpy()


def heads_by_transformer_lens(name: str) -> Callable[..., np.ndarray]:
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

    bridge = TransformerBridge.boot_transformers(name, device="cpu")

    def way(sources: Ids, targets: Ids, answers: Ids, rivals: Ids) -> np.ndarray:
        _, cache = bridge.run_with_cache(
            torch.tensor(sources), names_filter=lambda hook: hook.endswith(("hook_z", "o.hook_in"))
        )
        found = get_act_patch_attn_head_out_all_pos(
            bridge, torch.tensor(targets), cache, lambda logits: difference(logits, answers, rivals)
        )
        return (found - difference(bridge(torch.tensor(targets)), answers, rivals)).numpy()

    return way


def tokens_by_hooks(model: Any, source: Tensor, target: Tensor, answer: Tensor) -> np.ndarray:
    """A pass for each layer, with a row for each token. [layers, tokens]."""
    modules, donors, tokens = [model.model.embed_tokens, *model.model.layers], {}, range(len(target))
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda own, _, out: donors.update({own: out[0]})))
        model.model(source[None], use_cache=False)

    def patch(module: Any, _args: Any, output: Tensor) -> None:
        output[tokens, tokens] = donors[module]

    batch, found = torch.cat([target, answer[:-1]]).expand(len(target), -1), []
    for module in modules:
        with module.register_forward_hook(patch):
            logits = model(batch, use_cache=False, logits_to_keep=len(answer)).logits
        found.append(logits.log_softmax(-1)[:, range(len(answer)), answer].sum(1))
    return torch.stack(found).numpy()


# Each of these wraps a model, and gives the gradient at the last token of one prompt, [1, layers, hidden].


def ours(model: Any) -> Way:
    return lambda prompts: hookscope.gradients(model, prompts, [[ANSWER]]).tensor()


def checkpointing(model: Any) -> Way:
    """transformers' own, with frozen weights, no cache and the last token's logits alone."""
    model.requires_grad_(False).train().gradient_checkpointing_enable({"use_reentrant": False})

    def way(prompts: Ids) -> Tensor:
        found: list[Tensor] = []

        def watch(_module: Any, _args: Any, state: Tensor) -> None:
            state.register_hook(lambda gradient: found.append(gradient[:, -1].clone()))

        with torch.enable_grad():
            embedded = model.model.embed_tokens(torch.tensor(prompts)).requires_grad_()
            watch(None, None, embedded)
            with ExitStack() as hooks:
                for block in model.model.layers:
                    hooks.enter_context(block.register_forward_hook(watch))
                logits = model(inputs_embeds=embedded, use_cache=False, logits_to_keep=1).logits
            logits[0, -1].log_softmax(0)[ANSWER].backward()
        return torch.stack(found[::-1], 1)

    return way


def nnsight(model: Any) -> Way:
    """With frozen weights, and only a copy of the last token saved."""
    from nnsight import NNsight

    traced = NNsight(model.requires_grad_(False))

    def way(prompts: Ids) -> Tensor:
        found: list[Tensor] = []
        embedded = model.model.embed_tokens(torch.tensor(prompts)).requires_grad_()
        with torch.enable_grad(), traced.trace(inputs_embeds=embedded, use_cache=False, logits_to_keep=1):
            states = [block.output for block in traced.model.layers]
            with traced.output.logits[0, -1].log_softmax(0)[ANSWER].backward():
                for state in reversed(states):
                    found.append(state.grad[:, -1].clone())
        return torch.stack([embedded.grad[:, -1], *found[::-1]], 1)

    return way


def transformer_lens(model: Any) -> Way:
    """With frozen weights, stopped before the head, which then gets the last token alone."""
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoTokenizer

    name, depth = model.name_or_path, model.config.num_hidden_layers
    bridge = TransformerBridge.boot_transformers(name, hf_model=model, tokenizer=AutoTokenizer.from_pretrained(name))
    bridge.requires_grad_(False)
    names = ["blocks.0.hook_in", *(f"blocks.{n}.hook_out" for n in range(depth))]

    def way(prompts: Ids) -> Tensor:
        found: list[Tensor] = []

        def watch(state: Tensor, hook: Any) -> None:
            state.requires_grad_().register_hook(lambda gradient: found.append(gradient[:, -1].clone()))

        with torch.enable_grad():
            hooks = [(name, watch) for name in names]
            last = bridge.run_with_hooks(torch.tensor(prompts), fwd_hooks=hooks, stop_at_layer=depth)[:, -1:]
            bridge.unembed(bridge.ln_final(last))[0, -1].log_softmax(0)[ANSWER].backward()
        return torch.stack(found[::-1], 1)

    return way
