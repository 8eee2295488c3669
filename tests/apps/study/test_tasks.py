import pytest
from support import TASKS

from hookscope.apps.study.controls import choose_controls
from hookscope.apps.study.tasks.tasks import read_tasks, sample
from hookscope.model.loading import ModelSource

PASSAGES = [
    {
        "prompt": f"{p} {q}?",
        "context": f"Passage {p} names w{(p + 1) % 12} {'.' * p}",
        "answer": f"w{p}",
        "topic": p // 2,
    }
    for p in range(12)
    for q in range(3)
]


def test_a_limit_samples_across_passages():
    assert len({task.context for task in sample(read_tasks(PASSAGES), 10, 0)}) == 10


def test_passages_are_clusters_and_a_common_instruction_is_not():
    assert len({task.cluster for task in read_tasks(PASSAGES)}) == 12
    assert len({task.cluster for task in read_tasks([task | {"context": "Be brief."} for task in PASSAGES])}) == 36


def test_controls_are_whole_contexts_on_other_topics_without_the_answer():
    tasks = read_tasks(PASSAGES)
    controls, topic = choose_controls(tasks, tasks, len, 0), {task.context: task.topic for task in tasks}
    for task in tasks:
        texts = controls[task.context].texts
        assert len({task.topic, *(topic[text] for text in texts)}) == 3
        assert not any(task.answer in text.split() for text in texts)


def test_shipped_text_stands_in_where_contexts_are_few():
    tasks = read_tasks([TASKS[0] | {"context": "word " * 300}])
    (controls,) = choose_controls(tasks, tasks, len, 0).values()
    assert controls.shipped and controls.texts[0] != controls.texts[1]
    assert all(1200 < len(text) < 1800 for text in controls.texts)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,Why?,3,vibes", "the grader 'vibes' is unknown"),
        ("a,Why?,3,number", "the name 'a' is taken"),
        ("b,Why?,many,number", "the answer 'many' is not a number"),
        ("b,Why?,(,regex", "the answer '(' is not a regular expression"),
        ("b,,3,number", "the task has no 'prompt'"),
    ],
)
def test_a_bad_task_is_refused_by_row_before_the_model_loads(cli, tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(ModelSource, "__init__", lambda *_: pytest.fail("the model was opened"))
    (tmp_path / "tasks.csv").write_text(f"task,prompt,answer,grader\na,How?,1,number\n{row}\n")
    assert f"line 3: {message}" in cli("study", tmp_path / "tasks.csv", "--out", tmp_path / "run", fails=True)
