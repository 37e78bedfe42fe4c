"""Passes what happens in a run on to its logs, its display and the user's callbacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev

from exarl_lite.console import tell
from exarl_lite.learning.averages import Averages
from exarl_lite.run.output import folder
from exarl_lite.run.output.callbacks import Callback, Event
from exarl_lite.run.output.display import Display
from exarl_lite.run.output.logs import Log, Table
from exarl_lite.workflows.messages import Episode, Incident
from exarl_lite.workflows.ranks import LEADER
from exarl_lite.workflows.selection import Candidate, Counters

_STEPS_PER_METRICS_ROW = 1000
# Every run has these columns, in this order. Any other metric adds its own.
_METRICS = (
    *("loss", "gradient_norm", "policy_lag"),
    *("q_value", "epsilon"),
    *("entropy", "value_loss", "behaviour_log_ratio", "clip_fraction"),
)
_TABLES = {
    "episode": (folder.EPISODES, ("env_steps", "actor", "return", "length", "seconds")),
    "evaluation": (
        folder.EVALUATIONS,
        ("env_steps", "updates", "episodes", "return", "return_std", "seconds"),
    ),
    "metrics": (folder.METRICS, ("env_steps", "updates", "seconds", *_METRICS)),
    "incident": (folder.INCIDENTS, ("env_steps", "seconds", "rank", "event", "detail")),
}


class Recorder:
    def __init__(
        self,
        run_dir: Path,
        take_metrics: Callable[[], dict[str, float]],
        on_round: Callable[[], bool],
        display: Display,
        callbacks: Sequence[Callback],
    ) -> None:
        self.wants_to_stop = False
        self._on_round = on_round
        self._run_dir, self._take_metrics = run_dir, take_metrics
        self._display, self._callbacks = display, callbacks
        self._tables: dict[str, Table] = {}
        self._chart: Callable[[int, Mapping[str, float]], None] = lambda *_: None
        self._logs: list[Log] = []
        self._lag, self._episodes = Averages(), Averages()

    def open(self, counters: Counters, *, tensorboard: bool) -> None:
        self._last_metrics_at = counters.env_steps
        for kind, (name, columns) in _TABLES.items():
            self._tables[kind] = Table(self._run_dir, name, columns)
            self._logs.append(self._tables[kind])
        if tensorboard:
            from exarl_lite.run.output.tensorboard_events import EventFile

            events = EventFile(self._run_dir, counters.env_steps)
            self._chart = events.add
            self._logs.append(events)

    def on_episode(self, actor: int, episode: Episode, counters: Counters) -> None:
        steps, total, length = episode
        at = counters.env_steps + steps
        self._log("episode", at, actor, total, length, round(counters.seconds, 3))
        self._episodes.add({"episode/return": total, "episode/length": length})
        self._display.add_episode(total)

    def on_rollout(self, policy_lag: int, counters: Counters) -> None:
        self._tables["episode"].flush()
        self._lag.add({"policy_lag": policy_lag})
        if counters.env_steps - self._last_metrics_at >= _STEPS_PER_METRICS_ROW:
            self.write_metrics(counters)

    def on_round(self, counters: Counters) -> bool:
        self._display.update(counters)
        return self._on_round()

    def on_evaluation(self, candidate: Candidate, returns: tuple[float, ...]) -> None:
        pinned = candidate.env_steps, candidate.snapshot.version
        scores = len(returns), fmean(returns), pstdev(returns)
        self._log("evaluation", *pinned, *scores, round(candidate.seconds, 3))
        self._tables["evaluation"].flush()
        self._chart(candidate.env_steps, {"evaluation/return": fmean(returns)})
        self._display.add_evaluation(fmean(returns))

    def on_rescoring(self, candidate: Candidate, counters: Counters) -> None:
        detail = f"the saved policy scores {candidate.score:.6g} now, which a new one must beat"
        self.on_incident(Incident(LEADER, "policy scored again", detail), counters, aloud=False)

    def on_incident(self, incident: Incident, counters: Counters, *, aloud: bool = True) -> None:
        rank, kind, detail = incident.rank, incident.kind, " ".join(incident.detail.split())
        if aloud:
            tell(f"Rank {rank}, {kind}: {detail}")
        self._tables["incident"].write(
            (counters.env_steps, round(counters.seconds, 3), rank, kind, detail)
        )
        self._tables["incident"].flush()

    def on_checkpoint(self, counters: Counters) -> None:
        self._call_back("checkpoint", counters.env_steps, {})

    def write_metrics(self, counters: Counters) -> None:
        if counters.env_steps == self._last_metrics_at:
            return
        self._last_metrics_at = counters.env_steps
        means = self._take_metrics() | self._lag.take()
        row: dict[str, float] = {"env_steps": counters.env_steps, "updates": counters.updates}
        row |= {"seconds": round(counters.seconds, 3)}
        row |= {name: float(f"{mean:.6g}") for name, mean in means.items()}
        table = self._tables["metrics"]
        if new := sorted(row.keys() - set(table.columns)):
            table.add_columns(new)
        self._log("metrics", counters.env_steps, *map(row.get, table.columns[1:]))
        table.flush()
        learning = {f"learning/{name}": value for name, value in means.items()}
        self._chart(counters.env_steps, learning | self._episodes.take())

    def close(self) -> None:
        for log in self._logs:
            log.close()

    def follow(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        for log in self._logs:
            log.follow(run_dir)
            log.flush()

    def _log(self, kind: str, env_steps: int, *cells: float | None) -> None:
        table, row = self._tables[kind], (env_steps, *cells)
        table.write(row)
        if self._callbacks:
            pairs = zip(table.columns, row, strict=False)
            self._call_back(kind, env_steps, {key: x for key, x in pairs if x is not None})

    def _call_back(self, kind: str, env_steps: int, values: Mapping[str, float]) -> None:
        for callback in self._callbacks:
            callback(
                Event(
                    kind=kind,
                    env_steps=env_steps,
                    values=values,
                    run_dir=self._run_dir,
                    stop=self._stop,
                )
            )

    def _stop(self) -> None:
        self.wants_to_stop = True
