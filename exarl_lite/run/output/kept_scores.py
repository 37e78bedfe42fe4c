"""The final scores in a checkpoint, for a later start that has no steps to score again."""

from __future__ import annotations

from typing import Any

from exarl_lite.run.output import scores
from exarl_lite.workflows.coordination.candidates import Candidate, Final
from exarl_lite.workflows.coordination.counters import Counters


class KeptScores:
    """They hold only for the same policy and `scoring`, and a comparison for the same baseline.

    `baseline` is a checksum of that, or None if it cannot be identified.
    """

    def __init__(
        self, counters: Counters, scoring: int, baseline: int | None, *, baseline_changed: bool
    ) -> None:
        self.are_new = False  # they are of this start
        self._counters, self._scoring, self._baseline = counters, scoring, baseline
        stored = counters.scores
        is_same = baseline is not None and stored.get("baseline", baseline) == baseline
        if stored and (baseline_changed or not is_same):
            none = scores.figures(Final())
            stored |= {key: none[key] for key in none if key.startswith("baseline_")}

    def keep(self, policy: Candidate, final: Final) -> None:
        if final.policy:
            self.are_new = True
            identity = {"of": self._identity(policy), "baseline": self._baseline}
            self._counters.scores = identity | scores.figures(final)

    def figures(self, policy: Candidate, *, only_new: bool) -> dict[str, Any]:
        """For `summary.json`."""
        stored, none = self._counters.scores, scores.figures(Final())
        if stored.get("of") != self._identity(policy) or (only_new and not self.are_new):
            return none | {"eval_from_earlier_start": False}
        figures = {key: stored.get(key, default) for key, default in none.items()}
        return figures | {"eval_from_earlier_start": not self.are_new}

    def _identity(self, policy: Candidate) -> list[int]:
        return [policy.env_steps, policy.snapshot.version, self._scoring]
