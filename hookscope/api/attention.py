"""`attention`: where some heads look, in memory that grows only with the result."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from hookscope.analysis.patterns import Pattern
from hookscope.api.opened import OpenModel
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.memory import require_room
from hookscope.core.options import Options, Tracing
from hookscope.core.positions import ROLES, Span, Tokens
from hookscope.core.progress import bar
from hookscope.core.sites import ATTENTION, unit_name
from hookscope.data.reading import read_prompts
from hookscope.engine.job import Patterns, Readout
from hookscope.hooks import units
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers
from hookscope.model.loading import Model
from hookscope.text.decoding import token_pieces, token_ranges


@public
def attention(
    model: Model,
    prompt: Any,
    heads: str | Iterable[str] | None = None,
    tokens: str | int = "last",
    *,
    span: Span | None = None,
    tokenizer: Any = None,
    chat: bool = False,
    **options: Tracing,
) -> Pattern:
    """The attention of some of one prompt's tokens to all of them, as eager attention gives it.

        pattern = hookscope.attention(model, prompt, heads=["9.9", "10.7"], tokens="last:5")
        pattern.weights  # [heads, chosen tokens, all tokens]

    `heads` are named "block.index", and are by default all. `tokens` is "last", "last:N", "all", "after-first", a role,
    or "span" or "span-last" with `span`. `model`, `prompt` and the `options` are as for one row of `extract`.
    """
    choice = Tokens.parse(tokens, ("last", "all", "after-first", "span", "span-last", *ROLES))
    if (span is not None) != choice.needs_span:
        raise HookscopeError("span= goes together with tokens='span' or 'span-last'. Give both or neither.")
    settings = Options(chat=chat, tokens=choice.name, **options)
    opened = OpenModel(model, tokenizer, settings)
    heads = heads if heads is None or isinstance(heads, str) or not isinstance(heads, Iterable) else list(heads)
    by_layer = units.named_heads(opened.outline, heads)
    prompts = read_prompts([prompt], settings, spans=None if span is None else [span])
    (row,) = opened.rows(prompts)
    positions, stated = row.wanted_positions, getattr(opened.outline.config, "num_attention_heads", 1)
    count = sum(len(own or range(stated)) for own in by_layer.values())
    require_room(
        4 * count * len(positions) * len(row.ids),
        f"The patterns of {count:,} heads from {len(positions):,} tokens to {len(row.ids):,}",
        "Name fewer with heads=, or choose fewer tokens, as with tokens='last:16'.",
    )

    def compute() -> Pattern:
        engine = opened.engine
        with bar(settings.progress, "Attending", len(row.ids), "tokens") as advance:
            sites = Sites(opened.stack, ATTENTION, by_layer)
            proof = engine.proof(sites)
            counts = {layer: proof.widths.get((ATTENTION, layer), 0) for layer in by_layer}
            if lacking := [layer for layer, count in counts.items() if not count and by_layer[layer]]:
                raise HookscopeError(f"Block {lacking[0] - 1} bypasses transformers' attention interface.")
            units.require_heads(by_layer, counts)
            every = [(layer, index) for layer, count in counts.items() for index in range(count)]
            chosen = every if heads is None else units.head_list(opened.stack, heads)
            places: dict[int, dict[int, int]] = {layer: {} for layer in by_layer}
            for n, (layer, index) in enumerate(chosen):
                places[layer][index] = n
            engine.model.require_same_rows([row], chosen)
            weights = torch.zeros(len(chosen), len(positions), len(row.ids), dtype=torch.float32, device="cpu")
            engine.run([row], Readout(sites, Buffers(0), patterns=Patterns(places, weights)), opened.edits, advance)
            for pattern in weights if engine.model.team.tensor_group else ():  # each process has filled its own heads
                pattern.copy_(torch.stack(engine.model.team.tensor_parallel.gathered(pattern.clone())).amax(0))
            return Pattern(weights, [unit_name(*head) for head in chosen], [], positions.tolist(), engine.plan)

    found, texts = opened.attempt(compute), [f"{token} " for token in row.ids.tolist()]
    if found.weights.sum().isnan():
        raise HookscopeError("The attention is not finite. Check the model's weights, its dtype and any edit.")
    if opened.tokenizer_if_any is not None:
        texts = token_pieces(*token_ranges(opened.tokenizer, row.ids.tolist(), skip_special=False))
    return replace(found, tokens=texts)
