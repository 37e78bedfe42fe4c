"""The rows of the learning tables."""

from __future__ import annotations

from typing import Any, NamedTuple

NO_VELOCITY = "examples/no_velocity.py:make"


class Task(NamedTuple):
    title: str
    env: str
    mark: float | None  # None: the config's baseline, or else a figure that is only reported
    # A run stops at this target_return, a little above the mark, so that a lucky evaluation does
    # not end it with a policy that then falls short on the fresh episodes which decide.
    stop_at: float | None = None
    eval_episodes: int | None = None
    times_baseline: float = 1  # the mark, where that is the baseline's return
    controller: str | None = None  # the baseline, in place of a config's
    rival: str | None = None  # sets the mark, where that is not the controller that teaches
    published: float | None = None
    at_random: float | None = None  # the mean return of random play
    fresh_episodes: int | None = None  # if the usual number would leave the score to chance


class Row(NamedTuple):
    number: int
    task: Task
    agent: str
    budget: int  # env steps
    model_type: str | None = None  # None: the agent's default
    config: str | None = None  # in examples/
    ranks: int = 1
    workflow: str = "sync"
    must_fail: bool = False
    flags: tuple[tuple[str, object], ...] = ()
    counts_evaluation: bool = False  # the budget is a step_budget
    seeds: int = 5
    needs: int | None = None  # how many seeds must reach the mark; None: most
    start: str | None = None  # "teacher" or "demonstrations", from the task's controller

    @property
    def label(self) -> str:
        layout = f"{self.ranks} ranks {self.workflow}" if self.ranks > 1 else None
        return ", ".join(filter(None, (self.agent, self.model_type, layout, self.start)))

    @property
    def name(self) -> str:
        return f"{self.number}-{self.label}".replace(", ", "-").replace(" ", "-")


def _popgym(name: str, mark: float, stop_at: float, episodes: int = 20) -> Task:
    return Task(f"POPGym {name}", f"popgym:popgym-{name}-v0", mark, stop_at, episodes)


CARTPOLE = Task("CartPole-v1", "CartPole-v1", 475, 495, 20)
HIDDEN = Task("CartPole-v1 without velocities", NO_VELOCITY, 475, 495, 20)
ACROBOT = Task("Acrobot-v1", "Acrobot-v1", -90, -84, 20)
PREVIOUS = _popgym("RepeatPreviousEasy", 0.98, 0.99)
_PPO_STEPS = 49 * 2048  # whole rounds
_TOGETHER = Task("2 valves together", "benchmarks.choices.envs:valves_together", 0.7, 0.99, 20)
_APART = Task("4 valves apart", "benchmarks.choices.envs:valves_apart", 0.8, 0.99, 20)

CLASSIC = (
    *(Row(1, CARTPOLE, agent, 50_000) for agent in ("DQN", "R2D2", "PPO")),
    *(Row(2, CARTPOLE, "A3C", 150_000, model) for model in ("MLP", "LSTM")),
    *(Row(2, CARTPOLE, "A3C", 150_000, m, ranks=3, workflow="async") for m in ("MLP", "LSTM")),
    Row(3, HIDDEN, "R2D2", 50_000, needs=5),
    Row(3, HIDDEN, "PPO", 50_000, "LSTM"),
    Row(4, HIDDEN, "A3C", 400_000, "LSTM"),
    Row(4, HIDDEN, "A3C", 400_000, "MLP", must_fail=True),
    Row(5, ACROBOT, "DQN", 100_000),
    Row(5, ACROBOT, "A3C", 300_000),
    Row(6, PREVIOUS, "R2D2", 150_000),
    Row(7, _popgym("RepeatFirstEasy", 0.98, 0.995, 40), "R2D2", 200_000),
    Row(
        8,
        Task("LunarLander-v3", "LunarLander-v3", 200, 225, 10),
        "DQN",
        200_000,
        config="lunar_lander.json",
    ),
    Row(9, Task("MountainCar-v0", "MountainCar-v0", -110, -106, 20), "DQN", 150_000),
    Row(10, Task("Pendulum-v1", "Pendulum-v1", -200, -170, 20), "PPO", 150_000),
    Row(11, _popgym("CountRecallEasy", 0.8, 0.84), "R2D2", 500_000, config="count_recall.json"),
    Row(12, PREVIOUS, "R2D2", 150_000, config="repeat_previous.json", ranks=2),
    Row(12, PREVIOUS, "R2D2", 150_000, config="repeat_previous.json", ranks=9),
    Row(13, _popgym("RepeatPreviousMedium", 0.8, 0.85, 10), "R2D2", 1_000_000, "Attention"),
    Row(53, Task(f"{HIDDEN.title}, the last weights", NO_VELOCITY, 400, None, 0), "R2D2", 100_000),
    *(Row(73, _TOGETHER, x, steps, seeds=3) for x, steps in (("DQN", 20_000), ("PPO", _PPO_STEPS))),
    *(Row(74, _APART, x, steps, seeds=3) for x, steps in (("DQN", 20_000), ("PPO", _PPO_STEPS))),
)

