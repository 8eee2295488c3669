"""What `hookscope check` tries. A trial makes a public call, and says how the plain forward gives the same numbers.

To check one more call, add a function under `@trial`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import hookscope
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Tokens
from hookscope.core.rows import Row
from hookscope.core.sites import unit_name
from hookscope.engine import backward, gradient_estimate
from hookscope.engine.engine import Engine
from hookscope.engine.generation import generate_rows, greedy
from hookscope.engine.proof import PADDED, plain_states
from hookscope.hooks.harness import active_interventions
from hookscope.hooks.sites import Sites
from hookscope.hooks.units import named_heads
from hookscope.model.calls import input_device, logits_in, run_model
from hookscope.model.compat import transformers_api
from hookscope.model.loading import ModelSource

Ids = list[int]
Vectors = Mapping[Any, Tensor]  # each is [vectors, width]


@dataclass
class Subject:
    """The model under check. `options` go to every call that runs the engine."""

    source: ModelSource
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.stack, self.model = self.source.stack, self.source.stack.model
        self.middle = (self.stack.depth + 1) // 2
        self.on_cpu = input_device(self.stack).type == "cpu"

    def ids(self, count: int, seed: int = 0) -> Ids:
        """Random tokens, and fewer if the model cannot take that many."""
        count = max(1, min(count, (self.source.spec.context_length or 1 << 20) - 8))
        vocabulary = self.source.spec.vocabulary or 2
        return np.random.default_rng([seed, count]).integers(vocabulary // 8, max(vocabulary // 2, 2), count).tolist()

    def awkward(self) -> list[Ids]:
        """Prompts that share their start, lie within one another, repeat, or have a single token."""
        stem = self.ids(37)
        return [stem[:20] + self.ids(9), stem, stem[:20], self.ids(1), stem[:20], stem[:3] + self.ids(14)]

    def call(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return function(self.model, *args, **self.options | keywords)

    @contextmanager
    def plainly(self) -> Iterator[Engine]:
        with Engine.on(self.stack, PADDED) as engine:
            engine.reset_rope()
            yield engine

    def states(self, prompts: list[Ids], sites: Any = "resid", tokens: str = "last", layers: Any = None) -> Vectors:
        """Of each prompt alone, under the edits that the calling code has entered."""
        choice, chosen = Tokens.parse(tokens), Sites(self.stack, sites, layers)
        rows = [replace(Row.of(n, ids), wanted=choice.range_in_prompt(len(ids))) for n, ids in enumerate(prompts)]
        with self.plainly() as engine:
            engine.proof(chosen)
            return plain_states(engine.model, rows, chosen, active_interventions(self.stack), choice.pooled)

    def eager(self, ids: Ids, heads: int) -> Tensor:
        """The attention weights of all `heads`, block after block, [heads, tokens, tokens]."""
        with self.plainly() as engine, transformers_api.attention_replaced(self.stack.config, "eager"):
            given = run_model(self.stack, np.array([ids]), output_attentions=True).attentions
            weights = [engine.model.all_heads(one[0], 0).cpu() for one in given if one is not None]
        if sum(map(len, weights)) != heads:
            raise HookscopeError("The model's own forward gives no attention weights to compare with.")
        return torch.cat(weights)

    def logits(self, ids: Ids) -> Tensor:
        """[tokens, vocabulary]"""
        with torch.no_grad():
            logits = logits_in(run_model(self.stack, np.array([ids])))
        assert logits is not None, "a call that needs a head has refused the model before"
        return logits[0].cpu().double()

    def logprobs(self, prompt: Ids, answer: Ids) -> Tensor:
        return self.logits(prompt + answer[:-1])[len(prompt) - 1 :].log_softmax(1)[range(len(answer)), answer]


# What a call gave, and a function that gives the same by the plain forward. It is called before the trial goes on.
Comparisons = Iterator[tuple[Vectors, Callable[[], Vectors]]]
TRIALS: dict[tuple[str, str], Callable[[Subject], Comparisons]] = {}


def trial(call: str, case: str) -> Callable[[Callable[[Subject], Comparisons]], Callable[[Subject], Comparisons]]:
    return partial(TRIALS.setdefault, (call, case))


def _vectors(acts: hookscope.Activations) -> Vectors:
    return {(site, n): acts.layer(n, site=site).flatten(1) for site, layers in acts.sites.items() for n in layers}


def _extracted(subject: Subject, prompts: list[Ids], chunk_tokens: int | None = None, **what: Any) -> Comparisons:
    acts = subject.call(hookscope.extract, prompts, **what, **{"chunk_tokens": chunk_tokens} if chunk_tokens else {})
    yield _vectors(acts), partial(subject.states, prompts, **what)


@trial("extract", "awkward prompts")
def _awkward(subject: Subject) -> Comparisons:
    yield from _extracted(subject, subject.awkward())


@trial("extract", "branches at tile sizes")
def _masked_tiles(subject: Subject) -> Comparisons:
    """Kernels take queries in blocks of 32, 64 or 128, and treat a last block with one query apart."""
    for size in (33, 63, 64, 65, 127) if subject.on_cpu else (33, 63, 64, 65, 97, 127, 128, 129, 257, 1023):
        stem = subject.ids(size // 3)
        prompts = [stem + subject.ids(size // 3, 1), stem + subject.ids(size - 2 * (size // 3), 2)]
        yield from _extracted(subject, prompts, tokens="last:8")
    yield from _extracted(subject, [subject.ids(131)], tokens="last:65")  # which are the last block's only queries


@trial("extract", "long prompts in chunks")
def _chunks(subject: Subject) -> Comparisons:
    for length, chunk in [(129, 64), (513, 256)] if subject.on_cpu else [(129, 64), (513, 256), (4097, 2048)]:
        stem = subject.ids(length)
        prompts = [stem[:-33] + subject.ids(32), stem] if length < 200 else [stem]
        yield from _extracted(subject, prompts, chunk, tokens="last:4")


@trial("extract", "means, and the last norm")
def _means(subject: Subject) -> Comparisons:
    yield from _extracted(subject, subject.awkward()[:2], tokens="mean", sites="resid,final")


@trial("extract", "sites attn and mlp")
def _branches(subject: Subject) -> Comparisons:
    yield from _extracted(subject, subject.awkward()[:2], sites="attn,mlp")


@trial("extract", "sites heads and neurons")
def _units(subject: Subject) -> Comparisons:
    yield from _extracted(subject, subject.awkward()[:2], sites="heads,neurons")


@trial("extract", "site attention")
def _attention(subject: Subject) -> Comparisons:
    prompts = subject.awkward()[:2]
    acts = subject.call(hookscope.extract, prompts, sites="attention", spans=[(0, 15)] * 2)

    def plain() -> Vectors:
        heads = acts.tensor("attention")[0].numel()
        return {"shares": torch.stack([subject.eager(ids, heads)[:, -1, :15].sum(1) for ids in prompts])}

    yield {"shares": acts.tensor("attention").flatten(1)}, plain


@trial("capture", "a padded batch")
def _capture(subject: Subject) -> Comparisons:
    prompts = subject.awkward()[:3]
    lengths = np.array([len(ids) for ids in prompts])
    batch = np.stack([np.pad(ids, (0, lengths.max() - len(ids)), "edge") for ids in prompts])
    with torch.no_grad(), hookscope.capture(subject.model, blocks=subject.stack.blocks) as cap:
        run_model(subject.stack, batch, np.arange(lengths.max()) < lengths[:, None])
    yield _vectors(cap.activations), partial(subject.states, prompts)


@trial("score", "awkward prompts")
def _score(subject: Subject) -> Comparisons:
    prompts = subject.awkward()
    answers = [subject.ids(3, n) for n in range(len(prompts))]
    found = torch.from_numpy(np.stack(subject.call(hookscope.score, prompts, answers).per_token))
    yield {"logprobs": found}, lambda: {"logprobs": torch.stack(list(map(subject.logprobs, prompts, answers)))}


@trial("generate", "the logits of each step")
def _generate(subject: Subject) -> Comparisons:
    """`generate` gives only tokens. So its loop runs once more, for the logits that it chooses from."""
    prompts, steps = [subject.ids(29) + subject.ids(n) for n in (1, 5, 34)], 6
    replies = subject.call(hookscope.generate, prompts, steps)
    seen: list[list[Tensor]] = [[] for _ in prompts]

    def follow_replies(logits: Tensor, rows: list[Row]) -> Tensor:
        tokens = greedy(logits, rows)
        for n, row in enumerate(rows):
            said = replies[row.number].ids[len(seen[row.number]) :]
            tokens[n] = said[0] if said else tokens[n]
            seen[row.number].append(logits[n].cpu())
        return tokens

    with Engine.on(subject.stack, subject.options["plan"], subject.options["chunk_tokens"]) as engine:
        rows = [Row.of(n, ids) for n, ids in enumerate(prompts)]
        said = [one.ids for one in generate_rows(engine, rows, steps, (), choose=follow_replies)]
    found = torch.stack([logits for row in seen for logits in row])

    def plain() -> Vectors:
        logits = torch.cat([subject.logits(ids + new[:-1])[len(ids) - 1 :] for ids, new in zip(prompts, said)])
        return {"logits": logits, "of the chosen": (logits.amax(1) - logits.mean(1))[:, None]}

    chosen = found[range(len(found)), [token for ids in said for token in ids]]
    yield {"logits": found, "of the chosen": (chosen.double() - found.double().mean(1))[:, None]}, plain


def _under(subject: Subject, edit: Callable[..., AbstractContextManager], **how: Any) -> Comparisons:
    stem = subject.ids(22)
    with edit(subject.model, blocks=subject.stack.blocks, **how):
        yield from _extracted(subject, [stem + subject.ids(21), stem + subject.ids(22, 1)], tokens="last:4")


def _state(subject: Subject) -> Tensor:
    return subject.states([subject.ids(5)], layers=[subject.middle])["resid", subject.middle][0]


@trial("steer", "every token")
def _steer(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.steer, layer=subject.middle, vector=_state(subject), scale=0.5)


@trial("patch", "a span")
def _patch(subject: Subject) -> Comparisons:
    where = {"layer": subject.middle, "tokens": "span", "spans": (15, 25)}
    yield from _under(subject, hookscope.patch, state=_state(subject), **where)


@trial("edit", "a function of the states")
def _edit(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.edit, function=lambda states: states / 2, layer=subject.middle)


@trial("project_out", "all that is written")
def _project_out(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.project_out, vector=_state(subject))


@trial("ablate", "a head")
def _ablate(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.ablate, units=[f"{subject.stack.depth - 1}.0"])


@trial("knock_out", "a span")
def _knock_out(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.knock_out, spans=(2, 18))


@trial("knock_out", "one head")
def _knock_out_head(subject: Subject) -> Comparisons:
    yield from _under(subject, hookscope.knock_out, spans=(2, 18), heads=_some_heads(subject))


@trial("edit_attention", "the last tokens' scores")
def _edit_attention(subject: Subject) -> Comparisons:
    where = {"spans": (2, 18), "heads": _some_heads(subject), "tokens": "last:9"}
    yield from _under(subject, hookscope.edit_attention, function=lambda scores: 2 * scores + 1, **where)


def _some_heads(subject: Subject) -> list[str]:
    return [unit_name(min(named_heads(subject.stack, None)), 0)]


@trial("attention", "all heads, in chunks")
def _patterns(subject: Subject) -> Comparisons:
    ids = subject.ids(65)
    found = subject.call(hookscope.attention, ids, tokens="last:33", chunk_tokens=48).weights
    yield {"weights": found.flatten(0, 1)}, lambda: {"weights": subject.eager(ids, len(found))[:, -33:].flatten(0, 1)}


@trial("gradients", "two chunks, with rivals")
def _gradients(subject: Subject) -> Comparisons:
    """The padded plan is plain autograd."""
    given = [subject.ids(65), subject.ids(7)], [subject.ids(2)] * 2, [subject.ids(1)] * 2

    def gradients(**options: Any) -> Vectors:
        return _vectors(subject.call(hookscope.gradients, *given, tokens="mean", **options))

    yield gradients(chunk_tokens=48), partial(gradients, plan=PADDED)


@trial("logit_lens", "the last layer")
def _lens(subject: Subject) -> Comparisons:
    prompts = subject.awkward()[:2]
    acts = subject.call(hookscope.extract, prompts, layers=[-1])
    found = subject.call(hookscope.logit_lens, acts, keep_logits=True).logits[:, 0]
    yield {"logits": found}, lambda: {"logits": torch.stack([subject.logits(ids)[-1] for ids in prompts])}


@trial("predict", "every token, versus an edit")
def _predict(subject: Subject) -> Comparisons:
    prompts, blocks = subject.awkward()[:2], subject.stack.blocks
    edit = hookscope.steer(subject.model, layer=subject.middle, vector=_state(subject), scale=0.5, blocks=blocks)
    found = subject.call(hookscope.predict, prompts, "after-first", versus=edit)

    def plain() -> Vectors:
        own = torch.cat([subject.logprobs(ids[:1], ids[1:]) for ids in prompts])
        with edit:
            return {"logprobs": torch.stack([own, torch.cat([subject.logprobs(ids[:1], ids[1:]) for ids in prompts])])}

    yield {"logprobs": torch.from_numpy(np.stack([found.logprob, found.logprob_versus]))}, plain


@trial("read", "a function of the states")
def _read(subject: Subject) -> Comparisons:
    prompts, key = subject.awkward()[:3], ("resid", subject.middle)
    found = torch.from_numpy(subject.call(hookscope.read, prompts, torch.neg, layer=subject.middle).values)
    yield {key: found}, lambda: {key: -subject.states(prompts, tokens="all", layers=[subject.middle])[key]}


@trial("trace", "the last three tokens")
def _trace(subject: Subject) -> Comparisons:
    source, target, answer, layer = subject.ids(12), subject.ids(12, 1), subject.ids(2), subject.middle
    found = subject.call(hookscope.trace, source, target, answer, "last:3", layers=[layer])
    donors = subject.states([source], tokens="last:3", layers=[layer])["resid", layer]

    def patched(position: int, state: Tensor) -> Tensor:
        where = {"layer": layer, "tokens": "span", "spans": (position, position + 1), "blocks": subject.stack.blocks}
        with hookscope.patch(subject.model, state=state, **where):  # type: ignore[arg-type]
            return subject.logprobs(target, answer).sum()

    yield (
        {"logprobs": torch.from_numpy(found.logprob)},
        lambda: {"logprobs": torch.stack(list(map(patched, found.positions, donors)))[None]},
    )


@trial("attribute", "deleting each source")
def _attribute(subject: Subject) -> Comparisons:
    sources, question = ["The ferry leaves at noon.", "Gulls nest there.", "It is red."], "When does it leave?"
    tokenizer, answer = subject.source.tokenizer, subject.ids(3)
    given = {"tokenizer": tokenizer, "chat": False, "method": "delete", "sources": sources, "answer": answer}
    prompt = " ".join([*sources, question])
    found = subject.call(hookscope.attribute, prompt, **given)
    without = [tokenizer.encode(prompt.replace(source, "")) for source in sources]
    yield (
        {"logprobs": torch.from_numpy(found.logprob - found.scores)[None]},
        lambda: {"logprobs": torch.stack([subject.logprobs(ids, answer).sum() for ids in without])[None]},
    )


@trial("attribute", "estimating by the gradient")
def _screen(subject: Subject) -> Comparisons:
    """The estimate is no exact number. What is compared with autograd is the gradient behind it."""
    with Engine.on(subject.stack, subject.options["plan"], subject.options["chunk_tokens"]) as engine:
        if reason := backward.obstacle(engine):
            raise HookscopeError(f"attribute estimates in a slower way, since {reason}.")
        ours, theirs = gradient_estimate.beside_autograd(engine)
    yield {"gradient": ours[None]}, lambda: {"gradient": theirs[None]}
