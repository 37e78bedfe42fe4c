"""EXARL's config folders and keys."""

import json
import os
import re
from pathlib import Path

import pytest

from exarl_lite import UsageError, paths
from exarl_lite.agents.behaviours import exploration_rates
from exarl_lite.agents.configure import configure
from tests.support import ROOT, launch, rows, settings_of, stand_in_learner, summary_of

EXARL = ROOT.parent / "shared" / "exarl"
needs_folders = pytest.mark.skipif(
    not EXARL.is_dir(), reason="EXARL's folders are not beside this checkout, in ../shared/exarl"
)
CASES = [(folder, model) for folder in ("master", "fixBroken") for model in ("MLP", "LSTM")]
# Keys whose value in those folders asks for just what happens here.
MET_AS_THEY_ARE = {"optimizer", "out_activation", "action_type", "profile", "cutoff"}
MET_AS_THEY_ARE |= {"save_weights_per_episode", "clip_rewards", "episode_block"}


@needs_folders
@pytest.mark.parametrize(("folder", "model"), CASES)
def test_each_key_of_a_real_folder_is_honoured_or_in_the_one_notice(folder, model):
    _, notices, origins, *_ = configure(EXARL / folder, {"model_type": model})
    (unused,) = (notice for notice in notices if "no effect" in notice)
    listed = set(re.findall(r"\w+", re.sub(r": .*", "", unused)))
    honoured = {
        origin.partition(", from ")[2] or key for key, origin in origins.items() if "json" in origin
    }
    top = json.loads((EXARL / folder / "learner_cfg.json").read_text())
    names = f"agent_cfg/{top['agent']}", f"workflow_cfg/{top['workflow']}", f"model_cfg/{model}"
    keys = {
        *top,
        *(
            key
            for name in names
            for key in json.loads((EXARL / folder / f"{name}.json").read_text())
        ),
    }
    assert keys - listed - honoured - {"model_type"} <= MET_AS_THEY_ARE
    assert "default_env_cfg" in listed


@needs_folders
def test_the_master_folder_keeps_its_meaning():
    s = configure(EXARL / "master", {}, ranks=4).settings
    assert (s.agent, s.model_type, s.workflow, s.n_episodes, s.n_steps) == (
        "DQN",
        "LSTM",
        "async",
        50,
        10,
    )
    assert (s.gamma, s.tau, s.target_update_interval, s.batch_size) == (0.75, 0.5, 1, 5)
    assert (s.lstm_layers, s.dropout, s.priority_exponent) == ((56, 56, 56), 0.1, 0)
    assert s.buffer_capacity == 3 * 1000  # mem_length is per actor
    epsilon = 0.9  # as EXARL decays it, in the mean: by 0.999 with each random action
    for _ in range(5000):
        epsilon *= 0.999**epsilon
    assert exploration_rates(s, 5000, 1)[0] == pytest.approx(epsilon, rel=1e-3)


@needs_folders
def test_the_fix_broken_folder_keeps_its_meaning_and_flags_pick_its_files():
    s, notices, origins, *_ = configure(
        EXARL / "fixBroken", {"agent": "DQN-v2", "model_type": "LSTM", "gamma": 0.5}
    )
    assert (s.buffer, s.buffer_capacity, s.seed, s.gamma) == ("TrajectoryBuffer", 10_000, 42, 0.5)
    assert exploration_rates(s, 100, 1) == exploration_rates(s, 10**6, 1) == 0.05
    assert origins["buffer"].endswith("DQN-v2.json") and origins["gamma"] == "given directly"
    assert any("trajectory_length of 1 cannot learn" in notice for notice in notices)
    assert any(
        "update_target_frequency" in notice and "steadies nothing" in notice for notice in notices
    )


@needs_folders
@pytest.mark.slow
def test_both_folders_train_in_one_process_and_on_3_ranks(train, tmp_path):
    plan = {
        f"{folder} {model}": {"config": str(EXARL / folder), "model_type": model, "xla": False}
        for folder, model in CASES
    }
    with stand_in_learner():
        runs = list(launch(tmp_path, 3, plan).values())
    runs += [train(**given).run_dir for given in plan.values()]
    for run_dir, episodes in zip(runs, [50, 50, 100, 100] * 2, strict=True):
        assert len(rows(run_dir / "episodes.csv")) == episodes
        assert summary_of(run_dir)["updates"] > 0


