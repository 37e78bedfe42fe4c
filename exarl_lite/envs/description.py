"""What a learner must know of an env that it never builds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from exarl_lite.envs.actions import ActionSpec
from exarl_lite.envs.control.spec import ControlSpec
from exarl_lite.envs.names import Names
from exarl_lite.envs.observations import Part


class EnvDescription(NamedTuple):
    parts: tuple[Part, ...]  # the last holds the inputs that `control` adds, if that is used
    actions: ActionSpec
    observation_space: dict[str, Any]  # from `spaces.describe`, for a custom model
    masks_actions: bool
    reward_threshold: float | None
    action_repeat: int = 1
    names: Names = Names()
    control: ControlSpec = ControlSpec()

    @property
    def own_parts(self) -> tuple[Part, ...]:
        """Those that the env gives."""
        return self.parts[:-1] if self.control.is_used else self.parts

    def without_control(self) -> EnvDescription:
        return self._replace(parts=self.own_parts, control=ControlSpec())

    @property
    def width(self) -> int:
        """Of the whole observation as one vector."""
        return sum(part.width for part in self.parts)

    def has_parts(self, parts: Sequence[Part]) -> bool:
        """Precision is not compared, because `match_model` gives an env that of its model."""
        ours, theirs = ([part.in_single_precision() for part in x] for x in (self.own_parts, parts))
        return ours == theirs

    def has_actions(self, actions: ActionSpec) -> bool:
        """The stated bounds are compared, because `match_model` sets how they are read."""
        ours, theirs = (x.as_stated().in_single_precision() for x in (self.actions, actions))
        return ours == theirs

    def has_spaces_of(self, env: EnvDescription) -> bool:
        return self.has_parts(env.own_parts) and self.has_actions(env.actions)
