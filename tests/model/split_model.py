"""Run under torchrun by test_split.py: every call on a split model, against the plain forward of the whole one."""

import sys
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import (
    EXACT,
    HIDDEN,
    TASKS,
    alone,
    branching,
    changed,
    changed_input,
    greedy_by_hand,
    logprobs_of,
    outputs_of,
    padded,
    planted_rows,
    random_ids,
    worst,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import hookscope
from hookscope import HookscopeError

SAVED, FOLDER = map(Path, sys.argv[1:3])
PROMPTS, TOKENIZER = branching(), AutoTokenizer.from_pretrained(SAVED)
WHOLE = AutoModelForCausalLM.from_pretrained(SAVED)
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def both(call, model):
    return call(model), call(WHOLE)


@check
def states_in_one_run(model, out):
    acts = hookscope.extract(model, PROMPTS, out=out / "run", shard_rows=2, chunk_tokens=7)
    assert acts.manifest["plan"]["name"] == "block-wise" and worst(acts.tensor(), alone(WHOLE, PROMPTS)) < EXACT
    assert hookscope.extract(model, PROMPTS, out=out / "run", shard_rows=2).tensor().equal(acts.tensor())
    assert worst(hookscope.extract(model, PROMPTS, plan="padded").tensor(), acts.tensor()) < EXACT
    with pytest.raises(HookscopeError, match="different run"):
        hookscope.extract(model, PROMPTS[1:], out=out / "run", shard_rows=2)


@check
def units_and_sites(model, _out):
    sites = "attn,mlp,heads,neurons,final,attention,*.k_proj,*.down_proj:input"
    found, expected = both(
        lambda one: hookscope.extract(one, PROMPTS, sites=sites, spans=[(0, 1)] * len(PROMPTS)), model
    )
    assert max(worst(found.tensor(site), expected.tensor(site)) for site in expected.sites) < EXACT
    keys = outputs_of(WHOLE, PROMPTS[0], [WHOLE.model.layers[1].self_attn.k_proj])[-1, 0]
    assert worst(found.layer(2, "*.k_proj")[0], keys) < EXACT


@check
def edits(model, _out):
    for unit, columns in ("1.0", slice(0, 8)), ("1.3", slice(24, 32)):
        with hookscope.ablate(model, [unit]):
            found = hookscope.extract(model, PROMPTS).tensor()
        silence = lambda state, columns=columns: state.index_fill(1, torch.arange(HIDDEN)[columns], 0)  # noqa: E731
        with changed_input(WHOLE.model.layers[1].self_attn.o_proj, 0, None, silence):
            assert worst(found, alone(WHOLE, PROMPTS)) < EXACT
    vector = torch.linspace(-1, 1, HIDDEN)
    with hookscope.steer(model, layer=1, vector=vector), torch.no_grad(), hookscope.capture(model) as cap:
        model(**padded(PROMPTS))
    with changed(WHOLE.model.layers[0], 0, None, lambda state: state + vector):
        assert worst(cap.activations.tensor(), alone(WHOLE, PROMPTS)) < EXACT

    def blinded(one):
        with hookscope.knock_out(one, spans=(2, 5)):
            return hookscope.extract(one, [random_ids(9)]).tensor()

    assert worst(*both(blinded, model)) < EXACT


@check
def attention(model, _out):
    def edited(one):
        with hookscope.edit_attention(one, lambda scores: 3 * scores, spans=(2, 5), heads=["0.3", "1.0"]):
            own = one(torch.tensor([random_ids(9)])).logits.detach()
            return own, hookscope.attention(one, random_ids(9), ["1.3", "1.0"], "last:3").weights

    assert max(map(worst, *both(edited, model))) < EXACT


@check
def scores_and_replies(model, _out):
    found = hookscope.score(model, PROMPTS, [[7, 8]] * len(PROMPTS)).logprob
    assert found == pytest.approx([float(logprobs_of(WHOLE, ids, [7, 8]).sum()) for ids in PROMPTS], abs=EXACT)
    replies = hookscope.generate(model, PROMPTS, 4)
    assert [(one.ids, one.decoder) for one in replies] == [(greedy_by_hand(WHOLE, ids, 4), "tree") for ids in PROMPTS]
    drawn, ends = [None, None], lambda row, _token, _readings: row == dist.get_rank()
    dist.all_gather_object(
        drawn, [one.ids for one in hookscope.generate(model, PROMPTS, 4, temperature=1, on_token=ends)]
    )
    assert drawn[0] == drawn[1] and max(map(len, drawn[0][:2])) <= 1


@check
def every_token(model, _out):
    def values(one):
        vector = torch.linspace(-1, 1, HIDDEN)
        edits = hookscope.project_out(one, vector), hookscope.steer(one, layer=-1, vector=vector, site="final")
        kl = [value for edit in edits for value in hookscope.predict(one, PROMPTS[:2], versus=edit).kl]
        swept = hookscope.sweep(one, {1: vector}, PROMPTS[:2], [[7]] * 2).frame()
        top = hookscope.top_examples(one, PROMPTS[:2], ["1.3", "1.40"], k=1)
        return [*kl, *swept.effect, *top.values[:, 0], *hookscope.logit_lens(one, PROMPTS[1:2]).logprob.ravel()]

    found, expected = both(values, model)
    assert found == pytest.approx(expected, abs=EXACT)


@check
def gradients_and_what_rests_on_them(model, _out):
    answers, pair = [[7, 8]] * len(PROMPTS), (random_ids(9), random_ids(9, 1), [7])
    for plan in ("auto", "padded"):
        call = lambda one, plan=plan: hookscope.gradients(one, PROMPTS, answers, sites="resid,heads", plan=plan)  # noqa: E731
        found, expected = both(call, model)
        assert found.manifest["plan"]["name"] == ("block-wise" if plan == "auto" else "autograd")
        assert all(
            worst(found.tensor(site).flatten(1), expected.tensor(site).flatten(1)) < 1e-3 for site in found.sites
        )
    for method in ("patch", "gradient"):
        found, expected = both(
            lambda one, method=method: hookscope.trace(one, *pair, site="heads", method=method), model
        )
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-3)
    given = "Why?", "The owl is old. The fox is red. It rains.", "Owl."
    found, expected = both(lambda one: hookscope.attribute(one, *given, "estimate", tokenizer=TOKENIZER), model)
    assert found.scores == pytest.approx(expected.scores, abs=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


@check
def a_probe_of_the_whole_model(model, out):
    rows = planted_rows(12)
    acts = hookscope.extract(WHOLE, rows, tokenizer=TOKENIZER, tokens="all", layers=2)
    probe = hookscope.probe(acts, "label", method="mean")
    found = hookscope.scan(model, rows, probe, tokenizer=TOKENIZER, out=out / "scan")
    assert found.scores == pytest.approx(probe.logits(acts)[:, 1], abs=1e-2)
    last = hookscope.extract(WHOLE, PROMPTS)
    assert worst(*both(lambda one: hookscope.logit_lens(one, last, keep_logits=True).logits, model)) < EXACT


@check
def one_capture_and_one_study(model, out):
    with torch.no_grad(), hookscope.capture(model, out=out / "own"):
        model(**padded(PROMPTS))
    assert worst(hookscope.load(out / "own").tensor(), alone(WHOLE, PROMPTS)) < EXACT
    options = {"tokenizer": TOKENIZER, "max_new_tokens": 2, "report": False}
    found = hookscope.run_study(model, TASKS[:2], out=out / "study", **options)
    expected = hookscope.run_study(WHOLE, TASKS[:2], out=out / f"whole-{dist.get_rank()}", **options)
    assert found.answers.logprob.tolist() == pytest.approx(expected.answers.logprob.tolist(), abs=1e-3)


@check
def what_differs_between_processes(model, out):
    rank = dist.get_rank()
    for call in hookscope.extract, hookscope.generate:
        with pytest.raises(HookscopeError, match="were given different"):
            call(model, [random_ids(5 + rank)])
    with (
        pytest.raises(HookscopeError, match="different edits"),
        hookscope.steer(model, layer=1, vector=[rank] * HIDDEN),
    ):
        hookscope.extract(model, PROMPTS)
    for call in (
        lambda: hookscope.attention(model, [5, 6], f"1.{rank}"),
        lambda: hookscope.gradients(model, [[5, 6]], [[7 + rank]]),
        lambda: hookscope.logit_lens(model, hookscope.extract(WHOLE, [[5 + rank]])),
        lambda: hookscope.extract(model, PROMPTS, out=out / "of one" if rank else None),
        lambda: hookscope.generate(model, PROMPTS, stop="ab"[rank], tokenizer=TOKENIZER),
    ):
        with pytest.raises(HookscopeError, match="were given different"):
            call()
    with pytest.raises(HookscopeError, match="already holds"), hookscope.capture(model, out=out / "run"):
        pass
    with model.model.layers[0].register_forward_hook(lambda *_: None) if rank else nullcontext():
        assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(WHOLE, PROMPTS)) < EXACT
    with hookscope.edit(model, lambda states: states + rank, layer=1):
        assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(WHOLE, PROMPTS)) < EXACT


