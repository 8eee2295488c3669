"""Each finding's numbers against planted states and replies, whose true figures are known."""

import json
import re
import shutil

import msgspec
import numpy as np
import pytest
from scipy.stats import spearmanr, zscore
from support import byte_tokenizer, tiny

import hookscope
from hookscope.analysis.validation import CrossValidation
from hookscope.apps.study import result
from hookscope.apps.study.findings import all_findings
from hookscope.apps.study.findings.compared import compared_findings
from hookscope.apps.study.report_plots import comparison_plots, study_plots
from hookscope.apps.study.tables import probes_table

COUNT, WIDTH = 40, 12
TASKS = [
    {"task": f"t{n}", "prompt": f"Q{n}?", "context": f"C{n}.", "answer": "z", "kind": "sums" if n >= 14 else "reading"}
    for n in range(COUNT)
]
CONDITIONS = ("bare", "context", "control", "control2")
AXES = np.eye(WIDTH)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A study for each of two depths."""
    settings = {"tokenizer": byte_tokenizer(), "max_new_tokens": 0, "report": False, "sites": "resid"}
    return {
        n: hookscope.run_study(tiny(num_hidden_layers=n), TASKS, out=tmp_path_factory.mktemp("run"), **settings).folder
        for n in (2, 4)
    }


@pytest.fixture
def plant(runs, tmp_path, monkeypatch):
    """`states(layer)` gives each condition's [tasks, width]. Each keyword has a field of the answers by condition."""
    planted = {}

    def read_vectors(acts, key, rows=None):
        vectors = planted[acts.manifest["model"]["depth"]][key[1]]
        return vectors if rows is None else vectors[rows]

    def study(states=None, depth=4, causal=None, **fields):
        run = shutil.copytree(runs[depth], tmp_path / str(len(list(tmp_path.iterdir()))))
        layers = [(states or noise)(layer) for layer in range(depth + 1)]
        planted[depth] = [np.stack([one[name] for name in CONDITIONS], 1).reshape(-1, WIDTH) for one in layers]
        answers = json.loads((run / "answers.json").read_text()) | {"max_new_tokens": 24}
        for row in answers["rows"]:
            n = int(row["task"][1:])
            row |= {name: own[row["condition"]][n] for name, own in fields.items() if row["condition"] in own}
            if "outcome" in fields:
                row["outcome"] = row["outcome"] or "wrong"
                row |= {"answer": "", "correct": row["outcome"] == "right"}
        (run / "answers.json").write_text(json.dumps(answers))
        if causal:
            (run / "causal.json").write_text(json.dumps(causal))
        return hookscope.load_study(run).result

    monkeypatch.setattr(result, "read_vectors", read_vectors)
    return study


def noise(layer):
    return dict(zip(CONDITIONS, np.random.default_rng(layer).normal(size=(4, COUNT, WIDTH))))


def turned(context, control=10.0, control2=None):
    """States at these angles from the bare one, each in a plane of its own."""
    angles = zip(CONDITIONS, (0, context, control, control if control2 is None else control2), AXES)
    radians = [(name, np.radians(np.broadcast_to(angle, COUNT))[:, None], axis) for name, angle, axis in angles]
    return {name: np.cos(angle) * AXES[0] + np.sin(angle) * axis for name, angle, axis in radians}


def marks(right, unclear=()):
    return ["right" if n in right else "unclear" if n in unclear else "wrong" for n in range(COUNT)]


def numbers(text):
    """The figures of a finding in their order, without the level of its intervals."""
    return [float(one) for one in re.findall(r"(?<![\w.])[-+]?\d+(?:\.\d+)?", text.replace("95% interval", ""))]


def has(text, *figures):
    """Whether these figures follow each other in the text."""
    found = numbers(text)
    return any(found[n : n + len(figures)] == list(figures) for n in range(len(found)))


def test_angles_are_compared_as_angles(plant):
    found = all_findings(plant(lambda layer: turned([0, 5, 40, 20, 30][layer], [80, 70, 50, 1, 1][layer])))["how_much"]
    assert numbers(found.plain) == [40, 2, 50, 125]
    assert has(found.detail, 0.234, 0.234, 0.234, 0.357)


def test_a_falling_curve_is_said_to_fall(plant):
    distances = [0.5, 0.49, 0.1, 0.104, 0.03]
    study = plant(lambda layer: turned(np.degrees(np.arccos(1 - distances[layer]))))
    found, drawn = all_findings(study), study_plots(study)["plots"][0]["curves"][0]
    assert numbers(found["where"].plain) == [0, 0.5]
    assert drawn["points"][drawn["mean"].argmax()] == "0" and has(found["how_much"].plain, 60, 0)
    assert has(found["where"].detail, 0.5, 0, 0.03, 4) and has(found["where"].detail, 0.49, 1, 0.1, 2)
    assert "falls" in found["where"].detail
    assert "from tokens and positions alone" in found["where"].detail and "rises" not in found["where"].text


