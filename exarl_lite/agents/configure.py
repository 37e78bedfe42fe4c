"""Resolves a run's settings with the keys, presets and rules of its agent."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from exarl_lite import paths, references
from exarl_lite.agents import settings as shared
from exarl_lite.agents.algorithm import Agent, Algorithm, source_of, ways_to_act
from exarl_lite.agents.model_based.algorithm import MODEL
from exarl_lite.agents.offline.rules import OfflineRules
from exarl_lite.agents.rules import EpsilonRules, NoiseRules
from exarl_lite.agents.table import BUILT_IN, algorithm_of, as_algorithm, find, presets_of
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.consistency import NoEffect, Rules, budget_conflicts
from exarl_lite.config.foreign.other_meanings import OtherMeanings
from exarl_lite.config.resolve import AgentConfig, ConfigSource, Layers, Resolved, resolve
from exarl_lite.config.sections import Section
from exarl_lite.config.settings import EnvLayout, Settings
from exarl_lite.config.values import AUTO, as_written, one_of
from exarl_lite.errors import UsageError
from exarl_lite.models.request import ADDED_NOISE_ACTING, DISCRETE_ACTING, EPSILON_ACTING

FITTED_TO_ENV = frozenset({"envs_per_actor", "eval_interval", "rollout_length"})
_SHORTEST_ROLLOUT = 16
_BUILT_IN_SETTINGS = tuple(dict.fromkeys(x.settings for x in BUILT_IN.values() if x.settings))


class _WithAgent(shared.AgentSettings):
    agent: Annotated[str, *one_of(*BUILT_IN, or_code=True)] = Field(
        next(iter(BUILT_IN)),
        description=f"The algorithm: {', '.join(BUILT_IN)} or your own file.py:name. Start with "
        "ModelBased for continuous actions if steps are costly, SAC if they are cheap, and DQN "
        "for discrete actions.",
        frozen=True,
    )


def configure(config: ConfigSource, overrides: Mapping[str, Any], ranks: int = 1) -> Resolved:
    return resolve(config, overrides, settings_class(), _agent_config, ranks)


def fitted_to_env(settings: Settings, chosen: Set[str], layout: EnvLayout) -> Settings:
    """Derives the defaults that depend on how many copies or agents an env object has.

    A round of rollouts and an evaluation then take the same share of steps as with single envs.
    """
    if not layout.one_per_actor:
        return settings
    s = shared.agent_settings(settings)
    envs = s.envs_per_actor if "envs_per_actor" in chosen else 1
    fitted = {"envs_per_actor": envs}
    per_episode = layout.rows / min(layout.copies, s.eval_episodes or 1)
    fitted["eval_interval"] = round(s.eval_interval * per_episode)
    if shared.MinibatchSettings in source_of(algorithm_of(s)).sections:
        per_round = s.rollout_length * max(envs, _usual_envs(s))
        steps = max(_SHORTEST_ROLLOUT, per_round / (envs * layout.rows))
        sequence = s.sequence_length or 1
        fitted["rollout_length"] = math.ceil(steps / sequence) * sequence
    changes = {key: value for key, value in fitted.items() if key not in chosen}
    settings = settings.with_layout(layout).model_copy(update=changes)
    for message in budget_conflicts(settings):
        raise UsageError(message)
    return settings


def _usual_envs(s: Settings) -> int:
    """The agent's default envs_per_actor, for which its rollout_length was chosen."""
    found = find(s.agent)
    layers = list(_default_layers(as_algorithm(found), s.agent, s.model_type).values())
    layers += [found.defaults] if isinstance(found, Agent) else []
    return int(_last_value(layers, "envs_per_actor"))


def settings_class(own: type[BaseModel] | None = None, *, learns: bool = True) -> type[Settings]:
    """A class with the `own` keys and every built-in agent's, so one config serves all agents."""
    return _settings_class(None if own in _BUILT_IN_SETTINGS else own, learns)


@functools.cache
def _settings_class(own: type[BaseModel] | None, learns: bool) -> type[Settings]:
    bases: tuple[type, ...] = (*reversed(_BUILT_IN_SETTINGS), _WithAgent)
    body = {
        "__module__": __name__,
        "model_config": Section.model_config | {"populate_by_name": True},
        "learns": learns,
    }
    if own is not None and own.model_fields:
        bases = own, *bases
        body["_as_written"] = field_validator(*own.model_fields, mode="wrap")(as_written)
    return type("Settings", bases, body)


