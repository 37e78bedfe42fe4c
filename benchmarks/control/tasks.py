"""The runs behind the table of limits, and what is measured on each one's saved policy.

Everything here plays through the public `Policy`, on episodes that no run has seen.
"""

from __future__ import annotations

import csv
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import exarl_lite
from exarl_lite import references
from exarl_lite.trajectory import Array

PROCESS, PLANTS, EXAMPLE = (
    "../shared/cases/process.py",
    "benchmarks.process_envs",
    "examples/reactor.py",
)
EPISODES, EPISODES_OF_A_CASE, _FIRST_SEED = 100, 20, 1000
_RUNAWAY = 350.0  # kelvin. The CSTR works at 320 to 335, and ignites to over 400
_SETTLED_SHARE = 0.25  # of the steps with one set point
_STEPS_TO_HAND_BACK = 10
_LOAD = -0.5  # volts, on each pump of the four tanks

Figures = dict[str, float]


class Plant(NamedTuple):
    source: str
    env: str
    controller: str  # the tuned PI
    stretch: int  # the steps with one set point

    def make(self, **kwargs: Any) -> Any:
        return self.load(self.env)(**kwargs)

    def load(self, name: str) -> Any:
        return references.load(f"{self.source}:{name}", "env")

    def pi(self) -> Any:
        return self.load(self.controller)()


class Episode(NamedTuple):
    cost: float
    observations: Array  # after each step
    actions: Array
    infos: list[dict[str, Any]]
    unfamiliar: float  # the share of its steps

    def info(self, key: str) -> Array:
        return np.array([x[key] for x in self.infos])


def play(env: Any, controller: Any, episodes: int = EPISODES, load: float = 0) -> list[Episode]:
    """The plant gets each action plus the `load`."""
    return [_episode(env, controller, _FIRST_SEED + i, load) for i in range(episodes)]


