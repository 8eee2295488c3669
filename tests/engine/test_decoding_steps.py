"""What a step of decoding issues, and both of the tree decoder's ways to attend."""

from collections import Counter

import pytest
import torch
from support import greedy_by_hand, padded, random_ids, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import hookscope
from hookscope.engine import tree_decoder
from hookscope.model.compat import torch_api
from hookscope.text import replies


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


def in_32_steps(generate):
    generate(2)
    with Counting() as few:
        generate(2)
    with Counting() as many:
        generate(34)
    return many.counts - few.counts


@pytest.mark.parametrize("lengths", [[9], [9, 9, 9], [5, 9, 14]])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_step_issues_no_more_than_transformers_and_waits_once(lengths, sampled, monkeypatch):
    model, prompts = tiny(num_hidden_layers=8), [random_ids(length, n) for n, length in enumerate(lengths)]
    model.generation_config.eos_token_id, batch = None, padded(prompts, "left")
    theirs = in_32_steps(lambda count: model.generate(**batch, max_new_tokens=count, do_sample=sampled, top_k=None))
    copies, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor.shape) or cpu(tensor))
    ours = in_32_steps(
        lambda count: copies.clear() or hookscope.generate(model, prompts, count, temperature=int(sampled))
    )
    assert ours.total() <= theirs.total()
    assert not ours["_local_scalar_dense.default"] and not ours["nonzero.default"]
    assert copies[-33:] == [(len(prompts), 2)] * 33


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("held_once", [False, True])
def test_long_replies_with_shared_keys_held_once_or_copied(family, held_once, monkeypatch):
    monkeypatch.setattr(tree_decoder, "SHARED_ON_CPU", 0 if held_once else 1 << 30)
    model, prompts = tiny(family), [random_ids(20) + random_ids(n, n) for n in (1, 7, 4)]
    model.generation_config.eos_token_id, limits, made = None, [5, 36, 40], Counter()

    def ends(row, _token, _readings):
        made[row] += 1
        return made[row] == limits[row]

    found = hookscope.generate(model, prompts, 40, on_token=ends)
    expected = [greedy_by_hand(model, ids, limit, ends=()) for ids, limit in zip(prompts, limits)]
    assert [reply.ids for reply in found] == expected and {reply.decoder for reply in found} == {"tree"}


def test_only_a_replys_end_is_searched_for_a_stop(model, tokenizer, monkeypatch):
    model.generation_config.eos_token_id, lengths, decoded = None, [], replies.decoded
    monkeypatch.setattr(
        replies, "decoded", lambda own, ids, *more: lengths.append(len(ids)) or decoded(own, ids, *more)
    )
    hookscope.generate(model, ["a"], 150, stop="never said", tokenizer=tokenizer)
    assert sum(length > 64 for length in lengths) <= 2 < len(lengths) / 100


def test_the_causal_bias_under_a_flop_counter():
    query, keys = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    attend = torch.nn.functional.scaled_dot_product_attention
    with FlopCounterMode(display=False):
        found = attend(query, keys, keys, torch_api.causal_to_the_end(3, 7))
    assert torch.allclose(found, attend(query, keys, keys, torch.ones(3, 7, dtype=torch.bool).tril(4)))
