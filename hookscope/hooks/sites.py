"""The places in a model that can be read, by name."""

import re
from collections.abc import Mapping

from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key, Layers, resolve_layers
from hookscope.core.sites import ATTENTION, BRANCHES, FINAL, HEADS, OF_UNITS, RESID, Site, SiteNames, site_names
from hookscope.hooks import units
from hookscope.model.blocks import Stack, match_modules


class Sites:
    """Some sites at some layers of one model. `modules` names the module behind each key that came from a glob."""

    def __init__(self, stack: Stack, sites: SiteNames = RESID, layers: Layers = None) -> None:
        self._stack = stack
        self.modules: dict[Key, str] = {}
        self.keys: list[Key] = []
        chosen = resolve_layers(layers, stack.depth)
        found: list[Key]
        for site in site_names(sites):
            if site == FINAL:
                found = [(site, stack.depth)]
            elif site == RESID:
                found = [(site, layer) for layer in chosen]
            elif site in (*BRANCHES, ATTENTION):
                found = [(site, layer) for layer in chosen if layer > 0]
            elif site in OF_UNITS:
                found = self._with_units(site, chosen, all_or_none=len(chosen) <= stack.depth)
            else:
                found = self._match(site, chosen)
            if not found:
                raise HookscopeError(
                    f"The site {site!r} has no value at the chosen layers. Layers count one higher than blocks: what "
                    f"is inside block 0 is at layer 1, and inside the last block at layer {stack.depth}."
                )
            self.keys += [(str(name), layer) for name, layer in found if (name, layer) not in self.keys]
        if not self.keys:
            raise HookscopeError("The list of sites is empty. Choose from resid, attn, mlp, heads, neurons or a glob.")

    @classmethod
    def of(cls, stack: Stack, targets: Mapping[Key, str | None]) -> "Sites":
        """The reverse of `targets`."""
        sites = cls(stack, RESID, 0)
        sites.keys, sites.modules = list(targets), {key: name for key, name in targets.items() if name is not None}
        return sites

    @property
    def targets(self) -> dict[Key, str | None]:
        """Each key that a hook can read, with its module's name if it came from a glob."""
        return {key: self.modules.get(key) for key in self.hooked}

    @property
    def deepest(self) -> int:
        return max(layer for _, layer in self.keys)

    @property
    def attention_layers(self) -> list[int]:
        return [layer for site, layer in self.keys if site == ATTENTION]

    @property
    def hooked(self) -> list[Key]:
        """The keys that a hook can read: all but attention's shares, which no module gives."""
        return [key for key in self.keys if key[0] != ATTENTION]

    @property
    def outside_blocks(self) -> bool:
        return any(self._stack.layer_of(name) is None for name in self.modules.values())

    @property
    def head_size(self) -> int | None:
        """Where the site `heads` is among them."""
        sizes = {units.head_size(self._stack, layer) for site, layer in self.keys if site == HEADS}
        if len(sizes) > 1:
            raise HookscopeError("The heads of these layers differ in size. Choose layers of one kind.")
        return next(iter(sizes), None)

    def _with_units(self, site: Site, chosen: list[int], all_or_none: bool) -> list[Key]:
        """Of all layers, those that have the site; of layers that were named, each must."""
        holders = {(site, layer): units.holder(self._stack, (site, layer)) for layer in chosen if layer > 0}
        reasons = [reason for reason in holders.values() if isinstance(reason, str)]
        if reasons and (all_or_none or len(reasons) == len(holders)):
            raise HookscopeError(f"There is no site {site!r} here: {reasons[0]}. Choose other layers, or another site.")
        return [key for key, holder in holders.items() if not isinstance(holder, str)]

    def _match(self, site: Site, chosen: list[int]) -> list[Key]:
        """A glob is one site if it matches one module a layer, else one site for each kind of module."""
        stack = self._stack
        order = {name: n for n, (name, _) in enumerate(stack.model.named_modules())}
        found = []  # each module's name, kind and layer
        for name in match_modules(stack.model, str(site.glob)):
            layer = stack.layer_of(name)
            if layer is None:
                found.append((name, name, 0 if order[name] < order[stack.names[0]] else stack.depth))
            elif layer in chosen:
                block = stack.names[layer - 1]
                found.append((name, re.sub(r"\d+$", "*", block) + name.removeprefix(block), layer))
        one_a_layer = len({layer for _, _, layer in found}) == len(found)
        modules = {(str(site if one_a_layer else Site(kind, site.side)), layer): name for name, kind, layer in found}
        self.modules |= modules
        return list(modules)
