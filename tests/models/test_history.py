"""The History core, and the size of usual changes by which it scales."""

import numpy as np
import pytest

from exarl_lite import UsageError
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.models import layout
from exarl_lite.models.numpy.cores import history
from exarl_lite.models.observation_vector import ObservationVector
from exarl_lite.models.spec import CHANGE_SIZE
from exarl_lite.workflows.messages import Collect
from tests import toy_envs
from tests.support import BRIEF, Rig

HISTORY = BRIEF | {"agent": "PPO", "model_type": "History", "envs_per_actor": 1}


def last_output(inputs, change_size, memory):
    """For rows of a reading and an action: the reading, and each record's sums by age."""
    step = history({CHANGE_SIZE: np.float32([change_size])}, {"memory": memory, "observed": 1})
    state = np.zeros((1, 1), "f"), np.zeros((1, 1), "f"), np.zeros((1, 3, memory), "f")
    for row in np.float32(inputs):
        output, *state = step(row[None], *state)
    return output[0, 0], output[0, 1:].reshape(3, -1)


def test_its_output_by_hand():
    readings, actions = [9, 9.5, 9, 10, 10, 8, 9], [0, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    now, (changes, acted, exists) = last_output(np.c_[readings, actions], 0.5, memory=6)
    assert now == 9
    # The ages 0, 1, 2 and 3 stand alone, and 4 and 5 are summed.
    np.testing.assert_allclose(changes, [2, -4 / 2, 0, 2 / 4, (-1 + 1) / 2**0.5 / 5], atol=1e-4)
    by_age = np.array([0.1, 0.2, 0.3, 0.4, (0.5 + 0.6) / 2**0.5]) / np.sqrt([1, 2, 3, 4, 5])
    np.testing.assert_allclose(acted, by_age, rtol=1e-5)
    np.testing.assert_allclose(exists, 0.3, rtol=1e-5)


def test_an_episodes_first_reading_is_no_change():
    _, (changes, _, exists) = last_output([[5, 0], [6, 0]], 1.0, memory=3)
    np.testing.assert_allclose([changes, exists], [[1, 0, 0], [0.3, 0, 0]], atol=1e-4)


@pytest.mark.parametrize(("usual", "seen"), [(0.01, 6), (0, 0)])
def test_a_jump_is_limited_and_ignored_in_an_entry_that_never_changed_in_training(usual, seen):
    assert last_output([[0, 0], [3, 0]], usual, memory=2)[1][0, 0] == seen


def test_a_usual_change_includes_an_episodes_last_step_but_not_the_reset():
    rig = Rig(**HISTORY | {"rollout_length": 40}, env=toy_envs.Counter, env_kwargs={"longest": 3})
    spec = rig.blueprint.spec
    (normalizer := Normalizer(spec, observations=True, reward_size=1)).update_inputs(
        [rig.collect()]
    )
    found = layout.views(spec.statistics_layout(), normalizer.flat)
    np.testing.assert_allclose(found[CHANGE_SIZE] / found["observation/scale"], [0, 1], rtol=1e-5)

    again = Normalizer(spec, observations=True, reward_size=1)
    again.set_state(normalizer.get_state())
    rollout = rig.collect()
    for one in (normalizer, again):
        one.update_inputs([rollout])
    np.testing.assert_allclose(again.flat, normalizer.flat, rtol=1e-6)


def test_new_statistics_do_not_look_like_a_change_to_an_actor():
    rig = Rig(**HISTORY, env=toy_envs.Ones)  # which always shows 0
    spec, snapshot = rig.blueprint.spec, rig.learner.snapshot()
    for mean in (1, 2):
        statistics = layout.views(spec.statistics_layout(), flat := snapshot.statistics.copy())
        statistics["observation/mean"][...], statistics[CHANGE_SIZE][...] = mean, 1
        rig.actors[0].handle(Collect(snapshot._replace(statistics=flat), 0))
    state = layout.views(rig.blueprint.state, rig.actors[0]._collector._stepper.state)
    assert state["history_0_last"] == -2 and not state["history_0_records"][0, 0].any()


def test_an_observation_of_every_kind_comes_back_from_its_vector():
    given = {"env": toy_envs.AnySpaces, "env_kwargs": {"observations": "everything"}}
    rig = Rig(**HISTORY | {"rollout_length": 64}, **given, conv_layers=[])
    (normalizer := rig.learner.shared.normalizer).update_inputs([rollout := rig.collect()])
    vector = ObservationVector(rig.blueprint.spec, normalizer.flat)
    parts = [x[0] for x in rollout.steps.observation]
    for part, again in zip(parts, vector.parts(vector.of(parts)), strict=True):
        np.testing.assert_allclose(again, part, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env_kwargs": {"observations": "image"}}, "needs vectors, but observation is an image"),
        ({"env_kwargs": {"observations": "window"}, "window_layers": [2]}, "Remove window_layers"),
    ],
)
def test_it_refuses_an_encoder(given, message):
    with pytest.raises(UsageError, match=message):
        Rig(**HISTORY, env=toy_envs.AnySpaces, **given)
