"""Write the table and the page of `hookscope attribute`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from hookscope.explain.batch import Explained, read_results
from hookscope.report.pages import write_page
from hookscope.report.sheets import write_table

_COLUMNS = ["task", "source", "text", "score", "measured"]


def write_attributions(folder: Path) -> list[str]:
    """Returns the sentences that the page opens with."""
    setup, results = read_results(folder)
    tables = [one.found.frame().assign(task=one.task)[_COLUMNS] for one in results if one.found]
    write_table(folder / "attribution.csv", pd.concat(tables) if tables else pd.DataFrame(columns=_COLUMNS))
    summary = _summary(results, setup.tasks)
    wrong_first = sorted(results, key=lambda one: {False: 0, None: 1, True: 2}[one.correct])
    write_page(folder / "report.html", "attributions.html", setup=setup, results=wrong_first, summary=summary)
    return summary


def _summary(results: Sequence[Explained], tasks: int) -> list[str]:
    lines = []
    for verdict, name in (False, "Wrong"), (True, "Right"), (None, "Ungraded"):
        if own := [one for one in results if one.correct is verdict]:
            used = sum(one.found.used for one in own if one.found)
            lines.append(f"{name} replies: {len(own)} of {len(results)}. The context was used in {used} of those.")
    if cut := sum(one.cut_off for one in results):
        lines.append(f"{cut} of {len(results)} replies were cut off; a larger --max-new-tokens lets them finish.")
    if unexplained := [one.why_not for one in results if one.why_not]:
        lines.append(f"{len(unexplained)} of {len(results)} had nothing to explain. {unexplained[0]}")
    if len(results) < tasks:
        lines.append(f"Only {len(results)} of {tasks} tasks are finished. Run the command again to go on.")
    return lines + list(dict.fromkeys(note for one in results if one.found for note in one.found.notes))
