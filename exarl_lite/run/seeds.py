"""The setting `seeds`: several ordinary runs, one after another, and their report.

A folder beside the runs lists them in `seeds.json`, so that `resume` can continue them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from exarl_lite import paths, references, storage
from exarl_lite.agents.configure import FITTED_TO_ENV, configure
from exarl_lite.config.entries import GIVEN
from exarl_lite.config.files import RUN_FILE, stored, survives_json
from exarl_lite.config.resolve import Request
from exarl_lite.config.settings import Settings
from exarl_lite.console import program, tell
from exarl_lite.errors import UsageError
from exarl_lite.intervals import Estimate, estimate
from exarl_lite.run import checkpoints, roles
from exarl_lite.run.output import folder, spent_file
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.run.output.scores import broken_limits, number
from exarl_lite.run.plan import make_plan
from exarl_lite.workflows.mpi.world import World

FILE = "seeds.json"
_PER_RUN_KEYS = ("seed", "seeds", "output_dir", "experiment_id", "run_id")
_ESTIMATED = ("estimated_return", "estimated_return_spread", "log_return")  # without an env
_SUMMED = ("env_steps", "eval_steps", "episodes", "updates", "seconds", "eval_crashes")


def run(
    request: Callable[[], Request],
    callbacks: Sequence[Callback],
    world: World,
    interrupted: Callable[[], bool],
) -> dict[str, Any]:
    with contextlib.ExitStack() as resources:
        seeds, problem = None, None
        if world.rank == 0 and _asks_for_several(request, world.size):
            try:
                seeds = _Seeds(request(), world.size, resources)
            except (UsageError, OSError) as error:
                problem = str(error)
        count, problem = world.from_rank_0((seeds.count if seeds else None, problem))
        if problem is not None:
            raise UsageError(problem)
        if count is None:
            return roles.run(request, callbacks, world, interrupted)
        for index in range(count):
            if world.on_any_rank(interrupted()):
                break
            if (own := world.from_rank_0(seeds.next_request(index) if seeds else None)) is None:
                continue
            merged = functools.partial(_request_for, request(), own)
            noting = [functools.partial(seeds.on_event, index)] if seeds else []
            with references.temporary_imports():
                summary = roles.run(merged, [*noting, *callbacks], world, interrupted)
            if seeds is not None:
                seeds.note_end(index, summary)
            if summary["stop_reason"] == "signal":
                break
        report: dict[str, Any] = world.from_rank_0(seeds.conclude() if seeds else {})
        return report


def _asks_for_several(request: Callable[[], Request], ranks: int) -> bool:
    """A wrong request counts as a single run, which then reports the error."""
    with contextlib.suppress(Exception, SystemExit):
        config, overrides, resume = request()
        if resume is not None:
            return _find(resume) is not None
        return configure(config, overrides, ranks).settings.seeds > 1
    return False


def _request_for(given: Request, own: Request) -> Request:
    flags = {key: x for key, x in given.overrides.items() if key not in _PER_RUN_KEYS}
    if own.resume is not None:
        flags.pop("warm_start", None)
    return own._replace(overrides={**own.overrides, **flags})


def _find(path: Path) -> Path | None:
    """The folder of several seeds, or an experiment's latest that has not finished."""
    place = paths.absolute(path).resolve()
    unfinished = (x for x in place.glob(f"*/{FILE}") if not storage.read_json(x)["finished"])
    found = [*place.glob(FILE), *unfinished]
    return max(found, key=lambda file: file.stat().st_mtime).parent if found else None


def run_dirs(home: Path) -> Iterator[Path]:
    runs = (home.resolve().parent / name for name in storage.read_json(home / FILE)["folders"])
    return (run_dir for run_dir in runs if (run_dir / RUN_FILE).exists())