def test_a_folder_falls_back_on_its_default_file_or_says_what_it_skips(tmp_path, monkeypatch):
    for name, text in {
        "learner_cfg.json": '{"agent": "PPO", "gamma": 0.1, "seed": 1}',
        "agent_cfg/DQN-v0.json": '{"seed": 2}',
        "env_cfg/default_env_cfg.json": '{"discount": 0.2, "n_steps": 5}',
        "model_cfg/mlp.json": '{"gamma": 0.3}',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    with paths.pinned_start_folder():
        os.chdir("env_cfg")  # as an env may
        s, (notice, _), *_ = configure(Path("learner_cfg.json"), {})
    assert (s.seed, s.n_steps, s.gamma) == (1, 5, 0.3)
    assert "agent_cfg has no PPO.json" in notice


@pytest.mark.parametrize(
    ("theirs", "ours", "notice"),
    [
        ({"workflow": "rma"}, {"workflow": "async"}, "rma workflow runs as async"),
        ({"buffer": "nStepBuffer"}, {"buffer": "ReplayBuffer"}, "return_steps"),
        ({"workflow": "async", "episode_block": "True"}, {"workflow": "sync"}, "episode_block"),
        ({"update_target_frequency": 400}, {"target_update_interval": 200}, None),
        ({"log_level": [0, 3]}, {"verbose": True}, None),
        ({"gauss_noise": [0.1, 0.3]}, {"dropout": 0.2}, "mean of gauss_noise"),
        ({"optimizer": "sgd"}, {}, "optimizer has no effect: the optimizer is Adam"),
        ({"agent": "TD3-v1", "model_type": "AC"}, {"agent": "TD3"}, None),
        ({"agent": "DDPG-v0", "std_dev": 0.3}, {"agent": "DDPG", "action_noise": 0.3}, None),
        ({"agent": "SAC-v0", "value_lr": 0.1}, {"agent": "SAC"}, "no value network"),
        (
            {"agent": "SAC", "sac_alpha": 0.2, "ent_coef": "auto", "target_entropy": "auto"},
            {"agent": "SAC", "temperature": 0.2, "learn_temperature": False},
            None,
        ),
        (
            {"agent": "TD3", "actor_dense_act": "elu", "critic_dense_act": "tanh"},
            {"agent": "TD3", "activation": "elu"},
            "critic_dense_act has no effect",
        ),
        ({"weight_file": "w.h5"}, {}, "pickles"),
        ({"agent": "PPO", "priority_scale": 0.6}, {"agent": "PPO"}, "priority_scale has no effect"),
    ],
)
def test_a_key_of_theirs_becomes_ours(theirs, ours, notice):
    settings, notices, *_ = configure(None, theirs)
    assert settings == settings_of(**ours)
    assert [notice in said for said in notices] == [True] * bool(notice)


def test_a_folder_for_an_actor_and_a_critic_keeps_its_meaning(tmp_path):
    model = {"actor_lr": 0.002, "actor_lstm_layers": [8, 9], "actor_gauss_noise": [0.1, 0.1]}
    model |= {"actor_out_act": "tanh", "actor_optimizer": "adam", "actor_activation": "tanh"}
    model |= {"critic_lr": 0.004, "critic_lstm_layers": [8, 9], "critic_concat_dense": [5, 6]}
    model |= {"critic_out_act": "tanh", "critic_regularizer": [0.1, 0.1], "std_dev": 0.4}
    for name, content in {
        "learner_cfg": {"agent": "TD3-v0", "model_type": "AC_LSTM", "n_episodes": 5},
        "agent_cfg/TD3-v0": {"tau": 0.005, "epsilon": 1, "replay_buffer_type": "PER"},
        "model_cfg/AC_LSTM": model,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    s, (notice,), *_ = configure(tmp_path, {})
    assert (s.agent, s.model_type, s.lstm_layers, s.dropout) == ("TD3", "LSTM", (8, 9), 0.1)
    assert (s.learning_rate, s.critic_learning_rate, s.critic_dense) == (0.002, 0.004, (5, 6))
    assert (s.tau, s.action_noise, s.buffer) == (0.005, 0.4, "PrioritizedReplayBuffer")
    unused = {"critic_out_act", "critic_regularizer", "epsilon"}
    assert set(re.findall(r"(\w+): ", notice)) == unused


def test_clip_rewards_clips_the_logs_too(train):
    result = train(workflow="random", n_episodes=5, n_steps=4, clip_rewards="[0, 0.25]")
    assert result.eval_return == 1


@pytest.mark.parametrize(
    ("agent", "nearest"),
    [("DDPGSoftmax-v0", "DDPG"), ("TQC", "SAC"), ("BSUITE-DQN-v0", "DQN"), ("IMPALA", "A3C")],
)
def test_an_agent_that_we_lack_is_refused_with_the_nearest(agent, nearest):
    with pytest.raises(UsageError, match=f"{agent}.*nearest is {nearest}"):
        settings_of(agent=agent)


@needs_folders
@pytest.mark.parametrize(
    ("folder", "flags", "key", "expected"),
    [
        ("fixBroken", {"loss": "huber"}, "huber_delta", 1),
        ("master", {"tau": 0.5}, "target_update_interval", 1),
        ("fixBroken", {"epsilon": 1, "epsilon_schedule": "exponential"}, "epsilon_min", 0.05),
        ("fixBroken", {"use_lstm": True}, "lstm_layers", (56, 56, 56)),
        ("fixBroken", {"nactions": 5}, "action_bins", 5),
        ("fixBroken", {"target_update_interval": 7}, "target_update_interval", 7),
    ],
)
def test_a_flag_wins_over_a_folder(folder, flags, key, expected):
    assert getattr(configure(EXARL / folder, flags).settings, key) == expected
