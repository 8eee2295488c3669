"""Before a plan is trusted, it runs a small branching input on the loaded model, and must match the plain forward."""

import copy
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.core.errors import HookscopeError, HookscopeWarning, Unsupported, first_line
from hookscope.core.layers import Key
from hookscope.core.overrides import hooked
from hookscope.core.rows import Row, vector_offsets
from hookscope.core.sites import RESID
from hookscope.engine.blockwise import Blockwise, NotOnce, Traits
from hookscope.engine.job import HookedModel, Job, Readout
from hookscope.engine.padded import run_padded
from hookscope.engine.stages import Sizes
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers
from hookscope.model import quantisers
from hookscope.model.comparison import distance
from hookscope.model.compat import foreign_code, torch_api

BLOCK_WISE, PADDED = "block-wise", "padded"
# With `sample_rows`: two chunks, a branch inside a tile, and segments of one token and of several.
SMALL = Sizes(chunk=11, narrow=11, tile=11)

COUPLED = "its quantised layers choose their outliers or scales over all the tokens of a call"

States = dict[Key, Tensor]


@dataclass(frozen=True)
class Proof:
    plan: str
    reason: str
    traits: Traits
    widths: dict[Key, int]
    dtype: torch.dtype
    batches: bool = True  # whether padded batches equal single rows
    hooks_itself: bool = False  # whether the model's forward installs hooks, which may depend on the whole prompt
    couples_tokens: bool = False


def prove(model: HookedModel, sites: Sites, why_padded: str | None = None) -> Proof:
    """The best plan that gives these sites as each row alone does. `why_padded` rules out the block-wise one."""
    reference_sites = _without_attention(sites)
    rows = sample_rows(model)
    if not sites.attention_layers:  # which is a site of the last token alone
        rows = [replace(row, wanted=(max(0, len(row.ids) - 3), len(row.ids))) for row in rows]
    alone, traits, hooks_itself = _run_alone(model, rows, reference_sites)
    dtype = reduce(torch.promote_types, (values.dtype for values in alone.values()))
    checked_sites = copy.copy(sites)
    checked_sites.keys = list(dict.fromkeys(sites.keys + reference_sites.keys))
    found: States = {}

    def objection(run: Callable[[Job], None]) -> str | None:
        def compare() -> str | None:
            found.update(_states(rows, checked_sites, run))
            return distance(model.stack, found, alone).objection

        return attempt(compare)

    def proof(plan: str, reason: str, **more: Any) -> Proof:
        states = found | alone
        widths = {key: states[key].shape[1] for key in sites.keys if key in states}  # some blocks have no attention
        if sites.attention_layers and len(widths) == len(sites.hooked):
            cause = "they pick their keys by an index" if model.spec.indexed_blocks else "none has attention"
            raise HookscopeError(f"The site 'attention' has no value in the blocks of the chosen layers: {cause}.")
        return Proof(plan, reason, traits, widths, dtype, hooks_itself=hooks_itself, couples_tokens=coupled, **more)

    def block_wise(job: Job) -> None:
        nonlocal traits
        try:
            Blockwise(model, traits, job, SMALL, doubting=True).run()
        except NotOnce:
            traits = replace(traits, attend_once=False)
            job.readout.sink.clear()
            Blockwise(model, traits, job, SMALL, doubting=True).run()
        except HookscopeError as error:  # which the plain forward did not meet
            raise Unsupported("a site's module does not run once on each chunk of a tree") from error

    coupled = quantisers.couples_tokens(model.stack)
    reason = COUPLED if coupled else why_padded or _obstacle(model, sites, hooks_itself) or objection(block_wise)
    if reason is None:
        return proof(BLOCK_WISE, "it matched the plain forward on a test input")
    against_batches = objection(lambda job: run_padded(model, job, 1 if coupled else 1000))
    if against_batches and sites.attention_layers:
        raise HookscopeError(f"This model has no site 'attention': {against_batches}.")
    if against_batches or hooks_itself or coupled:
        return proof(PADDED, f"{reason}; one row at a time, since batching changes it", batches=False)
    return proof(PADDED, reason)


def attempt(compare: Callable[[], str | None]) -> str | None:
    """Why a way of running the model cannot be used, or None if it can. A failure that nobody foresaw warns."""
    try:
        return compare()
    except Unsupported as reason:
        return str(reason)
    except HookscopeError:
        raise
    except Exception as error:
        if torch_api.is_out_of_memory(error):
            raise
        warnings.warn(
            "hookscope's fast way failed on this model, so it takes a slower one. The results are right. "
            f"Please report this:\n{traceback.format_exc()}",
            HookscopeWarning,
            stacklevel=2,
        )
        return f"a test run failed ({first_line(error)})"


