"""Gymnasium's `VectorEnv`, in any of its autoreset modes. It is checked a batch at a time."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from exarl_lite.config.settings import EnvLayout
from exarl_lite.envs import interface
from exarl_lite.envs.actions import find_mask
from exarl_lite.envs.info import DURATION, INITIAL_ACTION, MOST_DEPTH, printable, tagged
from exarl_lite.envs.many import vector_interface
from exarl_lite.envs.many.rows import MultiRowAdapter, Observed, StepResult
from exarl_lite.envs.observations import LARGEST_FLOAT32, Part, read_observation, value_at
from exarl_lite.errors import EnvOutputError, UsageError
from exarl_lite.trajectory import Array

_FINAL, _FINAL_INFO = ("final_obs", "final_observation"), "final_info"
_NO_NUMBERS = (*_FINAL, _FINAL_INFO, "action_mask")


class VectorEnvAdapter(MultiRowAdapter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.repeat > 1 and self.control.moves_actions:
            raise UsageError(
                "With action_repeat, a copy of a vector env begins its next episode with an old "
                "action, so action_rate_limit and residual cannot be kept. Name the single env, "
                "and set envs_per_actor."
            )

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        if not (isinstance(count := env.num_envs, int | np.integer) and count > 0):
            raise UsageError(f"The vector env's num_envs is {count!r}, and not a count.")
        vector_interface.refuse_unusable(env)
        layout = EnvLayout(int(count), int(count), one_per_actor=True)
        return env.single_observation_space, env.single_action_space, layout

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts, self._batched = parts, [_batched(part, self.layout.rows) for part in parts]

    def _find_mask_method(self) -> interface.MaskMethod | None:
        return vector_interface.mask_method(self.env)

    def _reset(self, seed: int | None) -> None:
        self._mode = interface.autoreset_mode(self.env)
        self._all_legal = np.tile(self.actions.all_legal, (self.layout.rows, 1))
        self.live = np.ones(self.layout.rows, bool)
        vector_interface.keep_fractional_durations(self.env)
        self._raw, info = self._reset_env(seed)
        vector_interface.cancel_autoreset(self.env)
        self._learn_precision(self._raw)
        self.observed = self._read(self._raw, vector_interface.batched_info(info), self.live)

    def _step(self, actions: Array) -> StepResult:
        given = self.actions.nested(actions)
        observation, reward, terminated, truncated, info = self._call("step", given)
        reward = self._per_row("reward", reward)
        if not np.abs(reward).max() <= LARGEST_FLOAT32:
            for copy in np.flatnonzero(self.live):
                self._reward(reward[copy], f"copy {copy}'s")
        terminated = self._flags("terminated", terminated)
        ended = terminated | self._flags("truncated", truncated)
        info = info if type(info) is dict else vector_interface.batched_info(info)
        if not self.live.all():
            self._check_resets(reward, ended)
            reward[~self.live] = 0
        numbers = self._step_numbers(info, ended)
        final = next((info[key] for key in _FINAL if key in info), None)
        same_step = self._mode == AutoresetMode.SAME_STEP or final is not None
        last = observed = self._read(observation, info, ~ended | same_step)
        self.live = np.ones_like(ended)
        if same_step and ended.any():
            last = self._with_finals(observed, final, info.get(_FINAL_INFO), ended, terminated)
        else:
            self.live = ~ended
        self._raw, self.observed = observation, observed
        return StepResult(last, reward, terminated, ended, ended, numbers, numbers.get(DURATION))

    def _check_resets(self, reward: Array, ended: Array) -> None:
        """A step that only resets a copy is no transition, so a reward in it means nothing."""
        if ended[~self.live].any():
            raise self._fault(
                "a copy had an ending in the step that was to reset it. If it resets in the step "
                "that ends an episode, set metadata['autoreset_mode'] to SAME_STEP"
            )
        if reward[~self.live].any() and not vector_interface.surely_resets_later(self.env):
            raise self._fault(
                "a copy had a reward in the step after its episode's end, and it is not clear when "
                "the env resets. If that step only resets the copy, set metadata['autoreset_mode'] "
                "to NEXT_STEP. If the step that ends an episode does, set it to SAME_STEP"
            )

    def _reset_ended(self, ended: Array) -> None:
        if self._mode == AutoresetMode.DISABLED and not self.live.all():
            self._raw, info = self._call("reset", options={"reset_mask": ended.copy()})
            observed = self._read(self._raw, vector_interface.batched_info(info), ended)
            masks = np.where(ended[:, None], observed.action_mask, self.observed.action_mask)
            self.observed, self.live = observed._replace(action_mask=masks), np.ones_like(ended)

    def _read_durations(self, info: Mapping[Any, Any], rows: Array) -> Array:
        given, has = info[DURATION], rows & info.get(f"_{DURATION}", True)
        values = np.asarray(given, object if isinstance(given, list | tuple) else None)
        if values.size not in (1, len(rows)):
            wanted = f"a number for each of {len(rows)} copies"
            raise self._fault(f"info[{DURATION!r}] should be {wanted}, not {values.size}")
        values, found = np.broadcast_to(values.ravel(), rows.shape), np.full(len(rows), np.nan)
        if values.dtype.kind in "iuf":
            found[has] = values[has]
        for copy in np.flatnonzero(has & ~((found >= 0) & (found <= LARGEST_FLOAT32))):
            found[copy] = self._duration(values.item(copy), f"copy {copy}'s ")
        return found

    def observations(self) -> list[Any]:
        return list(iterate(batch_space(self.observation_space, self.layout.rows), self._raw))

    def initial_action(self, row: int) -> Array | None:
        return self._read_initial_action(self._initial_actions[row])

    def _note_initial_actions(self, info: Mapping[Any, Any]) -> None:
        given = info.get(INITIAL_ACTION)
        has = np.broadcast_to(info.get(f"_{INITIAL_ACTION}", given is not None), self.live.shape)
        self._initial_actions = [_of_copy(given, i) if x else None for i, x in enumerate(has)]

    def _per_row(self, name: str, values: Any) -> Array:
        try:
            return np.array(values, np.float64).reshape(self.layout.rows)
        except (TypeError, ValueError):
            wanted = f"a number for each of {self.layout.rows} copies"
            raise self._fault(f"{name} should be {wanted}, but is {reprlib.repr(values)}") from None

    def _flags(self, name: str, values: Any) -> Array:
        if type(values) is np.ndarray and values.dtype == bool and values.shape == self.live.shape:
            return values.copy()
        return np.array([self._flag(name, x) for x in self._per_row(name, values)])

    def _read(self, observation: Any, info: Mapping[Any, Any], must_allow: Array) -> Observed:
        if self.control.rate:
            self._note_initial_actions(info)
        try:
            arrays = read_observation(self._batched, observation)
        except EnvOutputError as error:
            raise self._fault(self._fault_in_copy(observation) or str(error), error.kind) from None
        mask = find_mask(info, observation)
        if mask is None and self._mask_method is not None:
            mask = self._mask_method()
        self.gave_mask |= mask is not None
        if mask is None or self.actions.continuous:
            return Observed(arrays, self._all_legal)
        has = np.broadcast_to(info.get("_action_mask", True), self.live.shape)
        return Observed(arrays, self._masks(mask, has, must_allow))

    def _fault_in_copy(self, observation: Any) -> str | None:
        """Describe the first bad copy. Return None if the batch itself has the wrong form."""
        try:
            arrays = [np.reshape(value_at(observation, x.path), x.shape) for x in self._batched]
        except (LookupError, TypeError, ValueError):
            return None
        for copy in range(self.layout.rows):
            for part, array in zip(self.parts, arrays, strict=True):
                try:
                    read_observation([part._replace(path=())], array[copy])
                except EnvOutputError as error:
                    return f"in copy {copy}, {str(error).replace('observation', part.name, 1)}"
        return None

    def _masks(self, mask: Any, has: Array, must_allow: Array) -> Array:
        if isinstance(mask, Mapping):  # a batch for each part of a Dict of actions
            mask = [_of_copy(mask, copy) for copy in range(len(has))]
        if isinstance(mask, tuple) and self.actions.dimensions > 1:  # an array for each dimension
            mask = list(zip(*mask, strict=False))
        if not hasattr(mask, "__len__") or len(mask) != len(has):
            raise self._fault(f"action_mask should have a row for each of {len(has)} copies")
        legal, doubtful = self._all_legal.copy(), has
        if isinstance(mask, np.ndarray) and mask.shape == legal.shape and mask.dtype.kind != "O":
            legal[has] = mask[has] > 0
            doubtful = np.invert(np.logical_or.reduceat(legal, self.actions.offsets, 1).all(1))
        for copy in np.flatnonzero(doubtful):
            try:
                legal[copy] = self.actions.read_mask(mask[copy], must_allow=bool(must_allow[copy]))
            except EnvOutputError as error:
                raise self._fault(f"in copy {copy}, {error}", error.kind) from None
        return legal

    def _with_finals(
        self, observed: Observed, final: Any, info: Any, ended: Array, terminated: Array
    ) -> Observed:
        """Only a terminated copy may lack its final observation, as nothing is learned from it."""
        last, masks = observed.copy(), find_mask(info)
        for copy in np.flatnonzero(ended):
            if (own := None if final is None else _of_copy(final, copy)) is None:
                if terminated[copy]:
                    continue
                raise self._fault(f"copy {copy} was truncated, but info['final_obs'] lacks it")
            own_info = None if masks is None else {"action_mask": _of_copy(masks, copy)}
            whose = f"in copy {copy}'s final_obs, "
            last.set_row(copy, *self._read_row(own, own_info, True, None, whose))
        return last

    def _step_numbers(self, info: Mapping[Any, Any], ended: Array) -> dict[str, Array]:
        """If there is a `final_info`, the rest of an ended copy's info comes from its reset."""
        if not isinstance(final := info.get(_FINAL_INFO), Mapping):
            return dict(self._numbers(info, self.live))
        own, last = dict(self._numbers(info, self.live & ~ended)), dict(self._numbers(final, ended))
        return {x: np.where(ended, last.get(x, np.nan), own.get(x, np.nan)) for x in own | last}

    def _numbers(
        self, info: Mapping[Any, Any], rows: Array, prefix: str = "", depth: int = 1
    ) -> Iterator[tuple[str, Array]]:
        """Gymnasium marks the copies that have a value for `key` in an array named `_key`."""
        for key, values in info.items():
            if key in _NO_NUMBERS or (str(key)[:1] == "_" and str(key)[1:] in info):
                continue
            if key == DURATION and depth == 1:
                yield key, self._read_durations(info, rows)
            elif isinstance(values, Mapping):
                if depth < MOST_DEPTH:
                    has = rows & info.get(f"_{key}", True)
                    for name, x in self._numbers(values, has, f"{prefix}{key}.", depth + 1):
                        yield tagged(name) if name[len(prefix) :] in info else name, x
            elif isinstance(values, np.ndarray | np.generic | int | float):
                array = np.asarray(values)
                if array.dtype.kind in "biuf" and array.shape in ((), rows.shape, (len(rows), 1)):
                    has = rows & info.get(f"_{key}", True)
                    yield printable(f"{prefix}{key}"), np.where(has, array.ravel(), np.nan)


def _batched(part: Part, count: int) -> Part:
    sizes: Any = np.tile(part.sizes, count)
    starts: Any = np.tile(part.starts, count)
    return part._replace(shape=(count, *part.shape), sizes=sizes, starts=starts)


def _of_copy(batch: Any, copy: Any) -> Any:
    """`batch` is a list with an item for each copy, or a Dict or Tuple of such batches."""
    if isinstance(batch, Mapping):
        return {key: _of_copy(item, copy) for key, item in batch.items()}
    return tuple(_of_copy(x, copy) for x in batch) if isinstance(batch, tuple) else batch[copy]
