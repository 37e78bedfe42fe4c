"""Settings as the users of other libraries give them, and those that would fail in silence."""

import os
import time

import pytest

from driver import commands
from driver.main import main
from exarl_lite import UsageError
from exarl_lite.agents import footprint
from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.config.foreign import training_keys
from exarl_lite.data.buffers.ram import machine_bytes
from exarl_lite.models import layout
from tests import toy_envs
from tests.support import BRIEF, Rig


def notices(**given):
    return " ".join(configure(None, given).notices)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"n_timesteps": "5e4", "n_envs": 2}, {"total_steps": 50_000, "envs_per_actor": 2}),
        (
            {"buffer_size": 900, "learning_starts": 9},
            {"buffer_capacity": 900, "min_replay_size": 9},
        ),
        ({"env_config": {"a": 1}, "lr": 0.5}, {"env_kwargs": {"a": 1}, "learning_rate": 0.5}),
        ({"model": {"head_fcnet_hiddens": [7]}}, {"head_dense": (7,)}),
        ({"use_attention": True, "attention_dim": 32, "lstm_cell_size": 8}, {"lstm_layers": (32,)}),
    ],
)
def test_a_key_with_the_same_meaning_is_translated(given, expected):
    assert dict(configure(None, given).settings).items() >= expected.items()


def test_the_table_names_only_keys_that_we_have_and_hides_none_of_them():
    ours = settings_class().model_fields.keys()
    assert set(training_keys.RENAMED.values()) <= ours and ours.isdisjoint(training_keys.KEYS)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("num_workers", "mpiexec -n"),
        ("log_std_init", "noise on Box actions"),
        ("conv_filters", "Use conv_layers"),
        ("train_freq", "updates_per_step"),
        ("buffer_sizes", "Did you mean buffer_capacity"),
        ("learning_rat", "Did you mean learning_rate"),
        ("clipnorms", "See --help"),
        ("num_particles", "See --help"),
    ],
)
def test_any_other_key_is_refused_with_advice_that_is_related(key, advice):
    with pytest.raises(UsageError, match=advice):
        configure(None, {key: 1})


@pytest.mark.parametrize("agent", ["PPO", "A2C"])
def test_n_steps_as_in_stable_baselines_gets_a_notice(agent):
    assert "rollout_length" in notices(agent=agent, n_steps=32)
    assert not notices(agent=agent, n_steps=32, rollout_length=8) and not notices(n_steps=32)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"agent": "SAC", "n_steps": 3}, "use return_steps"),
        ({"agent": "DQN", "n_steps": 5, "return_steps": 5}, "use return_steps"),
        ({"agent": "PPO", "n_steps": 256, "rollout_length": 256}, "use rollout_length"),
        ({"buffer_size": 9000, "target_update_interval": 600}, "set it to 300"),
        ({"agent": "SAC", "model_type": "LSTM", "batch_size": 256}, "256 sequences"),
        ({"agent": "SAC", "ent_coef": 0.1}, "learn_temperature"),
        ({"agent": "PPO", "model_type": "LSTM", "net_arch": [32]}, "use head_dense"),
        ({"agent": "R2D2", "lstm_layers": 2}, "[64, 64]"),
    ],
)
def test_a_name_with_another_meaning_elsewhere_gets_a_notice(given, advice):
    assert advice in notices(**given)


def test_a_cap_on_episodes_under_its_other_name_gets_no_notice():
    assert not notices(agent="SAC", max_episode_steps=3)


@pytest.mark.stand_in
def test_a_schedule_that_is_longer_than_the_run_gets_a_notice(train, capsys):
    assert "only 4,500" in notices(target_update_interval=10_000, total_steps=10_000)
    assert not notices(target_update_interval=10_000)
    assert "min_replay_size" in notices(min_replay_size=50_000, total_steps=10_000)
    assert "hardly fall" in notices(epsilon_decay_steps=10**6, total_steps=10_000)
    train(**BRIEF | {"total_steps": None}, n_episodes=20, env=toy_envs.Toy)
    assert "target network never changes" in capsys.readouterr().err


def test_the_keys_of_an_idle_lstm_do_not_shape_attention(tmp_path):
    (tmp_path / "c.json").write_text(
        '{"model": {"lstm_cell_size": 256, "lstm_use_prev_action": true}}'
    )
    s, (notice,), *_ = configure(tmp_path / "c.json", {"use_attention": True})
    assert (s.lstm_layers, s.use_prev_action) == ((64,), False) and "lstm_cell_size" in notice


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ({"dense": "100000,100000"}, "dense"),
        ({"model_type": "GRU", "lstm_layers": 10**5}, "lstm_layers"),
        ({"batch_size": "1e7"}, "batch_size"),
        ({"model_type": "LSTM", "burn_in": 10**8}, "length"),
        ({"agent": "PPO", "rollout_length": 10**9}, "rollout_length"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_at_once_with_both_sizes(
    train, monkeypatch, given, key
):
    monkeypatch.setattr(footprint, "machine_bytes", lambda: 16 << 30)
    started = time.monotonic()
    with pytest.raises(
        UsageError, match=rf"at least [\d,.]+ GiB, but this machine has 16.0 GiB.*{key}"
    ):
        train(**given)
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("core", ["MLP", "GRU", "Attention"])
def test_the_estimate_of_a_model_is_a_lower_bound_and_near_it(core):
    rig = Rig(env=toy_envs.AnySpaces, env_kwargs={"observations": "everything"}, model_type=core)
    estimate = footprint._size([rig.blueprint.spec]).parameters
    assert 0.3 < estimate / layout.size(rig.blueprint.weights) <= 1


@pytest.mark.parametrize(
    ("entry", "folder", "name"),
    [("0::", "", "memory.max"), ("5:cpu,memory:", "memory", "memory.limit_in_bytes")],
)
def test_the_least_limit_from_our_control_group_up_holds(tmp_path, entry, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{entry}/slurm/job_7/step_0\n")
    (own := tmp_path / "sys/fs/cgroup" / folder / "slurm/job_7/step_0").mkdir(parents=True)
    assert machine_bytes(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group, limit in ((own, "max"), (own.parent, 4000), (own.parents[1], 9000)):
        (group / name).write_text(f"{limit}\n")
    assert machine_bytes(tmp_path) == 4000


@pytest.mark.parametrize("command", commands._COMMANDS)
def test_each_command_has_a_help_of_its_own(command, capsys):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"Usage: python -m driver {command} ") and "--gamma" not in text
