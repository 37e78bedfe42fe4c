"""JAX against TensorFlow. The architecture page says how to run the other tests on JAX."""

import json
import shutil

import keras
import numpy as np
import pytest

import exarl_lite
from exarl_lite import Policy, UsageError
from tests.support import BRIEF, ROOT, TOYS, Rig, python, summary_of, weights_of

OTHER = "jax" if keras.backend.backend() == "tensorflow" else "tensorflow"


@pytest.mark.slow
def test_a_run_goes_from_one_backend_to_the_other_and_learns_the_same(train, tmp_path):
    """Each checkpoint is resumed on both. With a large epsilon, Adam does not magnify rounding."""
    base = BRIEF | {"env": f"{TOYS}:AnySpaces", "adam_epsilon": 0.01, "learning_rate": 0.02}
    base |= {"eval_episodes": 0, "weight_averaging": 0, "total_steps": 16, "buffer": "ReplayBuffer"}
    custom = {
        "custom_model": "tests.models.user_models:for_dict",
        "env_kwargs": {"observations": "dict", "actions": "box"},
    }
    here = {
        "R2D2": train(**base, agent="R2D2", batch_norm=True, burn_in=2).run_dir,
        "PPO": train(**base, agent="PPO", model_type="Attention").run_dir,
        "A3C": train(**base, agent="A3C", model_type="GRU", **custom).run_dir,
    }
    there = {name: shutil.copytree(run_dir, tmp_path / name) for name, run_dir in here.items()}
    plan = {
        name: {"resume": str(run_dir), "total_steps": 64, "backend": OTHER}
        for name, run_dir in there.items()
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    done = python(ROOT / "tests/workflows/many_runs.py", tmp_path / "plan.json")
    assert done.returncode == 0, done.stderr

    for name, run_dir in here.items():
        before = weights_of(run_dir)
        exarl_lite.resume(run_dir, total_steps=64)
        assert np.abs(weights_of(run_dir) - before)[:20].max() > 1e-3
        np.testing.assert_allclose(
            weights_of(there[name]), weights_of(run_dir), rtol=1e-3, atol=2e-5
        )
        assert Policy.load(there[name]).summary() == Policy.load(run_dir).summary()
    exarl_lite.resume(there["PPO"], total_steps=80, backend=keras.backend.backend())  # and back
    assert summary_of(there["PPO"])["env_steps"] == 80


@pytest.mark.slow
def test_the_command_on_jax_does_not_import_tensorflow(tmp_path):
    flags = "--backend", "jax", "--total_steps", "16", "--output_dir", tmp_path
    done = python("-X", "importtime", "-m", "driver", *flags)
    assert done.returncode == 0, done.stderr
    assert "exarl_lite.models.keras.network" in done.stderr
    assert "tensorflow.python" not in done.stderr


@pytest.mark.slow
def test_this_jax_knows_the_options_that_a_gpu_would_be_given():
    done = python(ROOT / "tests/models/gpu_options.py")
    assert (done.returncode, done.stdout) == (0, "3.0\n"), done.stderr


def test_keras_cannot_switch_within_a_process():
    with pytest.raises(UsageError, match=f"backend is {OTHER}, but this process has imported"):
        exarl_lite.train(backend=OTHER)


@pytest.mark.slow
def test_mixed_precision_is_close_to_exact_but_not_the_same():
    steps = []
    for mixed in (False, True):
        rig = Rig(
            **BRIEF,
            agent="R2D2",
            env=f"{TOYS}:AnySpaces",
            adam_epsilon=1.0,
            learning_rate=1.0,
            weight_decay=0,
            mixed_precision=mixed,
        )
        before = rig.learner.trainer.weights
        rig.feed(2)
        rig.learner.learn()
        steps.append(rig.learner.trainer.weights - before)
    assert 1e-4 < np.linalg.norm(steps[1] - steps[0]) / np.linalg.norm(steps[0]) < 0.1


def test_prefetching_draws_the_next_batches_during_an_update(train):
    quick = {"updates_per_step": 0.25, "update_block": 8, "learning_rate": 0.01, "total_steps": 800}
    result = train(**BRIEF | quick | {"eval_episodes": 30}, env=f"{TOYS}:Sign", prefetch=True)
    assert (result.updates, result.eval_return) == (192, 1)
