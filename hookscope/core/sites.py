"""Where in a model a state is."""

import re
from collections.abc import Iterable
from typing import Literal, Self

from hookscope.core.errors import HookscopeError

Side = Literal["input", "output"]
_NAMED = ("resid", "attn", "mlp", "final", "attention", "heads", "neurons")


class Site(str):
    """Where a state is, for reads and edits alike: one of hookscope's names, or a glob over modules and their side.

        site = hookscope.Site("*.layers.*.mlp", side="input")
        hookscope.extract(model, prompts, sites=site).layer(2, site=site)

    It is also the text that names it in a run and on the command line, here "*.layers.*.mlp:input".
    """

    __slots__ = ()

    def __new__(cls, name: str, side: Side | None = None) -> Self:
        if not isinstance(name, str):
            raise HookscopeError(f"A site is a name such as 'resid', or a glob over modules' names, not {name!r:.60}.")
        module, colon, written = name.strip().partition(":")
        sides = {*([written] if colon else []), *([] if side is None else [side])}
        if len(sides) > 1 or not sides <= {"input", "output"}:
            raise HookscopeError(f"The site {name!r} is at one side of its modules: 'input' or 'output'.")
        if "input" in sides and module in _NAMED:
            raise HookscopeError(f"The site {module!r} has no sides. Name modules by a glob, such as '*.mlp:input'.")
        return super().__new__(cls, f"{module}:input" if "input" in sides else module)

    @property
    def side(self) -> Side:
        return "input" if self.endswith(":input") else "output"

    @property
    def glob(self) -> str | None:
        """None for one of hookscope's names, whose modules are found in each model."""
        return None if self in _NAMED else self.removesuffix(":input")

    @property
    def may_be_in_stream(self) -> bool:
        """Whether a vector of this site, if it is as wide as the stream, is taken to be written into that."""
        return self in ("resid", "attn", "mlp") or (self.glob is not None and self.side == "output")


RESID = Site("resid")  # the residual stream
ATTN, MLP = BRANCHES = Site("attn"), Site("mlp")  # what a block adds to the stream
FINAL = Site("final")  # the last layer after the final norm
ATTENTION = Site("attention")  # each head's share of attention to a span
# The input of attention's output projection, and that of the MLP's last. Each is made of units.
HEADS, NEURONS = OF_UNITS = Site("heads"), Site("neurons")

SiteNames = str | Iterable[str]


def site_names(sites: SiteNames) -> list[Site]:
    return list(dict.fromkeys(map(Site, sites.split(",") if isinstance(sites, str) else sites)))


def unit_name(layer: int, index: int) -> str:
    """As papers name a head: its block, which is one less than its layer, and its place there, both from 0."""
    return f"{layer - 1}.{index}"


def find_unit(unit: object, depth: int) -> tuple[int, int]:
    """The reverse: the layer and the index of "block.index"."""
    text = ".".join(map(str, unit)) if isinstance(unit, tuple) else unit
    found = re.fullmatch(r"\s*(\d+)\.(\d+)\s*", text) if isinstance(text, str) else None
    if not found:  # a float least of all, since 9.10 is 9.1
        raise HookscopeError(f"A head or neuron is named by a text, 'block.index' such as '9.10', not {unit!r:.60}.")
    if int(found[1]) >= depth:
        raise HookscopeError(f"There is no unit {text!r}: blocks count from 0, so this model's last is {depth - 1}.")
    return int(found[1]) + 1, int(found[2])
