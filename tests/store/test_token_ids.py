import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import branching, padded

import hookscope

PROMPTS = branching()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("tokens", "part"), [("all", slice(None)), ("last:4", slice(-4, None)), ("span", slice(1))])
def test_each_vector_has_its_token(model, tmp_path, tokens, part, stored):
    options = {"tokens": tokens, "spans": [(0, 1)] * 7 if tokens == "span" else None}
    extracted = hookscope.extract(model, PROMPTS, shard_rows=3, out=tmp_path / "a" if stored else None, **options)
    with hookscope.capture(model, out=tmp_path / "b" if stored else None, **options) as cap:
        model(**padded(PROMPTS[:4], "left"))
        model(**padded(PROMPTS[4:]))
    for acts in extracted, cap.activations:
        assert acts.token_ids.tolist() == [token for prompt in PROMPTS for token in prompt[part]]
        assert acts.layer(0).equal(model.get_input_embeddings()(acts.token_ids))


def test_ids_follow_select_save_and_export(cli, model, tmp_path):
    hookscope.extract(model, PROMPTS, tokens="all", shard_rows=2).select([6, 1]).save(tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "all.safetensors")
    for ids in hookscope.load(tmp_path / "run").token_ids, load_file(tmp_path / "all.safetensors")["token_ids"]:
        assert ids.dtype == torch.int64 and ids.tolist() == PROMPTS[6] + PROMPTS[1]


def test_ids_that_are_not_known(cli, model, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", tmp_path / "old")
    cli("export", old, "--out", tmp_path / "all.safetensors")
    with hookscope.capture(model, tokens="all") as cap:
        model(torch.tensor([[5, 6]]))
        model(inputs_embeds=torch.ones(1, 2, 32))
    for acts in hookscope.load(old), cap.activations, hookscope.extract(model, PROMPTS):
        assert acts.token_ids is None
