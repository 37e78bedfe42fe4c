"""The keys that every run has, in sections. `agents` adds the sections of its algorithms.

A section's docstring is its heading in `--help` and the manual, and a key's is its description.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from exarl_lite.config.cores import CORES, CUSTOM_CORE, Core
from exarl_lite.config.values import (
    AUTO,
    Auto,
    Bounds,
    Code,
    Controller,
    ConvLayers,
    Count,
    CountOrZero,
    Files,
    Folder,
    FolderName,
    Fraction,
    FractionAboveZero,
    FractionBelowOne,
    Keywords,
    Limits,
    LogColumns,
    NonNegative,
    Number,
    Positive,
    Ranges,
    Rates,
    SetPoints,
    Widths,
    Wrappers,
    one_of,
)

DEFAULT_ENV = "CartPole-v1"
LONGEST_EVALUATION = 30_000  # steps of an episode, without eval_max_steps
LIMIT_SHARE = 0.01  # the default
LONGEST_FADE = 5000  # env steps, with imitation_steps of auto
LONGEST_SPAN = 256  # steps that attention sees, with a memory_length of auto
DISCOUNTS = (0.0, 0.8, 0.96, 0.992)  # with a gamma of auto; they look 1, 5, 25 and 125 steps ahead


def fixed(default: Any) -> Any:
    """Marks a key that `resume` cannot change, because the checkpoint depends on it."""
    return Field(default, frozen=True)


class Section(BaseModel):
    # Only the class that joins a run's sections ever validates, so the others build no validator.
    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), defer_build=True
    )


class RunSettings(Section):
    """The run"""

    agent: str = fixed("")  # agents/configure.py defines it again, from the table of agents
    seed: CountOrZero = fixed(0)
    """The seed of every random number generator."""
    seeds: Count = fixed(1)
    """Train this many runs, with seeds counting up from `seed`, and report their mean score."""
    warm_start: Folder | None = fixed(None)
    """Start from the weights in this run or policy folder. The model must be the same."""


class EnvSettings(Section):
    """The env"""

    env: Code | None = DEFAULT_ENV
    """The env to train on: a Gymnasium id, module:id, module:name or file.py:name. With null,
    ModelBased learns from the logs in `demonstrations` alone."""
    env_kwargs: Keywords = {}
    """Keyword arguments for the env, as a JSON object."""
    env_ranges: Ranges = {}
    """Each training episode draws these `env_kwargs` anew, as in {"gain": [0.8, 1.2]}."""
    env_wrappers: Wrappers = ()
    """Wrappers, innermost first. Each is module:Class or {"wrapper": ..., "kwargs": {...}}."""
    load_env_module: Folder | None = None
    """A module to import before the env is built, such as one that registers it."""
    load_env_path: Folder | None = None
    """A folder in which to look for the env's modules or its solver."""
    reward_function: Code | None = None
    """The reward, for a log or an FMU that has none, as file.py:name. The function takes
    (observation, action, next_observation) in the env's units, and returns a number."""
    action_bounds: Bounds | None = None
    """With an `env` of null, the range of each action, as [[low, high], ...]."""
    convert_action_type: Annotated[str, *one_of("Discrete", "False")] = fixed("False")
    """Set it to Discrete to split each dimension of a Box action into `action_bins` choices."""
    action_bins: Annotated[Count, Field(ge=2)] = fixed(11)
    """The choices per dimension for `convert_action_type`, including both bounds."""
    action_repeat: Count = fixed(1)
    """Hold each action for this many simulator steps, and sum their rewards."""


class Bound(NamedTuple):
    """One side of a limit. A reading's excess is `sign * (reading - value)`."""

    name: str
    sign: int  # 1 for a max, and -1 for a min
    value: float


class ControlSettings(Section):
    """Limits and set points"""

    limits: Limits = fixed({})
    """What the plant must keep to, as in {"temperature": {"max": 360}}. A name is a key of info,
    or an entry or key of the observation."""
    limit_share: FractionBelowOne = LIMIT_SHARE
    """The share of the saved policy's steps on which a limit may be broken."""
    action_rate_limit: Rates | None = fixed(None)
    """The most that an action may change from one decision to the next, in the env's units. Give
    one number, or one for each dimension."""
    set_points: SetPoints = fixed({})
    """Readings, each with the reading or number that it should follow, as in {"observation.0":
    "observation.2"}. The policy then has integral action."""
    residual: FractionAboveZero | None = fixed(None)
    """Keep the `teacher` in charge. The policy may correct its action by at most this share of
    half the action's range."""

    @property
    def bounds(self) -> list[Bound]:
        return [
            Bound(name, 1 if side == "max" else -1, sides[side])
            for name, sides in sorted(self.limits.items())
            for side in sorted(sides)
        ]


