"""The baselines for attribution, on transformers alone. Each gives a score for every source."""

import copy
import math
import os
import re
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from reading import Question

from hookscope.apps.explain.sources import Context


class Plain:
    """One question, with the gold answer given."""

    def __init__(self, model: Any, tokenizer: Any, question: Question) -> None:
        self.model, self.tokenizer, self.question = model, tokenizer, question
        self.sources = Context.before(question.prompt, question.context)
        self.answer = tokenizer.encode(" " * (not tokenizer.chat_template) + question.answer, add_special_tokens=False)

    def text(self, without: Collection[int] = ()) -> str:
        chat = self.sources.without(without)[0].messages
        if not self.tokenizer.chat_template:
            return chat[0]["content"]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def ids(self, without: Collection[int] = ()) -> list[int]:
        return self.tokenizer.encode(self.text(without), add_special_tokens=False) + self.answer[:-1]

    def logprob(self, ids: list[int], **cache: Any) -> tuple[float, Any]:
        output = self.model(torch.tensor([ids]), logits_to_keep=len(self.answer), **cache)
        logprob = output.logits[0].log_softmax(-1)[range(len(self.answer)), self.answer].sum()
        return float(logprob), output.past_key_values

    def drops(self, ranking: Any) -> list[float]:
        """What the answer loses without the best source, and without the best three."""
        whole, *rest = (self.logprob(self.ids(list(ranking[:k])), use_cache=False)[0] for k in (0, 1, 3))
        return [whole - logprob for logprob in rest]

    def deletion(self) -> np.ndarray:
        """Each source left out in turn, from the cache of all the tokens before it."""
        ids = self.ids()
        whole, cache = self.logprob(ids, use_cache=True)
        scores = []
        for source in range(len(self.sources)):
            changed = self.ids([source])
            shared = len(os.path.commonprefix([ids, changed]))  # type: ignore[type-var]
            reused = copy.deepcopy(cache)
            reused.crop(shared - len(ids))
            scores.append(whole - self.logprob(changed[shared:], past_key_values=reused)[0])
        return np.array(scores)

    def context_cite(self) -> np.ndarray:
        """ContextCite with its defaults, on the same sources and prompt, and with logits at the answer only."""
        with mock.patch("nltk.download"):  # its own sentence splitter is not used
            from context_cite import ContextCiter

        def get_context(mask: np.ndarray | None = None) -> str:
            left = self.sources.without([] if mask is None else np.flatnonzero(~mask).tolist())[0]
            return left.last_question.removesuffix(self.question.prompt).removesuffix("\n\n")

        context = self.question.context
        parts = mock.Mock(context=context, num_sources=len(self.sources), get_context=get_context)
        citer = ContextCiter(
            self.model,
            self.tokenizer,
            context,
            self.question.prompt,
            prompt_template="{context}\n\n{query}",
            partitioner=parts,
        )
        citer._cache["output"] = self.text() + self.question.answer  # it has no argument for a given answer
        lean = partial(self.model.forward, logits_to_keep=len(citer._response_ids) + 1, use_cache=False)
        with mock.patch.object(self.model, "forward", lambda labels, **batch: lean(**batch)):
            return citer.get_attributions(verbose=False)


def bm25(sources: list[str], query: str, k: float = 1.5, b: float = 0.75) -> np.ndarray:
    """Word matching, without a model."""
    counts = [Counter(re.findall(r"\w+", text.lower())) for text in sources]
    lengths = np.array([own.total() for own in counts])
    scores = np.zeros(len(sources))
    for word in re.findall(r"\w+", query.lower()):
        found = np.array([own[word] for own in counts])
        rarity = math.log(1 + (len(sources) - np.count_nonzero(found) + 0.5) / (np.count_nonzero(found) + 0.5))
        scores += rarity * found * (k + 1) / (found + k * (1 - b + b * lengths / lengths.mean()))
    return scores
