"""A progress bar on standard error, quiet off a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TimeRemainingColumn
from rich.text import Text

Advance = Callable[[float], None]  # takes the amount that was done since the last call


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        if task.total is None:
            return Text(f"{task.completed:,.0f} {task.fields['unit']}")
        return Text(f"{speed:,.{0 if speed >= 10 else 1}f} {task.fields['unit']}/s" if speed else "")


@contextmanager
def bar(shown: bool, title: str, total: float | None, unit: str) -> Iterator[Advance]:
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        yield lambda _: None
        return
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), _Rate(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, speed_estimate_period=120) as bars:
        task = bars.add_task(title, total=total, unit=unit)
        yield lambda amount: bars.advance(task, amount)


def no_progress(_done: float) -> None:
    pass
