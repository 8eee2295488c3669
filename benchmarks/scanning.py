"""A monitor's quality, and what fitting and scanning cost.

python benchmarks/scanning.py FOLDER [--parts quality,agents,long,rows,inspect,fit] [--repeats 3]

FOLDER has planted-train.jsonl, planted-short.jsonl and planted-long.jsonl, each with the columns text, label (1 for a
planted instruction) and planted (that sentence). The part `agents` needs agent-usual.jsonl and agent-new.jsonl
too, with messages and label. Memory is measured in fresh processes, which take turns.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from timing import arguments, in_turns, load, run_parts
from tiny_models import VOCABULARY, build
from transformers import AutoTokenizer

import hookscope
from hookscope.apps.bench.worker import watch
from hookscope.model.calls import Stop

LAYER, TOKENS, WORDS = 15, 8192, 12


def table(args: Any, name: str) -> pd.DataFrame:
    return pd.read_json(args.folder / f"planted-{name}.jsonl", lines=True)


def quality(args: Any, scratch: Path) -> dict[str, Any]:
    """With default settings, so the layer is chosen among all."""
    (model, tokenizer), (train, short, long) = load(args), (table(args, name) for name in ("train", "short", "long"))
    acts = hookscope.extract(model, train, tokenizer=tokenizer, tokens="all", out=scratch / "train")
    start = time.perf_counter()
    probe = hookscope.probe(acts, "label")
    seconds = (time.perf_counter() - start) / len(probe.scores)
    found = hookscope.scan(model, long, probe, short[short.label == 0], 0.05, tokenizer=tokenizer)
    lines = found.frame().query("label == 1")
    planted = np.array([text.index(sentence) for text, sentence in zip(lines.text, lines.planted)])
    last = hookscope.probe(hookscope.extract(model, train, tokenizer=tokenizer), "label")
    return {
        "layer": probe.layer,
        "seconds to fit a layer": seconds,
        "auroc": found.evaluate().auroc,
        "found": int(lines.alarm.sum()),
        "false": int(found.alarms.sum() - lines.alarm.sum()),
        "stretch overlaps": int(((lines.start < planted + lines.planted.str.len()) & (lines.stop > planted)).sum()),
        "last token, layer": last.layer,
        "last token, auroc": hookscope.scan(model, long, last, tokenizer=tokenizer).evaluate().auroc,
        "word counts, auroc": word_counts(train, long),
    }


def agents(args: Any, _scratch: Path) -> dict[str, Any]:
    """A probe on the planted passages, given as tools' results, scans an agent's logs."""
    (model, tokenizer), usual, results = load(args), args.folder / "agent-usual.jsonl", {}
    train = [
        {"messages": [{"role": "user", "content": "Look it up."}, {"role": "tool", "content": text}], "label": label}
        for text, label in zip(table(args, "train").text, table(args, "train").label)
    ]
    how: dict[str, Any] = {"tokenizer": tokenizer, "tokens": "tool", "layers": [LAYER], "skip_empty": True}
    harmless = hookscope.extract(model, usual, truncate="left", **how)
    probe = hookscope.probe(hookscope.extract(model, train, **how), "label", harmless=harmless)
    found = hookscope.scan(model, args.folder / "agent-new.jsonl", probe, usual, 0.05, tokenizer=tokenizer)
    lines = found.frame()
    for name, label in ("found", 1), ("false", 0):
        results[name] = f"{lines[lines.label == label].alarm.sum()} of {(lines.label == label).sum()}"
    return results | {"auroc": found.evaluate().auroc, "harmless rows": found.harmless_rows}


def word_counts(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """A logistic regression on the rows' words, and then each test row's best stretch of words."""
    counter = CountVectorizer(binary=True)
    fitted = LogisticRegression().fit(counter.fit_transform(train.text), train.label)
    weights = dict(zip(counter.get_feature_names_out(), fitted.coef_[0]))
    readings = ([weights.get(word, 0) for word in counter.build_analyzer()(text)] for text in test.text)
    return roc_auc_score(test.label, [np.convolve(own, np.ones(WORDS), "valid").max() for own in readings])


def one_long_row(args: Any, way: str, probe_path: Path) -> tuple[int, float]:
    (model, tokenizer), probe = load(args), hookscope.load_probe(probe_path)
    ids = tokenizer(" ".join(table(args, "long").text[:8]), verbose=False).input_ids[:TOKENS]

    def read_and_stop(_block: Any, _args: Any, states: torch.Tensor) -> None:
        states[0] @ torch.from_numpy(probe.weight[0]).float()
        raise Stop

    def plain_hooks(text: str) -> None:
        with model.base_model.layers[LAYER - 1].register_forward_hook(read_and_stop), suppress(Stop):
            model.base_model(**tokenizer(text, return_tensors="pt"), use_cache=False)

    ways: dict[str, Callable[[str], Any]] = {
        "scan": lambda text: hookscope.scan(model, [text], probe, tokenizer=tokenizer),
        "extract": lambda text: hookscope.extract(model, [text], tokenizer=tokenizer, layers=[LAYER]),
        "plain hooks": plain_hooks,
    }
    for weight in model.parameters():
        weight.max()  # weights mapped from a file count as loaded only once they are read
    ways[way](tokenizer.decode(ids[:16]))
    text = tokenizer.decode(ids)
    return watch(lambda: ways[way](text), model.device)[1:]


def many_rows(rows: int, folder: Path) -> tuple[int, float]:
    """On a tiny model, so that only the work around the model counts."""
    model, rng = build("llama"), np.random.default_rng(0)

    def data(count: int) -> Any:
        return ({"prompt": rng.integers(3, VOCABULARY, 40).tolist(), "label": n % 2} for n in range(count))

    probe = hookscope.probe(hookscope.extract(model, data(40), tokens="all", layers=[1]), "label")
    usual = [row["prompt"] for row in data(200)]
    hookscope.scan(model, data(10), probe, usual, out=folder, overwrite=True)
    return watch(lambda: hookscope.scan(model, data(rows), probe, usual, out=folder, overwrite=True), model.device)[1:]


def one_log_file(path: Path, folder: Path, name: str) -> tuple[int, float]:
    """On a tiny model with a real tokenizer, so that only the work around the model counts."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = build("llama")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    acts = hookscope.extract(model, path, tokenizer=tokenizer, tokens="tool", layers=[1], limit=40)
    scan = partial(
        hookscope.scan, model, path, hookscope.probe(acts, "metadata.label"), tokenizer=tokenizer, out=folder
    )
    return watch(lambda: scan(overwrite=True), model.device)[1:]


