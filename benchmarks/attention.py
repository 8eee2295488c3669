"""Editing attention beside batched plain code, and the memory of attention patterns.

python benchmarks/attention.py FILE [--parts edits,patterns] [--rows 1000] [--repeats 3]

FILE has the prompts of recipes/competition.py.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import arguments, in_turns, load, race, run_parts, show
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import eager_mask

import hookscope
from hookscope.apps.bench.worker import watch

GPT2, HEADS, FACTOR, TOKENS = "openai-community/gpt2", {10: 7, 11: 10}, 5, 8192


def plain_tops(model: Any, prompts: list[list[int]], positions: np.ndarray, batch_tokens: int) -> np.ndarray:
    """In batches of one length, so without padding; with the head on the last token alone, and no cache."""

    def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **_: Any) -> tuple[torch.Tensor, None]:
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if module.layer_idx in HEADS:
            scores[torch.arange(len(rows)), HEADS[module.layer_idx], -1, positions[rows]] *= FACTOR
        return ((scores + mask).softmax(-1) @ value).transpose(1, 2), None

    AttentionInterface.register("plain", attend)
    tops, lengths = np.empty(len(prompts), int), np.array(list(map(len, prompts)))
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, -(-len(alike) * length // batch_tokens)):
            ids = torch.tensor([prompts[n] for n in rows])
            tops[rows] = model(ids, use_cache=False, logits_to_keep=1).logits[:, 0].argmax(1)
    return tops


def edits(args: Any, _scratch: Path) -> dict[str, Any]:
    torch.set_grad_enabled(False)
    AttentionInterface.register("plain", lambda: None)
    AttentionMaskInterface.register("plain", eager_mask)
    model, plain = (AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation=name) for name in ("sdpa", "plain"))
    data, tokenizer = pd.read_json(args.file, lines=True)[: args.rows], AutoTokenizer.from_pretrained(GPT2)
    prompts, positions = tokenizer(data.prompt.tolist()).input_ids, data.position.to_numpy()

    def ours(count: int = len(prompts)) -> np.ndarray:
        spans, heads = [(n, n + 1) for n in positions[:count]], [f"{block}.{head}" for block, head in HEADS.items()]
        with hookscope.edit_attention(model, lambda scores: FACTOR * scores, spans=spans, heads=heads, tokens="last"):
            acts = hookscope.extract(model, prompts[:count], layers=[-1])
        return hookscope.logit_lens(model, acts, tokenizer=tokenizer).top_ids[:, 0, 0]

    ours(4), plain_tops(plain, prompts[:4], positions, 1024)
    ways = {f"plain, {n} tokens a batch": lambda n=n: plain_tops(plain, prompts, positions, n) for n in (1024, 4096)}
    times, tops = race({"hookscope": ours, **ways}, args.repeats)
    show(f"{len(prompts):,} prompts", times, "hookscope")
    return {
        "seconds": times,
        "top tokens that differ": max(int((one != tops["hookscope"]).sum()) for one in tops.values()),
    }


def all_heads(args: Any) -> tuple[int, float]:
    """The peak above the result's own size, and the time."""
    model, tokenizer = load(args)
    ids = np.random.default_rng(0).integers(100, 40_000, TOKENS).tolist()
    for weight in model.parameters():
        weight.max()  # weights mapped from a file count as loaded only once they are read
    hookscope.attention(model, ids[:20], tokens="last:16", tokenizer=tokenizer)
    found, peak, seconds = watch(
        lambda: hookscope.attention(model, ids, tokens="last:16", tokenizer=tokenizer), model.device
    )
    return peak - found.weights.nbytes, seconds


def patterns(args: Any, _scratch: Path) -> dict[str, Any]:
    return in_turns(args.repeats, {"above the result": (all_heads, args)})


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    run_parts(parser, edits, patterns)
