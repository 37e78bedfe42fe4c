"""An Optuna study in a journal file, which any number of ranks share and which outlives them."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from exarl_lite.errors import UsageError
from exarl_lite.tools.tune.scores import Score, beside_each_other, mean_of, on_same_episodes
from exarl_lite.tools.tune.space import points_of, values_of

_JOURNAL, _ASKING = "study.jsonl", ".asking"
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 6, 3
# To find a new trial, it tries this many of the sampler's proposals, and then random draws.
_PROPOSALS, DRAWS = 8, 300


class Stage(NamedTuple):
    """The best evaluation so far of a run that is under way."""

    step: int  # as Optuna counts them, over all the runs of a trial
    episodes: int
    score: Score


def repair_journal(folder: Path) -> None:
    """A kill may have cut its last line short, or left a lock behind."""
    for name in (_JOURNAL, _ASKING):
        (folder / f"{name}.lock").unlink(missing_ok=True)
    if (journal := folder / _JOURNAL).exists():
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)


class Study:
    def __init__(self, folder: Path, space: Mapping[str, Any], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed = dict(space), seed
        # These locks are files, so they work where the file system has no locks of its own.
        self._asking = JournalFileOpenLock(str(folder / _ASKING))
        journal = str(folder / _JOURNAL)
        backend = JournalFileBackend(journal, JournalFileOpenLock(journal))
        self._study = optuna.create_study(
            storage=JournalStorage(backend),
            study_name="tune",
            direction="maximize",
            load_if_exists=True,
        )

    def prepare(self, common: Mapping[str, Any], folder: Path) -> None:
        """Checks that earlier trials had the same `common` settings. One rank calls it, first."""
        if all(trial["state"] == "failed" for trial in self.trials()):  # nothing is worth keeping
            self._study.set_user_attr("terms", dict(common))
            self._study.set_user_attr("first", len(self._study.trials))
        before = self._study.user_attrs["terms"]
        if other := [key for key in before | dict(common) if before.get(key) != common.get(key)]:
            raise UsageError(
                f"{folder} holds a study with another {other[0]}. To go on with it, repeat its "
                "command. For a new study, give another --run_id."
            )
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._requeue(trial)

    def steps_of_a_run(self, offered: int) -> int:
        """At most what the first trials had, or later ones would win by training for longer."""
        if all(trial["state"] == "failed" for trial in self.trials()):
            self._study.set_user_attr("steps", offered)
        return min(offered, int(self._study.user_attrs.get("steps", offered)))

    def _requeue(self, trial: Any) -> None:
        """A trial that was cut short is run again, unless it seems to kill its process."""
        kills = trial.user_attrs.get("kills", 0) + ("stopped" not in trial.user_attrs)
        if kills > 1:
            error = "Its process was killed twice."
            self.finish(optuna.Trial(self._study, trial._trial_id), "failed", None, error)
            return
        if trial.number >= self._study.user_attrs["first"]:
            self._study.enqueue_trial(trial.params, {"kills": kills})
        self._study.tell(trial.number, state=TrialState.FAIL)

    def note_signal(self, trial: Any) -> None:
        trial.set_user_attr("stopped", True)

    def next_trial(
        self, wanted: int, identity: Callable[[dict[str, Any]], str] = json.dumps
    ) -> Any | None:
        """None if there are enough trials or no new one. Equal trials have one `identity`."""
        with ExitStack() as stack, warnings.catch_warnings():
            self._asking.acquire()
            stack.callback(self._asking.release)
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            counted, running = self.trials(), self._study.get_trials(states=[TrialState.RUNNING])
            if len(counted) + len(running) >= wanted:
                return None
            if not self._study.get_trials(states=[TrialState.WAITING]):  # one that was cut short
                earlier = [x["parameters"] for x in counted]
                earlier += [values_of(x.params) for x in running]
                candidates = self._candidates(counted, running, DRAWS + 10 * wanted)
                if (new := _first_new(candidates, earlier, identity)) is None:
                    return None
                self._study.enqueue_trial(new)
            return self._study.ask(self._space)

    def _candidates(
        self, counted: Sequence[dict[str, Any]], running: Sequence[Any], draws: int
    ) -> Iterator[dict[str, Any]]:
        """Asks a copy of the study, so that a proposal that is not taken leaves no trace."""
        trials = self._study.trials
        # Seeded anew each time, so that neither another rank nor a restart repeats a draw.
        seed = (self._seed + len(trials)) % 2**32
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=True
        )
        copy = optuna.create_study(direction="maximize", sampler=sampler)
        # The sampler gets ranks, since a high return cannot win with crashes or broken limits.
        keys = sorted(sort_key_of(x) for x in counted if x["state"] == "complete")
        for trial in counted:
            if trial["state"] == "complete":
                trials[trial["number"]].value = keys.index(sort_key_of(trial))
            copy.add_trial(trials[trial["number"]])
        copy.add_trials(running)
        yield from (copy.ask(self._space).params for _ in range(_PROPOSALS))
        yield from points_of(self._space, draws, seed)

    def report(self, trial: Any, step: int, runs: Sequence[Score]) -> None:
        """Call it after each run of a trial, with all its runs so far."""
        trial.set_user_attr("runs", list(runs))
        trial.set_user_attr("crashed", mean_of(runs).crashed)
        trial.report(mean_of(runs).mean, step)

    def report_stage(self, trial: Any, runs: Sequence[Score], stage: Stage) -> None:
        trial.set_user_attr(f"stage {stage.step}", [stage.episodes, stage.score])
        trial.report(mean_of([*runs, stage.score]).mean, stage.step)

    def is_behind(self, runs: Sequence[Score], stage: Stage | None = None) -> bool:
        """Whether most finished trials were ahead at this point, on the same episodes."""
        finished, ahead = [x for x in self._counted() if x.state == TrialState.COMPLETE], []
        for trial in finished if len(finished) >= _UNPRUNED_TRIALS else ():
            own, other = on_same_episodes([runs, _runs_of(trial)])
            if stage is not None:
                episodes, score = trial.user_attrs.get(f"stage {stage.step}", (0, None))
                if episodes != stage.episodes:
                    continue
                own_stage, other_stage = beside_each_other(stage.score, Score(*score))
                own, other = [*own, own_stage], [*other, other_stage]
            if own:
                ahead.append(mean_of(other).sort_key > mean_of(own).sort_key)
        return 2 * sum(ahead) > len(ahead)

    def finish(self, trial: Any, state: str, score: float | None, error: str | None) -> None:
        trial.set_user_attr("outcome", {"state": state, "score": score, "error": error})
        self._study.tell(trial, score if state == "complete" else None, _STATES[state])

    def _counted(self) -> list[Any]:
        """The finished trials, without those that a stop cut short."""
        trials = self._study.get_trials(deepcopy=False)[self._study.user_attrs.get("first", 0) :]
        return [x for x in trials if x.state.is_finished() and "outcome" in x.user_attrs]

    def trials(self) -> list[dict[str, Any]]:
        """The complete trials are scored on the episodes that they all played."""
        counted, runs = {}, {}
        for trial in self._counted():
            number, attrs = trial.number, trial.user_attrs
            counted[number] = {
                "number": number,
                **attrs["outcome"],
                "parameters": values_of(trial.params),
                "crashed": attrs.get("crashed", 0.0),
            }
            if trial.state == TrialState.COMPLETE and (scores := _runs_of(trial)):
                runs[number] = scores
        for number, shared in zip(runs, on_same_episodes(list(runs.values())), strict=True):
            score = mean_of(shared)
            counted[number] |= {"score": score.mean, "crashed": score.crashed}
            counted[number] |= {"beyond_limits": score.beyond_limits, "shut_down": score.shut_down}
        return list(counted.values())


def sort_key_of(trial: Mapping[str, Any]) -> tuple[float, float, float]:
    """Orders the complete ones of `Study.trials`. Higher is better."""
    limits = trial.get("beyond_limits", 0), trial.get("shut_down", 0)
    return Score(trial["score"], trial["crashed"], (), *limits).sort_key


def _first_new(
    candidates: Iterator[dict[str, Any]],
    earlier: Sequence[dict[str, Any]],
    identity: Callable[[dict[str, Any]], str],
) -> dict[str, Any] | None:
    """The starting settings are scored at the end anyway, so they are the last choice."""
    tried, start, last = set(map(identity, earlier)), identity({}), None
    for candidate in candidates:
        if (found := identity(values_of(candidate))) not in tried:
            if found != start:
                return candidate
            last = candidate
    return last


def _runs_of(trial: Any) -> list[Score]:
    return [Score(*run) for run in trial.user_attrs.get("runs", ())]
