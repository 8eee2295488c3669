"""The tokens that a unit promotes: the lens of what it adds to the stream."""

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.lines import token_names
from hookscope.api.opened import OpenModel
from hookscope.api.unit_readers import UnitReader
from hookscope.core.errors import HookscopeError
from hookscope.core.layers import Key
from hookscope.core.positions import Tokens
from hookscope.core.progress import no_progress
from hookscope.core.rows import Row
from hookscope.core.sites import ATTN, HEADS, MLP, NEURONS, Site
from hookscope.engine.head_readers import OWN_TOP, Ranks
from hookscope.hooks.edits import StateEdit

TOKENS = 8
_BRANCH_OF: dict[str, str] = {HEADS: ATTN, NEURONS: MLP}


def promoted_tokens(opened: OpenModel, reader: UnitReader, key: Key, units: list[int]) -> list[list[str]]:
    """Give each of one layer's units its tokens. It has none where the model has no lens, or its site adds nothing."""
    written = [one for unit in units if (one := reader.written(key, unit))]
    try:
        engine = opened.engine
        engine.require_head_on_stream()
        proof = engine.proof(engine.last_layer)
        vectors = (
            _in_stream(opened, written[0][0], key[1], torch.stack([one for _, one in written])) if written else None
        )
    except HookscopeError:
        vectors = None
    if vectors is None or vectors.shape[1] not in proof.widths.values():
        return [[] for _ in units]
    given = np.full((len(units), 1), OWN_TOP)
    top, *_ = Ranks(engine, TOKENS, False).read_all(vectors.to(proof.dtype), np.arange(len(units)), given, no_progress)
    return [
        list(map(str, names)) if vector.any() else []
        for names, vector in zip(token_names(opened.tokenizer_if_any, top), vectors)
    ]


def _in_stream(opened: OpenModel, site: str, layer: int, vectors: Tensor) -> Tensor | None:
    """Heads and neurons go through their block's projection. So each vector is patched in, and a zero beside them."""
    if site not in _BRANCH_OF:
        return vectors if Site(site).may_be_in_stream else None
    values = torch.cat([vectors, torch.zeros_like(vectors[:1])])
    patch = StateEdit(site=site, layer=layer, tokens=Tokens("all"), operation="replace", values=values, per_row=True)
    rows = [Row.of(number, [(opened.spec.vocabulary or 2) // 2]) for number in range(len(values))]
    (added,) = opened.engine.states(rows, opened.sites(_BRANCH_OF[site], [layer]), [patch]).values()
    return added[:-1].float() - added[-1].float()
