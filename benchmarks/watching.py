"""What probes and `on_token` add to the time of `generate`, for one reply and for a batch."""

import csv
from functools import partial
from pathlib import Path

from timing import arguments, load, race, save, show

import hookscope

NEW_TOKENS = 32


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--replies", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args()
    model, tokenizer = load(args)
    model.generation_config.eos_token_id = tokenizer.eos_token = None  # so that every reply has its full length
    with (Path(__file__).parents[1] / "examples" / "reviews.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    prompts = [row["prompt"] for row in rows]
    depth = model.config.num_hidden_layers
    acts = hookscope.extract(model, prompts, tokenizer=tokenizer, records=rows, layers=[depth // 2, depth])
    probes = {f"at {n}": hookscope.probe(acts, "mood", layers=[n]) for n in acts.layers}
    results = {}
    for count in args.replies:
        plain = partial(hookscope.generate, model, prompts[:count], tokenizer=tokenizer)
        watched = partial(plain, probes=probes, on_token=lambda *_: False)
        watched(2)  # the proofs
        ways = {"plain": partial(plain, NEW_TOKENS), "two probes and on_token": partial(watched, NEW_TOKENS)}
        results[count], replies = race(ways, args.repeats)
        assert replies["plain"] == replies["two probes and on_token"]
        show(f"{count} replies of {NEW_TOKENS} tokens", results[count], "plain")
    save(args, results)


if __name__ == "__main__":
    main()
