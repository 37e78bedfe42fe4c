"""Gives each learner one GPU of its node."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from exarl_lite.backend import gpus
from exarl_lite.backend.startup import start_keras
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.workflows.mpi.world import World


def start_learners_keras(settings: Settings, world: World) -> None:
    gpu = gpu_for(world.node_rank, settings.num_gpus, os.environ, Path("/dev"))
    with gpus.visible_gpu(gpu):
        start_keras(world.learners_threads(settings.learner_procs), use_gpu=settings.num_gpus != 0)
    from exarl_lite.backend import interface as backend

    if world.rank == 0 and backend.gpu_name() is None and settings.num_gpus:
        why = (
            "this machine has no GPU that this process may use"
            if gpu is None
            else f"{settings.backend} cannot use this machine's GPU (is its CUDA build installed?)"
        )
        tell(f"num_gpus is {settings.num_gpus}, but {why}. Learning runs on the CPU.")
    if world.rank == 0 and settings.num_gpus == 0 and backend.gpu_name() is not None:
        tell(
            f"num_gpus is 0, but {settings.backend} has started on a GPU in this process already, "
            "and cannot leave it. Start a new process."
        )


def gpu_for(
    node_rank: int, num_gpus: int | None, variables: Mapping[str, str], devices: Path
) -> str | None:
    """On each node, the learners are the first ranks."""
    usable = gpus.usable_gpus(num_gpus, variables, devices)
    return usable[node_rank % len(usable)] if usable else None
