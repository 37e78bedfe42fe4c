"""A run's settings: the sections joined into one class, and the quantities that they imply."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple, Self

from exarl_lite.config import sections
from exarl_lite.config.values import AUTO, THE_TEACHER

STOP_RULES = ("target_return", "total_steps", "n_episodes", "step_budget", "time_limit")
DEFAULT_TOTAL_STEPS = 500_000  # with no stop rule
CODE_KEYS = (
    *("agent", "env", "env_wrappers", "load_env_module"),
    *("model_type", "custom_model", "baseline", "teacher", "reward_function"),
)
PATH_KEYS = ("warm_start", "load_env_path", "demonstrations")
MODEL_KEYS = ("env_kwargs", "env_ranges")  # these may name .fmu files
# These may hold any object.
KEYWORDS = ("env_kwargs", "env_ranges", "env_wrappers", "custom_model_config")


class EnvLayout(NamedTuple):
    """What one env object holds, which is known only once it has been built."""

    rows: int = 1  # the actions that it takes in a call: one for each copy or agent
    copies: int = 1  # the episodes that it plays at once, and the simulator steps of a call
    one_per_actor: bool = False  # whether envs_per_actor defaults to 1
    is_solver: bool = False


class Settings(  # pydantic lists the keys of the last class first
    sections.LearningSettings,
    sections.ModelSettings,
    sections.TeachingSettings,
    sections.StopSettings,
    sections.RankSettings,
    sections.OutputSettings,
    sections.ControlSettings,
    sections.EnvSettings,
    sections.RunSettings,
):
    """One flat set of keys, spelt alike in JSON, as flags and as Python keywords."""

    learns: ClassVar[bool] = True  # false for an agent with no network

    _layout: EnvLayout = EnvLayout()

    @property
    def env_layout(self) -> EnvLayout:
        return self._layout

    def with_layout(self, layout: EnvLayout) -> Self:
        changed = self.model_copy()
        changed._layout = layout
        return changed

    @property
    def starts_trained(self) -> bool:
        """Whether the first policy is already good, so that the run needs no random warm-up."""
        return bool(self.warm_start) or self.is_taught

    @property
    def has_stop_rule(self) -> bool:
        return any(getattr(self, rule) is not None for rule in STOP_RULES)

    @property
    def baseline_controller(self) -> Any:
        return self.teacher if self.has_teacher_as_baseline else self.baseline

    @property
    def has_teacher_as_baseline(self) -> bool:
        return isinstance(self.baseline, str) and self.baseline == THE_TEACHER

    @property
    def rows_per_actor(self) -> int:
        return self.envs_per_actor * self.env_layout.rows

    @property
    def step_cost(self) -> int:
        """The simulator steps of one env object, from one decision to the next."""
        return self.env_layout.copies * self.action_repeat

    def env_steps_in(self, simulator_steps: float) -> int:
        return max(1, round(simulator_steps * self.env_layout.rows / self.step_cost))

    @property
    def training_steps(self) -> int | None:
        """How many env steps the run takes, as far as its stop rules say."""
        share = 1 - self.eval_share * bool(self.eval_episodes)
        limits = self.total_steps, self.step_budget and self.env_steps_in(self.step_budget * share)
        return min(filter(None, limits), default=None)

    @property
    def imitation_ends(self) -> int:
        """The env step at which imitation ends. With auto, a short run brings it forward."""
        if self.imitation_steps != AUTO or self.training_steps is None:
            return self.latest_imitation_end
        return min(self.latest_imitation_end, max(self.teacher_steps, self.training_steps))

    @property
    def sequence_length(self) -> int | None:
        """The steps of a sequence that is learned from, or None for whole episodes."""
        if not self.has_memory:
            return 1
        return None if self.trajectory_length == AUTO else self.trajectory_length
