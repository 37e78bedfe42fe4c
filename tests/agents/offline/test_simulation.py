"""How a log is cut into episodes for the estimate."""

import numpy as np
import pytest

from exarl_lite.agents.offline.simulation import episodes_of
from exarl_lite.agents.teaching.recorded import Recorded


def log_of(lengths, tripped=()):
    """Every step costs 1, and a trip costs 50."""
    last = np.cumsum(lengths) - 1
    ended, terminated = (np.isin(np.arange(sum(lengths)), x) for x in (last, last[list(tripped)]))
    reward = np.where(terminated, -50.0, -1.0)
    return Recorded([], reward[:, None], reward, reward, terminated, ended, [])


def test_whole_episodes_keep_their_returns_and_a_trip_is_not_stretched():
    episodes = episodes_of(log_of([20, 20, 5, 20], tripped=[2]), None)
    assert episodes.length == 20 and episodes.starts.tolist() == [0, 20, 40, 45]
    assert episodes.returns.tolist() == [-20, -20, -54, -20] and episodes.mean_return == -28.5


def test_gaps_do_not_change_the_return_of_an_episode():
    episodes = episodes_of(log_of([20, 3, 16, 20, 20]), None)
    assert episodes.mean_return == pytest.approx(-20) and episodes.starts.tolist() == [
        0,
        23,
        39,
        59,
    ]


@pytest.mark.parametrize(
    ("steps", "n_steps", "length"), [(900, None, 300), (10**5, None, 1000), (900, 50, 50)]
)
def test_one_long_stretch_is_cut_into_episodes(steps, n_steps, length):
    episodes = episodes_of(log_of([steps]), n_steps)
    assert episodes.length == length and episodes.mean_return == -length
    assert len(episodes.starts) == min(60, steps // length)
