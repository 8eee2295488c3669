"""Get a model ready for sites and interventions, and refuse what it cannot honour. That may take a short pass."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from hookscope.core.errors import DeviceFull, HookscopeError, OutOfStep, first_line
from hookscope.core.layers import Key
from hookscope.core.overrides import hooked
from hookscope.core.positions import Pick, Placement, RowInfo, Tokens
from hookscope.core.sites import BRANCHES, FINAL, OF_UNITS, RESID, Site
from hookscope.hooks import units
from hookscope.hooks.attention_edits import AttentionEdit, KnockOut, ScoreEdit
from hookscope.hooks.edits import Edit
from hookscope.hooks.harness import Harness
from hookscope.hooks.interventions import Intervention
from hookscope.hooks.step import Buffers, Read, Step
from hookscope.model import quantisers
from hookscope.model.blocks import Stack
from hookscope.model.calls import input_device, run_model
from hookscope.model.comparison import COARSE, distance
from hookscope.model.compat import transformers_api
from hookscope.model.spec import ModelSpec

# For each model, the attention implementations that are known to obey a closed mask.
_obeying: weakref.WeakKeyDictionary[nn.Module, set[str | None]] = weakref.WeakKeyDictionary()
# For each model and attention implementation, the number of heads at each layer whose scores can be edited.
_heads: weakref.WeakKeyDictionary[nn.Module, dict[str | None, dict[int, int]]] = weakref.WeakKeyDictionary()
# For each model, the kinds of module whose value is known to reach the stream.
_used: weakref.WeakKeyDictionary[nn.Module, set[tuple]] = weakref.WeakKeyDictionary()
# For each model, whether a module outside the blocks runs after them.
_late: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()
# For an attention or an MLP, the name of the projection whose input is the site.
_projections: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def prepare_reads(harness: Harness, stack: Stack, targets: Mapping[Key, str | None]) -> None:
    with harness.lock.held():
        harness.taps.prepare(targets)
        of_units = [key for key in targets if key[0] in OF_UNITS and not harness.taps.knows(key)]
        holders: dict[Key, Any] = {key: units.holder(stack, key) for key in of_units}
        if unknown := [key for key in of_units if key[0] not in _projections.setdefault(holders[key], {})]:
            with units.last_projections(stack, unknown) as found:
                _last_states(harness, stack, _sample_ids(stack)[:1], [(RESID, max(layer for _, layer in unknown))])
            for site, layer in unknown:
                if (site, layer) not in found:
                    raise HookscopeError(
                        f"There is no site {site!r} in block {layer - 1}: the output of its "
                        f"{type(holders[site, layer]).__name__} is not that of its last projection. Name a module's "
                        "input by glob instead, as in '*.down_proj:input'."
                    )
                _projections[holders[site, layer]][site] = found[site, layer]
        for key, holder in holders.items():
            harness.taps.tap(key, holder.get_submodule(_projections[holder][key[0]]), "input")


def prepare(harness: Harness, stack: Stack, interventions: Sequence[Intervention]) -> None:
    targets = {key: name for one in interventions for key, name in one.targets.items()}
    prepare_reads(harness, stack, targets)
    # A branch has to be known before it can be edited, and reading it finds it.
    if unknown := [key for key in targets if key[0] in BRANCHES and not harness.taps.knows(key)]:
        _last_states(harness, stack, _sample_ids(stack)[:1], unknown)
    require_effect(harness, stack, targets)
    for one in interventions:
        if isinstance(one, KnockOut) and None in one.heads.values():
            _prepare_knock_out(harness, stack)
        elif isinstance(one, AttentionEdit):
            _prepare_heads(harness, stack, one.heads)


def require_effect(harness: Harness, stack: Stack, targets: Mapping[Key, str | None]) -> None:
    """Refuse a module whose value its block does not use, as a router's logits beside its choice of experts."""
    for (site, layer), name in targets.items():
        if name is None or stack.layer_of(name) is None:
            continue
        parent, _, child = name.rpartition(".")
        kind = type(stack.model.get_submodule(parent)), child, Site(site).side
        if kind in _used.setdefault(stack.model, set()):
            continue
        poison, key = _Poison(site=site, layer=layer, module=name, tokens=Tokens("all")), (RESID, layer)
        unused = False
        try:
            found = _last_states(harness, stack, _sample_ids(stack)[:1], [key], [poison])[key]
            if poison.has_acted and found.isfinite().all():  # attention may swallow a NaN, but not without a trace
                unused = found.allclose(_last_states(harness, stack, _sample_ids(stack)[:1], [key])[key], 1e-3)
        except (DeviceFull, OutOfStep):
            raise
        except HookscopeError:  # the model needs more than ids, or the real pass will say what is wrong
            pass
        if unused:
            raise HookscopeError(
                f"The block does not use the {kind[2]} of {name}, so an edit there changes nothing, and its gradient "
                "is zero. A router may return its logits only for show. Choose another site, such as its input: "
                f"'{Site(site).glob}:input'."
            )
        _used[stack.model].add(kind)


