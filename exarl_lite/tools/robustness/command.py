"""Plays each case with the policy and the baseline, on the same episodes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from exarl_lite import paths, seeding, storage
from exarl_lite.console import tell
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.envs.control.batched import controlled
from exarl_lite.envs.control.ranges import with_values
from exarl_lite.envs.opening import batch_envs
from exarl_lite.errors import UsageError
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy.deployed import DeployedNetwork
from exarl_lite.tools.paired_episodes import Baseline, PairedEpisodes
from exarl_lite.tools.robustness import report
from exarl_lite.tools.robustness.cases import DELAY, NOISE, Case, cases_of
from exarl_lite.tools.robustness.report import Outcome
from exarl_lite.tools.robustness.sensors import PoorSensors, spreads_of
from exarl_lite.tools.stopping import StopHandler, stoppable
from exarl_lite.tools.trained import Trained, check_flags, open_trained
from exarl_lite.trajectory import Array, Timesteps

FLAGS = ("vary", NOISE, DELAY, "episodes", "baseline", "output")


class _Watched(DeployedNetwork):
    """Notes for each step whether its readings were unfamiliar."""

    def __init__(self, network: NumpyNetwork, seed: int, envs: BatchedEnv) -> None:
        rng = seeding.generator(seed, seeding.Stream.SAMPLED_PLAY)
        super().__init__(network, rng if network.samples else None)
        self._envs, self.flags = envs, list[bool]()

    def __call__(
        self, steps: Timesteps, state: Array, with_value: bool = True
    ) -> tuple[Outputs, Array]:
        self._seen = steps
        return super().__call__(steps, state, with_value)

    def best_action(self, outputs: Outputs, action_mask: Array) -> Array:
        playing = slice(None) if self._envs.playing is None else self._envs.playing
        self.flags += self.unfamiliar(self._seen, outputs)[playing].tolist()
        return super().best_action(outputs, action_mask)


class _Study:
    def __init__(self, trained: Trained, baseline: Baseline, episodes: int, folder: Path) -> None:
        self._trained, self._baseline, self._folder = trained, baseline, folder
        self._seeds, self.spreads = trained.source.seeds(episodes), spreads_of(trained.network)
        self.outcomes: list[Outcome] = []
        self._usual: Outcome | None = None

    def open(self, case: Case) -> Any:
        source = self._trained.source
        changes = {case.name: case.value} if case.is_argument else {}
        return source.envs(
            1, self._trained.network, **with_values(source.settings.env_kwargs, changes)
        )

    def play(self, case: Case, stop: StopHandler) -> bool:
        """Returns False if step_budget ran out. The case is then left out."""
        outcome = self._usual if case.is_usual else None
        if (outcome := outcome or self._outcome(case, stop)) is None:
            return False
        self._usual = outcome if case.is_usual else self._usual
        self.outcomes.append(outcome._replace(case=case))
        self.save()
        return True

    def _outcome(self, case: Case, stop: StopHandler) -> Outcome | None:
        with self.open(case) as (env,):
            envs: Any = batch_envs([env])
            if not (case.is_usual or case.is_argument):
                noise = {x: case.value * y for x, y in self.spreads.items() if case.name == NOISE}
                envs = PoorSensors(envs, env.parts, noise, case.value if case.name == DELAY else 0)
            own, others = self._trained.under_control(envs), controlled(envs, env.control)
            paired = PairedEpisodes(stop, own, self._baseline, others)
            watched = _Watched(self._trained.network, self._seeds[0], envs)
            paired.play(watched, self._seeds)
        policy, baseline = paired.episodes()
        if self._baseline.controller is None:
            baseline = []
        elif len(baseline) < len(policy):
            return None
        share = fmean(watched.flags) if watched.flags and watched.known.ranges else None
        return Outcome(case, policy, baseline, share) if len(policy) == len(self._seeds) else None

    def save(self) -> None:
        """After each case, because a kill leaves no time to save."""
        if self.outcomes:
            ordered = report.worst_first(self.outcomes, self._trained.source.settings.limit_share)
            with storage.replacing(self._folder / "robustness.json") as draft:
                draft.write_text(json.dumps(list(map(report.as_json, ordered)), indent=2) + "\n")


def robustness(
    path: Path,
    vary: Sequence[str],
    noise: str | None,
    delay: str | None,
    episodes: int,
    baseline: str | None,
    output: Path | None,
    overrides: Mapping[str, Any],
) -> tuple[list[str], BaseException | None]:
    """Returns the report's lines, and any failure to raise after printing them."""
    check_flags("robustness", overrides, *FLAGS)
    trained = open_trained(path, overrides)
    cases = cases_of(vary, noise, delay, trained.config.get("env_ranges") or {})
    folder = trained.report_dir if output is None else paths.absolute(output)
    _check_folder(folder)
    study = _Study(trained, Baseline(baseline, trained.config), episodes, folder)
    if not study.spreads and noise is not None and any(x.name == NOISE and x.value for x in cases):
        raise UsageError("--noise needs readings that are floats, and that varied in training.")
    cases = [x for x in cases if study.spreads or x.is_argument or x.name != NOISE or noise]
    with stoppable() as (stop, _):
        with stop.caught(study.save):
            for case in {x.name: x for x in cases if x.is_argument}.values():
                with study.open(case):  # so that a wrong name costs no step
                    pass
            print(f"Playing {len(cases)} cases of {episodes} episodes each.", flush=True)
            all(study.play(case, stop) for case in cases)
        if not study.outcomes:
            raise stop.failure or UsageError("step_budget ran out before the first case was done.")
        files, share = [folder / "robustness.json"], trained.source.settings.limit_share
        try:
            files.append(report.draw(trained, study.outcomes, folder / "robustness.png"))
        except OSError as error:
            tell(f"Cannot write the plot in {folder}: {error.strerror}.")
    lines = list(report.lines(study.outcomes, share))
    if left := cases[len(study.outcomes) :]:
        cause = "It was stopped" if stop.failure else "step_budget ran out"
        lines.append(f"{cause} before these cases were done: {', '.join(map(str, left))}.")
    lines.append(f"Spent {trained.source.meter.steps:,} simulator steps.")
    lines.append(f"Wrote {' and '.join(str(paths.for_display(x)) for x in files)}")
    return lines, stop.failure


def _check_folder(folder: Path) -> None:
    """An earlier report may be replaced, but no other file."""
    if not (file := folder / "robustness.json").exists():
        return storage.prepare_output_path(file)
    try:
        json.loads(file.read_text(encoding="utf-8"))[0]["baseline_return"]
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{file} is not such a report. Choose another --output.") from None
