"""Finding a direction, its arithmetic, its files, and where it is taken or refused."""

import copy
import json
import pickle
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from support import (
    EXACT,
    HIDDEN,
    REPLIED,
    TURNS,
    changed,
    distributions_of,
    ids_of_turns,
    random_ids,
    states_of,
    tiny,
    worst,
    write_gguf,
)

import hookscope
from hookscope import Direction, HookscopeError

PROMPTS, LABELS = [[*random_ids(3 + n % 3, n), 9] for n in range(13)], list("aabbbcccccabc")


@pytest.fixture
def found(model):
    return hookscope.direction(hookscope.extract(model, PROMPTS), LABELS, toward="b")


def contrast(row_means):
    a, b, c = (row_means[[label == one for label in LABELS]].mean(0) for one in "abc")
    return b - (a + c) / 2


def test_it_is_the_difference_of_means_that_a_probe_gives_too(model, found):
    expected = contrast(torch.stack([states_of(model, ids)[-1] for ids in PROMPTS]))
    assert list(found) == [0, 1, 2, 3] and not found[0].any()  # all rows end alike
    assert worst(torch.stack([found[1], found[2], found[-1]]), expected[1:]) < EXACT
    of_probe = hookscope.probe(hookscope.extract(model, PROMPTS), LABELS).directions("b")
    assert (type(of_probe), of_probe.site, of_probe.depth) == (Direction, "resid", 3) and not of_probe[0].any()
    assert worst(of_probe[2], found[2]) < EXACT


def test_a_row_of_several_vectors_counts_once_without_its_first(model, monkeypatch):
    monkeypatch.setattr("hookscope.analysis.direction_finding.BATCH_BYTES", 3000)
    found = hookscope.direction(hookscope.extract(model, PROMPTS, tokens="all"), LABELS, "b", layers=[2])
    assert worst(found[2], contrast(torch.stack([states_of(model, ids)[1:, 2].mean(0) for ids in PROMPTS]))) < EXACT


def test_means_with_the_first_token_get_a_warning_where_it_does_not_cancel(model):
    with pytest.warns(hookscope.HookscopeWarning, match="after-first-mean") as caught:
        hookscope.direction(hookscope.extract(model, PROMPTS, tokens="mean"), LABELS, "b")
    assert caught[0].filename == __file__
    probe = hookscope.probe(hookscope.extract(model, PROMPTS, tokens="mean"), LABELS)
    for of_probe in probe.direction, probe.directions:
        with pytest.warns(hookscope.HookscopeWarning, match="after-first-mean") as caught:
            of_probe("b")
        assert [warning.filename for warning in caught] == [__file__]
    alike = [ids[:4] for ids in PROMPTS]
    found = hookscope.direction(hookscope.extract(model, alike, tokens="mean"), LABELS, "b")
    assert worst(found[2], contrast(torch.stack([states_of(model, ids)[:, 2].mean(0) for ids in alike]))) < EXACT


def test_its_arithmetic_keeps_its_place(found):
    for other in 2 * found, found * 2, np.float64(2) * found, -found / -0.5, pickle.loads(pickle.dumps(2 * found)):
        assert (other.site, other.depth) == ("resid", 3) and torch.equal(other[2], 2 * found[2])
    assert list(copy.deepcopy(found).at(range(1, 3))) == list(found.at("1-2")) == list(found.at([2, -3])) == [1, 2]
    with pytest.raises(KeyError, match=r"no vector for layer 1, only for \[2\]"):
        found.at(2).at(1)


def test_directions_are_compared_and_summed(found):
    assert found == found.copy() == dict(found) and sum([found, found]) == 2 * found
    assert all(found != other for other in (2 * found, found.at(2), Direction(found, "mlp"), None))
    assert found != dict.fromkeys(found, "a") and (Direction({1: found[1]}) + found).depth == 3
    with pytest.raises(HookscopeError, match="widths 32 and 1 at layer 2"):
        found + Direction({2: [1.0]})
    with pytest.raises(HookscopeError, match="of the site 'mlp'"):
        found |= Direction(found, "mlp")


