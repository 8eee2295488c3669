import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from support import (
    EXACT,
    REPLIED,
    TASKS,
    TURNS,
    blocks_of,
    changed,
    changed_input,
    chat_ids,
    distributions_of,
    greedy_by_hand,
    ids_of_turns,
    logprobs_of,
    read_csv,
    states_of,
    tiny,
    worst,
    write_lines,
)

import hookscope

TEXTS = [f"{n} is {'odd' if n % 2 else 'even'}" for n in range(12)]


@pytest.fixture
def recipe(monkeypatch, tmp_path, capsys):
    """Run a recipe as a script. Gives its variables and its lines of output, split into words."""

    def run(name, *words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        found = runpy.run_path(str(Path(__file__).parents[1] / "recipes" / f"{name}.py"))
        plt.close("all")
        assert (
            "out" not in found["args"]
            or Path(found["args"].out).is_dir()
            or Path(found["args"].out).stat().st_size > 5000
        )
        return found, [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


def reported_drift(study):
    rows = read_csv(study.report.with_name("drift.csv"))
    return [
        float(r["mean"]) for r in rows if (r["condition"], r["site"], r["metric"]) == ("context", "resid", "cosine")
    ]


def test_drift(recipe, study):
    _, lines = recipe("drift", study.report.parent, "--out", "drift.svg")
    assert [line[0] for line in lines] == ["context", "control", "steps"]
    assert list(map(float, lines[0][1:])) == pytest.approx(reported_drift(study), abs=1e-4)


def test_correctness(recipe, study):
    found, _ = recipe("correctness", study.report.parent, "--layer", 2)
    assert found["drift"].mean() == pytest.approx(reported_drift(study)[2], abs=1e-4)


def test_pca(recipe, study):
    _, lines = recipe("pca", study.report.parent)
    variances = np.linalg.eigvalsh(np.cov(study.activations.layer(3).numpy().T))[::-1]
    assert list(map(float, lines[-1])) == pytest.approx([3, *variances[:2] / variances.sum()], abs=1e-3)


def test_umap(recipe, study):
    _, lines = recipe("umap_layer", study.report.parent)
    assert float(lines[0][1]) > 0.8


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_logit_lens_ends_at_the_models_logits(recipe, tokenizer, tmp_path, family):
    model = tiny(
        family, **{"final_logit_softcapping": 1.0, "attn_logit_softcapping": None} if family == "gemma2" else {}
    )
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    hookscope.extract(tmp_path / "model", TEXTS, out=tmp_path / "run")
    found, lines = recipe("logit_lens", tmp_path / "run", "--row", 3, "--answer", "x")
    logits = model(**tokenizer(TEXTS[3], return_tensors="pt")).logits[0, -1].detach()
    assert worst(found["logits"][-1], logits) < EXACT
    assert int(lines[-1][3]) == 1 + logits.argsort(descending=True).tolist().index(tokenizer.encode("x")[-1])


def test_disagreement(recipe, model, saved, tokenizer, tmp_path):
    (base := tiny(seed=1)).save_pretrained(tmp_path / "base")
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": TURNS}])
    _, lines = recipe("disagreement", chats, "--model", saved, "--base", tmp_path / "base")
    first, second = (distributions_of(one, ids_of_turns(tokenizer)) for one in (model, base))
    replied = (first.exp() * (first - second)).sum(1)[np.ravel(REPLIED) - 1]
    assert float(lines[0][lines[0].index("{'assistant':") + 1][:-1]) == pytest.approx(float(replied.mean()), abs=0.006)


def test_cka_across_widths(recipe, model, tokenizer, tmp_path):
    def hsic(x, y):  # equation 5 of Song et al.
        k, m, n = x @ x.T, y @ y.T, len(x)
        k, m = k - np.diag(k.diagonal()), m - np.diag(m.diagonal())
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    runs = [
        hookscope.extract(one, TEXTS, tokenizer=tokenizer, out=tmp_path / name)
        for name, one in {"a": model, "b": tiny(hidden_size=48, num_hidden_layers=2)}.items()
    ]
    x, y = (run.layer(-1).double().numpy() for run in runs)
    found, _ = recipe("cka", tmp_path / "a", tmp_path / "b")
    assert found["cka"].shape == (4, 3)
    assert found["cka"][-1, -1] == pytest.approx(hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))


def test_heads(recipe, saved, tokenizer, tmp_path):
    context, question = "The owl is 20. The fox is 21.", "How old is the fox?"
    tasks = write_lines(tmp_path / "tasks.jsonl", [{"prompt": question, "context": context, "answer": "21"}])
    found, lines = recipe("heads", tasks, "--model", saved)
    ids, start = chat_ids(tokenizer, f"{context}\n\n{question}"), len("s[u]") + context.index(found["sources"][0])
    weights = torch.cat(tiny(attention="eager")(torch.tensor([ids]), output_attentions=True).attentions).detach()
    shares = weights[:, :, -1, start : start + len(found["sources"][0])].sum(-1)
    assert found["shares"] == pytest.approx(shares.numpy(), abs=EXACT)
    assert lines[1][0] == "{}.{}".format(*divmod(int(shares.argmax()), 4))


def test_name_movers(recipe, saved, model, tokenizer, monkeypatch):
    def of_two_pairs(model, *columns, against, real=hookscope.trace, **more):
        return real(model, *(column[:2] for column in columns), against=against[:2], **more)

    monkeypatch.setattr(hookscope, "trace", of_two_pairs)
    found, lines = recipe("name_movers", "--model", saved)
    assert len(set(found["sources"])) == 50 and lines[1][0] == found["traced"].top(1).unit[0]
    assert found["sources"][0] == "When Mary and John went to the store, John gave a drink to"
    assert (found["answers"][0], found["rivals"][0]) == (" Mary", " John") and ", Mary gave" in found["targets"][0]


def test_carriers(recipe, saved, model, tokenizer, tmp_path):
    rows = [task | {"context": f"{task['context']} Rain fell."} for task in TASKS[:4]]
    found, lines = recipe("carriers", write_lines(tmp_path / "tasks.jsonl", rows), "--model", saved, "--heads", 1)
    block, head = map(int, lines[1][0].split("."))
    mean, chosen, losses = found["means"].layer(block + 1, "heads").mean(0).flatten(), torch.arange(32) // 8 == head, []
    for task in found["testing"].itertuples():
        ids, answer = task.whole, task.answer
        with changed_input(
            blocks_of(model)[block].self_attn.o_proj, len(ids) - 1, None, lambda state: mean.where(chosen, state)
        ):
            ablated = logprobs_of(model, ids, answer).sum()
        losses.append(logprobs_of(model, ids, answer).sum() - ablated)
    assert found["losses"]["without the carriers"] == pytest.approx(losses, abs=EXACT)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "transfers to"), (1, "does NOT")])
