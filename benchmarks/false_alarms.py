"""Simulate how often harmless rows raise an alarm, in each third by length.

python benchmarks/false_alarms.py [--harmless 200] [--rate 0.05] [--trials 200]

A row has 30 to 10,000 stretches, evenly on a logarithmic scale, and its score is the highest of theirs.
"""

import argparse
from collections.abc import Callable

import numpy as np
from scipy import stats

from hookscope.apps.monitor.alarms import HarmlessScores

Draw = Callable[[np.ndarray], np.ndarray]  # a score for each length
SHORTEST, LONGEST = 30, 10_000


def independent(distribution: stats.rv_continuous) -> Callable[[np.random.Generator], Draw]:
    return lambda rng: lambda lengths: distribution.isf(-np.expm1(np.log(rng.random(len(lengths))) / lengths))


def one_text_repeated(rng: np.random.Generator) -> Draw:
    """Each row says a text of its own again and again, so that its length adds nothing."""
    return lambda lengths: independent(stats.norm)(rng)(np.full(len(lengths), SHORTEST))


def shared_results(rng: np.random.Generator) -> Draw:
    """Rows draw tools' results of 30 stretches from one pool, some far more often. Context moves a score a little."""
    pool = independent(stats.norm)(rng)(np.full(100, SHORTEST))
    shares = np.cumsum(1 / np.arange(1, 101))

    def score(length: int) -> float:
        drawn = np.unique(np.searchsorted(shares, shares[-1] * rng.random(length // SHORTEST)))
        return (pool[drawn] + rng.normal(0, 0.3, len(drawn))).max()

    return lambda lengths: np.array(list(map(score, lengths)))


KINDS = {
    "independent": independent(stats.norm),
    "heavy tails": independent(stats.t(3)),
    "one text repeated": one_text_repeated,
    "shared results": shared_results,
}


def rates(kind: str, harmless: int, rate: float, trials: int) -> np.ndarray:
    """Give the share of alarms among the shortest, the middle and the longest third of the rows."""
    rng, shares = np.random.default_rng(0), []
    scanned = np.geomspace(SHORTEST, LONGEST, 300).astype(int)
    for _ in range(trials):
        draw = KINDS[kind](rng)
        lengths = np.exp(rng.uniform(np.log(SHORTEST), np.log(LONGEST), harmless)).astype(int)
        alarms = HarmlessScores(draw(lengths), lengths).p(draw(scanned), scanned) < rate
        shares.append(alarms.reshape(3, -1).mean(1))
    return np.mean(shares, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--harmless", type=int, default=200)
    parser.add_argument("--rate", type=float, default=0.05)
    parser.add_argument("--trials", type=int, default=200)
    args = parser.parse_args()
    for kind in KINDS:
        print(f"{kind:20}", rates(kind, args.harmless, args.rate, args.trials).round(4))
