"""What `check` prints."""

from __future__ import annotations

import textwrap
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.run.output.display import title
from exarl_lite.run.output.scores import counted
from exarl_lite.tools.check.findings import STOPPED, Finding
from exarl_lite.tools.check.probing import RandomPlay
from exarl_lite.workflows.mpi.world import own_cores

_SECONDS_OF_GRACE, _SECONDS_BETWEEN_NOTICES = 2.0, 20.0


def env_lines(
    settings: Settings, play: RandomPlay, spent: int, found: Sequence[Finding]
) -> list[str]:
    """The head of the report, and then an item for each finding."""
    steps, episodes = counted(play.steps, "random step"), counted(len(play.episodes), "episode")
    return [
        f"{title(dict(settings))}: {steps}, {episodes}",
        f"  It spent {spent:,} simulator steps.",
        *finding_lines(found),
    ]


def finding_lines(found: Sequence[Finding]) -> list[str]:
    wrapper = textwrap.TextWrapper(96, initial_indent="  ", subsequent_indent="    ")
    return [wrapper.fill(f"{severity} ({name}): {message}") for severity, name, message in found]


def closing_lines(content: Mapping[str, Any]) -> Iterator[str]:
    if not content["ok"]:
        if not any(name == STOPPED for _, name, _ in content["findings"]):
            yield "Training would fail."
        return
    if not content["findings"]:
        yield "  Nothing is wrong."
    costs, plan, here = (content[key] for key in ("costs", "forecast", "forecast_on_this_machine"))
    env, acting = _ms(costs.env_step), _ms(costs.acting[plan.envs_per_actor])
    yield (
        f"Times:   env {env} a step, acting {acting} a step, update {_ms(costs.update)}, "
        f"compiling {costs.compiling:.1f} s"
    )
    ranks = f"learners {plan.learners}, actors {plan.actors}, {plan.workflow}"
    layout = ranks if content["ranks"] > 1 else "one process"
    yield f"Layout:  {layout}, envs_per_actor {plan.envs_per_actor}"
    speed, speed_here = (
        f"{x:,.0f}" if x >= 100 else f"{x:.3g}"
        for x in (plan.steps_per_second, here.steps_per_second)
    )
    yield f"Speed:   about {speed} steps/s with a core for each rank, limited by {plan.limited_by}"
    if here.steps_per_second < 0.9 * plan.steps_per_second:
        yield f"         about {speed_here} on this machine's {counted(len(own_cores()), 'core')}"
    yield f"         under async, actors beyond {plan.most_useful_actors:,} would only wait"
    each = f", each actor {plan.actor_mb:,.0f} MB" if content["ranks"] > 1 else ""
    yield f"Memory:  each learner {plan.learner_mb:,.0f} MB with its replay full{each}"
    if agent := content["recommended_agent"]:
        yield f"Agent:   try --agent {agent}, which suits this env and often needs far fewer steps"
    yield f"Run it:  {content['command']}"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


class WaitNotices:
    """Once `seconds` have passed, a thread prints what the check is waiting for."""

    def __init__(self, seconds: float) -> None:
        self.subject = "the env to start"  # the caller keeps it current
        self.seconds, self._started = seconds, time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._print_notices, daemon=True)

    def __enter__(self) -> WaitNotices:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _print_notices(self) -> None:
        pause = self.seconds + _SECONDS_OF_GRACE
        while not self._over.wait(min(pause, threading.TIMEOUT_MAX)):
            tell(f"After {time.monotonic() - self._started:.0f} s, check waits for {self.subject}.")
            pause = _SECONDS_BETWEEN_NOTICES
