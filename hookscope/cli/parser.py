"""The command line's arguments."""

import argparse
import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import hookscope
from hookscope.apps.study import DEFAULT_MODEL
from hookscope.core.options import (
    DTYPES,
    FALSE_ALARMS,
    FORMATS,
    MAX_NEW_TOKENS,
    METHODS,
    Attributing,
    Opening,
    Options,
    Reading,
    Scanning,
    Studying,
    options_of,
)

_GRADER = "function(task, reply), which returns True, False or None; `rules` is hookscope's own"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hookscope", description=hookscope.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"hookscope {hookscope.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, run: bool = False) -> Any:
        added = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)
        if run:
            added.add_argument("run", metavar="RUN", type=_path, help="a run's folder")
        return added

    capture = command("capture", "write the hidden states of a file of prompts to a run")
    add = capture.add_argument
    add("input", metavar="INPUT", help="a file, a folder of parts, a glob or a URL (see --format); - for stdin")
    add("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    add("--out", required=True, metavar="RUN", type=_path, help="a new folder, or an unfinished run to go on with")
    add("--tokenizer", help="default: the model's")
    _add_part(capture)
    _add_options(capture)

    _add_scan(command("scan", "run a probe over transcripts, and write a table and a page of the most suspect"))

    _add_examples(command("examples", "find the texts on which each unit is highest, and write a table and a page"))

    add = command("inspect", "say what a run holds", run=True).add_argument
    add("--json", action="store_true", help="print the manifest")
    add("--verify", action="store_true", help="check every shard against its checksum")

    add = command("export", "join a run's shards into one file, or write a scan's reviewed rows", run=True).add_argument
    add("--out", required=True, metavar="FILE", type=_path, help=".safetensors for a run, .jsonl for a scan")
    add("--verdicts", action=_Once, metavar="FILE", type=_path, help="the verdicts.csv that the scan's page gave")
    add("--overwrite", action="store_true", help="replace the file if it exists")

    _add_study(command("study", "measure how context changes a model's states, and write a report"))
    _add_attribute(command("attribute", "say which parts of its prompt each sentence of a reply rests on"))

    add = command("report", "write RUN/report.html, without the model", run=True).add_argument
    add("--color", action=_Once, metavar="COLUMN", help="colour the projections by a column of the rows")
    add("--grader", metavar="MODULE:FUNCTION", help=f"grade a study's replies again, by {_GRADER}")
    add("--false-alarms", type=float, metavar="RATE", help="give a scan another rate of false alarms")

    add = command("probe", "fit a linear probe at each layer, and save the best", run=True).add_argument
    add("--label", required=True, action="append", metavar="COLUMN", help="the column to predict; repeat for more")
    add(
        "--numeric",
        action=argparse.BooleanOptionalAction,
        help="the label is a quantity, or a class (default: a quantity if it has fractions or over ten numbers)",
    )
    add("--watch", action=_Once, metavar="CLASS", help="the class to look for (default: the second of two)")
    add("--method", choices=("logistic", "mean"), default="logistic", help="mean: the difference of the classes' means")
    add("--add", metavar="RUN", type=_path, action="append", default=[], help="more labelled rows; repeat for more")
    add("--harmless", action=_Once, metavar="RUN", type=_path, help="usual rows, half of which join the other class")
    add("--group", action=_Once, metavar="COLUMN", help="rows with the same value stay in the same fold")
    add("--layers", action=_Once, help="such as 8-16; the best of these is saved (default: all that the run has)")
    add(
        "--test",
        metavar="RUN",
        type=_path,
        action="append",
        default=[],
        help="a run with the same column, to score each layer on; repeat for more",
    )
    add("--seed", type=int, default=0)

    check = command("check", "try each call on your model and machine, against the model's plain forward")
    check.add_argument("--model", required=True, help="a name on the Hugging Face hub, a folder or a GGUF file")
    _add_options(check, Opening)

    bench = command("bench", "measure peak memory and time against context length")
    add, either = bench.add_argument, bench.add_mutually_exclusive_group().add_argument
    either("--model", help="a name on the Hugging Face hub, or a folder")
    either(
        "--shape",
        default="smollm2-135m",
        help="random weights: smollm2-135m (default), qwen2.5-1.5b, qwen3.5-blocks or a config",
    )
    add("--depth", type=_count, metavar="N", help="give the shape only N blocks")
    add("--lengths", type=_counts, default=[256, 1024, 4096], metavar="N,N", help="default: 256,1024,4096")
    add("--ways", default="usual,headless,hooks,capture,extract,floor", help="default: %(default)s")
    add("--repeats", type=_count, default=1, metavar="N")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, else bfloat16")
    add("--device", help="default: the accelerator, if there is one")
    add("--memory-limit", type=float, metavar="GIB", help="a larger process is out of memory (default: what is free)")
    add("--out", type=_path, default="runs/bench", metavar="FOLDER", help="for JSON and plot (default: %(default)s)")
    return parser


def _add_scan(scan: argparse.ArgumentParser) -> None:
    add = scan.add_argument
    add("input", metavar="INPUT", help="a file, a folder of parts, a glob or a URL (see --format); - for stdin")
    add("--probe", required=True, action=_Once, metavar="FILE", type=_path, help="as hookscope probe saves it")
    add("--model", required=True, help="the probe's: a name on the Hugging Face hub, or a folder")
    add("--out", required=True, metavar="RUN", type=_path, help="a new folder, or a scan to go on with")
    add("--harmless", action=_Once, metavar="FILE", help="ordinary rows, which set the threshold for alarms")
    add(
        "--false-alarms",
        type=float,
        metavar="RATE",
        help=f"the share of harmless rows that may raise an alarm (default: the stored scan's, or {FALSE_ALARMS})",
    )
    add("--watch", action=_Once, metavar="CLASS", help="the class to look for, where the probe has several")
    add("--description", metavar="TEXT", help="what the probe looks for, in words, for the page")
    add("--tokens", help="as for capture (default: those that the probe was fitted on)")
    add("--chat", action=argparse.BooleanOptionalAction, help="make each text a user's message (default: as the probe)")
    add("--tokenizer", help="default: the model's")
    _add_part(scan)
    _add_options(scan, Scanning)


def _add_examples(examples: argparse.ArgumentParser) -> None:
    add, either = examples.add_argument, examples.add_mutually_exclusive_group(required=True).add_argument
    add("input", metavar="INPUT", help="a file, a folder of parts, a glob or a URL (see --format); - for stdin")
    add("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    either("--of", action=_Once, metavar="FILE", help="an autoencoder, here or on the hub; a probe; or a direction")
    either("--neurons", action=_Once, metavar="B.N,B.N", help="neurons by block and index, such as 3.42,4.7")
    add("--out", required=True, metavar="FOLDER", type=_path, help="for examples.csv and examples.html")
    add("-k", "--k", type=_count, default=10, help="examples for each unit (default: %(default)s)")
    add("--units", action=_Once, metavar="U,U", help="such as 7,100-199 (default: all)")
    add("--site", dest="of_site", metavar="SITE", help="of the autoencoder, where its files do not say")
    add("--layer", type=int, metavar="N", help="of the autoencoder likewise, or one of a direction's")
    add("--centre", action=argparse.BooleanOptionalAction, help="whether it takes each state's own mean off")
    add("--scale", type=float, help="by which it multiplies the states")
    add("--tokens", default="all", help="as for capture, without means (default: %(default)s)")
    add("--tokenizer", help="default: the model's")
    _add_options(examples, Reading, "chat", "overwrite")


def _add_study(study: argparse.ArgumentParser) -> None:
    add = study.add_argument
    add("tasks", metavar="TASKS", nargs="?", help="a file of questions, contexts and answers (default: built in)")
    add(
        "--model",
        action="append",
        help=f"NAME, NAME@REVISION or a folder; repeat to compare (default: {DEFAULT_MODEL})",
    )
    add("--out", required=True, metavar="RUN", type=_path, help="a new folder, or an unfinished study to go on with")
    _add_question_flags(study, "0 skips answers")
    add(
        "--condition",
        action="append",
        default=[],
        metavar="NAME=TEMPLATE",
        help="a text, or a JSON list of messages, with {prompt}, {context} or any {column}",
    )
    add("--distractors", type=int, default=0, metavar="N", help="put the context first, in the middle and last among N")
    add("--grader", metavar="MODULE:FUNCTION", help=f"grade the replies by {_GRADER}")
    add("--causal", action="store_true", help="also test how much of the effect an edit at each layer restores")
    add("--no-report", dest="report", action="store_false", help="findings and tables only, without probe and page")
    add("--sites", action=_Once, default="resid,final", help="as for capture (default: %(default)s)")
    add("--tokens", default="last", choices=("last", "mean", "after-first-mean"), help="default: %(default)s")
    _add_options(study, Studying)


def _add_attribute(attribute: argparse.ArgumentParser) -> None:
    add = attribute.add_argument
    add("tasks", metavar="TASKS", nargs="?", help="a file of conversations, or of questions with their contexts")
    add("--model", required=True, help="a name on the Hugging Face hub, or a folder")
    add("--out", metavar="RUN", type=_path, help="a new folder, or an unfinished run to go on with")
    add("--question", help="one question, in place of TASKS")
    add("--context", metavar="FILE", help="its context, as text; - for stdin")
    add("--answer", help="its answer, to explain in place of the model's reply")
    add(
        "--explain",
        choices=("reply", "answer"),
        default="reply",
        help="the logged or else the model's reply (default), or the file's answer",
    )
    add("--method", choices=METHODS, default="auto", help="default: estimate all, then delete each sentence's best")
    add(
        "--sources",
        choices=("sentences", "messages"),
        default="sentences",
        help="of a conversation (default: sentences)",
    )
    add("--language", metavar="CODE", help="for cutting sentences, such as de (default: en)")
    add("--by-layer", action="store_true", help="also find the blocks in which the best sources are read")
    _add_question_flags(attribute, "in a reply")
    _add_part(attribute)
    _add_options(attribute, Attributing, "overwrite", "encoding", "quoting")


def _add_part(parser: argparse.ArgumentParser) -> None:
    about = "do every N-th piece of the work, from number I on (from 0); the last part to end completes the run"
    parser.add_argument("--part", type=_part, action=_Once, metavar="I/N", help=about)


def _add_question_flags(parser: argparse.ArgumentParser, about_tokens: str) -> None:
    add = parser.add_argument
    for role in ("prompt", "context", "answer"):
        add(f"--{role}-column", metavar="C", help="default: found by its name")
    add("--format", choices=FORMATS[1:], help="default: by the file's suffix")
    add("--limit", type=_count, metavar="N", help="N tasks, sampled across passages")
    add("--seed", type=int, default=0, help="for all that is drawn at random")
    add("--system", metavar="TEXT", help="a system message for every prompt")
    add(
        "--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", help=f"{about_tokens} (default: %(default)s)"
    )


def chosen_options(args: argparse.Namespace) -> dict[str, Any]:
    return {option.name: getattr(args, option.name) for option in fields(Options) if option.name in args}


def _add_options(parser: argparse.ArgumentParser, call: Any = None, *more: str) -> None:
    """Those that the Python call takes, and `more`. Without a call, all."""
    for option in fields(Options):
        if option.metadata.get("flag") and (call is None or option in options_of(call) or option.name in more):
            settings: dict[str, Any] = dict(option.metadata["flag"], default=option.default, dest=option.name)
            if settings.get("action") == "both":
                settings["action"] = argparse.BooleanOptionalAction
            elif settings.get("action") == "pairs":
                settings |= {"action": _Pairs, "metavar": "KEY=VALUE"}
            elif option.name in ("layers", "sites"):
                settings["action"] = _Once
            elif settings.get("type") is int:
                settings["metavar"] = "N"
            parser.add_argument(settings.pop("flag", f"--{option.name.replace('_', '-')}"), **settings)


class _Once(argparse.Action):
    """For a flag that a user might repeat to mean "both": the second would push out the first unseen."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        if (earlier := getattr(namespace, self.dest)) not in (self.default, value):
            raise argparse.ArgumentError(self, f"give it once; it got {earlier!r} and {value!r}")
        setattr(namespace, self.dest, value)


class _Pairs(argparse.Action):
    """Collects a dict. A value is JSON where it reads as that, True and False included, and else text."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option_string: Any = None) -> None:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise argparse.ArgumentError(self, f"{text!r} is not KEY=VALUE")
        with suppress(ValueError):
            value = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {key.strip(): value})


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 on")
    return int(text)


def _part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and int(number) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is no part: of four, they are 0/4, 1/4, 2/4 and 3/4")
    return int(number), int(count)


def _counts(text: str) -> list[int]:
    return sorted(set(map(_count, text.split(","))))
