import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exarl_lite import UsageError
from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.config.files import write_config
from exarl_lite.config.foreign import FOREIGN_KEYS
from exarl_lite.config.settings import Settings
from tests.support import ROOT, settings_of


def test_flags_win_over_the_config_which_wins_over_defaults(tmp_path):
    config = tmp_path / "c.json"
    config.write_text('{"agent": "PPO", "gamma": 0.5, "epochs": 3}')
    settings, *_ = configure(config, {"gamma": "0.7"})
    assert (settings.agent, settings.gamma, settings.epochs) == ("PPO", 0.7, 3)
    assert settings.rollout_length == settings_of(agent="PPO").rollout_length


@pytest.mark.parametrize("agent", ["DQN", "R2D2", "A3C", "PPO"])
def test_the_checked_in_config_leaves_each_agent_its_own_defaults(agent):
    settings, notices, *_ = configure(ROOT / "learner_cfg.json", {"agent": agent})
    assert settings == settings_of(agent=agent)
    assert settings.model_type == ("LSTM" if agent == "R2D2" else "MLP")
    assert notices == []


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("dense", "64,32", (64, 32)),
        ("dense", "[64, 32]", (64, 32)),
        ("dense", "[]", ()),
        ("dense", 7, (7,)),
        ("double_q", "False", False),
        ("total_steps", "1e5", 100_000),
        ("total_steps", 1e5, 100_000),
        ("total_steps", "null", None),
        ("learning_rate", "1e-3", 0.001),
        ("model_type", "lstm", "LSTM"),
        ("agent", "DQN-v0", "DQN"),
        ("agent", "DQN-v1", "DQN"),
        ("agent", "DQN-v2", "DQN"),
        ("agent", "A2C", "A3C"),
        ("env_kwargs", '{"g": 9.8}', {"g": 9.8}),
    ],
)
def test_values_are_read_as_people_write_them(key, value, expected):
    assert getattr(settings_of(**{key: value}), key) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"gama": 0.9}, ["'gama'", "Did you mean gamma"]),
        ({"gamma": 1.5}, ["gamma", "1.5", "less than or equal to 1"]),
        ({"gamma": "nan"}, ["gamma"]),
        ({"total_steps": 2.5}, ["total_steps", "2.5"]),
        ({"total_steps": True}, ["total_steps", "expected a number"]),
        ({"dense": "64,x"}, ["dense", "64,x"]),
        ({"agent": "CMA"}, ["'CMA'", "DQN, R2D2, A3C, PPO"]),
        (
            {"agent": "R2D2", "model_type": "MLP"},
            ["R2D2 needs", "LSTM, GRU, LRU, Attention, Memory or History"],
        ),
        ({"agent": "A2C", "workflow": "async"}, ["A2C", "async"]),
        ({"target_return": 1, "eval_episodes": 0}, ["target_return", "eval_episodes"]),
        ({"min_replay_size": 500, "buffer_capacity": 100}, ["500", "100"]),
        ({"model_type": "LSTM", "lstm_layers": []}, ["lstm_layers is empty"]),
        ({"epsilon_schedule": "ladder", "epsilon": 1}, ["at random for good"]),
        ({"agent": "R2D2", "use_lstm": False}, ["R2D2 needs"]),
        ({"learner_procs": 3, "batch_size": 2}, ["batch_size (2)", "3 learners"]),
        ({"workflow": "random", "target_return": 1}, ["random", "target_return"]),
        ({"workflow": "asnyc"}, ["nearest is async"]),
        ({"agent": "PP0"}, ["nearest is PPO"]),
        ({"run_id": "../up"}, ["run_id", "a folder's name"]),
        ({"n_steps": 1, "n-steps": 2}, ["n_steps is set twice"]),
        (
            {"agent": "PPO", "model_type": "GRU", "rollout_length": 10, "trajectory_length": 4},
            ["multiple of trajectory_length"],
        ),
        ({"framework": "tf2"}, ["framework", "Keras"]),
        ({"model": {"custom_model": "my_net"}}, ["path/file.py:my_net"]),
        ({"use_lstm": True, "use_attention": True}, ["use_attention", "use_lstm"]),
        ({"use_lstm": True, "model_type": "MLP"}, ["use_lstm", "MLP"]),
        ({"use_lstm": False, "model_type": "LSTM"}, ["use_lstm", "LSTM"]),
        ({"model": "LSTM"}, ["model_type"]),
    ],
)
def test_a_wrong_setting_is_named_with_the_way_out(given, words):
    with pytest.raises(UsageError) as caught:
        settings_of(**given)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    ("given", "notice"),
    [
        ({"agent": "DQN", "epochs": 3}, "epochs has no effect: not used by DQN."),
        (
            {"lstm_layers": [9]},
            "lstm_layers has no effect: model_type is MLP, which has no memory.",
        ),
        ({"model_type": "LSTM", "trajectory_length": 1}, "cannot learn what to remember"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(given, notice):
    (only,) = configure(None, given).notices
    assert notice in only


@pytest.mark.parametrize(
    ("given", "rollout", "sequence"),
    [
        ({"agent": "PPO", "rollout_length": 100}, 100, 50),
        ({"agent": "PPO", "rollout_length": 5}, 5, 5),
        ({"agent": "PPO", "trajectory_length": 20}, 260, 20),
        ({"agent": "A3C", "trajectory_length": 20}, 20, 20),
        ({"agent": "A3C", "rollout_length": 7}, 7, 7),
    ],
)
def test_rollouts_hold_whole_sequences_when_only_one_length_is_given(given, rollout, sequence):
    settings = settings_of(model_type="LSTM", **given)
    assert (settings.rollout_length, settings.trajectory_length) == (rollout, sequence)


RLLIB = {
    "use_lstm": True,
    "lstm_cell_size": 48,
    "lstm_use_prev_action": True,
    "lstm_use_prev_reward": True,
    "fcnet_hiddens": [32, 16],
    "max_seq_len": 8,
    "use_attention": False,
    "custom_model": "nets:tiny",
    "custom_model_config": {"width": 3},
}


@pytest.mark.parametrize(
    "given",
    [
        {"model": RLLIB},
        {"model": json.dumps(RLLIB)},
        {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in RLLIB.items()
        },
    ],
)
def test_rllib_spellings_mean_what_ours_do(given):
    assert settings_of(agent="PPO", **given) == settings_of(
        agent="PPO",
        model_type="LSTM",
        lstm_layers=[48],
        use_prev_action=True,
        use_prev_reward=True,
        dense=[32, 16],
        trajectory_length=8,
        custom_model="nets:tiny",
        custom_model_config={"width": 3},
    )


def test_a_flag_in_either_spelling_wins_over_the_file_in_the_other(tmp_path):
    config = tmp_path / "c.json"
    config.write_text('{"model_type": "MLP", "model": {"fcnet_hiddens": [5]}}')
    settings, *_ = configure(config, {"use_attention": "true", "dense": "6"})
    assert (settings.model_type, settings.dense) == ("Attention", (6,))


@pytest.mark.parametrize(("switch", "core"), [("use_attention", "MLP"), ("use_lstm", "Attention")])
def test_a_switch_set_false_turns_off_only_its_own_core(tmp_path, switch, core):
    (tmp_path / "c.json").write_text('{"use_attention": true}')
    assert configure(tmp_path / "c.json", {switch: "false"}).settings.model_type == core


def test_dqn_on_the_ladder_does_not_start_it_from_1():
    assert settings_of(epsilon_schedule="ladder").epsilon == settings_of(agent="R2D2").epsilon < 1


@pytest.mark.parametrize("agent", ["DQN", "R2D2", "A3C", "PPO"])
@pytest.mark.parametrize("model_type", ["LSTM", "Attention"])
def test_a_written_config_reads_back_the_same_without_notices(tmp_path, agent, model_type):
    settings = settings_of(agent=agent, model_type=model_type, env_wrappers="a:B", seed=3)
    write_config(tmp_path / "config.json", settings)
    assert configure(tmp_path, {})[:2] == (settings, [])


def test_a_file_named_in_a_config_is_found_beside_it():
    settings, *_ = configure(ROOT / "examples" / "sensor_window.json", {})
    assert settings.env == f"{ROOT / 'examples' / 'sensor_window.py'}:SensorWindow"


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01e.,-[]{}x", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(
    st.dictionaries(
        st.sampled_from([*settings_class().model_fields, *FOREIGN_KEYS]), ANY_JSON, max_size=2
    )
)
def test_any_json_gives_settings_or_a_one_line_message(values):
    try:
        outcome = settings_of(**values)
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert isinstance(outcome, Settings)
