"""Arguments in, progress out. Heavy imports wait until a command runs."""

import io
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence

from hookscope.cli.parser import build_parser
from hookscope.core.errors import HookscopeError, HookscopeWarning, OutOfStep


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    args = build_parser().parse_args(_joined(words))
    args.typed = re.sub(r" --part[ =]\d+/\d+", "", shlex.join(["hookscope", *words]))  # as all parts have it
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for stream in sys.stdout, sys.stderr:  # a terminal in cp1252 lacks some signs
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # the summary says where the weights are
    from hookscope.cli import commands, questions
    from hookscope.cli.printing import printable, weights_shown

    try:
        with warnings.catch_warnings(), weights_shown():
            show = warnings.showwarning
            warnings.showwarning = lambda message, category, *where: (  # type: ignore[assignment]
                print(f"warning: {message}", file=sys.stderr)
                if issubclass(category, HookscopeWarning)
                else show(message, category, *where)
            )
            getattr(questions if args.command in ("study", "attribute") else commands, args.command)(args)
    except HookscopeError as error:
        print(f"error: {printable(error)}", file=sys.stderr, flush=True)
        if isinstance(error, OutOfStep):  # a clean exit would wait for the other processes, which wait for this one
            os._exit(1)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Finished work is kept, and the same command goes on from there.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _joined(argv: Sequence[str]) -> list[str]:
    """argparse would take the value of `--layers -3,-1` for a flag."""
    joined: list[str] = []
    for word in argv:
        if joined[-1:] == ["--layers"] and word[:1] == "-" and word[1:2].isdigit():
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
