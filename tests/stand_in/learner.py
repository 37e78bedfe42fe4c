"""A learner for tests of workflows, logs and files. It needs no TensorFlow.

A test gets it with `@pytest.mark.stand_in`. Everything else in the run stays real: the actors,
their network and exploration, evaluation, checkpoints and the saved policy.
"""

import zlib

import numpy as np

from exarl_lite.agents.schedule import schedule_of
from exarl_lite.learning.protocol import Learner
from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.run.assembly import Learning
from tests.stand_in.network import StandInNetwork

_ONE_LAYER = {"logits/kernel", "logits/bias", "value/kernel", "value/bias"}


def can_stand_in(settings, specs):
    """A run with layers that only Keras can build keeps the real learner."""
    kinds = {layer.kind for spec in specs.values() for layer in spec.layers()}
    return settings.learns and kinds <= StandInNetwork.KINDS


def make_learning(settings, specs, replicas):
    others = {name: StandInNetwork(spec) for name, spec in specs.items()}
    network = others.pop(next(iter(specs)))
    return Learning(StandInLearner(settings, network, replicas), network.blueprint, network, others)


class StandInLearner(Learner):
    """Each update adds noise to the weights, seeded by every action and reward so far.

    So two runs end with equal weights only if their learners got the same steps in the same order.
    With replay it makes as many updates as the real learner. Otherwise it makes one whenever steps
    have arrived. Its replay holds the reward of every step.

    A policy that is one layer of logits also learns a little, for tests that need a good policy and
    a bad one. It comes to prefer the actions that are paid at once, as fast as `learning_rate`.
    """

    updates = replay_bytes = 0  # attributes in place of the protocol's properties

    def __init__(self, settings, network, replicas):
        self._settings, self._replicas = settings, replicas
        self._replays = schedule_of(settings).replays
        self.env_steps = self._checksum = self._updates_logged = 0
        self.replay_bytes = 4 * settings.buffer_capacity * self._replays
        self._layout = network.blueprint.weights
        self._weights, self._arrived = network.initial_weights(), []
        self._rewards = [np.zeros(0, np.float32)]
        shapes = network.blueprint.spec.statistics_layout()
        neutral = {name: np.full(shape, name.endswith("/scale")) for name, shape in shapes.items()}
        self._statistics = layout.flatten(shapes, neutral)

    def add(self, actor, trajectory):
        self._arrived.append(trajectory)
        self._rewards.append(trajectory.where_valid(trajectory.reward).flatten())

    def learn(self):
        arrived, self._arrived = self._arrived, []
        seen = b"".join(x.action.tobytes() + x.reward.tobytes() for x in arrived)
        own = sum(x.env_steps for x in arrived), zlib.crc32(seen, self._checksum)
        steps, checksum = map(int, self._replicas.totals(*own))
        self.env_steps, self._checksum = self.env_steps + steps, checksum % 2**32
        due = self._earned_updates() if self._replays else self.updates + bool(steps)
        if due > self.updates:
            rng = np.random.default_rng(self._checksum)
            noise = rng.standard_normal(len(self._weights), np.float32)
            self.updates, self._weights = due, self._weights + self._settings.learning_rate * noise
            if self._layout.keys() == _ONE_LAYER:
                self._prefer_paid_actions(arrived)

    def _prefer_paid_actions(self, rollouts):
        kernel = layout.views(self._layout, self._weights)["logits/kernel"]
        evidence = np.zeros_like(kernel)
        for rollout in rollouts:
            taken = rollout.action == np.arange(kernel.shape[1])
            verdict = np.where(rollout.reward > 0, 1, -1)
            evidence += np.einsum(
                "eto,eta,et->oa", rollout.steps.observation[0][:, :-1], taken, verdict
            )
        kernel += self._settings.learning_rate * (self._replicas.total(evidence) - kernel)

    def _earned_updates(self):
        s = self._settings
        earned = (self.env_steps - s.min_replay_size) * s.updates_per_step
        return int((earned + 1e-6) // s.update_block) * s.update_block

    def snapshot(self):
        return Snapshot(self.updates, self._weights, self._statistics)

    def take_metrics(self):
        before, self._updates_logged = self._updates_logged, self.updates
        return {"loss": 1 / self.updates} if self.updates > before else {}

    def start_from(self, policy):
        self._weights, self._statistics = policy.weights, policy.statistics

    def get_state(self):
        counts = {"updates": self.updates, "env_steps": self.env_steps, "checksum": self._checksum}
        arrays = {"weights": self._weights, "statistics": self._statistics}
        return arrays | {name: np.array(count) for name, count in counts.items()}

    def set_state(self, stored):
        self._weights, self._statistics = (np.array(stored[x]) for x in ("weights", "statistics"))
        self.updates = self._updates_logged = int(stored["updates"])
        self.env_steps, self._checksum = int(stored["env_steps"]), int(stored["checksum"])

    def get_replay(self):
        return {"reward": np.concatenate(self._rewards)}

    def set_replay(self, replays):
        rewards = np.concatenate([replay["reward"] for replay in replays])
        self._rewards = [rewards[self._replicas.position :: self._replicas.size]]
