"""What hookscope asks of any kind of tokenizer."""

import copy
from typing import Any

from transformers import PreTrainedTokenizerBase


def encodes_chats_itself(tokenizer: Any) -> bool:
    """Mistral's tokenizers have code in place of a template, and their special tokens cannot be written as text."""
    usual = PreTrainedTokenizerBase.apply_chat_template
    has_own_code = getattr(type(tokenizer), "apply_chat_template", usual) is not usual
    return has_own_code and not getattr(tokenizer, "chat_template", None)


def special_ids(tokenizer: Any) -> set[int]:
    """`all_special_ids` has only those with a name, such as `eos_token`."""
    added = {} if encodes_chats_itself(tokenizer) else getattr(tokenizer, "added_tokens_decoder", {})
    return {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}


def tokenizer_of(processor: Any) -> Any:
    """With the processor's chat template, which knows images."""
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    return tokenizer
