"""A simulator in JAX or TensorFlow reads these variables when it is imported."""

import pytest

from driver.main import main
from tests.support import flags

NAMES = ("XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH")
SIMULATOR = f"""
import os, gymnasium
print("on import:", *map(os.environ.get, {NAMES}))
def make():
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.parametrize(
    ("command", "own", "seen"),
    [("train", None, "false true"), ("check", None, "false true"), ("train", "true", "true true")],
)
def test_a_simulator_takes_gpu_memory_as_needed_unless_the_user_says_otherwise(
    train, tmp_path, monkeypatch, capsys, command, own, seen
):
    for name in NAMES:
        monkeypatch.delenv(name)
    if own:
        monkeypatch.setenv(NAMES[0], own)
    (tmp_path / "simulator.py").write_text(SIMULATOR)
    given = {"agent": "random", "env": f"{tmp_path}/simulator.py:make", "eval_episodes": 0}
    if command == "train":
        train(**given, total_steps=1)
    else:
        monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
        monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ACTING", 0.01)
        assert main(["check", *flags(**given, step_budget=100, output_dir=tmp_path)]) == 0
    assert f"on import: {seen}\n" in capsys.readouterr().out
