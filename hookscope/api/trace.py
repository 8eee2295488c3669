"""`trace`: patch one thing at a time from one prompt into another, and see what the answer gains."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from hookscope.api.opened import OpenModel
from hookscope.api.patching import Pair, Patching
from hookscope.api.traced import Trace, largest, mean_over_pairs
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.options import Options, Tracing
from hookscope.core.positions import Span, Tokens, is_pair
from hookscope.core.rows import Row
from hookscope.core.sites import BRANCHES, OF_UNITS, RESID
from hookscope.data.prompts import Prompt
from hookscope.hooks.sites import Sites
from hookscope.model.loading import Model
from hookscope.text.decoding import token_labels
from hookscope.text.encoding import require_one_prompt

_SITES, _METHODS = (RESID, *BRANCHES, *OF_UNITS), ("patch", "gradient", "auto")
_PATCHED_FIRST, _MEASURED_TOP = 12, 10  # cells, by `auto`


@public
def trace(
    model: Model,
    source: Any,
    target: Any,
    answer: Any,
    tokens: str = "all",
    site: str = "resid",
    *,
    against: Any = None,
    method: str = "patch",
    spans: Span | Sequence[Any] | None = None,
    layers: Layers = None,
    tokenizer: Any = None,
    chat: bool = False,
    **options: Tracing,
) -> Trace:
    """Activation patching: how the answer's log-probability after `target` changes with one thing from `source`.

        traced = hookscope.trace(model, sources, targets, answers, against=rivals, site="heads")
        traced.top(10), traced.plot()

    `source`, `target`, `answer` and `against` are one pair's, or lists with an entry for each pair. With rivals, the
    metric is the answer's log-probability less the rival's.

    `site` is "resid", "attn" or "mlp", patched a token at a time; or "heads" or "neurons", patched a unit at a time at
    all of `tokens`. `tokens` is "all" or "after-first", where a pair's prompts are of equal length; "last" or
    "last:N"; or "span" or "span-last", with `spans`: for each pair, one for both prompts, or one for each.

    `method` is "patch" (exact), "gradient" (to first order, from one backward pass), or "auto", which then patches the
    largest estimates. `model`, the prompts and the `options` that apply are as for `extract`.
    """
    choice = Tokens.parse(tokens, ("all", "after-first", "last", "span", "span-last"))
    choice.check_spans(spans is not None)
    for name, given, choices in ("site", site, _SITES), ("method", method, _METHODS):
        if given not in choices:
            raise HookscopeError(f"For trace, {name} is one of {listing(choices)}, not {given!r}.")
    settings = Options(chat=chat, tokens=choice.name, **options)
    with torch.inference_mode(False):  # weights that were loaded under it could not join a graph
        opened = OpenModel(model, tokenizer, settings, needs_head=True)
        opened.sites(site, layers)
        if opened.edits:
            raise HookscopeError("trace makes edits of its own. Call it outside steer, patch and the like.")
        prompts = _prompts(source, target, answer, against, spans)
        rows = opened.rows(prompts)
        pairs = [_pair(choice, rows[n], rows[n + 1], prompts[n].place) for n in range(0, len(rows), 2)]

        sites = Sites(opened.stack, site, layers)

        def patch_all() -> tuple[Patching, np.ndarray, str]:
            patching = Patching(opened.engine, sites, pairs, settings.progress)
            _fill(patching, method, settings.chunk_tokens)
            return patching, patching.unpatched().T, opened.engine.plan

        patching, (after_sources, after_targets), plan = opened.attempt(patch_all, frugal=False)

    held, by_pair, measured = [layer for _, layer in sites.keys], patching.effects, patching.measured
    if site in OF_UNITS and layers is None:  # a row for each block, whether it has the site or not
        rows_held, held = np.subtract(held, 1), list(range(1, opened.stack.depth + 1))
        by_pair = np.full((len(pairs), len(held), by_pair.shape[2]), np.nan)
        measured = np.zeros(by_pair.shape[1:], bool)
        by_pair[:, rows_held], measured[rows_held] = patching.effects, patching.measured
    longest = max(pairs, key=len)
    ids = longest.target.ids[slice(*longest.patched)].tolist()
    texts = list(map(str, ids))
    if opened.tokenizer_if_any is not None:
        texts = token_labels(opened.tokenizer, longest.target.ids.tolist())[slice(*longest.patched)]
    logprob = mean_over_pairs(by_pair + after_targets[:, None, None])
    ends = float(after_sources.mean()), float(after_targets.mean())
    as_text = tuple(dict.fromkeys(what for row in rows for what in row.as_text))
    return Trace(logprob, held, list(range(*longest.patched)), texts, *ends, site, by_pair, measured, plan, as_text)


def _fill(patching: Patching, method: str, chunk_tokens: int | None) -> None:
    """`auto` goes on until the largest effects are all measured ones."""
    if method == "patch":
        patching.measure(np.isfinite(patching.effects).any(0))
        return
    patching.estimate(chunk_tokens)
    count = _PATCHED_FIRST
    while method == "auto":
        cells = np.zeros_like(patching.measured)
        cells[largest(mean_over_pairs(patching.effects), count)] = True
        if patching.measured[cells].all():
            break
        patching.measure(cells & ~patching.measured)
        count = _MEASURED_TOP


def _prompts(source: Any, target: Any, answer: Any, against: Any, spans: Any) -> list[Prompt]:
    """Each pair's source and target, in turn."""
    source, target, answer, against = map(_plain, (source, target, answer, against))
    if _is_one_prompt(source) != _is_one_prompt(target):
        raise HookscopeError("Give one source and one target, or a list of each.")
    if _is_one_prompt(source):
        entries, places = [(source, target, answer, against, spans)], ["The"]
    else:
        columns = {"sources": source, "targets": target, "answers": answer, "rivals": against, "spans": spans}
        for name, values in columns.items():
            if values is None or isinstance(values, str) or (name == "spans" and is_pair(values)):
                columns[name] = [values] * len(source)  # serves every pair
            elif not isinstance(values, Sequence) or len(values) != len(source):
                raise HookscopeError(f"There are {len(source)} sources. Give as many {name}, not {values!r:.60}.")
        entries, places = list(zip(*columns.values())), [f"Pair {n}'s" for n in range(len(source))]
        if against is not None and not isinstance(against, str) and any(one is None for one in against):
            raise HookscopeError("Give a rival for every pair, or for none.")
    return [
        Prompt(text, f"{place} {side}", {}, span, "" if own is None else _as_answer(own), rival=_as_answer(rival))
        for (*texts, own, rival, both_spans), place in zip(entries, places)
        for text, side, span in zip(texts, ("source", "target"), _two_spans(both_spans))
    ]


