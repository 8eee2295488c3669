"""Check by simulation what a study says that it could have missed, and how many tasks it says that it needs.

python benchmarks/power.py

Each test first meets data without an effect, and the medians of what it says there are its claims. Then an effect of
the size that it could have missed is planted at one layer, and a small one into as many tasks as it asked for. Each
should be found in about 80% of the trials. Tasks come in groups of four, which share half of their noise.
"""

import argparse
from collections.abc import Callable
from dataclasses import astuple

import numpy as np
from scipy.optimize import brentq
from scipy.stats import norm

from hookscope.analysis import power, significance, stats
from hookscope.analysis.auroc import probe_evidence

GROUP, LAYERS, WIDTH = 4, 8, 8
Generator = np.random.Generator
Trial = tuple[bool, float, power.Power]  # whether the test found an effect, its estimate, and its claims
Test = Callable[[Generator, np.ndarray, float], Trial]


def noise(rng: Generator, groups: np.ndarray, *shape: int) -> np.ndarray:
    return (rng.normal(size=(groups.max() + 1, *shape))[groups] + rng.normal(size=(len(groups), *shape))) / 2**0.5


def varying(rng: Generator, groups: np.ndarray, planted: float) -> np.ndarray:
    return rng.normal(planted, planted / 2, groups.max() + 1)[groups]


def at_first_layer(found: significance.Evidence) -> Trial:
    """With the claims of the median layer, as the findings give them."""
    assert found.power
    claims = sorted(found.power, key=lambda one: one.missed)[len(found.power) // 2]
    return bool(found.estimate.low[0] > 0), found.estimate.mean[0], claims


def correlation(rng: Generator, groups: np.ndarray, planted: float, wrong: float = 0.5) -> Trial:
    drift, right = noise(rng, groups, LAYERS), noise(rng, groups) > norm.ppf(wrong)
    drift[:, 0] += planted * right
    return at_first_layer(significance.association(drift, right, groups))


def correlation_with_few_wrong(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    return correlation(rng, groups, planted, wrong=0.2)


def odd_one_out(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    context, first, second = (noise(rng, groups, LAYERS, 8 * WIDTH) for _ in range(3))
    context[:, 0] += planted
    a, b, c = (np.linalg.norm(side, axis=-1) for side in (context - first, context - second, first - second))
    return at_first_layer(significance.odd_one_out(a, b, c, groups))


def steering(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    return at_first_layer(
        significance.paired(
            noise(rng, groups, LAYERS) + np.outer(varying(rng, groups, planted), np.eye(LAYERS)[0]), groups
        )
    )


def log_probability(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    found = stats.estimate((changes := noise(rng, groups) + varying(rng, groups, planted))[:, None], groups)
    return bool(found.low[0] > 0), found.mean[0], power.of_mean(changes, groups)


def accuracy(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    """A fifth of the tasks change their outcome, or more where the effect needs that."""
    draws, share = norm.cdf(noise(rng, groups)), min(planted / 4, 1)
    changes = (draws < max(0.1 + share / 2, share)).astype(float) - (draws > 0.9 + share / 2)
    found = stats.proportion_change(changes, groups)
    return bool(found.low[0] > 0), found.mean[0], power.of_proportion_change(changes, groups)


def probe(rng: Generator, groups: np.ndarray, planted: float) -> Trial:
    """The effect is the AUROC that a probe gets on this many tasks. Two layers keep it quick."""
    states, right = noise(rng, groups, 2, WIDTH), (noise(rng, groups) > 0).astype(float)
    states[:, 0, 0] += planted * right
    return at_first_layer(probe_evidence(states.swapaxes(0, 1), right, groups, np.zeros_like(groups)))


TESTS: list[Test] = [correlation, correlation_with_few_wrong, odd_one_out, steering, log_probability, accuracy, probe]


def simulate(test: Test, tasks: int, trials: int) -> dict[str, float]:
    def run(count: float, planted: float, times: int, seed: int) -> list[Trial]:
        groups = np.arange(round(count)) // GROUP
        return [test(np.random.default_rng([seed, n]), groups, planted) for n in range(times)]

    def share_found(count: float, effect: float) -> float:
        def excess(planted: float) -> float:
            return float(np.mean([estimate for _, estimate, _ in run(count, planted, trials // 2, 1)]) - effect)

        return float(np.mean([found for found, _, _ in run(count, brentq(excess, 0, 8, xtol=0.005), trials, 1)]))

    without = run(tasks, 0, trials, 0)
    _, missed, small, needed = np.median(np.array([astuple(claims) for _, _, claims in without], float), 0)
    return {
        "false alarms": float(np.mean([found for found, _, _ in without])),
        "could miss": missed,
        "found at that size": share_found(tasks, missed),
        "needs tasks": needed,
        "found with those": share_found(needed, small) if np.isfinite(needed) else np.nan,  # the probe asks for none
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[160])
    parser.add_argument("--trials", type=int, default=200)
    args = parser.parse_args()
    for one in TESTS:
        for number in args.tasks:
            figures = simulate(one, number, args.trials)
            print(
                one.__name__, number, *(f"{name} {value:.3g}" for name, value in figures.items()), sep=", ", flush=True
            )
