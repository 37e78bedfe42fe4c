"""What the user sees of a run: a live display on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import datetime
import shlex
import sys
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from exarl_lite import references
from exarl_lite.config.settings import Settings
from exarl_lite.workflows.learner_loop import Counters
from exarl_lite.workflows.world import World

_RECENT_EPISODES = 20
_SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.2, 5.0
_STOPPED = {
    "target_return": "Reached target_return",
    "n_episodes": "Reached n_episodes",
    "total_steps": "Reached total_steps",
    "time_limit": "Reached time_limit",
    "signal": "Stopped by a signal",
}


def tell(notice: str) -> None:
    print(f"Notice: {notice}", file=sys.stderr, flush=True)


def title(settings: Settings) -> str:
    agent, core, env = (
        Path(name).name if ".py:" in name else name
        for name in (settings.agent, settings.model_type, references.name_of(settings.env))
    )
    return f"{agent} with {core} on {env}"


class Display:
    def __init__(self, settings: Settings, world: World, run_dir: Path) -> None:
        self._settings, self._world = settings, world
        self._run_dir = (
            run_dir.relative_to(Path.cwd()) if run_dir.is_relative_to(Path.cwd()) else run_dir
        )
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._evaluation: float | None = None
        self._shown_at = 0.0
        self._live: Live | None = None

    def __enter__(self) -> Self:
        s, world = self._settings, self._world
        layout = "1 process" if world.size == 1 else f"1 learner and {world.actors} actors"
        rules = {
            key: value
            for key in ("target_return", "total_steps", "n_episodes", "time_limit")
            if (value := getattr(s, key)) is not None
        }
        until = " or ".join(f"{key} {value:,.10g}" for key, value in rules.items())
        self._say(f"{title(s)}: {s.workflow}, {layout}, {world.actors * s.envs_per_actor} envs")
        self._say(f"Training until {until}, in {self._run_dir}")
        console = Console()
        if sys.stdout.isatty() and not console.is_dumb_terminal and not s.quiet:
            self._live = Live(console=console, auto_refresh=False, redirect_stderr=False)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def add_episode(self, episode_return: float) -> None:
        self._recent.append(episode_return)

    def add_evaluation(self, mean_return: float) -> None:
        self._evaluation = mean_return

    def update(self, counters: Counters, *, final: bool = False) -> None:
        pause = _SECONDS_PER_FRAME if self._live else _SECONDS_PER_LINE
        if counters.seconds - self._shown_at < pause and not final:
            return
        self._shown_at = counters.seconds
        done = self._share_done(counters)
        counts = [
            f"steps {counters.env_steps:,}",
            f"episodes {counters.episodes:,}",
            f"return {_number(fmean(self._recent) if self._recent else None)}",
            f"eval {_number(self._evaluation)}",
        ]
        pace = [
            f"{counters.env_steps / max(counters.seconds, 1e-9):,.0f} steps/s",
            f"{_clock(counters.seconds)} so far",
        ]
        if done and not final:
            pace.append(f"at most {_clock(counters.seconds * (1 - done) / done)} left")
        if self._live is None:
            self._say("  ".join(counts + pace))
        else:
            bar = ProgressBar(total=1 if done or final else None, completed=final or done, width=60)
            lines = Text("  ".join(counts), style="bold"), Text("  ".join(pace))
            self._live.update(Group(*lines, bar), refresh=True)

    def conclude(self, summary: dict[str, Any]) -> None:
        self._say(
            f"{_STOPPED[summary['stop_reason']]} after {summary['env_steps']:,} steps and "
            f"{summary['updates']:,} updates."
        )
        if summary["eval_return"] is not None:
            self._say(
                f"The saved policy scores {_number(summary['eval_return'])} +- "
                f"{_number(summary['eval_return_std'])} on {self._settings.eval_episodes} "
                "fresh episodes."
            )
        self._say(f"Try it:  python -m driver evaluate {shlex.quote(str(self._run_dir))}")
        self._say(f"Use it:  exarl_lite.Policy.load({str(self._run_dir)!r})")

    def _share_done(self, counters: Counters) -> float:
        """Towards the nearest stop rule that can be measured; 0 if there is none."""
        s = self._settings
        pairs = (
            (counters.env_steps, s.total_steps),
            (counters.episodes, s.n_episodes),
            (counters.seconds, s.time_limit),
        )
        return min(1.0, max((count / limit for count, limit in pairs if limit), default=0.0))

    def _say(self, line: str) -> None:
        if not self._settings.quiet:
            print(line, flush=True)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9))))
