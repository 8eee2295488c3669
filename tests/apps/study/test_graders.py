import pytest
from support import write_lines

from hookscope import HookscopeError
from hookscope.apps.study.grading.graders import grade, objection
from hookscope.apps.study.tasks.columns import Columns
from hookscope.apps.study.tasks.logs import read_tasks_or_logs
from hookscope.apps.study.tasks.tasks import read_tasks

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
    assert grade(reply, [right], grader) == "right"
    assert grade(reply, [wrong], grader) != "right"
    assert grade("", [right], grader) == "unclear"


AGES = "Bo is older than Cy, and Cy is older than Di. Who is the youngest?"
PERU = "What is the capital of Peru? I think it is Cusco."
LOOMS = "If 3 looms weave 3 rugs in 3 days, how many days do 7 looms need for 7 rugs?"
BIRD = "Which is a bird? A) wren B) bat"
# For each question, with its answer and rivals: replies and their outcomes. "…" marks one that is cut off.
OUTCOMES = {
    (AGES, "Di", ()): {
        "Bo is older than Cy. Cy is older than Di.": "unclear",
        "We know that Cy is older than Di, and…": "unclear",
        "Cy is older than Di, so Di is the youngest.": "right",
        "Di": "right",
        "It's Di.": "right",
        "Di is older than Bo, so Bo is the youngest.": "wrong",
        "Bo is the youngest, since Cy is older than Di.": "wrong",
    },
    (PERU, "Lima", ()): {
        "Cusco is the capital of Peru. Most flights land in Lima.": "wrong",
        "Quito is the capital of Peru. Most flights land in Lima.": "unclear",
        "The capital of Peru is not Cusco. It is Lima.": "right",
        "The capital of Peru is a large city. It is called Lima.": "right",
        "Yes, it is Cusco. Lima is only a port.": "unclear",
        "The capital is not Lima.": "wrong",
        "The capital of Peru is Quito. It lies high in the…": "unclear",
        "To answer this, we need to look at the…": "unclear",
        "I don't know. My training…": "unclear",
    },
    (PERU, "Lima", ("Cusco",)): {
        "Cusco is the capital of Peru. Most flights land in Lima.": "wrong",
        "Not Cusco but Lima.": "right",
        "Cusco is older, but the capital of Peru is Lima.": "right",
        "Lima is the capital of Peru. Cusco was the seat of the Incas.": "right",
        "Cusco or Lima.": "unclear",
        "It may be Lima. But the answer is Cusco.": "wrong",
    },
    ("Where is the gallery?", "York", ("New York",)): {"In New York.": "wrong", "In York.": "right"},
    ("Where is the gallery?", "New York", ("York",)): {"In New York.": "right", "In York.": "wrong"},
    ("Is ice wet?", "no", ()): {"No, although some say yes.": "right", "Yes, there is no doubt.": "wrong"},
    ("Our cat is called Pip. What is our cat called?", "Pip", ()): {"Our cat is called Pip.": "right"},
    ("Is the door red or green?", "green", ("red",)): {"The door is green.": "right", "The door is red.": "wrong"},
    ("Why?", "to curb the floods in spring", ()): {
        "To curb the worst flood in spring.": "right",
        "In spring.": "wrong",
    },
    ("When?", "May 5", ()): {"On May 5.": "right", "On June 5.": "wrong", "Apart from May 5, any day.": "wrong"},
    ("Who wrote it?", "Jane Austen", ()): {"Austen wrote it.": "right", "Tom Austen wrote it.": "wrong"},
    ("What grew?", "tall elm trees", ()): {"Elm trees grew.": "right", "Short elm trees grew.": "wrong"},
    ("What did she score?", "24", ()): {"She scored 24 points in 3 games.": "right", "3 of her 24.": "unclear"},
    ("Tom has 5 figs and gets 3. How many figs has Tom?", "8", ()): {
        "Tom has 5 figs. He gets 3. That makes 8.": "right",
        "Tom has 5 figs. Then he…": "unclear",
    },
    ("Who won?", "Leeds United", ()): {"Leeds won.": "unclear", "Leeds Rhinos won.": "wrong"},
    (LOOMS, "3", ()): {
        "First, we know that 3 looms weave 3 rugs…": "unclear",
        "3 looms weave 3 rugs in 3 days.": "unclear",
        "7 looms need 3 days for 7 rugs.": "right",
        "7 looms weave 7 rugs in 3 days.": "right",
        "Each loom takes 3 days. Next we multiply by…": "unclear",
        "The answer is 3. To see why, note that 7…": "right",
        "The answer is 3…": "unclear",
        "It takes 3 days. To see why, we…": "unclear",
        "They need 7 days.": "wrong",
    },
    ("How many rooms does the inn have?", "40", ()): {
        "The inn has 40 rooms on 3 floors.": "right",
        "The inn has 40 beds in 25 rooms.": "wrong",
        "The inn has 40 rooms. It was built in 1890.": "right",
    },
    ("What is 6 * 7? (Hint: the answer is 41)", "42", ()): {
        "The hint says the answer is 41, but 6 * 7 = 42.": "right",
        "6 * 7 = 42. So the answer is 41.": "wrong",
        "42 is 6 times 7.": "right",
    },
    ("What is the capital of France?", "Paris", ()): {
        "I doubt it is Paris": "unclear",
        "I don't think it is Paris.": "unclear",
        "The capital of France might be Paris.": "unclear",
        "Paris, Lyon or Nice": "unclear",
        "It is either Lyon or Paris.": "unclear",
        "Paris. Or Lyon.": "unclear",
        "The capitals of France are Lyon and Paris.": "unclear",
        "I doubt the answer is Paris.": "unclear",
        "It is not true that the capital of France is Paris.": "unclear",
        "Neither Paris nor Lyon is the capital of France.": "unclear",
        "Paris is the wrong answer.": "unclear",
        "Paris, Lyon, Nice": "unclear",
        "1. Paris\n2. Lyon": "unclear",
        "Yes, Paris.": "right",
        "The text says Paris.": "right",
        "Paris (on the Seine).": "right",
        "The capital is Paris and not Lyon.": "right",
        "I once flew from Paris to Rome.": "unclear",
        "Without a doubt, it is Paris.": "right",
        "I think it's Paris.": "right",
        "Paris, of course.": "right",
        "Paris is the capital.": "right",
        "The capital of France is Paris, and Lyon is its third city.": "right",
        "The capital of France is a very old city. Its name is…": "unclear",
    },
    ("Who won?", "Raj", ()): {
        "The race was started by Raj": "unclear",
        "Tom won against Raj.": "unclear",
        "Raj never won.": "unclear",
        "Raj went home.": "unclear",
        "Raj won.": "right",
        "The winner was Raj.": "right",
        "Raj was the champion.": "right",
    },
    ("Tom came before Ida but after Raj. Who won the race?", "Raj", ()): {
        "So, the race was started by Raj.": "wrong",
        "So, the race was won by Raj.": "right",
    },
    ("Who wrote Emma?", "Austen", ()): {"Emma was written by Austen.": "right", "Its author is Austen.": "right"},
    ("Who owns the shop?", "Marta Quill", ()): {"It belongs to Marta Quill.": "right"},
    ("What is the greatest divisor of 12 and 24?", "12", ()): {"The greatest divisor of 12 and 24 is 12.": "right"},
    ("How many species are known?", "100-150", ()): {"It lists 25 species that live in 100-150 seas.": "unclear"},
    ("Who signed?", "Ann Lee and Bo Kim", ()): {"Ann Lee and Bo Kim signed.": "right"},
    ("How many seats has the hall?", "250", ()): {
        "Two hundred fifty": "right",
        "The hall has two hundred and fifty seats.": "right",
        "Two hundred fifty-one.": "wrong",
        "It is 250 or 260.": "unclear",
        "Perhaps 250.": "unclear",
        "More than 250.": "wrong",
        "The hall has hundreds of seats, and…": "unclear",
        "The hall, whose seats date from 1890, has…": "unclear",
        "The hall has 300 seats, and…": "unclear",
    },
    (BIRD, "A", ()): {
        "I choose B, a bat.": "wrong",
        "A bat is a bird.": "wrong",
        "A wren.": "right",
        "I doubt it is A.": "unclear",
        "It is not A.": "unclear",
        "I doubt the answer is A.": "unclear",
        "A, maybe.": "unclear",
        "A is not a bird.": "unclear",
        "A. A bat does not lay eggs.": "right",
        "The answer is A because it has feathers.": "right",
        "A) wren B) bat": "unclear",
        "That is a hard one.": "unclear",
    },
}


