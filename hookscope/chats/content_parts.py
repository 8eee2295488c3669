"""Turn the parts of a message's content into text. What is no text, such as an image, is refused."""

from collections.abc import Mapping
from typing import Any

from hookscope.chats.messages import SERVER_FIELDS, Malformed, kind_of, refuse_unread_text
from hookscope.core.values import as_list, plain

_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text", "compaction")
_DOCUMENT_PARTS = ("document", "search_result")
_MEDIA = ("image", "audio", "video", "file", "document", "screenshot", "blob")
_PAYLOADS = ("source", "url", "uri", "data", "content", "image_url", "file_id", "file_data", "file_url")
_TEXT_NOTES = ("annotations", "citations", "logprobs", "meta", "_meta", "index", "extras")


def thought_of(part: Mapping[str, Any]) -> str:
    """Its own text, or else its summary. An encrypted one has neither."""
    names = ("summary",) if part.get("redacted") else ("thinking", "reasoning", "content", "text", "value", "summary")
    text = text_of_parts(next((part[name] for name in names if part.get(name)), None), "\n\n")
    if not text and not part.get("redacted"):
        refuse_unread_text(part, ["data"] if kind_of(part) in ("redacted_thinking", "reasoning.encrypted") else [])
    return text


def on_own_lines(content: Any) -> Any:
    """Put a line break between a message's texts, for a format whose own client joins them so."""
    if not isinstance(content, list | tuple):
        return content
    parts, after_text = list[Any](), False
    for part in as_list(content):
        is_text = isinstance(part, str) or kind_of(part) == "text"
        parts += ["\n", part] if is_text and after_text else [part]
        after_text |= is_text
    return parts


def is_part(value: Any) -> bool:
    kind = kind_of(value)
    if kind in _TEXT_PARTS:
        return isinstance(value.get("text"), str) and {name for name in value if value[name] is not None} <= {
            "type",
            "text",
            *SERVER_FIELDS,
            *_TEXT_NOTES,
        }
    is_media = not set(kind.split("_")).isdisjoint(_MEDIA) and not value.keys().isdisjoint((kind, *_PAYLOADS))
    return isinstance(value, str) or kind in _DOCUMENT_PARTS or is_media


def text_of_parts(content: Any, between: str = "") -> str:
    """A message's parts are joined with nothing between them, as templates do. A document is a paragraph."""
    text, after_document = "", False
    for part in as_list(content):
        is_document = kind_of(part) in _DOCUMENT_PARTS
        if own := _document(part) if is_document else _text(part):
            text += ("\n\n" if is_document or after_document else between) * bool(text) + own
            after_document = is_document
    return text


def _text(part: Any) -> str:
    if isinstance(part, Mapping):
        if part.get("type") not in _TEXT_PARTS:
            raise no_text(part)
        texts = [part[name] for name in ("text", "refusal", "content", "value") if plain(part.get(name)) is not None]
        texts = [text for text in texts if not isinstance(text, bool)]  # Inspect's `refusal` only says yes or no
        if not any(texts) and part.get("type"):
            refuse_unread_text(part)
            return ""
        part = next(filter(None, texts), next(iter(texts), part))
    if not isinstance(part, str):
        raise Malformed(f"has the content {part!r:.60}. Give text (in JSON, within quotes), or parts with 'text'.")
    return part


def _document(part: Mapping[str, Any]) -> str:
    """Its title, where it is from and its text, each on a line. A search result's source is an address."""
    source = plain(part.get("source"))
    if part["type"] == "search_result":
        origin, body = source, part.get("content")
    elif kind_of(source) in ("text", "content"):
        origin, body = part.get("context"), source.get("data", source.get("content"))
    else:
        raise no_text(part)
    return "\n".join(str(line) for line in (part.get("title"), origin, text_of_parts(body, "\n")) if line)


def no_text(part: Mapping[str, Any]) -> Malformed:
    return Malformed(
        f"has a part of the type {part['type']!r:.40}, and hookscope takes only text and tool calls. Remove the part, "
        "or put a description in its place."
    )