PENDULUM = Task("Pendulum-v1", "Pendulum-v1", -200)
HIDDEN_PENDULUM = Task("Pendulum-v1 without velocity", "examples/no_velocity.py:pendulum", -200)
MOUNTAIN = Task("MountainCarContinuous-v0", "MountainCarContinuous-v0", 90, 93)
LANDER = Task("LunarLanderContinuous-v3", "LunarLanderContinuous-v3", 200, 235)


def _example(number: int, title: str, name: str, kind: str) -> Row:
    task = Task(title, f"examples/{name}.py:{kind}", None)
    return Row(number, task, "SAC", 20_000, "LSTM", f"{name}.json", counts_evaluation=True, needs=4)


def _mujoco(number: int, env: str) -> Row:
    return Row(number, Task(env, env, None), "SAC", 100_000, config="mujoco.json", seeds=1)


CONTINUOUS = (
    Row(14, PENDULUM, "SAC", 4000),
    Row(14, PENDULUM, "TD3", 10_000),
    Row(15, HIDDEN_PENDULUM, "SAC", 15_000, "LSTM", needs=5),
    Row(16, HIDDEN_PENDULUM._replace(mark=-250), "PPO", 100_000, "LSTM"),
    _example(17, "the reactor", "reactor", "Reactor"),
    _example(18, "Kuramoto-Sivashinsky", "kuramoto_sivashinsky", "KuramotoSivashinsky"),
    Row(19, MOUNTAIN, "SAC", 50_000, flags=(("noise_correlation", 0.95),)),
    Row(20, LANDER, "SAC", 60_000, seeds=3),
    _mujoco(21, "HalfCheetah-v4"),
    _mujoco(22, "Hopper-v4"),
)
RING = Task("a ring of 8 cells", "examples/ring.py:Ring", None, times_baseline=3)
COPIES = Task("256 copies of NumPy CartPole", "gymnasium:make_vec", 475, 495, 20)
SPREAD = Task("MPE2's simple_spread", "mpe2.simple_spread_v4:parallel_env", -22)
MANY = (
    Row(23, RING, "SAC", 3000, config="ring.json", counts_evaluation=True, seeds=3),
    Row(24, COPIES, "PPO", 300_000, config="vector_cartpole.json", seeds=3),
    Row(25, SPREAD, "PPO", 300_000, config="simple_spread.json", seeds=3),
)


def _plant(title: str, file: str, kind: str) -> Task:
    return Task(title, f"examples/{file}:{kind}", None, controller=f"examples/{file}:p_controller")


def _taught(number: int, task: Task, times: float, agent: str, budget: int, start: str) -> Row:
    task = task._replace(times_baseline=times)
    return Row(number, task, agent, budget, "LSTM", counts_evaluation=True, seeds=3, start=start)


