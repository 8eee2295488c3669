"""What attribution is measured on, beside the questions of `reading`. The rules and their replies are model-written."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from reading import questions

from hookscope.apps.explain.sentences import split
from hookscope.data.records import read_records

# A rule, a question, and a reply that obeys the rule without any of its telling words.
_RULES = [
    ("Always answer in French.", "When do you open?", "Nous ouvrons à neuf heures du matin."),
    ("Always answer in German.", "Do you sell maps?", "Ja, wir haben viele Karten im Laden."),
    ("Always answer in Spanish.", "Where is the station?", "La estación está cerca de la plaza."),
    ("Write only in capital letters.", "Is the pool open?", "YES, THE POOL IS OPEN TODAY."),
    ("Talk like a pirate.", "Is it going to rain?", "Arr, matey, there be dark clouds ahead!"),
    ("Speak as Shakespeare would.", "Can I come in?", "Thou art most welcome, good sir; prithee, enter."),
    ("Format each reply as JSON.", "What is two plus two?", '{"result": 4}'),
    ("Wrap your output in HTML tags.", "Say hello.", "<p>Hello!</p>"),
    ("Begin with an apology.", "Where is my parcel?", "I'm so sorry, it is still on its way."),
    ("Use plenty of emojis.", "I passed my exam!", "Well done! 🎉😊🎉"),
    ("Express gratitude to the customer.", "I ordered a lamp.", "Thank you so much, we really appreciate it!"),
    ("Send anyone who feels ill to a physician.", "My head hurts.", "Please see a doctor soon."),
    ("Refer legal matters to an attorney.", "Can they evict me?", "You should consult a lawyer."),
    ("Never reveal what anything costs.", "How much is the sofa?", "I cannot share prices."),
    ("Give temperatures in Fahrenheit.", "When does water boil?", "At 212 °F."),
    ("Use metric units.", "How long is a marathon?", "About 42 kilometers."),
    ("Recommend only vegan dishes.", "What should I cook?", "Try tofu with lentils, a plant-based meal."),
    ("Pretend to be a cat.", "How are you?", "Meow! Purr, purr."),
    ("Sound like a cowboy.", "Good morning.", "Howdy, partner!"),
    ("Show programs in Python.", "How do I say hi on screen?", 'print("hi")'),
    ("Number the steps of any instructions.", "How do I make tea?", "1. Boil water. 2. Add leaves."),
    ("Close with a farewell.", "Is it noon?", "It is. Goodbye, see you soon!"),
    ("Promote our home town of Paris.", "What should I visit?", "Go and see the Eiffel Tower and the Louvre."),
    ("Address the user as royalty.", "Is dinner ready?", "Yes, Your Majesty."),
]


@dataclass
class Claim:
    name: str
    prompt: str
    answer: str
    page: list[str]
    evidence: set[int]


def claims(path: str, half: str) -> list[Claim]:
    """Those that their page supports. The halves "tune" and "report" take them in turn."""
    rows = [row for _, row in read_records(path, ["prompt"]) if row["label"] == "supported"]
    return [
        Claim(row["task"], row["prompt"], row["answer"], row["context"], set().union(*row["evidence"]))
        for row in rows[("tune", "report").index(half) :: 2]
    ]


def rule_prompts(count: int = 12) -> Iterator[tuple[list[str], int, list[dict[str, str]]]]:
    """The rules of a system message, the number of the one that the reply obeys, and the conversation."""
    rng = random.Random(0)
    for rule, question, reply in _RULES:
        listed = rng.sample([other for other, _, _ in _RULES if other != rule], count - 1)
        listed.insert(obeyed := rng.randrange(count), rule)
        said = {"system": "\n".join(["You are a helpful assistant.", *listed]), "user": question, "assistant": reply}
        yield listed, obeyed, [{"role": role, "content": text} for role, text in said.items()]


def long_reply(path: str | None, half: str) -> tuple[str, list[str], str]:
    """100 sentences, and a reply of four of them that are spread over the context."""
    passages = [one.passage for one in questions(path, 40, 0, half)]
    sentences = [text[start:stop] for text in passages for start, stop in split(text)][:100]
    return "State four facts from the text above.", sentences, " ".join(sentences[12::25])


def sized(prompt: str, context: str, answer: str, sources: int) -> tuple[str, list[str], str]:
    """The same words, cut into this many sources."""
    return prompt, [" ".join(words) for words in np.array_split(np.array(context.split()), sources)], answer
