"""Questions on passages: made up, or from a file with the columns task, topic, prompt, context and answer."""

import random
from dataclasses import dataclass

from hookscope.data.records import read_records

_FACTS = [
    (
        "After a quarrel among the salt traders of the coast, the town of {town} was founded in the year {answer}.",
        "When was {town} founded?",
        "year",
    ),
    (
        "The river that runs through {town}, and floods its lower streets in most springs, is called the {answer}.",
        "Which river runs through {town}?",
        "name",
    ),
    (
        "The first mayor of {town} was a weaver named {answer}, who held the office through three hard winters.",
        "Who was the first mayor of {town}?",
        "name",
    ),
    (
        "A fire that began in a bakery destroyed the old market hall of {town} in {answer}, and it was never rebuilt.",
        "When did the market hall of {town} burn?",
        "year",
    ),
    (
        "Visitors come to {town} mostly for a hard and salty cheese, which the farmers sell under the name {answer}.",
        "What is the cheese of {town} called?",
        "name",
    ),
]


@dataclass
class Question:
    name: str
    prompt: str
    answer: str
    passage: str
    others: list[str]  # passages on other topics
    place: int  # of `passage` among them

    @property
    def context(self) -> str:
        return "\n\n".join([*self.others[: self.place], self.passage, *self.others[self.place :]])


def read(path: str | None) -> list[dict[str, str]]:
    return [row for _, row in read_records(path, ["prompt"])] if path else made_up()


def made_up() -> list[dict[str, str]]:
    """120 passages of five facts about a town that does not exist, with a question on each fact."""
    rng, rows = random.Random(0), []

    def name() -> str:
        return "".join(rng.choice("bdgklmnrstv") + rng.choice("aeiou") for _ in range(3)).title()

    for _ in range(120):
        town = name()
        facts = [
            (sentence.format(town=town, answer=answer), question.format(town=town), answer)
            for sentence, question, kind in _FACTS
            for answer in [name() if kind == "name" else str(rng.randint(1100, 1900))]
        ]
        context = " ".join(sentence for sentence, _, _ in rng.sample(facts, len(facts)))
        for n, (_, question, answer) in enumerate(facts):
            rows.append(
                {"task": f"{town}-{n}", "topic": town, "prompt": question, "context": context, "answer": answer}
            )
    return rows


def questions(path: str | None, count: int, others: int, half: str = "report") -> list[Question]:
    """One question from each of `count` passages. The halves "tune" and "report" share no topic."""
    rows = read(path)
    topics = list(dict.fromkeys(row["topic"] for row in rows))[("tune", "report").index(half) :: 2]
    by_passage: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        if row["topic"] in topics:
            by_passage.setdefault(row["context"], []).append(row)
    rng, chosen = random.Random(0), []
    for passage in rng.sample(list(by_passage), len(by_passage))[:count]:
        row = rng.choice(by_passage[passage])
        unrelated = [text for text, asked in by_passage.items() if asked[0]["topic"] != row["topic"]]
        around = rng.sample([text for text in unrelated if row["answer"] not in text] or unrelated, others)
        chosen.append(Question(row["task"], row["prompt"], row["answer"], passage, around, rng.randint(0, others)))
    return chosen