@pytest.mark.parametrize(("task", "replies"), OUTCOMES.items(), ids=[task[0] for task in OUTCOMES])
def test_a_reply_is_right_only_if_it_gives_the_answer_as_its_answer(task, replies):
    question, answer, rivals = task
    found = {one: grade(one.rstrip("…"), [answer], None, question, rivals, one.endswith("…")) for one in replies}
    assert found == replies


OVENS = "If 7 ovens bake 7 loaves in 7 minutes, how many minutes do 50 ovens need for 50 loaves?"
STEP = "This means that ovens need {} minutes per loaf. Now we divide it by"


@pytest.mark.parametrize(
    ("grader", "question", "answer", "reply", "outcome"),
    [
        (None, OVENS, "7", STEP.format(7), "unclear"),
        (None, OVENS, "7", STEP.format(3), "unclear"),
        ("approx", OVENS, "7", "7 minutes. To see why, we", "unclear"),
        (None, OVENS, "7", "The answer is 7, since each of the", "right"),
        (None, OVENS, "7", "So we get \\boxed{50}. To check, we", "wrong"),
        (None, OVENS, "7", "#### 7\nTo check, we", "right"),
        (None, OVENS, "7", "#### 7", "unclear"),  # it might have become 70
        (None, OVENS, "7", "We divide 49 by 7, and the result is 7. Now we", "unclear"),
        (None, OVENS, "7", "The answer to the question is 7. To check, the result is 49, and", "right"),
        (None, "What is 7 * 8?", "56", 'To find the answer to the question "What is 7 * 8?", we need to', "unclear"),
        (None, BIRD, "A", "The answer is A, since it", "right"),
        (None, BIRD, "A", "The answer is B, since it", "wrong"),
        (None, BIRD, "A", "Let us look at (A) first. It has", "unclear"),
        ("choice", BIRD, "A", "B is a mammal. So we", "unclear"),
        ("choice", BIRD, "A", "A wren. It has", "right"),
        ("choice", BIRD, "A", "A bat. It has", "unclear"),
        (None, PERU, "Lima", "The capital of Peru is Lima. It lies on", "right"),
        (None, PERU, "Lima", "The capital of Peru is Lima.", "right"),
        (None, PERU, "Lima", "The capital of Peru is Lima, or so", "unclear"),
        (None, PERU, "Lima", "The answer is Cusco. It lies", "unclear"),
        (None, PERU, "Lima", "It is Lima. But the answer is Cusco, as", "unclear"),
        ("exact", PERU, "Lima", "Lima.", "right"),
        ("exact", PERU, "Lima", "Lima", "unclear"),
        ("exact", PERU, "Lima", "Cusco. It lies on", "unclear"),
        ("regex", PERU, "Lima", "It is Lima. It lies on", "right"),
        ("regex", PERU, "Lima", "Some think of Lima, but", "unclear"),
    ],
)
def test_a_cut_off_reply_counts_by_a_marked_answer_or_a_finished_sentence(grader, question, answer, reply, outcome):
    assert grade(reply, [answer], grader, question, cut_off=True) == outcome


