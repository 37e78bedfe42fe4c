"""The phases of a run from logs alone: it copies the controller, and then improves on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.agents.offline.excitation import Excitation
from exarl_lite.agents.teaching.phases import PREPARED_AT_ONCE, Teaching
from exarl_lite.data.advice import PREFIX
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array

# Each phase earns the updates of so many env steps as the log has, times a share, within bounds.
_STEPS = 3000, 12_000
_COPYING, _IMPROVING = 0.25, 0.5
# Imitation's updates: for each of those steps, and at most for each logged step that has a dither,
# which the policy would otherwise learn by heart.
_IMITATION, _WITH_DITHER = 8, 0.25
_LAST_RATE, _RISING_SHARE = 0.01, 0.1
_COPY = f"{PREFIX}copy."  # in a checkpoint


def back_to_the_copy(stored: dict[str, Array]) -> None:
    """Changes a learner's state, so that a run with an env begins from the copy and imitates."""
    if (weights := stored.get(f"{_COPY}weights")) is not None:
        stored |= dict.fromkeys(("weights", "averaged_weights"), weights)
        stored[f"{PREFIX}outgrown"] = np.array(False)


class OfflineTeaching(Teaching):
    """In the first phase the model learns, and the policy imitates the log. In the second, the
    policy learns in the model. There is no second phase without enough `excitation`.

    No new steps will come, so the learning rates fall towards the end of each phase.
    """

    def __init__(self, *parts: Any, excitation: Sequence[Excitation]) -> None:
        self._shows_actions = all(x.is_enough for x in excitation)
        self._has_dither = any(x.steps for x in excitation)
        self._copy: Snapshot | None = None
        super().__init__(*parts)

    @property
    def _copying(self) -> int:
        return self._length(_COPYING)

    def _length(self, share: float) -> int:
        steps = share * np.clip(len(self._fingerprints), *_STEPS)
        return PREPARED_AT_ONCE * math.ceil(steps / PREPARED_AT_ONCE)

    @property
    def _whole_preparation(self) -> int:
        return self._copying + self._shows_actions * self._length(_IMPROVING)

    def _earn_preparation(self) -> None:
        assert self._replay is not None
        shared, copying = self._shared, self._copying
        self._replay.earn(PREPARED_AT_ONCE)
        if self._prepared < copying:
            done, shared.fade_in = self._prepared / copying, 0.0
            most = _WITH_DITHER * len(self._fingerprints) / copying if self._has_dither else np.inf
            self.earn(min(_IMITATION, most) * PREPARED_AT_ONCE, 1.0)
        else:
            done = (self._prepared + PREPARED_AT_ONCE - copying) / (self._preparation - copying)
            shared.fade_in, self._is_outgrown = min(1.0, done / _RISING_SHARE), True
        shared.rate = max(_LAST_RATE, min(1.0, 2 * (1 - done)) ** 2)

    def end_round(self) -> None:
        if self._prepared == self._copying:
            self._copy = self._learner.snapshot()

    def imitation(self) -> Snapshot | None:
        return self._copy

    def _needs_new_start(self, earlier: Array) -> bool:
        """Any change counts, as there are no later steps in which to learn from it."""
        return True

    def _begin_again(self) -> None:
        super()._begin_again()
        self._copy = None

    def get_state(self) -> dict[str, Array]:
        own = zip(Snapshot._fields, self._copy or (), strict=False)
        return super().get_state() | {_COPY + name: np.asarray(x) for name, x in own}

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        if f"{_COPY}version" in stored:
            version, *arrays = (np.array(stored[_COPY + name]) for name in Snapshot._fields)
            self._copy = Snapshot(int(version), *arrays)
