"""The `check` command: tries an env with its agent and model, before an allocation is spent."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import paths, storage
from exarl_lite.agents.configure import configure, fitted_to_env
from exarl_lite.agents.planning import more_sparing_agent
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.teaching import plausibility
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.console import program, tell
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.many.rows import MultiRowAdapter
from exarl_lite.envs.meter import Meter, OutOfSteps
from exarl_lite.envs.observations import batch_observations
from exarl_lite.envs.opening import batch_envs, open_env
from exarl_lite.envs.single import SingleEnvAdapter
from exarl_lite.errors import OldInterfaceError, UsageError
from exarl_lite.run.assembly import single_rank_env_kwargs
from exarl_lite.run.output import folder
from exarl_lite.seeding import seed_global_generators
from exarl_lite.tools.check import findings, sharing, timing
from exarl_lite.tools.check.env_adapters import FirstRow
from exarl_lite.tools.check.findings import ERROR, STOPPED, Finding
from exarl_lite.tools.check.forecast import Forecast, forecast, most_envs, propose
from exarl_lite.tools.check.logs import check_logs
from exarl_lite.tools.check.probing import ProbedEnv, RandomPlay, play_at_random
from exarl_lite.tools.check.report import WaitNotices, closing_lines, env_lines
from exarl_lite.tools.stopping import signals_as_interrupts
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.mpi.world import own_cores
from exarl_lite.workflows.ranks import Ranks
from exarl_lite.workflows.watchdog import Signalled, Stuck, Watchdog

_STEPS_PER_SEED = 50
_FEW_STEPS, _SLOW_STEP = 20_000, 0.005  # of a run; seconds
_OF_THE_WHOLE_ENV: dict[str, Any] = {"limits": {}, "set_points": {}}  # which its adapter checks
_LAYOUT_KEYS = ("workflow", "learner_procs", "envs_per_actor")
_NEED_A_POLICY = ("warm_start", "teacher", "demonstrations", "target_return")


@signals_as_interrupts()
def check(
    config: Path | None,
    overrides: Mapping[str, Any],
    words: Sequence[str],  # the arguments as typed, for the command that starts the run
    size: int | None,  # the number of ranks
    seconds: float,  # of random play, at most
    output: Path | None,
) -> bool:
    """Returns whether training can go ahead. Findings are shown before the slow timing."""
    resolved = configure(config, overrides, size or 1)
    settings = resolved.settings
    learners, per_env = settings.learner_procs, settings.process_per_env
    size = size or (learners * (1 + per_env) if learners * per_env > 1 else 1)
    (ranks := Ranks(size, learners, per_env)).check()
    folder.check_usable(settings)
    path = paths.absolute(output or Path(settings.output_dir, "check.json"))
    storage.check_report_path(path, "ok")
    for notice in resolved.notices:
        tell(notice)
    if settings.env is None:
        check_logs(settings, words, path)
        return True
    fixed = resolved.chosen.intersection(_LAYOUT_KEYS)
    given = settings
    if size > 1 and "workflow" not in fixed:
        settings = settings.model_copy(update={"workflow": "async"})

    found: list[Finding] = []
    play, report = RandomPlay(), {}
    meter = Meter(settings.step_budget and settings.step_budget // 10)
    choose_backend(settings.backend, verbose=settings.verbose)
    shown = 0  # lines of the report
    try:
        with WaitNotices(seconds) as waiting:
            env, whole = _try_env(settings, play, meter, waiting, found)
            settings, given = (
                fitted_to_env(x, resolved.chosen, whole.layout) for x in (settings, given)
            )
            fixed |= {"envs_per_actor"} if whole.layout.one_per_actor else set()
            lines = env_lines(settings, play, meter.steps, found)
            print(*lines, sep="\n", flush=True)
            shown = len(lines)
            if not any(finding.severity == ERROR for finding in found):
                waiting.subject = "the agent to be compiled and timed"
                report = _try_training(settings, env, whole.describe(), play, ranks, fixed, found)
                report["command"] = _command(words, size, given, report["forecast"])
                report["recommended_agent"] = _recommended_agent(
                    settings, whole.describe(), report["costs"]
                )
    except (KeyboardInterrupt, Signalled):
        found.append(Finding(ERROR, STOPPED, "A signal stopped the check before it was complete."))
    except (Exception, SystemExit, Stuck) as error:
        if isinstance(error, UsageError) and not isinstance(error, OldInterfaceError):
            raise  # the settings are wrong, not the env
        found.append(findings.from_failure(error))

    ok = not any(finding.severity == ERROR for finding in found)
    content = {
        "ok": ok,
        "ranks": size,
        "steps_tried": play.steps,
        "simulator_steps": meter.steps,
        "findings": found,
        **report,
    }
    storage.write_report(path, storage.as_json(content))
    lines = [*env_lines(settings, play, meter.steps, found)[shown:], *closing_lines(content)]
    print(*lines, f"Wrote {paths.for_display(path)}", sep="\n", flush=True)
    return ok


def _try_env(
    settings: Settings, play: RandomPlay, meter: Meter, waiting: WaitNotices, found: list[Finding]
) -> tuple[SingleEnvAdapter, EnvAdapter]:
    """Returns the single env that was played, and the user's whole env. They may be the same."""
    watchdog = Watchdog()
    seed_global_generators(settings.seed)
    with watchdog.running(settings.actor_timeout), watchdog, contextlib.ExitStack() as stack:
        if settings.env_ranges:
            _try_a_draw(settings)
            settings = settings.model_copy(update={"env_ranges": {}})
        env = whole = open_env(
            settings, "the env", settings.n_steps, **single_rank_env_kwargs(settings)
        )
        stack.callback(whole.close)
        whole.before_reset, whole.before_step = watchdog.poll, watchdog.poll
        if isinstance(whole, MultiRowAdapter):
            unheld = settings.model_copy(update={"action_repeat": 1} | _OF_THE_WHOLE_ENV)
            env = SingleEnvAdapter(FirstRow(whole, meter), unheld, "the env", settings.n_steps)
        assert isinstance(env, SingleEnvAdapter)
        step_cost = whole.layout.copies * whole.repeat
        meter.limit = max(meter.limit, step_cost)  # one step is always tried
        raw, env.meter = env.env, meter
        env.reset(settings.seed)  # untimed, as a first reset may load things
        env.env = ProbedEnv(raw, play)
        waiting.subject = "a step of the env"
        try:
            play_at_random(env, play, settings.seed, waiting.seconds, step_cost)
        except (Exception, SystemExit) as error:
            if not (settings.env_restarts and play.episodes) or isinstance(error, UsageError):
                raise
            found.append(findings.survivable(error, play))
            return env, whole
        finally:
            env.env = raw
        found += findings.from_play(play, env, settings)
        waiting.subject = "the env's steps that test a second instance, seeds and its interface"
        found += sharing.from_second_instance(settings, whole, meter, play.steps, stack)
        with contextlib.suppress(OutOfSteps):
            found += findings.from_seeds(env, min(_STEPS_PER_SEED, play.steps // 10))
            if not env.gave_mask:
                found += findings.from_gymnasium(raw, meter)
        controllers = {"teacher": settings.teacher, "baseline": settings.baseline_controller}
        for name, code in controllers.items():
            if code is not None:
                waiting.subject = f"a trial of the {name}"
                (envs := batch_envs([whole])).reset([settings.seed])
                with naming_default_env(settings):
                    Controller(code, name).try_on(envs)
        waiting.subject = "the demonstrations to be read"
        _try_demonstrations(settings, whole.describe(), play)
        waiting.subject = "the env to close"
    return env, whole


def _try_a_draw(settings: Settings) -> None:
    env = open_env(settings, "the env", None, **single_rank_env_kwargs(settings))
    with contextlib.closing(env):
        env.draws = True
        batch_envs([env]).reset([settings.seed])


def _try_demonstrations(settings: Settings, env: EnvDescription, play: RandomPlay) -> None:
    if settings.demonstrations is None:
        return
    given = batch_observations([outcome.observation for outcome in play.outcomes])
    recorded = read_demonstrations(settings, env, tell, given)
    if recorded and len(play.episodes) >= plausibility.ENOUGH_EPISODES:
        plausibility.range_check(settings, recorded, env.own_parts).judge(given, "in random play")


def _try_training(
    settings: Settings,
    env: SingleEnvAdapter,
    description: EnvDescription,
    play: RandomPlay,
    ranks: Ranks,
    fixed: set[str],
    found: list[Finding],
) -> dict[str, Any]:
    counts = {settings.envs_per_actor}
    if "envs_per_actor" not in fixed and schedule_of(settings).replays:
        counts |= {1, 16}
    elif "envs_per_actor" not in fixed and settings.training_steps and settings.learns:
        counts |= {count for count in (1, 2, 4) if count < settings.envs_per_actor}
    if settings.learns:
        flags = "".join(f" --{x} null" for x in _NEED_A_POLICY if getattr(settings, x) is not None)
        flags += " --learner_procs 1" * (settings.learner_procs > 1)
        tell(
            "check is compiling the agent's update, to time it. That can take a minute, whatever "
            f"--seconds is. With --agent random{flags} it checks the env alone."
        )
    costs = timing.measure(settings, env, description, play, ranks, sorted(counts))
    best = propose(settings, costs, ranks.size, fixed)
    plan = forecast(best, costs, ranks.size, ranks.size)
    if plan.actors * best.rows_per_actor > (most := most_envs(best, costs)):
        found.append(findings.too_many_envs(best, plan.actors, int(most), costs.episode_length))
    return {
        "costs": costs,
        "forecast": plan,
        "forecast_on_this_machine": forecast(best, costs, ranks.size, len(own_cores())),
    }


def _recommended_agent(s: Settings, env: EnvDescription, costs: timing.Costs) -> str | None:
    """An agent that saves steps takes longer over each. That pays if they are few or slow."""
    are_few = (s.step_budget or s.total_steps or math.inf) <= _FEW_STEPS
    return more_sparing_agent(s, env) if are_few or costs.env_step >= _SLOW_STEP else None


def _command(words: Sequence[str], size: int, given: Settings, plan: Forecast) -> str:
    proposed = zip(_LAYOUT_KEYS, (plan.workflow, plan.learners, plan.envs_per_actor), strict=True)
    changes = [f"--{key} {value}" for key, value in proposed if value != getattr(given, key)]
    launcher = [f"mpiexec -n {size}"] * (size > 1)
    return " ".join([*launcher, program(), *map(shlex.quote, words), *changes])
