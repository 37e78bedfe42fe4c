"""A config and flags -> the settings of a run, with the keys and defaults of its agent."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, field_validator

from exarl_lite import paths, references
from exarl_lite.agents import settings as shared
from exarl_lite.agents.algorithm import Agent, Algorithm, source_of, ways_to_act
from exarl_lite.agents.rules import EpsilonRules, NoiseRules
from exarl_lite.agents.table import BUILT_IN, algorithm_of, as_algorithm, find, presets_of
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.consistency import Rules, budget_conflicts
from exarl_lite.config.files import Config
from exarl_lite.config.foreign.other_meanings import OtherMeanings
from exarl_lite.config.resolve import AgentConfig, Resolved, resolve
from exarl_lite.config.settings import EnvLayout, Section, Settings, fixed_key
from exarl_lite.config.values import AUTO, as_written, one_of
from exarl_lite.errors import UsageError
from exarl_lite.models.request import ADDED_NOISE_ACTING, DISCRETE_ACTING, EPSILON_ACTING

FITTED_TO_ENV = frozenset({"envs_per_actor", "eval_interval", "rollout_length"})
_SHORTEST_ROLLOUT = 16
_BUILT_IN_SETTINGS = tuple(dict.fromkeys(x.settings for x in BUILT_IN.values() if x.settings))


class _WithNames(shared.AgentSettings):
    agent: Annotated[str, *one_of(*BUILT_IN, or_code=True)] = fixed_key(
        next(iter(BUILT_IN)),
        f"{', '.join(BUILT_IN)}, or your own as path/file.py:name. A2C is A3C under sync.",
    )


def configure(
    config: Path | Config | dict[str, Any] | None, overrides: Mapping[str, Any], ranks: int = 1
) -> Resolved:
    return resolve(config, overrides, settings_class(), _agent_config, ranks)


def fitted_to_env(settings: Settings, chosen: Set[str], layout: EnvLayout) -> Settings:
    """With the defaults that depend on how many copies or agents an env object has.

    A round of rollouts keeps its steps, and evaluation its share of the simulator's.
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
    """The agent's own envs_per_actor, for which its rollout_length is meant."""
    found, key = find(s.agent), "envs_per_actor"
    defaults = defaults_of(as_algorithm(found), s.model_type)
    defaults |= found.defaults if isinstance(found, Agent) else {}
    return int(defaults.get(key, Settings.model_fields[key].default))


def settings_class(own: type[BaseModel] | None = None, *, learns: bool = True) -> type[Settings]:
    """Every built-in agent's keys, so that one config serves them all, and `own` keys on top."""
    return _settings_class(None if own in _BUILT_IN_SETTINGS else own, learns)


@functools.cache
def _settings_class(own: type[BaseModel] | None, learns: bool) -> type[Settings]:
    bases: tuple[type, ...] = (*reversed(_BUILT_IN_SETTINGS), _WithNames)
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
    source = source_of(running)
    rules = [source.rules, OtherMeanings(_used_keys(running)), _AlgorithmRules(name, running)]
    if shared.EpsilonSettings in _exploration_sections(running):
        rules.append(EpsilonRules())
    if shared.NoiseSettings in _exploration_sections(running):
        rules.append(NoiseRules(adds_noise=ADDED_NOISE_ACTING in ways_to_act(running)))
    inherited = _model_of(given.warm_start) if given.warm_start else {}
    return AgentConfig(
        name,
        settings_class(named.settings, learns=source.learner is not None),
        lambda model_type: _inheriting(defaults_of(named, model_type), inherited),
        found.defaults if isinstance(found, Agent) else {},
        rules,
        discrete_only=all(way in DISCRETE_ACTING for way in ways_to_act(named)),
    )


def _model_of(warm_start: str) -> dict[str, Any]:
    """A policy's weights fit its own model and size of rewards, whatever the defaults are now."""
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


def _inheriting(defaults: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    if inherited and defaults.get("gamma") == AUTO:  # unless the policy has several, it has one
        defaults = {key: value for key, value in defaults.items() if key != "gamma"}
    return defaults | inherited


def defaults_of(algorithm: Algorithm, model_type: str) -> dict[str, Any]:
    own = algorithm.defaults(model_type) if callable(algorithm.defaults) else algorithm.defaults
    layers = *presets_of(algorithm, model_type).values(), own
    return {key: value for layer in layers for key, value in layer.items()}


def _exploration_sections(algorithm: Algorithm) -> list[type[Section]]:
    ways = ways_to_act(algorithm)
    has_noise = bool(algorithm.losses) and any(way not in DISCRETE_ACTING for way in ways)
    used: dict[type[Section], bool] = {
        shared.EpsilonSettings: EPSILON_ACTING in ways,
        shared.NoiseSettings: has_noise,
        shared.ReplayNoiseSettings: has_noise and not source_of(algorithm).on_policy,
        shared.AddedNoiseSettings: ADDED_NOISE_ACTING in ways,
    }
    return [section for section, is_used in used.items() if is_used]


def _used_keys(algorithm: Algorithm) -> set[str]:
    sections = [Settings, *source_of(algorithm).sections, algorithm.settings]
    sections += _exploration_sections(algorithm)
    return {key for section in sections if section for key in section.model_fields}


class _AlgorithmRules(Rules):
    def __init__(self, name: str, algorithm: Algorithm) -> None:
        self._name, self._algorithm = name, algorithm

    def conflicts(self, s: Settings) -> Iterator[str]:
        try:
            if self._algorithm.check is not None:
                self._algorithm.check(s)
        except ValueError as error:
            yield str(error)

    def without_effect(self, s: Settings) -> Iterator[tuple[str, Iterable[str]]]:
        used = _used_keys(self._algorithm)
        yield f"not used by {self._name}", type(s).model_fields.keys() - used
