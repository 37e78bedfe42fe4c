"""An Optuna study in a journal file, which any number of ranks share and which outlives them."""

from __future__ import annotations

import fcntl
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from exarl_lite.errors import UsageError

_RANDOM_TRIALS, _UNPRUNED_TRIALS = 6, 3


class _Lock:
    """Optuna's own is a file, which a kill leaves behind. This one ends with its process."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        os.close(self._descriptor)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()


class Study:
    def __init__(self, folder: Path, space: Mapping[str, Any], seed: int, *, mend: bool) -> None:
        """`mend` clears up after a stop. Only one rank may, before the others open the study."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed, self._asking = dict(space), seed, _Lock(folder / ".asking")
        journal = folder / "study.jsonl"
        if mend and journal.exists():  # a kill may have cut the last line short
            os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal), _Lock(folder / ".journal"))),
            study_name="tune",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS),
            load_if_exists=True,
        )
        for trial in self._study.get_trials(states=[TrialState.RUNNING]) if mend else ():
            self._study.enqueue_trial(trial.params)
            self._study.tell(trial.number, state=TrialState.FAIL)

    def require(self, terms: Mapping[str, Any], folder: Path) -> None:
        """Trials are comparable only on the same terms."""
        if not self.trials():
            self._study.set_user_attr("terms", dict(terms))
        before = self._study.user_attrs["terms"]
        if other := [key for key in before | dict(terms) if before.get(key) != terms.get(key)]:
            raise UsageError(
                f"{folder} holds a study with another {other[0]}. To go on with it, repeat its "
                "command. For a new study, give another --run_id."
            )

    def next_trial(self, wanted: int) -> Any | None:
        with self._asking.held(), warnings.catch_warnings():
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
        return [
            {"number": trial.number, **trial.user_attrs["outcome"], "parameters": trial.params}
            for trial in self._study.trials
            if trial.state.is_finished() and "outcome" in trial.user_attrs
        ]
