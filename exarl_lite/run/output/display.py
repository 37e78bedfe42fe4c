"""What the user sees of a run: a live display on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import dataclasses
import datetime
import shlex
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from exarl_lite import references
from exarl_lite.agents.table import plays_at_random
from exarl_lite.config.settings import STOP_RULES, Settings
from exarl_lite.console import program, tell
from exarl_lite.envs.batched import Episode
from exarl_lite.paths import for_display
from exarl_lite.run.output.scores import (
    broken_limits,
    counted,
    loses_to_baseline,
    number,
    score_lines,
)
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.messages import Progress
from exarl_lite.workflows.ranks import Ranks
from exarl_lite.workflows.stepping import crashes_of, returns_of

_RECENT_EPISODES = 20
_SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.2, 5.0
_STOPPED = {"signal": "Stopped by a signal", "callbacks": "Stopped by a callback"}


def title(config: Mapping[str, Any]) -> str:
    agent, core, env = (
        Path(name).name if ".py:" in name else name
        for name in (
            references.name_of(config.get(key, "?")) for key in ("agent", "model_type", "env")
        )
    )
    player = "Random play" if plays_at_random(config) else f"{agent} with {core}"
    return f"{player} on {env if config.get('env', '') is not None else 'logs alone'}"


class Display:
    """`first_step` includes any steps that the run will recover from its journal."""

    def __init__(
        self, settings: Settings, ranks: Ranks, run_dir: Path, counters: Counters, first_step: int
    ) -> None:
        self._settings, self._ranks, self._run_dir = settings, ranks, for_display(run_dir)
        self._counters, self._start = counters, dataclasses.replace(counters, env_steps=first_step)
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._evaluation = "-"
        self._reported: Counter[int] = Counter()  # by actor: simulator steps since this start
        self._progress: dict[int, Progress] = {}
        self._shown_at = time.monotonic()
        self._live: Live | None = None

    def __enter__(self) -> Self:
        s, ranks = self._settings, self._ranks
        layout = f"{counted(ranks.learners, 'learner')} and {counted(ranks.actors, 'actor')}"
        if ranks.per_env > 1:
            layout += f" of {ranks.per_env} ranks"
        envs = counted(ranks.actors * s.envs_per_actor, "env")
        if (rows := s.env_layout.rows) > 1:
            envs += f" of {rows:,} {'copies' if s.env_layout.copies > 1 else 'agents'}"
        rules = ((key, getattr(s, key)) for key in STOP_RULES)
        until = " or ".join(f"{key} {value:,.10g}" for key, value in rules if value is not None)
        since = f" from step {self._start.env_steps:,}" if self._start.env_steps else ""
        if s.env is None:
            self._say(f"{title(dict(s))}, in {self._run_dir}")
        else:
            layout = "1 process" if ranks.size == 1 else layout
            self._say(f"{title(dict(s))}: {s.workflow}, {layout}, {envs}")
            self._say(f"Training{since} until {until}, in {self._run_dir}")
        if recovered := self._start.env_steps - self._counters.env_steps:
            self._say(f"First it learns from the {recovered:,} steps since the last checkpoint.")
        console = Console()
        # Open MPI gives a rank a terminal even when the launcher's own output is a file.
        if ranks.size == 1 and sys.stdout.isatty() and not console.is_dumb_terminal and not s.quiet:
            self._live = Live(
                console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def add_episode(self, episode_return: float) -> None:
        self._recent.append(episode_return)

    def add_evaluation(self, episodes: Sequence[Episode]) -> None:
        self._evaluation = number(fmean(returns_of(episodes)))
        if crashes := crashes_of(episodes):
            self._evaluation += f" ({crashes} of {len(episodes)} crashed)"

    def add_report(self, actor: int, spent: int) -> None:
        self._reported[actor] += spent

    def add_progress(self, progress: Progress) -> None:
        self._progress[progress.actor] = progress
        self.update()

    def update(self, *, final: bool = False) -> None:
        pause = _SECONDS_PER_FRAME if self._live else _SECONDS_PER_LINE
        if time.monotonic() - self._shown_at < pause and not final:
            return
        self._shown_at = time.monotonic()
        counters = dataclasses.replace(self._counters)  # a copy, to add the rollouts under way
        for actor, spent, collected in () if final else self._progress.values():
            if spent > self._reported[actor]:
                counters.simulator_steps += spent - self._reported[actor]
                counters.env_steps += collected
        done, elapsed = self._share_done(counters), counters.seconds - self._start.seconds
        counts = [
            f"steps {counters.env_steps:,}",
            f"spent {counters.simulator_steps:,}",
            f"episodes {counters.episodes:,}",
            f"return {number(fmean(self._recent) if self._recent else None)}",
            f"eval {self._evaluation}",
        ]
        pace = [
            f"{number((counters.env_steps - self._start.env_steps) / max(elapsed, 1e-9))} steps/s",
            f"{_clock(counters.seconds)} so far",
        ]
        if (counters.updates and not counters.env_steps) or self._settings.env is None:
            counts = [f"learning from the demonstrations: {counters.updates:,} updates"]
            pace = pace[1:]
        elif (to_recover := self._start.env_steps - counters.env_steps) > 0:
            counts, pace = [f"learning from the journal: {to_recover:,} steps left"], pace[1:]
        if done and not final:
            pace.append(f"at most {_clock(elapsed * (1 - done) / done)} left")
        if self._live is None:
            self._say("  ".join(counts + pace))
        else:
            bar = ProgressBar(total=1 if done or final else None, completed=final or done, width=60)
            lines = Text("  ".join(counts), style="bold"), Text("  ".join(pace))
            self._live.update(Group(*lines, bar), refresh=True)

    def conclude(self, summary: dict[str, Any], hints: Iterable[str]) -> None:
        self._run_dir = for_display(Path(summary["run_dir"]))  # which may have moved
        s, run, reason = self._settings, shlex.quote(str(self._run_dir)), summary["stop_reason"]
        self._say(
            f"{_STOPPED.get(reason, f'Reached {reason}')} after {summary['env_steps']:,} steps "
            f"and {summary['updates']:,} updates."
        )
        budget = f" of {s.step_budget:,}" if s.step_budget else ""
        count = summary["env_restarts"]
        restarts = f" Envs were restarted {counted(count, 'time')}." if count else ""
        unlearned = " that was not learned from" * bool(summary["learned_eval_steps"])
        self._say(
            f"Spent {summary['simulator_steps']:,}{budget} simulator steps, "
            f"{summary['eval_steps']:,} of them on evaluation{unlearned}.{restarts}"
        )
        if chosen := summary["chosen"]:
            self._say(f"auto came to {', '.join(f'{key} {x:g}' for key, x in chosen.items())}.")
        for line in score_lines(summary, learns=s.learns):
            self._say(line)
        for hint in hints:
            tell(hint) if s.quiet else self._say(hint)
        self._say(f"Files:   {self._run_dir} (the curve is Plots/Reward_plot.png)")
        if s.learns:
            self._say(f"Try it:  {program()} evaluate {run}")
        if s.learns and not (loses_to_baseline(summary) or broken_limits(summary)):
            self._say(f"Use it:  exarl_lite.Policy.load({str(self._run_dir)!r})")
        if reason in ("signal", "time_limit"):
            self._say(f"Go on:   {program()} resume {run}")

    def conclude_with(
        self, lines: Iterable[str], hints: Iterable[str], last: Iterable[str]
    ) -> None:
        """A quiet run shows only the `hints`."""
        for line in lines:
            self._say(line)
        for hint in hints:
            tell(hint) if self._settings.quiet else self._say(hint)
        for line in last:
            self._say(line)

    def _share_done(self, counters: Counters) -> float:
        """This start's progress towards the nearest stop rule; 0 if none can be measured."""
        s, start = self._settings, self._start
        spans = (
            (start.env_steps, counters.env_steps, s.total_steps),
            (start.simulator_steps, counters.simulator_steps, s.step_budget),
            (start.episodes, counters.episodes, s.n_episodes),
            (0, counters.seconds - start.seconds, s.time_limit),
        )
        shares = ((now - then) / (end - then) for then, now, end in spans if end and end > then)
        return min(1.0, max([0.0, *shares]))

    def _say(self, line: str) -> None:
        if not self._settings.quiet:
            print(line, flush=True)


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9))))
