"""Which GPUs this process may use, going by the variables that CUDA and ROCm document."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from exarl_lite.variables import set_to

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_DEVICES = Path("/dev")


def usable_gpus(
    num_gpus: int | None, variables: Mapping[str, str] = os.environ, devices: Path = _DEVICES
) -> list[str]:
    """Return names for `visible_gpu`. ROCR's list applies first, and the others index into it."""
    nvidia = [str(index) for index, _ in enumerate(devices.glob("nvidia[0-9]*"))]
    variable = next((x for x in ([_CUDA] if nvidia else [_HIP, _CUDA]) if x in variables), None)
    present = nvidia if variable is None else _listed(variables[variable])
    if _ROCR in variables and not nvidia:
        within = [str(index) for index, _ in enumerate(_listed(variables[_ROCR]))]
        present = list(itertools.takewhile(within.__contains__, present)) if variable else within
    return present[:num_gpus]


def _listed(text: str) -> list[str]:
    """An entry that names no device, such as -1, hides all that follow it."""
    names = (name.strip() for name in text.split(","))
    return list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, names))


@contextmanager
def visible_gpu(gpu: str | None) -> Iterator[None]:
    """The backends read these variables once. They are restored afterwards, for simulators."""
    names = [] if gpu is None else [_CUDA] + [_HIP] * bool({_HIP, _ROCR} & os.environ.keys())
    with set_to(dict.fromkeys(names, gpu or "")):
        yield
