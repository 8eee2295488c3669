"""`sweep`: try a direction at several layers and scales, to see what steers most and damages least."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from hookscope.analysis import stats
from hookscope.analysis.directions import Direction, placed, without_zeros
from hookscope.analysis.sweeps import Sweep
from hookscope.api.edits import intervening, steering_edits
from hookscope.api.opened import OpenModel
from hookscope.api.variants import Variants
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.options import Options, Scoring, check_count
from hookscope.core.progress import Advance, bar, no_progress
from hookscope.core.rows import Row
from hookscope.data.reading import read_prompts
from hookscope.engine.head_readers import Divergences, Versus
from hookscope.engine.logprobs import score_rows
from hookscope.hooks.edits import StateEdit
from hookscope.model.loading import Model

Settings = list[list[StateEdit]]  # each layer and scale, and then the control of each


@public
def sweep(
    model: Model,
    direction: Mapping[int, Any],
    prompts: Any,
    answers: Iterable[Any] | None = None,
    *,
    against: Iterable[Any] | None = None,
    neutral: Any = None,
    layers: Layers = None,
    scales: float | Iterable[float] = (1, 2),
    tokens: str = "all",
    seed: int = 0,
    tokenizer: Any = None,
    chat: bool = False,
    **options: Scoring,
) -> Sweep:
    """Steer by one layer of a direction at a time, at each scale. The work before each edit is done once for all.

        found = hookscope.sweep(model, d, prompts, answers, against=rivals, neutral=texts, layers=[8, 14, 20])
        found.frame(), found.plot(), found.best(max_kl=0.1)

    The effect is the mean change in an answer's log-probability, less its rival's; `prompts`, `answers`, `against` and
    the `options` are as for `score`. The damage is the mean of KL(plain ‖ steered) over all tokens of `neutral`, texts
    that steering should leave alone, and by default the prompts. Each setting's control is a random vector of the same
    length, drawn by `seed`. `layers` are by default all whose vector is not zero, and `tokens` is as for `steer`.
    """
    settings, factors = Options(chat=chat, **options), _checked_scales(scales)
    check_count("seed", seed, 0)
    if answers is None and settings.answer_column is None:
        raise HookscopeError("A sweep's effect is on given answers. Give one for each prompt, or answer_column=.")
    if not isinstance(direction, Mapping):
        raise HookscopeError(
            "sweep takes a Direction. Make one from a vector with hookscope.Direction({layer: vector})."
        )
    if str(tokens).startswith("span"):
        raise HookscopeError(
            "A sweep steers the neutral texts too, which have no spans. Choose tokens by role or place."
        )
    opened = OpenModel(model, tokenizer, settings, needs_head=True)
    direction = placed(direction, opened.outline.depth)
    direction = without_zeros(direction) if layers is None else direction.at(layers)
    pairs = [(layer, scale) for layer in direction for scale in factors]
    edits = [
        steering_edits(opened.outline, vectors, layer, scale, tokens)
        for vectors in (direction, _control(direction, seed))
        for layer, scale in pairs
    ]
    given = list(read_prompts(prompts, settings, answers=answers, against=against))
    rows = opened.rows(given, edits[0], takes_images=True)
    texts = _neutral_rows(opened, neutral, [replace(one, answer=None, rival=None) for one in given], edits[0])

    def compute() -> Sweep:
        opened.load().model.require_same_rows([], pairs, seed)
        with bar(settings.progress, "Sweeping", sum(len(row.ids) for row in rows + texts), "tokens") as advance:
            changes, kl = _changes(opened, rows, edits, advance), _divergences(opened, texts, edits, advance)
        effect, count = stats.estimate(changes, np.arange(len(rows)), seed), len(pairs)
        table = pd.DataFrame(pairs, columns=["layer", "scale"]).assign(
            effect=effect.mean[:count],
            low=effect.low[:count],
            high=effect.high[:count],
            kl=kl[:count],
            random_effect=effect.mean[count:],
            random_kl=kl[count:],
        )
        return Sweep(direction, opened.engine.plan, table)

    # So that the engine knows of their sites. `opened.edits` stay those of the calling code.
    with intervening(opened.stack, [edit for setting in edits[: len(pairs) : len(factors)] for edit in setting]):
        return opened.attempt(compute, frugal=False)


def _checked_scales(scales: Any) -> list[float]:
    scales = scales.tolist() if hasattr(scales, "tolist") else scales
    given = list(scales) if isinstance(scales, Iterable) else [scales]
    if not given or not all(isinstance(scale, Real) and np.isfinite(float(scale)) for scale in given):
        raise HookscopeError(f"scales= is a list of numbers, such as [0.5, 1, 2], not {scales!r:.60}.")
    return list(dict.fromkeys(map(float, given)))


def _control(direction: Direction, seed: int) -> Direction:
    """Draw a vector of the same length for each layer. It depends on the seed and that layer alone."""
    vectors = {}
    for layer, vector in direction.items():
        drawn = torch.from_numpy(np.random.default_rng([seed, layer]).standard_normal(len(vector)))
        vectors[layer] = (drawn * float(vector.detach().norm()) / drawn.norm()).float()
    return Direction(vectors, direction.site, direction.depth)


def _neutral_rows(opened: OpenModel, neutral: Any, prompts: list[Any], edits: list[StateEdit]) -> list[Row]:
    """The options for columns and files are those of the prompts, so these texts are read without them."""
    try:
        texts = prompts if neutral is None else read_prompts(neutral, Options())
        rows = opened.rows((replace(text, goes_on=True) for text in texts), edits, takes_images=True)
    except HookscopeError as error:
        raise HookscopeError(f"The neutral texts: {error}") from None
    if not any(start < len(row.ids) for row in rows for start, _ in edits[0].ranges(row)):
        raise HookscopeError(
            f"No token of the neutral texts is among tokens={edits[0].tokens.name!r}, so their KL would be zero. Give "
            "neutral= some that have such tokens."
        )
    for row in rows:
        row.wanted = 0, len(row.ids)
    return rows


def _changes(opened: OpenModel, rows: list[Row], edits: Settings, advance: Advance) -> np.ndarray:
    """Give what each setting adds to each row's metric, [rows, settings]."""
    variants, changes = Variants(opened, len(rows), edits), np.empty((len(rows), len(edits)))
    for places in variants.groups(rows):
        group = [rows[place] for place in places]
        scores = score_rows(opened.engine, variants.of(group), variants.edits)
        plain, *steered = (scores.logprob if scores.difference is None else scores.difference).reshape(-1, len(group))
        changes[places] = (steered - plain).T
        advance(sum(len(row.ids) for row in group))
    return changes


def _divergences(opened: OpenModel, rows: list[Row], edits: Settings, advance: Advance) -> np.ndarray:
    """Give each setting's mean divergence over all tokens."""
    variants, sums = Variants(opened, len(rows), edits), np.zeros(len(edits))
    for _, states, (plain, *steered) in variants.last_states(rows, no_progress):
        reader = Divergences(opened.engine, Versus(opened.engine, states))
        sums += reader.read_all(states, plain, np.column_stack(steered), advance)[0].sum(0, dtype=float)
    if np.isnan(sums).any():
        raise HookscopeError("A setting gives logits that are not finite on the neutral texts. Sweep smaller scales.")
    return sums / sum(len(row.ids) for row in rows)
