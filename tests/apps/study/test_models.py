"""The folder of a study of several models."""

import json
import shutil

import pytest
from support import TASKS, read_csv

import hookscope
from hookscope import HookscopeError
from hookscope.apps.study.run_study import Observer


@pytest.fixture
def compare(saved, tmp_path):
    def run(names, tasks=TASKS[:3], **settings):
        models = [shutil.copytree(saved, tmp_path / name, dirs_exist_ok=True) for name in names]
        settings = {"out": tmp_path / "run", "max_new_tokens": 1, "report": False, "device": "cpu"} | settings
        return hookscope.run_study(models if len(models) > 1 else models[0], tasks, **settings)

    return run


def listed(tmp_path):
    return list(json.loads((tmp_path / "run" / "models.json").read_bytes())["models"].values())


def test_models_that_were_measured_otherwise_are_never_compared(compare, tmp_path):
    compare("ab")
    others = {"tokens": "mean", "max_new_tokens": 2, "sites": "resid", "layers": "1-2", "dtype": "bfloat16"}
    for name, value in (others | {"template_args": {"terse": True}, "control_tokens": True}).items():
        with pytest.raises(HookscopeError, match=f"different run: {name} changed"):
            compare("cd", **{name: value})
    assert listed(tmp_path) == ["a", "b"] and not (tmp_path / "run" / "c").exists()
    assert len(compare("c", dtype="float32", layers="0-3").studies) == 3
    compare("cd", tokens="mean", overwrite=True)
    assert listed(tmp_path) == ["c", "d"]


def test_a_single_study_gets_a_second_model_only_of_its_own_kind(compare, tmp_path):
    compare("a")
    with pytest.raises(HookscopeError, match="tokens was 'last', now 'mean'"):
        compare("ba", tokens="mean")
    assert isinstance(hookscope.load_study(tmp_path / "run"), hookscope.Study)


@pytest.mark.parametrize("first", ["a", "ab"])
def test_a_model_with_other_rivals_does_not_join(compare, first):
    compare(first, [task | {"rivals": ["7"]} for task in TASKS[:3]])
    with pytest.raises(HookscopeError, match="other tasks"):
        compare("ac" if first == "a" else "c", [task | {"rivals": ["8"]} for task in TASKS[:3]])


def test_replies_are_added_to_all_models_or_to_none(compare):
    compare("ab", max_new_tokens=0)
    with pytest.raises(HookscopeError, match="max_new_tokens was 0, now 1"):
        compare("ac")
    assert all(study.answers.cut_off.notna().all() for study in compare("ab").studies.values())


def test_a_second_study_is_kept_out_while_the_first_runs(compare, tmp_path):
    class Rival(Observer):
        def model_begun(self, name):
            with pytest.raises(HookscopeError, match="Another command"):
                compare("cd")

    compare("ab", observer=Rival())
    assert len({row["model"] for row in read_csv(tmp_path / "run" / "models.csv")}) == 2