def _race(number: int, task: Task, mark: float, stop_at: float) -> tuple[Row, Row]:
    """The mark is 0.75 of the controller's mean return, over 500 episodes."""
    task = task._replace(mark=mark, stop_at=stop_at, eval_episodes=20)
    row = Row(number, task, "SAC", 20_000, "LSTM", flags=(("eval_interval", 500),), seeds=3)
    return row._replace(start="teacher"), row


REACTOR = _plant("the reactor", "reactor.py", "Reactor")
FLOW = _plant("Kuramoto-Sivashinsky", "kuramoto_sivashinsky.py", "KuramotoSivashinsky")
LANDING = Task("LunarLander-v3", "LunarLander-v3", 200, controller="examples/controllers.py:land")
TAUGHT = (
    *(_taught(26, REACTOR, 1.1, agent, 4000, "teacher") for agent in ("SAC", "PPO")),
    *(_taught(27, FLOW, 1.1, agent, 4000, "teacher") for agent in ("SAC", "PPO")),
    _taught(28, REACTOR, 0.75, "SAC", 20_000, "teacher"),
    _taught(29, FLOW, 0.75, "SAC", 20_000, "teacher"),
    *_race(30, REACTOR, -2.07, -1.85),
    *_race(31, FLOW, -63.8, -61),
    _taught(32, REACTOR, 1.2, "SAC", 2000, "demonstrations"),
    _taught(33, FLOW, 1.2, "SAC", 2000, "demonstrations"),
    Row(34, LANDING, "DQN", 20_000, seeds=3, start="teacher"),
)
RECORDED_EPISODES = 50

# POPGym's Easy tasks: the best of 13 models (Morad et al., 2023, table 3), and random play.
_EASY = {
    "Autoencode": (-0.283, -0.50),
    "Battleship": (-0.226, -0.47),
    "Concentration": (0.253, -0.18),
    "CountRecall": (0.509, -0.93),
    "HigherLower": (0.529, 0.01),
    "MineSweeper": (0.693, -0.16),
    "MultiarmedBandit": (0.631, 0.01),
    "NoisyPositionOnlyCartPole": (0.995, 0.12),
    "NoisyPositionOnlyPendulum": (0.894, 0.30),
    "PositionOnlyCartPole": (1, 0.12),
    "PositionOnlyPendulum": (0.913, 0.30),
    "RepeatFirst": (1, -0.49),
    "RepeatPrevious": (1, -0.52),
}
# One mine turns a win into a loss, so a few episodes can neither stop a run nor score it.
_LUCKY = {"stop_at": None, "fresh_episodes": 1000}
_UNLIKE_THE_REST = {"Battleship": {"mark": 0, "stop_at": 0.1}, "MineSweeper": _LUCKY}
_ONE_COMMAND = (("eval_actions", "auto"), ("eval_interval", 10_000), ("time_limit", 780))


def _with_memory(number: int, task: Task, model: str = "Memory", **more: Any) -> Row:
    agent = "SAC" if "Pendulum" in task.title else "R2D2"
    row = Row(number, task._replace(eval_episodes=40), agent, 500_000, model, seeds=3)
    return row._replace(flags=_ONE_COMMAND, **more)


def _easy(name: str, published: float, at_random: float) -> Task:
    task = _popgym(f"{name}Easy", round(published - 0.05, 3), min(published, 0.99))
    return task._replace(published=published, at_random=at_random, **_UNLIKE_THE_REST.get(name, {}))


def _medium(name: str, at_random: float) -> Task:
    task = _popgym(f"{name}Medium", round(at_random + 0.2, 2), round(at_random + 0.5, 2))
    return task._replace(at_random=at_random, **(_LUCKY if name == "MineSweeper" else {}))


def _maze(length: int) -> Task:
    return Task(f"a T-maze of {length}", f"benchmarks.memory_envs:maze_{length}", 0.95, 1)


