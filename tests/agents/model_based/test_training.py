"""ModelBased as a user runs it, and the model that it leaves."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Tuple
from gymnasium.utils.env_checker import check_env

import exarl_lite
from driver.main import main
from exarl_lite import Policy, Surrogate, UsageError
from exarl_lite.backend import interface as backend
from exarl_lite.data.on_policy import select
from exarl_lite.models import layout
from exarl_lite.run import checkpoints
from exarl_lite.tools.surrogate.learned_model import LearnedModel
from exarl_lite.tools.surrogate.plot import open_loop
from tests import toy_envs
from tests.agents.model_based.plants import LENGTH, LIMIT, SET_POINT, Deadbeat, Pipe, gentle
from tests.control.plants import Heater
from tests.support import BRIEF, Rig, contents, launch, play, rows, summary_of, tensors

pytestmark = pytest.mark.slow
PLANTS = "tests.agents.model_based.plants"
GIVEN = {"agent": "ModelBased", "env": f"{PLANTS}:Pipe", "step_budget": 700, "updates_per_step": 6}
TINY = BRIEF | {"model_dense": [4], "head_dense": [4], "imagined_steps": 2, "policy_delay": 1}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """With no teacher, so that its first episodes shut the plant down."""
    Pipe.steps = 0
    result = exarl_lite.train(**GIVEN, output_dir=tmp_path_factory.mktemp("run"), quiet=True)
    assert result.simulator_steps == Pipe.steps <= 700
    return result.run_dir


def mean_return(policy, env, episodes=30):
    return np.mean([play(policy, env, seed)[1] for seed in range(episodes)])


def test_it_comes_near_the_best_controller_in_a_few_hundred_steps(run_dir):
    assert mean_return(Policy.load(run_dir), Pipe()) > 1.25 * mean_return(Deadbeat(), Pipe())


def test_every_step_but_the_final_scores_is_in_replay_and_progress_is_shown(run_dir):
    summary, following = summary_of(run_dir), contents(run_dir)["replay-0/following"]
    assert summary["eval_steps"] // LENGTH == len(summary["eval_each"])
    stored = np.count_nonzero(following != np.arange(len(following)))
    assert stored == summary["env_steps"] + summary["learned_eval_steps"]
    assert stored == summary["simulator_steps"] - summary["eval_steps"]
    assert len(rows(run_dir / "evaluations.csv")) >= 4


def test_the_error_on_new_steps_is_logged_and_falls(run_dir):
    first, *_, last = (x for x in rows(run_dir / "metrics.csv") if x["model_error"])
    assert float(last["model_error"]) < min(0.3, float(first["model_error"]))
    assert float(last["model_reward_error"]) < 0.05 and float(last["model_trust"]) == 1


@pytest.fixture(scope="module")
def trained(run_dir):
    """A learner with the run's weights and steps, and one batch of them."""
    rig = Rig(**GIVEN, batch_size=512, update_block=1)
    checkpoints.restore(rig.learner, run_dir, checkpoints.read_manifest(run_dir))
    batches = rig.record_updates()
    rig.learn_for(1)
    return rig, select(batches[0], 0)


def gradient_of(rig, network):
    trainer = rig.learner.trainer
    call = backend.compiled(lambda *given: trainer.gradient(network, *given)[:2], xla=False)

    def gradient(batch):
        inputs = trainer.inputs(rig.learner.shared.normalizer.flat)
        values, loss = call(trainer.state, *tensors((batch, np.int32(1))), inputs)
        return backend.to_numpy(values), loss.metrics

    return gradient


def test_the_model_is_measured_on_fresh_steps_and_does_not_learn_from_them(trained):
    rig, batch = trained
    gradient, fresh = gradient_of(rig, "model"), batch.extras["field fresh"]
    (usual, metrics), (on_fresh, worse), (on_others, same) = (
        gradient(batch._replace(reward=batch.reward - 5 * x)) for x in (0 * fresh, fresh, 1 - fresh)
    )
    assert np.array_equal(on_fresh, usual) and not np.allclose(on_others, usual)
    errors = [float(x["model_reward_error"]) for x in (metrics, worse, same)]
    assert errors[0] == errors[2] < errors[1] / 5


