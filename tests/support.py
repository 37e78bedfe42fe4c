"""The parts of a run, put together by hand so that tests can look between them."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

from exarl_lite.agents.catalog import family_of, lineage
from exarl_lite.config.resolve import resolve
from exarl_lite.models import layout, policy_files
from exarl_lite.models.train_step import Passes
from exarl_lite.run.assembly import make_actor, make_learner, make_network
from exarl_lite.run.training import save_policy
from exarl_lite.workflows.messages import Collect, Setup
from exarl_lite.workflows.world import World

ROOT = Path(__file__).parents[1]
TOYS = ROOT / "tests" / "toy_envs.py"
SMALL = {"dense": [8], "lstm_layers": [8], "memory_length": 4, "attention_heads": 2}
BRIEF = {  # enough for a few updates by any agent
    **SMALL,
    "envs_per_actor": 2,
    "min_replay_size": 16,
    "updates_per_step": 0.125,
    "update_block": 2,
    "batch_size": 8,
    "trajectory_length": 4,
    "rollout_length": 4,
    "epochs": 2,
    "total_steps": 64,
    "eval_episodes": 2,
}


def settings_of(**given):
    return resolve(None, given, lineage).settings


class Rig:
    """Actors and a learner in one process, with no loop around them."""

    def __init__(self, actors=1, **given):
        self.settings = settings = settings_of(**given)
        world = World(0, actors + 1, 1)
        self.actors = [make_actor(settings, world, index, lambda: False) for index in range(actors)]
        env, *_ = [actor.hello().env for actor in self.actors]
        self.network = make_network(settings, family_of(settings.agent).plan_model(settings, env))
        self.blueprint = self.network.blueprint
        self.learner = make_learner(settings, self.network, actors)
        for actor in self.actors:
            actor.obey(Setup(self.blueprint))

    def collect(self, actor=0):
        order = Collect(self.learner.snapshot(), self.learner.env_steps)
        return self.actors[actor].obey(order).trajectory

    def feed(self, blocks, actor=0):
        for _ in range(blocks):
            self.learner.add(actor, self.collect(actor))

    def scramble(self, seed=0):
        """Give every weight and statistic a value far from its tidy initial one."""
        rng = np.random.default_rng(seed)
        parameters = self.learner.trainer.parameters
        parameters.assign(parameters.numpy() + rng.normal(0, 0.3, parameters.shape))
        for variable in self.network.moving.values():
            variable.assign(rng.uniform(0.5, 1.5, variable.shape))
        trajectory = self.collect()
        self.learner.normalizer.see_rewards(trajectory)
        self.learner.normalizer.see_inputs(trajectory)
        return self

    def passes(self):
        trainer = self.learner.trainer
        return Passes(trainer, trainer.parameters, tensors(self.learner.normalizer.flat()))

    def named(self, weights):
        return layout.views(self.blueprint.weights, np.asarray(weights))

    def save(self, folder):
        save_policy(folder / policy_files.FOLDER, self.network, self.learner.snapshot())
        return folder / policy_files.FOLDER


def tensors(nest):
    return keras.tree.map_structure(keras.ops.convert_to_tensor, nest)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def summary_of(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def weights_of(run_dir):
    _, snapshot = policy_files.load_policy(run_dir / "policy")
    return np.concatenate([snapshot.weights, snapshot.statistics])


def episodes_without_times(run_dir):
    return [{**row, "seconds": None} for row in rows(run_dir / "episodes.csv")]


def play(policy, env, seed, **options):
    """One episode: its actions and its return."""
    observation, info = env.reset(seed=seed)
    policy.reset()
    actions, reward, total, done = [], 0.0, 0.0, False
    while not done:
        actions.append(policy.act(observation, reward, info.get("action_mask"), **options))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        total, done = total + reward, terminated or truncated
    return actions, total


def flags(**given):
    for key, value in given.items():
        yield f"--{key}"
        yield str(value) if isinstance(value, str | Path) else json.dumps(value)


@contextlib.contextmanager
def started(*arguments, ranks=1, cwd=ROOT, env=None):
    """Python with these arguments, under a real mpiexec if `ranks` > 1. Nothing outlives it."""
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", ranks] if ranks > 1 else []
    with subprocess.Popen(
        [str(word) for word in (*launcher, sys.executable, *arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def python(*arguments, timeout=240, **options):
    with started(*arguments, **options) as process:
        output = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)
