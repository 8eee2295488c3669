"""`extract`: each prompt's hidden states, in memory or in a run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hookscope.api.extraction import check_token_choice, run_extraction
from hookscope.api.opened import OpenModel
from hookscope.core.keywords import public
from hookscope.core.layers import Layers
from hookscope.core.options import Extracting, Options
from hookscope.core.records import Record
from hookscope.core.sites import SiteNames
from hookscope.data.reading import read_prompts
from hookscope.model.loading import Model
from hookscope.store.activations import Activations
from hookscope.store.distributed import Processes
from hookscope.store.pieces import whole
from hookscope.store.writer import RunWriter


@public
def extract(
    model: Model,
    prompts: Any,
    *,
    tokenizer: Any = None,
    layers: Layers = None,
    chat: bool = False,
    out: str | Path | None = None,
    sites: SiteNames = ("resid",),
    tokens: str | int = "last",
    spans: Iterable[str | tuple[int, int]] | None = None,
    records: Iterable[Record] | None = None,
    **options: Extracting,
) -> Activations:
    """Each prompt's hidden states, equal to those of that prompt run alone.

        acts = hookscope.extract("HuggingFaceTB/SmolLM2-135M-Instruct", ["Paris is in", "Rome is in"])
        acts.tensor()  # [rows, layers, hidden]

    `model` is a loaded model, a hub name or a folder. A prompt is text, a list of chat messages or a list of
    token ids. `prompts` is a list of those, or a DataFrame, a Dataset, dicts or a Path, where `text_column` or
    `prompt_template` says what the prompt is; several of either are variants. `spans` and `records` have an entry for
    each row. With `out`, the run is written as it goes, and the same call resumes it, also once the input has grown.

    `options` are the other flags of `hookscope capture`, and progress.
    """
    settings = Options(layers=layers, chat=chat, out=out, sites=sites, tokens=tokens, **options)
    check_token_choice(settings, spans is not None or settings.span_column is not None)
    opened = OpenModel(model, tokenizer, settings)
    rows = read_prompts(prompts, settings, stores=True, spans=spans, records=records)
    with opened.open_run(RunWriter, out, Processes()) as writer:
        return whole(run_extraction(opened, rows, writer))
