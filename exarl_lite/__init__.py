"""Reinforcement learning with memory, from a laptop to a cluster.

The names below are the whole public interface. They load on first use, so that importing the
package starts nothing and thread settings can still be made before NumPy and TensorFlow load.
"""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exarl_lite.agents.algorithm import Agent, Algorithm, Loss
    from exarl_lite.agents.table import built_in
    from exarl_lite.envs.fmu.env import FMU
    from exarl_lite.envs.solver.env import Solver
    from exarl_lite.errors import RunError, UsageError
    from exarl_lite.models.request import Head, Network
    from exarl_lite.policy.policy import Decision, Policy
    from exarl_lite.run.api import TrainResult, resume, train
    from exarl_lite.run.output.callbacks import Event
    from exarl_lite.tools.surrogate.env import Surrogate

__all__ = [
    "FMU",
    "Agent",
    "Algorithm",
    "Decision",
    "Event",
    "Head",
    "Loss",
    "Network",
    "Policy",
    "RunError",
    "Solver",
    "Surrogate",
    "TrainResult",
    "UsageError",
    "built_in",
    "resume",
    "train",
]
__version__ = "0.3.0"
IMPORTED_AT = time.time()  # for the cache of compiled programs; not public

_HOMES = {
    "Agent": "agents.algorithm",
    "Algorithm": "agents.algorithm",
    "Decision": "policy.policy",
    "Event": "run.output.callbacks",
    "FMU": "envs.fmu.env",
    "Head": "models.request",
    "Loss": "agents.algorithm",
    "Network": "models.request",
    "Policy": "policy.policy",
    "RunError": "errors",
    "Solver": "envs.solver.env",
    "Surrogate": "tools.surrogate.env",
    "TrainResult": "run.api",
    "UsageError": "errors",
    "built_in": "agents.table",
    "resume": "run.api",
    "train": "run.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
