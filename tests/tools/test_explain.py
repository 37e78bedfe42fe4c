import json

import numpy as np
import pytest

from driver.main import main
from exarl_lite.envs.batched import Episode
from exarl_lite.policy.policy_files import load_network
from exarl_lite.tools.explain.ablations import RandomPolicy, TruncatedHistory
from exarl_lite.trajectory import Timesteps
from tests import toy_envs
from tests.budget_envs import Counted, counted
from tests.support import BRIEF, TOYS, Rig

LEARNED = {"agent": "PPO", "model_type": "GRU", "dense": [], "lstm_layers": [32], "gamma": 0.5}
LEARNED |= {
    "xla": False,
    "learning_rate": 0.01,
    "eval_interval": 2000,
    "eval_episodes": 30,
    "total_steps": 150_000,
}


def explain(run_dir, *options):
    assert main(["explain", str(run_dir), *options]) == 0
    return json.loads((run_dir / "explain.json").read_text())


@pytest.mark.parametrize(("lag", "expected"), [(0, 0), (1, 1), (3, 4)])
@pytest.mark.slow
def test_the_lag_of_a_task_is_found_to_the_grids_precision(train, lag, expected):
    run_dir = train(
        **LEARNED, env=f"{TOYS}:Lagged", env_kwargs={"lag": lag}, target_return=1
    ).run_dir
    report = explain(run_dir)
    assert report["memory_steps"] == expected
    assert ("an MLP may do" in report["advice"]) == (lag == 0)
    assert report["random"]["mean"] == pytest.approx(0.5, abs=2 * report["random"]["margin"])
    assert (run_dir / "Plots" / "Memory_plot.png").read_bytes().startswith(b"\x89PNG")

    if lag == 3:
        config = json.loads((run_dir / "config.json").read_text())
        (run_dir / "config.json").write_text(json.dumps(config | {"trajectory_length": 2}))
        assert "trajectory_length is too short" in explain(run_dir)["advice"]


def test_a_policy_that_is_no_better_than_random_is_called_so(tmp_path):
    policy = Rig(**BRIEF, model_type="LSTM", env=toy_envs.Lagged).save(tmp_path)
    report = explain(policy, "--env", f"{TOYS}:Lagged")
    assert report["memory_steps"] is None and "no better than random" in report["advice"]


@pytest.mark.parametrize("core", ["LSTM", "Attention"])
@pytest.mark.parametrize("k", [0, 1, 3])
def test_forgetting_equals_starting_anew_k_steps_back(tmp_path, core, k):
    model = {"agent": "R2D2", "model_type": core, "env": toy_envs.AnySpaces}
    network = load_network(Rig(**BRIEF, **model).scramble().save(tmp_path))
    rng = np.random.default_rng(0)
    history = [
        Timesteps(
            (rng.normal(size=(2, 4)).astype("f"),),
            rng.integers(3, size=(2, 1), dtype=np.int32),
            rng.normal(size=2).astype("f"),
            np.full(2, t == 0),
            np.ones((2, 3), bool),
        )
        for t in range(9)
    ]
    forgetful = TruncatedHistory(network, k)
    state = forgetful.initial_state(2)
    for t, step in enumerate(history):
        outputs, state = forgetful(step, state)
        first, *rest = history[max(0, t - k) : t + 1]
        memory = network.initial_state(2)
        for seen in (first._replace(episode_start=np.ones(2, bool)), *rest):
            expected, memory = network(seen, memory)
        np.testing.assert_allclose(outputs["q_values"], expected["q_values"], atol=1e-5)


@pytest.mark.stand_in
def test_it_says_what_it_will_cost_and_takes_a_cap(train, tmp_path, capsys):
    kwargs = {"ledger": str(tmp_path), "shortest": 9}
    run_dir = train(**BRIEF, model_type="GRU", env=Counted, env_kwargs=kwargs).run_dir
    before = counted(tmp_path)
    report = explain(run_dir, "--step_budget", "500")
    assert report["simulator_steps"] == counted(tmp_path) - before == 486  # 6 sets of 9 episodes
    assert capsys.readouterr().out.startswith("This will take about 486 simulator steps")
    assert main(["explain", str(run_dir), "--step_budget", "50"]) == 2
    assert counted(tmp_path) - before == 486


def test_advice_goes_by_the_k_that_cannot_be_told_from_full_memory(tmp_path, monkeypatch):
    """Random play costs 1,000, so that a cost of 2 in place of 1 keeps 95% of the lead."""

    class Scripted:
        def __init__(self, player, envs, seeds, **_):
            k = getattr(player, "_copies", 99) - 1
            cost = (
                1000 if isinstance(player, RandomPolicy) else 500 if k == 0 else 2 if k < 4 else 1
            )
            self.done, self.play = True, lambda: self
            self.in_order = lambda: [Episode(-cost - seed % 7 / 10, 50) for seed in seeds]

    monkeypatch.setattr("exarl_lite.tools.stopping.Episodes", Scripted)
    policy = Rig(**BRIEF, model_type="GRU", env=toy_envs.Toy).save(tmp_path)
    report = explain(policy, "--env", f"{TOYS}:Toy")
    assert (report["memory_steps"], report["full_memory_steps"]) == (1, 4)
    assert "its last 4 steps" in report["advice"]
