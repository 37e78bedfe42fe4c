"""`summary.json` and the learning curve: what a run leaves when it ends."""

from __future__ import annotations

import contextlib
import math
import re
import resource
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exarl_lite import storage
from exarl_lite.console import tell
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder, spent_file
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.coordination.candidates import Candidate
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.ranks import Ranks


def write(
    run_dir: Path,
    world_size: int,
    counters: Counters,
    spent: tuple[int, int],
    kept: Candidate,
    reason: str,
    scores: dict[str, Any],
    *,
    learns: bool,
) -> dict[str, Any]:
    if not learns and counters.episodes:  # random play is scored by all its episodes
        scores["eval_crashes"] = counters.crashed_episodes
        scores["eval_return"] = mean = counters.return_sum / counters.episodes
        variance = counters.return_square_sum / counters.episodes - mean**2
        scores["eval_return_std"] = math.sqrt(max(0, variance))
    summary = {
        "env_steps": counters.env_steps,
        "simulator_steps": spent[0],
        "eval_steps": spent[1],
        "learned_eval_steps": counters.learned_eval_steps,
        "episodes": counters.episodes,
        "env_restarts": counters.restarts,
        "updates": counters.updates,
        "seconds": counters.seconds,
        "steps_per_second": counters.env_steps / counters.seconds if counters.seconds else 0.0,
        "eval_actions": "sample" if kept.samples else "greedy",
        "eval_epsilon": kept.epsilon or None,
        **scores,
        "policy_env_steps": kept.env_steps,
        "policy_seconds": kept.seconds,
        "policy_imitates": kept.imitates,
        "stop_reason": reason,
        "world_size": world_size,
    }
    storage.write_json(run_dir / folder.SUMMARY, summary)
    return summary


def draw_curve(run_dir: Path) -> None:
    from exarl_lite.run.output.curves import plot_run  # matplotlib is slow to import

    try:
        plot_run(run_dir)
    except (OSError, UsageError) as error:
        tell(f"The learning curve is not drawn. {error}")


def own_usage(stopwatch: Stopwatch) -> dict[str, Any]:
    return {"seconds": stopwatch.read(), "peak_memory_mb": peak_memory_mb()}


def add_usage(summary: Mapping[str, Any], ranks: Ranks, usages: Mapping[int, Any]) -> None:
    """Store what the ranks report as they leave: their time, memory and exact count of steps."""
    run_dir, steps = Path(summary["run_dir"]), summary["simulator_steps"]
    rows = [{"rank": rank, "role": ranks.role(rank), **usages[rank]} for rank in sorted(usages)]
    with contextlib.suppress(OSError, UsageError):  # the run is complete without them
        stored = storage.read_json(path := run_dir / folder.SUMMARY)
        if steps != stored["simulator_steps"]:
            spent = spent_file.SpentFile(steps, min(steps, spent_file.read(run_dir)[1]))
            spent.open(run_dir)
            spent.close()
        storage.write_json(path, stored | {"simulator_steps": steps, "ranks": rows})


def peak_memory_mb() -> float:
    """`getrusage` also counts the parent's memory at the fork, so /proc comes first."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    if found:
        return round(int(found[1]) / 1024, 1)
    per_mb = 2**20 if sys.platform == "darwin" else 1024  # macOS counts bytes, and others kilobytes
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mb, 1)
