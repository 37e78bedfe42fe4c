"""Which runs can share their compiled updates. See `backend/compiling.py`."""

from __future__ import annotations

from collections.abc import Mapping

from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.config.files import plain
from exarl_lite.config.sections import OutputSettings, StopSettings
from exarl_lite.learning.replicas import Replicas
from exarl_lite.models.spec import ModelSpec

# Built-in losses only compute with these settings, so they can take them as tensors.
COEFFICIENTS = (
    *("entropy_coefficient", "value_coefficient", "clip_range", "huber_delta", "temperature"),
)
# A compiled update takes these as arguments, or does not read them. Any other setting makes a run
# trace its update again. It is still not compiled again, unless the trace differs.
NOT_IN_THE_TRACE = frozenset(
    (
        *("seed", "seeds", "learning_rate", "critic_learning_rate", "tau"),
        *OutputSettings.model_fields,
        *StopSettings.model_fields,
    )
)


def runs_users_code(s: AgentSettings, specs: Mapping[str, ModelSpec]) -> bool:
    """Whether an update does. Nothing is known of what such code depends on."""
    return s.agent not in BUILT_IN or any(spec.custom_layers() for spec in specs.values())


def coefficients(s: AgentSettings, specs: Mapping[str, ModelSpec]) -> dict[str, float]:
    if runs_users_code(s, specs):
        return {}
    return {name: x for name in COEFFICIENTS if (x := getattr(s, name, None)) is not None}


def identity(s: AgentSettings, specs: Mapping[str, ModelSpec], replicas: Replicas) -> object:
    """All that decides what an update computes from its arguments, or None if that is unknown."""
    if runs_users_code(s, specs):
        return None
    left_out = NOT_IN_THE_TRACE | coefficients(s, specs).keys()
    settings = plain({name: value for name, value in s if name not in left_out})
    models = {name: spec._replace(seed=0) for name, spec in specs.items()}
    return settings, models, replicas.actor_counts
