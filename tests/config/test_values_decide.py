"""A setting's value decides what happens, never whether it was typed or how many others were."""

import json
import random
import re
import shutil

import pytest

from exarl_lite import UsageError
from exarl_lite.agents.configure import configure, fitted_to_env
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.config.cores import CORES
from exarl_lite.config.files import plain, write_config
from exarl_lite.config.settings import EnvLayout
from exarl_lite.policy import policy_files
from exarl_lite.tools.trained import open_trained
from tests.support import ROOT, settings_of

PAIRS = [
    {"agent": agent, "model_type": core}
    for agent in BUILT_IN
    for core in ("MLP", *CORES, "mine:core")
    if (agent, core) != ("R2D2", "MLP")
]
# What other defaults follow.
CHANGES = [
    *({"teacher": "mine:pid"}, {"demonstrations": "log.npz"}, {"warm_start": "earlier"}),
    *({"total_steps": 2000}, {"step_budget": 9000}, {"buffer_capacity": 300}),
    *({"trajectory_length": 20}, {"rollout_length": 100}, {"envs_per_actor": 2}),
    *({"epsilon_schedule": "ladder"}, {"epsilon": 0.01}, {"epsilon_min": 0.3}),
    *({"noise_correlation": 0.9}, {"initial_noise": 0.05}, {"burn_in": 2}),
]
LAYOUTS = [EnvLayout(), EnvLayout(1, 1, True, True), EnvLayout(8, 8, True), EnvLayout(3, 1, True)]


def outcome(config, flags, layout=LAYOUTS[0]):
    resolved = configure(config, flags)
    return plain(dict(fitted_to_env(resolved.settings, resolved.chosen, layout)))


@pytest.mark.parametrize("agent", BUILT_IN)
def test_typing_settings_at_the_values_that_they_would_have_had_changes_nothing(agent):
    """The keys are split at random into halves, and each half is typed in turn."""
    chance, tried = random.Random(agent), 0
    for pair in (x for x in PAIRS if x["agent"] == agent):
        for count, layout in zip((0, 1, 2, 3), chance.sample(LAYOUTS, 4), strict=True):
            base = pair | {k: x for some in chance.sample(CHANGES, count) for k, x in some.items()}
            try:
                expected = outcome(None, base, layout)
            except UsageError:
                continue
            keys, tried = chance.sample(list(expected), len(expected)), tried + 1
            for some in (keys[::2], keys[1::2]):
                assert outcome(None, base | {x: expected[x] for x in some}, layout) == expected
    assert tried > 12


def test_a_key_of_sequences_does_not_turn_off_whole_episodes():
    for value in (0.9, 0.5):
        given = {"agent": "R2D2", "model_type": "Memory", "priority_exponent": value}
        s, (notice,), *_ = configure(None, given)
        assert s.trajectory_length == s.memory_length == "auto" and "trajectory_length" in notice


def test_a_solver_s_one_env_may_be_typed():
    given = {"agent": "PPO", "envs_per_actor": 1}
    assert outcome(None, given, LAYOUTS[1])["rollout_length"] == 4 * 256


@pytest.mark.parametrize(
    ("name", "version", "weight_decay"),
    [
        ("mine.json", {}, 0.5),
        ("config.json", {}, 0.5),
        ("copy.json", {"format_version": 2}, 0),
        ("config.json", {"format_version": 2}, 0),
    ],
)
def test_only_an_old_run_s_config_keeps_old_defaults(tmp_path, name, version, weight_decay):
    values = plain(dict(settings_of(agent="R2D2", model_type="Memory")))
    del values["weight_decay"]
    (tmp_path / name).write_text(json.dumps(values | version))
    assert configure(tmp_path / name, {}).settings.weight_decay == weight_decay


def test_an_old_best_json_of_tune_takes_the_defaults(tmp_path):
    values = {"format_version": 2, "agent": "R2D2", "model_type": "Memory"}
    (tmp_path / "best.json").write_text(json.dumps(values))
    assert configure(tmp_path / "best.json", {}).settings.weight_decay == 0.5


def test_a_long_config_keeps_its_values_when_a_teacher_is_added():
    values = plain(dict(settings_of()))
    assert configure(values, {"teacher": "mine:pid"}).settings.epsilon == values["epsilon"] == 1


@pytest.mark.parametrize("agent_file", [{"gamma": 0.5}, {"epsilon": 0.3}, {"use_attention": True}])
def test_flags_at_their_values_change_nothing_in_a_folder_of_exarl(tmp_path, agent_file):
    (tmp_path / "agent_cfg").mkdir()
    (tmp_path / "agent_cfg" / "default_agent_cfg.json").write_text(json.dumps(agent_file))
    (tmp_path / "learner_cfg.json").write_text('{"lstm_cell_size": 8}')
    expected = outcome(tmp_path, {})
    for key in ("tau", "epsilon", "epsilon_schedule", "epsilon_decay_steps", "model_type"):
        assert outcome(tmp_path, {key: expected[key]}) == expected, key


@pytest.mark.parametrize(
    ("flags", "steps"),
    [({"env": "Pendulum-v1"}, 7), ({"n_steps": "null"}, 7), ({"n_steps": "9"}, None)],
)
def test_a_policy_keeps_its_horizon_when_its_own_env_is_typed(tmp_path, monkeypatch, flags, steps):
    run = shutil.copytree(ROOT / "tests/stored/format_2/td3", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"n_steps": None, "eval_max_steps": None}))
    monkeypatch.setattr(policy_files, "load_notes", lambda _: {"horizon": 7})
    assert open_trained(run, flags).source.settings.eval_max_steps == steps


@pytest.mark.parametrize("teacher", ["mine:pid", "moved:pid"])
def test_naming_a_taught_run_s_teacher_again_keeps_the_values_that_the_run_chose(tmp_path, teacher):
    chosen = {"baseline": None, "epsilon": 1.0, "teacher_steps": 1000}  # the untaught defaults
    run = settings_of(teacher="mine:pid", total_steps=2000, **chosen)
    write_config(tmp_path / "config.json", run)
    assert dict(configure(tmp_path, {"teacher": teacher}).settings).items() >= chosen.items()


def test_the_manual_s_tables_give_every_default_if_the_lower_preset_wins():
    page = (ROOT / "docs" / "settings.md").read_text()
    presets, keys = (page.split(f"<!-- {x} -->")[1].split("<!--")[0] for x in ("presets", "keys"))
    usual = dict(re.findall(r"^\| `(\w+)`.*\| (.*?)(?:, unless.*)? \|$", keys, re.M))
    rows = re.findall(r"^\| `\w+` \| (.*) \| (.*) \| (.*) \|$", presets, re.M)
    for pair in (x for x in PAIRS if x["agent"] != "random"):
        listed, model = dict(usual), pair["model_type"]
        for agents, models, values in rows:
            fits = {"any": True, "any but MLP": model != "MLP"}.get(models, model in models)
            if fits and pair["agent"] in agents.split(", "):
                listed |= re.findall(r"`(\w+)` ([^<]+)", values)
        for key, value in plain(dict(settings_of(**pair))).items():
            text = listed[key].replace("unset", "null")
            read = text if isinstance(value, str) else json.loads(text)
            assert key in pair or read == value, (key, pair)


def test_a_run_that_is_too_short_for_the_default_min_replay_size_is_told_so():
    (notice,) = configure(None, {"agent": "DQN", "total_steps": 800}).notices
    assert "min_replay_size (1,000)" in notice