def test_trust_rises_for_a_model_that_predicts_and_falls_for_one_that_does_not(trained):
    rig, batch = trained
    gradient, before = gradient_of(rig, "trust"), rig.learner.trainer.get_state()
    batch = batch._replace(extras=batch.extras | {"field fresh": np.ones_like(batch.reward)})
    rig.assign(**{"trust.weights": np.float32([0.75])})  # a trust of 0.5
    assert gradient(batch)[0] > 0  # so the shortfall shrinks
    weights = before["model.weights"]
    rig.assign(**{"model.weights": weights + np.random.default_rng(0).normal(0, 0.2, len(weights))})
    assert gradient(batch)[0] < 0
    rig.learner.trainer.set_state(before)


def test_without_trust_the_policy_learns_nothing_from_the_models_rewards(trained):
    rig, batch = trained
    gradient, before = gradient_of(rig, "actor"), rig.learner.trainer.get_state()
    wrong = before["model.weights"].copy()
    shapes = rig.others["model"].blueprint.weights
    layout.views(shapes, wrong)["squared_terms/kernel_0"][...] *= 2

    def depends_on_rewards(shortfall):
        found = []
        for weights in (before["model.weights"], wrong):
            rig.assign(**{"model.weights": weights, "trust.weights": np.float32([shortfall])})
            found.append(gradient(batch)[0])
        return found[0].any() and not np.array_equal(*found)

    assert depends_on_rewards(0) and not depends_on_rewards(1)
    rig.learner.trainer.set_state(before)


def test_the_surrogate_is_an_env_in_the_real_ones_units_on_which_controllers_do_alike(run_dir):
    env = Surrogate(run_dir)
    assert (env.observation_space, env.action_space) == (Pipe.observation_space, Pipe.action_space)
    check_env(env, skip_render_check=True)
    actions, _ = play(Deadbeat(), env, 0)
    assert len(actions) == LENGTH

    class Gentle(Deadbeat):
        def act(self, observation, *_):
            return gentle(observation)

    class FromTheSameStart(Pipe):
        def reset(self, *, seed):
            super().reset(seed=seed)
            self.error = env.reset(seed=seed)[0]["level"][0] - SET_POINT
            return self.readings(), {}

    for controller in (Deadbeat(), Gentle()):
        real, predicted = (
            np.array([play(controller, x, seed)[1] for seed in range(60)])
            for x in (FromTheSameStart(), env)
        )
        assert np.median(predicted / real) == pytest.approx(1, abs=0.35)


def test_the_surrogate_shuts_down_about_where_the_plant_does(run_dir):
    env, levels = Surrogate(run_dir), []
    episodes = rows(run_dir / "episodes.csv")
    assert any(x["terminated"] == "1" for x in episodes)
    for seed in range(20):
        env.reset(seed=seed)
        for _ in range(LENGTH):
            seen, reward, terminated, _, _ = env.step(np.float32([9.5 + seed % 2]))
            if terminated:
                levels.append(abs(seen["level"][0] - SET_POINT))
                assert reward == pytest.approx(-100)
                break
    assert len(levels) >= 10 and np.median(levels) == pytest.approx(LIMIT, abs=0.75)


@pytest.mark.stand_in
def test_another_run_trains_on_the_surrogate(run_dir, train):
    env = {"env": "exarl_lite:Surrogate", "env_kwargs": {"run": str(run_dir)}}
    other = train(**BRIEF, **env, agent="PPO").run_dir
    assert summary_of(other)["eval_return"] < 0
    with pytest.raises(UsageError, match="has no model of the env"):
        Surrogate(other)


def test_plot_draws_open_loop_predictions_that_follow_the_real_episode(run_dir, capsys):
    assert main(["plot", str(run_dir)]) == 0
    assert "Model_plot.png" in capsys.readouterr().out
    assert (run_dir / "Plots/Model_plot.png").stat().st_size > 10_000
    model = LearnedModel(run_dir)
    real = model.latest_episode()
    first, second, _ = open_loop(model, real, 10)
    levels = real.observation[0][:, 0]
    assert (second[:, 0, 0] == levels[10]).all() and second[:, -1, 0].std() > 0.05
    np.testing.assert_allclose(np.median(first[:, :, 0], axis=0), levels[:11], atol=0.6)


