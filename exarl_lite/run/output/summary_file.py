"""`summary.json` and the learning curve: what a run leaves when it ends."""

from __future__ import annotations

import contextlib
import math
import re
import resource
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import storage
from exarl_lite.console import tell
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.ranks import Ranks
from exarl_lite.workflows.selection import Candidate, Counters


def write(
    run_dir: Path,
    world_size: int,
    counters: Counters,
    kept: Candidate,
    reason: str,
    returns: Sequence[float],
    *,
    learns: bool,
) -> dict[str, Any]:
    mean, deviation = (
        (statistics.fmean(returns), statistics.pstdev(returns)) if returns else (None, None)
    )
    if not learns and counters.episodes:  # each episode is a fair sample
        mean = counters.return_sum / counters.episodes
        deviation = math.sqrt(max(0, counters.return_square_sum / counters.episodes - mean**2))
    summary = {
        "env_steps": counters.env_steps,
        "episodes": counters.episodes,
        "updates": counters.updates,
        "seconds": counters.seconds,
        "steps_per_second": counters.env_steps / counters.seconds if counters.seconds else 0.0,
        "eval_return": mean,
        "eval_return_std": deviation,
        "policy_env_steps": kept.env_steps,
        "policy_seconds": kept.seconds,
        "stop_reason": reason,
        "world_size": world_size,
    }
    storage.write_json(run_dir / folder.SUMMARY, summary)
    from exarl_lite.run.output.curves import plot_run  # matplotlib is slow to import

    try:
        plot_run(run_dir)
    except (OSError, UsageError) as error:
        tell(f"The learning curve is not drawn. {error}")
    return summary


def own_usage(stopwatch: Stopwatch) -> dict[str, Any]:
    return {"seconds": stopwatch.read(), "peak_memory_mb": peak_memory_mb()}


def add_usage(run_dir: Path, ranks: Ranks, usages: Mapping[int, Mapping[str, Any]]) -> None:
    """They come last, as each rank gives its own on leaving."""
    rows = [{"rank": rank, "role": ranks.role(rank), **usages[rank]} for rank in sorted(usages)]
    path = run_dir / folder.SUMMARY
    with contextlib.suppress(OSError, UsageError):  # the run is whole without them
        storage.write_json(path, storage.read_json(path) | {"ranks": rows})


def peak_memory_mb() -> float:
    """`getrusage` also counts the parent's memory at the fork, so /proc comes first."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    kilobytes = int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(kilobytes / 1024, 1)
