"""What the benchmarks share: where things are, and how a table gets into the docs."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import exarl_lite
from exarl_lite.run.scoring import score_run

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RESULTS = ROOT / "results" / "benchmarks"
FRESH_EPISODES = 100


def fresh_score(run_dir: Path) -> float:
    """The saved policy's mean return on greedy episodes that its run never played."""
    return fmean(score_run(run_dir, FRESH_EPISODES, None, {}))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("tensorflow", "keras", "gymnasium")
    )
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.machine()}, with "
        f"exarl_lite {exarl_lite.__version__}, Python {platform.python_version()}, {libraries}."
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def between_marks(page: Path, name: str, text: str) -> str:
    """The page, with `text` between `<!-- name -->` and `<!-- /name -->`."""
    before, opening, rest = page.read_text().partition(f"<!-- {name} -->")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        raise SystemExit(f"{page} has no place marked for {name}.")
    return f"{before}{opening}\n{text}\n{closing}{after}"


def publish(page: str, name: str, text: str) -> None:
    print(text)
    (DOCS / page).write_text(between_marks(DOCS / page, name, f"{text}\n\n{machine()}"))