def test_a_recurrent_core_starts_from_demonstrations_and_resumes(
    run_dir, train, tmp_path, monkeypatch
):
    monkeypatch.setattr("exarl_lite.agents.teaching.phases._PREPARATION", (64, 64))
    record = ["--episodes", "2", "--record", str(path := tmp_path / "log.npz")]
    assert main(["evaluate", str(run_dir), *record]) == 0
    given = {"agent": "ModelBased", "env": GIVEN["env"], "model_type": "GRU", "eval_interval": 32}
    other = train(**TINY | given, demonstrations=path).run_dir
    summary, stored = summary_of(other), contents(other)
    assert summary["learned_eval_steps"] > 0 and stored["learner/model.gradient_mean"].any()
    assert stored["learner/outcome_scales"][-1] == 2 * LENGTH + 64 + summary["learned_eval_steps"]
    exarl_lite.resume(other)
    for name, array in contents(other).items():
        if name.startswith("learner/"):
            np.testing.assert_array_equal(array, stored[name], err_msg=name)
    assert len(play(Deadbeat(), Surrogate(other), 0)[0]) <= LENGTH


def test_it_learns_a_limit_that_the_reward_opposes_under_a_rate_limit_and_a_set_point(train):
    """The reward asks for up to 304 K, where the wall would be at 314 K."""
    given = {"limits": {"wall": {"max": 311}}, "action_rate_limit": 4, "env_kwargs": {"steps": 20}}
    given |= {"set_points": {"temperature": "wanted"}, "imagined_steps": 5, "memory_length": 2}
    given |= {"updates_per_step": 6}
    run = train(agent="ModelBased", env=Heater, total_steps=600, eval_episodes=0, **given).run_dir
    policy, env, finals = Policy.load(run), Heater(steps=20), {}
    for seed in range(12):
        play(policy, env, seed)
        finals[env.wanted] = env.temperature
    assert max(finals) > 303 and 299.8 < max(finals.values()) < 301
    assert all(abs(x - y) < 0.3 for x, y in finals.items() if x < 298.5)
    surrogate = Surrogate(run)
    assert surrogate.observation_space == env.observation_space
    assert play(policy, surrogate, 0)[1] < 0


class Gamble(Heater):
    """More power earns more, but above 303 K one step in ten costs 200."""

    def step(self, action):
        seen, _, *rest = super().step(action)
        loses = self.temperature > 303 and self.np_random.random() < 0.1
        return seen, self.temperature - 300 - 200 * loses, *rest


def test_a_rare_random_cost_counts_by_its_mean(train):
    given = {"model_type": "MLP", "imagined_steps": 4, "total_steps": 900, "eval_episodes": 0}
    given |= {"updates_per_step": 6}
    run = train(agent="ModelBased", env=Gamble, env_kwargs={"steps": 20}, **given).run_dir
    play(Policy.load(run), env := Gamble(steps=20), 0)
    assert env.temperature < 303  # by the median reward, 310 would be best


class Valves(toy_envs.AnySpaces):
    """Its actions are nested, and its steps last from 1 to 3 times the usual length."""

    def __init__(self):
        valves = Tuple([Box(0, 5, (2,)), Box(1, 9, (), np.int64)])
        super().__init__("tuple", Dict(feed=Box(-1, 3, (1,)), valves=valves))

    def info(self):
        return {"step_duration": self.np_random.uniform(1, 3)}


def test_the_surrogate_has_nested_spaces_and_durations_and_works_with_attention(train):
    given = {"agent": "ModelBased", "env": Valves, "model_type": "Attention", "eval_episodes": 0}
    given |= {"updates_per_step": 2, "learning_rate": 0.01}
    env, real = Surrogate(train(**TINY | given).run_dir), Valves()
    assert (env.observation_space, env.action_space) == (real.observation_space, real.action_space)
    with pytest.raises(UsageError, match="reset before"):
        env.step(env.action_space.sample())
    env.reset(seed=0)
    observation, *_, info = env.step(env.action_space.sample())
    assert observation in real.observation_space and 1.2 < info["step_duration"] < 3


def test_two_learners_stay_identical_on_agents_that_share_a_policy(tmp_path):
    given = TINY | {"agent": "ModelBased", "env": "examples/ring.py:Ring", "model_type": "MLP"}
    given |= {"envs_per_actor": 1, "total_steps": 1000, "eval_interval": 50, "learner_procs": 2}
    (other,) = launch(tmp_path, 4, {"ring": given}).values()
    assert (tmp_path / "ring.0.crc").read_text() == (tmp_path / "ring.1.crc").read_text()
    summary = summary_of(other)
    stored = contents(other)["learner/outcome_scales"][-1]
    assert summary["updates"] == pytest.approx(stored / 8 * TINY["updates_per_step"], abs=3)
    assert stored == summary["env_steps"] + summary["learned_eval_steps"] > summary["env_steps"]
    assert isinstance(Surrogate(other).observation_space, Box)