def test_sums_and_joins_keep_the_site(model, found):
    of_mlp = Direction(found.at([1, 2]), "mlp")
    for joined in of_mlp.at(1) | of_mlp.at(2), Direction(of_mlp), 2 * of_mlp - of_mlp:
        assert (joined.site, joined.depth) == ("mlp", 3) and torch.equal(joined[2], found[2])
    with pytest.raises(HookscopeError, match="of the site 'resid'"):
        of_mlp + found
    assert "resid.0, attn.1-3" in repr(hookscope.project_out(model, of_mlp.at(2)))
    assert "project_out mlp.2," in repr(hookscope.project_out(model, of_mlp.at(2), site="mlp"))


def test_it_reads_and_has_a_lens(model, found, tokenizer):
    units = torch.stack([found[layer] / found[layer].norm() for layer in (1, 2, 3)])
    components = (states_of(model, ids_of_turns(tokenizer))[:, 1:] * units).sum(-1)
    turns = hookscope.read(model, [TURNS], 5 * found, "assistant-turns", tokenizer=tokenizer)
    assert turns.layers.tolist() == [1, 2, 3]
    assert turns.values == pytest.approx(np.stack([components[tokens].mean(0) for tokens in REPLIED]), abs=EXACT)
    (reply,) = hookscope.generate(model, PROMPTS[:1], 3, probes={"b": found.at([2])})
    along = states_of(model, PROMPTS[0] + reply.ids)[-4:-1, 2] @ units[1]
    assert reply.readings["b"][:, 0] == pytest.approx(along.numpy(), abs=EXACT)
    lens = hookscope.logit_lens(model, found)
    promoted = model.lm_head(model.model.norm(torch.stack([found[layer] for layer in lens.layers]))).topk(5).indices
    assert lens.layers == [1, 2, 3] and lens.top_ids[0].tolist() == promoted.tolist()


def test_a_vector_is_read_only_where_its_site_has_a_layer(model, found):
    lines = hookscope.read(model, PROMPTS[:1], found[2], "last", layer="all", site="mlp").frame()
    states = hookscope.extract(model, PROMPTS[:1], sites="mlp").tensor("mlp")[0]
    assert lines.layer.tolist() == [1, 2, 3]
    assert lines.value.to_numpy() == pytest.approx(states @ found[2] / found[2].norm(), abs=EXACT)
    with pytest.raises(HookscopeError, match="'mlp' has no layer 0"):
        hookscope.read(model, PROMPTS[:1], {0: found[2], 1: found[2]}, site="mlp")


def test_a_bare_vector_is_read_at_a_given_layer(model, found):
    expected = states_of(model, PROMPTS[0])[:, 1] @ found[2] / found[2].norm()
    for vector in found[2], found[2].numpy():
        assert hookscope.read(model, PROMPTS[:1], vector, layer=1).values[:, 0] == pytest.approx(expected, abs=EXACT)


def test_it_brings_its_layers_and_site_and_serves_a_sibling(model):
    found = hookscope.direction(hookscope.extract(model, PROMPTS, sites="mlp"), LABELS, "b").at([2])
    sibling = tiny(seed=1)
    with hookscope.steer(sibling, vector=found):
        steered = hookscope.extract(sibling, PROMPTS[:1]).layer(-1)[0]
    with changed(sibling.model.layers[1].mlp, 0, None, lambda states: states + found[2]):
        assert worst(steered, states_of(sibling, PROMPTS[0])[-1, -1]) < EXACT


USES = {
    "steer": lambda model, d, **how: hookscope.steer(model, vector=d, **how),
    "clamp": lambda model, d, **how: hookscope.clamp(model, d, high=1, **how),
    "project_out": hookscope.project_out,
    "read": lambda model, d, **how: hookscope.read(model, PROMPTS, d, **how),
    "lens": hookscope.logit_lens,
    "sweep": lambda model, d: hookscope.sweep(model, d, PROMPTS[:1], [[7]]),
    "generate": lambda model, d: hookscope.generate(model, PROMPTS[:1], 1, probes={"d": d}),
}


