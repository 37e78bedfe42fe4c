"""The settings that every run has, in sections. `agents` adds those of its algorithms."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from exarl_lite.config.cores import CORES, Core, core_of
from exarl_lite.config.values import (
    AUTO,
    THE_TEACHER,
    Auto,
    Code,
    Controller,
    ConvLayers,
    Count,
    CountOrZero,
    Folder,
    FolderName,
    Fraction,
    FractionBelowOne,
    Keywords,
    NonNegative,
    Number,
    Positive,
    Widths,
    Wrappers,
    one_of,
)

STOP_RULES = ("target_return", "total_steps", "n_episodes", "step_budget", "time_limit")
DEFAULT_ENV = "CartPole-v1"
DEFAULT_TOTAL_STEPS = 500_000  # with no stop rule
LONGEST_EVALUATION = 30_000  # steps of an episode, without eval_max_steps
LONGEST_FADE = 5000  # env steps, with imitation_steps of auto
LONGEST_SPAN = 256  # of attention, with a memory_length of auto
DISCOUNTS = (0.0, 0.8, 0.96, 0.992)  # with a gamma of auto; they look 1, 5, 25 and 125 steps ahead
NAMES_CODE = (
    *("agent", "env", "env_wrappers", "load_env_module"),
    *("model_type", "custom_model", "baseline", "teacher"),
)
NAMES_PATH = ("warm_start", "load_env_path", "demonstrations")
KEYWORDS = ("env_kwargs", "env_wrappers", "custom_model_config")  # which may hold any object


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def fixed_key(default: Any, description: str) -> Any:
    """One that `resume` cannot change, as what a checkpoint holds would mean something else."""
    return Field(default, description=description, frozen=True)


class EnvLayout(NamedTuple):
    """What one env object holds. That is known only once it has been built."""

    rows: int = 1  # the actions that it takes in a call: one for each copy or agent
    copies: int = 1  # the episodes that it plays at once, and the simulator steps of a call
    one_per_actor: bool = False  # for an actor, unless envs_per_actor is given
    is_solver: bool = False


class Section(BaseModel):
    """A part of the package takes the section that it needs."""

    # Only the class that joins a run's sections ever validates, so the others build no validator.
    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), defer_build=True
    )


class RunSettings(Section):
    agent: str = fixed_key("", "Its names and default come from the table of agents.")
    seed: CountOrZero = fixed_key(0, "Decides every random stream.")
    seeds: Count = fixed_key(1, "Train this many runs, with seeds from seed up, and report them.")
    warm_start: Folder | None = fixed_key(
        None, "A run or policy folder, of the same model, whose weights this run starts from."
    )


class EnvSettings(Section):
    env: Code = key(DEFAULT_ENV, "A Gymnasium id, module:id, module:Class or path/file.py:Class.")
    env_kwargs: Keywords = key({}, "Keyword arguments for the env, as a JSON object.")
    env_wrappers: Wrappers = key(
        (), 'Innermost first: module:Class, or {"wrapper": "module:Class", "kwargs": {...}}.'
    )
    load_env_module: Folder | None = key(
        None, "A module to import before the env is built, such as one that registers it."
    )
    load_env_path: Folder | None = key(
        None, "A folder in which to look for the env's modules, or solver."
    )
    convert_action_type: Annotated[str, *one_of("Discrete", "False")] = fixed_key(
        "False", "Discrete bins each dimension of a Box action space."
    )
    action_bins: Annotated[Count, Field(ge=2)] = fixed_key(
        11, "Bins per dimension for convert_action_type, both bounds included."
    )
    action_repeat: Count = fixed_key(
        1, "Hold each action for this many simulator steps, whose rewards are summed."
    )


class OutputSettings(Section):
    output_dir: Folder = fixed_key("results", "Runs are written to EXP000/RUNnnn in this folder.")
    experiment_id: FolderName = fixed_key("EXP000", "The name in place of EXP000.")
    run_id: FolderName | None = fixed_key(
        None,
        "The name in place of RUNnnn. Unset, or a RUNnnn that is taken: the next free.",
    )
    checkpoint_interval: NonNegative = key(
        600.0, "Seconds between checkpoints; 0: only at the start and the end."
    )
    tensorboard: bool = key(True, "Write the returns and metrics as TensorBoard events.")
    step_log: bool = key(False, "Write every env step to steps.csv, which is slow.")
    quiet: bool = key(False, "Print no progress. Notices and errors still show.")
    verbose: bool = key(False, "Show TensorFlow's own messages.")


class RankSettings(Section):
    workflow: Annotated[str, *one_of("sync", "async", "random")] = key(
        "sync",
        "sync: in lockstep and reproducible. async: nobody waits for a slow actor. "
        "random: random play, with no learning.",
    )
    envs_per_actor: Count = key(
        4, "Envs that each actor steps together. For a Solver, vector or PettingZoo env it is 1."
    )
    learner_procs: Count = key(1, "Ranks that learn. They share batch_size and the replay.")
    process_per_env: Count = key(
        1, "Ranks that share each actor's envs. Above 1, an env is built with comm=."
    )
    env_restarts: CountOrZero = key(
        0, "How often each failing env may be rebuilt before the run ends."
    )
    crash_penalty: Number | None = key(
        None, "With env_restarts: a crash terminates its episode with this reward, such as -10."
    )
    actor_timeout: Positive | None = key(
        1800.0, "Seconds of silence, as in one env call, until a rank is stuck; null: never."
    )
    backend: Annotated[str, *one_of("tensorflow", "jax")] = key(
        "tensorflow", "What Keras learns on: tensorflow or jax."
    )
    num_gpus: CountOrZero | None = key(
        None, "GPUs of each node that its learners may use, one each. Unset: all."
    )
    mixed_precision: bool = key(False, "Learn in bfloat16 where it is safe; for GPUs.")
    xla: bool | None = key(None, "Compile TensorFlow's update with XLA. Unset: by model.")


class StopSettings(Section):
    n_episodes: Count | None = key(None, "Stop after this many episodes, over all actors.")
    total_steps: Count | None = key(None, "Stop after this many env steps, over all actors.")
    step_budget: Count | None = key(
        None, "The most simulator steps of the run, evaluation and all resumes included."
    )
    target_return: Number | None = key(
        None, "Stop when two batches of evaluation episodes in a row average this much."
    )
    time_limit: Positive | None = key(
        None, "Stop after this many seconds of training, counted from each start or resume."
    )
    n_steps: Count | None = key(None, "Cap on an episode's steps; reaching it truncates.")
    eval_episodes: CountOrZero = key(10, "Episodes per evaluation; 0 turns it off.")
    eval_interval: Count = key(2500, "Env steps between evaluations.")
    eval_max_steps: Count | None = key(
        None, "Cap on an evaluation episode's steps. Unset: 30,000, or less if none ever ends."
    )
    eval_share: FractionBelowOne = key(0.15, "The most of step_budget that evaluation may take.")
    eval_actions: Annotated[str, *one_of("greedy", "sample", "auto")] = key(
        "greedy", "How the saved policy acts: greedy, sample, or auto to sample if clearly better."
    )
    baseline: Controller | None = key(
        None,
        "A controller to compare with, on the same episodes: path/file.py:name, or teacher, "
        "which is the default where there is one.",
    )

    @property
    def evaluation_cap(self) -> int:
        cap = self.eval_max_steps or LONGEST_EVALUATION
        return min(self.n_steps or cap, cap)


class TeachingSettings(Section):
    teacher: Controller | None = fixed_key(
        None, "A controller that drives the first steps, and is imitated: path/file.py:name."
    )
    demonstrations: Folder | None = fixed_key(
        None, "Episodes to start from: a file from evaluate --record, or a Minari dataset."
    )
    teacher_steps: CountOrZero = fixed_key(
        1000,
        "Env steps of full imitation, which any teacher drives. The default is at most a quarter "
        "of the run.",
    )
    imitation_steps: CountOrZero | Auto = fixed_key(
        AUTO,
        f"Env steps after those, over which imitation fades to nothing. auto: {LONGEST_FADE:,}, or "
        "the rest of a shorter run.",
    )

    @property
    def is_taught(self) -> bool:
        return self.teacher is not None or self.demonstrations is not None

    @property
    def driven_steps(self) -> int:
        return 0 if self.teacher is None else self.teacher_steps

    @property
    def latest_imitation_end(self) -> int:
        """In env steps, however long `resume` makes the run."""
        fade = LONGEST_FADE if self.imitation_steps == AUTO else self.imitation_steps
        return self.teacher_steps + fade


class ModelSettings(Section):
    model_type: Annotated[str, *one_of("MLP", *CORES, or_code=True)] = fixed_key(
        "MLP", f"The memory core: MLP (none), {', '.join(CORES)} or path/file.py:name."
    )
    dense: Widths = fixed_key((64, 64), "Widths of the dense layers before the core.")
    lstm_layers: Widths = fixed_key((64,), "Widths of the core's layers, whatever its type.")
    head_dense: Widths = fixed_key((), "Widths of the dense layers after the core.")
    activation: Annotated[str, *one_of("relu", "tanh", "elu", "sigmoid", "linear")] = fixed_key(
        "relu", "Of the dense layers: relu, tanh, elu, sigmoid or linear."
    )
    memory_length: Count | Auto = fixed_key(
        48, f"How many past steps attention sees. auto: the whole episode, up to {LONGEST_SPAN}."
    )
    attention_heads: Count = fixed_key(4, "Heads of an attention layer.")
    window_layers: Widths = fixed_key(
        (), "Widths of LSTMs run down the rows (time steps) of a 2-D observation."
    )
    conv_layers: ConvLayers | None = fixed_key(
        None, "[[filters, kernel, stride], ...] for images. Unset: by size. []: flatten."
    )
    image_channels: Annotated[str, *one_of("auto", "first", "last")] = fixed_key(
        "auto", "first or last. auto: beside two equal sides, else at the shorter end."
    )
    custom_model: Code | None = fixed_key(
        None, "Your own encoder: file.py:function or module:function."
    )
    custom_model_config: Keywords = fixed_key({}, "Keyword arguments for custom_model.")
    use_prev_action: bool = fixed_key(False, "Give the core the previous action.")
    use_prev_reward: bool = fixed_key(False, "Give the core the previous reward.")
    layer_norm: bool = fixed_key(True, "Layer norm in each dense layer, before the activation.")
    batch_norm: bool = fixed_key(False, "Batch norm after each dense layer and core layer.")
    dropout: FractionBelowOne = fixed_key(0.0, "Dropout after each dense layer and core layer.")
    normalize_observations: bool = fixed_key(
        True, "Standardise Box observations by running statistics."
    )

    @property
    def core(self) -> Core | None:
        return core_of(self.model_type)

    @property
    def has_memory(self) -> bool:
        return self.core is not None

    def core_option(self, key: str) -> Any:
        value = getattr(self, key)
        return LONGEST_SPAN if value == AUTO else value


class LearningSettings(Section):
    gamma: Fraction | Auto = key(
        0.99, "The discount per step. auto, for Q-learning: learn several, and act by the best."
    )
    learning_rate: Positive = key(1e-3, "Adam's step size.")
    learning_rate_schedule: Annotated[str, *one_of("constant", "linear", "cosine")] = key(
        "constant", "constant, or a linear or cosine fall to 0 at total_steps or step_budget."
    )
    adam_epsilon: Positive = key(1e-7, "Gradients below this size take smaller steps.")
    muon: bool = key(False, "Hidden layers' matrices step by Muon, and only the rest by Adam.")
    weight_decay: NonNegative = key(0.0, "An update shrinks each kernel by this times its rate.")
    max_grad_norm: Positive = key(10.0, "Gradients are clipped to this global norm.")
    batch_size: Count = key(64, "Per update: steps, or for replay with memory, sequences.")
    trajectory_length: Count | Auto = fixed_key(
        16, "Steps of a sequence that are learned from. auto: whole episodes, laid end to end."
    )
    weight_averaging: CountOrZero = key(
        500, "Evaluate and save the mean weights of about this many updates; 0: the last."
    )
    normalize_rewards: bool = fixed_key(
        True, "Scale rewards so that the non-zero ones have the size reward_size."
    )
    reward_size: Positive = fixed_key(0.3, "Root mean square of the scaled non-zero rewards.")

    @property
    def discounts(self) -> tuple[float, ...]:
        return DISCOUNTS if self.gamma == AUTO else (self.gamma,)


class Settings(  # pydantic lists the keys of the last class first
    LearningSettings,
    ModelSettings,
    TeachingSettings,
    StopSettings,
    RankSettings,
    OutputSettings,
    EnvSettings,
    RunSettings,
):
    """One flat set of keys, spelt alike in JSON, as flags and as Python keywords."""

    learns: ClassVar[bool] = True  # false for an agent with no network

    _layout: EnvLayout = EnvLayout()

    @property
    def env_layout(self) -> EnvLayout:
        return self._layout

    def with_layout(self, layout: EnvLayout) -> Self:
        changed = self.model_copy()
        changed._layout = layout
        return changed

    @property
    def starts_trained(self) -> bool:
        """Its first actions are good ones already, so it has no random warm-up."""
        return bool(self.warm_start) or self.is_taught

    @property
    def baseline_controller(self) -> Any:
        return self.teacher if self.has_teacher_as_baseline else self.baseline

    @property
    def has_teacher_as_baseline(self) -> bool:
        return isinstance(self.baseline, str) and self.baseline == THE_TEACHER

    @property
    def rows_per_actor(self) -> int:
        return self.envs_per_actor * self.env_layout.rows

    @property
    def step_cost(self) -> int:
        """The simulator steps of one env object, from one decision to the next."""
        return self.env_layout.copies * self.action_repeat

    def env_steps_in(self, simulator_steps: float) -> int:
        return max(1, round(simulator_steps * self.env_layout.rows / self.step_cost))

    @property
    def training_steps(self) -> int | None:
        """How many env steps the run takes, as far as its stop rules say."""
        share = 1 - self.eval_share * bool(self.eval_episodes)
        limits = self.total_steps, self.step_budget and self.env_steps_in(self.step_budget * share)
        return min(filter(None, limits), default=None)

    @property
    def imitation_ends(self) -> int:
        """In env steps. With imitation_steps of auto, it moves with the end of a short run."""
        if self.imitation_steps != AUTO or self.training_steps is None:
            return self.latest_imitation_end
        return min(self.latest_imitation_end, max(self.teacher_steps, self.training_steps))

    @property
    def sequence_length(self) -> int | None:
        """None for whole episodes."""
        if not self.has_memory:
            return 1
        return None if self.trajectory_length == AUTO else self.trajectory_length


SECTIONS: dict[str, type[Section]] = {
    "The run": RunSettings,
    "The env": EnvSettings,
    "Output": OutputSettings,
    "Ranks and devices": RankSettings,
    "Stopping and evaluation": StopSettings,
    "Starting from a controller": TeachingSettings,
    "The model": ModelSettings,
    "Learning": LearningSettings,
}
