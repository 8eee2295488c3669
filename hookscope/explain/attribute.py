"""`attribute`: which parts of a context an answer rests on, and in which blocks they are read."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Unpack

import numpy as np

from hookscope.api.generate import Reply, reply_to
from hookscope.core.errors import HookscopeError, HookscopeWarning, listing
from hookscope.core.keywords import public
from hookscope.core.options import MAX_NEW_TOKENS, METHODS, Attributing, Options, check_count
from hookscope.engine.engine import Engine
from hookscope.engine.proof import BLOCK_WISE
from hookscope.explain import search
from hookscope.explain.ablations import Ablation, Ablations
from hookscope.explain.question import Question
from hookscope.explain.result import Attribution
from hookscope.hooks.harness import active_interventions
from hookscope.hooks.knockouts import KnockOut
from hookscope.model.head import require_head
from hookscope.model.loading import Model, Source
from hookscope.text.chats import has_template
from hookscope.text.encoding import Encoder
from hookscope.text.sources import Sources


class NothingToExplain(HookscopeError):
    """The model's reply has no answer."""


@public
def attribute(
    model: Model,
    question: str,
    context: str | Sequence[str],
    answer: Any = None,
    method: str = "auto",
    by_layer: bool = False,
    *,
    tokenizer: Any = None,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    **options: Unpack[Attributing],
) -> Attribution:
    """Say which sources of a context the model's own greedy reply, or a given `answer`, rests on.

        found = hookscope.attribute(model, "When does the ferry leave?", context, by_layer=True)
        print(found)

    `context` is a text, whose sentences are the sources, or a list of texts. The prompt is the context, a blank line
    and the question: a user's message where the model has a chat template, unless `chat` says otherwise.

    `method` is "delete" (each source in turn, exact), "knock-out" (estimates only), or "auto", which screens by
    knock-out and deletes the best few. `by_layer` also finds the blocks in which the best sources are read.
    `options` are those of `extract` for loading, and template_args and max_length.
    """
    sources = Sources.of(context)
    source = Source(model, tokenizer, settings := Options(**options))
    explainer = Explainer(source, settings, method, by_layer, max_new_tokens, chat, system)
    asked = explainer.question(question, sources, answer, "The question")
    with explainer.running():
        return explainer.explain(asked if answer is not None else explainer.with_reply(asked, explainer.reply(asked)))