@pytest.mark.parametrize("use", USES)
def test_another_width_depth_or_site_is_refused(model, found, use):
    with pytest.raises(HookscopeError, match="width 32"):
        USES[use](tiny(hidden_size=48), found.at([2]))
    with pytest.raises(HookscopeError, match="model with 3 blocks, and this one has 4"):
        USES[use](tiny(num_hidden_layers=4), found.at([2]))
    if use in ("steer", "clamp", "project_out", "read"):
        with pytest.raises(HookscopeError, match="would be used at 'mlp'"):
            USES[use](model, found.at([2]), site="mlp")
    if use in ("project_out", "lens"):
        with pytest.raises(HookscopeError, match="'heads'"):
            USES[use](model, Direction({2: found[2]}, "heads"))
    if use != "steer":
        with pytest.raises(HookscopeError, match="there is no direction"):
            USES[use](model, found.at([0]))


def test_a_safetensors_file_keeps_all_and_shows_damage(found, tmp_path):
    Direction(found, "mlp", 3).save(path := tmp_path / "d.safetensors")
    back = hookscope.load_direction(path)
    assert (back.site, back.depth) == ("mlp", 3) and all(torch.equal(back[n], found[n]) for n in range(4))
    whole = path.read_bytes()
    for damaged in whole[:-1] + b"x", whole[:100], whole.replace(b"layer.1", b"layer.7"), pickle.dumps(dict(found)):
        path.write_bytes(damaged)
        with pytest.raises(HookscopeError, match="damaged"):
            hookscope.load_direction(path)
    with pytest.raises(HookscopeError, match="saved as .safetensors"):
        found.save(tmp_path / "d.pt")


def test_a_gguf_file_counts_blocks(found, tmp_path):
    found.at([2, 3]).save(path := tmp_path / "d.gguf")
    reader = gguf.GGUFReader(path)
    assert {one.name: one.data.tolist() for one in reader.tensors} == {
        f"direction.{n - 1}": found[n].tolist() for n in (2, 3)
    }
    names = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.fields[name].contents() for name in names] == ["controlvector", "llama", 2]
    assert (list(back := hookscope.load_direction(path)), back.depth) == ([2, 3], 3) and torch.equal(back[3], found[3])
    for refused, message in (found, "no place for layers 0 and 1"), (Direction({2: found[2]}, "mlp"), "only the site"):
        with pytest.raises(HookscopeError, match=message):
            refused.save(path)
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "controlvector")
    writer.add_tensor("direction.0", np.arange(HIDDEN, dtype=np.float16))
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    assert {n: one.tolist() for n, one in hookscope.load_direction(tmp_path / "theirs.gguf").items()} == {
        1: [*range(HIDDEN)]
    }
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(HookscopeError, match="is not a direction"):
            hookscope.load_direction(tmp_path / "cut.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("layer", [2, 3])
def test_llama_cpp_steers_the_same_layer(layer, tmp_path):
    """It needs llama-server on the PATH, as conda-forge's llama.cpp has it."""
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp is not installed")
    model, ids = tiny(hidden_size=128, intermediate_size=256), random_ids(12)
    vector = 12 * torch.randn(128)
    write_gguf(model, tmp_path / "model.gguf")
    Direction({layer: vector}).save(tmp_path / "d.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = program, "-m", tmp_path / "model.gguf", "--control-vector", tmp_path / "d.gguf", "--host", "127.0.0.1"
    asked = {"prompt": ids, "n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}  # whose text it can return
    request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(asked).encode())
    with subprocess.Popen([*words, "--port", str(port), "-ctk", "f32", "-ctv", "f32", "-fa", "off"]) as server:
        try:
            answer, deadline = None, time.monotonic() + 30
            while answer is None and time.monotonic() < deadline:
                time.sleep(0.2)
                with suppress(OSError):
                    answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
        finally:
            server.kill()
    theirs = answer["completion_probabilities"][0]["top_logprobs"]

    def agrees(at):
        with hookscope.steer(model, vector=Direction({at: vector})):
            ours = distributions_of(model, ids)[-1].topk(10)
        same = ours.indices.tolist() == [one["id"] for one in theirs]
        return same and ours.values.tolist() == pytest.approx([one["logprob"] for one in theirs], abs=1e-3)

    assert [at for at in range(4) if agrees(at)] == [layer]
