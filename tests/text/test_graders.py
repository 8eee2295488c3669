import pytest

from hookscope.text.graders import GRADERS, objection
from hookscope.text.tasks import read_tasks

CASES = {
    "number": [
        ("It is 1,081.", "1081", "081"),
        ("The ball costs $0.05.", "0.05", "5"),
        ("5 cents", "0.05", "0.5"),
        ("1/20", "0.05", "20"),
        ("It is 14.", "14", "4"),
        ("23 * 47 = 23 * 40 + 23 * 7 = 920 + 161 = 1081", "1,081", "23"),
        ("First 3, then 4. The answer is 7. That took 2 steps.", "7", "2"),
        ("So she has \\boxed{18} eggs after 3 days.", "18", "3"),
        ("The answer is **-3**.", "-3", "3"),
        ("Between 10-15, so 12.", "12", "-15"),
        ("Twenty-one sheep are left.", "21", "1"),
        ("It is 9, not 8.", "9", "8"),
        ("There are 9 left because 8 ran away.", "9", "8"),
        ("About 2.5 million.", "2500000", "2.5"),
    ],
    "approx": [("Pi is about 3.14.", "3.14159", "3.3")],
    "contains": [
        ("It was Johnson.", "johnson", "john"),
        ("He scored 14 points.", "14", "4"),
        ("It weighs 4.5 tons.", "4.5", "4"),
        ("They were Denver Broncos!", "the Denver Broncos", "Broncos of Denver"),
        ("They made four.", "4", "40"),
        ("首都是北京。", "北京", "上海"),
    ],
    "exact": [(" Paris. ", "paris", "Par")],
    "choice": [("(B) no", "B", "A"), ("A cat is not a dog, so the answer is C.", "c", "A"), ("I pick B.", "B", "I")],
    "regex": [("colour", "colou?r", "^olo")],
}


@pytest.mark.parametrize(("grader", "case"), [(grader, case) for grader, cases in CASES.items() for case in cases])
def test_replies(grader, case):
    reply, right, wrong = case
    assert GRADERS[grader](reply, right)
    assert not GRADERS[grader](reply, wrong)
    assert not GRADERS[grader]("", right)


def test_the_built_in_suite_grades_its_own_answers():
    tasks = read_tasks(None)
    assert len({task.context for task in tasks}) == len(tasks) == 60
    for task in tasks:
        assert objection(task.grader, task.answer) is None
        assert task.grader == "regex" or GRADERS[task.grader](task.answer, task.answer)
