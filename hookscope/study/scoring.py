"""Next-token distributions and the log-probability of a continuation, through the engine's shared prefixes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookscope.engine.extraction import run_extraction
from hookscope.engine.job import input_device
from hookscope.engine.loading import Source
from hookscope.engine.options import Options
from hookscope.engine.prompts import Prompt
from hookscope.errors import HookscopeError
from hookscope.hooks.blocks import Stack, stream_out, with_stream_out
from hookscope.hooks.editing import editing
from hookscope.hooks.edits import Edit

_AT_ONCE = 128  # states whose logits are held


@dataclass
class Query:
    prompt: list[int]
    gold: list[int]  # may be empty


def log_probabilities(stack: Stack, states: Tensor) -> Tensor:
    """[n, vocabulary] from the last layer's states, [n, hidden], by whatever the model does after its blocks."""

    def swap(_block: nn.Module, _args: tuple, output: Any) -> Any:
        return with_stream_out(output, states[None].to(stream_out(output)))

    with stack.blocks[-1].register_forward_hook(swap), torch.no_grad():
        output = stack.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=input_device(stack)), use_cache=False)
    logits = getattr(output, "logits", None)
    if logits is None or logits.shape[:-1].numel() != len(states):
        raise HookscopeError(f"{type(stack.model).__name__} does not predict tokens. A study needs a causal LM.")
    return logits.flatten(0, -2).float().log_softmax(-1).cpu()


class Scorer:
    def __init__(self, stack: Stack, options: Options) -> None:
        self.stack = stack
        self._options = Options(plan=options.plan, chunk_tokens=options.chunk_tokens)
        self._source = Source(stack.model, None, self._options)

    def last_states(self, queries: Sequence[Query]) -> Tensor:
        """The prompts' last token at every layer, [queries, layers, hidden]."""
        prompts = (Prompt(query.prompt, "A task") for query in queries)
        return run_extraction(self._source, prompts, self._options).tensor().float()

    def score(
        self,
        queries: Sequence[Query],
        edits: Sequence[Edit] = (),
        first: Callable[[int, Tensor], None] = lambda *_: None,
        progress: bool = False,
    ) -> np.ndarray:
        """Each gold continuation's log-probability. `first` gets each query's number and next-token distribution."""
        prompts = []
        for query in queries:
            ids, anchor = query.prompt + query.gold[:-1], len(query.prompt) - 1
            prompts.append(Prompt(ids, "A task with its answer", span=(anchor, len(ids)), anchor=anchor))
        options = replace(self._options, layers=[-1], tokens="span", progress=progress)
        with ExitStack() as held:
            if edits:
                held.enter_context(editing(self.stack, *edits))
            acts = run_extraction(self._source, prompts, options)
        steps = [(n, step) for n, query in enumerate(queries) for step in range(max(len(query.gold), 1))]
        totals = np.array([0 if query.gold else np.nan for query in queries], float)
        pieces = map(partial(log_probabilities, self.stack), acts.layer(-1).split(_AT_ONCE))
        for (n, step), distribution in zip(steps, (row for piece in pieces for row in piece)):
            if not step:
                first(n, distribution)
            if queries[n].gold:
                totals[n] += float(distribution[queries[n].gold[step]])
        return totals
