"""Tells a controller in the wrong units from one that saturates, by its first actions."""

from __future__ import annotations

import numpy as np

from exarl_lite.trajectory import Array

FIRST_STEPS = 250  # that are judged, if the first episode is longer
FEWEST_STEPS, _MOST_STEPS = 8, 8 * FIRST_STEPS
_NEARLY_ALL = 0.9
_ROUNDING = 1e-3  # of the range
_MOST_LEVELS = 3  # of a bang-bang controller: down, off and up


class ClippingCheck:
    """It is given one env's actions before they are clipped, until it `is_over`.

    An entry is in the wrong units if nearly all its values are outside the bounds, as a rule by
    more than the whole range. Lesser distances count once they have lasted `FIRST_STEPS`.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self._low, self._high = low, high
        self._range = np.where(np.isfinite(high - low), high - low, 1.0)
        self._actions: list[Array] = []
        self.is_over = False

    def add(self, action: Array) -> bool:
        """Returns whether it is time to look for a `fault`, though the episode goes on."""
        if self.is_over:
            return False
        self._actions.append(action.copy())
        return len(self._actions) % FIRST_STEPS == 0

    @property
    def is_suspect(self) -> bool:
        """Whether nearly all the values of some entry have been outside its bounds so far."""
        return bool(self._actions and (self._outside().mean(axis=0) >= _NEARLY_ALL).any())

    @property
    def is_cleared(self) -> bool:
        return len(self._actions) >= FEWEST_STEPS and not self.is_suspect

    def _beyond(self) -> Array:
        given = np.array(self._actions)  # (steps, entries)
        return np.maximum(self._low - given, given - self._high)

    def _outside(self) -> Array:
        return self._beyond() > _ROUNDING * self._range

    def fault(self, *, episode_ended: bool) -> str | None:
        if self.is_over or (count := len(self._actions)) < FEWEST_STEPS:
            return None
        given, beyond, outside = np.array(self._actions), self._beyond(), self._outside()
        suspects = np.flatnonzero(outside.mean(axis=0) >= _NEARLY_ALL)
        self.is_over = count >= (_MOST_STEPS if len(suspects) else FIRST_STEPS)
        for entry in suspects:
            values, distance = given[:, entry], beyond[:, entry]
            low, high = self._low[entry], self._high[entry]
            is_one_sided = values.min() > high or values.max() < low
            is_bang_bang = len(np.unique(values)) <= _MOST_LEVELS and not is_one_sided
            # One of several actuators, such as a heater beside a cooler, may be off throughout.
            is_off = len(self._low) > 1 and low == 0 and values.max() <= high and values.min() < 0
            # A plant that starts far from its set point saturates a sound controller at first.
            is_closing_in = distance.argmin() >= _NEARLY_ALL * count and not episode_ended
            is_far = np.median(distance) > self._range[entry] or count >= FIRST_STEPS
            if is_far and not (is_bang_bang or is_off or is_closing_in):
                which = f"entry {entry} of its action" if len(self._low) > 1 else "its action"
                return (
                    f"In {outside[:, entry].sum()} of its first {count} steps, {which} was outside "
                    f"the env's bounds, {low:g} to {high:g}. It went from {values.min():.4g} to "
                    f"{values.max():.4g}."
                )
        return None