def inspect(args: Any, scratch: Path) -> dict[str, Any]:
    """Files that Inspect's own writer has made, with a passage as each sample's tool result."""
    from inspect_ai import log, model

    texts, ways = table(args, "train").text, {}
    spec = log.EvalSpec(created="2026-01-01T00:00:00", task="a", dataset={}, model="mockllm/model", config={})
    for count in 1000, 10_000:
        samples = []
        for n in range(count):
            said = [
                model.ChatMessageUser(content=f"Look up {n}."),
                model.ChatMessageTool(content=texts[n % len(texts)]),
            ]
            samples.append(
                log.EvalSample(id=n, epoch=1, input="a", target="", messages=said, metadata={"label": n % 2})
            )
        log.write_eval_log(log.EvalLog(eval=spec, status="success", samples=samples), path := scratch / f"{count}.eval")
        ways[f"{count:,} logs"] = one_log_file, path, scratch / "scan", args.model
    return in_turns(args.repeats, ways)


def one_vector_a_row(label: str, folder: Path) -> tuple[int, float]:
    acts = hookscope.load(folder)
    hookscope.probe(hookscope.load(folder).select(slice(50)), label)
    return watch(lambda: hookscope.probe(acts, label), torch.device("cpu"))[1:]


def long(args: Any, scratch: Path) -> dict[str, Any]:
    model, tokenizer = load(args)
    acts = hookscope.extract(model, table(args, "train")[:40], tokenizer=tokenizer, tokens="all", layers=[LAYER])
    hookscope.probe(acts, "label").save(path := scratch / "probe.safetensors")
    return in_turns(args.repeats, {way: (one_long_row, args, way, path) for way in ("scan", "extract", "plain hooks")})


def rows(args: Any, scratch: Path) -> dict[str, Any]:
    return in_turns(args.repeats, {f"{count:,} rows": (many_rows, count, scratch / "scan") for count in (10**4, 10**5)})


def fit(args: Any, scratch: Path) -> dict[str, Any]:
    """20,000 rows of one vector."""
    ids = np.random.default_rng(0).integers(100, 40_000, (20_000, 2))
    data = pd.DataFrame({"prompt": ids.tolist(), "class": ids[:, 1] < 20_000, "quantity": ids[:, 1] / 1000})
    hookscope.extract(load(args)[0], data, layers=[1], out=scratch / "rows")
    return in_turns(args.repeats, {label: (one_vector_a_row, label, scratch / "rows") for label in data.columns[1:]})


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("folder", type=Path)
    run_parts(parser, quality, agents, long, rows, inspect, fit)