def test_the_size_of_an_effect_is_that_of_the_layers_where_it_is_clear(plant):
    def states(layer):  # at layer 0 two tasks lie far out, which gives a large mean and no evidence
        return turned({0: np.where(np.arange(COUNT) < 2, 180, 0), 2: 10, 3: 15}.get(layer, 0), 0)

    study = plant(states)
    found, oddness = all_findings(study)["odd_one_out"], study.oddness().estimate.mean
    assert oddness.argmax() == 0 and numbers(found.plain) == [2, 3]
    assert has(found.detail, round(1 - np.cos(np.radians(15)), 4), 3, 0.001)


def test_a_gain_from_one_kind_is_said_to_be_so(plant):
    outcome = {"bare": marks(range(14, 23)), "context": marks([*range(14), *range(14, 22)])}
    found = all_findings(plant(outcome=outcome, logprob=dict.fromkeys(CONDITIONS, [-1] * COUNT)))["helps"]
    assert numbers(found.plain) == [22, 40, 9, 40, 0, 14, 14, 9, 8, 26]
    assert found.plain.startswith("Yes") and "The change comes" in found.plain and "reading" in found.plain
    assert has(found.detail, 32) and has(found.detail, 0, 14, 14, 9, 8, 26)
    assert "The change comes" not in all_findings(plant(outcome={"context": marks(range(0, 40, 2))}))["helps"].plain


def test_no_right_reply_is_no_certainty_and_a_clear_gain_is_still_told(plant):
    logprob = {"bare": [-9.0] * COUNT, "context": [-9 + np.log(20)] * COUNT}
    study = plant(outcome={}, logprob=logprob, cut_off={"bare": [True] * COUNT})
    change, found = study.replies.change("context"), all_findings(study)["helps"]
    assert (change.accuracy.in_full, change.accuracy_change.interval) == ("0% (95% interval 0% to 9%)", "-7 to +7")
    assert found.plain.startswith("These tasks do not settle it") and has(found.plain, 20)
    compared = compared_findings({"a": study, "b": study})["helps"]
    assert has(compared.text, 40, 120, 24) and has(compared.lines["b"], 3)


def test_unclear_replies_are_counted_and_left_out_of_the_tests(plant):
    """They have the most drift of all, so as wrong replies they would hide the link."""
    angles, right, unclear = np.linspace(5, 80, COUNT), [*range(7, 12), *range(23, 32)], [12, 13, *range(32, COUNT)]
    study = plant(lambda layer: turned(angles if layer == 3 else 5), outcome={"context": marks(right, unclear)})
    found = all_findings(study)
    assert found["being_right"].plain.startswith("More drift")
    assert has(found["being_right"].plain, 3, 0.001, 30)
    assert has(found["being_right"].detail, 14, 16, 10)
    assert has(found["helps"].text, 10, 120) and has(found["helps"].plain, 14, 40)
    assert study.probes.replies == 30


def test_drift_is_related_to_the_margin_where_no_reply_was_made(plant):
    rng = np.random.default_rng(0)
    angles = rng.uniform(5, 80, COUNT)
    margin = -angles + rng.normal(0, 15, COUNT)
    study = plant(lambda layer: turned(angles if layer == 2 else 5), margin={"context": margin.tolist()})
    study.kinds[:] = 0
    said = all_findings(study)["being_right"].plain
    assert said.startswith("Less drift") and "margin" in said and has(said, round(spearmanr(angles, margin)[0], 2), 2)


def with_signal(size, conditions):
    def states(layer):
        found = noise(layer) | ({"bare": np.ones((COUNT, WIDTH))} if conditions == ["context"] else {})
        for name in conditions:
            found[name][::2, :6] += size * (layer == 3)
        return found

    return states