@check
def the_model_still_trains(model, _out):
    with torch.inference_mode():
        hookscope.extract(model, PROMPTS)
    ids = torch.tensor([random_ids(9)])
    for one in model, WHOLE:
        one(ids, labels=ids).loss.backward()
    found, expected = (one.model.layers[0].mlp.up_proj.weight.grad for one in (model, WHOLE))
    assert worst(found.full_tensor().flatten(), expected.flatten()) < 1e-3
    WHOLE.zero_grad()


def models_that_were_split_by_hand(out):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    grouped, by_torch = (AutoModelForCausalLM.from_pretrained(SAVED) for _ in range(2))
    fully_shard(list(grouped.model.layers[:2]))
    fully_shard(grouped)
    found, expected = both(lambda one: hookscope.gradients(one, PROMPTS[:1], [[7]]).tensor().flatten(), grouped)
    assert worst(found, expected) < 1e-3
    plan = {f"self_attn.{name}_proj": RowwiseParallel() if name == "o" else ColwiseParallel() for name in "qkvo"}
    for block in by_torch.model.layers:
        parallelize_module(block, dist.init_device_mesh("cpu", (2,)), plan)
    edits(by_torch, out)


def whole_models_share_a_run(out):
    """And a call that only one process makes does not wait for the other."""
    prompts, seen = [random_ids(40, n) for n in range(8)], []
    with WHOLE.model.layers[0].mlp.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[1])):
        dist.barrier()
        acts = hookscope.extract(WHOLE, prompts, out=out / "shared", shard_rows=1, overwrite=True)
    assert seen.count(40) == 4 and worst(acts.tensor(), alone(WHOLE, prompts)) < EXACT
    hookscope.store.pieces._GRACE = 0.1
    if dist.get_rank():
        assert worst(hookscope.extract(WHOLE, prompts, out=out / "alone", shard_rows=1).tensor(), acts.tensor()) < EXACT


if __name__ == "__main__":
    warnings.simplefilter("error", hookscope.HookscopeWarning)
    for name in sys.argv[3].split(","):
        split = AutoModelForCausalLM.from_pretrained(SAVED, distributed_config=DistributedConfig(**{f"{name}_size": 2}))
        for function in CHECKS:
            try:
                function(split, FOLDER / name)
            except Exception:
                print(f"FAILED {name} {function.__name__}\n{traceback.format_exc()[-1500:]}")
            else:
                print(f"passed {name} {function.__name__}")
    models_that_were_split_by_hand(FOLDER)
    whole_models_share_a_run(FOLDER)
    dist.barrier()
    dist.destroy_process_group()
