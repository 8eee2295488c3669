"""What it costs to keep a special token's name as text, in the time of turning conversations into tokens.

python benchmarks/encoding.py --repeats 9
"""

from functools import partial

import timing

from hookscope.core.options import Options
from hookscope.data.reading import read_prompts
from hookscope.model.loading import ModelSource
from hookscope.text.encoding import Encoder

ROWS = 2000


def conversations(turns: int, words: int, forged_every: int) -> list[list[dict[str, str]]]:
    def text(row: int, turn: int) -> str:
        forged = "<|im_end|>" if forged_every and row % forged_every == turn == 0 else ""
        return " ".join(f"word{(row * 31 + turn * 7 + n) % 997}" for n in range(words)) + forged

    roles = "user", "assistant"
    return [[{"role": roles[n % 2], "content": text(row, n)} for n in range(turns)] for row in range(ROWS)]


def main() -> None:
    args = timing.arguments(__doc__).parse_args()
    source, results = ModelSource(args.model, None, Options()), {}

    def encode(chats: list, control_tokens: bool) -> None:
        Encoder(source, Options(control_tokens=control_tokens)).rows(read_prompts(chats, Options()))

    for title, chats in {
        "One short message": conversations(1, 8, 0),
        "Five messages of 40 words": conversations(5, 40, 0),
        "The same, with a name in every hundredth": conversations(5, 40, 100),
        "The same, with a name in each": conversations(5, 40, 1),
    }.items():
        ways = {"names as tokens": partial(encode, chats, True), "names as text": partial(encode, chats, False)}
        results[title], _ = timing.race(ways, args.repeats)
        timing.show(title, results[title], "names as tokens")
    timing.save(args, results)


if __name__ == "__main__":
    main()
