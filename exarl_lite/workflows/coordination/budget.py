"""The leader's account of simulator steps. An actor takes only steps that it has been granted.

Under a `step_budget`, what the closing evaluations need is kept back from training.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from exarl_lite.config.settings import Settings
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.messages import Grant

LEAST_USE = 0.95  # of the budget
MOST_ROLLOUTS = 2  # unreported rollouts per actor, under async
_SECONDS_BETWEEN_RECORDS = 0.005  # without a budget, more records would slow a fast env
_GROWTH = 4  # a policy's episodes may last up to this many times as long, if lengths vary
_RECENT, _FEWEST_ALIKE = 20, 3  # episodes


class Budget:
    """`record` receives the most steps that may have been spent: in all, and on evaluation.

    All copies in an env object step together, so an episode costs the steps of all of them.
    """

    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        rollout_length: int,
        max_episode_steps: int | None,
        record: Callable[[int, int], None],
    ) -> None:
        self._settings, self._counters, self._record = settings, counters, record
        self._rollout_length, self.max_episode_steps = rollout_length, max_episode_steps
        self.step_cost, self.copies = settings.step_cost, settings.env_layout.copies
        self.rollout_steps = rollout_length * settings.envs_per_actor * self.step_cost
        self.total: float = settings.step_budget or math.inf
        self.is_limited = settings.step_budget is not None
        self._usual = Grant(rollout_length, None)
        self._next_record = 0.0
        # By actor: the steps that are granted and not yet reported.
        self._rollouts: dict[int, list[int]] = {}
        self.chunks: dict[int, int] = {}  # parts of an evaluation, which `RunningBatch` grants
        self.chunks_are_learned = False  # so they cost training nothing, and `eval_share` nothing
        self.longest_under_way = 0  # the length of the longest unfinished training episode
        self._has_lost_actor = False

    @property
    def awaited(self) -> set[int]:
        """The actors that have been granted a rollout, and have not reported it."""
        return set(self._rollouts)

    @property
    def is_settled(self) -> bool:
        """Whether every step that was granted has been reported."""
        return not (self._rollouts or self.chunks or self._has_lost_actor)

    def actors_to_grant(self, actors: Sequence[int], *, ahead: bool) -> list[int]:
        """Lists an actor once for each rollout that it may be granted.

        With `ahead`, an actor may hold a second order. That is not done under a `step_budget`,
        because a kill would leave twice as many steps in doubt.
        """
        left = (self._settings.total_steps or math.inf) - self._counters.env_steps
        if left <= sum(sum(steps[1:]) for steps in self._rollouts.values()):
            return []  # the queued orders already reach total_steps
        ahead &= not self.is_limited and MOST_ROLLOUTS * len(actors) * self.rollout_steps <= left
        most = MOST_ROLLOUTS if ahead else 1
        return [x for held in range(most) for x in actors if len(self._rollouts.get(x, ())) <= held]

    @property
    def left(self) -> float:
        granted = sum(map(sum, self._rollouts.values())) + sum(self.chunks.values())
        return self.total - self._counters.simulator_steps - granted

    @property
    def for_evaluation(self) -> float:
        if not self.is_limited:
            return math.inf
        spent = self._counters.eval_steps + self._chunks_in_share
        return max(0, min(self.left, int(self._settings.eval_share * self.total) - spent))

    @property
    def for_chunks(self) -> float:
        return self.left if self.chunks_are_learned else self.for_evaluation

    @property
    def _chunks_in_share(self) -> int:
        return 0 if self.chunks_are_learned else sum(self.chunks.values())

    def resets(self, episodes: int) -> int:
        """How often an env object must be reset to play this many episodes."""
        return -(-episodes // self.copies)

    def episodes_in(self, steps: float) -> float:
        return steps if math.isinf(steps) else steps // self.episode_cost * self.copies

    @property
    def episode_cost(self) -> int:
        return self._episode_length * self.step_cost

    @property
    def _episode_length(self) -> int:
        """The length to plan for. Before any episode has ended, it may be a lower bound."""
        c, cap = self._counters, self._cap
        if not (c.recent_lengths or c.eval_length):
            is_known = self.max_episode_steps or c.horizon
            return cap if is_known else min(cap, self.longest_under_way + 1)
        return min(cap, max(c.eval_length, self.longest_under_way, *c.recent_lengths))

    @property
    def shortest_episode_cost(self) -> int:
        return min([self._cap, *self._counters.recent_lengths]) * self.step_cost

    @property
    def longest_episode_cost(self) -> int:
        """The `episode_cost` to allow for if the policy's episodes get longer."""
        length = self._episode_length
        lengths = [*self._counters.recent_lengths, *filter(None, [self._counters.eval_length])]
        if not lengths:
            return self._cap * self.step_cost
        spread = length / min(lengths) if len(lengths) >= _FEWEST_ALIKE else _GROWTH
        grown = math.ceil(length * min(_GROWTH, max(1, spread) ** 2))
        return min(self._cap, grown) * self.step_cost

    @property
    def _cap(self) -> int:
        caps = self.max_episode_steps, self._counters.horizon, self._settings.evaluation_cap
        return min(filter(None, caps))

    def reserve(self, policies: int, resets: int) -> float:
        """The steps to keep for the closing evaluations. Each policy needs at least one reset."""
        length, available = self.episode_cost, self.for_evaluation
        if not (self.is_limited and resets) or available < length:
            return 0
        if length == self.longest_episode_cost:  # so only whole episodes are worth reserving
            whole = min(resets, available // length)
            return length * (whole - whole % policies if policies <= whole < resets else whole)
        return min(available, max(length * resets, self.longest_episode_cost * policies))

    def grant(self, actors: Sequence[int], reserve: float) -> list[tuple[int, Grant]]:
        """Grants each actor a rollout, or an equal part of what is left."""
        grant, steps = self._usual, self.rollout_steps
        if self.is_limited and actors:
            s, available = self._settings, max(0, int(self.left - reserve))
            each = s.envs_per_actor * self.step_cost
            length = max(1, min(self._rollout_length, available // (each * len(actors))))
            steps = each * length
            actors = actors[: available // steps]
            if actors and s.env_restarts and s.crash_penalty is None:
                steps = min(2 * steps, available // len(actors))  # room for steps that fail
            grant = Grant(length, steps)
        for actor in actors:
            self._rollouts.setdefault(actor, []).append(steps)
        return [(actor, grant) for actor in actors]

    def settle(self, actor: int, spent: int | None, *, evaluating: bool) -> None:
        """Replaces a grant by the steps spent. None, for a dead actor, charges the whole grant."""
        if evaluating:
            granted = self.chunks.pop(actor, 0)
        else:
            granted, *later = self._rollouts.pop(actor, [0])
            if later:
                self._rollouts[actor] = later
        self._has_lost_actor |= spent is None
        self._counters.simulator_steps += (spent := granted if spent is None else spent)
        self._counters.eval_steps += spent * (evaluating and not self.chunks_are_learned)

    def note_episodes(self, lengths: Sequence[int], longest_under_way: int) -> None:
        if lengths:
            self._counters.recent_lengths[:] = [*self._counters.recent_lengths, *lengths][-_RECENT:]
        self.longest_under_way = longest_under_way

    def note_evaluation(self, steps: int) -> None:
        """`steps` is what an evaluation episode has cost so far."""
        length = -(-steps // self.step_cost)
        self._counters.eval_length = max(self._counters.eval_length, length)

    def most_spent(self) -> tuple[int, int]:
        """The steps spent or granted: in all, and on evaluation.

        Queued orders are left out, so the count may be off by one order. Under a `step_budget` no
        order is queued, and the count is never too low.
        """
        c, granted = self._counters, {actor: steps[0] for actor, steps in self._rollouts.items()}
        if self.chunks:
            granted = granted | {x: max(n, granted.get(x, 0)) for x, n in self.chunks.items()}
        return c.simulator_steps + sum(granted.values()), c.eval_steps + self._chunks_in_share

    def record(self, *, at_the_end: bool = False) -> None:
        """Call it before orders go out, so that a kill leaves no step uncounted."""
        if self.is_limited or at_the_end or time.monotonic() >= self._next_record:
            self._next_record = time.monotonic() + _SECONDS_BETWEEN_RECORDS
            self._record(*self.most_spent())
