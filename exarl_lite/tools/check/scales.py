"""Observations and rewards that are too large, too small, or too fine for their size."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from exarl_lite.config.settings import Settings
from exarl_lite.envs.observations import Part
from exarl_lite.envs.single import SingleEnvAdapter
from exarl_lite.models.factory import encoder_of
from exarl_lite.tools.check.probing import RandomPlay
from exarl_lite.trajectory import Array

_HUGE, _TINY = 1e4, 1e-4
_FEWEST_LEVELS = 100  # of float32, within the range of an entry
_LEAST_REWARD_SPREAD = 1e-3  # as a share of their size


def about_scales(play: RandomPlay, env: SingleEnvAdapter, s: Settings) -> Iterator[tuple[str, str]]:
    """Yields the name and the message of each warning."""
    for index, (low, high) in play.ranges.items():
        yield from _about_part(env.parts[index], low.ravel(), high.ravel(), s)
    rewards = np.array([x.reward for x in play.outcomes if not x.episode_start] or [0])
    largest = np.abs(rewards).max()
    if 0 < np.ptp(rewards) < _LEAST_REWARD_SPREAD * largest:
        yield (
            "lost_precision",
            f"The rewards are all near {rewards[0]:.3g}, and differ by only {np.ptp(rewards):.2g}. "
            "Normalisation only scales them, so the differences are too small to learn from. "
            "Subtract the constant in the env.",
        )
    elif span := _extreme_span(np.array([largest])):
        fix = _fix("normalize_rewards", s)
        yield "wild_scale", f"The scale of the rewards is {span}. {fix}."


def _about_part(part: Part, low: Array, high: Array, s: Settings) -> Iterator[tuple[str, str]]:
    statistics_shape = encoder_of(s, part, 0).statistics_shape
    is_standardised = s.normalize_observations and statistics_shape is not None
    largest, spread = np.maximum(-low, high), high - low
    step = np.spacing(largest.astype(np.float32)).astype(float)
    lost = np.where(spread > 0, spread < _FEWEST_LEVELS * step, largest >= _HUGE)
    lost &= (part.is_float or part.precise) and not (part.precise and is_standardised)
    for entry in np.flatnonzero(lost)[:1]:
        seen = f"varies by {spread[entry]:.2g}" if spread[entry] else "does not seem to vary"
        fixes = ["give it as float64, in a Box of that dtype"] * (not part.precise)
        fixes += ["turn normalize_observations on"] * (not s.normalize_observations)
        yield (
            "lost_precision",
            f"Entry {entry} of {part.name} is near {low[entry]:.3g} and {seen}. The model gets it "
            f"as float32, which has steps of {step[entry]:.2g} there, so smaller changes are lost. "
            "If they matter, subtract its usual value in the env"
            + f", or {' and '.join(fixes)}" * bool(fixes)
            + ".",
        )
    if span := _extreme_span(largest[~lost]):
        fix = _fix("normalize_observations", s)
        if s.normalize_observations and statistics_shape is None:
            fix = "Your custom_model gets integers as they are, so it must rescale them"
        elif is_standardised and statistics_shape == () and part.size > 1:
            fix = "An image is standardised as a whole, so give its channels one scale"
        yield "wild_scale", f"The scale of the entries of {part.name} is {span}. {fix}."


def _extreme_span(sizes: Array) -> str | None:
    sizes = sizes[sizes > 0]
    if not sizes.size or (sizes.max() < _HUGE and sizes.min() > _TINY):
        return None
    return " to ".join(dict.fromkeys(f"{x:.2g}" for x in (sizes.min(), sizes.max())))


def _fix(key: str, s: Settings) -> str:
    return f"{key} evens that out" if getattr(s, key) else f"Turn {key} on, or rescale"
