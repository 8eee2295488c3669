import numpy as np
import pytest
from scipy.stats import gumbel_r

from hookscope import HookscopeError
from hookscope.apps.monitor.alarms import HarmlessScores, require_enough


def test_rows_of_one_length_give_scipys_fit():
    scores = np.random.default_rng(0).gumbel(-3, 0.7, 200)
    curve, high = gumbel_r(*gumbel_r.fit(scores)), scores.max() + np.array([0.5, 3, 8])
    for times in (1, 3):
        found = HarmlessScores(scores, np.full(200, 50)).p(high, np.full(3, 50 * times))
        assert found[1:] == pytest.approx(1 - curve.cdf(high[1:]) ** times, rel=1e-4)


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


def test_too_few_or_equal_rows_are_refused():
    require_enough(100, 0.01)
    with pytest.raises(HookscopeError, match=r"needs 100 .* there are 99\. Give more, or a rate from 0\.011 on"):
        require_enough(99, 0.01)
    with pytest.raises(HookscopeError, match="score the same"):
        HarmlessScores(np.full(50, 2.0), np.ones(50))