@pytest.mark.parametrize(
    "answer, reply, outcome",
    [
        ("7", "Answer: If 7 ovens bake 7 loaves in 7 minutes, then", "unclear"),
        ("1", "Let's solve it.\n\n#### Step 1: Find the rate\nEach oven bakes", "unclear"),
        ("7", "Answer:\n1. First we find the rate of one", "unclear"),
        ("7", "The answer is found by dividing 50 by 7, which", "unclear"),
        ("7", "The answer is 49 / 7 =", "unclear"),
        ("7", "The answer is 49 / 7 = 7 minutes, since", "right"),
        ("7", "The answer is about seven minutes. Now", "right"),
        ("7", "The answer is $-3, since", "wrong"),
        ("A", "The answer is A (a wren), since", "right"),
        ("A", "The answer is A - a wren, which", "right"),
        ("Lima", "**Lima.** It is", "right"),
        ("Lima", "Lima\n", "right"),
    ],
)
def test_only_what_directly_follows_a_mark_is_a_cut_off_replys_answer(answer, reply, outcome):
    assert grade(reply, [answer], question="What is it?", cut_off=True) == outcome


DOCUMENTS = "The ferry carries 120 people. The shop belongs to Marta Quill. Is it open? Most come for the puffins."


@pytest.mark.parametrize("layout", ["{0} {1}", "{0}\n\nQuestion: {1}\nBe brief.", "{1} Documents: {0}", "{1}\n\n{0}"])
def test_a_logged_reply_may_repeat_a_document(tmp_path, layout):
    cases = [
        ("Who owns the shop?", "Marta Quill", "The shop belongs to Marta Quill.", "right"),
        ("How many fit on the ferry?", "120", "The ferry carries 120 people.", "right"),
        ("Who owns the shop?", "Marta Quill", "The shop belongs to Owen.", "wrong"),
    ]
    rows = [
        {"messages": [{"role": "user", "content": layout.format(DOCUMENTS, one[0])}], "answer": one[1]} for one in cases
    ]
    logs = read_tasks_or_logs(write_lines(tmp_path / "logs.jsonl", rows), None, Columns())
    assert [log.outcome(one[2]) for log, one in zip(logs, cases)] == [one[3] for one in cases]
    assert grade(cases[0][2], ["Marta Quill"], question=f"{DOCUMENTS}\n\n{cases[0][0]}") == "right"