def _agent_config(given: Settings) -> AgentConfig:
    if given.load_env_path is not None and paths.absolute(given.load_env_path).is_dir():
        references.add_search_folder(given.load_env_path, "load_env_path")
    if given.agent not in BUILT_IN:  # its file may import Keras
        choose_backend(given.backend, verbose=given.verbose)
    found = find(given.agent)
    named, running = as_algorithm(found), algorithm_of(given)
    name = found.based_on if isinstance(found, Agent) else Path(given.agent).name
    source, sections = source_of(running), _used_sections(running)
    used = {key for section in sections for key in section.model_fields}
    rules = [source.rules, OtherMeanings(used), _AlgorithmRules(name, running, used)]
    rules.append(OfflineRules(learns_model=source.learns_model and MODEL in running.losses))
    if shared.EpsilonSettings in sections:
        rules.append(EpsilonRules())
    if shared.NoiseSettings in sections:
        rules.append(NoiseRules(adds_noise=shared.AddedNoiseSettings in sections))
    inherited = _settings_of_policy(given.warm_start) if given.warm_start else {}
    return AgentConfig(
        settings_class(named.settings, learns=running.data != "none"),
        lambda model_type: _with_inherited(_default_layers(named, name, model_type), inherited),
        found.defaults if isinstance(found, Agent) else {},
        rules,
        discrete_only=all(way in DISCRETE_ACTING for way in ways_to_act(named)),
    )


def _settings_of_policy(warm_start: str) -> dict[str, Any]:
    """The model and the size of rewards that a policy's weights were trained with."""
    from exarl_lite.models import layout  # these import NumPy
    from exarl_lite.models.factory import settings_of_spec
    from exarl_lite.models.spec import REWARD_SCALE
    from exarl_lite.policy import policy_files

    try:
        blueprint, snapshot = policy_files.load_policy(policy_files.find_policy(Path(warm_start)))
    except UsageError:  # a new run reports it, and a resumed one no longer needs the folder
        return {}
    statistics = layout.views(blueprint.spec.statistics_layout(), snapshot.statistics)
    scale, unit = float(statistics[REWARD_SCALE]), float(statistics["previous_reward/scale"])
    rewards: dict[str, Any] = {"reward_size": float(f"{scale / unit:.5g}")}
    if scale == unit == 1:
        rewards = {"normalize_rewards": False} if snapshot.version else {}
    return settings_of_spec(blueprint.spec) | rewards


def _with_inherited(layers: Layers, inherited: dict[str, Any]) -> Layers:
    if inherited and _last_value(layers.values(), "gamma") == AUTO:
        # auto suits only a policy that learned several discounts, and `inherited` then has it.
        inherited = {"gamma": Settings.model_fields["gamma"].default} | inherited
    return layers | {"the warm_start's policy": inherited}


def _default_layers(algorithm: Algorithm, name: str, model_type: str) -> Layers:
    layers: Layers = {
        f"preset {x}": values for x, values in presets_of(algorithm, model_type).items()
    }
    own = algorithm.defaults(model_type) if callable(algorithm.defaults) else algorithm.defaults
    return layers | {f"default for {name}": own}


def _last_value(layers: Iterable[Mapping[str, Any]], key: str) -> Any:
    return [Settings.model_fields[key].default, *(x[key] for x in layers if key in x)][-1]


def _used_sections(algorithm: Algorithm) -> list[type[BaseModel]]:
    ways, source = ways_to_act(algorithm), source_of(algorithm)
    has_noise = bool(algorithm.losses) and any(way not in DISCRETE_ACTING for way in ways)
    exploration: dict[type[Section], bool] = {
        shared.EpsilonSettings: EPSILON_ACTING in ways,
        shared.NoiseSettings: has_noise,
        shared.ReplayNoiseSettings: has_noise and not source.on_policy,
        shared.AddedNoiseSettings: ADDED_NOISE_ACTING in ways,
    }
    used = (section for section, is_used in exploration.items() if is_used)
    return [Settings, *source.sections, algorithm.settings or Section, *used]


class _AlgorithmRules(Rules):
    def __init__(self, name: str, algorithm: Algorithm, used: Set[str]) -> None:
        self._name, self._algorithm, self._used = name, algorithm, used

    def conflicts(self, s: Settings) -> Iterator[str]:
        try:
            if self._algorithm.check is not None:
                self._algorithm.check(s)
        except ValueError as error:
            yield str(error)

    def without_effect(self, s: Settings) -> Iterator[NoEffect]:
        yield f"not used by {self._name}", type(s).model_fields.keys() - self._used
