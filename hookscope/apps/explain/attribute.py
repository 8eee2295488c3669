"""`attribute`: which parts of a prompt each sentence of a reply rests on, and in which blocks they are read."""

from collections.abc import Sequence
from typing import Any

from hookscope.api.opened import OpenModel
from hookscope.apps.explain.explainer import Explainer
from hookscope.apps.explain.result import Attribution
from hookscope.apps.explain.sources import SENTENCES, Context
from hookscope.core.errors import HookscopeError
from hookscope.core.keywords import public
from hookscope.core.options import MAX_NEW_TOKENS, Attributing, Options
from hookscope.model.loading import Model


@public
def attribute(
    model: Model,
    question: Any,
    context: str | Sequence[str] | None = None,
    answer: Any = None,
    method: str = "auto",
    by_layer: bool = False,
    *,
    sources: str | Sequence[str] = SENTENCES,
    language: str | None = None,
    tools: Sequence[Any] | None = None,
    tokenizer: Any = None,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    **options: Attributing,
) -> Attribution:
    """Say which parts of a prompt each sentence of a reply rests on.

        found = hookscope.attribute(model, messages)  # explains the last message, if it is the assistant's
        found = hookscope.attribute(model, my_own_prompt, answer=reply, sources=[document_1, document_2])
        found = hookscope.attribute(model, "When does the ferry leave?", context, by_layer=True)
        print(found)

    Without `context`, `question` is the whole prompt: a text or a conversation, with its `tools`. `sources` are its
    "sentences" (in `language`), its "messages", or a list of its pieces. With `context`, a text or a list of texts,
    the prompt is the context, a blank line and the question, and only the context has sources. A text becomes a
    user's message where the model has a chat template, unless `chat` is False.

    With no `answer` and no last message by the assistant, the model's own greedy reply is explained.

    `method` is "delete" (each source in turn, exact), "estimate" (all at once, from a gradient), "knock-out", or
    "auto", which estimates and then deletes each sentence's best. `by_layer` also finds the blocks in which the best
    sources are read. `options` are those of `extract` for loading, and template_args, max_length and truncate.
    """
    if context is not None and not (isinstance(sources, str) and sources == SENTENCES):
        raise HookscopeError("sources= cuts a whole prompt. Leave out the context, or give the context as a list.")
    for number, text in enumerate(context if isinstance(context, list | tuple) else ()):
        if isinstance(text, str) and not text.strip():
            raise HookscopeError(f"Source {number} of the context is empty. Fill it in, or remove it.")
    place = "The prompt" if context is None else "The question"
    given = None if context is None else Context.before(question, context, place, system, language, tools)
    opened = OpenModel(model, tokenizer, Options(**options), needs_head=True)
    explainer = Explainer(opened, method, by_layer, max_new_tokens, chat, language)
    if given is None:
        asked = explainer.whole(question, answer, place, sources, system, tools)
    else:
        asked = explainer.with_context(given, answer, place)

    def explain() -> Attribution:
        explainer.check_model()
        answered = explainer.with_reply(asked, explainer.reply(asked)) if asked.answer is None else asked
        return explainer.explain(answered)

    return opened.attempt(explain, frugal=False)