@pytest.mark.parametrize(
    ("conditions", "start", "adds"),
    [
        ((), "No evidence", None),
        (["context"], "A probe", True),
        (["context", "bare"], "A probe", False),
    ],
)
def test_the_probes_sentence_table_and_plot_have_the_same_numbers(plant, conditions, start, adds):
    study = plant(with_signal(30, conditions), outcome={"context": marks(range(0, COUNT, 2))})
    found, table = all_findings(study)["probe"], probes_table(study)
    (plot,) = (plot for plot in study_plots(study)["plots"] if plot["section"] == "probes")
    assert found.plain.startswith(start) and ("the context adds to them" in found.detail) == bool(adds)
    for curve, said in zip(plot["curves"], (found.plain, found.detail)):
        own = table[table.reads == curve["name"]]
        best = own.loc[own.auroc.idxmax()]
        assert own.auroc.tolist() == curve["mean"].tolist() and (best.auroc == 1) == (curve["name"] in conditions)
        assert has(said, *(float(f"{value:.2f}") for value in (best.auroc, best.low, best.high)), int(best.layer))
        assert (curve["low"] > 0.5).tolist() == [0, 0, 0, curve["name"] in conditions, 0]
    assert f"lengths alone {table.auroc.iloc[-1]:.2f}" in found.detail and plot["levels"][0][1] == table.auroc.iloc[-1]


def test_the_probe_names_no_number_of_tasks(plant):
    """Its error in a small study says little of a large one's. On noise, 48 tasks would ask for far more than 480."""
    found = all_findings(plant(outcome={"context": marks(range(0, COUNT, 2))}))["probe"]
    assert re.search(r"These 40 tasks could have missed an AUROC of (any size|up to [\d.]+)\. ", found.detail)
    assert "would show" not in found.text


def test_a_layer_whose_states_are_all_equal_is_never_the_best(plant):
    """At the other layers, the states of each fold go against the rest's, so that probes do worse than guessing."""
    equal, right = dict.fromkeys(CONDITIONS, np.ones((COUNT, WIDTH))), np.arange(COUNT) % 2 == 0
    outcome = {"context": marks(np.flatnonzero(right))}
    folds = CrossValidation(right, np.arange(COUNT), 0, numeric=True).folds
    misleading = np.zeros((COUNT, WIDTH))
    for (_, test), angle in zip(folds, np.arange(5) * 2 * np.pi / 5):
        misleading[test, :2] = np.outer(2 * right[test] - 1, [np.cos(angle), np.sin(angle)])
    study = plant(lambda layer: equal | ({"context": misleading} if layer else {}), outcome=outcome)
    found, table = all_findings(study)["probe"], probes_table(study)
    own = table[table.reads == "context"]
    assert "layer 0" not in found.text and "The bare questions' states are all alike" in found.detail
    assert own.layer.tolist() == [1, 2, 3, 4] and own.auroc.max() < 0.5 and "bare" not in set(table.reads)
    assert f"its best AUROC is {own.auroc.max():.2f}" in found.plain
    (plot,) = (plot for plot in study_plots(study)["plots"] if plot["section"] == "probes")
    assert [curve["points"] for curve in plot["curves"]] == [[*"1234"]]

    unmoved = plant(lambda _: equal, outcome=outcome)
    found = all_findings(unmoved) | {"compared": compared_findings({"a": unmoved, "b": study})["probe"]}
    assert found["probe"].plain.startswith("There is no probe") and probes_table(unmoved) is None
    assert not any("layer 0" in one.text for name, one in found.items() if name != "compared")
    assert comparison_plots({"a": unmoved, "b": study})[-1]["title"] == "A probe on the state: context"


def test_each_plot_of_drift_has_its_peak_named_with_metric_and_site(model, tokenizer, tmp_path):
    settings = {"tokenizer": tokenizer, "max_new_tokens": 0, "report": False, "sites": "resid,mlp"}
    study = hookscope.run_study(model, TASKS[:4], out=tmp_path, **settings)
    said, acts = study.findings["Where does it change them most?"], study.activations
    for site, name in ("resid", "the residual stream"), ("mlp", "mlp"):
        layers = acts.layers_of(site)
        bare, context = (
            np.stack([acts.select(condition=one).layer(layer, site=site) for layer in layers]).astype(float)
            for one in ("bare", "context")
        )
        size, new_size, shift = (np.linalg.norm(one, axis=-1) for one in (bare, context, context - bare))
        cosine = 1 - (bare * context).sum(-1) / size / new_size
        for metric, values in ("cosine", cosine.mean(1)), ("relative L2", (shift / size).mean(1)):
            peak = f"layer {layers[values.argmax()]} of {name}, where it is {values.max():.3g}."
            assert f"The {metric} distance is largest at {peak}" in said
    titles = [plot["title"] for plot in study_plots(study.result)["plots"] if plot["section"] == "drift"]
    assert said.count("is largest at") == len(titles) == 6 and titles[0] == "Cosine distance, at resid"


