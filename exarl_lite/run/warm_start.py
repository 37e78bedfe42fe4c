"""The saved policy from which a new run starts."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from exarl_lite import storage
from exarl_lite.agents.planning import plan_models
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.models import layout
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import CUSTOM_KINDS, Blueprint, ModelSpec
from exarl_lite.policy import policy_files


def read_policy(path: str) -> tuple[Blueprint, Snapshot]:
    try:
        return policy_files.load_policy(policy_files.find_policy(Path(path)))
    except UsageError as error:
        raise UsageError(f"warm_start: {error}") from None


def snapshot_for(spec: ModelSpec, theirs: ModelSpec, snapshot: Snapshot) -> Snapshot:
    """A policy of an earlier release has no ranges among its statistics. They start as unknown."""
    shapes, given = (
        spec.statistics_layout(),
        layout.views(theirs.statistics_layout(), snapshot.statistics),
    )
    blank = {name: np.zeros(shape) for name, shape in shapes.items()}
    return snapshot._replace(statistics=layout.flatten(shapes, blank | given))


def plan_new_models(
    settings: Settings, env: EnvDescription, actors: int = 1
) -> dict[str, ModelSpec]:
    """Those of a new run. With a warm start, the one that acts must be that policy's."""
    if (path := settings.warm_start) is None:
        return plan_models(settings, env, actors)
    theirs = read_policy(path)[0].spec
    specs = plan_models(settings, _match_env(env, theirs.env), actors, theirs)
    with naming_default_env(settings):
        return _match_specs(specs, theirs, path)


def _match_env(env: EnvDescription, theirs: EnvDescription) -> EnvDescription:
    """`env`, with the precision and the scale of actions that the policy's weights rely on."""
    if theirs.has_parts(env.own_parts):
        env = env._replace(parts=theirs.own_parts + env.parts[len(env.own_parts) :])
    return env._replace(actions=theirs.actions) if theirs.has_actions(env.actions) else env


def _match_specs(specs: dict[str, ModelSpec], theirs: ModelSpec, path: str) -> dict[str, ModelSpec]:
    acting, spec = next(iter(specs.items()))
    found, wanted = _outline(theirs), _outline(spec)
    for name in (*wanted, *found):
        if found.get(name) != wanted.get(name):
            raise UsageError(
                f"warm_start needs the same model, but {name} is {found.get(name, 'absent')} in "
                f"{path} and {wanted.get(name, 'absent')} here. Give that run's settings too: "
                "--config RUN --warm_start RUN."
            )
    return specs | {acting: spec._replace(seed=theirs.seed, soft_clip=theirs.soft_clip)}


def _outline(spec: ModelSpec) -> dict[str, object]:
    layers = {
        f"the layer {layer.name}": layer.kind if layer.kind in CUSTOM_KINDS else layer.options
        for layer in spec.layers()
        if layer.kind != "dropout"
    }
    return {
        "set_points": {x.name: x.target or x.value for x in spec.env.control.set_points},
        "action_rate_limit": spec.env.control.rate,
        "residual": spec.env.control.residual,
        "the observation space": spec.env.parts,
        "the action space": spec.env.actions,
        **storage.as_json(layers),
        "action_repeat": spec.env.action_repeat,
        "use_prev_action": spec.use_prev_action,
        "use_prev_reward": spec.use_prev_reward,
        "normalize_observations": spec.clip is not None,
        "value_rescaling": spec.value_rescaling,
        "the way to act": spec.acting,
        "the size of usual changes": "kept" if spec.tracks_changes else "absent",
    }
