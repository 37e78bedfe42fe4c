import json
import re
import shutil

import imageio.v3 as imageio
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from driver.main import main
from exarl_lite.agents.configure import settings_class
from exarl_lite.config.foreign import FOREIGN_KEYS
from exarl_lite.tools.inspection import schema
from tests import toy_envs
from tests.support import BRIEF, ROOT, TOYS, Rig, flags, python, summary_of


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--agent R2D2 --model_type MLP", "LSTM, GRU, LRU, Attention, Memory or History"),
        ("--dense 64 64", "64,64"),
        ("--seed 1 --seed=2", "twice"),
        ("--total_steps", "total_steps"),
        ("--config", "--config"),
        ("--config nowhere.json", "nowhere.json"),
        ("-n 3", "scripts/train -n"),
        ("trian", "Unknown command"),
        ("summary nowhere", "nowhere is not a folder"),
        ("--config a --config_path b", "the same flag"),
        ("resume .", "holds no config.json"),
        ("plot", "folders of runs"),
        ("check --ranks 0", "--ranks"),
        ("check --env Nope-v0", "Nope"),
        ("explain . --episodes 1", "from 2"),
        ("tune", "--space"),
        ("evaluate", "one run's folder"),
        ("evaluate . --episodes 0", "--episodes"),
        ("evaluate . --gamma 1", "does not take --gamma"),
        ("export . --format onnx", "--output"),
    ],
)
def test_wrong_input_exits_2_with_one_line(capsys, tmp_path, line, message):
    assert main(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said
    assert list(tmp_path.iterdir()) == []


def test_wrong_settings_are_refused_before_tensorflow_or_mpi_load():
    script = """
import sys
from driver.main import main
assert main(["--env", "Pendulum-v1"]) == 2
print([name for name in ("tensorflow", "keras", "mpi4py") if name in sys.modules])
"""
    assert python("-c", script).stdout == "[]\n"


ANY_WORD = st.text('01e.,-[]{}"x:/ \0\n~', max_size=6) | st.sampled_from(
    ["null", "True", "LSTM", "1e999"]
)
ANY_KEY = st.sampled_from([*settings_class().model_fields, *FOREIGN_KEYS, "config", "$schema", ""])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_WORD,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(ANY_KEY | ANY_WORD, inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    config=st.binary(max_size=12)
    | (st.dictionaries(ANY_KEY, ANY_JSON, max_size=2) | ANY_JSON).map(
        lambda x: json.dumps(x).encode()
    ),
    words=st.lists(
        st.tuples(ANY_KEY.map("--{}".format), ANY_WORD) | st.tuples(ANY_WORD), max_size=2
    ),
    use_config=st.booleans(),
)
def test_no_config_or_flags_end_in_a_traceback(capsys, tmp_path, config, words, use_config):
    (tmp_path / "learner_cfg.json").write_bytes(config if use_config else b"{}")
    status = main(["settings", *(word for pair in words if not use_config for word in pair)])
    assert status in (0, 2), capsys.readouterr().err


def test_a_config_as_people_write_it_resolves_like_the_clean_one(capsys, tmp_path):
    def resolved(text, *options):
        (tmp_path / "c.json").write_text(text, encoding="utf-16")
        assert main(["settings", "--config_path", "c.json", *options]) == 0
        return {
            line.split()[0]: line.split(maxsplit=1)[1]
            for line in capsys.readouterr().out.splitlines()
        }

    clean = resolved(
        '{"agent": "PPO", "batch_norm": true, "learning_rate": 0.002, '
        '"total_steps": 100000, "dense": [32]}',
        "--n_steps",
        "5",
    )
    written = '{"Agent": "ppo", // mine\r\n"batch_norm": "True", "learning_rate": "2e-3", '
    written += '"total_steps": 1e5, "DENSE": 32,}'
    assert resolved(written, "--n-steps", "5") == clean
    origins = [
        clean[key].split(maxsplit=1)[1] for key in ("dense", "n_steps", "gae_lambda", "gamma")
    ]
    assert origins == ["c.json", "given directly", "preset ppo", "default"]


def test_help_needs_no_heavy_import():
    script = "import sys; from driver.main import main; main(['-h']); print('numpy' in sys.modules)"
    assert python("-c", script).stdout.endswith("False\n")


def test_help_lists_the_common_settings_and_help_all_every_one(capsys):
    def listed(*arguments):
        assert main(arguments) == 0
        return re.findall(r"^  --(\w+)", capsys.readouterr().out, re.M)

    common = listed("--help")
    assert len(common) <= 30 and "step_budget" in common and "adam_epsilon" not in common
    assert listed("--help", "all") == list(settings_class().model_fields)


def test_every_setting_has_a_description_that_names_its_choices():
    for key, entry in json.loads(schema())["properties"].items():
        if key in settings_class().model_fields:
            text = entry["description"]
            assert re.match(r"(?!Default:)[A-Z].*\.$", text), key
            choices = entry.get("anyOf", [entry])[0].get("enum", [])
            assert [x for x in choices if x not in text] == [], key


def test_summary_names_the_presets(capsys):
    assert main(["summary", "--agent", "A3C", "--model_type", "GRU"]) == 0
    assert "Presets: rollouts, rollouts_memory, a3c" in capsys.readouterr().out


def test_train_summary_evaluate_and_export_follow_one_another(capsys, tmp_path):
    (tmp_path / "learner_cfg.json").write_text(json.dumps(BRIEF | {"agent": "PPO"}))
    options = ["--model-type=gru", "--use_prev_action", "--n_steps", "7"]
    assert main(options) == 0
    run = re.search(r"driver evaluate (\S+)", capsys.readouterr().out)[1]
    assert run == "results/EXP000/RUN000"

    for arguments in ([run], [f"{run}/policy"], options):
        assert main(["summary", *arguments]) == 0
        assert capsys.readouterr().out == (tmp_path / run / "model.txt").read_text()

    assert main(["evaluate", run, "--episodes", "3", "--video", "v.mp4"]) == 0
    assert "Mean return 7 +- 0 (standard deviation) over 3 episodes" in capsys.readouterr().out
    assert imageio.imread(tmp_path / "v.mp4").shape == (8, 400, 600, 3)

    assert main(["export", run, "--format", "onnx", "--output", "p.onnx"]) == 0
    assert "next_gru_0_h" in capsys.readouterr().out
    played = python(ROOT / "examples/run_onnx.py", "p.onnx", "CartPole-v1", cwd=tmp_path)
    assert float(played.stdout.split()[1]) >= 8, played.stderr


def test_a_copied_policy_is_evaluated_on_an_env_that_fits(capsys, tmp_path):
    shutil.move(Rig(**BRIEF, env=toy_envs.Toy).save(tmp_path), "copy")
    assert main(["evaluate", "copy"]) == 2
    assert "Give --env" in capsys.readouterr().err
    assert main(["evaluate", "copy", "--env", "CartPole-v1"]) == 2
    assert re.search(r"expected observations.*\(1,\).*has.*\(4,\)", capsys.readouterr().err)
    assert main(["evaluate", "copy", "--env", f"{TOYS}:Toy"]) == 0
    assert "Mean return 5 +- 0" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_that_crashes_exarl_runs_as_a_folder_in_plain_quiet_lines(tmp_path):
    line = (
        "--env CartPole-v1 --n_episodes 100 --n_steps 100 --learner_procs 1 --workflow async "
        "--agent DQN-v2 --model_type LSTM --buffer=TrajectoryBuffer"
    )
    done = python(f"{ROOT}/driver/", *line.split(), cwd=tmp_path, env={"PYTHONPATH": ""})
    assert (done.returncode, done.stderr) == (0, "")
    assert "episodes 100" in done.stdout and "\x1b" not in done.stdout
    summary = summary_of(tmp_path / "results/EXP000/RUN000")
    assert summary["episodes"] == 100 and summary["updates"] > 0


def test_a_failure_ends_the_process_though_a_thread_of_the_env_lives_on(tmp_path):
    kwargs = {"fault": "constructor", "thread": True}
    options = flags(env=f"{TOYS}:Faulty", env_kwargs=kwargs)
    done = python("-m", "driver", *options, cwd=tmp_path, timeout=60)
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1 and "rank 0" in done.stderr


class Unhurried(toy_envs.Toy):
    metadata = {"render_modes": ["rgb_array"], "render_fps": None}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render = lambda: np.full((8, 8, 3), 40 * self.t, np.uint8)


def test_a_video_of_an_env_with_no_frame_rate_gets_a_default_one(tmp_path):
    folder = Rig(**BRIEF, env=toy_envs.Toy).save(tmp_path)
    env = "tests.driver.test_main:Unhurried"
    assert main(["evaluate", str(folder), "--env", env, "--episodes", "1", "--video", "v.gif"]) == 0
    assert len(imageio.imread(tmp_path / "v.gif")) == 6
