"""Where a resumed run stands: its checkpoint, and what its journal and its logs add to that."""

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
    env_steps: int  # of the run, once the learners have the journal's too
    last_episode_at: int = 0  # the env steps in the last row of `episodes.csv`, if they are later


def restore(run_dir: Path, manifest: Manifest | None, layout: EnvLayout) -> Recovery:
    """Also cuts from the logs what tells of steps that are lost."""
    counters = Counters() if manifest is None else copy.deepcopy(manifest.counters)
    ends = ({}, {}) if manifest is None else (manifest.log_sizes, manifest.log_lines)
    start = None if manifest is None else files.read_start(run_dir)
    actors: list[int] = []
    if start is not None and start.number < counters.start:  # the checkpoint has all of it
        start = None
    if start is not None:
        if start.number > counters.start:  # and here, none
            counters.start, counters.journal = start.number, {}
        actors = list(files.steps_files(run_dir))
    reports = (
        x.report for own in reading.rounds(run_dir, _positions(counters, actors)) for x in own
    )
    new = [sum(rollout.env_steps for rollout in report.rollouts) for report in reports]
    env_steps = counters.env_steps + sum(new)
    _restore_spent(run_dir, counters, start, env_steps, layout)
    logs.rewind(run_dir, env_steps, *ends, recovers=bool(new))
    if not new:
        return Recovery(counters, {}, env_steps)
    counted = ends[1].get(folder.EPISODES, counters.episodes + 1) - 1  # less the header
    last_episode_at = _count_logged(run_dir, counters, max(0, counted))
    return Recovery(counters, _positions(counters, actors), env_steps, last_episode_at)


def _positions(counters: Counters, actors: list[int]) -> dict[int, Position]:
    return {actor: Position(*counters.journal.get(actor, (0, 0))) for actor in actors}


def _restore_spent(
    run_dir: Path, counters: Counters, start: files.Start | None, env_steps: int, layout: EnvLayout
) -> None:
    """From the best source: the actors' counts, the leader's, or the steps that left a trace."""
    saved = counters.simulator_steps
    spent = (start and files.read_spent(run_dir, start)) or spent_file.read(run_dir)
    if not any(spent):
        logged = (_most(run_dir / name, "env_steps") for name in (folder.EPISODES, folder.METRICS))
        later = int(max(env_steps, *logged)) - counters.env_steps
        evaluated = int(_most(run_dir / folder.EVALUATIONS, "simulator_steps"))
        spent = max(evaluated, saved + later * layout.copies // layout.rows), 0
    counters.simulator_steps = max(saved, spent[0])
    counters.eval_steps = max(counters.eval_steps, spent[1])


def _count_logged(run_dir: Path, counters: Counters, counted: int) -> int:
    """Rows logged since the checkpoint stay as they are. Returns the last episode's env steps."""
    names = "actor", "return", "crashed"
    actors, returns, crashed = logs.read_columns(run_dir / folder.EPISODES, *names, skip=counted)
    counters.episodes += len(returns)
    counters.crashed_episodes += int(crashed.sum())
    counters.return_sum += float(returns.sum())
    counters.return_square_sum += float((returns**2).sum())
    for actor, count in Counter(map(int, actors)).items():
        rollouts, episodes = counters.journal.get(actor, (0, 0))
        counters.journal[actor] = rollouts, episodes + count
    tables = folder.EPISODES, folder.METRICS, folder.EVALUATIONS
    counters.seconds = max(counters.seconds, *(_most(run_dir / x, "seconds") for x in tables))
    evaluated_at = int(_most(run_dir / folder.EVALUATIONS, "env_steps"))
    counters.evaluated_at = max(counters.evaluated_at, evaluated_at)
    return int(_most(run_dir / folder.EPISODES, "env_steps"))


def _most(table: Path, column: str) -> float:
    with contextlib.suppress(UsageError):  # a power cut may have left anything in its last rows
        return float(logs.read_columns(table, column).max(initial=0))
    return 0.0