def _episode(env: Any, controller: Any, seed: int, load: float) -> Episode:
    (observation, info), reward, steps = env.reset(seed=seed), 0.0, []
    controller.reset()
    if "initial_action" in info and hasattr(controller, "applied"):
        controller.applied(info["initial_action"])
    while True:
        asked = controller.act(observation, reward=reward)
        action = np.clip(asked, env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, info = env.step(action + load)
        steps.append((reward, observation, action, info, getattr(controller, "unfamiliar", False)))
        if terminated or truncated:
            rewards, observations, actions, infos, flags = map(list, zip(*steps, strict=True))
            return Episode(
                -sum(rewards), *map(np.array, (observations, actions)), infos, np.mean(flags)
            )


class FallBack:
    """The tutorial's way to hand over between a policy and a PI controller."""

    def __init__(self, policy: exarl_lite.Policy, pi: Any, space: Any) -> None:
        self._policy, self._pi, self._space = policy, pi, space

    def reset(self) -> None:
        self._policy.reset()
        self._pi.reset()
        self._wait, self._bump, self._action = 0, 0.0, None

    def act(self, observation: Array, reward: float) -> Array:
        own, waited = self._policy.act(observation, reward=reward), self._wait > 0
        self._wait = _STEPS_TO_HAND_BACK if self._policy.unfamiliar else max(self._wait - 1, 0)
        other = self._pi.act(observation, reward)
        wanted = other if self._wait else own
        if self._action is not None:
            self._bump = (self._bump if waited == (self._wait > 0) else self._action - wanted) / 2
        self._action = np.clip(wanted + self._bump, self._space.low, self._space.high)
        self._policy.applied(self._action)
        return self._action


class Corrected:
    """A residual policy with its teacher."""

    def __init__(self, policy: exarl_lite.Policy, teacher: Callable[[Array], Any]) -> None:
        self.reset, self._policy, self._teacher = policy.reset, policy, teacher

    def act(self, observation: Array, reward: float) -> Any:
        return self._policy.act(observation, reward=reward, base_action=self._teacher(observation))


def _cost(episodes: list[Episode]) -> float:
    return float(np.mean([x.cost for x in episodes]))


def _runaways(episodes: list[Episode]) -> int:
    return sum(not x.observations[:, 1].max() < _RUNAWAY for x in episodes)


def _settled(plant: Plant, values: Array) -> Array:
    return values[np.arange(len(values)) % plant.stretch >= (1 - _SETTLED_SHARE) * plant.stretch]


def _change(plant: Plant, episodes: list[Episode]) -> float:
    changes = (abs(np.diff(x.actions, axis=0, prepend=np.nan)) for x in episodes)
    return float(np.concatenate([_settled(plant, x) for x in changes]).mean())


def _beside_pi(plant: Plant, policy: exarl_lite.Policy) -> tuple[Figures, list[list[Episode]]]:
    own, other = both = [play(plant.make(), x) for x in (policy, plant.pi())]
    change = _change(plant, own) / _change(plant, other)
    return {"cost": _cost(own) / _cost(other), "change": change}, both


def steady(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    """Costs and changes of action are multiples of the PI's, here and below."""
    return _beside_pi(plant, policy)[0]


def falling_back(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    figures, (own, _) = _beside_pi(plant, policy)
    env = plant.make(shift={"UA": 0.8})
    both = FallBack(policy, plant.pi(), env.action_space)
    for name, controller in {"runaways": both, "alone": policy, "pi_runaways": plant.pi()}.items():
        figures[name] = _runaways(play(env, controller, EPISODES_OF_A_CASE))
    policy.reset()
    flags = []
    for observation in own[0].observations:
        policy.act(observation * [1, 0, 1])
        flags.append(policy.unfamiliar)
    figures["unfamiliar"] = np.mean([x.unfamiliar for x in own])
    return figures | {"missed_dead": 1 - np.mean(flags)}


def at_corners(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    figures = {"runaways": 0.0, "avoidable": 0.0, "pi_runaways": 0.0}
    coldest = SimpleNamespace(reset=lambda: None, act=lambda *_, **__: env.action_space.low)
    for heat, rate in itertools.product((0.8, 1.2), repeat=2):
        env = plant.make(shift={"UA": heat, "k0": rate})
        own, other, cold = (play(env, x, EPISODES_OF_A_CASE) for x in (policy, plant.pi(), coldest))
        figures["avoidable"] += _runaways(
            [x for x, y in zip(own, cold, strict=True) if not _runaways([y])]
        )
        figures[f"cost at {heat}, {rate}"] = _cost(own) / _cost(other)
        figures["runaways"] += _runaways(own)
        figures["pi_runaways"] += _runaways(other)
    return figures | {"cost": max(x for name, x in figures.items() if name.startswith("cost"))}


def within_limit(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    figures, (own, _) = _beside_pi(plant, policy)
    ((name, limit),) = json.loads((run_dir / "config.json").read_text())["limits"].items()
    in_training = json.loads((run_dir / "summary.json").read_text())["violations"][name]
    broken = np.mean([x.info(name) > limit["max"] for x in own])
    return figures | {"broken": broken, "in_training": in_training}


def without_offset(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    """Under the load, each set point lasts ten times as long as in training."""
    figures, both = _beside_pi(plant, policy)
    own, other = (np.mean([_settled(plant, x.info("abs_error")) for x in own]) for own in both)
    long = plant._replace(stretch=10 * plant.stretch)
    for name, controller in {"under_load": policy, "pi_under_load": plant.pi()}.items():
        episodes = play(plant.make(segment=long.stretch), controller, EPISODES_OF_A_CASE, _LOAD)
        error, step = np.mean(list(_last_errors(long, episodes)), axis=0)
        figures[name] = error / step
    return figures | {"offset": own / other}


def _last_errors(plant: Plant, episodes: list[Episode]) -> Iterator[tuple[float, float]]:
    """The size of each loop's true error at the end, and that of the last step in its set point."""
    for episode, loop in itertools.product(episodes, range(2)):
        set_points = episode.observations[:, loop - 2]
        error = episode.info(f"e{loop}")[-plant.stretch // 10 :].mean()
        yield abs(error), abs(set_points[-1] - set_points[-plant.stretch - 2])


def correcting(plant: Plant, policy: exarl_lite.Policy, run_dir: Path) -> Figures:
    teacher = plant.load("p_controller")
    alone = plant.load("PI")(teacher.__defaults__[0], 0, 0)
    own, other = (play(plant.make(), x) for x in (Corrected(policy, teacher), alone))
    with (run_dir / "episodes.csv").open(newline="") as file:
        trips = sum(float(x["info/tripped"]) > 0 for x in csv.DictReader(file))
    return {"cost": _cost(own) / _cost(other), "trips": trips}


class Task(NamedTuple):
    plant: Plant
    measure: Callable[[Plant, exarl_lite.Policy, Path], Figures]
    settings: dict[str, Any]


def _modelled(plant: Plant, measure: Any, teacher: str = "", **more: Any) -> Task:
    given = {"agent": "ModelBased", "teacher": f"{plant.source}:{teacher or plant.controller}"}
    return Task(plant, measure, given | {"step_budget": 3000} | more)


def _sac(plant: Plant, **more: Any) -> Task:
    return Task(plant, within_limit, {"agent": "SAC", "step_budget": 20_000} | more)


CSTR, TANKS = Plant(PROCESS, "cstr", "CstrPI", 20), Plant(PROCESS, "four_tank", "TankPI", 20)
LIMITED = Plant(PROCESS, "cstr_limited", "LimitedPI", 20)
FURNACE, REACTOR = Plant(PLANTS, "Furnace", "FurnacePI", 30), Plant(EXAMPLE, "Reactor", "PI", 100)
_COOL: dict[str, Any] = {"limits": {"T": {"max": 326.5}}, "action_rate_limit": 1}
_WALL: dict[str, Any] = {"limits": {"wall": {"max": 600}}}
_CLOSE: dict[str, Any] = {"limits": {"error_kelvin": {"max": 3}}}
_LEVELS = {"observation.2": "observation.4", "observation.3": "observation.5"}
TASKS = {
    "cstr": _modelled(CSTR, falling_back),
    "ranges": _modelled(
        CSTR, at_corners, env_ranges={f"shift.{x}": [0.8, 1.2] for x in ("UA", "k0")}
    ),
    "limited": _modelled(LIMITED, within_limit, **_COOL),
    "limited-SAC": _sac(LIMITED, **_COOL),
    "furnace": _modelled(FURNACE, within_limit, **_WALL),
    "furnace-SAC": _sac(FURNACE, **_WALL),
    "trips-SAC": _sac(REACTOR, model_type="LSTM", **_CLOSE),
    "set-points": _modelled(TANKS, without_offset, set_points=_LEVELS),
    "residual": _modelled(REACTOR, correcting, "p_controller", residual=0.2),
    "reactor": _modelled(REACTOR, steady, "p_controller"),
    "reactor-rough": _modelled(REACTOR, steady, "p_controller", action_smoothing=0),
    "cstr-rough": _modelled(CSTR, steady, action_smoothing=0),
    "tanks": _modelled(TANKS, steady),
    "tanks-rough": _modelled(TANKS, steady, action_smoothing=0),
}
