"""Describe a run's input, options and plan, as its manifest or its setup holds them."""

from typing import Any

from hookscope.api.spool import Spool
from hookscope.core.options import Options
from hookscope.engine.gradients import AUTOGRAD, Gradients
from hookscope.engine.proof import BLOCK_WISE, PADDED, Proof
from hookscope.text.encoding import Encoder


def described_input(options: Options, encoder: Encoder, rows: Spool, own_options: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: getattr(options, name) for name in ("chat", "generation_prompt", "max_length", "truncate", "shard_rows")
    }
    settings["continue_message"] = options.continue_message or None
    settings["control_tokens"] = options.control_tokens or None
    settings["template_args"] = options.template_args or None
    settings["date"] = encoder.date_used
    return {
        "options": settings | own_options,
        "input": {
            "rows": rows.count,
            "tokens": rows.tokens,
            "sha256": rows.sha256,
            "as_text": list(rows.as_text) or None,
        },
    }


def described_plan(proof: Proof | Gradients, rows: Spool, options: Options) -> dict[str, str]:
    name, reason = proof.plan, proof.reason
    if name == BLOCK_WISE and rows.with_images:
        name = PADDED if rows.with_images == rows.count else f"{BLOCK_WISE} and {PADDED}"
        reason = f"{rows.with_images:,} of {rows.count:,} rows have images, and ran alone"
    elif name == BLOCK_WISE and rows.long:
        other = AUTOGRAD if options.gradients else PADDED
        name = other if rows.long == rows.count else f"{BLOCK_WISE} and {other}"
        reason = f"{rows.long:,} of {rows.count:,} rows pass the length at which rotary tables change, and ran alone"
    return {"name": name, "reason": reason, "chunk_tokens": str(options.chunk_tokens or "default")}
