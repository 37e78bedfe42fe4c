"""The example of a whole algorithm in a user's file."""

import ast
import json
import shutil

import numpy as np
import onnxruntime
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import Policy, UsageError
from tests import toy_envs
from tests.support import BRIEF, ROOT, Rig, flags, python, score_run, summary_of

FILE = ROOT / "examples" / "qr_dqn.py"
AGENT = f"{FILE}:qr_dqn"


def test_it_is_short_and_uses_public_names_only():
    nodes = ast.walk(ast.parse(FILE.read_text()))
    ours = [x for x in nodes if isinstance(x, ast.ImportFrom) and "exarl_lite" in x.module]
    assert [node.module for node in ours] == ["exarl_lite"]
    assert {alias.name for alias in ours[0].names} <= set(exarl_lite.__all__)
    assert len(FILE.read_text().splitlines()) <= 150


class Lottery(toy_envs.Toy):
    """One step, whose reward is uniform between 0 and 1."""

    def step(self, action):
        return super().step(action)[0], self.np_random.random(), True, False, {}


@pytest.mark.slow
def test_it_learns_the_quantiles_of_a_return():
    plain = {"env": Lottery, "normalize_rewards": False, "buffer": "ReplayBuffer", "dense": [8]}
    rig = Rig(**plain, agent=AGENT, quantiles=4, kappa=0.01, learning_rate=0.003)
    for _ in range(60):
        rig.feed(1)
        rig.learner.learn()
    rig.actors[0]._evaluator._network.load(rig.learner.policy())
    outputs, _ = rig.actors[0]._evaluator._network(rig.actors[0]._envs.current, np.zeros((4, 0)))
    expected = np.tile([[1 / 8], [3 / 8], [5 / 8], [7 / 8]], 2)
    np.testing.assert_allclose(outputs["q_values"][0], expected, atol=0.05)


def test_settings_shows_its_own(capsys):
    assert main(["settings", "--agent", AGENT, "--quantiles", "16"]) == 0
    lines = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert (lines["quantiles"], lines["kappa"]) == (["16", "given", "directly"], ["1.0", "default"])


@pytest.mark.slow
def test_it_resumes_and_its_policy_loads_and_exports_without_the_file(train, tmp_path):
    file = shutil.copy(FILE, tmp_path)
    run_dir = train(**BRIEF, agent=f"{file}:qr_dqn", quantiles=5, model_type="LSTM").run_dir
    with pytest.raises(UsageError, match=r"is \(6, 2\), but in the checkpoint it is \(5, 2\)"):
        exarl_lite.resume(run_dir, quantiles=6)
    assert exarl_lite.resume(run_dir, total_steps=128).updates == (128 - 16) // 8
    assert json.loads((run_dir / "config.json").read_text())["quantiles"] == 5

    (tmp_path / "qr_dqn.py").unlink()
    for command in (["evaluate"], ["export", *flags(format="onnx", output=tmp_path / "p.onnx")]):
        done = python("-m", "driver", command[0], run_dir, *command[1:])
        assert done.returncode == 0, done.stderr
    observation, state = np.float32([[0.1, 0.2, 0, -0.3]]), np.zeros((1, 8), np.float32)
    inputs = {"observation": observation, "lstm_0_h": state, "lstm_0_c": state}
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    action, q_values = session.run(["action", "q_values"], inputs)
    decision = Policy.load(run_dir).decide(observation[0])
    assert action.tolist() == [decision.action] and decision.q_values.shape == (2,)
    np.testing.assert_allclose(q_values[0], decision.q_values, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "ranks"), [("MLP", 1), ("LSTM", 1), ("LSTM", 3)])
def test_it_learns_cartpole(tmp_path, model_type, ranks):
    options = flags(agent=AGENT, quantiles=16, model_type=model_type, total_steps=150_000)
    more = flags(target_return=475, output_dir=tmp_path)
    done = python("-m", "driver", *options, *more, ranks=ranks, timeout=400)
    assert done.returncode == 0, done.stderr
    run_dir = tmp_path / "EXP000" / "RUN000"
    assert summary_of(run_dir)["stop_reason"] == "target_return"
    assert np.mean(score_run(run_dir, 20)) > 400