class OutputSettings(Section):
    """Output"""

    output_dir: Folder = fixed("results")
    """The folder for results. Each run gets its own EXP000/RUNnnn inside it."""
    experiment_id: FolderName = fixed("EXP000")
    """The name of the experiment's folder."""
    run_id: FolderName | None = fixed(None)
    """The name of the run's folder. If unset, the run takes the next free RUNnnn."""
    checkpoint_interval: NonNegative = 600.0
    """Seconds between checkpoints. 0 saves only at the start and the end."""
    tensorboard: bool = True
    """Write the returns and metrics as TensorBoard events."""
    step_log: bool = False
    """Write every env step to steps.csv. This is slow."""
    quiet: bool = False
    """Print no progress. Notices and errors still show."""
    verbose: bool = False
    """Show TensorFlow's own messages."""


class RankSettings(Section):
    """Ranks, devices and faults"""

    workflow: Annotated[str, *one_of("sync", "async", "random")] = "sync"
    """With sync, the processes wait for each other, so a seed repeats a run exactly. With async,
    none waits for a slow env. With random, the run plays at random and learns nothing."""
    envs_per_actor: Count = 4
    """How many envs each acting process runs. A Solver, vector or PettingZoo env makes it 1."""
    learner_procs: Count = 1
    """How many MPI ranks learn. They split each batch and the replay between them."""
    process_per_env: Count = 1
    """How many MPI ranks run each env together. Above 1, the env gets a comm argument."""
    env_restarts: CountOrZero = 0
    """How many times each env may crash and be rebuilt before the run ends."""
    crash_penalty: Number | None = None
    """The reward for a step that crashes, such as -10. It needs `env_restarts`."""
    actor_timeout: Positive | None = 1800.0
    """End the run if an env or a rank hangs for this many seconds. null waits forever."""
    backend: Annotated[str, *one_of("tensorflow", "jax")] = "tensorflow"
    """The Keras backend: tensorflow or jax."""
    num_gpus: CountOrZero | None = None
    """How many GPUs of each node the learners may use, one each. If unset, they may use all."""
    mixed_precision: bool = False
    """Compute in bfloat16 where that is safe. This is meant for GPUs."""
    xla: bool | None = None
    """Compile TensorFlow's update with XLA. If unset, the choice depends on the model."""


class StopSettings(Section):
    """Stopping and evaluation"""

    n_episodes: Count | None = None
    """Stop after this many training episodes, counted over all envs."""
    total_steps: Count | None = None
    """Stop after this many training steps, counted over all envs."""
    step_budget: Count | None = None
    """Never take more simulator steps than this, including evaluation and all resumes."""
    target_return: Number | None = None
    """Stop when two evaluations in a row reach this mean return."""
    time_limit: Positive | None = None
    """Stop after this many seconds of training, counted from each start or resume."""
    n_steps: Count | None = None
    """Cut each episode off after this many steps. This does not stop the run."""
    eval_episodes: CountOrZero = 10
    """How many episodes each evaluation plays. 0 turns evaluation off."""
    eval_interval: Count = 2500
    """Env steps between evaluations."""
    eval_max_steps: Count | None = None
    """Cut evaluation episodes off after this many steps. If unset, the limit is 30,000, or lower
    for an env whose episodes never end."""
    eval_share: FractionBelowOne = 0.15
    """The largest share of `step_budget` that evaluation may use."""
    eval_actions: Annotated[str, *one_of("greedy", "sample", "auto")] = "greedy"
    """How the saved policy acts: greedy, sample, or auto, which samples if that scores higher."""
    baseline: Controller | None = None
    """A controller to compare with, as file.py:name. A `teacher` is the baseline by default."""

    @property
    def evaluation_cap(self) -> int:
        cap = self.eval_max_steps or LONGEST_EVALUATION
        return min(self.n_steps or cap, cap)


class TeachingSettings(Section):
    """Starting from a controller"""

    teacher: Controller | None = fixed(None)
    """A controller, as file.py:name, that acts first while the policy learns to imitate it."""
    demonstrations: Files | None = fixed(None)
    """Steps to learn from first: a file from evaluate --record, a Minari dataset, or one or more
    logs as CSV, Parquet or Excel files."""
    log_columns: LogColumns | None = None
    """The columns of those logs, as in {"time": "Timestamp", "observation": ["TI101", "FI102"],
    "action": ["TV101"]}. It may also name a "reward", an "episode" and a "terminated" column."""
    teacher_steps: CountOrZero = fixed(1000)
    """For this many env steps, the policy imitates at full strength and any teacher acts."""
    imitation_steps: CountOrZero | Auto = fixed(AUTO)
    """Imitation fades over this many more env steps. auto is 5,000, or less in a short run."""

    @property
    def demonstration_sources(self) -> tuple[str, ...]:
        given = self.demonstrations
        return (given,) if isinstance(given, str) else given or ()

    @property
    def is_taught(self) -> bool:
        return self.teacher is not None or self.demonstrations is not None

    @property
    def driven_steps(self) -> int:
        return 0 if self.teacher is None else self.teacher_steps

    @property
    def latest_imitation_end(self) -> int:
        """The env step by which imitation has ended, however long `resume` makes the run."""
        fade = LONGEST_FADE if self.imitation_steps == AUTO else self.imitation_steps
        return self.teacher_steps + fade


