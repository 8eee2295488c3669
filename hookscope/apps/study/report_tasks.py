"""A study's tasks as its pages describe and list them."""

from collections import Counter
from dataclasses import dataclass

from hookscope.apps.study.design import context_in
from hookscope.apps.study.result import Result


@dataclass
class KindOfTask:
    name: str
    tasks: int
    example: str  # its first prompt


def kinds_of(result: Result) -> list[KindOfTask]:
    """The commonest first. Tasks without kinds are all of one."""
    prompts = [row["prompt"] for row in result.rows["bare"]]
    counts = Counter(result.kind_names).most_common()
    return [KindOfTask(name, count, prompts[result.kind_names.index(name)]) for name, count in counts]


def marked_prompt(result: Result, condition: str, n: int) -> tuple[str, str, str]:
    """Task n's prompt as the model saw it, in three parts. The middle one is the context, or the control's text."""
    row = result.rows[condition][n]
    seen = row.get("seen") or row["text"]
    given = context_in(result.rows["control" if condition == "control" else "context"][n], result.setup.system).strip()
    if condition == "bare" or not given:
        return seen, "", ""
    # A short context may also occur in the template or in the question, so its place before a blank line comes first.
    start = seen.find(f"{given}\n\n") if f"{given}\n\n" in seen else seen.find(given)
    return (seen, "", "") if start < 0 else (seen[:start], given, seen[start + len(given) :])
