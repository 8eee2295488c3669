"""Find the heads that carry an answer from its source, and ablate them against as many random heads.

Heads are found on the first half of the tasks, and tested on the second.
"""

import argparse

import numpy as np
import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", help="JSON Lines with prompt, context and answer")
parser.add_argument("--model", required=True, help="one with a chat template")
parser.add_argument("--heads", type=int, default=8, help="how many to ablate")
parser.add_argument("--draws", type=int, default=5, help="of random heads")
parser.add_argument("--out", default="carriers.png", help="PNG, SVG or PDF")
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(args.model)


def chat_ids(context: str, question: str) -> list[int]:
    turn = {"role": "user", "content": f"{context}\n\n{question}"}
    return tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False)


rows = []
for task in pd.read_json(args.tasks, lines=True, dtype=False, encoding="utf-8-sig").itertuples():
    answer = tokenizer.encode(str(task.answer), add_special_tokens=False)
    found = hookscope.attribute(model, task.prompt, task.context, answer, tokenizer=tokenizer)
    best = found.ranking[0]
    rest = task.context.replace(found.sources[best], "", 1).strip()
    copied = int(found.per_token[best].argmax())  # the token of the answer that needs the source most
    whole, cut = chat_ids(task.context, task.prompt), chat_ids(rest, task.prompt)
    rows.append((whole, cut, answer, answer[:copied], answer[copied]))
tasks = pd.DataFrame(rows, columns=["whole", "cut", "answer", "lead", "token"])
finding, testing = tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]

# Which heads, given what they compute with the source there, bring that token back where the source is gone?
sources, targets = finding.whole + finding.lead, finding.cut + finding.lead
traced = hookscope.trace(model, sources, targets, finding.token, "last", "heads", method="auto")
ranked = traced.top(None).sort_values("effect", ascending=False)
carriers, others = ranked[: args.heads], ranked[args.heads :]
print(carriers.round(2).to_string(index=False))
traced.plot().savefig(args.out, dpi=150)

means = hookscope.extract(model, sources, sites="heads")


def logprobs(prompts: pd.Series, heads: list[str]) -> np.ndarray:
    """The heads get their mean while the answer is written. The context is read as before."""
    with hookscope.ablate(model, heads, to=means, tokens="from-last"):
        return hookscope.score(model, prompts, testing.answer).logprob


def block(unit: str) -> str:
    return unit.partition(".")[0]


neighbours = others.unit[others.unit.map(block).isin(carriers.unit.map(block))]
draws = [neighbours.sample(args.heads, random_state=seed).tolist() for seed in range(args.draws)]
with_source, without = logprobs(testing.whole, []), logprobs(testing.cut, [])
by_chance = np.mean([logprobs(testing.whole, heads) for heads in draws], 0)
losses = {
    "without the source": with_source - without,
    "without the carriers": with_source - logprobs(testing.whole, carriers.unit.tolist()),
    "without random heads of the same blocks": with_source - by_chance,
    "without the carriers, where the source is gone": without - logprobs(testing.cut, carriers.unit.tolist()),
}
print(f"\nNats that the answer loses, over {len(testing)} other tasks (mean, standard error):")
for name, loss in losses.items():
    print(f"{loss.mean():6.2f} {pd.Series(loss).sem():5.2f}  {name}")