class Explainer:
    """One model with its settings. `question` checks the input without the weights; the rest needs `running`."""

    def __init__(
        self,
        source: Source,
        options: Options,
        method: str,
        by_layer: bool,
        max_new_tokens: int,
        chat: bool | None = None,
        system: str | None = None,
        date: datetime | None = None,
    ) -> None:
        if method not in METHODS:
            raise HookscopeError(f"method is one of {listing(METHODS)}, not {method!r}.")
        if system is not None and not isinstance(system, str):
            raise HookscopeError(f"system is the text of a system message, not {system!r:.60}.")
        check_count("max_new_tokens", max_new_tokens)
        require_head(source.outline)
        self._source, self._options, self._method, self._by_layer = source, options, method, by_layer
        self._new_tokens, self._system = max_new_tokens, system
        self._chat = has_template(source.tokenizer) if chat is None else chat
        self._interventions = active_interventions(source.outline)
        if not all(one.serves_any_prompt for one in self._interventions):
            raise HookscopeError(
                "attribute runs many prompts of its own, which an edit with spans or with a vector for each row "
                "cannot follow. Call it outside that block."
            )
        remedy = "Shorten the context, or use a model that takes more."
        self.encoder = Encoder(source, options, date=date, remedy_for_length=remedy)
        self._engine: Engine

    def question(self, text: str, sources: Sources, answer: Any, place: str) -> Question:
        question = Question(self.encoder, self._chat, self._system, text, sources, answer, place)
        if answer is None and not self._room(question):
            raise HookscopeError(
                f"{place}: the prompt fills all {self.encoder.limit:,} tokens, and leaves no room to reply. Shorten "
                "the context, or use a model that takes more."
            )
        question.row()
        return question

    @contextmanager
    def running(self) -> Iterator[None]:
        with Engine.on(self._source.stack, self._options.plan, self._options.chunk_tokens, frugal=False) as engine:
            self._engine = engine
            yield

    def reply(self, question: Question) -> Reply:
        asked = question.answered(None)
        new_tokens = max(1, self._room(asked))
        return reply_to(self._engine, self._source.tokenizer, [asked.row()], new_tokens, self._interventions)[0]

    def _room(self, question: Question) -> int:
        """For the reply to a question without an answer."""
        length = len(question.row().ids)
        return min(self._new_tokens, (self.encoder.limit or length + self._new_tokens) - length)

    def with_reply(self, question: Question, reply: Reply) -> Question:
        """A thought may repeat the context and so hide it. What follows one is scored as if it had been empty."""
        if reply.still_thinking:
            raise NothingToExplain(
                "The reply ended inside its thought, so it has no answer. Raise --max-new-tokens (max_new_tokens=), or "
                "turn thinking off with --template-arg enable_thinking=false (template_args=)."
            )
        if not reply.text.strip():
            raise NothingToExplain("The model's reply is empty, so there is nothing to explain. Give an answer.")
        is_whole_reply = self._source.tokenizer.decode(reply.ids, skip_special_tokens=True) == reply.text
        return question.answered(reply.ids if is_whole_reply else reply.text)

    def explain(self, question: Question) -> Attribution:
        obstacle, method, notes = self._against_knock_out(question), self._method, []
        if obstacle and method == search.KNOCK_OUT:
            raise HookscopeError(f"{obstacle}. Use the method 'auto' or 'delete'.")
        slowness = obstacle or self._against_sharing(question)
        if slowness and method == search.AUTO:
            method = search.COARSE_TO_FINE
            notes.append(f"{slowness}. So sources were deleted, first in groups and then singly, without knock-out.")
        ablations = Ablations(self._engine, question, self._interventions)
        found = search.Search(ablations, len(question.sources), method, can_hide=not slowness).run()

        by_layer, control = np.full((len(question.sources), self._engine.model.stack.depth), np.nan), None
        if self._by_layer and obstacle:
            notes.append(f"by_layer needs knock-out, and so is empty. {obstacle}.")
            warnings.warn(notes[-1], HookscopeWarning, stacklevel=3)
        elif self._by_layer:
            control = _fill_by_layer(by_layer, ablations, found, question.sources)
        tokens = _token_texts(self._source.tokenizer, question.row().answer.tolist())
        return Attribution(
            question=question.text,
            answer=question.answer if isinstance(question.answer, str) else "".join(tokens),
            sources=question.sources.texts,
            gaps=question.sources.gaps,
            tokens=tokens,
            logprob=ablations.logprob,
            per_token=found.per_token,
            measured=found.measured,
            ranking=np.array(found.ranking),
            used=found.used,
            together=found.together,
            together_score=found.together_score,
            by_layer=by_layer,
            control=control,
            method=method,
            notes=notes,
            plan=self._engine.plan,
        )

    def _against_knock_out(self, question: Question) -> str | None:
        try:
            self._engine.prepare([KnockOut(spans=(0, 1), layers=[1])])
            question.layout()
        except HookscopeError as refusal:
            return str(refusal).removesuffix(".")
        return None

    def _against_sharing(self, question: Question) -> str | None:
        """Where rows share no work, a knock-out costs as much as the deletion that it estimates."""
        proof = self._engine.proof(self._engine.last_layer)
        if proof.plan != BLOCK_WISE:
            return f"The model takes the padded plan, because {proof.reason}"
        if self._engine.model.spec.past_rope_threshold(len(question.row().ids)):
            return "The prompt passes the length at which the model's rotary tables change"
        return None


def _fill_by_layer(by_layer: np.ndarray, ablations: Ablations, found: search.Found, sources: Sources) -> int | None:
    """For the best few and a control, which is returned: of the half that matters least, the nearest in length."""
    best = found.ranking[: max(1, min(search.FEW, len(sources) - 1))]
    effects = np.abs(found.per_token.sum(1))
    rest = sorted(found.ranking[len(best) :], key=effects.__getitem__)
    length = len(sources.texts[best[0]])
    control = min(rest[: (len(rest) + 1) // 2], key=lambda n: abs(len(sources.texts[n]) - length), default=None)
    chosen, blocks = best if control is None else [*best, control], range(by_layer.shape[1])
    hidden = [Ablation(hidden=frozenset([source]), block=block) for source in chosen for block in blocks]
    by_layer[chosen] = ablations.by_token(hidden).sum(1).reshape(len(chosen), len(blocks))
    return control


def _token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """They join to the answer. A character of several tokens goes to the last of them."""
    *starts, whole = (tokenizer.decode(ids[:count], skip_special_tokens=True) for count in range(len(ids) + 1))
    ends = itertools.accumulate([*(len(os.path.commonprefix([start, whole])) for start in starts), len(whole)], max)
    return [whole[start:stop] for start, stop in itertools.pairwise(ends)]
