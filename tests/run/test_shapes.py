"""Every agent, model and workflow trains on every kind of space."""

import itertools

import pytest

from exarl_lite import Policy
from tests import toy_envs
from tests.support import BRIEF, play

PAIRS = [
    pair
    for pair in itertools.product(
        ["DQN", "R2D2", "A3C", "PPO"], ["MLP", "LSTM", "GRU", "Attention"]
    )
    if pair != ("R2D2", "MLP")
] + [("SAC", "MLP"), ("SAC", "Attention"), ("TD3", "LSTM")]
ALONE = [name for name in toy_envs.SPACES if name != "everything"]


def check(train, agent, model_type, workflow, observations, turn):
    kinds = list(toy_envs.ACTIONS)[: 3 if agent in ("DQN", "R2D2") else 4]
    kinds = ["bounded"] if agent in ("SAC", "TD3") else kinds
    kwargs = {"observations": observations, "actions": kinds[turn % len(kinds)]}
    settings = {"agent": agent, "model_type": model_type, "workflow": workflow}
    result = train(**BRIEF, **settings, env=toy_envs.AnySpaces, env_kwargs=kwargs)
    assert result.updates > 0
    actions, _ = play(Policy.load(result.run_dir), toy_envs.AnySpaces(**kwargs), seed=0)
    assert actions  # the env has checked that each is in its space


@pytest.mark.parametrize(
    ("agent", "model_type"),
    [pytest.param(*x, marks=[pytest.mark.slow] * (x != ("PPO", "GRU"))) for x in PAIRS],
)
def test_all_spaces_at_once_as_parts_of_a_dict(train, agent, model_type):
    """In one process the two workflows take one path. `test_mpi.py` has those where they differ."""
    turn = PAIRS.index((agent, model_type))
    check(train, agent, model_type, ["sync", "async"][turn % 2], "everything", turn)


@pytest.mark.slow
@pytest.mark.parametrize("observations", ALONE)
def test_each_space_alone(train, observations):
    turn = ALONE.index(observations)
    check(train, *PAIRS[2 * turn % len(PAIRS)], "sync", observations, turn)
