"""What the benchmarks share: where things are, and how a table gets into the docs."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean, median

import exarl_lite

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RESULTS = ROOT / "results" / "benchmarks"
OUTCOMES = ROOT / "benchmarks" / "outcomes"  # behind the tables, so that one row can be run anew
PEER_PYTHON = ROOT / "benchmarks/.venv/bin/python"
FRESH_EPISODES = 100


def pin_to_one_core() -> None:
    """Children inherit it."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def check_out(commit: str, folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def mpiexec(ranks: int) -> list[str]:
    program = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    open_mpi = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return [program, *([] if "HYDRA" in version else open_mpi), "-n", str(ranks)]


def spread(values: Sequence[float], form: str) -> str:
    return f"**{median(values):{form}}** ({min(values):{form}} to {max(values):{form}})"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def fresh_score(run_dir: Path, controller: str | None = None, episodes: int | None = None) -> float:
    """The mean return of the saved policy, or a controller, on episodes new to the run."""
    from exarl_lite.tools.evaluate import evaluate  # NumPy must not load before a core is pinned

    scores = evaluate(run_dir, episodes or FRESH_EPISODES, {}, controller=controller, baseline=None)
    return fmean(x.episode_return for x in scores.episodes)


def processor() -> str:
    """A virtual machine may give unlike models one name, though they round and run differently."""
    text = info.read_text() if (info := Path("/proc/cpuinfo")).exists() else ""
    if not (model := re.search(r"model name\s*: (.*)", text)):
        return platform.machine()
    return f"{model[1]} {'with' if 'avx512f' in text else 'without'} AVX-512"


def machine(processors: Iterable[str] = ()) -> str:
    """`processors` are those of stored results. With none, it is this machine's."""
    models = " or ".join(sorted(set(processors))) or processor()
    versions = {package.name: package.version for package in distributions()}
    names = [name for name in ("tensorflow", "keras", "gymnasium") if name in versions]
    libraries = ", ".join(f"{name} {versions[name]}" for name in names)
    return (
        f"Measured on {os.cpu_count()} cores of {models}, with "
        f"exarl_lite {exarl_lite.__version__}, Python {platform.python_version()}, {libraries}."
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def between_marks(page: str, name: str, text: str) -> str:
    """The page's text, with `text` between `<!-- name -->` and `<!-- /name -->`."""
    before, opening, rest = page.partition(f"<!-- {name} -->")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        raise SystemExit(f"The page has no place marked for {name}.")
    return f"{before}{opening}\n{text}\n{closing}{after}"


def publish(page: str, name: str, text: str, processors: Iterable[str] = ()) -> None:
    print(text)
    text += f"\n\n{machine(processors)}"
    (DOCS / page).write_text(between_marks((DOCS / page).read_text(), name, text))