def test_monitor(recipe, saved, tokenizer, model, tmp_path, shift, verdict):
    for name, start, wrong in ("fit", 0, 0), ("test", 50, shift):
        texts = [f"{start + n} {'?!'[n % 2]}" for n in range(20)]
        hookscope.extract(saved, texts, records=[{"loud": (n + wrong) % 2} for n in range(20)], out=tmp_path / name)
    found, lines = recipe("monitor", "fit", "test", "Hi!", "--label", "loud", "--stop-at", 0.5)
    assert " ".join(lines[3][2:4]) == verdict and float(lines[2][0]) == 1 - shift
    assert found["reply"].ids == greedy_by_hand(model, tokenizer.encode("Hi!"), 1)
    expected = found["probe"].probabilities(states_of(model, tokenizer.encode("Hi!"))[-1, found["probe"].layer])[1]
    assert float(lines[-2][0]) == pytest.approx(expected, abs=0.01)


def test_autoencoder(recipe, saved, tokenizer, model, tmp_path):
    acts = hookscope.extract(saved, TEXTS, tokens="all", out=tmp_path / "run")
    words = "--layer", 2, "--features", 64, "--k", 8, "--batch-size", 16, "--epochs", 40, "--out", "sae"
    found, lines = recipe("autoencoder", "run", *words)
    trained, ids, sae = found["trained"], tokenizer.encode(TEXTS[-1]), hookscope.load_autoencoder(tmp_path / "sae")
    assert (sae.site, sae.layer) == ("resid", 2) and worst(
        sae.reconstruct(acts.layer(2)), trained(acts.layer(2))
    ) < EXACT
    assert hookscope.read(saved, TEXTS[:-1], sae).explained_variance > 0.7
    with changed(blocks_of(model)[1], 1, None, trained):
        rebuilt = logprobs_of(model, ids[:1], ids[1:]).mean()
    assert float(lines[-2][-1]) == pytest.approx(logprobs_of(model, ids[:1], ids[1:]).mean() - rebuilt, abs=0.01)


def test_competition(recipe, model, saved, tokenizer, tmp_path):
    """With a factor of 1 the top tokens are the plain forward's."""
    texts = [f"{n} is {n * n}" for n in range(40)]
    tops = [greedy_by_hand(model, tokenizer.encode(text), 1, ends=()) for text in texts]
    rows = [
        {"prompt": text, "fact": tokenizer.decode(top), "counterfactual": "\0", "position": 2}
        for text, top in zip(texts, tops)
        if tokenizer.encode(tokenizer.decode(top))[1:] == top
    ]
    write_lines(tmp_path / "in.jsonl", rows)
    _, lines = recipe("competition", "in.jsonl", "--model", saved, "--heads", "0.1", "1.2", "--factors", 1, -50)
    assert lines[-2] == ["1", str(len(rows)), "0"] and int(lines[-1][1]) < len(rows)
