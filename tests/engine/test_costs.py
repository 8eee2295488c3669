"""Memory, host work and synchronisation, counted so that the machine does not matter."""

import weakref

import pytest
import torch
from support import random_ids, tiny, tokens_through
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hookscope
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call


class TensorBytes(TorchDispatchMode):
    """The most bytes that the tensors made inside it held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        given = {one.untyped_storage().data_ptr() for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)}
        for storage in (one.untyped_storage() for one in tree_leaves(output) if torch.is_tensor(one)):
            if storage.data_ptr() not in given | self.live.keys():
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr(), None)
                self.largest = max(self.largest, storage.nbytes())
        self.peak = max(self.peak, sum(self.live.values()))
        return output


def counted(work):
    work([5, 6, 7])  # the proof
    with torch.no_grad(), TensorBytes() as counter:
        work(random_ids(2000))
    return counter


def test_extract_holds_one_blocks_stream_keys_and_values():
    model = tiny(num_hidden_layers=6, hidden_size=128, intermediate_size=512, num_attention_heads=8)
    floor = 2000 * (128 + 2 * 32) * 4
    assert floor < counted(lambda ids: hookscope.extract(model, [ids], chunk_tokens=64)).peak < 1.7 * floor
    assert counted(lambda ids: hookscope.extract(model, [ids], plan="padded")).peak > 6 * floor


def test_score_holds_no_more_than_extract_and_the_answers_logits():
    model = tiny(vocab_size=2000)
    states = counted(lambda ids: hookscope.extract(model, [ids], chunk_tokens=64)).peak
    assert counted(lambda ids: hookscope.score(model, [ids], [[5] * 8], chunk_tokens=64)).peak < 1.3 * states


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_sinks_and_caps_never_hold_a_whole_tiles_scores(family, monkeypatch):
    monkeypatch.setattr(kernels, "on_cpu", lambda _: False)
    monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 1 << 16)
    model = tiny(family, "eager")
    largest = counted(lambda ids: hookscope.extract(model, [ids], plan="block-wise", chunk_tokens=500)).largest
    assert largest <= 500 * 1000 * 4  # one mask; a tile's scores have 4 heads and 2,000 keys


def test_the_site_attention_is_linear_in_the_prompt(model):
    found = counted(lambda ids: hookscope.extract(model, [ids], sites="attention", spans=[(1, 2)], chunk_tokens=64))
    assert found.peak < 2000 * 2000 / 2  # an eighth of one head's weights


@pytest.mark.parametrize(("length", "largest"), [(300, 600), (600, 128)])
def test_only_long_rows_get_small_chunks(model, length, largest):
    with tokens_through(model.model.layers[0].mlp) as seen:
        hookscope.extract(model, [random_ids(length, seed) for seed in range(2)])
    assert max(seen) == largest
