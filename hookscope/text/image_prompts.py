"""Render a prompt that has images, with the tokens that the model's processor puts in their places."""

import os
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.chats.conversations import Conversation
from hookscope.chats.messages import IMAGE_MARK
from hookscope.core.errors import HookscopeError
from hookscope.core.options import Options
from hookscope.data.images import read_images
from hookscope.data.prompts import Prompt
from hookscope.model.tokenizers import tokenizer_of
from hookscope.text.chat_templates import ChatTemplate
from hookscope.text.texts import Ids, Text
from hookscope.text.tokenizing import TextTokenizer, checked_text

_HIDDEN = "\ue000"  # private use: what the processor gets for the start of a control token that is to stay text


class ImagePrompts:
    def __init__(self, processor: Any, options: Options, date: datetime) -> None:
        self._processor = processor
        self._tokenizer = TextTokenizer(tokenizer_of(processor), options.control_tokens)
        self._template = ChatTemplate(self._tokenizer, options, date)

    def chat(self, conversation: Conversation, inline: list[Any], beside: list[Any], prompt: Prompt) -> Text | Ids:
        """The images `beside` the messages fill their empty image parts, or else go before the first user's text."""
        if beside and not inline:
            first = next((n for n, message in enumerate(conversation.messages) if message["role"] == "user"), 0)
            content = IMAGE_MARK * len(beside) + conversation.messages[first]["content"]
            conversation, inline = conversation.with_texts({first: content}), [None] * len(beside)
        if (places := sum(one is None for one in inline)) != len(beside):
            raise HookscopeError(
                f"{prompt.place}: the messages leave room for {places} images, and the row's column has {len(beside)}. "
                "Give each image once."
            )
        rest = iter(beside)
        given = [next(rest) if one is None else one for one in inline]
        escaped = Conversation(*self._tokenizer.escaped([conversation.messages, conversation.tools], prompt.place))
        rendered, as_text = self._template.render(escaped, prompt.place)
        if not isinstance(rendered, str) or IMAGE_MARK in rendered:
            raise HookscopeError(f"{prompt.place}: this model's chat template has no place for these images.")
        chat = self._template, escaped
        return self._laid_out(Text(rendered, prompt.place, self._tokenizer, chat, True, as_text), given, prompt)

    def plain(self, text: str, given: list[Any], prompt: Prompt) -> Text | Ids:
        """The images go before the text, unless it has their placeholders."""
        text = checked_text(text, prompt.place)
        text = text if self._placeholder.strip() in text else self._placeholder * len(given) + text
        return self._laid_out(Text(text, prompt.place, self._tokenizer), given, prompt)

    @cached_property
    def _placeholder(self) -> str:
        """What the template writes for an image."""
        inner, text = self._tokenizer.inner, {"type": "text", "text": "a"}
        if not inner.chat_template:
            return str(self._processor.image_token)
        without, within = (
            inner.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
            for parts in ([text], [{"type": "image"}, text])
        )
        start = len(os.path.commonprefix([without, within]))
        end = len(os.path.commonprefix([without[start:][::-1], within[start:][::-1]]))
        return str(within[start : len(within) - end])

    def _laid_out(self, text: Text, given: list[Any], prompt: Prompt) -> Text | Ids:
        """As text where that gives the processor's ids again, since answers and spans are found in text."""
        plain = self._tokenizer.unescaped(text.text)
        hidden = [own for own, shown in zip(text.text, plain) if own != shown]
        shown = "".join(own if own == other else _HIDDEN for own, other in zip(text.text, plain))
        images, ids = read_images(given, shown, self._processor, prompt)
        whole = self._tokenizer.inner.decode(ids, clean_up_tokenization_spaces=False)
        same = self._tokenizer.encode([whole], False, False)[0].ids == ids
        if same and (not hidden or whole.count(_HIDDEN) == len(hidden)):
            for character in hidden:
                whole = whole.replace(_HIDDEN, character, 1)
            return replace(text, text=whole, images=images)
        if hidden:
            raise HookscopeError(
                f"{prompt.place}: beside an image, this tokenizer cannot keep a special token's name as text. Remove "
                "it, or pass --control-tokens (control_tokens=True)."
            )
        opening = [] if text.chat else self._tokenizer.opening
        return Ids(
            np.array(ids if ids[: len(opening)] == opening else opening + ids, np.int32),
            text.chat,
            text.as_text,
            images,
        )
