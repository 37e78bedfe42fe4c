"""Gymnasium's `VectorEnv`, in any of its autoreset modes. It is checked a batch at a time."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from exarl_lite.config.settings import EnvLayout
from exarl_lite.envs import info, interface
from exarl_lite.envs.actions import find_mask
from exarl_lite.envs.many import vector_interface
from exarl_lite.envs.many.rows import Answer, MultiRowAdapter, Seen
from exarl_lite.envs.observations import (
    LARGEST_FLOAT32,
    Part,
    read_observation,
)
from exarl_lite.errors import EnvOutputError, UsageError
from exarl_lite.trajectory import Array

_FINAL, _FINAL_INFO = ("final_obs", "final_observation"), "final_info"
_NO_NUMBERS = (*_FINAL, _FINAL_INFO, "action_mask")


class VectorEnvAdapter(MultiRowAdapter):
    _looked_at: Any = None

    def _spaces_of(self, env: Any) -> tuple[Any, Any, EnvLayout]:
        if not (isinstance(count := env.num_envs, int | np.integer) and count > 0):
            raise UsageError(f"The vector env's num_envs is {count!r}, and not a count.")
        vector_interface.refuse_unusable(env)
        layout = EnvLayout(int(count), int(count), one_per_actor=True)
        return env.single_observation_space, env.single_action_space, layout

    def _use_parts(self, parts: tuple[Part, ...]) -> None:
        self.parts, self._batched = parts, [_batched(part, self.layout.rows) for part in parts]

    def _reset(self, seed: int | None) -> None:
        count = self.layout.rows
        self._mode = interface.autoreset_mode(self.env)
        self._all_legal = np.tile(self.actions.all_legal, (count, 1))
        if self._looked_at is not self.env:
            self._looked_at = self.env
            vector_interface.keep_fractions(self.env)
            continuous = self.actions.continuous
            self._mask_method = None if continuous else vector_interface.mask_method(self.env)
        self.live = np.ones(count, bool)
        self._raw, said = self._call("reset", **({} if seed is None else {"seed": seed}))
        vector_interface.forget_endings(self.env)
        self._learn_precision(self._raw)
        self.seen = self._read(self._raw, vector_interface.batched_info(said), self.live)

    def _step(self, actions: Array) -> Answer:
        given = self.actions.nested(actions)
        observation, reward, terminated, truncated, said = self._call("step", given)
        reward = self._per_row("reward", reward)
        if not np.abs(reward).max() <= LARGEST_FLOAT32:
            for copy in np.flatnonzero(self.live):
                self._reward(reward[copy], f"copy {copy}'s")
        terminated = self._flags("terminated", terminated)
        ended = terminated | self._flags("truncated", truncated)
        said = said if type(said) is dict else vector_interface.batched_info(said)
        if not self.live.all():
            self._check_resets(reward, ended)
            reward[~self.live] = 0
        numbers = dict(self._numbers(said, self.live))
        final = next((said[key] for key in _FINAL if key in said), None)
        same_step = self._mode == AutoresetMode.SAME_STEP or final is not None
        duration = self._step_durations(said, ended)
        last = seen = self._read(observation, said, ~ended | same_step)
        self.live = np.ones_like(ended)
        if same_step and ended.any():
            last = self._with_finals(seen, final, said.get(_FINAL_INFO), ended, terminated)
            numbers = self._with_final_numbers(numbers, said.get(_FINAL_INFO), ended)
        else:
            self.live = ~ended
        self._raw, self.seen = observation, seen
        return Answer(last, reward, terminated, ended, ended, numbers, duration=duration)

    def _check_resets(self, reward: Array, ended: Array) -> None:
        """A step that only resets a copy is no transition, so a reward in it means nothing."""
        if ended[~self.live].any():
            raise self.fault(
                "a copy had an ending in the step that was to reset it. If it resets in the step "
                "that ends an episode, set metadata['autoreset_mode'] to SAME_STEP"
            )
        if reward[~self.live].any() and not vector_interface.surely_resets_later(self.env):
            raise self.fault(
                "a copy had a reward in the step after its episode's end, and it is not clear when "
                "the env resets. If that step only resets the copy, set metadata['autoreset_mode'] "
                "to NEXT_STEP. If the step that ends an episode does, set it to SAME_STEP"
            )

    def _reset_ended(self, ended: Array) -> None:
        if self._mode == AutoresetMode.DISABLED and not self.live.all():
            self._raw, said = self._call("reset", options={"reset_mask": ended.copy()})
            seen = self._read(self._raw, vector_interface.batched_info(said), ended)
            masks = np.where(ended[:, None], seen.action_mask, self.seen.action_mask)
            self.seen, self.live = seen._replace(action_mask=masks), np.ones_like(ended)

    def _step_durations(self, said: Mapping[Any, Any], ended: Array) -> Array | None:
        final = said.get(_FINAL_INFO)
        if not isinstance(final, Mapping):
            return self._durations_in(said, self.live)
        going, last = self._durations_in(said, self.live & ~ended), self._durations_in(final, ended)
        return last if going is None else going if last is None else np.where(ended, last, going)

    def _durations_in(self, said: Mapping[Any, Any], rows: Array) -> Array | None:
        if info.DURATION not in said:
            return None
        given, has = said[info.DURATION], rows & said.get(f"_{info.DURATION}", True)
        values = np.asarray(given, object if isinstance(given, list | tuple) else None)
        if values.size not in (1, len(rows)):
            wanted = f"a number for each of {len(rows)} copies"
            raise self.fault(f"info[{info.DURATION!r}] should be {wanted}, not {values.size}")
        values, found = np.broadcast_to(values.ravel(), rows.shape), np.full(len(rows), np.nan)
        if values.dtype.kind in "iuf":
            found[has] = values[has]
        for copy in np.flatnonzero(has & ~((found >= 0) & (found <= LARGEST_FLOAT32))):
            found[copy] = self._duration(values.item(copy), f"copy {copy}'s ")
        return found

    def observations(self) -> list[Any]:
        return list(iterate(batch_space(self.observation_space, self.layout.rows), self._raw))

    def _per_row(self, name: str, values: Any) -> Array:
        try:
            return np.array(values, np.float64).reshape(self.layout.rows)
        except (TypeError, ValueError):
            wanted = f"a number for each of {self.layout.rows} copies"
            raise self.fault(f"{name} should be {wanted}, but is {reprlib.repr(values)}") from None

    def _flags(self, name: str, values: Any) -> Array:
        if type(values) is np.ndarray and values.dtype == bool and values.shape == self.live.shape:
            return values.copy()
        return np.array([self._flag(name, x) for x in self._per_row(name, values)])

    def _read(self, observation: Any, said: Any, must_allow: Array) -> Seen:
        try:
            arrays = read_observation(self._batched, observation)
        except EnvOutputError as error:
            raise self.fault(self._culprit(observation) or str(error), error.kind) from None
        mask = find_mask(said, observation)
        if mask is None and self._mask_method is not None:
            mask = self._mask_method()
        self.gave_mask |= mask is not None
        if mask is None or self.actions.continuous:
            return Seen(arrays, self._all_legal)
        has = said.get("_action_mask", True) if isinstance(said, Mapping) else True
        return Seen(arrays, self._masks(mask, np.broadcast_to(has, self.live.shape), must_allow))

    def _culprit(self, observation: Any) -> str | None:
        """What is wrong with the first copy that is at fault, if the batch has the right form."""
        try:
            shapes = [part._replace(kind="box", dtype="float64") for part in self._batched]
            arrays = [np.array(_at(observation, x), np.float64).reshape(x.shape) for x in shapes]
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
            raise self.fault(f"action_mask should have a row for each of {len(has)} copies")
        legal, doubtful = self._all_legal.copy(), has
        if isinstance(mask, np.ndarray) and mask.shape == legal.shape and mask.dtype.kind != "O":
            legal[has] = mask[has] > 0
            doubtful = np.where(np.logical_or.reduceat(legal, self.actions.offsets, 1).all(1), 0, 1)
        for copy in np.flatnonzero(doubtful):
            legal[copy] = self._mask(copy, mask[copy], must_allow=bool(must_allow[copy]))
        return legal

    def _mask(self, copy: Any, mask: Any, *, must_allow: bool) -> Array:
        try:
            return self.actions.read_mask(mask, must_allow=must_allow)
        except EnvOutputError as error:
            raise self.fault(f"in copy {copy}, {error}", error.kind) from None

    def _with_finals(
        self, seen: Seen, final: Any, said: Any, ended: Array, terminated: Array
    ) -> Seen:
        """Nothing is learned from what follows a termination, so only there it may be missing."""
        arrays, legal = [x.copy() for x in seen.observation], seen.action_mask.copy()
        masks = find_mask(said)
        for copy in np.flatnonzero(ended):
            if (own := None if final is None else _of_copy(final, copy)) is None:
                if terminated[copy]:
                    continue
                raise self.fault(f"copy {copy} was truncated, but info['final_obs'] lacks it")
            try:
                for array, part in zip(arrays, read_observation(self.parts, own), strict=True):
                    array[copy] = part
            except EnvOutputError as error:
                raise self.fault(f"in copy {copy}'s final_obs, {error}", error.kind) from None
            mask = find_mask(own) if masks is None else _of_copy(masks, copy)
            legal[copy] = self._mask(copy, mask, must_allow=False)
        return Seen(arrays, legal)

    def _with_final_numbers(
        self, numbers: dict[str, Array], said: Any, ended: Array
    ) -> dict[str, Array]:
        """Beside a `final_info`, the rest of an ended copy's info is that of its reset."""
        if not isinstance(said, Mapping):
            return numbers
        final = dict(self._numbers(said, ended))
        return {
            key: np.where(ended, final.get(key, np.nan), numbers.get(key, np.nan))
            for key in numbers | final
        }

    def _numbers(
        self, said: Mapping[Any, Any], rows: Array, prefix: str = "", depth: int = 1
    ) -> Iterator[tuple[str, Array]]:
        """Gymnasium puts under `_key` which copies have a value."""
        for key, values in said.items():
            if key in _NO_NUMBERS or (str(key)[:1] == "_" and str(key)[1:] in said):
                continue
            if isinstance(values, Mapping):
                if depth < info.MOST_DEPTH:
                    has = rows & said.get(f"_{key}", True)
                    for name, x in self._numbers(values, has, f"{prefix}{key}.", depth + 1):
                        yield info.tagged(name) if name[len(prefix) :] in said else name, x
            elif isinstance(values, np.ndarray | np.generic | int | float):
                array = np.asarray(values)
                if array.dtype.kind in "biuf" and array.shape in ((), rows.shape, (len(rows), 1)):
                    has = rows & said.get(f"_{key}", True)
                    yield info.printable(f"{prefix}{key}"), np.where(has, array.ravel(), np.nan)


def _batched(part: Part, count: int) -> Part:
    sizes: Any = np.tile(part.sizes, count)
    starts: Any = np.tile(part.starts, count)
    return part._replace(shape=(count, *part.shape), sizes=sizes, starts=starts)


def _at(observation: Any, part: Part) -> Any:
    for key in part.path:
        observation = observation[key]
    return observation


def _of_copy(batch: Any, copy: Any) -> Any:
    """Final observations come as a list of them, or as a batch like any other."""
    if isinstance(batch, Mapping):
        return {key: _of_copy(item, copy) for key, item in batch.items()}
    return tuple(_of_copy(x, copy) for x in batch) if isinstance(batch, tuple) else batch[copy]