class _Seeds:
    """Keeps `seeds.json`. Only rank 0 has one."""

    def __init__(self, request: Request, ranks: int, resources: contextlib.ExitStack) -> None:
        self._request, self._ranks = request, ranks
        if request.resume is None:
            settings, _, _, chosen, _ = configure(request.config, request.overrides, ranks)
            self._home = _create_folder(settings)
        else:
            self._home = _find(request.resume) or Path()
        resources.enter_context(folder.RunFolder(self._home))
        if (self._home / FILE).exists():
            self._record = storage.read_json(self._home / FILE)
        else:
            self._record = {
                "finished": False,
                "folders": [],
                "changes": {},
                "unchanged": [],
                "left_to_the_env": sorted(FITTED_TO_ENV - chosen),
                "settings": stored(settings),
            }
            self._save()
        self._settings: dict[str, Any] = self._record["settings"]
        if request.resume is not None and request.overrides:
            self._take_changes(request.overrides)
        self.count: int = self._settings["seeds"]

    def _take_changes(self, given: Mapping[str, Any]) -> None:
        """Store the settings that `resume` was given. They apply to every run from now on."""
        changed = configure(self._settings, given, self._ranks).settings
        for key in given.keys() & set(_PER_RUN_KEYS) - {"seeds"}:
            raise UsageError(f"resume cannot change the {key} of several seeds.")
        if changed.seeds < len(self._record["folders"]):
            raise UsageError(f"seeds is {changed.seeds}, but more than that have begun.")
        for run_dir in filter(checkpoints.exists, run_dirs(self._home)):  # each may refuse them
            make_plan(_request_for(self._request, Request(None, {}, run_dir)), self._ranks)
        self._settings["seeds"] = changed.seeds
        if flags := {key: x for key, x in given.items() if key != "seeds" and survives_json(x)}:
            earlier, replaced = self._record["changes"].items(), self._keys_of(flags)
            kept = {key: x for key, x in earlier if replaced.isdisjoint(self._keys_of({key: x}))}
            self._record["changes"] = kept | flags
            self._record["unchanged"] = list(range(len(self._record["folders"])))
        self._record["finished"] = False
        self._save()

    def _keys_of(self, flags: Mapping[str, Any]) -> set[str]:
        """`flags` may be spelled as in another framework."""
        origins = configure(self._settings, flags, self._ranks).origins
        return {key for key, origin in origins.items() if origin.startswith(GIVEN)}

    def note_end(self, index: int, summary: Mapping[str, Any]) -> None:
        self.set_folder(index, Path(summary["run_dir"]))
        if index in self._record["unchanged"]:
            self._record["unchanged"].remove(index)
            self._save()

    def next_request(self, index: int) -> Request | None:
        """None if that seed's run has finished."""
        seed, experiment = self._settings["seed"] + index, self._home.parent
        run_dir = self._folder(index)
        if run_dir is not None and checkpoints.exists(run_dir):
            if self._summary(index) is not None:
                return None
            own = Request(None, self._record["changes"], run_dir)
        else:
            # The user's file may have been edited since the first run began.
            config = next(run_dirs(self._home), self._request.config)
            if config is None and self._request.resume is not None:
                config = self._home / "settings.json"
                keys = self._settings.keys() - self._record["left_to_the_env"]
                storage.write_json(config, {x: y for x, y in self._settings.items() if x in keys})
            run_dir = self._new_folder(seed)
            if self._settings["run_id"] is not None:  # a numbered folder is not ours until made
                self.set_folder(index, run_dir)
            place = {"experiment_id": experiment.name, "run_id": run_dir.name}
            place["output_dir"] = self._settings["output_dir"]
            if paths.absolute(place["output_dir"]).resolve() != experiment.parent:
                place["output_dir"] = str(experiment.parent)
            own = Request(config, {**self._record["changes"], **place, "seed": seed, "seeds": 1})
        self._say("\n" * bool(index) + f"Seed {seed}, {index + 1} of {self.count}")
        return own

    def on_event(self, index: int, event: Event) -> None:
        """The first event, a checkpoint, gives the run's folder before any step is taken."""
        self.set_folder(index, event.run_dir)

    def set_folder(self, index: int, run_dir: Path) -> None:
        names = self._record["folders"]
        if names[index : index + 1] != [run_dir.name]:
            names[index : index + 1] = [run_dir.name]
            self._save()

    def conclude(self) -> dict[str, Any]:
        runs = [x for index in range(self.count) if (x := self._summary(index)) is not None]
        returns = [x["eval_return"] for x in runs if x["eval_return"] is not None]
        compared = [x for x in runs if x["baseline_return"] is not None]
        gains = [x["baseline_difference"] for x in compared]
        score, gain = (estimate(x) if x else None for x in (returns, gains))
        report: dict[str, Any] = {key: sum(x[key] for x in runs) for key in _SUMMED}
        report |= {
            "simulator_steps": sum(spent_file.read(x)[0] for x in run_dirs(self._home)),
            "eval_return": score and score.mean,
            "eval_return_interval": score and score.interval,
            "eval_returns": [x["eval_return"] for x in runs],
            "baseline_return": fmean(x["baseline_return"] for x in compared) if compared else None,
            "baseline_difference": gain and gain.mean,
            "baseline_difference_interval": gain and gain.interval,
            "finished": len(runs) == self.count,
        }
        for key in _ESTIMATED:
            if values := [x[key] for x in runs if x.get(key) is not None]:
                report[key] = fmean(values)
        self._record |= report
        self._save()
        self._print_report(runs, score, gain)
        reason = runs[-1]["stop_reason"] if report["finished"] else "signal"
        rate = report["env_steps"] / report["seconds"] if report["seconds"] else 0.0
        rest = {"stop_reason": reason, "steps_per_second": rate, "world_size": self._ranks}
        return report | rest | {"run_dir": str(self._home), "runs": runs}

    def _print_report(self, runs: list[Any], score: Estimate | None, gain: Estimate | None) -> None:
        report, home = self._record, paths.for_display(self._home)
        self._say(
            f"\n{len(runs)} of {self.count} seeds have finished, and spent "
            f"{report['simulator_steps']:,} simulator steps."
        )
        if score is not None:
            each = ", ".join(map(number, report["eval_returns"]))
            self._say(f"Their mean score is {score}. Each: {each}")
        if is_estimated := bool(runs) and "log_return" in runs[0]:
            each = ", ".join(number(x.get("estimated_return")) for x in runs)
            self._say(
                f"Their estimated returns: {each}. The log's: {number(runs[0]['log_return'])}"
            )
        if report["eval_crashes"]:
            self._say(f"{report['eval_crashes']:,} of the episodes behind that crashed the env.")
        if broken := [x for x in runs if "limit_share" in x and broken_limits(x)]:
            self._say(f"The policies of {len(broken)} of them do not keep the limits.")
        if gain is not None:
            self._say(
                f"The baseline scores {number(report['baseline_return'])}. "
                f"The difference is {gain}."
            )
        if runs and not is_estimated:
            from exarl_lite.run.output import curves  # matplotlib is slow to import

            try:
                folders = [Path(x["run_dir"]) for x in runs]
                curves.plot_runs(folders, curves.comparison_file(self._home, "return"))
            except (OSError, UsageError) as error:
                tell(f"The seeds' curves are not drawn. {error}")
        picture = ", and the curves in Plots/Comparison.png" * (bool(runs) and not is_estimated)
        self._say(f"Files:   {home} ({FILE}{picture})")
        if not report["finished"]:
            self._say(f"Go on:   {program()} resume {shlex.quote(str(home))}")

    def _folder(self, index: int) -> Path | None:
        names = self._record["folders"]
        return self._home.parent / names[index] if index < len(names) else None

    def _new_folder(self, seed: int) -> Path:
        if (name := self._settings["run_id"]) is not None:
            return self._home.with_name(f"{name}-seed{seed}")
        return folder.next_numbered(self._home.parent)

    def _summary(self, index: int) -> dict[str, Any] | None:
        if (run_dir := self._folder(index)) is None or not (run_dir / folder.SUMMARY).exists():
            return None
        summary = storage.read_json(run_dir / folder.SUMMARY) | {"run_dir": str(run_dir)}
        was_stopped = summary["stop_reason"] in ("signal", "error")
        return None if was_stopped or index in self._record["unchanged"] else summary

    def _save(self) -> None:
        storage.write_json(self._home / FILE, self._record)

    def _say(self, line: str) -> None:
        if not self._settings["quiet"]:
            print(line, flush=True)


def _create_folder(settings: Settings) -> Path:
    """If the same command has left an unfinished folder, that one is returned instead."""
    folder.check_usable(settings.model_copy(update={"run_id": None}))
    experiment = folder.experiment_of(settings)
    numbered = (f"SEEDS{number:03d}" for number in itertools.count())
    for name in [settings.run_id] if settings.run_id else numbered:
        home = experiment / name
        with contextlib.suppress(UsageError):
            record = storage.read_json(home / FILE)
            may_go_on = settings.run_id or not record["finished"]
            if may_go_on and record["settings"] == stored(settings):
                return home
        with storage.writing(home), contextlib.suppress(FileExistsError):
            home.mkdir(parents=True)
            return home
    raise UsageError(f"{home} exists already. Choose another run_id, or resume it.")