def test_each_finding_that_counts_replies_says_how_many_were_cut_off(plant):
    cut_off = {"bare": [n < 3 for n in range(COUNT)], "context": [n >= 30 for n in range(COUNT)]}
    found = all_findings(plant(outcome={"context": marks(range(0, 30, 2), range(32, COUNT))}, cut_off=cut_off))
    assert numbers(found["helps"].cautions[0])[:4] == [13, 120, 24, 8]
    for name in "being_right", "probe":
        assert numbers(found[name].cautions[0])[:4] == [10, 40, 24, 8]


@pytest.mark.parametrize(
    ("field", "caution"),
    [
        ({"shipped_controls": 7}, "For 7 of 40 tasks"),
        ({"own_controls": 3}, "3 of 40 tasks"),
        ({"default_context": "C39."}, "1 of 40 tasks"),
    ],
)
def test_a_comparison_keeps_each_models_caveats(plant, field, caution):
    study = plant()
    study.setup = msgspec.structs.replace(study.setup, **field)
    assert caution in " ".join(one.text for one in all_findings(study).values())
    compared = " ".join(one.text for one in compared_findings({"a": study, "b": study}).values())
    assert compared.count(caution) == 1 and f"a and b: {caution}" in compared


def test_lengths_alone_are_a_baseline(plant):
    """From task 10 on, question and context are a character longer."""
    study = plant(outcome={"context": marks(range(10))})
    study.kinds[:] = 0
    assert study.probes.lengths.value == 1 and not study.probes.context.above


def test_two_replies_give_no_figure_and_no_plot(plant):
    study = plant(outcome={"context": marks([0], unclear=range(2, COUNT))})
    found = all_findings(study)
    assert "too few" in found["being_right"].plain and has(found["being_right"].plain, 1, 1)
    assert found["probe"].plain.startswith("There is no probe") and probes_table(study) is None
    plots = study_plots(study)["plots"]
    assert "right reply" not in [curve["name"] for plot in plots for curve in plot["curves"]]


def test_kinds_that_differ_in_drift_and_in_being_right_show_no_link(plant):
    """Among all tasks, right replies have far more drift than wrong ones."""
    angles = np.where(np.arange(COUNT) < 14, 70, 10) + np.random.default_rng(0).normal(size=COUNT)
    study = plant(lambda _: turned(angles), outcome={"context": marks([*range(12), 20, 30, 35])})
    assert all_findings(study)["being_right"].plain.startswith("No evidence")
    curves = [one for plot in study_plots(study)["plots"] if plot["section"] == "correctness" for one in plot["curves"]]
    assert curves and all(((one["low"] <= 0) & (one["high"] >= 0)).all() for one in curves)


def test_every_no_evidence_says_what_could_have_been_missed(plant):
    rng = np.random.default_rng(2)
    numbers = {name: {one: rng.normal(size=COUNT).tolist() for one in CONDITIONS} for name in ("logprob", "margin")}
    kl = {task["task"]: {"bare_kl": 9, "kl": rng.uniform(size=(2, 4)).tolist(), "logprob": None} for task in TASKS}
    causal = {"layers": [2, 4], "edits": ["own", "context mean", "control mean", "random"], "tasks": kl}
    outcome = {"bare": marks(range(20)), "context": marks(range(0, COUNT, 2))}
    study = plant(causal=causal, outcome=outcome, **numbers)
    counts = {"helps": 2, "being_right": 3, "odd_one_out": 1, "steering": 1, "probe": 1}
    said = {name: found.text for name, found in all_findings(study).items()}
    compared = compared_findings({"a": study, "b": study})
    for name, text in said.items():
        claims = re.findall(r"These 40 tasks could have missed ", text)
        assert text.count("would show a small") == len(claims) * (name != "probe")
        assert len(claims) == counts.get(name, 0) >= text.count("No evidence"), text
        assert compared[name].lines["a"].count("could have missed") == len(claims)
    # By the textbook, 40 tasks see a correlation of 0.43 in one test, and it takes 780 to see 0.1. This looks at five.
    missed, needed = re.search(r"correlation of up to ([\d.]+), and about ([\d,]+)", said["being_right"]).groups()
    assert 0.43 < float(missed) < 0.65 and 780 < int(needed.replace(",", "")) < 1600


