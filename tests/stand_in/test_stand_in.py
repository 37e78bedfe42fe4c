"""The stand-in is true to the real learner wherever other tests rely on it."""

import numpy as np
import pytest

import exarl_lite
from tests import toy_envs
from tests.stand_in.network import StandInNetwork
from tests.support import BRIEF, Rig, contents, flags, python, summary_of, weights_of


@pytest.mark.parametrize(
    ("model", "spaces"),
    [
        ({"agent": "R2D2", "model_type": "Memory", "gamma": "auto"}, {}),
        ({"agent": "DQN", "model_type": "LSTM", "batch_norm": True, "dropout": 0.1}, {}),
        (
            {"agent": "PPO", "window_layers": [3, 4]},
            {"observations": "everything", "actions": "box"},
        ),
        ({"agent": "A3C"}, {"observations": toy_envs.spaces.Box(0, 255, (2, 6, 7, 3), np.uint8)}),
        ({"agent": "SAC", "model_type": "GRU"}, {"actions": "bounded"}),
        ({"agent": "ModelBased", "conv_layers": []}, {"actions": "bounded"}),
        ({"agent": "TD3"}, {"actions": "bounded"}),
    ],
    ids=lambda x: x.get("agent", ""),
)
def test_its_weights_and_state_are_laid_out_as_those_of_keras(model, spaces):
    rig = Rig(**BRIEF | model, env=toy_envs.AnySpaces, env_kwargs=spaces)
    for real in (rig.blueprint, *(network.blueprint for network in rig.others.values())):
        ours = StandInNetwork(real.spec).blueprint
        assert list(ours.weights.items()) == list(real.weights.items())
        assert list(ours.state.items()) == list(real.state.items())


@pytest.mark.stand_in
def test_its_weights_follow_the_steps_and_a_resume_goes_on_from_its_state(train):
    first, again, other = (train(**BRIEF, env=toy_envs.Sign, seed=x).run_dir for x in (0, 0, 1))
    assert np.array_equal(weights_of(first), weights_of(again))
    assert not np.array_equal(weights_of(first), weights_of(other))
    before = contents(first)
    assert exarl_lite.resume(first, total_steps=128).updates == (128 - 16) // 8
    after = contents(first)
    assert not np.array_equal(after["learner/weights"], before["learner/weights"])
    assert after["replay-0/reward"][:64].tolist() == before["replay-0/reward"].tolist()
    assert len(after["replay-0/reward"]) == 128


@pytest.mark.stand_in
def test_it_reaches_mpi_ranks_which_then_import_neither_keras_nor_matplotlib(tmp_path):
    done = python("-X", "importtime", "-m", "driver", *flags(**BRIEF), ranks=2, cwd=tmp_path)
    assert summary_of(tmp_path / "results/EXP000/RUN000")["updates"] == (64 - 16) // 8
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"keras", "tensorflow", "matplotlib"}