def lies_after_blocks(harness: Harness, stack: Stack, key: Key, name: str | None) -> bool:
    """Say whether a site, with its module's name if a glob gave one, may lie between the last block and the logits.

    A module that the model lists before its blocks has the layer 0, yet may run after them, so a pass has to tell.
    """
    if name is None or stack.layer_of(name) is not None:
        return key[0] == FINAL
    known = _late.setdefault(stack.model, {})
    if key[1] == 0 and name not in known:
        ran, module = list[nn.Module](), stack.model.get_submodule(name)
        with (
            harness.driving(stack),
            hooked(module.register_forward_hook(lambda *_: ran.append(module))),
            hooked(stack.blocks[-1].register_forward_hook(lambda block, *_: ran.append(block))),
        ):
            run_model(stack, _sample_ids(stack)[:1])
        known[name] = ran[-1] is module
    return key[1] > 0 or known[name]


@dataclass(eq=False, kw_only=True)
class _Poison(Edit):
    has_acted: bool = False

    def changed(self, states: Tensor, slots: Tensor) -> Tensor:
        self.has_acted = True
        return states.fill_(np.nan)


def _prepare_knock_out(harness: Harness, stack: Stack) -> None:
    """Two rows differ in one token. With that token knocked out, their last states must be the same."""
    implementation = transformers_api.attention_implementation(stack.config)
    refusal = f"{type(stack.model).__name__} cannot honour knock_out"
    if ModelSpec.of(stack).recurrent:
        raise HookscopeError(f"{refusal}: its blocks also mix tokens through a state or a convolution.")
    harness.taps.prepare_masks()
    if implementation in _obeying.setdefault(stack.model, set()):
        return
    key, ids = (RESID, stack.depth), _sample_ids(stack)
    knock_out = KnockOut(spans=(1, 2), heads=dict.fromkeys(range(1, stack.depth + 1)), rows=range(2))
    plain = _last_states(harness, stack, ids, [key])[key].double()
    closed = _last_states(harness, stack, np.concatenate([ids, ids]), [key], [knock_out])[key].double()
    leaks = not (closed[0] - closed[1]).norm() < 0.1 * (plain[0] - plain[1]).norm()
    allowed = COARSE if quantisers.has_quantised_blocks(stack) else None
    if leaks or distance(stack, {key: closed[2:]}, {key: plain}, allowed).is_wrong:  # the rows without a knock-out
        raise HookscopeError(f"{refusal}: its blocks do not obey the attention mask that they are given.")
    _obeying[stack.model].add(implementation)


def _prepare_heads(harness: Harness, stack: Stack, heads: Mapping[int, Sequence[int] | None]) -> None:
    """With the scores left as they are, hookscope's attention must give what the model's own does."""
    harness.taps.prepare_masks()
    known = _heads.setdefault(stack.model, {}).setdefault(transformers_api.attention_implementation(stack.config), {})
    if unknown := [layer for layer in heads if layer not in known]:
        if indexed := [layer for layer in unknown if layer - 1 in ModelSpec.of(stack).indexed_blocks]:
            raise HookscopeError(f"Block {indexed[0] - 1} picks its keys by an index, so its heads cannot be edited.")
        key, ids, same = (RESID, max(unknown)), _sample_ids(stack), {"function": lambda scores: scores}
        how: dict[str, Any] = same | {"tokens": Tokens("all"), "_device": input_device(stack)}
        edit = ScoreEdit(spans=(0, ids.shape[1]), heads=dict.fromkeys(unknown), **how)
        plain, found = (_last_states(harness, stack, ids, [key], edits) for edits in ([], [edit]))
        if distance(stack, found, plain, COARSE if quantisers.has_quantised_blocks(stack) else None).is_wrong:
            raise HookscopeError(
                f"{type(stack.model).__name__} does more in its attention than a softmax of scaled and capped scores, "
                "so its heads cannot be edited."
            )
        known |= {layer: harness.taps.heads[layer] for layer in unknown}
    units.require_heads(heads, known)


def _sample_ids(stack: Stack) -> np.ndarray:
    """Two rows that differ in their second token."""
    middle = (ModelSpec.of(stack).vocabulary or 8) // 2
    return np.array([[middle, middle + 1, middle - 1, middle], [middle, middle - 2, middle - 1, middle]])


def _last_states(
    harness: Harness, stack: Stack, ids: np.ndarray, keys: list[Key], interventions: Sequence[Intervention] = ()
) -> dict[Key, Tensor]:
    paths = np.arange(ids.size).reshape(ids.shape)
    placements = [Placement(RowInfo(number=n, prompt_length=len(path)), path) for n, path in enumerate(paths)]
    buffers = Buffers(len(ids))
    read = Read(keys, Pick(paths[:, -1], np.arange(len(ids))), buffers, then_stop=True)
    step = Step.over_batch(np.ones(ids.shape, bool), 0, placements, interventions, [read])
    try:
        with harness.driving(stack), harness.taps.during(step):
            run_model(stack, ids)
    except (TypeError, ValueError, AttributeError, RuntimeError, IndexError) as error:
        raise HookscopeError(
            f"For this, hookscope tries a few token ids first, and {type(stack.model).__name__} failed there "
            f"({first_line(error)}). Use the site 'resid', or name a module by glob."
        ) from error
    step.require_filled()
    return buffers.drain()
