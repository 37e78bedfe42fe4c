"""The Memory core keeps a slot for each discrete action, once there are many."""

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.choices.envs import Doors
from exarl_lite import Policy
from exarl_lite.agents.planning import plan_models
from exarl_lite.learning.optimizers import decay_mask
from exarl_lite.models import layout
from tests import toy_envs
from tests.models.test_networks import rollout_of_12, step_by_step
from tests.support import ROOT, SMALL, Rig, play, settings_of, spec_of, tensors

MANY = spaces.Discrete(9)
QR_DQN = f"{ROOT}/examples/qr_dqn.py:qr_dqn"


def with_memory(actions=MANY, **model):
    return {"model_type": "Memory", "env_kwargs": {"actions": actions}, **model}


def zero_state(rig):
    return np.zeros((3, layout.size(rig.blueprint.state)), np.float32)


@pytest.mark.parametrize(
    ("model", "slots"),
    [
        *((with_memory(agent=agent), 9) for agent in ("DQN", "R2D2", "A3C", "PPO")),
        (with_memory(spaces.MultiDiscrete([3, 4])), 12),
        (with_memory(spaces.MultiDiscrete([40, 40])), None),
        (with_memory(spaces.Discrete(7)), None),
        (with_memory(spaces.Discrete(1025)), None),
        (with_memory(use_prev_action=False), None),
        (with_memory(model_type="LRU", agent="R2D2"), None),
        (with_memory(spaces.Box(-1, 1, (9,)), agent="PPO"), None),
    ],
)
def test_one_flag_gives_slots_to_many_discrete_actions(model, slots):
    layer = spec_of(**model).slots
    assert (layer and layer.options["actions"]) == slots


@pytest.mark.parametrize(
    "model",
    [
        with_memory("multi_discrete", agent="R2D2", gamma="auto"),
        pytest.param(with_memory(agent="PPO", lstm_layers=[4, 6]), marks=pytest.mark.slow),
        pytest.param(with_memory(agent=QR_DQN, head_dense=[]), marks=pytest.mark.slow),
    ],
)
def test_numpy_step_by_step_equals_keras_on_the_whole_sequence(model):
    rig, rollout = rollout_of_12(**model)
    _, warm = step_by_step(rig, rollout.steps.select(np.s_[:, :-1]), zero_state(rig))
    steps, passes = rig.collect().steps, rig.passes()
    assert steps.episode_start[:, 1:].any()
    assert not steps.episode_start[:, 0].all()

    for state, given in ((warm, warm), (zero_state(rig), warm[:, :0])):
        expected, expected_state = step_by_step(rig, steps, state)
        outputs, end_state = passes.run("online", tensors(steps), passes.state(tensors(given)))
        for name, output in outputs.items():
            own = expected["q_by_discount" if rig.blueprint.spec.discounts else name]
            np.testing.assert_allclose(output, own, rtol=1e-3, atol=1e-3)
        for name, piece in layout.views(rig.blueprint.state, expected_state).items():
            np.testing.assert_allclose(end_state[name], piece, rtol=1e-3, atol=1e-3)


def test_a_slot_counts_the_tries_of_its_own_combination_in_this_episode():
    rig, rollout = rollout_of_12(**with_memory(spaces.MultiDiscrete([3, 4])))
    taken = np.int32([[2, 2], [1, 1], [0, 0], [0, 1], [2, 3], [0, 1]])
    steps = rollout.steps.select(np.s_[:, :6])._replace(
        previous_action=np.stack([taken] * 3), episode_start=np.tile(np.arange(6) == 2, (3, 1))
    )
    state = layout.views(rig.blueprint.state, step_by_step(rig, steps, zero_state(rig))[1][0])
    assert state["slots_count"].tolist() == [0, 2, *[0] * 9, 1]
    np.testing.assert_allclose(state["slots_trace"][[1, 11]], [1.81, 0.9], rtol=1e-6)
    assert np.flatnonzero(state["slots_sums"].any(axis=0)).tolist() == [1, 11]


def test_a_stored_model_without_slots_gets_none():
    stored, settings = spec_of(**with_memory()), settings_of(model_type="Memory", **SMALL)
    before = stored._replace(trunk=tuple(x for x in stored.trunk if x != stored.slots))
    assert plan_models(settings, stored.env, stored=stored)["q"].slots
    assert not plan_models(settings, stored.env, stored=before)["q"].slots


def test_the_slots_do_not_decay():
    rig = Rig(env=toy_envs.AnySpaces, **SMALL, **with_memory())
    mask = layout.views(rig.network.trainable_shapes, decay_mask(rig.network.trainable))
    assert mask["lru_0/input/kernel"].all()
    assert [x.any() for name, x in mask.items() if name.startswith("slots/")] == [False] * 10


@pytest.mark.slow
def test_rewards_teach_never_to_open_a_door_twice(train):
    """Random play finds the prize in 64% of the episodes."""
    small = {"lstm_layers": [16], "head_dense": [16], "gamma": 0.5, "batch_size": 8}
    result = train(
        agent="R2D2", model_type="Memory", env=Doors, total_steps=12_000, eval_episodes=0, **small
    )
    policy = Policy.load(result.run_dir)
    assert sum(play(policy, Doors(), seed)[1] for seed in range(40)) >= 34
