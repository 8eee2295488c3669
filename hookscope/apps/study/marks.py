"""Grade a study's stored replies, by our rules or by the user's function. No model is needed."""

import copy
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.apps.study import stored
from hookscope.apps.study.design import context_in, own_column
from hookscope.apps.study.grading.graders import Outcome, grade
from hookscope.apps.study.tasks.tasks import DEFAULT_CONTEXT
from hookscope.core.errors import HookscopeError, first_line
from hookscope.core.progress import bar
from hookscope.core.records import Record
from hookscope.store.files import read_json, reading
from hookscope.store.opening import load

RULES = "rules"
GraderSource = Callable[[dict[str, Any], str], bool | None] | str
_OUTCOMES: dict[bool | None, Outcome] = {True: "right", False: "wrong", None: "unclear"}


@dataclass(frozen=True)
class Grader:
    name: str | None = None  # both are None for the rules
    function: Callable[[dict[str, Any], str], Any] | None = None


def find_grader(given: GraderSource) -> Grader:
    """From a function, "module:function", "file.py:function" or "rules"."""
    if given == RULES:
        return Grader()
    function = _imported(given) if isinstance(given, str) else given
    if not callable(function):
        raise HookscopeError(f"A grader is a function of a task and a reply, and {given!r:.60} is none.")
    name = given if isinstance(given, str) else getattr(function, "__name__", type(function).__name__)
    return Grader(name, function)


def _imported(name: str) -> Any:
    place, _, function = name.rpartition(":")
    if not place or not function:
        raise HookscopeError(f"--grader takes MODULE:FUNCTION, FILE.py:FUNCTION or {RULES}, and not {name!r}.")
    file = Path(place).expanduser() if place.endswith(".py") else None
    sys.path.insert(0, folder := str(file.resolve().parent if file else Path.cwd()))
    try:
        return runpy.run_path(str(file))[function] if file else pkgutil.resolve_name(name)
    except Exception as error:
        raise HookscopeError(f"The grader {name!r} cannot be loaded ({_described(error)}).") from error
    finally:
        sys.path.remove(folder)


def own_grader_of(folder: Path) -> str | None:
    """The name of the user's function that marked the stored replies, if one did."""
    return next((row.graded_by for row in stored.read_answers(folder, mend=True).rows if row.graded_by), None)


def rules_can_mark(folder: Path) -> bool:
    """Whether this study's replies have the rules' marks, and it stored what the rules need to mark them again."""
    has_marks = any(row.outcome for row in stored.read_answers(folder).rows) and not own_grader_of(folder)
    return has_marks and read_json(folder / "study.json", stored.Setup).expected is not None


def refuse_other_marks(folder: Path) -> None:
    """For a call that adds replies and names no grader. A user's marks may have been costly, so they stay."""
    if name := own_grader_of(folder):
        raise HookscopeError(
            f"The replies in {folder} were graded by {name}. Give that grader again, or --grader {RULES} "
            f"(grader={RULES!r}) to replace its marks."
        )


def grade_replies(folder: Path, grader: Grader, progress: bool = False) -> None:
    """All marks are replaced, or none. The caller holds the folder's lock."""
    setup, answers = read_json(folder / "study.json", stored.Setup), stored.read_answers(folder)
    replies = [row for row in answers.rows if row.answer is not None]
    if not replies:
        raise HookscopeError(f"{folder} has no replies to grade. Run the study with --max-new-tokens above 0.")
    if grader.function is None and setup.expected is None:
        raise HookscopeError(
            f"{folder} did not store all that the rules need: its study.json lacks the field 'expected', with each "
            "task's answers and rivals. Give your own grader."
        )
    rows = {row["task"]: row for row in load(folder).rows if row["condition"] == "context"}
    with bar(progress and grader.function is not None, "Grading", len(replies), "replies") as advance:
        for reply in replies:
            with reading(folder / "study.json"):
                row = rows[reply.task]
                first = stored.Expected([] if row["expected"] is None else [row["expected"]], [])
                expected = setup.expected[reply.task] if setup.expected else first
            reply.outcome = _outcome(grader, reply, row, expected, setup)
            reply.correct, reply.graded_by = reply.outcome and reply.outcome == "right", grader.name
            advance(1)
    (folder / "probes.csv").unlink(missing_ok=True)  # the new marks may be too few for a probe
    stored.write_whole(folder, "answers", answers)


def _outcome(
    grader: Grader, reply: stored.Answer, row: Record, expected: stored.Expected, setup: stored.Setup
) -> Outcome | None:
    assert reply.answer is not None
    if grader.function is None:
        case = expected.answers, row["grader"], row["prompt"], expected.rivals, bool(reply.cut_off)
        return grade(reply.answer, *case) if expected.answers else None
    if reply.still_thinking:
        return "unclear"
    try:
        mark = grader.function(_as_given(row, expected, setup), reply.answer)
    except Exception as error:
        raise _failed(grader, reply, f"failed ({_described(error)})") from error
    if not isinstance(mark, bool | np.bool_ | None):
        raise _failed(grader, reply, f"returned {mark!r:.60}, and not True, False or None")
    return _OUTCOMES[mark]  # type: ignore[index]


def _as_given(row: Record, expected: stored.Expected, setup: stored.Setup) -> dict[str, Any]:
    """The task for the user's function. Under the file's own names, it has the file's own values."""
    context = context_in(row, setup.system)
    roles = {
        "prompt": row["prompt"],
        "context": None if context == DEFAULT_CONTEXT else context,
        "answer": row["expected"],
    }
    own = {name: row.get(name) for name in setup.columns}
    own |= {short: own.pop(name) for name in list(own) if own_column(short := name.removeprefix("task_")) == name}
    own |= {column: roles[role] for role, column in setup.found_in.items() if column}
    more = {"rivals": expected.rivals} if setup.expected else {}
    return copy.deepcopy(own | {name: row[name] for name in ("task", "topic")} | roles | more | expected.as_given)


def _failed(grader: Grader, reply: stored.Answer, how: str) -> HookscopeError:
    return HookscopeError(
        f"On the task {reply.task!r:.60}, the grader {grader.name} {how}. The replies are stored, with the marks "
        "that they had. Mend it, and repeat the command."
    )


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
