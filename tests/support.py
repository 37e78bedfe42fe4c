"""The parts of a run, put together by hand so that tests can look between them."""

import contextlib
import csv
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

from exarl_lite import storage
from exarl_lite.agents.configure import configure, fitted_to_env
from exarl_lite.agents.planning import plan_models
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.backend import interface as backend
from exarl_lite.envs.loading import build_env
from exarl_lite.learning.replicas import ALONE
from exarl_lite.learning.source import Block
from exarl_lite.models import layout
from exarl_lite.policy import policy_files
from exarl_lite.run import assembly, checkpoints
from exarl_lite.tools.evaluate import evaluate
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.messages import Assignment, Collect, Evaluate, Setup
from exarl_lite.workflows.stepping import returns_of
from tests import toy_envs
from tests.stand_in import hooks

ROOT = Path(__file__).parents[1]
TOYS = ROOT / "tests" / "toy_envs.py"
OPEN_MPI = [Path(sys.prefix) / "openmpi/bin/mpiexec", "--allow-run-as-root", "--oversubscribe"]
needs_open_mpi = pytest.mark.skipif(
    not OPEN_MPI[0].exists(), reason="Open MPI is not in this venv; scripts/test puts it there"
)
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
    "xla": False,  # which would take longer to compile than such a run takes
}


NO_LIMITS = {"eval_violations": {}, "baseline_violations": {}, "limit_share": 0.01}  # in a summary


def stand_in_learner():
    """For a part of a test, or for a fixture. A whole test takes `pytest.mark.stand_in`."""
    return hooks.switched(hooks.LEARNER, on=True)


def real_learner():
    return hooks.switched(hooks.LEARNER, on=False)


def settings_of(**given):
    return configure(None, given).settings


def make_actor(settings, index, actors, context, chosen=()):
    build = functools.partial(build_env, settings)
    return assembly.make_actor(settings, index, actors, build, context, chosen)


def spec_of(**given):
    """That of the network that acts in `AnySpaces`, without building it."""
    settings = settings_of(env=toy_envs.AnySpaces, **given)
    env = make_actor(settings, 0, 1, Context()).hello().env
    return next(iter(plan_models(settings, env).values()))


_NETWORKS, _make_network = {}, assembly.make_network


def shared_network(settings, spec):
    """Rigs share Keras's layers, which are slow to build. A learner keeps its weights apart."""
    if spec.custom_layers():
        return _make_network(settings, spec)
    options = settings.model_type, settings.xla, settings.mixed_precision
    key = json.dumps(storage.as_json(spec)), options
    if key not in _NETWORKS:
        _NETWORKS[key] = _make_network(settings, spec)
    return _NETWORKS[key]


