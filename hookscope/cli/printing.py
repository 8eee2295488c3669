"""What the commands print."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from rich.console import Console
from rich.text import Text


def printable(value: object) -> str:
    """Text from a file must not drive the terminal, nor fail in its encoding."""
    encoding = Console().encoding
    text = str(value).encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def show(lines: Iterable[tuple[str, Any]]) -> None:
    """Each value after its name."""
    console = Console(soft_wrap=True)
    for name, value in lines:
        console.print(Text.assemble((f"{name:<12} ", "bold"), printable(value).replace("\n", "\n" + " " * 13)))


def show_findings(findings: Iterable[Any]) -> None:
    console = Console()
    for finding in findings:
        console.print(Text(finding.question, "bold"), Text(printable(finding.plain)), sep="\n")
        if finding.detail:
            console.print(Text(printable(finding.detail), "dim"))
        for caution in finding.cautions:
            console.print(Text(printable(caution), "yellow"))
        console.print()


def part_done(args: Any) -> list[tuple[str, str]]:
    return [("Part", f"{args.part[0]}/{args.part[1]} is done. {args.out} is complete once all the others are.")]


@contextmanager
def weights_shown() -> Iterator[None]:
    """End a command's summary with where each model's weights were, as the loader has logged it."""
    logger, handler = logging.getLogger("hookscope.weights"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    for record in handler.buffer:
        show([("Weights", record.getMessage())])
