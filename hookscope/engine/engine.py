"""The engine: rows and interventions in, states or logits out, by the cheapest plan that is proven on the model."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from hookscope.core.errors import DeviceFull, Disproved, HookscopeError, HookscopeWarning, Unsupported
from hookscope.core.grouping import in_groups
from hookscope.core.layers import Key
from hookscope.core.options import UNCHECKED
from hookscope.core.overrides import replaced
from hookscope.core.progress import Advance, no_progress
from hookscope.core.rows import Row, vector_offsets
from hookscope.core.sites import FINAL, RESID, Site
from hookscope.engine.blockwise import Blockwise, Prefill, Traits, run_together
from hookscope.engine.job import HookedModel, Job, Readout, Work
from hookscope.engine.kv_cache import KVCache
from hookscope.engine.padded import run_padded
from hookscope.engine.proof import BLOCK_WISE, COUPLED, PADDED, Proof, prove, sample_rows
from hookscope.engine.spill import Spill
from hookscope.engine.spot_checks import SpotChecks
from hookscope.engine.stages import LEAST_CHUNK, Sizes
from hookscope.engine.tree import split_by_size
from hookscope.hooks.harness import Harness, active_interventions
from hookscope.hooks.interventions import Intervention, IsRandom
from hookscope.hooks.prepare import lies_after_blocks, prepare, prepare_reads, require_effect
from hookscope.hooks.sites import Sites
from hookscope.hooks.step import Buffers
from hookscope.model import fingerprints
from hookscope.model.blocks import Stack
from hookscope.model.calls import input_device, logits_in, run_model
from hookscope.model.comparison import distance
from hookscope.model.compat import foreign_code, other_apis, torch_api, transformers_api
from hookscope.model.head import Head, no_head
from hookscope.model.room import advice_where_full, require_retry
from hookscope.model.spec import ModelSpec, refuse_learnt_tokens
from hookscope.model.split import refuse_mixed_precision, team_of
from hookscope.model.streaming import tokens_at_once

T = TypeVar("T")
TREE_TOKENS = 16384  # in one tree, beyond its longest row
_LONG_PAST = 2048  # tokens, beyond which so little would stay in memory that all goes to disk
# What was proven of each model, by the state that it was in.
_proven: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, dict[Hashable, Any]]] = weakref.WeakKeyDictionary()
# How the block-wise plan has failed on a model's real work. From then on it takes the padded one.
_disproved: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class Engine:
    """Holds a model for as many runs as are wanted.

    with Engine.on(stack) as engine:
        engine.run(rows, Readout(sites, sink), interventions)
    """

    def __init__(self, harness: Harness, stack: Stack, plan: str, sizes: Sizes, driving: ExitStack) -> None:
        self.model = HookedModel(stack, ModelSpec.of(stack), harness.taps, team_of(stack))
        self._stream_end = Sites(stack, RESID, [-1])
        self._harness, self._plan, self._sizes, self._driving = harness, plan, sizes, driving
        self._facts = _facts_about(stack)
        self._spot_checks: SpotChecks = self._facts.setdefault(SpotChecks, SpotChecks())
        self._past: KVCache | None = None
        self._plans_run: set[str] = set()
        self._why_padded = {PADDED: "it was asked for", UNCHECKED: None}.get(plan, _disproved.get(stack.blocks[0]))
        edited = {key: name for one in active_interventions(stack) for key, name in one.targets.items()}
        self._edited = Sites.of(stack, {key: name for key, name in edited.items() if name or key[0] == FINAL})
        self._why_padded = self._why_padded or self._against_edits()

    @classmethod
    @contextmanager
    def on(
        cls, stack: Stack, plan: str = "auto", chunk_tokens: int | None = None, frugal: bool = True
    ) -> Iterator["Engine"]:
        """`frugal` gives a few long rows small chunks, which save memory and cost some time."""
        refuse_learnt_tokens(stack)
        refuse_mixed_precision(stack)
        team_of(stack).require_same(lambda: (plan, chunk_tokens), "options")
        with Harness.on(stack) as harness, ExitStack() as driving:
            driving.enter_context(harness.driving(stack))
            yield cls(harness, stack, plan, _default_sizes(stack, chunk_tokens, frugal), driving)

    @contextmanager
    def model_released(self) -> Iterator[None]:
        """Between two runs: the model is as it came, and free for any thread."""
        self._driving.close()
        yield
        self._driving.enter_context(self._harness.driving(self.model.stack))
        self.reset_rope()

    @property
    def plan(self) -> str:
        """That which the rows have taken so far: "block-wise", "padded", or "block-wise and padded"."""
        return " and ".join(sorted(self._plans_run))

    def remembered(self, question: Hashable, find_out: Callable[[], T]) -> T:
        """Found out once, for as long as the model stays as it is."""
        key = self._why_padded, self.edits_after_blocks, question
        if key not in self._facts:
            self.reset_rope()
            self._facts[key] = find_out()
        return self._facts[key]

    def proof(self, sites: Sites) -> Proof:
        prepare_reads(self._harness, self.model.stack, sites.targets)
        proof = self.remembered(tuple(sites.keys), lambda: prove(self.model, sites, self._why_padded))
        if self._plan in (BLOCK_WISE, UNCHECKED) and proof.plan != BLOCK_WISE:
            raise HookscopeError(f"This model cannot take the block-wise plan: {proof.reason}. Use plan auto.")
        if proof.couples_tokens and not self._facts.get(COUPLED):
            self._facts[COUPLED] = True
            message = (
                f"This model runs one row at a time, which is slow: {COUPLED}, so other rows would change a result by "
                "some percent. Use 4 bits, a scale for each token, or bitsandbytes' llm_int8_threshold=0."
            )
            warnings.warn(message, HookscopeWarning, stacklevel=2)
        return proof

    @cached_property
    def edits_after_blocks(self) -> bool:
        """Whether the calling code has entered an edit between the last block and the logits."""
        return self.after_blocks(self._edited.targets)

    def after_blocks(self, targets: Mapping[Key, str | None]) -> bool:
        """Say whether any of these sites may lie between the last block and the logits."""
        return any(lies_after_blocks(self._harness, self.model.stack, *target) for target in targets.items())

    def _against_edits(self) -> str | None:
        """The block-wise plan can edit a glob's module if it can read it."""
        if self.edits_after_blocks:
            return "an edit lies outside the blocks"
        proof = self.proof(self._edited) if self._edited.keys else None
        return proof.reason if proof and proof.plan != BLOCK_WISE else None

    def prepare(self, interventions: Sequence[Intervention]) -> None:
        """Raises where the model cannot honour one."""
        prepare(self._harness, self.model.stack, interventions)

    def check_images(self, rows: Sequence[Row], sites: Sites | None = None) -> None:
        if (self._plan in (BLOCK_WISE, UNCHECKED) or (sites and sites.attention_layers)) and any(
            row.images for row in rows
        ):
            raise HookscopeError("Rows with images take the padded plan, and have no site 'attention'. Leave that out.")

    def require_effect(self, sites: Sites) -> None:
        require_effect(self._harness, self.model.stack, sites.targets)

    def run(
        self,
        rows: list[Row],
        readout: Readout,
        interventions: Sequence[Intervention] = (),
        advance: Advance = no_progress,
    ) -> None:
        self.run_all([(rows, readout)], interventions, advance)

    def run_all(self, work: Sequence[Work], interventions: Sequence[Intervention], advance: Advance) -> None:
        """Several lists of rows for the same sites, each as it would run alone. Streamed weights are read once."""
        rows, sites = [row for own, _ in work for row in own], work[0][1].sites
        self.model.require_same_rows(rows, sites.keys)
        proof, jobs = self.proof(sites), [Job.of(*one, interventions, advance) for one in work]
        self.prepare(interventions)
        self.check_images(rows, sites)
        try:
            self._within_memory(jobs, partial(self._run, jobs, proof))
        except IsRandom:
            for job in jobs:
                job.readout.sink.clear()
            self.run_all(work, interventions, advance)

    def states(
        self,
        rows: list[Row],
        sites: Sites,
        interventions: Sequence[Intervention] = (),
        advance: Advance = no_progress,
        pooled: bool = False,
    ) -> dict[Key, Tensor]:
        """The wanted tokens of one row after another, [vectors, width] for each site and layer, on the CPU."""
        buffers = Buffers(int(vector_offsets(rows, pooled)[-1]))
        self.run(rows, Readout(sites, buffers, pooled), interventions, advance)
        return buffers.drain()

    def last_states(
        self, rows: list[Row], interventions: Sequence[Intervention] = (), advance: Advance = no_progress
    ) -> Tensor:
        """The same for the last layer alone, as `head` takes them."""
        return self.states(rows, self.last_layer, interventions, advance)[self.last_layer.keys[0]]

    def with_last_layer(self, sites: Sites | None) -> Sites:
        return Sites.of(self.model.stack, self.last_layer.targets | sites.targets) if sites else self.last_layer

    @contextmanager
    def keeping(self, row: Row) -> Iterator[KVCache]:
        """Keep the keys and values of this row's next run, so that later rows run only from where they differ from it.

        For runs up to the last layer, on a model whose blocks hand on nothing but the stream and have no state.
        """
        budget = 0 if len(row.ids) > _LONG_PAST and not self.model.on_accelerator else None
        with Spill(budget) as spill, replaced(self, "_past", past := KVCache(row, spill)):
            yield past

    def prefill(
        self, rows: list[Row], sites: Sites, interventions: Sequence[Intervention]
    ) -> tuple[dict[Key, Tensor], Prefill]:
        """`states` on the block-wise plan as one tree, and all that decoding needs of it.

        Where several rows run out of memory, it is for the caller to give fewer.
        """
        buffers, kept, traits = Buffers(len(rows)), Prefill(), self.proof(sites).traits
        job = Job.of(rows, Readout(sites, buffers), interventions)
        self.reset_rope()
        self._within_memory([job], partial(self._run_trees, [job], traits, kept), halves=len(rows) == 1)
        return buffers.drain(), kept

    @cached_property
    def head(self) -> Head:
        """The cheapest that is right. Where the last layer's states do not give the logits, it starts later.

        That is before the output projection, or else after it. An edit after the blocks is applied only by the model's
        own forward, so the head starts behind it, and a module that a glob names may lie anywhere.
        """
        stack, vocabulary = self.model.stack, self.model.spec.vocabulary
        skips = self.proof(self._stream_end).traits.block_returns, ()
        heads = [] if self.edits_after_blocks else [Head(stack, vocabulary, skip) for skip in skips]
        by_glob = self.after_blocks(self._edited.modules)
        if (projection := getattr(stack.model, "get_output_embeddings", lambda: None)()) is not None:
            heads += [] if by_glob else [Head(stack, vocabulary, skip, projection, "input") for skip in skips]
            heads.append(Head(stack, vocabulary, entry=projection))
        return heads[self.remembered(("head", by_glob), lambda: self._first_right_head(heads))]

    @cached_property
    def last_layer(self) -> Sites:
        """The site whose values `head` takes."""
        stack = self.model.stack
        if self.head.entry is stack.blocks[-1]:
            return self._stream_end
        name = next(name for name, module in stack.model.named_modules() if module is self.head.entry)
        return Sites(stack, [Site(name, self.head.side)])

    def require_head_on_stream(self) -> None:
        if self.edits_after_blocks:
            raise HookscopeError("An edit after the last block is active, so there is no lens and no causal test here.")
        if self.last_layer is not self._stream_end:
            raise HookscopeError(
                f"The logits of {type(self.model.stack.model).__name__} do not follow from one layer's states, so "
                "there is no lens and no causal test for it."
            )

    def signature(self, layer: int, interventions: Sequence[Intervention] = ()) -> list[float]:
        """A few numbers that change when the model's behaviour up to `layer` does, whatever the cause."""
        sites, buffers = Sites(self.model.stack, RESID, [layer]), Buffers(1)
        stand_ins = [stand_in for one in interventions if (stand_in := one.stand_in())]
        self.reset_rope()
        run_padded(self.model, Job.of(sample_rows(self.model)[:1], Readout(sites, buffers), stand_ins), 1)
        state = buffers.drain()[sites.keys[0]][0].double().nan_to_num(0, 0, 0).numpy()
        return [float(f"{value:.6g}") for value in np.random.default_rng(0).standard_normal((16, len(state))) @ state]

    def reset_rope(self) -> None:
        """Rotary tables that grew for a long row stay so, until a short one comes."""
        if self.model.spec.rope_threshold:
            readout = Readout(Sites(self.model.stack, RESID, [1]), Buffers(1))
            run_padded(self.model, Job.of([Row.of(0, [0])], readout), 1)

    def _run(self, jobs: list[Job], proof: Proof) -> None:
        jobs = [rest for job in jobs if (rest := self._run_lone_rows(job)).rows]
        if proof.plan != BLOCK_WISE:
            for job in jobs:
                run_padded(self.model, job, self._sizes.chunk if proof.batches else 1)
        else:
            trees = [
                replace(job.only(group), past=self._past)
                for job in jobs
                for group in split_by_size(job.rows, job.forks(), TREE_TOKENS)
            ]
            together = tokens_at_once(self.model.stack) if not (proof.traits.hand_on or self._past) else 0
            for chosen in in_groups(trees, lambda tree: sum(len(row.ids) for row in tree.rows), together):
                self._run_trees(chosen, proof.traits)
        self._plans_run |= {proof.plan} if jobs else set()

    def _run_lone_rows(self, job: Job) -> Job:
        """Those with images, and those so long that rotary tables depend on the call's length. Gives the rest."""
        alone = [bool(row.images) or self.model.spec.past_rope_threshold(len(row.ids)) for row in job.rows]
        for n in np.flatnonzero(alone).tolist():
            self.reset_rope()
            self._plans_run.add(PADDED)
            run_padded(self.model, job.only([n]), 1)
        self.reset_rope()
        return job.only(np.flatnonzero(np.logical_not(alone)).tolist())

    def _run_trees(self, jobs: list[Job], traits: Traits, prefill: Prefill | None = None) -> None:
        def run(first: Job) -> None:
            runs = [Blockwise(self.model, traits, job, self._sizes, prefill) for job in (first, *jobs[1:])]
            run_together(self.model, runs)

        if self._plan == UNCHECKED:
            return run(jobs[0])
        try:
            self._spot_checks.run(self.model, jobs[0], run)
        except Disproved as failure:
            _disproved[self.model.stack.blocks[0]] = str(failure)
            raise

    def _within_memory(self, jobs: list[Job], run: Callable[[], None], halves: bool = True) -> None:
        """Where device memory runs out, halve the chunk and start the job again."""
        while True:
            try:
                return run()
            except Unsupported as reason:
                raise HookscopeError(f"On this input {reason}. Use --plan padded (plan='padded').") from None
            except (RuntimeError, DeviceFull) as error:
                require_retry(self.model.stack, error, can_shrink=halves and self._sizes.chunk > LEAST_CHUNK)
            self._sizes.chunk //= 2
            for job in jobs:
                job.readout.sink.clear()

    def _first_right_head(self, heads: list[Head]) -> int:
        """The number of the first head that gives the logits of the plain forward."""
        row, key = sample_rows(self.model)[0], ("logits", self.model.stack.depth)
        entering: dict[Head, Tensor] = {}

        def keep(head: Head, states: Tensor) -> Tensor:
            entering[head] = states[0].clone()
            return states

        with ExitStack() as hooks:
            for head in heads:
                hooks.enter_context(head.at_entry(partial(keep, head)))
            expected = logits_in(run_model(self.model.stack, row.ids[None]))
        if expected is None or expected.shape[2] < (self.model.spec.vocabulary or 0) // 2:
            raise no_head(self.model.stack)
        for number, head in enumerate(heads):
            # These errors mean that the head needs more of its blocks than the stream.
            with suppress(TypeError, AttributeError, LookupError, RuntimeError), advice_where_full(self.model.stack):
                found = {key: head.logits(entering[head])}
                if not distance(self.model.stack, found, {key: expected[0]}).is_wrong:
                    return number
        raise HookscopeError(
            f"The logits of {type(self.model.stack.model).__name__} follow neither from its last layer's states nor "
            "from its output projection, so hookscope cannot score with it."
        )


