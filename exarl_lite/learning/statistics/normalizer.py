"""Running statistics of observations and rewards, which are the same on every learner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite.learning.replicas import ALONE, Replicas
from exarl_lite.learning.statistics.forecast import ForecastFit
from exarl_lite.learning.statistics.moments import EXTREMES, Bounds, Moments, RobustMoments
from exarl_lite.learning.statistics.settling import Settling
from exarl_lite.models import layout
from exarl_lite.models.centring import exact_mean
from exarl_lite.models.observation_vector import ObservationVector
from exarl_lite.models.spec import (
    ACTING_DISCOUNT,
    CHANGE_SIZE,
    MEAN_REST,
    RANGE_IS_KNOWN,
    REWARD_SCALE,
    SETTLING_SPEED,
    ModelSpec,
)
from exarl_lite.trajectory import Array, Trajectory

_WARM_START_STEPS = 100_000  # the weight that a warm start gives to its policy's statistics
_WIDEST_RANGE = 10.0  # of an observation's usual values, after scaling
_OUTLIER = 1000  # times the usual reward, or an observation's usual range
_ROUNDING, _PRECISE_ROUNDING = 1e-7, 1e-14  # relative changes this small are only rounding


def _observation_bounds(low: Array, high: Array) -> Bounds:
    return low - 3 * (high - low), high + 3 * (high - low)


def _plausible_bounds(low: Array, high: Array) -> Bounds:
    """An entry that has only been 0 gives no hint of its size."""
    size = np.maximum(100 * (high - low), 10 * np.maximum(-low, high))
    size = np.where(size > 0, size, 1000)
    return low - size, high + size


def _reward_bounds(low: Array, high: Array) -> Bounds:
    size = 10 * np.maximum(-low, high)
    return -size, size


def _one_over_size(moments: Moments) -> Array:
    return 1 / np.sqrt(moments.variance + moments.mean**2)


class Normalizer:
    """Sees every arriving step once. All history counts alike, so the statistics settle.

    `flat` is the statistics as they stand. It is replaced, and never changed in place.
    `reward_limit` is the size to which learning clips rewards, if an outlier has passed it.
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
        self._reward_size, self._spec, self._scales_observations = reward_size, spec, observations
        self._begin()

    def forget(self) -> None:
        """Forget the scales, which came from data that has turned out to be wrong."""
        kept = {name: x for name, x in self._values.items() if name == ACTING_DISCOUNT}
        self._begin()
        self._values |= kept
        self._publish()

    def _begin(self) -> None:
        spec = self._spec
        self._rewards = RobustMoments((), _reward_bounds)
        self._least_deviations: dict[int, Array] = {}  # of each entry, by part
        self._soft_clip = spec.soft_clip
        self.reward_limit: float | None = None
        self.outliers: dict[str, str] = {}  # a message, by the name of the input
        self._observations: dict[int, RobustMoments] = {}
        kinds = ({layer.kind for layer in encoder.layers} for encoder in spec.encoders)
        self._windows = {index for index, own in enumerate(kinds) if "window_lstm" in own}
        self._parts = spec.env.parts
        self._changes = Moments((spec.env.width,)) if spec.tracks_changes else None
        self._values: dict[str, Array] = {
            name: np.full(shape, float(name.endswith("/scale")))
            for name, shape in self._layout.items()
        }
        for index, (part, encoder) in enumerate(zip(spec.env.parts, spec.encoders, strict=True)):
            if encoder.statistics_shape is None:
                continue
            if encoder.takes_pixels(part):
                self._values[f"{part.name}/scale"] /= 255
            if self._scales_observations:
                self._observations[index] = RobustMoments(
                    encoder.statistics_shape,
                    _observation_bounds,
                    precise=part.precise,
                    widen_at_first=_plausible_bounds,
                )
        self._ranged = spec.ranged_parts
        self._forecast = ForecastFit(spec, self._replicas) if spec.forecast_parts else None
        set_points = spec.env.control.set_points
        self._settling = Settling(set_points, self._replicas) if set_points else None
        self._only_ranged = {  # the parts whose scales do not come from each entry's own values
            index: RobustMoments(
                part.shape,
                _observation_bounds,
                widen_at_first=_plausible_bounds,
                only_extremes=True,
            )
            for index, part in self._ranged.items()
            if index in self._windows or index not in self._observations
        }
        self._publish()

    def update_inputs(self, rollouts: Sequence[Trajectory]) -> None:
        """Update the statistics of the model's inputs. Call `update_rewards` first."""
        changes = {}
        if self._rewards.count:
            changes["previous_reward/scale"] = self._reward_unit()
        if not self._values["action_mask/seen"]:
            masks = [rollout.steps.action_mask for rollout in rollouts]
            masked = sum(map(np.count_nonzero, masks)) < sum(map(np.size, masks))
            if any(self._replicas.totals(masked)):
                changes["action_mask/seen"] = np.ones(())
        for index, moments in self._observations.items():
            seen = [rollout.steps.observation[index][:, :-1] for rollout in rollouts]
            if index in self._windows:  # each reading passes through every row
                seen = [x[:, :, -1] for x in seen]
            seen = [rollout.where_valid(x) for rollout, x in zip(rollouts, seen, strict=True)]
            moments.update(seen, self._replicas, sum(x.env_steps for x in rollouts))
            if moments.extremes_changed:
                self._update_rare_observations(index, moments)
            changes |= self._scaling(index, moments, self._least_deviations.get(index, 0))
        for index, moments in self._only_ranged.items():
            seen = [x.where_valid(x.steps.observation[index][:, :-1]) for x in rollouts]
            moments.update(seen, self._replicas, sum(x.env_steps for x in rollouts))
        for index in self._ranged:
            moments = self._moments_of_range(index)
            if moments.extremes_changed or (moments.seen and not self._values[RANGE_IS_KNOWN]):
                changes |= self._range_with(index, moments)
        if self._forecast is not None:
            changes |= self._forecast.update(rollouts, self._values | changes)
        if self._settling is not None:
            changes[SETTLING_SPEED] = self._settling.update(rollouts)
        if changes:
            self._values |= changes
            self._publish()
        if self._changes is not None:
            self._update_changes(self._changes, rollouts)

    def _scaling(self, index: int, moments: Moments, least: Array | float) -> dict[str, Array]:
        """The statistics of one part. `least` is a floor under its deviation."""
        deviation, name = np.maximum(np.sqrt(moments.variance), least), self._parts[index].name
        # An entry that has been constant, but for rounding, is only centred.
        rounding = _PRECISE_ROUNDING if moments.precise else _ROUNDING
        varies = deviation > rounding * np.abs(moments.mean) + 1e-30
        found = {f"{name}/mean": moments.mean, f"{name}/scale": 1 / np.where(varies, deviation, 1)}
        if moments.precise:
            found[f"{name}/{MEAN_REST}"] = moments.mean - moments.mean.astype(np.float32)
        return found

    def rescale(self, before: Sequence[Array], after: Sequence[Array], rewards: Array) -> None:
        """Until the next update, scale by these steps alone, each from `before` to `after`."""
        for index, running in self._observations.items():
            own = Moments(running.mean.shape, precise=running.precise)
            rows = before[index].reshape(-1, running.mean.size)
            own.update([rows.clip(*_observation_bounds(*running.usual))], self._replicas)
            self._values |= self._scaling(index, own, 0)
        if self._rewards.seen and self._reward_size is not None:
            rewards = rewards[np.abs(rewards) > 1e-30].clip(*_reward_bounds(*self._rewards.usual))
            (sizes := Moments(())).update([rewards], self._replicas)
            unit = self._values["previous_reward/scale"] = _one_over_size(sizes)
            self._values[REWARD_SCALE] = unit * self._reward_size
        self._publish()
        if self._changes is not None:
            vector = ObservationVector(self._spec, self.flat)
            changes = Moments((self._spec.env.width,))
            changes.update([vector.of(after) - vector.of(before)], self._replicas)
            self._values[CHANGE_SIZE] = np.sqrt(changes.variance + changes.mean**2)
            self._publish()

    def _moments_of_range(self, index: int) -> RobustMoments:
        return self._only_ranged.get(index) or self._observations[index]

    def _range_with(self, index: int, moments: RobustMoments) -> dict[str, Array]:
        """The range so far, widened to the new extremes. Outliers are left out until they recur."""
        part, usual, values = self._parts[index], moments.usual, moments.values
        least, most = _observation_bounds(*usual)
        values = np.where((least <= values) & (values <= most), values, usual[0])
        low, high = (x.reshape(part.shape) for x in (values.min(axis=0), values.max(axis=0)))
        if self._values[RANGE_IS_KNOWN]:
            low = np.minimum(low, self._values[f"{part.name}/low"])
            high = np.maximum(high, self._values[f"{part.name}/high"])
        return {RANGE_IS_KNOWN: np.ones(()), f"{part.name}/low": low, f"{part.name}/high": high}

    def _update_changes(self, moments: Moments, rollouts: Sequence[Trajectory]) -> None:
        """They are kept in the env's units, but measured after scaling, which limits outliers."""
        vector, changes = ObservationVector(self._spec, self.flat), []
        for rollout in rollouts:
            flat = (x.reshape(-1, *x.shape[2:]) for x in rollout.steps.observation)
            seen = vector.of(list(flat)).reshape(len(rollout.reward), -1, len(vector.scale))
            after = seen[:, 1:].copy()
            after[rollout.ended] = vector.of(rollout.final_steps.observation)
            changes.append(rollout.where_valid(after - seen[:, :-1]) / vector.scale)
        moments.update(changes, self._replicas)
        self._values[CHANGE_SIZE] = np.sqrt(moments.variance + moments.mean**2) * vector.scale
        self._publish()

    def update_rewards(self, rollouts: Sequence[Trajectory]) -> None:
        """Scale by the root mean square of the non-zero rewards.

        Unlike a standard deviation it does not vanish for constant rewards, and leaving out the
        zeros keeps a long wait for a sparse reward from blowing it up.
        """
        if self._reward_size is None:
            return
        rewards = [rollout.reward[np.abs(rollout.reward) > 1e-30] for rollout in rollouts]
        self._rewards.update(rewards, self._replicas, sum(x.env_steps for x in rollouts))
        if self._rewards.extremes_changed:
            self._update_rare_rewards()
        if self._rewards.count:
            self._values[REWARD_SCALE] = self._reward_unit() * self._reward_size
            self._publish()

    def set(self, name: str, value: float) -> None:
        """Set a statistic that another part of the learner computes."""
        self._values[name] = np.array(value)
        self._publish()

    def get(self, name: str) -> float:
        return float(self._values[name])

    def _update_rare_observations(self, index: int, moments: RobustMoments) -> None:
        """Limit the scale, as a rare reading adds little to the deviation and would be huge."""
        (low, high), values = moments.usual, moments.values
        if self._soft_clip:  # a model that clips hard is scaled by the deviation alone
            beyond = np.maximum(values - high, low - values)
            nearest = np.where(beyond > 0, beyond, np.inf).min(axis=0)
            # An entry that is usually constant has only its rare values to go by.
            span = np.where((high > low) | np.isinf(nearest), high - low, nearest)
            self._least_deviations[index] = span.reshape(moments.mean.shape) / _WIDEST_RANGE
        outliers = (np.abs(values - low) > _OUTLIER * (high - low)) & (high > low)
        if moments.seen >= 4 * EXTREMES and outliers.any():
            row, entry = np.argwhere(outliers)[0]
            self.outliers.setdefault(
                name := self._parts[index].name,
                f"{name} held {values[row, entry]:.3g} in entry {entry}, which is usually from "
                f"{low[entry]:.3g} to {high[entry]:.3g}. Unless that recurs, the scale ignores it.",
            )

    def _update_rare_rewards(self) -> None:
        (low, high), values = self._rewards.usual, self._rewards.values[:, 0]
        limit = _OUTLIER * float(np.maximum(-low, high)[0])
        largest = values[np.abs(values).argmax()]
        self.reward_limit = limit if abs(largest) > limit else None
        if self.reward_limit and self._rewards.seen >= EXTREMES:
            self.outliers.setdefault(
                "reward",
                f"a reward of {largest:.3g} is over {_OUTLIER:,} times any usual one. Until such "
                f"rewards have come {EXTREMES} times, learning takes it as "
                f"{np.sign(largest) * limit:.3g}.",
            )

    def get_state(self) -> dict[str, Array]:
        arrays = {"statistics": self.flat}
        for name, moments in self._named_moments().items():
            arrays |= moments.get_state(name)
        if (changes := self._changes) is not None:
            arrays["changes_count"] = np.array(changes.count)
            arrays["changes_moments"] = np.array([changes.mean, changes.variance])
        for part in self._fits():
            arrays |= part.get_state()
        return arrays

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._values = layout.views(self._layout, np.array(stored["statistics"]))
        for name, moments in self._named_moments().items():
            moments.set_state(stored, name)
        if (changes := self._changes) is not None:
            changes.count = int(stored["changes_count"])
            changes.mean, changes.variance = np.array(stored["changes_moments"])
        for part in self._fits():
            part.set_state(stored)
        if self._rewards.seen:
            self._update_rare_rewards()
        for index, moments in self._observations.items():
            if moments.seen:
                self._update_rare_observations(index, moments)
        self._publish()

    def start_from(self, statistics: Array) -> None:
        """Take a policy's statistics. Its weights rely on them, so they will change slowly."""
        values = self._values = layout.views(self._layout, statistics.astype(np.float64))
        if self._reward_size is None:
            values[REWARD_SCALE] = np.ones(())
        else:
            self._rewards.count = _WARM_START_STEPS
            self._rewards.variance = values["previous_reward/scale"] ** -2
        for index, moments in self._observations.items():
            moments.count = _WARM_START_STEPS
            moments.mean = exact_mean(self._parts[index], values)
            moments.variance = values[f"{self._parts[index].name}/scale"] ** -2
        for moments in self._named_moments().values():
            moments.estimate_extremes()
        for index, part in self._ranged.items():
            if (moments := self._moments_of_range(index)).seen and values[RANGE_IS_KNOWN]:
                known = np.reshape(
                    [-values[f"{part.name}/low"], values[f"{part.name}/high"]], (2, -1)
                )
                moments.extremes = np.minimum(moments.extremes, known)
        if self._changes is not None:
            scale = ObservationVector(self._spec, statistics).scale
            self._changes.count = _WARM_START_STEPS
            self._changes.variance = (values[CHANGE_SIZE] / scale) ** 2
        self._publish()

    def _fits(self) -> list[ForecastFit | Settling]:
        return [x for x in (self._forecast, self._settling) if x is not None]

    def _named_moments(self) -> dict[str, RobustMoments]:
        parts = {f"observation_{index}": value for index, value in self._observations.items()}
        parts |= {f"range_{index}": value for index, value in self._only_ranged.items()}
        return {"reward": self._rewards, **parts}

    def _reward_unit(self) -> Array:
        return _one_over_size(self._rewards)

    def _publish(self) -> None:
        self.flat = layout.flatten(self._layout, self._values)
