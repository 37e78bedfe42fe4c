"""The `tune` command. Every rank runs trials of its own, and they share one study on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from exarl_lite import storage
from exarl_lite.agents.catalog import lineage
from exarl_lite.config.files import plain
from exarl_lite.config.resolve import resolve
from exarl_lite.config.settings import OUTPUT, group_of
from exarl_lite.envs.group import open_env
from exarl_lite.errors import RunError, UsageError, account
from exarl_lite.insight.trials import SignalledError, Trainer
from exarl_lite.models.startup import choose_backend
from exarl_lite.run.lock import locked
from exarl_lite.run.progress import as_typed, program, tell
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.world import World

if TYPE_CHECKING:
    from exarl_lite.insight.study import Study

_DEFAULT_STEPS, _EXAMPLES = 50_000, 20


class Search(NamedTuple):
    config: Path | None
    overrides: Mapping[str, Any]
    space: Path
    trials: int
    seeds: int  # per trial
    fresh_seeds: int

    def settings_with(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """Only what is set, in our own spelling, so that defaults follow what is tuned."""
        resolved = resolve(self.config, {**self.overrides, **tuned}, lineage)
        keys = resolved.chosen - {"seed", "run_id", "quiet"}
        return {key: plain(value) for key, value in resolved.settings if key in keys}


class _Setting(NamedTuple):
    """The search, worked out."""

    search: Search
    start: dict[str, Any]
    space: dict[str, Any]
    folder: Path
    seed: int
    say: Callable[[str], None]

    def seeds(self, first: int, count: int) -> list[int]:
        return [derive_seed(self.seed, Stream.TUNING, first + i) for i in range(count)]


def tune(request: Callable[[], Search], world: World, interrupted: Callable[[], bool]) -> None:
    with contextlib.ExitStack() as held:
        with _together(world):
            setting = _work_out(request(), speaks=world.rank == 0)
            if world.rank == 0:
                _open_study(setting, held)
        trainer = Trainer(setting.folder, world, interrupted)
        with _together(world), contextlib.suppress(SignalledError):
            from exarl_lite.insight.study import Study

            study = Study(setting.folder, setting.space, setting.seed)
            _run_trials(setting, study, trainer)
        if not world.anywhere(interrupted()):
            with _together(world), contextlib.suppress(SignalledError):
                for name, values, seed in list(_fresh_runs(setting, study))[
                    world.rank :: world.size
                ]:
                    _fresh_score(setting, trainer, name, values, seed, retry=True)
        if world.anywhere(interrupted()):
            done = len(study.trials())
            if world.rank == 0:
                setting.say(f"Stopped by a signal after {done} trials. The same command goes on.")
        elif world.rank == 0:
            _conclude(setting, study, trainer)


@contextlib.contextmanager
def _together(world: World) -> Iterator[None]:
    """The ranks leave the block together, and an error on one ends them all."""
    refusal = None
    try:
        yield
    except UsageError as error:
        refusal = error
    except BaseException as error:
        if world.size == 1:
            raise
        print(account(error, world.rank), file=sys.stderr)
        world.abort(1)
    leader_speaks = world.anywhere(refusal is not None and world.rank == 0)
    if world.anywhere(refusal is not None):
        if refusal is not None and not leader_speaks:
            print(f"Error on rank {world.rank}: {refusal}", file=sys.stderr)
        raise refusal or UsageError("tune could not start on every rank.")


def _work_out(search: Search, *, speaks: bool) -> _Setting:
    if importlib.util.find_spec("optuna") is None:
        raise UsageError('tune needs the tune extra: pip install ".[tune]".')
    from exarl_lite.insight.space import read_space

    s, notices, *_ = resolve(search.config, search.overrides, lineage)
    if s.learner_procs * s.process_per_env > 1:
        raise UsageError("A trial has one rank, so learner_procs and process_per_env must be 1.")
    if not s.eval_episodes:
        raise UsageError("tune goes by evaluation, so it needs eval_episodes and a learning agent.")
    if not (s.total_steps or s.n_episodes or s.time_limit):
        search = search._replace(overrides={**search.overrides, "total_steps": _DEFAULT_STEPS})
        notices.append(f"No stop rule gives a trial its budget, so it is {_DEFAULT_STEPS:,} steps.")
    space, start = read_space(search.space), search.settings_with({})
    notices += _idle_keys(search, space)
    choose_backend(s.backend, verbose=s.verbose)
    if speaks:
        open_env(s, "env 0", None).close()  # a mistake here would fail every trial
        for notice in notices:
            tell(notice)
    folder = (Path(s.output_dir).expanduser() / s.experiment_id / (s.run_id or "TUNE")).resolve()
    say = (lambda _: None) if s.quiet else functools.partial(print, flush=True)
    return _Setting(search, start, space, folder, s.seed, say)


def _idle_keys(search: Search, space: Mapping[str, Any]) -> Iterator[str]:
    from exarl_lite.insight.space import examples_of

    unused = []
    for values in examples_of(space, _EXAMPLES):
        with contextlib.suppress(UsageError):  # such a trial will fail, and say why
            unused.append(resolve(search.config, {**search.overrides, **values}, lineage).unused)
    for key in space:
        if count := sum(key in keys for keys in unused):
            where = "any trial" if count == len(unused) else "some trials"
            yield f"{key} is searched, but has no effect in {where}."


def _open_study(setting: _Setting, held: contextlib.ExitStack) -> None:
    from exarl_lite.insight.study import Study, mend_journal

    search, folder = setting.search, setting.folder
    if (folder / "config.json").exists():
        raise UsageError(f"{folder} is a run's folder. Give another --run_id.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    held.enter_context(locked(folder))
    mend_journal(folder)
    study = Study(folder, setting.space, setting.seed)
    terms = {key: value for key, value in setting.start.items() if group_of(key) != OUTPUT}
    terms |= {
        "seed": setting.seed,
        "--seeds": search.seeds,
        "space": repr(sorted(setting.space.items())),
    }
    study.take_up(terms, as_typed(folder))
    done = f", of which {len(study.trials())} are done" if study.trials() else ""
    setting.say(
        f"Tuning {', '.join(setting.space)} in {as_typed(folder)}: {search.trials} trials of "
        f"{search.seeds} seeds{done}"
    )


def _run_trials(setting: _Setting, study: Study, trainer: Trainer) -> None:
    from exarl_lite.insight.space import values_of

    seeds = setting.seeds(0, setting.search.seeds)
    while not trainer.interrupted() and (trial := study.next_trial(setting.search.trials)):
        values = values_of(trial.params)
        try:
            state, score = trainer.try_out(trial, setting.search.settings_with(values), seeds)
        except (Exception, SystemExit) as error:
            if trainer.interrupted():  # the signal may have killed its simulator too
                study.note_signal(trial)
                return
            study.finish(trial, "failed", None, outcome := f"{type(error).__name__}: {error}")
            outcome = f"failed ({' '.join(outcome.split())[:200]})"
        else:
            study.finish(trial, state, score, None)
            outcome = f"{score:.4g}" + " (pruned)" * (state == "pruned")
        setting.say(f"trial {trial.number}: {outcome} with {_shown(values)}")


def _best(study: Study) -> dict[str, Any] | None:
    complete = [trial for trial in study.trials() if trial["state"] == "complete"]
    return max(complete, key=lambda trial: trial["score"], default=None)


def _fresh_runs(setting: _Setting, study: Study) -> Iterator[tuple[str, dict[str, Any], int]]:
    """The best trial was picked for its luck too, so it is scored anew, beside the start."""
    from exarl_lite.insight.space import values_of

    if (best := _best(study)) is not None:
        for seed in setting.seeds(setting.search.seeds, setting.search.fresh_seeds):
            yield "BEST", setting.search.settings_with(values_of(best["parameters"])), seed
            yield "START", setting.start, seed


def _fresh_score(
    setting: _Setting,
    trainer: Trainer,
    name: str,
    values: dict[str, Any],
    seed: int,
    retry: bool = False,
) -> float | None:
    """None if the run fails. The result is kept, for rank 0 and for after a stop."""
    digest = hashlib.sha256(json.dumps([values, seed], sort_keys=True).encode()).hexdigest()
    path = setting.folder / "runs" / name / f"score-{digest[:12]}.json"
    if retry and path.exists() and storage.read_json(path)["score"] is None:
        path.unlink()
    if not path.exists():
        try:
            result: dict[str, Any] = {"score": trainer.score(values, seed, name)}
        except (Exception, SystemExit) as error:
            if trainer.interrupted():
                raise SignalledError from None
            result = {"score": None, "error": f"{type(error).__name__}: {error}"}
        storage.write_json(path, {"seed": seed, **result})
    return storage.read_json(path)["score"]


def _conclude(setting: _Setting, study: Study, trainer: Trainer) -> None:
    from exarl_lite.insight.space import values_of

    trials = [{**trial, "parameters": values_of(trial["parameters"])} for trial in study.trials()]
    report: dict[str, Any] = {"trials": trials}
    if (best := _best(study)) is None:
        storage.write_json(setting.folder / "tune.json", report)
        raise RunError(f"No trial finished. The first failed with {trials[0]['error']}")
    tuned, config = values_of(best["parameters"]), setting.folder / "best.json"
    storage.write_json(config, setting.search.settings_with(tuned))
    setting.say(f"Best: trial {best['number']}, {_shown(tuned)}")
    fresh: dict[str, dict[str, Any]] = {}
    for side, label in (("BEST", "the best"), ("START", "the start")):
        runs = [run for run in _fresh_runs(setting, study) if run[0] == side]
        scores = [_fresh_score(setting, trainer, *run) for run in runs]
        finished = [score for score in scores if score is not None]
        mean = fmean(finished) if finished else None
        fresh[side.lower()] = {"score": mean, "scores": scores, "seeds": [run[2] for run in runs]}
        each = ", ".join("failed" if score is None else f"{score:.4g}" for score in scores)
        setting.say(
            f"On fresh seeds {label} scores {'nothing' if mean is None else f'{mean:.4g}'} ({each})"
        )
    fresh["best"] |= {"trial": best["number"], "parameters": tuned}
    storage.write_json(setting.folder / "tune.json", fresh | report)
    if None not in (means := [fresh[side]["score"] for side in fresh]) and means[0] <= means[1]:
        setting.say("The search found nothing better than the start.")
    setting.say(f"Wrote {as_typed(setting.folder / 'tune.json')}")
    setting.say(f"Use it:  {program()} --config {shlex.quote(str(as_typed(config)))}")


def _shown(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {json.dumps(value)}"
        for key, value in values.items()
    )
