"""`generate`: a model's replies to many prompts."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from hookscope.api.opened import OpenModel
from hookscope.api.replies import Reply
from hookscope.api.watching import OnToken, Watchers
from hookscope.core.devices import uploaded
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import MAX_NEW_TOKENS, Options, Running, check_count
from hookscope.core.progress import bar
from hookscope.core.rows import Row
from hookscope.data.reading import read_prompts
from hookscope.engine.generation import Choose, greedy
from hookscope.model.loading import Model
from hookscope.text.replies import ReplyReader


@public
def generate(
    model: Model,
    prompts: Any,
    max_new_tokens: int = MAX_NEW_TOKENS,
    stop: str | Iterable[str] | None = None,
    *,
    tokenizer: Any = None,
    chat: bool = False,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    probes: Mapping[str, Any] | None = None,
    on_token: OnToken | None = None,
    batch_size: int | None = None,
    **options: Running,
) -> list[Reply]:
    """A reply to each prompt, in their order, as if each had run alone.

        replies = hookscope.generate(model, ["Name a river."], chat=True, stop="\\n")
        replies[0].text, replies[0].ids, replies[0].cut_off, replies[0].thought

    Each token is the one with the largest logit, whatever the checkpoint's generation config says. With a
    `temperature` it is sampled, from the `top_k` or `top_p` likeliest if those are given; a row's draws depend on
    `seed` and its number alone. `model`, `prompts` and the `options` that apply are as for `extract`.

    Each of `probes` reads the state that gave each new token, into `Reply.readings`; a probe on stretches reads the
    stretch of states that ends there. Any other reader of `read` serves too, with a column for each layer and unit.
    `on_token(row, token_id, readings)` is called as each token is made. If it returns True, that row ends there.

    `batch_size` says how many rows decode together; by default, as many as the device has room for. Where it runs out
    of memory, the batches are halved.
    """
    settings = Options(chat=chat, **options)
    check_count("max_new_tokens", max_new_tokens)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) and text for text in stops):
        raise HookscopeError(f"stop= is a text that is not empty, or a list of those, not {stop!r:.80}.")
    new_sampler = partial(_sampler, temperature, top_k, top_p, seed)
    new_sampler()  # which checks its arguments
    opened = OpenModel(model, tokenizer, settings, needs_head=True)
    opened.team.require_same(lambda: tuple(stops), "stop texts")
    watchers = Watchers(opened, probes, on_token)
    rows = opened.rows((replace(prompt, goes_on=True) for prompt in read_prompts(prompts, settings)), takes_images=True)
    tokenizer = opened.tokenizer if stops or tokenizer is not None else opened.tokenizer_if_any

    def reply_to_all() -> list[Reply]:
        opened.load()
        with (
            bar(settings.progress, "Generating", len(rows), "replies") as advance,
            watchers.watching(rows) as watched,
        ):
            return opened.generate(
                rows,
                max_new_tokens,
                stops=stops,
                choose=new_sampler(),
                advance=advance,
                watched=watched,
                ends_on=watchers.made,
                batch_size=batch_size,
            )

    replies = opened.attempt(reply_to_all)
    for row, reply in zip(rows, replies) if probes else ():
        reply.readings, reply.tokens = watchers.readings_of(row), ReplyReader(tokenizer, row).tokens(reply.ids)
        reply.classes = {name: reader.classes for name, reader in watchers.readers.items()}
    return replies


def _sampler(temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> Choose:
    if not isinstance(temperature, int | float) or not 0 <= temperature < np.inf:
        raise HookscopeError(f"temperature is a number from 0 on, not {temperature!r}.")
    if not temperature:
        if top_k is not None or top_p is not None:
            raise HookscopeError("top_k and top_p apply to sampling. Give a temperature too, such as 1.")
        return greedy
    filters = []
    if top_k is not None:
        check_count("top_k", top_k)
        filters.append(TopKLogitsWarper(top_k))
    if top_p is not None:
        if not 0 < top_p <= 1:
            raise HookscopeError(f"top_p is a share above 0 and up to 1, not {top_p!r}.")
        filters.append(TopPLogitsWarper(top_p))
    seed = secrets.randbits(63) if seed is None else seed
    check_count("seed", seed, 0)
    generators: dict[int, np.random.Generator] = {}
    draws: dict[int, float] = {}  # each is kept until it has given a token, since memory may run out before

    def sample(logits: Tensor, rows: list[Row]) -> Tensor:
        logits = logits.float() / min(max(temperature, 1e-20), 1e20)  # beyond those, float32 would overflow
        for keep_likeliest in filters:
            logits = keep_likeliest(None, logits)
        for row in rows:
            if row.number not in generators:
                generators[row.number] = np.random.default_rng([seed, row.number])
            if row.number not in draws:
                draws[row.number] = generators[row.number].random()
        cumulative = logits.softmax(1).cumsum(1, dtype=torch.float32 if logits.is_mps else torch.float64)
        shares = torch.tensor([[draws[row.number]] for row in rows], dtype=cumulative.dtype, device="cpu")
        found = torch.searchsorted(cumulative, uploaded(shares, logits.device) * cumulative[:, -1:], right=True)
        for row in rows:
            del draws[row.number]
        return found[:, 0].clamp_(max=logits.shape[1] - 1)

    return sample