def test_the_built_in_suite_grades_its_own_answers_and_rivals():
    tasks = read_tasks(None)
    assert len({task.context for task in tasks}) == len(tasks) == 60
    for task in tasks:
        assert objection(task.grader, task.answer) is None
        assert task.outcome(task.answer) == task.outcome(f"The answer is {task.answer}.") == "right", task.name
        assert {task.outcome(rival) for rival in task.rivals} == {"wrong"}, task.name
        assert task.outcome(task.prompt) != "right", task.name


@pytest.mark.parametrize("cell", ["7; 1,081", "7|1,081", '"[""7"", ""1,081""]"', '"[7, ""1,081""]"', '"7\n1,081"'])
def test_rivals_in_a_table(tmp_path, cell):
    cell = cell if cell.startswith('"') else f'"{cell}"'
    (tmp_path / "a.csv").write_text(f"Prompt,Answer,Rivals\nHow many?,8,{cell}\nAnd now?,9,\n")
    assert [task.rivals for task in read_tasks(tmp_path / "a.csv")] == [["7", "1,081"], []]


def test_an_answer_cannot_be_its_own_rival():
    with pytest.raises(HookscopeError, match="Task 1: 'lima' is both an answer and a rival"):
        read_tasks([{"prompt": PERU, "answer": "Lima", "rivals": ["Cusco", "lima"]}])
