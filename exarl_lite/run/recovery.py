"""A resumed run's progress: its checkpoint's, plus what its journal and its logs add."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from exarl_lite.config.settings import EnvLayout
from exarl_lite.errors import UsageError
from exarl_lite.run.checkpoints import Manifest
from exarl_lite.run.output import folder, logs, spent_file
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.journal import files, reading
from exarl_lite.workflows.journal.reading import Position


class Recovery(NamedTuple):
    counters: Counters
    positions: dict[int, Position]  # by actor; empty if the journal has nothing new
    env_steps: int  # including those in the journal
    last_episode_at: int = 0  # the env steps in the last row of `episodes.csv`


def restore(run_dir: Path, manifest: Manifest | None, layout: EnvLayout) -> Recovery:
    """Also cuts from the logs any rows about steps that are lost."""
    if manifest is None:
        return Recovery(Counters(), {}, 0)
    counters, start = copy.deepcopy(manifest.counters), files.read_start(run_dir)
    if start is not None and start.number < counters.start:  # the checkpoint holds it all
        start = None
    if start is not None and start.number > counters.start:  # the checkpoint holds none of it
        counters.start, counters.journal = start.number, {}
    actors = list(files.steps_files(run_dir)) if start else []
    rounds = reading.rounds(run_dir, _positions(counters, actors))
    new = [sum(x.env_steps for x in one.report.rollouts) for own in rounds for one in own]
    env_steps = counters.env_steps + sum(new)
    _restore_spent(run_dir, counters, start, env_steps, layout)
    logs.rewind(run_dir, env_steps, manifest.log_sizes, manifest.log_lines, recovers=bool(new))
    if not new:
        return Recovery(counters, {}, env_steps)
    counted = manifest.log_lines.get(folder.EPISODES, counters.episodes + 1) - 1  # less the header
    last_episode_at = _count_logged(run_dir, counters, max(0, counted))
    return Recovery(counters, _positions(counters, actors), env_steps, last_episode_at)


def _positions(counters: Counters, actors: list[int]) -> dict[int, Position]:
    return {actor: Position(*counters.journal.get(actor, (0, 0))) for actor in actors}


def _restore_spent(
    run_dir: Path, counters: Counters, start: files.Start | None, env_steps: int, layout: EnvLayout
) -> None:
    """The journal is the best source, then `spent.json`, then the logs."""
    saved = counters.simulator_steps
    spent = (start and files.read_spent(run_dir, start)) or spent_file.read(run_dir)
    if not any(spent):
        logged = (_highest(run_dir / x, "env_steps")[0] for x in (folder.EPISODES, folder.METRICS))
        later = int(max(env_steps, *logged)) - counters.env_steps
        evaluated = int(_highest(run_dir / folder.EVALUATIONS, "simulator_steps")[0])
        spent = max(evaluated, saved + later * layout.copies // layout.rows), 0
    counters.simulator_steps = max(saved, spent[0])
    counters.eval_steps = max(counters.eval_steps, spent[1])


def _count_logged(run_dir: Path, counters: Counters, counted: int) -> int:
    """Count the rows logged since the checkpoint. Return the env steps of the last episode."""
    names = "env_steps", "seconds", "actor", "return", "crashed"
    episodes = logs.read_columns(run_dir / folder.EPISODES, *names, fill="0")
    last_episode_at, seconds = episodes[:2].max(axis=1, initial=0).tolist()
    actors, returns, crashed = episodes[2:, counted:]
    counters.episodes += len(returns)
    counters.crashed_episodes += int(crashed.sum())
    counters.return_sum += float(returns.sum())
    counters.return_square_sum += float((returns**2).sum())
    for actor, count in Counter(map(int, actors)).items():
        rollouts, logged = counters.journal.get(actor, (0, 0))
        counters.journal[actor] = rollouts, logged + count
    evaluated_at, evaluated = _highest(run_dir / folder.EVALUATIONS, "env_steps", "seconds")
    measured = _highest(run_dir / folder.METRICS, "seconds")[0]
    counters.seconds = max(counters.seconds, seconds, evaluated, measured)
    counters.evaluated_at = max(counters.evaluated_at, int(evaluated_at))
    return int(last_episode_at)


def _highest(table: Path, *columns: str) -> list[float]:
    with contextlib.suppress(UsageError):  # a power cut may have left anything in its last rows
        return list(map(float, logs.read_columns(table, *columns).max(axis=1, initial=0)))
    return [0.0] * len(columns)
