"""A run's closing evaluations, and their record in the checkpoint.

Each result is saved as it comes, since a resumed run may lack the budget to play them again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from exarl_lite import storage
from exarl_lite.run.output import scores
from exarl_lite.workflows.coordination.candidates import Candidate, FinalEpisodes, UnfinishedScoring
from exarl_lite.workflows.coordination.coordinator import Coordinator
from exarl_lite.workflows.learner_loop import LearnerLoop

_LEAST_SECONDS_BETWEEN_SAVES, _SHARE_FOR_SAVING = 0.25, 0.02


class Closing:
    """Scores in the checkpoint are valid only for the same policy and `scoring`.

    A comparison also needs the same `baseline` checksum, which is None for a Python object.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        scoring: int,
        baseline: int | None,
        save: Callable[[], None],  # writes the counters into the last checkpoint
        *,
        baseline_changed: bool,
    ) -> None:
        self._coordinator, self._counters = coordinator, coordinator.counters
        self._scoring, self._baseline, self._save = scoring, baseline, save
        self._saved: UnfinishedScoring | None = None
        self._next_save = math.inf  # until the evaluations begin
        self._are_new = False  # the scores are from this start
        stored = self._counters.scores
        is_same = baseline is not None and stored.get("baseline", baseline) == baseline
        if stored and (baseline_changed or not is_same):
            none = scores.figures(FinalEpisodes())
            stored |= {key: none[key] for key in none if key.startswith("baseline_")}
        unfinished = self._counters.unfinished_scores
        if unfinished and (baseline is None or unfinished["baseline"] != baseline):
            unfinished["played"]["baseline"] = []

    def run(self, loop: LearnerLoop, *, uses_up: bool) -> tuple[FinalEpisodes, str | None]:
        """Return the episodes, and the stop reason if the evaluations are cut short."""
        coordinator, selection = self._coordinator, self._coordinator.selection
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        spent_before = self._counters.eval_steps
        if (stop := loop.evaluate()) is None:  # finish any evaluation that is under way
            coordinator.begin(selection.select_policy())
            stop = loop.evaluate()
        if stop is None:
            if self._counters.eval_steps > spent_before:
                self._save()
            coordinator.begin(selection.score_selected(self._unfinished(), uses_up=uses_up))
            stop = loop.evaluate()
        under_way = coordinator.episodes_so_far()
        final = selection.cut_short(under_way) if stop else coordinator.result
        if final.policy:
            policy = selection.keep_latest_if_none()
            identity = {"of": self._identity(policy), "baseline": self._baseline}
            self._counters.scores, self._are_new = identity | scores.figures(final), True
            self._keep_unfinished(selection.unfinished(under_way) if stop else None)
        self._save()
        return final, stop

    def on_round(self, now: float) -> None:
        if now < self._next_save:
            return
        played = self._coordinator.selection.unfinished(self._coordinator.episodes_so_far())
        if played is not None and played != self._saved:
            self._keep_unfinished(played)
            self._save()
            pause = (time.monotonic() - now) / _SHARE_FOR_SAVING
            self._saved, self._next_save = played, now + max(_LEAST_SECONDS_BETWEEN_SAVES, pause)

    def _keep_unfinished(self, played: UnfinishedScoring | None) -> None:
        identity = {"of": [self._counters.env_steps, self._scoring], "baseline": self._baseline}
        stored = {} if played is None else identity | {"played": storage.as_json(played)}
        self._counters.unfinished_scores = stored

    def _unfinished(self) -> UnfinishedScoring | None:
        """The final episodes that an earlier start played, if the run has not trained since."""
        stored = self._counters.unfinished_scores
        if stored.get("of") != [self._counters.env_steps, self._scoring]:
            return None
        return TypeAdapter(UnfinishedScoring).validate_python(stored["played"])

    def figures(self, policy: Candidate, *, only_new: bool) -> dict[str, Any]:
        stored, none = self._counters.scores, scores.figures(FinalEpisodes())
        if stored.get("of") != self._identity(policy) or (only_new and not self._are_new):
            return none | {"eval_from_earlier_start": False}
        return {key: stored.get(key, x) for key, x in none.items()} | {
            "eval_from_earlier_start": not self._are_new
        }

    def _identity(self, policy: Candidate) -> list[int]:
        return [policy.env_steps, policy.snapshot.version, self._scoring]
