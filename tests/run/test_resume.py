import errno
import json
import shutil
import signal

import keras
import numpy as np
import pytest

import exarl_lite
from exarl_lite import Policy, RunError, UsageError
from exarl_lite.run import checkpoints
from exarl_lite.run.output.folder import RunFolder
from tests import toy_envs
from tests.support import BRIEF, ROOT, TOYS, contents, python, rows, summary_of, weights_of

RUN = {**BRIEF, "env": f"{TOYS}:Counter", "total_steps": 320, "eval_interval": 100, "quiet": True}
RUN |= {"batch_norm": True, "epsilon_decay_steps": 1000, "epsilon_min": 0, "step_log": True}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return exarl_lite.train(**RUN, output_dir=tmp_path_factory.mktemp("resume")).run_dir


@pytest.fixture
def run_dir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_all_that_was_stored_is_taken_up_and_stored_again_unchanged(run_dir, capsys):
    before, policy = contents(run_dir), weights_of(run_dir)
    result = exarl_lite.resume(run_dir)
    after = contents(run_dir)
    assert {"learner/target", "learner/gradient_mean", "replay-0/priority"} < before.keys()
    assert before.keys() == after.keys()
    for name, array in before.items():
        np.testing.assert_array_equal(after[name], array, err_msg=name, strict=True)
    assert (result.env_steps, result.updates) == (320, (320 - 16) // 8)
    assert np.array_equal(weights_of(run_dir), policy)
    assert "reached its total_steps already" in capsys.readouterr().err


def test_counters_schedules_and_logs_go_on_without_gap_or_repeat(run_dir):
    first = rows(run_dir / "episodes.csv")
    for name in (
        "episodes.csv",
        "metrics.csv",
        "steps.csv",
    ):  # as a kill after the save leaves them
        with (run_dir / name).open("a") as log:
            log.write("999,0,1,1,1\n1000,0,")
    result = exarl_lite.resume(run_dir, total_steps=640)

    assert (result.run_dir, result.env_steps, result.updates) == (run_dir, 640, (640 - 16) // 8)
    episodes = rows(run_dir / "episodes.csv")
    assert episodes[: len(first)] == first and len(episodes) == result.episodes > len(first)
    for column in ("env_steps", "seconds"):
        assert np.diff([float(row[column]) for row in episodes]).min() >= (column == "env_steps")
    assert [row["epsilon"] for row in rows(run_dir / "metrics.csv")] == ["0.68", "0.36"]
    assert len(steps := rows(run_dir / "steps.csv")) == 640
    assert len({row["observation"] for row in steps}) == 640  # the envs have new seeds
    assert json.loads((run_dir / "config.json").read_text())["total_steps"] == 640
    assert len(list((run_dir / "checkpoint").iterdir())) == 2  # the manifest, and one folder


@pytest.mark.slow
def test_a_resumed_run_learns_on_without_a_dip(train):
    """Sign pays 1 a step once it is learned, and 0.5 by chance."""
    quick = {"updates_per_step": 0.25, "update_block": 8, "learning_rate": 0.01, "epsilon_min": 0}
    given = BRIEF | quick | {"total_steps": 1600, "epsilon_decay_steps": 800}
    run_dir = train(**given, env=f"{TOYS}:Sign").run_dir
    exarl_lite.resume(run_dir, total_steps=2400)
    returns = [float(row["return"]) for row in rows(run_dir / "episodes.csv")]
    means = np.reshape(returns, (-1, 100)).mean(axis=1)
    assert means[0] < 0.7 and means[15:].min() >= 0.97


def test_a_full_disk_costs_neither_the_run_nor_the_earlier_checkpoint(run_dir, monkeypatch, capsys):
    before, write = contents(run_dir), checkpoints._write

    def full(path, value):
        if path.name == "target.npy":
            path.write_bytes(b"\x93NUM")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, value)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(checkpoints, "_write", full)
        exarl_lite.resume(run_dir, total_steps=480, checkpoint_interval=1e-6)
    assert summary_of(run_dir)["env_steps"] == 480
    assert "the one before it is kept" in capsys.readouterr().err
    assert all(np.array_equal(x, before[name]) for name, x in contents(run_dir).items())
    assert len(list((run_dir / "checkpoint").iterdir())) == 2


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(run_dir):
    before = contents(run_dir)
    with pytest.raises(RunError, match=r"is (nan|inf)"):
        exarl_lite.resume(run_dir, total_steps=10_000, learning_rate=1e38)
    assert all(np.array_equal(x, before[name]) for name, x in contents(run_dir).items())
    assert np.isfinite(weights_of(run_dir)).all()


@pytest.mark.slow
def test_time_limit_saves_and_counts_from_each_start(run_dir):
    first = exarl_lite.resume(run_dir, total_steps=None, time_limit=1e-3)
    assert first.stop_reason == "time_limit" and first.env_steps > 320
    assert checkpoints.read_manifest(run_dir).counters.env_steps == first.env_steps
    (run_dir / "config.json").unlink()  # the checkpoint has the settings too
    assert exarl_lite.resume(run_dir).env_steps > first.env_steps


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dense": [9]}, r"dense is \[9\], but the checkpoint was made with \[8\]"),
        ({"agent": "PPO"}, "agent is 'PPO'"),
        ({"workflow": "random"}, "workflow"),
        ({"env": "CartPole-v1"}, "other spaces on rank 0 than in the checkpoint"),
        ({"learner_procs": 2}, "mpiexec -n 4"),
    ],
)
def test_a_change_that_the_checkpoint_cannot_take_is_refused_and_costs_nothing(
    run_dir, given, message
):
    before = {path: path.read_bytes() for path in run_dir.rglob("[!.]*") if path.is_file()}
    with pytest.raises(UsageError, match=message):
        exarl_lite.resume(run_dir, **given)
    assert before == {path: path.read_bytes() for path in run_dir.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone", "newer"])
def test_a_damaged_or_newer_checkpoint_is_named(run_dir, damage):
    (path,) = run_dir.glob("checkpoint/*/learner/weights.npy")
    data = path.read_bytes()
    if damage == "newer":
        path = run_dir / "checkpoint" / "checkpoint.json"
        path.write_text('{"format_version": 4}')
    elif damage == "gone":
        path.unlink()
    else:
        path.write_bytes(data[:-4] + (b"\1\2\3\4" if damage == "flipped" else b""))
    with pytest.raises(UsageError, match=path.name):
        exarl_lite.resume(run_dir)


def test_a_run_without_a_checkpoint_is_left_alone(run_dir):
    shutil.rmtree(run_dir / "checkpoint")
    with pytest.raises(UsageError, match="warm_start"):
        exarl_lite.resume(run_dir)


def test_two_runs_cannot_write_to_one_folder(run_dir):
    with RunFolder(run_dir):
        with pytest.raises(UsageError, match="in use by another run"):
            exarl_lite.resume(run_dir)
        done = python("-m", "driver", "resume", run_dir)
    assert done.returncode == 2 and "in use by another run (process" in done.stderr


def test_a_named_run_is_never_overwritten(train, tmp_path):
    names = {"workflow": "random", "total_steps": 1, "experiment_id": "mine"}
    assert train(**names, run_id=7).run_dir == tmp_path / "mine" / "7"
    with pytest.raises(UsageError, match="exists already"):
        train(**names, run_id=7)
    assert [train(**names, run_id="RUN004").run_dir.name for _ in range(2)] == ["RUN004", "RUN005"]


@pytest.mark.parametrize("name", ["r2d2_lstm", "ppo_attention"])
def test_a_warm_start_begins_as_the_stored_policy_acts(train, name):
    stored = ROOT / "tests" / "stored" / "format_1" / name
    spec = Policy.load(stored)._spec

    result = train(config=stored, warm_start=stored, time_limit=1e-9, eval_episodes=0, seed=5)
    assert result.updates == 0 and Policy.load(result.run_dir)._spec.seed == spec.seed
    before = weights_of(stored)  # which has no ranges after its statistics
    assert np.array_equal(weights_of(result.run_dir)[: len(before)], before)


def test_a_warm_start_keeps_its_statistics_and_needs_the_same_model(train, run_dir):
    result = train(**RUN | {"total_steps": 32, "learning_rate": 1e-9}, warm_start=run_dir)
    scales = [
        Policy.load(run)._network.statistics["observation/scale"]
        for run in (run_dir, result.run_dir)
    ]
    np.testing.assert_allclose(*scales, rtol=0.01)
    assert rows(result.run_dir / "metrics.csv")[0]["epsilon"] == "0.0"
    with pytest.raises(UsageError, match=r"dense_0_activation is.*relu.*tanh"):
        train(**RUN, warm_start=run_dir, activation="tanh")


def test_arguments_that_json_cannot_hold_are_asked_for_again(train):
    kwargs = {"env_kwargs": {"scales": np.ones(3)}}
    run_dir = train(workflow="random", env=f"{TOYS}:Sign", total_steps=1, **kwargs).run_dir
    with pytest.raises(UsageError, match="env_kwargs held Python objects"):
        exarl_lite.resume(run_dir)
    assert exarl_lite.resume(run_dir, total_steps=200, **kwargs).env_steps == 256


def test_a_signal_that_also_kills_the_simulator_is_still_a_signal(train):
    class Piped(toy_envs.Toy):
        def reward(self, action):
            signal.raise_signal(signal.SIGUSR1)
            raise BrokenPipeError

    assert train(workflow="random", env=Piped).stop_reason == "signal"


def test_a_released_checkpoint_resumes(tmp_path):
    """Never regenerate it."""
    run_dir = shutil.copytree(ROOT / "tests/stored/checkpoint_1", tmp_path / "run")
    before = contents(run_dir)
    exarl_lite.resume(run_dir, learner_procs=1, backend=keras.backend.backend())
    after = contents(run_dir)
    assert all(np.array_equal(after[name], x) for name, x in before.items() if "learner/" in name)
    for column in ("reward", "priority", "state"):
        stored = np.concatenate([before[f"replay-{learner}/{column}"] for learner in (0, 1)])
        assert np.array_equal(np.sort(after[f"replay-0/{column}"], 0), np.sort(stored, 0))
    assert exarl_lite.resume(run_dir, total_steps=160).updates == (160 - 16) // 8
