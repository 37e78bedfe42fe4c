"""An Optuna study in a journal file, which any number of ranks share and which outlives them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from exarl_lite.errors import UsageError

_JOURNAL, _ASKING = "study.jsonl", ".asking"
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 6, 3


def mend_journal(folder: Path) -> None:
    """A kill may have cut its last line short, or left a lock behind."""
    for name in (_JOURNAL, _ASKING):
        (folder / f"{name}.lock").unlink(missing_ok=True)
    if (journal := folder / _JOURNAL).exists():
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)


@contextmanager
def _holding(lock: JournalFileOpenLock) -> Iterator[None]:
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Study:
    def __init__(self, folder: Path, space: Mapping[str, Any], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed = dict(space), seed
        # These locks are files, so they work where the file system has no locks of its own.
        self._asking = JournalFileOpenLock(str(folder / _ASKING))
        backend = JournalFileBackend(
            journal := str(folder / _JOURNAL), JournalFileOpenLock(journal)
        )
        self._study = optuna.create_study(
            storage=JournalStorage(backend),
            study_name="tune",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS),
            load_if_exists=True,
        )

    def take_up(self, terms: Mapping[str, Any], folder: Path) -> None:
        """One rank calls this before the others open the study. Trials must share their terms."""
        if all(trial["state"] == "failed" for trial in self.trials()):  # nothing is worth keeping
            self._study.set_user_attr("terms", dict(terms))
            self._study.set_user_attr("first", len(self._study.trials))
        before = self._study.user_attrs["terms"]
        if other := [key for key in before | dict(terms) if before.get(key) != terms.get(key)]:
            raise UsageError(
                f"{folder} holds a study with another {other[0]}. To go on with it, repeat its "
                "command. For a new study, give another --run_id."
            )
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._settle(trial)

    def steps_of_a_run(self, offered: int) -> int:
        """No more than its first trials had, or later ones would win by training for longer."""
        if all(trial["state"] == "failed" for trial in self.trials()):
            self._study.set_user_attr("steps", offered)
        return min(offered, int(self._study.user_attrs.get("steps", offered)))

    def _settle(self, left: Any) -> None:
        """A trial that was cut short is run again, unless it seems to kill its process."""
        kills = left.user_attrs.get("kills", 0) + ("stopped" not in left.user_attrs)
        if kills > 1:
            error = "Its process was killed twice."
            self.finish(optuna.Trial(self._study, left._trial_id), "failed", None, error)
            return
        if left.number >= self._study.user_attrs["first"]:
            self._study.enqueue_trial(left.params, {"kills": kills})
        self._study.tell(left.number, state=TrialState.FAIL)

    def note_signal(self, trial: Any) -> None:
        trial.set_user_attr("stopped", True)

    def next_trial(self, wanted: int) -> Any | None:
        with _holding(self._asking), warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            running = self._study.get_trials(states=[TrialState.RUNNING])
            if len(self.trials()) + len(running) >= wanted:
                return None
            # Seeded anew each time, so that neither another rank nor a restart repeats a draw.
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS,
                seed=(self._seed + len(self._study.trials)) % 2**32,
                constant_liar=True,
            )
            return self._study.ask(self._space)

    def finish(self, trial: Any, state: str, score: float | None, error: str | None) -> None:
        trial.set_user_attr("outcome", {"state": state, "score": score, "error": error})
        if state == "complete":
            self._study.tell(trial, score)
        else:
            self._study.tell(
                trial, state=TrialState.PRUNED if state == "pruned" else TrialState.FAIL
            )

    def trials(self) -> list[dict[str, Any]]:
        """Those that count: not the running ones, nor those that a stop cut short."""
        first = self._study.user_attrs.get("first", 0)
        return [
            {"number": trial.number, **trial.user_attrs["outcome"], "parameters": trial.params}
            | {"crashed": trial.user_attrs.get("crashed", 0.0)}
            for trial in self._study.trials
            if trial.state.is_finished() and "outcome" in trial.user_attrs and trial.number >= first
        ]
