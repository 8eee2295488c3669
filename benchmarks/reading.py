"""Questions on passages, from a file with the columns task, topic, prompt, context and answer."""

import random
from dataclasses import dataclass

from hookscope.inputs.readers import read_records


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


def questions(path: str, count: int, others: int, half: str = "report") -> list[Question]:
    """One question from each of `count` passages. The halves "tune" and "report" share no topic."""
    rows = [row for _, row in read_records(path, ["prompt"])]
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
