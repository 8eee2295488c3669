"""Which rows a probe keeps in one fold where the user names no groups."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hookscope.core.records import PREFIX
from hookscope.store.activations import Activations
from hookscope.store.columns import as_text
from hookscope.store.vectors import input_hashes, last_vectors

_SAME_STATE = 1e-4  # the relative distance within which hookscope calls two states equal


def related_rows(acts: Activations, rows: np.ndarray, label: str) -> np.ndarray:
    """Number the groups of `rows`. Rows with the same input share one, and so do the variants of one `item`."""
    hashes = input_hashes(acts)
    inputs = _equal_states(acts, rows) if hashes is None else np.unique(np.take(hashes, rows), return_inverse=True)[1]
    items = [None if label == "item" else as_text(acts.rows[row].get("item")) for row in rows]
    firsts: dict[object, int] = {}
    pairs = [
        (n, firsts.setdefault(key, n))
        for n, keys in enumerate(zip(inputs.tolist(), items))
        for key in keys
        if key is not None
    ]
    links = coo_array((np.ones(len(pairs)), np.array(pairs, np.int32).T), (len(rows), len(rows)))
    return connected_components(links, directed=False)[1]


def _equal_states(acts: Activations, rows: np.ndarray) -> np.ndarray:
    """Number the inputs of a run that has no hashes of them: rows of one length whose deepest states agree had one."""
    states = last_vectors(acts, (acts.main_site, max(acts.layers)), rows)
    lengths = np.array([acts.rows[row].get(f"{PREFIX}tokens", 0) for row in rows])
    order = np.lexsort((states @ np.random.default_rng(0).standard_normal(states.shape[1], np.float32), lengths))
    differs = [
        lengths[one] != lengths[other]
        or np.linalg.norm(states[one] - states[other]) > _SAME_STATE * np.linalg.norm(states[one])
        for one, other in zip(order, order[1:])
    ]
    return np.cumsum([0, *differs])[order.argsort()]