def test_steering_takes_all_its_shares_from_the_best_layer(plant):
    left = [[10, 10, 10, 10], [8, 6, 9, 11], [0, 7, 2, 10]]  # of a KL of 10, for each layer and edit
    tasks = {task["task"]: {"bare_kl": 10, "kl": left, "logprob": None} for task in TASKS}
    causal = {"layers": [0, 2, 4], "edits": ["own", "context mean", "control mean", "random"], "tasks": tasks}
    found = all_findings(plant(causal=causal))["steering"]
    assert has(found.plain, 40, 2)
    assert has(found.detail, 20, 10, -10)
    assert "beats" in found.detail and numbers(found.detail)[-1] == 2


def test_the_place_of_the_context(model, tokenizer, tmp_path):
    study = hookscope.run_study(
        model, TASKS[:12], out=tmp_path, tokenizer=tokenizer, distractors=2, max_new_tokens=0, report=False
    )
    logprob = study.answers.groupby("condition").logprob.mean()
    middle, last = (f"{logprob[name] - logprob['first']:+.2f}" for name in ("middle", "last"))
    said = study.findings["Does it matter where the context stands?"].replace("0.00", "+0.00")
    assert f"changes by {middle} (".replace("-0.00", "+0.00") in said
    assert f"in the middle and by {last} (".replace("-0.00", "+0.00") in said


def test_models_are_compared_at_equal_depth_and_in_standardised_dimensions(plant):
    """The two have the same last layer but for one huge dimension, and their largest drift at different depths."""

    def states(depth, peak, huge):
        def at(layer):
            found = noise(0)
            shift = -2 * found["bare"] if layer == peak else 0.7 + 0.5 * found["context"]
            found["context"] = found["bare"] + shift
            return {name: one * (1 + huge * AXES[2]) for name, one in found.items()}

        return at

    last = states(4, 1, 0)(4)
    scaled = zscore(np.concatenate([last[name] for name in CONDITIONS[:3]])).reshape(3, COUNT, WIDTH)
    units = scaled / np.linalg.norm(scaled, axis=-1, keepdims=True)
    distance = 1 - (units[0] * units[1]).sum(-1).mean()

    found = compared_findings({"deep": plant(states(4, 1, 0)), "flat": plant(states(2, 1, 1000), depth=2)})
    for name, layer in ("deep", 4), ("flat", 2):
        assert f"at 100% of the depth (layer {layer} of the residual stream), and" in found["how_much"].lines[name]
        assert found["how_much"].lines[name].startswith("By standardised cosine distance, the context turns")
        assert (
            f"standardised cosine distance from the bare prompt's state: {distance:.3g} "
            in found["how_much"].lines[name]
        )
    deep, flat = found["direction"].lines.values()
    assert deep.replace("layer 4", "layer 2") == flat
    assert found["direction"].agreement.startswith("The models agree at 100% of the depth: their values lie 0.00 apart")
    assert "largest at 25% of the depth (layer 1 of the residual stream)" in found["where"].lines["deep"]
    assert found["how_much"].agreement.startswith("The models agree at 100% of the depth")
    assert found["where"].agreement == (
        "The models agree: their peaks of standardised cosine distance in the residual stream lie 25% of the depth "
        "apart, which is within 50%."
    )


def test_models_that_differ_are_said_to(plant):
    def study(angle, gain):
        return plant(lambda _: turned(angle), logprob={"bare": [-5] * COUNT, "context": [gain - 5] * COUNT})

    found = compared_findings({"a": study(1, 2), "b": study(60, -2)})
    assert found["helps"].agreement == (
        "The models do not agree on the expected answer: in a, it gets likelier; in b, it gets less likely."
    )
    assert found["how_much"].agreement.startswith("The models do not agree at 100% of the depth")


def test_peaks_far_apart_do_not_agree(plant):
    def study(peak):
        return plant(lambda layer: noise(0) | {"context": noise(0)["bare"] * (-1 if layer == peak else 1)})

    found = compared_findings({"a": study(1), "b": study(4)})
    assert found["where"].agreement.startswith("The models do not agree") and "lie 75% of" in found["where"].agreement


def test_equal_verdicts_agree(plant):
    study = plant(logprob={"bare": [-5] * COUNT, "context": [-3] * COUNT})
    found = compared_findings({"a": study, "b": study})["helps"]
    assert found.agreement == "The models agree on the expected answer: it gets likelier."


def test_models_meet_at_the_depth_that_both_have(runs, tmp_path):
    settings = {"tokenizer": byte_tokenizer(), "max_new_tokens": 0, "report": False, "sites": "resid"}
    short = hookscope.run_study(tiny(num_hidden_layers=4), TASKS, out=tmp_path, layers="0-2", **settings)
    found = compared_findings({"a": short.result, "b": hookscope.load_study(runs[4]).result})
    assert found["how_much"].agreement.startswith("The models agree at 50% of the depth")