def _plain(values: Any) -> Any:
    """A list from an array, a column of a table or an iterator."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _is_one_prompt(value: Any) -> bool:
    """As against a list of them: a text, a conversation or token ids."""
    if not isinstance(value, list) or not value:
        return True
    first = value[0]
    return isinstance(first, Integral) or (isinstance(first, Mapping) and not first.keys().isdisjoint({"role", "from"}))


def _as_answer(answer: Any) -> Any:
    return [answer] if isinstance(answer, Integral) else answer


def _two_spans(spans: Any) -> Sequence[Any]:
    if spans is None or isinstance(spans, str) or is_pair(spans):
        return [spans, spans]
    if not isinstance(spans, Sequence) or len(spans) != 2:
        raise HookscopeError(
            f"A pair has one span for both prompts, or the source's and the target's, not {spans!r:.60}."
        )
    return spans


def _pair(choice: Tokens, source: Row, target: Row, place: str) -> Pair:
    require_one_prompt(source, place)
    require_one_prompt(target, place)
    taken, patched = (choice.range_in_prompt(one.prompt_length, one.span) for one in (source, target))
    counts = [stop - start for start, stop in (taken, patched)]
    if counts[0] != counts[1] or min(counts) < 1:
        what = "prompts" if choice.whole_row else "spans" if choice.needs_span else "choices"
        raise HookscopeError(
            f"tokens={choice.name!r} pairs the tokens in order, so it needs {what} of equal length, but "
            f"{place.lower()} has {counts[0]} tokens and the target {counts[1]}. Use "
            "tokens='last', or 'span-last' with spans=."
        )
    return Pair(source, target, taken, patched)