def plain_states(
    model: HookedModel, rows: list[Row], sites: Sites, interventions: Sequence[Intervention] = (), pooled: bool = False
) -> States:
    """Of each row alone, by the model's own forward."""
    return _states(rows, sites, lambda job: run_padded(model, job, 1), interventions, pooled)


def sample_rows(model: HookedModel, spare: int = 0) -> list[Row]:
    """Two rows that share their start. Each costs a pass over all weights, so there are no more."""
    vocabulary = model.spec.vocabulary or 2
    ids = np.random.default_rng(0).integers(vocabulary // 8, max(vocabulary // 2, 2), 32).astype(np.int32)
    longest = min(filter(None, (model.spec.context_length, model.spec.rope_threshold, 99))) - spare
    ids[[4, 12]] = np.sort(ids[[4, 12]])  # so that the shorter row comes first in the tree
    prompts = ids[:12], np.concatenate([ids[:4], ids[12:21]])
    return [replace(Row.of(n, prompt[:longest]), span=(0, 1)) for n, prompt in enumerate(prompts)]


def _states(
    rows: list[Row],
    sites: Sites,
    run: Callable[[Job], None],
    interventions: Sequence[Intervention] = (),
    pooled: bool = False,
) -> States:
    buffers = Buffers(int(vector_offsets(rows, pooled)[-1]))
    run(Job.of(rows, Readout(sites, buffers, pooled), interventions))
    return buffers.drain()


def _without_attention(sites: Sites) -> Sites:
    """The plain forward does not give attention's shares. The stream after the deepest block vouches for them."""
    plain = copy.copy(sites)
    if sites.attention_layers:
        plain.keys = list(dict.fromkeys([*sites.hooked, (RESID, sites.deepest)]))
    return plain


def _run_alone(model: HookedModel, rows: list[Row], sites: Sites) -> tuple[States, Traits, bool]:
    """The states of each sample row by itself, what that shows of the blocks, and whether the model hooks itself."""
    stack, returns = model.stack, {}
    hooks_before, hook_counts = len(foreign_code.foreign_hooks(stack.model)), []
    containers: list[Mapping | list] = []

    def note_arguments(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        containers.extend(value for value in (*args, *kwargs.values()) if isinstance(value, Mapping | list))
        if block is stack.blocks[0]:
            hook_counts.append(len(foreign_code.foreign_hooks(stack.model)))

    def note_return(block: nn.Module, _args: tuple, output: Any) -> None:
        if isinstance(output, tuple | list):
            returns[block] = torch_api.like_sequence(output, [None] * len(output))

    with ExitStack() as hooks:
        for block in stack.blocks:
            hooks.enter_context(hooked(block.register_forward_pre_hook(note_arguments, with_kwargs=True)))
            hooks.enter_context(hooked(block.register_forward_hook(note_return, prepend=True)))
        try:
            alone = plain_states(model, rows, sites)
        except (TypeError, ValueError, AttributeError) as error:
            raise HookscopeError(
                f"{type(stack.model).__name__} does not run on token ids alone ({first_line(error)}). "
                "Call it yourself, under hookscope.capture."
            ) from error
        except RuntimeError as error:
            if torch_api.is_out_of_memory(error) or not quantisers.has_quantised_blocks(stack):
                raise
            raise HookscopeError(
                f"This quantised model does not run ({first_line(error)}). Load it in the checkpoint's own dtype, on a "
                "device that its quantiser supports."
            ) from error
    hand_on = any(len(container) for container in containers)
    traits = Traits([returns.get(block) for block in stack.blocks], model.taps.final_norm, hand_on, attend_once=True)
    return alone, traits, max(hook_counts, default=0) > hooks_before


def _obstacle(model: HookedModel, sites: Sites, hooks_itself: bool) -> str | None:
    """What rules out the block-wise plan, though a short input might not show it."""
    if any(model.team.gathered(bool(foreign_code.foreign_hooks(model.stack.model)))):
        return "somebody else's hooks would see chunks of a tree"
    if hooks_itself:
        return "its forward installs hooks of its own, as an activated LoRA does"
    if model.stack.config is None:
        return "this is not a transformers model"
    if sites.outside_blocks:
        return "a site lies outside the blocks"
    return None
