import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import gumbel_r

from hookscope import HookscopeError
from hookscope.apps.monitor.alarms import HarmlessScores, require_enough


def test_rows_of_one_length_get_their_rank_and_beyond_that_scipys_tail():
    scores = np.sort(np.random.default_rng(0).gumbel(-3, 0.7, 200))
    usual, scale = HarmlessScores(scores, np.full(200, 50)), gumbel_r.fit(scores)[1]
    assert usual.p(scores, np.full(200, 50)) == pytest.approx(np.arange(200, 0, -1) / 201, rel=0.02)
    high = usual.p(scores.max() + np.array([3, 8]), np.full(2, 50))
    assert high[0] / high[1] == pytest.approx(np.exp(5 / scale), rel=1e-3)
    assert usual.p(scores, np.full(200, 150)) == pytest.approx(1 - (1 - usual.p(scores, np.full(200, 50))) ** 3)


@pytest.mark.parametrize("kind", ["independent", "heavy tails", "one text repeated", "shared results"])
def test_each_third_by_length_gets_about_the_rate(kind):
    rates = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "false_alarms.py"))["rates"](
        kind, 200, 0.05, 20
    )
    assert ((rates > 0.025) & (rates < 0.1)).all()


def test_where_length_adds_nothing_a_long_row_that_stands_out_raises_an_alarm():
    rng = np.random.default_rng(0)
    usual = HarmlessScores(rng.uniform(-2, 1.4, 100), np.geomspace(50, 20_000, 100))
    assert usual.p(np.array([3.4]), np.array([20_000])) < 0.005


@pytest.mark.parametrize("length", [30, 3000])
def test_the_rate_holds_at_any_length(length):
    """Scores are maxima of exponential draws, and the harmless rows have 20 to 500."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(30):
        lengths = rng.integers(20, 500, 200)
        usual = HarmlessScores(np.array([rng.exponential(size=n).max() for n in lengths]), lengths)
        rates.append(np.mean(usual.p(rng.exponential(size=(200, length)).max(1), np.full(200, length)) < 0.05))
    assert 0.03 < np.mean(rates) < 0.06


def test_a_heavy_tail_raises_no_more_alarms_than_the_rate():
    rng = np.random.default_rng(0)
    usual, others = (rng.gumbel(size=2000) + 8 * (rng.random(2000) < 0.05) for _ in range(2))
    assert np.mean(HarmlessScores(usual, np.ones(2000)).p(others, np.ones(2000)) < 0.01) < 0.015


def test_the_rate_holds_on_new_tasks_where_harmless_rows_repeat_a_few():
    """Each of 10 tasks has 4 logs with the same best stretch."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(200):
        tasks = np.repeat(np.arange(10), 4)
        usual = HarmlessScores(rng.normal(size=10)[tasks] + rng.normal(0, 0.02, 40), np.ones(40), tasks)
        rates.append(np.mean(usual.p(rng.normal(size=200), np.ones(200)) < 0.05))
    assert 0.025 < np.mean(rates) < 0.06


def test_too_few_or_equal_rows_are_refused():
    require_enough(100, 0.01)
    with pytest.raises(HookscopeError, match=r"needs 100 .* there are 99\. Give more, or a rate from 0\.011 on"):
        require_enough(99, 0.01)
    with pytest.raises(HookscopeError, match="score the same"):
        HarmlessScores(np.full(50, 2.0), np.ones(50))