def _facts_about(stack: Stack) -> dict[Hashable, Any]:
    """Where proofs are kept for the model as it is now. A team proves again unless all its members know the same."""
    facts = _own_facts(stack)
    counts = set(team_of(stack).gathered(None if facts is None else len(facts)))
    return facts if facts is not None and len(counts) == 1 else {}


def _own_facts(stack: Stack) -> dict[Hashable, Any] | None:
    """Somebody else's code may change unseen, so no proof outlasts it."""
    model = stack.model
    other_apis.decompress(stack.ancestors)
    if foreign_code.foreign_hooks(model) or foreign_code.patched_forwards(model):
        return None
    device = input_device(stack)
    state = (
        tuple((id(module), type(module).forward) for module in model.modules()),
        tuple(foreign_code.unwrapped(vars(module)[name]) for module, name in foreign_code.hub_kernels(model)),
        tuple(stack.names),
        len(team_of(stack).groups),
        frozenset((weight.dtype, weight.device) for weight in model.parameters()),
        transformers_api.attention_implementation(stack.config),
        fingerprints.settings_digest(stack),
        fingerprints.autocast_dtype(device),
        torch_api.rounds_float32_products(device),
    )
    return _proven.setdefault(model, {}).setdefault(state, {})


def _default_sizes(stack: Stack, chunk: int | None, frugal: bool) -> Sizes:
    if {input_device(stack).type, *(weight.device.type for weight in stack.model.parameters())} - {"cpu", "meta"}:
        return Sizes(chunk or 8192, chunk or 4096, 1024)
    # Wider weights do not stay in a CPU's cache, and need more tokens at once to be worth reading.
    hidden = getattr(stack.config, "hidden_size", 0)
    narrow = int(np.clip(hidden // 256 * 64, 128, 512)) if frugal else 512
    return Sizes(chunk or 1024, chunk or narrow, 128)
