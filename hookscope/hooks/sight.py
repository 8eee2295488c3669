"""Who attends to whom, and how much. Every attention takes its masks from here, and its edited heads.

A caller says only how its keys are laid out: their positions, and which belong to a query's row and are not after it.
Windows, knock-outs and edits of scores are applied here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.core.devices import uploaded
from hookscope.core.positions import Indices
from hookscope.hooks.attention_call import AttentionCall, MaskRule, probabilities, query_slices, scores
from hookscope.hooks.placed import LayerEdits


@dataclass
class Sight:
    """Of some queries over some keys. All are tensors on one device or, for `allowed`, arrays."""

    tokens: Any  # [queries]: their indices in the call
    positions: Any  # [queries]
    key_positions: Any  # [keys], or [queries, keys]; -1 where there is no key
    related: Any = None  # [queries, keys]: whether a key is of the query's row and not after it. Default: by position
    bias: Tensor | None = None  # [heads or 1, queries, keys]: a caller's own mask, which only `weights` adds

    def allowed(self, rule: MaskRule, edits: LayerEdits) -> Any:
        """[queries, keys], for all heads alike."""
        own, keys = self.positions[:, None], self.key_positions
        allowed = (keys >= 0) & (keys <= own) if self.related is None else self.related
        if rule.window or rule.chunk:
            allowed = allowed & (keys >= rule.first_visible(own))
        for edit in edits.masks:
            allowed = allowed & ~edit.covers(self.tokens, keys)
        return allowed

    def mask(self, rule: MaskRule, edits: LayerEdits, like: Tensor) -> Tensor:
        """The same, to be added to scores."""
        allowed = self.allowed(rule, edits)
        return like.new_full(allowed.shape, -torch.inf).masked_fill_(allowed, 0)

    def weights(
        self, call: AttentionCall, edits: LayerEdits, query: Tensor, keys: Sequence[Tensor], heads: list[int]
    ) -> Tensor:
        """The attention of some of the call's `heads`, [heads, queries, keys]. A query that sees nothing has zeros.

        `query` is [heads, queries, width]. `keys` come in pieces, each [keys, width] or [queries, keys, width].
        """
        pieces = [scores(call, query.transpose(0, 1), piece).transpose(0, 1) for piece in keys]
        found, sinks = torch.cat(pieces, -1), None if call.sinks is None else _of_heads(call.sinks, heads)
        if not (edits.masks or edits.by_head) and self.bias is None:  # then each query sees itself at least
            return probabilities(found.masked_fill_(~self.allowed(call.rule, edits), -torch.inf), sinks)
        allowed, bias = self.allowed(call.rule, edits), self.bias
        if bias is not None:
            bias = bias if len(bias) == 1 else _of_heads(bias, heads)
            allowed = allowed & (bias > torch.finfo(bias.dtype).min / 2)
        allowed = allowed & torch.ones_like(found, dtype=torch.bool)
        for chosen, edit in edits.by_head:
            if not any(acts := [chosen is None or call.first_head + head in chosen for head in heads]):
                continue
            covered = edit.covers(self.tokens, self.key_positions) & allowed
            covered = covered if all(acts) else covered & uploaded(acts, found.device)[:, None, None]
            if edit.function is None:
                allowed = allowed & ~covered
            else:
                found = _changed_where(covered, found, edit.function)
        found = (found if bias is None else found + bias).masked_fill_(~allowed, -torch.inf)
        blind = found.detach().amax(-1, keepdim=True) == -torch.inf
        return probabilities(found.masked_fill_(blind, 0), sinks) * ~blind


SightOf = Callable[[Tensor], Sight]  # of some of the queries, by their places


def patterns(
    call: AttentionCall,
    edits: LayerEdits,
    query: Tensor,
    keys: Sequence[Tensor],
    sight_of: SightOf,
    places: np.ndarray,
    heads: Sequence[int],
) -> Iterator[tuple[slice, int, list[int], Tensor]]:
    """Some of `places` at a time, as a slice; a key head; those of `heads` that share it; and their weights.

    `query` is [heads, queries, width]. Each piece of `keys` is [key heads, keys, width] or, where each query has its
    own, [key heads, queries, keys, width].
    """
    group, on_device = len(query) // len(keys[0]), Indices(places).on(query.device)
    for rows in query_slices(len(places), len(heads) * sum(piece.shape[-2] for piece in keys), query) if heads else ():
        asking = on_device[rows]
        sight, own = sight_of(asking), query[:, asking]
        for key_head in dict.fromkeys(head // group for head in heads):
            sharing = [head for head in heads if head // group == key_head]
            seen = _of_key_head(keys, key_head, asking)
            yield rows, key_head, sharing, sight.weights(call, edits, _of_heads(own, sharing), seen, sharing)


def with_edited_heads(
    output: Tensor,
    call: AttentionCall,
    edits: LayerEdits,
    tokens: np.ndarray,
    given: tuple[Tensor, Sequence[Tensor], Sequence[Tensor]],
    sight_of: SightOf,
    shown: Callable[[Tensor, list[int], Tensor], None] | None = None,
) -> Tensor:
    """`output`, [queries, heads, width], of a fast kernel. Only the edited heads of edited `tokens` are computed again.

    `given` has the query, keys and values, as for `patterns`. `shown` gets those queries, heads and weights.
    """
    if not edits.by_head or not len(places := edits.edited(tokens)):
        return output
    numbers = range(call.first_head, call.first_head + output.shape[1])
    heads = [n for n, head in enumerate(numbers) if any(own is None or head in own for own, _ in edits.by_head)]
    (query, keys, values), on_device = given, Indices(places).on(output.device)
    output = output.clone() if output.requires_grad else output
    for rows, key_head, sharing, weights in patterns(call, edits, query, keys, sight_of, places, heads):
        asking, by_query = on_device[rows], weights.transpose(0, 1).to(values[0].dtype)
        shares = by_query.split([piece.shape[-2] for piece in values], -1)
        mixed = torch.stack([own @ piece for own, piece in zip(shares, _of_key_head(values, key_head, asking))]).sum(0)
        output[asking[:, None], uploaded(sharing, output.device)] = mixed.to(output.dtype)
        if shown:
            shown(asking, sharing, weights)
    return output


def _of_key_head(pieces: Sequence[Tensor], key_head: int, asking: Tensor) -> list[Tensor]:
    return [piece[key_head] if piece.ndim == 3 else piece[key_head, asking] for piece in pieces]


def _of_heads(by_head: Tensor, heads: list[int]) -> Tensor:
    together = heads[-1] - heads[0] == len(heads) - 1
    return by_head[heads[0] : heads[-1] + 1] if together else by_head[uploaded(heads, by_head.device)]


def _changed_where(chosen: Tensor, scores: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of each score by itself to the chosen scores.

    To pick them out, the host would have to wait for their number. So on an accelerator the function gets all, with a
    copy of a chosen one in the place of each other.
    """
    if scores.is_cpu:
        return scores.masked_scatter(chosen, function(scores[chosen]))
    filler = scores.detach().where(chosen, -torch.inf).amax().nan_to_num(neginf=0)
    return function(scores.where(chosen, filler).flatten()).view(scores.shape).where(chosen, scores)
