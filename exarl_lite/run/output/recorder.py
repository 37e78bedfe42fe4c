"""Passes what happens in a run on to its logs, its display and the user's callbacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev

from exarl_lite.console import tell
from exarl_lite.envs import info
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.control.measures import means_of
from exarl_lite.learning.averages import Averages
from exarl_lite.run.output import folder
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.run.output.display import Display
from exarl_lite.run.output.logs import Log, Table
from exarl_lite.workflows.coordination.candidates import Candidate
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.messages import Arrival, Incident
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.stepping import crashes_of, returns_of

_NOTICES_OF_A_KIND = 5  # after which they are only counted
# Every run has these columns, in this order. Any other metric adds its own.
_METRICS = (
    *("loss", "gradient_norm", "policy_lag"),
    *("q_value", "epsilon"),
    *("entropy", "value_loss", "behaviour_log_ratio", "clip_fraction"),
)
_TABLES = {
    "episode": (
        folder.EPISODES,
        ("env_steps", "actor", "return", "length", "seconds", "terminated", "crashed"),
    ),
    "evaluation": (
        folder.EVALUATIONS,
        (
            *("env_steps", "updates", "episodes", "return", "return_std", "seconds"),
            *("length", "terminated", "crashed", "sampled", "simulator_steps"),
        ),
    ),
    "metrics": (folder.METRICS, ("env_steps", "updates", "seconds", *_METRICS)),
    "incident": (folder.INCIDENTS, ("env_steps", "seconds", "rank", "event", "detail")),
}
INFO, LAST_INFO = "info/", "last_info/"  # prefixes: the mean over steps, and the last value


class Recorder:
    def __init__(
        self,
        run_dir: Path,
        counters: Counters,
        take_metrics: Callable[[], dict[str, float]],
        on_round: Callable[[], bool],
        display: Display,
        callbacks: Sequence[Callback],
        steps_per_metrics_row: int,
    ) -> None:
        self._steps_per_metrics_row = steps_per_metrics_row
        self.wants_to_stop = False
        self.failure: BaseException | None = None  # of a callback; raised once the run has saved
        self.on_report, self.on_round = display.add_report, on_round
        self._run_dir, self._counters, self._take_metrics = run_dir, counters, take_metrics
        self._display, self._callbacks = display, callbacks
        self._tables: dict[str, Table] = {}
        self._chart: Callable[[int, Mapping[str, float]], None] = lambda *_: None
        self._logs: list[Log] = []
        self._lag, self._episodes = Averages(), Averages()
        self._info: info.Totals = {}
        self._incidents: Counter[str] = Counter()

    def open(self, logged_until: int, last_episode_at: int, *, tensorboard: bool) -> None:
        """Both numbers are env steps. They are ahead of the counters if there is a journal."""
        self._last_metrics_at, self._last_episode_at = logged_until, last_episode_at
        for kind, (name, columns) in _TABLES.items():
            self._tables[kind] = Table(self._run_dir, name, columns)
            self._logs.append(self._tables[kind])
        columns = tuple(name for table in self._tables.values() for name in table.columns)
        self._keys = {name.removeprefix(INFO) for name in columns if name.startswith(INFO)}
        if tensorboard:
            from exarl_lite.run.output.tensorboard_events import EventFile

            events = EventFile(self._run_dir, logged_until)
            self._chart = events.add
            self._logs.append(events)

    def on_episode(self, actor: int, env_steps: int, episode: Episode) -> None:
        total, length, terminated, crash, totals, measures = episode
        figures = {"return": total, "length": length, "terminated": int(terminated)}
        figures["crashed"] = int(crash is not None)
        if totals:
            figures |= self._info_columns([totals])
        if measures:
            figures |= means_of([measures])
        self._log(
            "episode",
            max(env_steps, self._last_episode_at),
            actor=actor,
            seconds=round(self._counters.seconds, 3),
            figures=figures,
        )
        self._episodes.add(figures)
        self._display.add_episode(total)

    def on_rollout(self, arrival: Arrival) -> None:
        self._tables["episode"].flush()
        self._lag.add({"policy_lag": arrival.policy_lag})
        for key, entry in arrival.info.items():
            info.add(self._info, key, *entry)
        if self._counters.env_steps - self._last_metrics_at >= self._steps_per_metrics_row:
            self.write_metrics()

    def on_evaluation(self, candidate: Candidate, episodes: Sequence[Episode]) -> None:
        returns = returns_of(episodes)
        figures = {
            "return": fmean(returns),
            "length": fmean(episode.length for episode in episodes),
            "terminated": fmean(episode.terminated for episode in episodes),
            "crashed": crashes_of(episodes) / len(episodes),
            **self._info_columns([episode.info for episode in episodes]),
            **means_of(episode.measures for episode in episodes),
        }
        self._log(
            "evaluation",
            candidate.env_steps,
            figures,
            updates=candidate.snapshot.version,
            episodes=len(returns),
            return_std=pstdev(returns),
            seconds=round(candidate.seconds, 3),
            sampled=int(candidate.samples),
            simulator_steps=self._counters.simulator_steps,
        )
        self._tables["evaluation"].flush()
        self._chart(candidate.env_steps, {f"evaluation/{name}": x for name, x in figures.items()})
        self._display.add_evaluation(episodes)

    def note(self, kind: str, detail: str, *, aloud: bool = True) -> None:
        self.on_incident(Incident(LEADER, kind, detail), aloud=aloud)

    def on_incident(self, incident: Incident, *, aloud: bool = True) -> None:
        rank, kind, detail = incident.rank, incident.kind, " ".join(incident.detail.split())
        self._counters.restarts += kind == "env restart"
        if aloud:
            self._incidents[kind] += 1
            if (count := self._incidents[kind]) <= _NOTICES_OF_A_KIND:
                tell(f"Rank {rank}, {kind}: {detail}")
            elif str(count).rstrip("0") == "1":  # at 10, 100 and so on
                tell(f"{kind}: {count:,} times so far. {folder.INCIDENTS} has each.")
        when = self._counters.env_steps, round(self._counters.seconds, 3)
        self._tables["incident"].write((*when, rank, kind, detail))
        self._tables["incident"].flush()

    def sum_up_incidents(self) -> None:
        for kind, count in self._incidents.items():
            if count > _NOTICES_OF_A_KIND:
                tell(f"{kind}: {count:,} times in all. {folder.INCIDENTS} has each.")

    def on_checkpoint(self) -> None:
        self._call_back("checkpoint", self._counters.env_steps, {})

    def write_metrics(self) -> None:
        counters = self._counters
        if counters.env_steps <= self._last_metrics_at:
            return
        self._last_metrics_at = counters.env_steps
        means = self._take_metrics() | self._lag.take()
        totals, self._info = self._info, {}
        by_step = {x: y for x, y in self._info_columns([totals]).items() if x.startswith(INFO)}
        figures = {name: float(f"{mean:.6g}") for name, mean in sorted((means | by_step).items())}
        seconds = round(counters.seconds, 3)
        self._log("metrics", counters.env_steps, figures, updates=counters.updates, seconds=seconds)
        self._tables["metrics"].flush()
        points = {f"learning/{name}": value for name, value in means.items()} | by_step
        points |= {f"episode/{name}": value for name, value in self._episodes.take().items()}
        self._chart(counters.env_steps, points)

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def follow(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        for log in self._logs:
            log.follow(run_dir)
            log.flush()

    def _info_columns(self, episodes: Sequence[info.Totals]) -> dict[str, float]:
        columns = {}
        for key, figures in info.summed_up(episodes).items():
            if key in self._keys or len(self._keys) < info.MOST_KEYS:
                self._keys.add(key)
                columns[INFO + key], columns[LAST_INFO + key] = figures["mean"], figures["last"]
            elif not self._incidents["info"]:
                self.note(
                    "info",
                    f"only {info.MOST_KEYS} keys are logged, so {key!r} and later ones are not",
                )
        return columns

    def _log(self, kind: str, env_steps: int, figures: Mapping[str, float], **cells: float) -> None:
        table, row = self._tables[kind], {"env_steps": env_steps, **cells, **figures}
        if new := [name for name in row if name not in table.columns]:
            table.add_columns(new)
        table.write(map(row.get, table.columns))
        self._call_back(kind, env_steps, row)

    def _call_back(self, kind: str, env_steps: int, values: Mapping[str, float]) -> None:
        if not self._callbacks:
            return
        event = Event(
            kind=kind, env_steps=env_steps, values=values, run_dir=self._run_dir, stop=self._stop
        )
        try:
            for callback in self._callbacks:
                callback(event)
        except (Exception, SystemExit) as error:
            self.failure, self._callbacks, self.wants_to_stop = error, (), True

    def _stop(self) -> None:
        self.wants_to_stop = True