class Rig:
    """Actors and a learner in one process, with no loop around them."""

    def __init__(self, actors=1, replicas=ALONE, **given):
        self.settings = settings = settings_of(**given)
        context = Context()
        self.restarts = context.monitor.incidents
        self.actors = [
            make_actor(settings, i, actors, context, given.keys()) for i in range(actors)
        ]
        hello, *_ = [actor.hello() for actor in self.actors]
        self.settings = settings = fitted_to_env(settings, given.keys(), hello.layout)
        specs, replicas = plan_models(settings, hello.env), replicas._replace(actors=actors)
        recorded = read_demonstrations(settings, hello.env)
        with real_learner(), mock.patch.object(assembly, "make_network", shared_network):
            learning = assembly.make_learning(settings, specs, replicas, context, recorded)
        self.learner, self.blueprint, self.network, self.others = learning[:4]
        self.acting = next(iter(specs))
        for actor in self.actors:
            actor.handle(Setup(self.blueprint))

    @property
    def source(self):
        return next(iter(self.learner.sources))

    @property
    def teaching(self):
        return list(self.learner.sources)[1]

    @property
    def buffer(self):
        return self.source.buffer

    def update(self, batches, count):
        return self.learner.update(self.learner.trainer, Block(batches, count))

    def learn_for(self, steps):
        self.source.earn(steps)
        self.learner.learn()

    def record_updates(self):
        """No update is made from now on. Returns the list to which their batches are added."""
        batches = []
        self.learner.update = lambda _, block: batches.append(block.batches) or np.zeros(0)
        return batches

    def collect(self, actor=0):
        order = Collect(self.learner.snapshot(), self.learner.shared.env_steps)
        return self.actors[actor].handle(order).trajectory

    def evaluate(self, seeds, piece=10**9, max_steps=10**6):
        assignment = Assignment("greedy", self.learner.snapshot(), tuple(seeds), max_steps, False)
        ended = {}
        while len(ended) < len(seeds):
            ended.update(self.actors[0].handle(Evaluate(assignment, piece)).episodes)
            assignment = None
        return [ended[seed] for seed in seeds]

    def feed(self, rollouts, actor=0):
        for _ in range(rollouts):
            self.learner.add(actor, self.collect(actor))

    def assign(self, **arrays):
        """Replace some of what the trainer stores, such as `weights` or `target`."""
        self.learner.trainer.set_state(self.learner.trainer.get_state() | arrays)

    def scramble(self, seed=0):
        """Give every weight and statistic a value far from its tidy initial one."""
        rng, weights = np.random.default_rng(seed), self.learner.trainer.weights.copy()
        count = self.learner.trainer.state[self.acting].weights.parameters.shape[0]
        weights[:count] += rng.normal(0, 0.3, count)
        weights[count:] = rng.uniform(0.5, 1.5, len(weights) - count)
        self.assign(weights=weights)
        rollouts = [self.collect()]
        self.learner.shared.normalizer.update_rewards(rollouts)
        self.learner.shared.normalizer.update_inputs(rollouts)
        return self

    def passes(self):
        trainer = self.learner.trainer
        statistics = tensors(self.learner.shared.normalizer.flat)
        return trainer.bind(trainer.state, statistics)[self.acting]

    def gradient(self, batch, statistics):
        trainer = self.learner.trainer
        given = *tensors((batch, np.int32(1))), trainer.inputs(statistics)
        return self._compiled_gradient(trainer.state, *given)

    @functools.cached_property
    def _compiled_gradient(self):
        gradient = functools.partial(self.learner.trainer.gradient, self.acting)
        return backend.compiled(gradient, xla=False)

    def named(self, weights):
        return layout.views(self.blueprint.weights, np.asarray(weights))

    def save(self, folder):
        policy_files.save_policy(
            folder / policy_files.FOLDER, self.network, self.learner.snapshot()
        )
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
def started(*arguments, ranks=1, cwd=ROOT, env=None, launcher=None):
    """Python with these arguments, under a real mpiexec if `ranks` > 1. Nothing outlives it."""
    launcher = launcher or [Path(sys.executable).with_name("mpiexec")]
    launcher = [*launcher, "-n", ranks] if ranks > 1 else []
    with subprocess.Popen(
        [str(word) for word in (*launcher, sys.executable, *arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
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


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.1)


def launch(folder, ranks, plan):
    """Several runs share a launch, and so one import of TensorFlow. Returns their folders."""
    (folder / "plan.json").write_text(json.dumps(plan))
    done = python(ROOT / "tests/workflows/many_runs.py", folder / "plan.json", ranks=ranks)
    assert done.returncode == 0, done.stderr
    return {name: folder / name / "EXP000" / "RUN000" for name in plan}


def contents(run_dir):
    manifest = checkpoints.read_manifest(run_dir)
    parts = {part: checkpoints.read_part(run_dir, manifest, part) for part in manifest.parts}
    return {f"{part}/{key}": np.array(x) for part in parts for key, x in parts[part].items()}


def stored_replay(rig):
    arrays = rig.learner.get_replay().items()
    return {name: np.concatenate(x) if isinstance(x, list) else x for name, x in arrays}


def score_run(run_dir, episodes):
    return returns_of(evaluate(run_dir, episodes, {}).episodes)
