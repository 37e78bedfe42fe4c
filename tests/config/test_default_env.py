"""An error that comes of a forgotten --env names the env that was used in its place."""

import numpy as np
import pytest

from driver.main import main
from tests.support import TOYS

NOTE = "The env is CartPole-v1, which is the default. To use another, give --env."


def valve(observation):
    return [0.5, 0.5]


def reads_a_name(observation):
    return observation["level"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("log.npz", observation=np.zeros((3, 7)), action=np.zeros(3))


@pytest.mark.parametrize(
    "command",
    [
        "--agent SAC",
        "summary --agent TD3",
        '--env_kwargs {"gain":2}',
        f"--teacher {__name__}:valve",
        f"--baseline {__name__}:reads_a_name",
        "--demonstrations log.npz",
    ],
)
def test_the_default_env_is_named(command, capsys):
    assert main(command.split()) != 0
    assert capsys.readouterr().err.count(NOTE) == 1


def test_another_env_gets_no_such_note(capsys):
    assert main(["--agent", "SAC", "--env", f"{TOYS}:Toy"]) == 2
    assert "default" not in capsys.readouterr().err
