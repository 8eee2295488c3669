"""`logit_lens`: what a model would say from each layer's states."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from hookscope.analysis.plots import plot_curves
from hookscope.api.opened import OpenModel
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.keywords import public
from hookscope.core.options import Opening, Options, check_count
from hookscope.engine.engine import Engine
from hookscope.engine.logprobs import distributions, not_finite
from hookscope.model.loading import Model
from hookscope.store.activations import Activations
from hookscope.store.vectors import last_vectors, require_run, require_states


@dataclass(repr=False)
class Lens:
    """Arrays are [rows, layers], and those of the top tokens [rows, layers, top]."""

    layers: list[int]
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    answer_ids: np.ndarray  # [rows]: the token that is followed through the layers
    logprob: np.ndarray  # of that token
    rank: np.ndarray  # of that token, from 1
    tokenizer: Any
    logits: torch.Tensor | None = None  # [rows, layers, vocabulary], if they were asked for

    def __repr__(self) -> str:
        first = (np.median(self.rank, 0) == 1).nonzero()[0]
        leads = f"first from layer {self.layers[first[0]]}" if len(first) else "never first"
        return f"<Lens: {len(self.rank)} rows, {len(self.layers)} layers; the typical answer is {leads}>"

    def frame(self) -> pd.DataFrame:
        """A line for each row and layer: the top token, and the answer's token with its log-probability and rank."""
        rows, layers = self.rank.shape
        return pd.DataFrame(
            {
                "row": np.repeat(np.arange(rows), layers),
                "layer": np.tile(self.layers, rows),
                "top": self._texts(self.top_ids[..., 0].ravel()),
                "top_logprob": self.top_logprobs[..., 0].ravel(),
                "answer": self._texts(np.repeat(self.answer_ids, layers)),
                "logprob": self.logprob.ravel(),
                "rank": self.rank.ravel(),
            }
        )

    def plot(self) -> Figure:
        """The answers' median rank by layer, in a band that holds half the rows."""
        low, median, high = np.quantile(self.rank, [0.25, 0.5, 0.75], axis=0)
        table = pd.DataFrame({"layer": self.layers, "rank": median, "low": low, "high": high})
        figure = plot_curves(table, "layer", "rank", "Rank of the answer's first token")
        figure.axes[0].set_yscale("log")
        figure.axes[0].invert_yaxis()
        return figure

    def _texts(self, ids: np.ndarray) -> list[Any]:
        names = {id: self.tokenizer.decode([id]) if self.tokenizer else id for id in set(ids.tolist())}
        return [names[id] for id in ids.tolist()]


@public
def logit_lens(
    model: Model,
    acts: Activations,
    answers: Iterable[Any] | None = None,
    *,
    tokenizer: Any = None,
    top: int = 5,
    keep_logits: bool = False,
    **options: Opening,
) -> Lens:
    """Put each layer's states through the model's own final norm, head, scale and cap.

        lens = hookscope.logit_lens(model, acts, answers=[" Paris", " Rome"])
        lens.rank, lens.frame(), lens.plot()

    Of each row the last vector is taken. An answer is text, whose first token counts (mind a leading space), or a
    token id; the default is the row's top token at the deepest layer. `keep_logits` keeps rows × layers ×
    vocabulary numbers, so select a few rows first. `options` are those of `extract` for loading.
    """
    require_run(acts, "The lens")
    check_count("top", top)
    settings = Options(**options)
    opened = OpenModel(model, tokenizer, settings, needs_head=True)
    if "resid" not in acts.sites:
        raise HookscopeError(
            f"The lens reads the site 'resid', and these states have only {listing(acts.sites)}. "
            "Extract them again with sites='resid'."
        )
    layers, width = acts.layers_of("resid"), acts.manifest["sites"]["resid"]["width"]
    followed, found = None if answers is None else _first_tokens(opened, answers, len(acts)), {}
    require_states(acts, opened.identity, "The lens")
    logits = list[torch.Tensor]()
    with opened.running():
        engine = opened.engine
        engine.require_head_on_stream()
        proof = engine.proof(engine.last_layer)
        if width not in proof.widths.values():
            raise HookscopeError(f"These states are from another model, {acts.manifest['model']['name']}. Give that.")
        for layer in reversed(layers):
            states = torch.from_numpy(last_vectors(acts, ("resid", layer))).to(proof.dtype)
            engine.model.require_same_rows([], states, followed, top, keep_logits, layers)
            found[layer] = _read_layer(engine, states, followed, top)
            followed = found[layer][0][:, 0] if followed is None else followed
            if keep_logits:
                logits.insert(0, torch.cat(list(engine.head.in_slices(states, lambda found, _: found.cpu()))))
    top_ids, top_logprobs, logprob, rank = (np.stack(parts, 1) for parts in zip(*(found[layer] for layer in layers)))
    kept = torch.stack(logits, 1) if keep_logits else None
    return Lens(layers, top_ids, top_logprobs, np.asarray(followed), logprob, rank, opened.tokenizer_if_any, kept)


def _read_layer(engine: Engine, states: torch.Tensor, followed: np.ndarray | None, top: int) -> list[np.ndarray]:
    """The top tokens and their log-probabilities, then the followed token's and its rank."""

    def read(logprobs: torch.Tensor, rows: slice) -> list[np.ndarray]:
        best = logprobs.topk(min(top, logprobs.shape[1]))
        tokens = best.indices[:, :1] if followed is None else torch.from_numpy(followed[rows, None]).to(best.indices)
        own = logprobs.gather(1, tokens)
        return [part.cpu().numpy() for part in (best.indices, best.values, own[:, 0], 1 + (logprobs > own).sum(1))]

    columns = [np.concatenate(column) for column in zip(*distributions(engine, states, read))]
    if (undefined := np.isnan(columns[2])).any():
        raise not_finite(int(undefined.argmax()))
    return columns


def _first_tokens(opened: OpenModel, answers: Iterable[Any], rows: int) -> np.ndarray:
    answers = [answers] * rows if isinstance(answers, str | int) else list(answers)
    if len(answers) != rows:
        raise HookscopeError(f"There are {len(answers)} answers for {rows} rows. Give one for each.")
    firsts = []
    for row, answer in enumerate(answers):
        ids = np.ravel(_tokens_of(opened.tokenizer, answer, row) if isinstance(answer, str) else answer)
        if not len(ids) or ids.dtype.kind not in "iu" or not 0 <= ids[0] < (opened.spec.vocabulary or np.inf):
            raise HookscopeError(f"Row {row}: the answer {answer!r:.60} is empty, or neither text nor a token's id.")
        firsts.append(int(ids[0]))
    return np.array(firsts, np.int64)


def _tokens_of(tokenizer: Any, answer: str, row: int) -> list[int]:
    """As within a text: at its start, a SentencePiece tokenizer would add a space."""
    before, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", f"\n{answer}"))
    ids = both[len(before) :] if both[: len(before)] == before else tokenizer.encode(answer, add_special_tokens=False)
    if answer.strip() and ids and not tokenizer.decode(ids[:1]).strip():
        raise HookscopeError(
            f"Row {row}: the first token of the answer {answer!r:.60} is only its space, which says nothing of it. "
            "End the prompt with the space and leave it off the answer, or give a token's id."
        )
    return ids
