"""Refuses a model or a batch that cannot fit in memory, before anything of its size is made.

The sizes are lower bounds, so nothing that would have fitted is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from exarl_lite.agents.schedule import schedule_of, windows_of
from exarl_lite.agents.settings import STEPS_PER_SEQUENCE, agent_settings
from exarl_lite.backend.gpus import usable_gpus
from exarl_lite.config.cores import CORES_BY_KIND
from exarl_lite.config.settings import Settings
from exarl_lite.data.buffers.ram import machine_bytes
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import LayerSpec, ModelSpec

_FLOAT = 4
_COPIES_OF_WEIGHTS = 6  # Keras's own, the learner's, Adam's two means, the gradient and the update
_OTHER_BYTES_PER_STEP = 24  # its action, reward, flags and place


@dataclass
class _Size:
    parameters: int = 0
    activations: int = 0  # of one step

    def add(self, layers: Iterable[LayerSpec], shape: tuple[int, ...]) -> int:
        """Returns the width of their output."""
        for kind, _, options in layers:
            if kind == "permute":
                shape = tuple(shape[axis - 1] for axis in options["order"])
            elif kind == "reshape":
                shape = tuple(options["shape"])
            elif kind == "conv":
                kernel, filters = options["kernel"], options["filters"]
                self.parameters += kernel**2 * shape[-1] * filters
                shape = (*((x - kernel) // options["stride"] + 1 for x in shape[:2]), filters)
            elif "units" in options:
                units, recurs = options["units"], kind in (*CORES_BY_KIND, "window_lstm")
                if kind not in ("constant", "custom_core"):
                    self.parameters += units * (shape[-1] + 3 * units * recurs)
                self.activations += min(options.get("memory", 0), STEPS_PER_SEQUENCE)
                shape = (units,)
            self.activations += math.prod(shape) * (kind not in ("permute", "reshape"))
        return math.prod(shape)


def _size(specs: Iterable[ModelSpec]) -> _Size:
    size = _Size()
    for spec in specs:
        pairs = zip(spec.encoders, spec.env.parts, strict=True)
        width = sum(size.add(x.layers, (sum(p.sizes),) if p.sizes else p.shape) for x, p in pairs)
        width = size.add((*spec.dense, *spec.trunk), (1 if spec.custom_model else width,))
        for layers in spec.heads.values():
            size.add(layers, (width,))
    return size


def most_env_steps(settings: Settings) -> int | None:
    """The most env steps that total_steps and step_budget allow the whole run."""
    budget = settings.step_budget
    limits = settings.total_steps, budget and settings.env_steps_in(budget)
    return min(filter(None, limits), default=None)


def refuse_too_large(settings: Settings, specs: Mapping[str, ModelSpec], actors: int) -> None:
    s = agent_settings(settings)
    if not s.learns:
        return
    size, parts = _size(specs.values()), next(iter(specs.values())).env.parts
    on_gpu = bool(usable_gpus(s.num_gpus))  # whose memory is not known here
    step_bytes = sum(x.size * np.dtype(x.dtype).itemsize for x in parts) + _OTHER_BYTES_PER_STEP
    if schedule_of(s).replays:
        length = STEPS_PER_SEQUENCE
        if s.sequence_length is not None:
            length = windows_of(s).burn_in + s.sequence_length
        learned = s.batch_size * length // s.learner_procs
        held = 2 * learned * s.update_block
        keys = "batch_size, update_block or the sequences' length"
    else:
        rollouts = actors // s.learner_procs if s.workflow == "sync" else 1
        held = s.rows_per_actor * s.rollout_length * max(1, rollouts)
        learned, keys = min(s.batch_size, held), "rollout_length, envs_per_actor or batch_size"
    model = size.parameters * _FLOAT * (2 if on_gpu else _COPIES_OF_WEIGHTS)
    batch = held * step_bytes + (0 if on_gpu else learned * size.activations * _FLOAT)
    if model + batch > (available := machine_bytes()):
        cause = f"An update of {learned:,} steps"
        if model > batch:
            cause = f"A model of {size.parameters:,} weights"
            keys = "dense, lstm_layers or head_dense"
        raise UsageError(
            f"{cause} needs at least {(model + batch) / 2**30:,.1f} GiB, but this machine has "
            f"{available / 2**30:,.1f} GiB. Lower {keys}."
        )
