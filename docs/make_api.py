"""Make the API reference from the docstrings: python docs/make_api.py > docs/api.md"""

import dataclasses
import inspect
import re
import sys
from functools import cached_property
from typing import Any

import hookscope


def signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def prose(thing: Any) -> str:
    """Paragraphs that are indented, or that start with an attribute of some result, are code."""
    paragraphs = []
    for paragraph in (inspect.getdoc(thing) or "").split("\n\n"):
        is_code = re.match(r" {4}|\w+\.\w+[, (]|\w+ = ", paragraph)
        paragraphs.append(f"```text\n{inspect.cleandoc(chr(10) + paragraph)}\n```" if is_code else paragraph)
    return "\n\n".join(paragraphs)


def members(kind: type) -> list[str]:
    lines, own = [], [one for one in reversed(kind.__mro__) if one.__module__.startswith("hookscope")]
    if dataclasses.is_dataclass(kind):
        comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", "".join(map(inspect.getsource, own)), re.MULTILINE))
        for field in (field for field in dataclasses.fields(kind) if not field.name.startswith("_")):
            lines.append(f"- `{field.name}`: {comments[field.name]}" if field.name in comments else f"- `{field.name}`")
    for name, member in {name: member for one in own for name, member in vars(one).items()}.items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property | cached_property)):
            title = signature(name, member) if inspect.isfunction(member) else name
            summary = " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())
            lines.append(f"- `{title}`: {summary}" if summary else f"- `{title}`")
    return lines


def page() -> str:
    parts = ["# API reference", "Made from the docstrings by `python docs/make_api.py > docs/api.md`."]
    for name in sorted(hookscope.__all__, key=lambda name: (name[0].isupper(), name)):
        thing = getattr(hookscope, name)
        if inspect.isclass(thing):
            parts += [f"## {name}", prose(thing), "\n".join(members(thing))]
        else:
            parts += [f"## {name}", f"`{signature(f'hookscope.{name}', thing)}`", prose(thing)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