_MEDIUM = {"Battleship": -0.43, "Concentration": -0.18, "MineSweeper": -0.4}  # random play
_GRID = Task("MiniGrid-MemoryS7", "examples/minigrid_memory.py:make", 0.9, 0.93)
MEMORY = (
    *(_with_memory(35 + i, _easy(name, *_EASY[name])) for i, name in enumerate(_EASY)),
    _with_memory(48, _popgym("RepeatPreviousHard", 0.95, 0.99)),
    _with_memory(49, _maze(50)),
    _with_memory(50, _maze(250)),
    _with_memory(51, _maze(100), "LRU"),
    _with_memory(52, _GRID, config="minigrid_memory.json"),
    *(_with_memory(70 + i, _medium(*task), seeds=1) for i, task in enumerate(_MEDIUM.items())),
    _with_memory(75, Task("30 doors", "benchmarks.choices.envs:Doors", 0.95, 1, at_random=0.64)),
    _with_memory(76, Task("10 keys", "benchmarks.choices.envs:Keys", 0.65, 0.72, at_random=0.1)),
)
_PROCESS, _PLANTS = "../shared/cases/process.py", "benchmarks.process_envs"


def _modelled(number: int, task: Task, budget: int, *, taught: bool = False, **more: Any) -> Row:
    start = "teacher" if taught else None
    return Row(number, task, "ModelBased", budget, counts_evaluation=True, start=start, **more)


def _beside(title: str, source: str, env: str, rival: str, times: float, teacher: str = "") -> Task:
    env, rival, teacher = (f"{source}:{name}" for name in (env, rival, teacher or rival))
    return Task(title, env, None, times_baseline=times, controller=teacher, rival=rival)


_REACTOR = _beside("the reactor", "examples/reactor.py", "Reactor", "PI", 0.5, "p_controller")
_FLOW = _beside(FLOW.title, "examples/kuramoto_sivashinsky.py", "KuramotoSivashinsky", "PI", 0.5)
_CSTR = _beside("PC-Gym's CSTR", _PROCESS, "cstr", "CstrNMPC", 1.1, "CstrPI")
_TANKS = _beside("PC-Gym's four tanks", _PROCESS, "four_tank", "TankPI", 1.1)
_OWN_PLANTS = {"Level": "a level", "VanDeVusse": "Van de Vusse's reactor", "Column": "a column"}
HEATER = Task(
    "a water heater's FMU", "exarl_lite:FMU", None, controller="examples/fmu/heater.py:PI"
)
MODELLED = (
    _modelled(54, _REACTOR, 1000, taught=True),
    _modelled(55, _REACTOR, 2000),
    _modelled(56, PENDULUM, 1500),
    _modelled(57, HIDDEN_PENDULUM, 3000),
    _modelled(58, _FLOW, 5000),
    _modelled(59, _beside(RING.title, "examples/ring.py", "Ring", "P", 1), 3000),
    _modelled(60, _CSTR, 1500, taught=True),
    _modelled(61, _TANKS, 3000, taught=True),
    *(
        _modelled(62 + i, _beside(title, _PLANTS, name, f"{name}PI", 1), 1500, taught=True)
        for i, (name, title) in enumerate(_OWN_PLANTS.items())
    ),
    _modelled(65, Task(FLOW.title, FLOW.env, -33), 20_000),  # SAC's median in row 18, less 10%
    *(
        _modelled(66 + i, Task(env, env, mark), 30_000, config="mujoco_model.json", seeds=2)
        for i, (env, mark) in enumerate({"Hopper-v4": 2500, "HalfCheetah-v4": 6000}.items())
    ),
    _modelled(68, HEATER, 1500, taught=True, config="fmu/heater.json"),
    _modelled(69, HEATER, 1500, taught=True, config="fmu/heater.json", ranks=3),
)
# By the name of its place and its picture.
TABLES = {"learning": CLASSIC, "continuous": CONTINUOUS, "many": MANY, "taught": TAUGHT}
TABLES |= {"memory_tasks": MEMORY, "modelled": MODELLED}
