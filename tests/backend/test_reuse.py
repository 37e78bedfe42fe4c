"""Runs that share a compiled update must be runs that would have traced the same one."""

import numpy as np
import pytest

from exarl_lite.agents.building import reuse
from exarl_lite.backend import cache, compiling
from exarl_lite.config.sections import OutputSettings, StopSettings
from tests.support import BRIEF, TOYS, Rig, contents
from tests.toy_envs import Aim, Sign

# Another value for all that `identity` leaves out, but for where and how a run writes.
OTHER = {"seed": 7, "learning_rate": 0.0123, "critic_learning_rate": 0.0045, "tau": 0.77}
OTHER |= {"entropy_coefficient": 0.3, "value_coefficient": 0.2, "clip_range": 0.01}
OTHER |= {"huber_delta": 0.02, "temperature": 0.4}
STOPS = {"n_episodes": 999, "total_steps": 77_777, "step_budget": 88_888, "target_return": 9.0}
STOPS |= {"time_limit": 99, "n_steps": 7, "eval_episodes": 3, "eval_interval": 55}
STOPS |= {"eval_max_steps": 6, "eval_share": 0.4, "eval_actions": "sample"}
STOPS |= {"baseline": lambda _: 0}


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    made, trace = [], compiling.Compiled._trace

    def noted(*arguments):
        made.append(result := trace(*arguments))
        return result

    monkeypatch.setattr(compiling.Compiled, "_trace", noted)
    return made


def weights_after_learning(**given):
    rig = Rig(**BRIEF | {"entropy_coefficient": 0.01} | given)
    for _ in range(6):
        rig.feed(2)
        rig.learner.learn()
    assert rig.learner.updates
    return rig.learner.trainer.weights


def test_every_setting_that_is_left_out_is_tried_here():
    assert STOPS.keys() == StopSettings.model_fields.keys()
    left_out = {*reuse.NOT_IN_THE_TRACE, *reuse.COEFFICIENTS} - {*OutputSettings.model_fields}
    assert left_out == {*OTHER, *STOPS, "seeds"}


@pytest.mark.parametrize(
    "given",
    [
        pytest.param({"agent": "PPO", "env": Aim}, id="PPO"),
        pytest.param({"agent": "DQN", "env": Sign}, id="DQN"),
        *(
            pytest.param({"env": Aim} | given, id=given["agent"], marks=pytest.mark.slow)
            for given in (
                {"agent": "A3C"},
                {
                    "agent": "SAC",
                    "teacher": lambda _: 12.0,
                    "critic_warm_up": 0,
                    "teacher_steps": 9,
                },
                {"agent": "TD3", "model_type": "GRU"},
                {"agent": "ModelBased", "imagined_steps": 2, "policy_delay": 1},
            )
        ),
    ],
)
def test_a_run_with_another_runs_update_learns_as_with_its_own(given, traces, tmp_path):
    weights_after_learning(**given)
    count, other = len(traces), given | OTHER | STOPS
    reused = weights_after_learning(**other)
    assert count and len(traces) == count
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cache.VARIABLE, str(tmp_path / "empty"))
        np.testing.assert_array_equal(weights_after_learning(**other), reused)
    texts = [program.text for program, _ in traces]
    assert texts[:count] == texts[count:]


@pytest.mark.parametrize("name", ["learning_rate", "tau", "huber_delta", "weight_decay"])
def test_a_setting_has_its_effect_whether_or_not_the_update_is_shared(name, traces):
    given = {"agent": "DQN", "env": Sign, "target_update_interval": 1, "learning_rate": 0.05}
    usual = weights_after_learning(**given)
    changed = weights_after_learning(**given | {name: OTHER.get(name, 0.5)})
    assert np.abs(changed - usual).max() > 1e-6
    assert len(traces) == (1 if name in OTHER else 2)


def test_seeds_trace_once(train, traces):
    train(**BRIEF, agent="DQN", env=f"{TOYS}:Sign", seeds=3)
    assert len(traces) == 1


def test_a_users_loss_that_has_been_edited_is_the_one_that_runs(train, tmp_path):
    found = []
    for factor in (1, 0):
        (tmp_path / "agent.py").write_text(
            "import exarl_lite\n"
            f"own = exarl_lite.Agent(based_on='DQN', loss=lambda x: {factor} * x.q_taken)\n"
            + "#"
            * factor  # or Python could take the file for unchanged
        )
        run_dir = train(**BRIEF, agent=f"{tmp_path}/agent.py:own", env=Sign).run_dir
        found.append(contents(run_dir)["learner/gradient_mean"].any())
    assert found == [True, False]
