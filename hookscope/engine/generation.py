"""Generate tokens: choose a decoder that is proven on the model, form batches, and let finished rows leave them."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hookscope.core.errors import DeviceFull, HookscopeWarning
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row
from hookscope.engine.decoders import CacheDecoder, Decoder, RerunDecoder
from hookscope.engine.engine import Engine
from hookscope.engine.job import HookedModel, forks_of
from hookscope.engine.logprobs import not_finite
from hookscope.engine.metrics import log_probabilities
from hookscope.engine.proof import BLOCK_WISE, PADDED, attempt, sample_rows
from hookscope.engine.tree import split_by_size
from hookscope.engine.tree_decoder import TreeDecoder, shared_length
from hookscope.engine.watched import Watched
from hookscope.hooks.interventions import Intervention, IsRandom
from hookscope.model import quantisers
from hookscope.model.calls import logits_in, run_model
from hookscope.model.comparison import COARSE, distance
from hookscope.model.compat import torch_api
from hookscope.model.head import no_head
from hookscope.model.room import free_memory, require_retry

# Generating holds every block's keys and values. On a CPU that is for this many tokens in a prefill, and in a batch.
_PREFILL_TOKENS, _BATCH_TOKENS = 8192, 16384
_BATCH_ROWS, _RECURRENT_ROWS = 128, 32  # a recurrent state is large, and there is one for each row
_MOST_TOKENS, _MOST_ROWS = 1 << 18, 512  # on an accelerator, however much is free

Choose = Callable[[Tensor, list[Row]], Tensor]  # each row's next token from its logits, on their device
Batch = tuple[list[int], Decoder]  # the rows' places
# The rows' places, the tokens that went in and came out, and the log-probabilities of the latter.
_Step = tuple[list[int], np.ndarray, np.ndarray, np.ndarray]


class Way(Enum):
    """The decoders, from the fastest to the surest."""

    TREE = "tree"  # from a block-wise prefill, with our own attention
    CACHE = "cache"  # the model's own, in batches
    CACHE_ALONE = "cache-alone"  # the same, one row at a time
    RERUN = "rerun"  # without a cache


@dataclass
class Generated:
    ids: list[int] = field(default_factory=list)  # without the end token
    cut_off: bool = False
    plan: str = ""  # that its prompt took
    decoder: str = ""
    logprobs: list[float] = field(default_factory=list)  # of each of `ids`


@dataclass
class BatchLimits:
    """How much is prefilled as one tree, and how much of that is decoded together."""

    prefill_tokens: int
    prefill_rows: int | None
    tokens: int
    rows: int
    under_way: int = 0  # the rows of the latest prefill or batch

    @classmethod
    def of(cls, model: HookedModel, batch_size: int | None = None) -> "BatchLimits":
        """On an accelerator, half of the free memory is for keys and values, and a quarter for what each row needs."""
        if batch_size:
            return cls(sys.maxsize, batch_size, sys.maxsize, batch_size)
        if (free := free_memory(model.stack)) is None:
            return cls(_PREFILL_TOKENS, _RECURRENT_ROWS if model.spec.recurrent else None, _BATCH_TOKENS, _BATCH_ROWS)
        config, depth = model.stack.config, model.stack.depth
        hidden, heads = getattr(config, "hidden_size", 4096), model.heads or 1
        width = (getattr(config, "num_key_value_heads", 0) or heads) * (
            getattr(config, "head_dim", 0) or hidden // heads
        )
        tokens = free // 4 // (2 * depth * width * next(model.stack.blocks[0].parameters()).element_size())
        # Sampling makes several copies of a row's logits. A recurrent state is held twice, in float32.
        of_row = 32 * (model.spec.vocabulary or 1) + model.spec.recurrent * depth * hidden * 128 * 8
        tokens, rows = min(tokens, _MOST_TOKENS), int(np.clip(free // 4 // of_row, 1, _MOST_ROWS))
        return cls(tokens, rows, tokens, rows)

    def smaller(self, lengths: dict[int, int]) -> list[tuple[list[int], "BatchLimits"]]:
        """How these rows go on after memory ran out. Long ones part from short ones; those of a like length halve."""
        longest = max(lengths.values())
        if short := [place for place, length in lengths.items() if 2 * length <= longest]:
            return [(short, replace(self)), (sorted(lengths.keys() - short), replace(self))]
        half = max(1, self.under_way // 2)
        return [(list(lengths), replace(self, rows=half, prefill_rows=half))]


def greedy(logits: Tensor, _rows: list[Row]) -> Tensor:
    return logits.argmax(1)


def generate_rows(
    engine: Engine,
    rows: list[Row],
    new_tokens: int,
    end_tokens: Sequence[int],
    interventions: Sequence[Intervention] = (),
    choose: Choose = greedy,
    is_complete: Callable[[Row, list[int]], bool] = lambda _row, _ids: False,
    advance: Advance = no_progress,
    watched: Watched | None = None,
    batch_size: int | None = None,
) -> list[Generated]:
    """`is_complete` may end a row on what it has so far. `advance` counts finished rows.

    `watched` gets a report of each step, with the tokens that went in, before `is_complete` sees those that come out.
    Where memory runs out, the unfinished rows go on from the tokens that they have, in smaller batches.
    """
    watched = watched or Watched()
    context = engine.model.spec.context_length
    limits = [max(1, min(new_tokens, context - len(row.ids))) if context else new_tokens for row in rows]
    results = [Generated() for _ in rows]

    def goes_on(place: int, token: int, logprob: float) -> bool:
        result = results[place]
        if token in end_tokens:
            return False
        result.ids.append(token)
        result.logprobs.append(logprob)
        if is_complete(rows[place], result.ids):
            return False
        result.cut_off = len(result.ids) == limits[place]
        return not result.cut_off

    team = engine.model.team
    engine.model.require_same_rows(rows, limits, list(end_tokens), batch_size)
    calls_back = any(team.gathered(watched.calls_back))  # a row that the user's code ends in one process ends in all
    engine.prepare(interventions)
    unfinished = set(range(len(rows)))

    def steps(places: list[int], sizes: BatchLimits) -> Iterator[_Step]:
        """Give one step after another. After each, the `unfinished` go on."""
        so_far = [_continued(rows[place], results[place].ids) for place in places]
        left = [limits[place] - len(results[place].ids) for place in places]
        for way, (batch, decoder) in _batches(engine, so_far, left, interventions, watched, sizes):
            live, tokens = [places[n] for n in batch], np.array([so_far[n].ids[-1] for n in batch])
            logits = decoder.start()
            for place in live:
                results[place].plan = {Way.TREE: BLOCK_WISE, Way.RERUN: engine.plan}.get(way, PADDED)
                results[place].decoder = way.value
            while True:
                logprobs = log_probabilities(logits)  # first, since nothing may run out of memory after a draw
                chosen = team.agreed_tensor(choose(logits, [rows[place] for place in live]))[:, None]
                both = torch.cat([chosen, logprobs.gather(1, chosen)], 1).cpu().numpy()  # the step's one wait
                given, tokens = tokens, both[:, 0].astype(np.int64)
                del logprobs
                yield live, given, tokens, both[:, 1]
                if not (kept := _compacted([place in unfinished for place in live])):
                    break
                live, tokens = [live[n] for n in kept], tokens[kept]
                logits = decoder.advance(kept, tokens)
            del decoder  # before the next one takes its memory

    def steps_within_memory() -> Iterator[_Step]:
        waiting = [(sorted(unfinished), BatchLimits.of(engine.model, batch_size))]
        while waiting:
            places, sizes = waiting.pop()
            try:
                yield from steps(places, sizes)
            except (RuntimeError, DeviceFull) as error:
                require_retry(engine.model.stack, error, can_shrink=sizes.under_way > 1)
                waiting += sizes.smaller({place: len(rows[place].ids) for place in places if place in unfinished})

    for live, given, tokens, logprobs in steps_within_memory():
        if (undefined := np.isnan(logprobs)).any():
            raise not_finite(rows[live[undefined.argmax()]].number)
        if watched.sites:
            watched.report([rows[place] for place in live], given, watched.states)
        with engine.model_released() if watched.calls_back else nullcontext():
            going_on = list(map(goes_on, live, tokens.tolist(), logprobs.tolist()))
        going_on = np.all(team.gathered(going_on), 0).tolist() if calls_back else going_on
        unfinished -= {place for place, goes in zip(live, going_on) if not goes}
        advance(going_on.count(False))
    return results


def _continued(row: Row, tokens: list[int]) -> Row:
    """The row with the tokens that it has generated so far."""
    length = len(row.ids) + len(tokens)
    return (
        replace(row, ids=np.append(row.ids, np.array(tokens, np.int32)), wanted=(length - 1, length)) if tokens else row
    )


def _compacted(going_on: list[bool]) -> list[int]:
    """The rows that go on. Those at the end fill the places of finished ones, so that few have to move."""
    count = sum(going_on)
    from_the_end = (n for n in range(count, len(going_on)) if going_on[n])
    return [n if going_on[n] else next(from_the_end) for n in range(count)]


def _batches(
    engine: Engine,
    rows: list[Row],
    limits: list[int],
    interventions: Sequence[Intervention],
    watched: Watched,
    sizes: BatchLimits,
) -> Iterator[tuple[Way, Batch]]:
    """Rows that will pass the length at which rotary tables change run alone, as they would in transformers.

    So do those with images.
    """
    engine.check_images(rows)
    spec = engine.model.spec
    outgrow = [
        bool(row.images) or spec.past_rope_threshold(len(row.ids) + limit - 1) for row, limit in zip(rows, limits)
    ]
    no_tree = watched.sites and engine.proof(engine.with_last_layer(watched.sites)).plan != BLOCK_WISE
    for alone in (False, True):
        places = [n for n in range(len(rows)) if outgrow[n] == alone]
        while places:  # again if an edit turns out to be random in a prefill
            ways = [Way.CACHE_ALONE] if alone else [*([] if no_tree else [Way.TREE]), Way.CACHE, Way.CACHE_ALONE]
            way = next((way for way in ways if engine.remembered(way, partial(_works, engine, way))), Way.RERUN)
            seeing = next((rows[n] for n in places if rows[n].images), None)
            if seeing and way is not Way.RERUN and not engine.remembered("images", partial(_sees_on, engine, seeing)):
                way = Way.RERUN
            room = max(limits[n] for n in places)
            left = set(places)
            with suppress(IsRandom):
                own = [rows[n] for n in places]
                for batch, decoder in _batches_of(way, engine, own, room, interventions, watched, sizes):
                    left -= {places[n] for n in batch}
                    yield way, ([places[n] for n in batch], decoder)
                    del decoder
            places = sorted(left)


def _batches_of(
    way: Way,
    engine: Engine,
    rows: list[Row],
    room: int,
    interventions: Sequence[Intervention],
    watched: Watched,
    sizes: BatchLimits,
    least_saved: int | None = None,
) -> Iterator[Batch]:
    if way is not Way.TREE:
        decoder = RerunDecoder if way is Way.RERUN else CacheDecoder
        for batch in _by_length([len(row.ids) + room for row in rows], sizes, alone=way is Way.CACHE_ALONE):
            yield batch, decoder(engine, [rows[n] for n in batch], interventions, watched)
        return
    for group in split_by_size(rows, forks_of(rows, interventions), sizes.prefill_tokens, sizes.prefill_rows):
        own, sizes.under_way = [rows[n] for n in group], len(group)
        states, prefill = engine.prefill(own, engine.with_last_layer(watched.sites), interventions)
        shared = shared_length(prefill, range(len(own)), least_saved)
        for batch in _by_length([len(row.ids) - shared + room for row in own], sizes):
            watched.states = {key: values[batch] for key, values in states.items()}
            chosen, last = [own[n] for n in batch], watched.states[engine.last_layer.keys[0]]
            start = prefill, batch, last, room, shared_length(prefill, batch, least_saved)
            yield [group[n] for n in batch], TreeDecoder(engine, chosen, interventions, watched, *start)
        del prefill


def _by_length(lengths: list[int], sizes: BatchLimits, alone: bool = False) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
    while order:
        count = sizes.under_way = 1 if alone else min(sizes.rows, max(1, sizes.tokens // lengths[order[0]]), len(order))
        yield order[:count]
        order = order[count:]


def _works(engine: Engine, way: Way) -> bool:
    """Whether two steps of decoding, with a row leaving between them, give the logits of the plain forward."""
    model, proof = engine.model, engine.proof(engine.last_layer)
    if proof.hooks_itself or (way is Way.TREE and (proof.plan != BLOCK_WISE or model.spec.indexed_blocks)):
        return False
    if way is Way.CACHE and (model.spec.recurrent or not proof.batches):  # padding would leak into a state
        return False
    rows, key = sample_rows(model, spare=2), ("logits", model.stack.depth)
    added = rows[0].ids[:2]
    allowed = COARSE if way is Way.CACHE_ALONE and quantisers.has_quantised_blocks(model.stack) else None
    if model.spec.recurrent:  # some caches go wrong after a prompt that is shorter than their convolution
        rows.append(Row.of(len(rows), added[:1]))
    plain = [logits_in(run_model(model.stack, np.append(row.ids, added)[None])) for row in rows]
    if plain[0] is None:
        raise no_head(model.stack)

    def compare() -> str | None:
        found, expected = [], []
        sizes = BatchLimits.of(model, len(rows))
        ways = (_batches_of(way, engine, rows, len(added), (), Watched(), sizes, saved) for saved in (None, 0))
        for live, decoder in chain(*ways) if way is Way.TREE else next(ways):  # with shared keys held once, and without
            found.append(decoder.start())
            expected += [plain[n][0, -3] for n in live]  # type: ignore[index]
            for step, kept in enumerate([list(range(len(live))), [len(live) - 1]]):
                found.append(decoder.advance(kept, np.repeat(added[step], len(kept))))
                expected += [plain[live[n]][0, step - 2] for n in kept]  # type: ignore[index]
        wrong = distance(model.stack, {key: torch.cat(found)}, {key: torch.stack(expected)}, allowed).objection
        if wrong and way is Way.TREE:  # although the prefill is proven
            message = f"hookscope's fast decoder is not used for this model, since {wrong}. A slower one is."
            warnings.warn(f"{message} The results are right. Please report this.", HookscopeWarning, stacklevel=2)
        return wrong

    if way is Way.TREE:
        return attempt(compare) is None
    try:
        return compare() is None
    except Exception as error:  # the model's own code and cache, which follow no one convention
        if torch_api.is_out_of_memory(error):
            raise
        return False


def _sees_on(engine: Engine, row: Row) -> bool:
    """Whether the model's cache goes on after this row's images as its plain forward does."""
    token, stack = sample_rows(engine.model)[0].ids[:1], engine.model.stack
    plain = RerunDecoder(engine, [row], (), Watched()).advance([0], token)
    try:
        decoder = CacheDecoder(engine, [row], (), Watched())
        decoder.start()
        found = decoder.advance([0], token)
    except Exception as error:  # the model's own code and cache, which follow no one convention
        if torch_api.is_out_of_memory(error):
            raise
        return False
    return not distance(stack, {"logits": found}, {"logits": plain}).is_wrong
