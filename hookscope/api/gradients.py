"""`gradients`: how an answer's log-probability changes with each hidden state."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from hookscope.api.extraction import check_token_choice, run_extraction
from hookscope.api.opened import OpenModel
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.options import Differentiating, Options
from hookscope.core.records import Record
from hookscope.core.sites import SiteNames
from hookscope.data.reading import read_prompts
from hookscope.model.loading import Model
from hookscope.store.activations import Activations
from hookscope.store.distributed import Processes
from hookscope.store.pieces import whole
from hookscope.store.writer import RunWriter


@public
def gradients(
    model: Model,
    prompts: Any,
    answers: Iterable[Any] | None = None,
    against: Iterable[Any] | None = None,
    *,
    tokenizer: Any = None,
    layers: Layers = None,
    chat: bool = False,
    out: str | Path | None = None,
    sites: SiteNames = ("resid",),
    tokens: str | int = "last",
    spans: Iterable[str | tuple[int, int]] | None = None,
    records: Iterable[Record] | None = None,
    **options: Differentiating,
) -> Activations:
    """The gradient of each answer's log-probability, less its rival's, at the states that `extract` would give.

        grads = hookscope.gradients(model, ["Paris is in"], [" France"], against=[" Italy"])
        grads.tensor()  # [rows, layers, hidden]

    `answers` and `against` are as for `score`, and all else as for `extract`. Where tokens are averaged, so are their
    gradients. One block is differentiated at a time; `manifest["plan"]` says so, or why plain autograd ran instead.
    """
    settings = Options(layers=layers, chat=chat, out=out, sites=sites, tokens=tokens, gradients=True, **options)
    check_token_choice(settings, spans is not None or settings.span_column is not None)
    if answers is None and settings.answer_column is None:
        raise HookscopeError("A gradient is that of an answer's log-probability. Give an answer for each prompt.")
    with torch.inference_mode(False):  # weights that were loaded under it could not join a graph
        opened = OpenModel(model, tokenizer, settings, needs_head=True)
        rows = read_prompts(
            prompts, settings, stores=True, answers=answers, against=against, spans=spans, records=records
        )
        metric = "difference" if against is not None or settings.against_column else "answer"
        with opened.open_run(RunWriter, out, Processes()) as writer:
            return whole(run_extraction(opened, rows, writer, gradient_of=metric))
