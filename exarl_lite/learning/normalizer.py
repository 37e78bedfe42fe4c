"""Running statistics of observations and rewards, kept alike by every learner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.learning.replicas import ALONE, Replicas
from exarl_lite.models import layout
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array, Trajectory

_STEPS_BEHIND_A_POLICY = 100_000  # the weight that a warm start gives to its policy's statistics


class Moments:
    """Mean and variance of all values so far (Chan et al., 1979), in float64."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, pieces: Sequence[Array], replicas: Replicas = ALONE) -> None:
        """With the values of all learners, each of which passes its own."""
        shape, width = self.mean.shape, self.mean.size
        rows = np.concatenate([np.zeros((0, width)), *(x.reshape(-1, width) for x in pieces)])
        (count,) = replicas.totals(len(rows))
        if not count:
            return
        mean = replicas.total(rows.sum(axis=0)) / count
        rows -= mean
        variance = replicas.total(np.square(rows, out=rows).sum(axis=0)) / count
        self.count += int(count)
        shift, share = mean.reshape(shape) - self.mean, count / self.count
        self.mean = self.mean + shift * share
        kept = self.variance + shift * shift * share
        self.variance = kept * (1 - share) + variance.reshape(shape) * share


class Normalizer:
    """Sees every arriving step once. All history counts alike, so the statistics settle.

    `flat` is the statistics as they stand. It is replaced, and never changed in place.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        observations: bool,
        reward_size: float | None,
        replicas: Replicas = ALONE,
    ) -> None:
        self._layout, self._replicas = spec.statistics_layout(), replicas
        self._reward_size = reward_size
        self._rewards = Moments(())
        self._observations: dict[int, Moments] = {}
        self._names = [part.name for part in spec.env.parts]
        self._values: dict[str, Array] = {
            name: np.full(shape, float(name.endswith("/scale")))
            for name, shape in self._layout.items()
        }
        for index, (part, encoder) in enumerate(zip(spec.env.parts, spec.encoders, strict=True)):
            if encoder.statistics_shape is None:
                continue
            if encoder.takes_pixels(part):
                self._values[f"{part.name}/scale"] /= 255
            if observations:
                self._observations[index] = Moments(encoder.statistics_shape)
        self._publish()

    def update_inputs(self, rollouts: Sequence[Trajectory]) -> None:
        """All the statistics that the model's outputs depend on. Call `update_rewards` first."""
        changes = {}
        if self._rewards.count:
            changes["previous_reward/scale"] = self._reward_unit()
        if not self._values["action_mask/seen"]:
            masked = any(np.count_nonzero(~rollout.steps.action_mask) for rollout in rollouts)
            if any(self._replicas.totals(masked)):
                changes["action_mask/seen"] = np.ones(())
        for index, moments in self._observations.items():
            seen = [rollout.steps.observation[index][:, :-1] for rollout in rollouts]
            moments.update(seen, self._replicas)
            deviation = np.sqrt(moments.variance)
            # An entry that has been constant, to float32's precision, is only centred.
            varies = deviation > 1e-7 * np.abs(moments.mean) + 1e-30
            changes[f"{self._names[index]}/mean"] = moments.mean
            changes[f"{self._names[index]}/scale"] = 1 / np.where(varies, deviation, 1)
        if changes:
            self._values |= changes
            self._publish()

    def update_rewards(self, rollouts: Sequence[Trajectory]) -> None:
        """Scale by the root mean square of the non-zero rewards.

        Unlike a standard deviation it does not vanish for constant rewards, and leaving out the
        zeros keeps a long wait for a sparse reward from blowing it up.
        """
        if self._reward_size is None:
            return
        paid = [rollout.reward[np.abs(rollout.reward) > 1e-30] for rollout in rollouts]
        self._rewards.update(paid, self._replicas)
        if self._rewards.count:
            self._values["reward/scale"] = self._reward_unit() * self._reward_size
            self._publish()

    def get_state(self) -> dict[str, Array]:
        arrays = {"statistics": self.flat}
        for name, moments in self._named_moments().items():
            arrays[f"{name}_count"] = np.array(moments.count)
            arrays[f"{name}_mean"] = np.asarray(moments.mean)
            arrays[f"{name}_variance"] = np.asarray(moments.variance)
        return arrays

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._values = layout.views(self._layout, np.array(stored["statistics"]))
        for name, moments in self._named_moments().items():
            moments.count = int(stored[f"{name}_count"])
            moments.mean = np.array(stored[f"{name}_mean"])
            moments.variance = np.array(stored[f"{name}_variance"])
        self._publish()

    def start_from(self, statistics: Array) -> None:
        """Take a policy's statistics, and move on from them slowly, as its weights rely on them."""
        values = self._values = layout.views(self._layout, statistics.astype(np.float64))
        if self._reward_size is None:
            values["reward/scale"] = np.ones(())
        else:
            self._rewards.count = _STEPS_BEHIND_A_POLICY
            self._rewards.variance = values["previous_reward/scale"] ** -2
        for index, moments in self._observations.items():
            moments.count = _STEPS_BEHIND_A_POLICY
            moments.mean = values[f"{self._names[index]}/mean"]
            moments.variance = values[f"{self._names[index]}/scale"] ** -2
        self._publish()

    def _named_moments(self) -> dict[str, Moments]:
        parts = {f"observation_{index}": value for index, value in self._observations.items()}
        return {"reward": self._rewards, **parts}

    def _reward_unit(self) -> Array:
        return 1 / np.sqrt(self._rewards.variance + self._rewards.mean**2)

    def _publish(self) -> None:
        self.flat = layout.flatten(self._layout, self._values)
