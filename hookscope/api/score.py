"""`score`: how likely a model finds given answers."""

from collections.abc import Iterable
from typing import Any

from hookscope.api.opened import OpenModel
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import Options, Scoring
from hookscope.core.progress import bar
from hookscope.data.reading import read_prompts
from hookscope.engine.logprobs import Scores
from hookscope.model.loading import Model


@public
def score(
    model: Model,
    prompts: Any,
    answers: Iterable[Any] | None = None,
    *,
    against: Iterable[Any] | None = None,
    tokenizer: Any = None,
    chat: bool = False,
    **options: Scoring,
) -> Scores:
    """The log-probability of each answer after its prompt, in total and by token.

        scores = hookscope.score(model, ["The capital of France is"] * 2, [" Paris", " Lyon"])
        scores.logprob, scores.per_token, scores.greedy

    An answer is text or a list of token ids, and there is one for each prompt, or one text for all. Text that rows have
    in common is computed once. A text answer is tokenised as it would be at the end of its prompt, and white space at
    the join belongs to it. `model`, `prompts` and the `options` that apply are as for `extract`.

    `against` has a rival for each answer, and gives `scores.difference`: for single tokens, the logit difference.
    """
    settings = Options(chat=chat, **options)
    if answers is None and settings.answer_column is None:
        raise HookscopeError("Row 0: there is no answer to score. Give one for each prompt, or answer_column=.")
    opened = OpenModel(model, tokenizer, settings, needs_head=True)
    rows = opened.rows(read_prompts(prompts, settings, answers=answers, against=against), takes_images=True)

    def score_all() -> Scores:
        opened.load()
        with bar(settings.progress, "Scoring", sum(len(row.ids) for row in rows), "tokens") as advance:
            return opened.score(rows, advance=advance)

    return opened.attempt(score_all)
