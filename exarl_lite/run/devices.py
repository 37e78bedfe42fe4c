"""Gives each learner one GPU of its node, and says so when there is none to give."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from exarl_lite.backend.startup import start_keras
from exarl_lite.config.settings import Settings
from exarl_lite.run.output.display import tell
from exarl_lite.workflows.mpi.world import World

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def start_learners_keras(settings: Settings, world: World) -> None:
    gpu = gpu_for(world.node_rank, settings.num_gpus, os.environ, Path("/dev"))
    with _showing(gpu):
        start_keras(world.threads, use_gpu=settings.num_gpus != 0)
    from exarl_lite.backend import interface as backend

    if world.rank == 0 and backend.gpu_name() is None and settings.num_gpus:
        why = (
            "this machine has no GPU that this process may use"
            if gpu is None
            else f"{settings.backend} cannot use this machine's GPU (is its CUDA build installed?)"
        )
        tell(f"num_gpus is {settings.num_gpus}, but {why}. Learning runs on the CPU.")


def gpu_for(
    node_rank: int, num_gpus: int | None, variables: Mapping[str, str], devices: Path
) -> str | None:
    """Learners are the first ranks, so on each node they count from 0. Extra ones share."""
    if _VISIBLE in variables:  # as a scheduler sets it
        present = [name.strip() for name in variables[_VISIBLE].split(",")]
        present = [name for name in present if name not in ("", "-1", "NoDevFiles")]
    else:
        present = [str(index) for index, _ in enumerate(devices.glob("nvidia[0-9]*"))]
    usable = present[:num_gpus]
    return usable[node_rank % len(usable)] if usable else None


@contextmanager
def _showing(gpu: str | None) -> Iterator[None]:
    """CUDA reads the variable once. Afterwards it is put back, for the sake of simulators."""
    before = os.environ.get(_VISIBLE)
    if gpu is not None:
        os.environ[_VISIBLE] = gpu
    try:
        yield
    finally:
        if before is not None:
            os.environ[_VISIBLE] = before
        elif gpu is not None:
            del os.environ[_VISIBLE]
