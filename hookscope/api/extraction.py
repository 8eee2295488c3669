"""The steps that `extract`, `gradients` and the study share: check the rows, describe the run, compute it."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

from hookscope.api.opened import OpenModel
from hookscope.api.run_setup import described_input, described_plan
from hookscope.api.spool import Spool
from hookscope.api.window_states import WindowStates
from hookscope.core.errors import HookscopeError
from hookscope.core.options import Options
from hookscope.core.positions import Tokens
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION, site_names
from hookscope.data.prompts import Prompt
from hookscope.engine.gradients import Gradients
from hookscope.model import fingerprints
from hookscope.store.activations import Activations
from hookscope.store.manifest import growth, new_manifest
from hookscope.store.opening import load
from hookscope.store.shards import dtype_name
from hookscope.store.writer import RunWriter
from hookscope.text.encoding import Encoder


def check_token_choice(options: Options, has_spans: bool) -> None:
    tokens = Tokens.parse(options.tokens)
    if tokens.name == "generated":
        raise HookscopeError("extract does not generate. Use tokens='generated' under hookscope.capture.")
    if ATTENTION not in site_names(options.sites):
        tokens.check_spans(has_spans)
    elif tokens.name != "last" or not has_spans:
        raise HookscopeError(
            "The site 'attention' is the share of the last token's attention that goes to a span. Give spans= "
            "(--span-column), and leave tokens at 'last'."
        )


def run_extraction(
    opened: OpenModel, prompts: Iterable[Prompt], writer: RunWriter | None, **own_options: Any
) -> Activations | None:
    """Check all that can be checked, load the weights, then work through the windows.

    `writer` is what `opened.open_run` gave, and `own_options` go into the manifest. Gives None while other parts of
    the run have work.
    """
    options, description = opened.options, opened.description
    opened.sites(options.sites, options.layers)
    edits = opened.edits_digest if writer else "not hashed" if opened.edits else None  # only a stored run is resumed
    encoder = Encoder(opened, options, opened.edits, opened.date, takes_images=not options.gradients)
    stored = writer and writer.checked({})
    earlier_rows = stored["input"]["rows"] if stored else 0
    if options.skip_empty and any(edit.counts() for edit in opened.edits):
        raise HookscopeError("An edit with a value for each row cannot follow skip_empty. Leave the rows out yourself.")
    why_left_out = _without_tokens if options.skip_empty else None
    rows = Spool(prompts, encoder, options.progress, opened.spec.rope_threshold, earlier_rows, why_left_out)
    with closing(rows):
        if not rows.count:
            raise HookscopeError(f"No row has tokens={encoder.tokens.name!r}. Choose other tokens.")
        setup = described_input(options, encoder, rows, own_options) | {"tokens": encoder.tokens.name}
        setup |= {"remarks": dict(rows.remarks)} if rows.remarks else {}
        if stored and (grown := growth(stored, rows.count, rows.start_sha256)):
            setup["grown"] = grown
        opened.team.require_same(lambda: rows.sha256, "rows")
        if writer:
            writer.checked(setup)
        return opened.attempt(partial(_compute, opened, description, edits, rows, setup, writer))


def _without_tokens(row: Row) -> str | None:
    return "lacked the chosen tokens, and went unread" if row.wanted[0] == row.wanted[1] else None


def _compute(
    opened: OpenModel,
    description: dict[str, Any],
    edits: str | None,
    rows: Spool,
    setup: dict[str, Any],
    writer: RunWriter | None,
) -> Activations | None:
    """Prove a plan, complete the setup to a manifest with what only the weights tell, and compute every window."""
    options, engine = opened.options, opened.engine
    sites = opened.sites(options.sites, options.layers)
    proof = engine.proof(sites)
    gradients = Gradients(engine, sites, options.chunk_tokens) if options.gradients else None
    setup["options"] |= {"blocks": opened.stack.names[0], "edits_sha256": edits}
    if writer and opened.came_loaded:
        setup["signature"] = opened.signature(opened.stack.depth if gradients else sites.deepest)
    manifest = new_manifest(
        description,
        dtype_name(proof.dtype),
        proof.widths,
        ragged=Tokens.parse(options.tokens).ragged,
        head_size=sites.head_size,
        **setup,
        autocast=opened.autocast,
        **fingerprints.identifying(opened.stack),
        special_ids=opened.known_special_ids,
        edits=[edit.description for edit in opened.edits],
        plan=described_plan(gradients or proof, rows, options),
    )
    states = WindowStates(opened, gradients or engine, sites, manifest, rows)
    if writer is None:
        return states.in_memory()
    return load(writer.folder) if states.on_disk(writer) else None
