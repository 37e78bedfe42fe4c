"""What a learner must know of an env that it never builds."""

from __future__ import annotations

from typing import Any, NamedTuple

from exarl_lite.envs.actions import ActionSpec
from exarl_lite.envs.observations import Part


class EnvDescription(NamedTuple):
    parts: tuple[Part, ...]
    actions: ActionSpec
    observation_space: dict[str, Any]  # from `spaces.describe`, for a custom model
    masks_actions: bool
    reward_threshold: float | None
    action_repeat: int = 1