class ModelSettings(Section):
    """The model"""

    model_type: Annotated[str, *one_of("MLP", *CORES, or_code=True)] = fixed("MLP")
    """The model's memory core: LSTM, GRU, LRU, Attention, Memory, History or your own file.py:name.
    MLP has no memory. Use a core if the observation does not show the whole state."""
    dense: Widths = fixed((64, 64))
    """The widths of the dense layers before the core."""
    lstm_layers: Widths = fixed((64,))
    """The widths of the core's layers, whatever its type."""
    head_dense: Widths = fixed(())
    """The widths of the dense layers after the core."""
    activation: Annotated[str, *one_of("relu", "tanh", "elu", "sigmoid", "linear")] = fixed("relu")
    """The activation of the dense layers: relu, tanh, elu, sigmoid or linear."""
    memory_length: Count | Auto = fixed(48)
    """How many past steps attention or History sees. auto is the whole episode, up to 256 steps."""
    attention_heads: Count = fixed(4)
    """The number of heads in each attention layer."""
    window_layers: Widths = fixed(())
    """The widths of LSTMs that read a 2-D observation whose rows are time steps."""
    conv_layers: ConvLayers | None = fixed(None)
    """Convolutions for images, as [[filters, kernel, stride], ...]. If unset, the image's size
    decides. [] flattens the image instead."""
    image_channels: Annotated[str, *one_of("auto", "first", "last")] = fixed("auto")
    """Whether an image's channels come first or last. auto guesses from its shape."""
    custom_model: Code | None = fixed(None)
    """A function that builds your own encoder for the observation, as file.py:name."""
    custom_model_config: Keywords = fixed({})
    """Keyword arguments for `custom_model`."""
    use_prev_action: bool = fixed(False)
    """Give the model the previous action as an input."""
    use_prev_reward: bool = fixed(False)
    """Give the model the previous reward as an input."""
    joint_actions: bool = fixed(True)
    """Score each combination of a discrete action's dimensions, if there are at most 1,024. Turn it
    off only if the dimensions have nothing to do with each other."""
    layer_norm: bool = fixed(True)
    """Use layer norm in each dense layer, before the activation."""
    batch_norm: bool = fixed(False)
    """Use batch norm after each dense layer and core layer."""
    dropout: FractionBelowOne = fixed(0.0)
    """The dropout rate after each dense layer and core layer."""
    normalize_observations: bool = fixed(True)
    """Standardise Box observations by their running mean and spread."""

    @property
    def core(self) -> Core | None:
        return CORES.get(self.model_type, CUSTOM_CORE) if self.has_memory else None

    @property
    def has_memory(self) -> bool:
        return self.model_type != "MLP"

    @property
    def has_core_weights(self) -> bool:
        return self.core is not None and self.core.has_weights

    def core_option(self, key: str) -> Any:
        value = getattr(self, key)
        return LONGEST_SPAN if value == AUTO else value


class LearningSettings(Section):
    """Learning"""

    gamma: Fraction | Auto = 0.99
    """The discount factor. The agent looks about 1 / (1 - gamma) steps ahead. With auto, DQN and
    R2D2 learn several and act by the best."""
    learning_rate: Positive = 1e-3
    """Adam's learning rate."""
    learning_rate_schedule: Annotated[str, *one_of("constant", "linear", "cosine")] = "constant"
    """With linear or cosine, the rate falls to 0 at `total_steps` or `step_budget`."""
    adam_epsilon: Positive = 1e-7
    """Adam's epsilon, added to the denominator."""
    muon: bool = False
    """Use the Muon optimizer for the hidden layers' matrices, and Adam for the rest."""
    weight_decay: NonNegative = 0.0
    """Each update shrinks the kernels by this value times the learning rate."""
    max_grad_norm: Positive = 10.0
    """Gradients are clipped to this global norm."""
    batch_size: Count = 64
    """How many steps each update learns from. With replay and memory, it counts sequences."""
    trajectory_length: Count | Auto = fixed(16)
    """The length of the sequences that a model with memory learns from. auto is whole episodes."""
    weight_averaging: CountOrZero = 500
    """The saved weights are the mean over about this many updates. 0 saves the latest ones."""
    normalize_rewards: bool = fixed(True)
    """Scale the rewards to `reward_size` for learning. Logs keep the env's own rewards."""
    reward_size: Positive = fixed(0.3)
    """The root mean square of the non-zero rewards after scaling."""

    @property
    def discounts(self) -> tuple[float, ...]:
        return DISCOUNTS if self.gamma == AUTO else (self.gamma,)
