"""Decides where evaluation episodes are cut off, for an env whose episodes do not end."""

from __future__ import annotations

from collections.abc import Callable

from exarl_lite.config.settings import Settings
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import Candidate, Procedure
from exarl_lite.workflows.coordination.counters import Counters

# A trial episode may last this multiple of the training steps, or this many steps if that is more.
_PROBE, _LEAST_PROBE = 3, 1000
_LONGEST = 1000
_EPISODES_UNDER_A_BUDGET = 3  # few, so that each is long enough to show how the policy does


class Horizon:
    """Sets `Counters.horizon`."""

    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        budget: Budget,
        note: Callable[[str, str], None],
    ) -> None:
        self._settings, self._counters, self._budget, self._note = settings, counters, budget, note
        if settings.eval_max_steps or settings.n_steps or budget.is_limited:
            counters.horizon = 0

    @property
    def is_undecided(self) -> bool:
        """True while no episode is known to end and no horizon is set."""
        s, c = self._settings, self._counters
        return not (
            self._budget.max_episode_steps or s.eval_max_steps or c.recent_lengths or c.horizon
        )

    def update(self, policies: int, rounds: int, *, is_last: bool = False) -> None:
        """Under a budget, no steps can be spared for a trial episode, so training decides.

        `rounds` is the number of batches that the remaining evaluations will play.
        """
        s, c, budget = self._settings, self._counters, self._budget
        if c.recent_lengths:  # episodes do end, after all
            c.horizon = 0
        if not (budget.is_limited and self.is_undecided):
            return
        available = budget.for_evaluation // budget.step_cost
        # A small share may run out within the first episode, so that alone shows nothing.
        has_waited = is_last or budget.longest_under_way >= available
        if has_waited and budget.longest_under_way * policies >= available:
            resets = rounds * budget.resets(min(s.eval_episodes, _EPISODES_UNDER_A_BUDGET))
            reason = f"none has in {budget.longest_under_way:,} steps of training"
            self._set(available // resets, reason)
        elif is_last:  # a whole episode may still fit
            c.horizon = int(available // policies)

    def probe(self, candidate: Candidate) -> Procedure[None]:
        """Without a budget, plays one trial episode if none has been seen to end."""
        s, c, budget = self._settings, self._counters, self._budget
        has_target = s.target_return is not None
        if not self.is_undecided or c.eval_length or budget.is_limited or has_target:
            return
        rows = s.env_layout.rows
        max_steps = max(_LEAST_PROBE, _PROBE * c.env_steps // rows)
        (probe,) = yield candidate.batch([derive_seed(s.seed, Stream.EVALUATION, -1)], max_steps)
        if probe.terminated or probe.length < max_steps:
            c.eval_length = probe.length
            return
        steps = min(c.env_steps, s.eval_interval) or s.eval_interval
        self._set(
            max(1, 2.5 * steps / rows / budget.resets(s.eval_episodes)),
            f"none has in training, nor in {max_steps:,} steps of evaluation",
        )

    def _set(self, steps: float, reason: str) -> None:
        self._counters.horizon = horizon = int(min(_LONGEST, steps))
        if horizon:
            self._note(
                "no episode ends",
                f"{reason}. So a score is of an episode's first {horizon:,} steps. "
                "eval_max_steps sets that.",
            )
