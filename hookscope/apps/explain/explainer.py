"""One model at work on attributions: it checks a prompt, replies, and chooses the search that the model allows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hookscope.api.opened import OpenModel
from hookscope.api.replies import Reply
from hookscope.apps.explain import citations, search
from hookscope.apps.explain.deletions import Deletions, SourceDeletion, deleting
from hookscope.apps.explain.question import AS_WRITTEN, CHAT, JOINED, Question
from hookscope.apps.explain.result import Attribution
from hookscope.apps.explain.screen import Screen
from hookscope.apps.explain.sentences import checked_language
from hookscope.apps.explain.source_scores import sentence_ranges, tokens_within
from hookscope.apps.explain.sources import Context, Sources, with_system
from hookscope.chats.conversations import Conversation, is_conversation
from hookscope.core.errors import DeviceFull, HookscopeError, OutOfStep, listing
from hookscope.core.options import METHODS, check_count
from hookscope.data.prompts import Prompt
from hookscope.engine.gradient_estimate import estimate
from hookscope.engine.gradient_estimate import obstacle as against_gradients
from hookscope.engine.proof import BLOCK_WISE
from hookscope.hooks.attention_edits import KnockOut
from hookscope.text.chat_templates import has_template
from hookscope.text.decoding import decoded, token_pieces, token_ranges
from hookscope.text.encoding import Encoder

_SHORTEN = (
    "Shorten the context, or use a model that takes more. With --truncate left (truncate='left'), a conversation loses "
    "its oldest turns, down to the last."
)


class NothingToExplain(HookscopeError):
    """The reply has no answer."""


class Explainer:
    """`with_context` and `whole` check the input without the weights; the rest needs the model's engine."""

    def __init__(
        self,
        opened: OpenModel,
        method: str,
        by_layer: bool,
        max_new_tokens: int,
        chat: bool | None = None,
        language: str | None = None,
    ) -> None:
        if method not in METHODS:
            raise HookscopeError(f"method is one of {listing(METHODS)}, not {method!r}.")
        options = opened.options
        if options.truncate == "right":
            raise HookscopeError("attribute needs the prompt's end. Use --truncate left (truncate='left').")
        check_count("max_new_tokens", max_new_tokens)
        self._opened, self._options, self._method, self._by_layer = opened, options, method, by_layer
        self._new_tokens, self._language, self._chat = max_new_tokens, checked_language(language), chat
        if not all(one.serves_any_prompt for one in self._opened.edits):
            raise HookscopeError(
                "attribute runs many prompts of its own, which an edit with spans, roles or a vector for each row "
                "cannot follow. Call it outside that block."
            )
        # Turns are dropped once, and not for each deletion, so that all rows have the same.
        self.encoder = Encoder(opened, replace(options, truncate=None), date=opened.date, remedy_for_length=_SHORTEN)

    def with_context(self, context: Context, answer: Any, place: str) -> Question:
        shown = list(range(len(context.conversation.messages)))
        return self._checked(Question(self.encoder, CHAT if self._chats else JOINED, context, shown, answer, place))

    def whole(
        self, prompt: Any, answer: Any, place: str, kind: str | Sequence[str], system: str | None, tools: Any = None
    ) -> Question:
        """An `answer` takes the place of a last message by the assistant."""
        prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if isinstance(prompt, str) and prompt.strip():
            conversation = Conversation([{"role": "user", "content": prompt}])
            form = CHAT if self._chats else AS_WRITTEN if system is None else JOINED
        elif isinstance(prompt, Conversation) or is_conversation(prompt):
            conversation = prompt if isinstance(prompt, Conversation) else Conversation.of(prompt, place)
            form = JOINED if self._chat is False else CHAT
            conversation, logged = self.before_reply(conversation, place)
            if answer is None and logged is not None and not (answer := logged).strip():
                raise NothingToExplain("The last message has no text to explain, only a tool call or a thought.")
        else:
            raise HookscopeError(f"{place} is {prompt!r:.60}. Give a text that is not empty, or a list of messages.")
        conversation = with_system(conversation, system, place).with_tools(tools, place)
        shown = list(range(len(conversation.messages)))
        if self._options.truncate and form == CHAT:
            spare = min(self._new_tokens, (self.encoder.limit or 0) // 2) if answer is None else 0
            shown = self.encoder.fitting(conversation, Prompt(None, place, answer=answer), spare)
        sources = Sources.of(conversation, kind, self._language, shown, place)
        return self._checked(Question(self.encoder, form, sources, shown, answer, place))

    def before_reply(self, conversation: Conversation, place: str) -> tuple[Conversation, str | None]:
        return conversation.before_reply(place, self.encoder.template.opening)

    def check_model(self) -> None:
        """Refuse `by_layer` where the model does not allow it. Only then are the weights loaded for this."""
        if self._by_layer:
            self._require_by_layer(self._against_knock_out())

    def reply(self, question: Question) -> Reply:
        asked = question.answered(None)
        new_tokens = max(1, self._room(asked))
        return self._opened.generate([asked.row()], new_tokens)[0]

    def why_cut_off(self, reply: Reply) -> str | None:
        return None if not reply.cut_off else "limit" if len(reply.ids) >= self._new_tokens else "window"

    def with_reply(self, question: Question, reply: Reply) -> Question:
        """A thought may repeat the context and so hide it. What follows one is scored as if it had been empty."""
        cut_off = self.why_cut_off(reply)
        if reply.still_thinking:
            more = "Shorten the prompt" if cut_off == "window" else "Raise --max-new-tokens (max_new_tokens=)"
            raise NothingToExplain(
                f"The reply ended inside its thought, so it has no answer. {more}, or turn thinking off with "
                "--template-arg enable_thinking=false (template_args=)."
            )
        if not reply.text.strip():
            raise NothingToExplain("The model's reply is empty, so there is nothing to explain. Give an answer.")
        is_whole_reply = decoded(self._opened.tokenizer, reply.ids).strip() == reply.text.strip()
        return question.answered(reply.ids if is_whole_reply else reply.text, cut_off)

    def explain(self, question: Question) -> Attribution:
        sources, conversation = question.sources, question.sources.conversation
        text, tokens = token_ranges(self._opened.tokenizer, question.row().answer.tolist())
        sentences = sentence_ranges(text, tokens, self._language)
        sentence_tokens, notes = tokens_within(sentences, tokens), list[str]()
        if dropped := len(conversation.messages) - len(question.shown):
            notes.append(f"To fit the window, the oldest messages were left out ({dropped}). They have no sources.")
        if as_text := question.row().as_text:
            notes.append(f"The model got as plain text what its chat template has no place for: {', '.join(as_text)}.")

        with ExitStack() as kept:
            deletions = Deletions(self._opened, question)
            obstacle = self._against_knock_out() or _against_hiding(question)
            chosen = self._search(question, deletions, sentence_tokens, obstacle, kept, notes)
            found = chosen.run()
            cited = {source for own in sentence_tokens for source in _cited(found, own)}
            by_layer, control = np.full((len(sources), self._opened.engine.model.stack.depth), np.nan), None
            if self._by_layer:
                control = _fill_by_layer(by_layer, deletions, found, cited, sources.texts)
        has_system = isinstance(sources, Context) and len(conversation.messages) > 1
        return Attribution(
            question=question.text,
            answer=question.answer if isinstance(question.answer, str) else text,
            sources=sources.texts,
            gaps=sources.gaps,
            tokens=token_pieces(text, tokens),
            logprob=deletions.logprob,
            per_token=found.per_token,
            measured=found.measured,
            ranking=np.array(found.ranking),
            used=bool(cited),
            together=found.together,
            together_score=found.together_score,
            by_layer=by_layer,
            control=control,
            method=chosen.method,
            notes=notes,
            plan=self._opened.engine.plan,
            messages=conversation.messages,
            places=sources.places,
            token_ranges=tokens,
            sentence_ranges=sentences,
            groups=found.groups,
            without_system=deletions.losses_in(conversation.with_texts({0: ""})) if has_system else None,
            cut_off=question.cut_off,
        )

    def _search(
        self,
        question: Question,
        deletions: Deletions,
        sentences: list[np.ndarray],
        obstacle: str | None,
        kept: ExitStack,
        notes: list[str],
    ) -> search.Search:
        """The method that was asked for, or the nearest that the model allows. `obstacle` is against knock-out."""
        method, count = self._method, len(question.sources)
        if obstacle and method == search.KNOCK_OUT:
            raise HookscopeError(f"{obstacle}. Use the method 'auto' or 'delete'.")
        slowness = obstacle or self._against_sharing(question)
        if method in (search.AUTO, search.ESTIMATE) and slowness:
            method = search.COARSE_TO_FINE
            notes.append(f"{slowness}. So sources were deleted, first in groups and then singly, without knock-out.")
        elif method in (search.AUTO, search.ESTIMATE):
            if not (reason := against_gradients(self._opened.engine, self._opened.edits)):
                past = kept.enter_context(self._opened.engine.keeping(question.row()))
                spans = np.array(list(question.layout().spans.values()))
                run = partial(estimate, self._opened.engine, past, spans, interventions=self._opened.edits)
                screen = Screen(run, sum(map(len, sentences)), count)
                return search.Search(deletions, count, sentences, method, screen=screen)
            method = search.KNOCK_OUT if method == search.ESTIMATE else method
            notes.append(f"The model gives no gradient, since {reason}. So each source was estimated by knock-out.")
        return search.Search(deletions, count, sentences, method, can_hide=not slowness)

    @property
    def _chats(self) -> bool:
        return has_template(self._opened.tokenizer) if self._chat is None else self._chat

    def _checked(self, question: Question) -> Question:
        question.row()
        if self._by_layer:
            self._require_by_layer(_against_hiding(question))
        if question.answer is None and not self._room(question):
            raise HookscopeError(
                f"{question.place}: the prompt fills all {self.encoder.limit:,} tokens, and leaves no room to reply. "
                f"{_SHORTEN}"
            )
        return question

    def _room(self, question: Question) -> int:
        """For the reply to a question without an answer."""
        length = len(question.row().ids)
        return min(self._new_tokens, (self.encoder.limit or length + self._new_tokens) - length)

    def _require_by_layer(self, obstacle: str | None) -> None:
        if obstacle:
            raise HookscopeError(f"by_layer (--by-layer) needs knock-out. {obstacle}. Leave it out.")

    def _against_knock_out(self) -> str | None:
        try:
            self._opened.engine.prepare([KnockOut(spans=(0, 1), heads={1: None})])
        except (DeviceFull, OutOfStep):
            raise
        except HookscopeError as refusal:
            return str(refusal).removesuffix(".")
        return None

    def _against_sharing(self, question: Question) -> str | None:
        """Where rows share no work, a knock-out costs as much as the deletion that it estimates."""
        proof = self._opened.engine.proof(self._opened.engine.last_layer)
        if proof.plan != BLOCK_WISE:
            return f"The model takes the padded plan, because {proof.reason}"
        if self._opened.engine.model.spec.past_rope_threshold(len(question.row().ids)):
            return "The prompt passes the length at which the model's rotary tables change"
        return None


def _against_hiding(question: Question) -> str | None:
    found = any(start < stop for start, stop in question.layout().spans.values())
    return None if found else "The chat template does not keep the messages as text"


def _cited(found: search.Found, tokens: np.ndarray) -> list[int]:
    group = citations.jointly(found.per_token, tokens, found.groups)
    return group.sources if group else citations.singly(found.per_token, tokens)


def _fill_by_layer(
    by_layer: np.ndarray, deletions: Deletions, found: search.Found, cited: set[int], texts: list[str]
) -> int | None:
    """Fill the rows of the best few sources, the cited first, and of a control, which is returned.

    A control has no effect, whether it is deleted or hidden from any block on. The few sources with the faintest
    scores are tried, the nearest in length to the best source first, and none may pass.
    """

    def hidden(sources: list[int]) -> np.ndarray:
        blocks = range(by_layer.shape[1])
        each = [SourceDeletion(hidden=frozenset([source]), block=block) for source in sources for block in blocks]
        return deletions.by_token(each).sum(1).reshape(len(sources), len(blocks))

    ranking = sorted(found.ranking, key=lambda source: source not in cited)
    best = ranking[: max(1, min(citations.FEW, len(texts) - 1))]
    by_layer[best] = hidden(best)
    effects = np.abs(found.per_token.sum(1))
    rest = [n for n in ranking[len(best) :] if texts[n] and n not in cited and citations.has_no_effect(effects[n])]
    faintest = sorted(rest, key=effects.__getitem__)[: citations.FEW]
    for source in sorted(faintest, key=lambda n: abs(len(texts[n]) - len(texts[best[0]]))):
        deleted = deletions.loss(deleting(source))
        if citations.has_no_effect(deleted) and citations.has_no_effect(losses := hidden([source])[0]):
            by_layer[source] = losses
            return source
    return None
