"""A conversation in the shape that chat templates take, from a list of messages or from a logged request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from hookscope.chats import thoughts
from hookscope.chats.chat_apis import KNOWN_FIELDS
from hookscope.chats.content_parts import text_of_parts
from hookscope.chats.message_formats import add_message, log_format
from hookscope.chats.messages import Malformed, Messages
from hookscope.chats.tools import tools_of
from hookscope.core.errors import HookscopeError
from hookscope.core.values import as_list, parsed, plain

# The columns in which a row has its conversation, its system message and its tools.
COLUMNS = ("messages", "conversations", "conversation", "gen_ai.input.messages")
REQUEST_COLUMN = "input"  # in a request to OpenAI's Responses API
_SYSTEM = ("system", "gen_ai.system_instructions", "system_instructions")
_TOOLS = ("tools", "functions", "gen_ai.tool.definitions")
_REPLIES = ("output", "gen_ai.output.messages", "output_messages")
_POINTERS = ("previous_response_id", "conversation", "prompt")  # to what a server holds
BESIDE = (*_SYSTEM, *_TOOLS, *_REPLIES, "input", "instructions", "contents", "steps")  # these may hold a part of it


class Said(NamedTuple):
    """One text of a message: its content, its separate thought, or an argument of one of its tool calls."""

    message: int
    role: str  # the message's, "thought" or "call"
    text: str
    part: str | int = "content"  # of the message: that, "reasoning_content", or the number of a call
    is_name: bool = False  # of an argument, as against its value


@dataclass
class Conversation:
    messages: Messages
    tools: list[Any] | None = None
    # For each message and part, its number in the list that it was read from. A system message from a column has none.
    origins: dict[tuple[int, str | int], int] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, value: Any, place: str, row: Mapping[str, Any] | None = None) -> Self:
        """From a list of messages, or an object that has one. The object, or else `row`, may add system and tools."""
        if isinstance(value, Mapping) and (format := _whole_log(value)):
            try:
                value = format.as_chat(value)
            except Malformed as fault:
                raise HookscopeError(f"{place}: the request {fault}") from None
        requested = isinstance(value, Mapping) and _column_in(value) == REQUEST_COLUMN
        if isinstance(value, Mapping):
            row, value = value, _messages_in(value)
        row, value, messages = row or {}, plain(value), Messages()
        if not isinstance(value, list | tuple) or not value:
            raise HookscopeError(f"{place}: the conversation is {value!r:.60}. Give a list of messages.")
        for name in _POINTERS if requested else _POINTERS[:1]:
            if plain(row.get(name)) and (name != "prompt" or isinstance(row[name], Mapping)):
                raise HookscopeError(
                    f"{place}: {name!r} stands for earlier messages that are not in this row. Put them before its "
                    "input, and remove that field."
                )
        # Beside `messages`, a column `output` or `instructions` is the data set's own, and may hold the label.
        names = _REPLIES if requested else _REPLIES[1:] if COLUMNS[-1] in row else ()
        replies = [one for name in names if _are_logged(own := parsed(row.get(name))) for one in as_list(own)]
        where, tools, system, origins = "", list[Any](), Messages(), dict[Any, int]()
        try:
            for number, given in enumerate([*value, *replies]):
                where = f"message {number}"
                first = max(len(messages) - 1, 0)  # an item may join the message before it
                add_message(messages, given)
                for n, message in enumerate(messages[first:], first):
                    texts = (name for name in ("content", "reasoning_content") if message.get(name))
                    for part in (*texts, *range(len(message.get("tool_calls", ())))):
                        origins.setdefault((n, part), number)
            for name in (*_SYSTEM, "instructions") if requested else _SYSTEM:
                where, given = repr(name), row.get(name)
                text = text_of_parts(parsed(given) if _are_logged(parsed(given)) else given)
                if text.strip() and (messages[0]["role"], messages[0]["content"]) != ("system", text):
                    system.append({"role": "system", "content": text})
            for name in _TOOLS:
                where = repr(name)
                if name != "functions" or any(isinstance(one, Mapping) for one in as_list(parsed(row.get(name)))):
                    tools += tools_of(row.get(name))
        except Malformed as fault:
            raise HookscopeError(f"{place}: {where} {fault}") from None
        return cls(system + messages, tools or None, {(n + len(system), part): at for (n, part), at in origins.items()})

    @property
    def texts(self) -> list[Said]:
        """All of them, in the order in which templates write them."""
        found: list[Said] = []

        def note(said: Said) -> str:
            found.append(said)
            return said.text

        self.mapped(note)
        return found

    @property
    def unknown_fields(self) -> list[str]:
        """The messages' fields that hookscope does not read. The chat template still gets them."""
        return sorted({str(name) for message in self.messages for name in message.keys() - KNOWN_FIELDS})

    def mapped(self, change: Callable[[Said], str]) -> Self:
        """With what `change` makes of each of `texts`."""

        def arguments(number: int, call: int, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {
                    change(Said(number, "call", name, call, True)) if isinstance(name, str) else name: arguments(
                        number, call, inner
                    )
                    for name, inner in value.items()
                }
            if isinstance(value, list | tuple):
                return [arguments(number, call, inner) for inner in value]
            return change(Said(number, "call", value, call)) if isinstance(value, str) else value

        messages = list(map(dict, self.messages))
        for n, message in enumerate(messages):
            if isinstance(thought := message.get("reasoning_content"), str):
                message["reasoning_content"] = change(Said(n, "thought", thought, "reasoning_content"))
            message["content"] = change(Said(n, message["role"], message["content"]))
            if "tool_calls" in message:
                message["tool_calls"] = [
                    call
                    | {"function": call["function"] | {"arguments": arguments(n, m, call["function"]["arguments"])}}
                    for m, call in enumerate(message["tool_calls"])
                ]
        return replace(self, messages=messages)

    def with_texts(self, texts: Mapping[int, str]) -> Self:
        """With other texts in some messages, which are given by their numbers."""
        return replace(
            self, messages=[m | {"content": texts.get(n, m["content"])} for n, m in enumerate(self.messages)]
        )

    def with_tools(self, tools: Any, place: str) -> Self:
        return (
            self if tools is None else replace(self, tools=self.of(self.messages[-1:], place, {"tools": tools}).tools)
        )

    def before_reply(self, place: str, opening: str = "") -> tuple[Self, str | None]:
        """Without a last message by the assistant; and that message's text without its thought, if there is one.

        `opening` is the end of a prompt in a template that opens the thought itself.
        """
        *earlier, last = self.messages
        if last["role"] != "assistant":
            return self, None
        if not earlier:
            raise HookscopeError(f"{place}: the assistant's message is the only one. Give the messages before it too.")
        split = thoughts.split_thought(last["content"], opening if thoughts.CLOSING.search(last["content"]) else "")
        return replace(self, messages=earlier), split.answer if split else last["content"]

    @property
    def last_question(self) -> str:
        """The last text by a user, or else by anyone."""
        said = [message for message in self.messages if message["content"].strip()]
        return ([message for message in said if message["role"] == "user"] or said or self.messages)[-1]["content"]

    def only(self, numbers: list[int]) -> Self:
        return replace(self, messages=[self.messages[n] for n in numbers])

    def shortenings(self) -> list[list[int]]:
        """The messages that stay as ever more of the oldest go, starting with all of them.

        Whole turns go first, each from a user's message up to the next. Then the last turn loses its oldest steps, each
        an assistant's message with its tools' results. System messages, the last question and the last step stay.
        """
        roles = [message["role"] for message in self.messages]
        turns = [n for n, role in enumerate(roles) if role == "user"] or [0]
        steps = [n for n, role in enumerate(roles) if role == "assistant" and n > turns[-1]]
        return [
            [n for n, role in enumerate(roles) if n >= start or n == turns[-1] or role == "system"]
            for start in sorted({0, *turns, *steps[1:]})
        ]


def is_conversation(value: Any) -> bool:
    """Whether it is meant as one. It may yet be malformed."""
    if isinstance(value, Mapping):
        return (
            any(column in value for column in COLUMNS) or column_of_log(value) is not None or value.keys() == {"input"}
        )
    return isinstance(value, list | tuple) and any(isinstance(plain(one), Mapping) for one in value)


def column_of_log(row: Mapping[str, Any]) -> str | None:
    """Name the column of messages in a row that is to be read as a whole, such as a request. Else give None."""
    reader = _whole_log(row)
    return reader.COLUMN if reader else REQUEST_COLUMN if _is_request(row) else None


def _whole_log(row: Mapping[str, Any]) -> Any:
    return None if any(row.get(column) is not None for column in COLUMNS[:2]) else log_format(row)


def with_surroundings(messages: Any, *holders: Mapping[str, Any]) -> dict[str, Any]:
    """Join messages with the system message and tools that stand beside them. The last holder that has one counts."""
    beside = {name: holder[name] for holder in holders for name in (*_SYSTEM, *_TOOLS) if name in holder}
    return beside | {"messages": messages}


def _is_request(row: Mapping[str, Any]) -> bool:
    """Whether a row is a request to OpenAI's Responses API. Many data sets have a column `input` too."""
    if any(isinstance(row.get(name), str | list) for name in ("prompt", "text", "messages", "instruction")):
        return False
    asks = isinstance(row.get("input"), str) and not row.keys().isdisjoint({"instructions", "tools", "model"})
    return asks or _are_logged(parsed(row.get("input")))


def _column_in(row: Mapping[str, Any]) -> str:
    """In a request, `conversation` is an id."""
    held = (name for name in COLUMNS if name in row)
    return next(
        (name for name in held if name != "conversation" or "input" not in row or isinstance(plain(row[name]), list)),
        "input",
    )


def _messages_in(row: Mapping[str, Any]) -> Any:
    column = _column_in(row)
    if column == "input" and isinstance(row[column], str) and not _are_logged(parsed(row[column])):
        return [{"role": "user", "content": row[column]}]
    return parsed(row[column])


def _are_logged(value: Any) -> bool:
    """Whether it is a list of messages, of their parts, or of the Responses API's items."""
    items = as_list(value) if isinstance(plain(value), list | tuple) else []
    return bool(items) and all(isinstance(one, Mapping) and ("role" in one or "type" in one) for one in items)
